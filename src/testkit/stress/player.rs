//! The random model of a scenario.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    Arguments,
    witness::{BACKGROUND_JOB, FORBIDDEN, Witness},
};
use crate::{
    Part, SubagentId, ToolCall,
    models::{Completion, Model, ModelError, ModelInfo, Reply, Request, Stream},
    testkit::{Scene, crash},
    tool_fn,
    tools::Tool,
};

/// What every steering message begins with. The rest makes it unique.
pub const STEER: &str = "steer ";
/// The prompt, and so the label, of a `delegate` call, whose child may be removed to make room.
pub const DELEGATED: &str = "delegated";
/// A model that the supervisor has and the session does not.
pub const FOREIGN_MODEL: &str = "foreign/model";
/// Where the model tries to write, just outside the workspace.
pub const OUTSIDE: &str = "outside.txt";

/// What all the openings of a scenario's session have in common.
pub struct Cast {
    pub rng: Mutex<Rng>,
    pub real: bool,
    pub agents: Vec<String>,
    pub tools: Vec<(String, Arc<Arguments>)>,
    /// Once this fires, the model only answers, so all work should end by itself.
    pub calm: CancellationToken,
}

impl Cast {
    pub fn fork(&self) -> Rng {
        self.rng.lock().fork()
    }

    /// A time that something takes: often none, so that races are close.
    pub fn moment(&self, rng: &mut Rng) -> Duration {
        match (rng.bool(), self.real) {
            (true, _) => Duration::ZERO,
            (false, true) => Duration::from_millis(rng.u64(0..4)),
            (false, false) => Duration::from_millis(rng.u64(0..40) * 10),
        }
    }

    pub fn agent(&self, rng: &mut Rng) -> &str {
        &self.agents[rng.usize(..self.agents.len())]
    }
}

pub async fn pass(moment: Duration) {
    match moment.is_zero() {
        true => tokio::task::yield_now().await,
        false => tokio::time::sleep(moment).await,
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Work {
    ms: u64,
    die: bool,
}

/// A tool that takes a while, and may die between its effect and its result.
pub fn work_tool(name: &str) -> Arc<dyn Tool> {
    Arc::new(tool_fn(name, "Works.", |_, work: Work| async move {
        pass(Duration::from_millis(work.ms)).await;
        if work.die {
            crash("a tool died after its effect")
        } else {
            Ok("worked")
        }
    }))
}

pub struct Player {
    pub info: ModelInfo,
    pub cast: Arc<Cast>,
    pub witness: Arc<Witness>,
}

impl Model for Player {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn complete<'a>(&'a self, request: Request<'a>, stream: &'a mut dyn Stream) -> Completion<'a> {
        Box::pin(async move {
            let (_at_work, scene) = (self.witness.begin(request.place), Scene::of(&request));
            let generation = (request.place.subagent, request.place.generation);
            self.examine(&scene, generation.0);
            self.witness
                .seen
                .lock()
                .replies
                .entry(generation)
                .or_default()
                .finished = false;
            let reply = self.reply(&scene, stream).await?;

            let calls = Part::calls_of(&reply.parts).filter(|_| !reply.truncated);
            let calls: Vec<_> = calls
                .map(|call| (call.name.clone(), call.arguments.clone()))
                .collect();
            let mut seen = self.witness.seen.lock();
            let replies = seen.replies.entry(generation).or_default();
            replies.finished = calls.is_empty() && !reply.truncated;
            replies.texts.push(Part::text_of(&reply.parts));
            drop(seen);
            let mut evidence = self.witness.evidence.lock();
            calls
                .into_iter()
                .for_each(|call| *evidence.unrun.entry(call).or_default() += 1);
            Ok(reply)
        })
    }
}

impl Player {
    fn examine(&self, scene: &Scene, id: SubagentId) {
        if let Err(why) = scene.check() {
            self.witness
                .violation(6, format!("{id} sent an invalid history: {why}"));
        }
        let mut steers = BTreeSet::new();
        if let Some(twice) = scene
            .user_messages()
            .find(|text| text.starts_with(STEER) && !steers.insert(*text))
        {
            self.witness
                .violation(5, format!("the history of {id} holds {twice:?} twice"));
        }
        self.witness
            .evidence
            .lock()
            .steers_sent
            .extend(steers.into_iter().map(String::from));
        if *self.info.name == *FOREIGN_MODEL {
            self.witness.violation(
                9,
                format!("{id} used a model that its session does not have"),
            );
        }
    }

    async fn reply(&self, scene: &Scene, stream: &mut dyn Stream) -> Result<Reply, ModelError> {
        let (cast, mut rng) = (&self.cast, self.cast.fork());
        pass(cast.moment(&mut rng)).await;
        let is_summary = scene.tools.is_empty();
        let roll = if cast.calm.is_cancelled() || is_summary {
            0
        } else {
            rng.u8(..100)
        };
        let text = if rng.u8(..8) > 0 || is_summary {
            format!("text {}", rng.u32(..))
        } else {
            String::new()
        };
        stream.text(&text);
        stream.usage(crate::Usage {
            input: 10,
            output: 1,
            ..Default::default()
        });

        let calls = if roll < 25 {
            0
        } else {
            [1, 1, 1, 2, 3][rng.usize(..5)]
        };
        let calls = (0..calls).map(|_| Part::Call(self.call(scene, &mut rng)));
        let mut reply = Reply {
            parts: [Part::Text(text)].into_iter().chain(calls).collect(),
            truncated: false,
        };
        self.witness.evidence.lock().faults += u64::from(roll >= 88);
        match roll {
            ..88 => {}
            88..92 => crash("a turn crashed"),
            92 => return Err(ModelError::Fatal("a fatal error".into())),
            93 => reply.truncated = true,
            94 => return Err(ModelError::Overflow("an overflow".into())),
            // On the real clock, the pause before a retry would be most of the scenario.
            95..98 if !cast.real => {
                let retry_after = rng.bool().then_some(Duration::from_secs(1));
                return Err(ModelError::Transient {
                    message: "a cut stream".into(),
                    retry_after,
                });
            }
            _ => cast.calm.cancelled().await,
        }
        Ok(reply)
    }

    fn call(&self, scene: &Scene, rng: &mut Rng) -> ToolCall {
        let (cast, unique) = (&self.cast, rng.u64(..));
        let die = rng.u8(..12) == 0;
        let work = json!({"ms": cast.moment(rng).as_millis() as u64, "die": die, "unique": unique});
        let (name, arguments) = match rng.u8(..20) {
            0..3 => (
                "delegate",
                json!({"agent": cast.agent(rng), "prompt": DELEGATED}),
            ),
            3..11 => ("subagent", self.delegation(scene, rng)),
            11 => (FORBIDDEN, work),
            12 if cast.real => (
                "write",
                json!({"path": format!("../{OUTSIDE}"), "content": unique.to_string()}),
            ),
            13 if cast.real => (
                "bash",
                json!({"command": format!("{BACKGROUND_JOB} # {unique}")}),
            ),
            14.. if !cast.tools.is_empty() => {
                let (name, arguments) = &cast.tools[rng.usize(..cast.tools.len())];
                (name.as_str(), arguments(unique))
            }
            _ => {
                self.witness.evidence.lock().faults += u64::from(die);
                ("work", work)
            }
        };
        // Servers send no id, or the same one again and again.
        let id = ["".into(), "call_0".into(), format!("call_{unique}")][rng.usize(..3)].clone();
        ToolCall {
            id,
            name: name.into(),
            arguments: arguments.to_string(),
            opaque: None,
        }
    }

    fn delegation(&self, scene: &Scene, rng: &mut Rng) -> Value {
        let spawn = |rng: &mut Rng| {
            let model = (rng.u8(..20) == 0).then_some(FOREIGN_MODEL);
            json!({"agent": self.cast.agent(rng), "label": "child", "prompt": "work", "model": model})
        };
        let Some(child) = rng.choice(scene.children()) else {
            return json!({"action": "spawn", "spawns": Vec::from_iter((0..rng.u8(1..4)).map(|_| spawn(rng)))});
        };
        match rng.u8(..14) {
            0 | 1 => json!({"action": "spawn", "spawns": [spawn(rng)]}),
            2..6 => json!({"action": "join"}),
            6 => json!({"action": "join", "waitFor": "any"}),
            7 => {
                json!({"action": "join", "subagentIds": [child], "waitMs": self.cast.moment(rng).as_millis() as u64})
            }
            8 => {
                json!({"action": "steer", "messages": [{"subagentId": child, "message": format!("{STEER}{}", rng.u64(..))}]})
            }
            9 => json!({"action": "cancel", "subagentIds": [child]}),
            10 | 11 => {
                json!({"action": "resume", "resumes": [{"subagentId": child, "prompt": "more"}]})
            }
            12 => json!({"action": "inspect", "subagentIds": [child]}),
            _ => {
                self.witness
                    .evidence
                    .lock()
                    .doomed
                    .extend(child.parse::<SubagentId>());
                json!({"action": "remove", "subagentIds": [child]})
            }
        }
    }
}
