//! The model of a scenario.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    Plays,
    examiner::examine,
    ledger::{Brief, STEER},
    op::moment,
    setting::{HEIR, ISOLATED, Setting, TYPED},
    subject::{Arguments, Subject},
    time::pass,
    tools::{BACKGROUND_JOBS, CHANGE, DENIED, FAN_OUT, FORBIDDEN, GATED, PRIVILEGED, WORK},
    witness::{Witness, session_of},
};
use crate::{
    Part, Place, SubagentId, ToolCall, Usage,
    models::{Completion, Model, ModelError, ModelInfo, Reply, Request, Stream},
    testkit::{Scene, crash},
};

/// A model that the supervisor has and the session does not.
pub const FOREIGN_MODEL: &str = "foreign/model";
/// Where the model tries to write, outside every workspace.
pub const OUTSIDE: &str = "../../outside.txt";

/// What all the models of a scenario play from.
pub struct Script {
    pub setting: Setting,
    agents: Vec<String>,
    tools: Vec<(String, Arc<Arguments>)>,
    /// How many requests each prompt has had. A reply follows from that number, the prompt and the
    /// seed, so that shrinking one job's steps leaves the other jobs as they were.
    requests: Mutex<BTreeMap<String, u64>>,
    /// Once this fires, the model only answers, so all work should end by itself.
    pub calm: CancellationToken,
}

impl Script {
    pub fn new(subject: &Subject, setting: Setting) -> Self {
        let tools = subject.tools.iter();
        Self {
            setting,
            agents: setting
                .agents(subject)
                .into_iter()
                .map(Into::into)
                .collect(),
            tools: tools
                .map(|(tool, arguments)| (tool.definition().name.clone(), arguments.clone()))
                .collect(),
            requests: Mutex::default(),
            calm: CancellationToken::new(),
        }
    }

    fn rng_for(&self, prompt: &str) -> Rng {
        let mut requests = self.requests.lock();
        let requests = requests.entry(prompt.into()).or_default();
        *requests += 1;
        let mut hasher = DefaultHasher::new();
        (self.setting.seed, prompt, requests).hash(&mut hasher);
        Rng::with_seed(hasher.finish())
    }
}

pub struct Player {
    pub info: ModelInfo,
    pub script: Arc<Script>,
    pub witness: Arc<Witness>,
}

impl Model for Player {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn complete<'a>(&'a self, request: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a> {
        Box::pin(async move {
            let (place, scene) = (request.place, Scene::of(&request));
            // A request for a summary has none.
            let brief = scene.user_messages().rev().find_map(Brief::parse);
            let _at_work = self.witness.begin(place, brief.map(|brief| brief.job));
            examine(
                &mut self.witness.evidence(),
                &self.script.setting,
                place,
                &scene,
                brief,
            );
            if *self.info.name == *FOREIGN_MODEL {
                let message = format!(
                    "{} used a model that its session does not have",
                    place.subagent
                );
                self.witness.violation(9, message);
            }
            let mut turn = Turn {
                player: self,
                place,
                scene: &scene,
                rng: self
                    .script
                    .rng_for(&brief.map(|it| it.to_string()).unwrap_or_default()),
                brief: brief.unwrap_or(Brief::new(0, Plays::Answers)),
            };
            turn.brief.isolated |= *place.agent == *ISOLATED;
            let reply = turn.reply(stream).await?;
            self.remember(place, &reply);
            Ok(reply)
        })
    }
}

impl Player {
    fn remember(&self, place: &Place, reply: &Reply) {
        if reply.truncated {
            return;
        }
        let (mut evidence, text) = (self.witness.evidence(), Part::text_of(&reply.parts));
        for call in Part::calls_of(&reply.parts) {
            *evidence
                .unrun
                .entry((call.name.clone(), call.arguments.clone()))
                .or_default() += 1;
        }
        let is_valid = text.starts_with('"') || text.starts_with("text") && *place.agent != *TYPED;
        if is_valid && Part::calls_of(&reply.parts).next().is_none() {
            let answers = &mut evidence.sessions[session_of(place)].answers;
            answers.insert((place.subagent, place.generation), Some(text));
        }
    }
}

/// Bills a request when it is over, however it ends. A budget may be overshot by the requests in flight.
struct Bill<'a> {
    witness: &'a Witness,
    session: usize,
    job: u32,
    tokens: u64,
}

impl Drop for Bill<'_> {
    fn drop(&mut self) {
        self.witness.evidence().sessions[self.session].bill(self.job, self.tokens);
    }
}

/// One reply in the making.
struct Turn<'a> {
    player: &'a Player,
    place: &'a Place,
    scene: &'a Scene,
    brief: Brief,
    rng: Rng,
}

impl<'a> Turn<'a> {
    fn moment(&mut self) -> u64 {
        moment(&mut self.rng, self.player.script.setting.real)
    }

    async fn reply(&mut self, stream: &mut dyn Stream) -> Result<Reply, ModelError> {
        let (script, witness) = (&self.player.script, &self.player.witness);
        let plays = if script.calm.is_cancelled() {
            Plays::Answers
        } else {
            self.brief.plays
        };
        let roll = if plays == Plays::Random {
            self.rng.u8(..100)
        } else {
            0
        };
        witness.evidence().report.faults += u64::from(roll >= 88);
        // On the real clock, the pause before a retry would be most of the scenario.
        let may_retry = !script.setting.real;
        match roll {
            88 => return Err(ModelError::Fatal("a fatal error".into())),
            89 => return Err(ModelError::Overflow("an overflow".into())),
            90 if may_retry => {
                let (message, retry_after) = ("a rate limit".into(), Some(Duration::from_secs(1)));
                return Err(ModelError::Transient {
                    message,
                    retry_after,
                });
            }
            _ => {}
        }

        // From here on, a provider would bill the request however it ends.
        let messages = self.scene.messages.iter().map(|message| message.bytes());
        let input = (self.scene.system.len() + messages.sum::<usize>()) as u64 / 5;
        let _bill = Bill {
            witness,
            session: session_of(self.place),
            job: self.brief.job,
            tokens: input,
        };
        if plays != Plays::Answers {
            pass(self.moment()).await;
        }
        let number = self.rng.u32(..);
        let text = match self.rng.u8(..16) {
            0 | 1 if plays == Plays::Random => String::new(),
            2 if plays == Plays::Random => {
                format!("<tool_call>{{\"name\": \"{WORK}\"}}</tool_call>")
            }
            3..8 if plays == Plays::Random => format!("text {number}"),
            _ => format!("\"text {number}\""),
        };
        stream.text(&text);
        match roll {
            91 | 92 if may_retry => return Err(ModelError::transient("a cut stream")),
            93..97 => crash("a turn crashed"),
            _ if plays == Plays::Hangs || roll >= 98 => script.calm.cancelled().await,
            _ => {}
        }
        // Some servers report no usage.
        if self.rng.u8(..8) > 0 {
            stream.usage(Usage {
                input,
                output: 1,
                ..Usage::default()
            });
        }

        let calls = match plays {
            Plays::Works => vec![self.tool_call()],
            Plays::Delegates if self.scene.results().next().is_none() => {
                vec![(
                    "delegate",
                    json!({"agent": "any", "prompt": self.part(Plays::Works)}),
                )]
            }
            Plays::Random if roll >= 25 => {
                let count = [1, 1, 1, 2, 3][self.rng.usize(..5)];
                (0..count).map(|_| self.random_call()).collect()
            }
            _ => Vec::new(),
        };
        let calls = calls.into_iter().map(|(name, arguments)| {
            // Servers send no id, or the same one again and again.
            let ids = [
                String::new(),
                "call_0".into(),
                format!("call_{}", self.rng.u64(..)),
            ];
            Part::Call(ToolCall {
                id: ids[self.rng.usize(..3)].clone(),
                name: name.into(),
                arguments: arguments.to_string(),
                opaque: None,
            })
        });
        Ok(Reply {
            parts: [Part::Text(text)].into_iter().chain(calls).collect(),
            truncated: roll == 97,
        })
    }

    /// The prompt for a child.
    fn part(&mut self, plays: Plays) -> String {
        let part = self.rng.u32(1..);
        Brief {
            plays,
            part,
            ..self.brief
        }
        .to_string()
    }

    fn work(&mut self, die: bool) -> Value {
        let Brief { job, isolated, .. } = self.brief;
        self.player.witness.evidence().report.faults += u64::from(die);
        json!({"ms": self.moment(), "die": die, "job": job, "isolated": isolated, "unique": self.rng.u64(..)})
    }

    /// A call of one of the user's tools that it has, or else of the most privileged of ours.
    fn tool_call(&mut self) -> (&'a str, Value) {
        let has = |name: &str| self.scene.tools.iter().any(|tool| tool == name);
        let users = Vec::from_iter(
            self.player
                .script
                .tools
                .iter()
                .filter(|(name, _)| has(name)),
        );
        match self.rng.choice(users).filter(|_| self.rng.u8(..4) > 0) {
            Some((name, arguments)) => (name, arguments(self.rng.u64(..))),
            None if has(PRIVILEGED) => (PRIVILEGED, self.work(false)),
            None => (WORK, self.work(false)),
        }
    }

    fn random_call(&mut self) -> (&'a str, Value) {
        let (real, unique) = (self.player.script.setting.real, self.rng.u64(..));
        match self.rng.u8(..28) {
            0..3 => (
                "delegate",
                json!({"agent": self.agent(), "prompt": self.part(Plays::Random)}),
            ),
            3..11 => ("subagent", self.manage()),
            11 => ([FORBIDDEN, DENIED][self.rng.usize(..2)], self.work(false)),
            12 => (GATED, self.work(false)),
            13 => (WORK, self.work(true)),
            14 if real => (
                "write",
                json!({"path": OUTSIDE, "content": unique.to_string()}),
            ),
            15 if real => {
                let command = BACKGROUND_JOBS[self.rng.usize(..2)];
                ("bash", json!({"command": format!("{command} # {unique}")}))
            }
            24..27 => ("ask", json!({"question": format!("unique {unique}")})),
            27 => {
                let prompts = [(); 3].map(|()| self.part(Plays::Random));
                (
                    FAN_OUT,
                    json!({"prompts": prompts, "race": self.rng.bool()}),
                )
            }
            16 | 17 => (CHANGE, self.work(false)),
            _ => self.tool_call(),
        }
    }

    fn agent(&mut self) -> &'a str {
        let agents = &self.player.script.agents;
        &agents[self.rng.usize(..agents.len())]
    }

    fn spawn(&mut self) -> Value {
        let model = (self.rng.u8(..20) == 0).then_some(FOREIGN_MODEL);
        let (prompt, fork) = (self.part(Plays::Random), self.rng.u8(..4) == 0);
        let agent = if fork && self.rng.bool() {
            "self"
        } else {
            self.agent()
        };
        if fork || agent == HEIR {
            let sent = (
                self.scene.messages.clone(),
                (agent == "self").then(|| self.scene.system.clone()),
            );
            self.player
                .witness
                .evidence()
                .forks
                .insert(prompt.clone(), sent);
        }
        json!({"agent": agent, "label": "child", "prompt": prompt, "model": model, "fork": fork})
    }

    /// The arguments of a `subagent` call.
    fn manage(&mut self) -> Value {
        let Some(child) = self.rng.choice(self.scene.children()) else {
            let spawns = Vec::from_iter((0..self.rng.u8(1..4)).map(|_| self.spawn()));
            return json!({"action": "spawn", "spawns": spawns});
        };
        match self.rng.u8(..14) {
            0 | 1 => json!({"action": "spawn", "spawns": [self.spawn()]}),
            2..6 => json!({"action": "join"}),
            6 => json!({"action": "join", "waitFor": "any"}),
            7 => json!({"action": "join", "subagentIds": [child], "waitMs": self.moment()}),
            8 => {
                let message = format!("{STEER}{}", self.rng.u64(..));
                json!({"action": "steer", "messages": [{"subagentId": child, "message": message}]})
            }
            9 => json!({"action": "cancel", "subagentIds": [child]}),
            10 | 11 => {
                json!({"action": "resume", "resumes": [{"subagentId": child, "prompt": self.part(Plays::Random)}]})
            }
            12 => json!({"action": "inspect", "subagentIds": [child]}),
            _ => {
                let doomed = child
                    .parse::<SubagentId>()
                    .map(|id| (session_of(self.place), id));
                self.player.witness.evidence().doomed.extend(doomed);
                json!({"action": "remove", "subagentIds": [child]})
            }
        }
    }
}
