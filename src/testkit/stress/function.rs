//! The code of a scenario that starts children: a function, and a tool.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use tokio::time::timeout;

use super::{
    Plays,
    ledger::{Brief, Job},
    op::moment,
    player::Script,
    questions::{ANSWER, FLEETING},
    setting::FUNCTION,
    time::pass,
    tools::FAN_OUT,
    witness::{Witness, session_of},
};
use crate::{
    AgentContext, AgentResult, Code, Error, Report, Result, Task, testkit::crash, tool_fn,
    tools::Tool,
};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct FanOut {
    prompts: Vec<String>,
    race: bool,
}

pub fn fan_out() -> impl Tool {
    tool_fn(
        FAN_OUT,
        "Runs children.",
        |cx, FanOut { prompts, race }| async move {
            let (children, tasks) = (
                cx.children()?,
                Vec::from_iter(prompts.iter().map(|it| Task::new("any", it))),
            );
            match race {
                true => _ = children.race(tasks).await?,
                false => _ = children.map(tasks, 2).await?,
            }
            Ok("fanned out")
        },
    )
}

/// One call of the function. What it does follows from its prompt and the seed, as a real one's would.
struct Call {
    cx: AgentContext,
    script: Arc<Script>,
    witness: Arc<Witness>,
    brief: Brief,
    rng: Rng,
}

pub async fn call(
    cx: AgentContext,
    prompt: String,
    script: Arc<Script>,
    witness: Arc<Witness>,
) -> AgentResult<String> {
    let brief = Brief::parse(&prompt).ok_or("it has no brief")?;
    let mut hasher = DefaultHasher::new();
    (script.setting.seed, &prompt).hash(&mut hasher);
    let mut call = Call {
        cx,
        script,
        witness,
        brief,
        rng: Rng::with_seed(hasher.finish()),
    };
    for number in 0..call.rng.u8(1..6) {
        match call.act(number).await {
            Err(error) if error.code == Code::Closed => {
                call.witness.violation(
                    19,
                    "a function was told that it is ending, and could go on".into(),
                );
                return Err(error.into());
            }
            // After these it can be continued.
            Err(error) if matches!(error.code, Code::InvalidRequest | Code::Archive) => {
                return Err(error.into());
            }
            _ => call.cx.steers(),
        };
    }
    let (place, output) = (call.cx.place(), format!("\"text {}\"", call.rng.u32(..)));
    let answers = &mut call.witness.evidence().sessions[session_of(place)].answers;
    answers.insert((place.subagent, place.generation), Some(output.clone()));
    Ok(output)
}

impl Call {
    async fn act(&mut self, number: u8) -> Result<()> {
        let (key, ms) = (
            format!("{} / {number}", self.brief),
            moment(&mut self.rng, self.script.setting.real),
        );
        let (roll, [first, second, third]) = (self.rng.u8(..12), [(); 3].map(|()| self.task()));
        let (cx, patience) = (&self.cx, Duration::from_millis(ms));
        let mut reports = Vec::new();
        match roll {
            0 | 1 => self.step(&key, ms, true).await?,
            2 => reports.push(cx.run(self.once(first)).await?),
            3 => {
                reports = cx
                    .map([first, second, third].map(|it| self.once(it)), 2)
                    .await?
            }
            4 => self.is_as_before(
                &key,
                cx.race([first, second].map(|it| self.once(it)))
                    .await?
                    .prompt
                    .to_string(),
            ),
            5 => {
                let child = cx.spawn(self.once(first).key(&key)).await?;
                while child.join().await?.question.is_some() && ms > 0 {
                    child.steer("from a function").await?;
                }
            }
            6 => {
                let question = format!("unique {key}");
                let answer = cx.ask(&question).await?;
                if answer.strip_prefix(ANSWER).is_some_and(|it| it != question) {
                    self.witness
                        .violation(20, format!("{question:?} got the {answer}"));
                }
                self.is_as_before(&key, answer);
            }
            7 => reports.push(
                futures::future::try_join(cx.run(self.once(first)), self.step(&key, ms, false))
                    .await?
                    .0,
            ),
            // It is no function, since one that is given up and then retried rightly asks its questions again.
            8 => _ = timeout(patience, cx.run(Task::new("any", first.prompt))).await,
            9 => _ = timeout(patience, cx.ask(format!("{key} {FLEETING}"))).await,
            10 => _ = timeout(patience, cx.next_steer()).await,
            _ => {
                let dying = async {
                    pass(ms).await;
                    let is_first = self.job(|job| job.steps.insert(key.clone()));
                    if is_first == Some(true) {
                        crash("a function crashed")
                    } else {
                        Ok::<_, Error>(())
                    }
                };
                reports.push(
                    futures::future::try_join(cx.run(self.once(first)), dying)
                        .await?
                        .0,
                );
            }
        }
        for Report { info, output } in reports {
            self.is_as_before(
                &info.prompt,
                format!("{} {} {output:?}", info.id, info.status),
            );
        }
        Ok(())
    }

    fn task(&mut self) -> Task {
        let (plays, part) = (Plays::ALL[self.rng.usize(..8).min(4)], self.rng.u32(1..));
        // No budget bounds functions that only start each other.
        let nests = self.rng.u8(..6) == 0 && self.cx.place().ancestors.len() < 2;
        Task::new(
            if nests { FUNCTION } else { "any" },
            Brief {
                plays,
                part,
                ..self.brief
            }
            .to_string(),
        )
    }

    /// Has the model notice if two subagents work on `task`.
    fn once(&self, task: Task) -> Task {
        self.job(|job| _ = job.runners.entry(task.prompt.clone()).or_default());
        task
    }

    /// Changes the job, unless a restore has rewound it.
    fn job<T>(&self, change: impl FnOnce(&mut Job) -> T) -> Option<T> {
        self.witness.evidence().sessions[session_of(self.cx.place())]
            .job(self.brief.job)
            .map(change)
    }

    /// Beside a wait, a step holds no slot, and so is not counted unless it `is_alone`.
    async fn step(&self, key: &str, ms: u64, is_alone: bool) -> Result<()> {
        let work = async {
            let _at_work =
                is_alone.then(|| self.witness.begin(self.cx.place(), Some(self.brief.job)));
            if self.job(|job| job.steps.insert(key.into())) == Some(false) {
                self.witness
                    .violation(19, format!("the step {key:?} has run twice"));
            }
            pass(ms).await;
            Ok(())
        };
        self.cx.step(key, work).await
    }

    /// A value must be the one that earlier calls got.
    fn is_as_before(&self, key: &str, value: String) {
        let before = self.job(|job| {
            job.values
                .entry(key.into())
                .or_insert(value.clone())
                .clone()
        });
        if let Some(before) = before.filter(|it| *it != value) {
            self.witness
                .violation(19, format!("{key:?} gave {before}, and now gives {value}"));
        }
    }
}
