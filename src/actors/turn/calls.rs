//! Running the tool calls of one reply.

use std::{collections::VecDeque, mem::replace, panic, sync::Arc};

use tokio::{sync::oneshot, task::JoinSet, time::timeout};
use tracing::Instrument;

use super::Turns;
use crate::{
    actors::{
        Action, Approval, Verdict,
        job::Job,
        policy,
        session::{OpenCall, Wait},
        toolbox::{Effect, Offered},
    },
    protocol::{ToolCall, ToolResult, text},
    tools::{self, ToolContext},
};

/// How many calls of one reply work at once. Those that only wait for children are not counted.
const MAX_AT_ONCE: usize = 16;

struct Call {
    job: Arc<Job>,
    call: ToolCall,
    /// The tool, or what to tell the model instead.
    tool: Result<Offered, String>,
    effect: Effect,
    cx: ToolContext,
}

/// How many calls with each effect are running.
#[derive(Default)]
struct Running([usize; 4]);

impl Running {
    fn count(&mut self, effect: Effect) -> &mut usize {
        &mut self.0[effect as usize]
    }

    /// Whether the next call in the model's order may begin.
    fn admits(&mut self, next: Effect) -> bool {
        let [reads, changes, manages, waits] = [
            Effect::Reads,
            Effect::Changes,
            Effect::Manages,
            Effect::Waits,
        ]
        .map(|it| *self.count(it));
        match next {
            _ if changes > 0 => false,
            Effect::Changes => reads + manages + waits == 0,
            // A join must see the children that the calls before it start.
            Effect::Waits => manages == 0,
            Effect::Reads | Effect::Manages => reads + manages < MAX_AT_ONCE,
        }
    }
}

impl Turns {
    /// Runs the calls until each has given the session its result: one that changes things alone and
    /// in the model's order, and the rest side by side.
    ///
    /// Each has a task of its own, so that one which blocks its thread holds up nothing else.
    pub(super) async fn run_calls(&self, calls: Vec<OpenCall>) -> Option<()> {
        let mut next = VecDeque::from_iter(calls.into_iter().map(|open| self.prepare(open)));
        let (mut tasks, mut running, mut held_back) = (JoinSet::new(), Running::default(), 0);
        loop {
            let mut ready = Vec::new();
            while let Some(call) = next.pop_front_if(|call| running.admits(call.effect)) {
                *running.count(call.effect) += 1;
                ready.push(call);
            }
            if replace(&mut held_back, next.len()) != held_back {
                self.job
                    .tell(move |state, job| state.hold_back(job, held_back));
            }
            for call in ready {
                let span = tracing::info_span!(
                    parent: &self.job.span,
                    "execute_tool",
                    gen_ai.operation.name = "execute_tool",
                    gen_ai.tool.name = call.call.name,
                    gen_ai.tool.call.id = call.call.id,
                );
                let (busy, effect) = (self.busy.clone(), call.effect);
                let task = async move {
                    let _busy = busy;
                    call.run().await.map(|()| effect)
                };
                tasks.spawn(task.instrument(span));
            }
            match tasks.join_next().await {
                None => {
                    self.scope.end_reply();
                    return Some(());
                }
                Some(Ok(Some(effect))) => *running.count(effect) -= 1,
                // It was not let run, so those after it must not either. The others may finish.
                Some(Ok(None)) => next.clear(),
                Some(Err(error)) => panic::resume_unwind(error.try_into_panic().ok()?),
            }
        }
    }

    fn prepare(
        &self,
        OpenCall {
            number,
            call,
            resumed,
        }: OpenCall,
    ) -> Call {
        let tool = self.tool(&call.name);
        let busy = Arc::downgrade(&self.busy);
        Call {
            job: self.job.clone(),
            effect: tool
                .as_ref()
                .map_or(Effect::Reads, |it| (it.effect)(&call.arguments)),
            cx: ToolContext::new(self.scope.clone(), number, busy as _).resuming(resumed),
            tool,
            call,
        }
    }

    fn tool(&self, name: &str) -> Result<Offered, String> {
        let offered = self
            .tools
            .iter()
            .find(|offered| offered.definition.name == name);
        offered.cloned().ok_or_else(|| {
            let own = text::some_of(self.definitions.iter().map(|definition| &definition.name));
            format!(
                "You have no tool {:?}. Your tools: {own}.",
                text::head(name, 80)
            )
        })
    }
}

impl Call {
    async fn run(self) -> Option<()> {
        let outcome = match self.permit().await {
            Ok(offered) => self.invoke(offered).await?,
            Err(refusal) => Err(refusal),
        };
        let (number, name, file) = (self.cx.call(), self.call.name, self.cx.stamped_file());
        let result = ToolResult {
            call_id: self.call.id,
            is_error: outcome.is_err(),
            content: outcome.unwrap_or_else(|error| error),
        };
        self.job
            .tell(move |state, job| state.tool_finished(job, number, &name, result, file));
        Some(())
    }

    async fn permit(&self) -> Result<Offered, String> {
        let offered = self.tool.clone()?;
        // A wait that is taken up again was permitted when it began.
        let policies = &self.job.session.env.options.policies;
        if policies.is_empty() || self.cx.is_resumed() {
            return Ok(offered);
        }
        let (name, arguments) = (self.call.name.clone(), self.call.arguments.clone());
        let allowed = match Box::pin(policy::judge(
            policies,
            &self.job.place,
            Action::Tool { name, arguments },
        ))
        .await
        {
            Verdict::Allow => Ok(()),
            Verdict::Deny(why) => Err(why),
            Verdict::Ask(question) => Box::pin(self.get_approval(question))
                .await
                .map_err(Into::into),
        };
        allowed
            .map(|()| offered)
            .map_err(|why| format!("The host denied this call: {why}"))
    }

    async fn get_approval(&self, question: String) -> Result<(), &'static str> {
        let (job, number) = (&self.job, self.cx.call());
        let approver = job
            .session
            .approver()
            .ok_or("it needs an approval, and there is nobody to ask")?;
        job.tell(move |state, job| state.awaits(job, number, Wait::Approval));
        let (answer, answered) = oneshot::channel();
        let approval = Approval {
            place: job.place.clone(),
            tool: self.call.name.clone(),
            arguments: self.call.arguments.clone(),
            question,
            answer,
        };
        let approved = async move {
            let asked = approver.send(approval).await.is_ok();
            drop(approver);
            asked && answered.await == Ok(true)
        };
        tokio::select! {
            biased;
            approved = approved => approved.then_some(()).ok_or("it was not approved"),
            () = job.signals.until(|flags| flags.draining) => Err("the host is restarting; ask again"),
        }
    }

    /// The tool runs only once its start is in the archive, so a recovery knows of it.
    async fn invoke(&self, offered: Offered) -> Option<Result<String, String>> {
        let (id, number) = (self.call.id.clone(), self.cx.call());
        let name: Arc<str> = self.call.name.as_str().into();
        let arguments: Arc<str> = text::head(&self.call.arguments, 200).into();
        let is_wait = self.effect == Effect::Waits;
        let wait = is_wait.then(|| self.cx.call_id().into());
        let limit = (self.job)
            .with_slot(move |state, job| state.start_tool(job, number, id, name, arguments, wait))
            .await?;
        let call = offered.tool.call(self.cx.clone(), &self.call.arguments);
        let outcome = match limit.filter(|_| !is_wait && self.effect != Effect::Manages) {
            Some(limit) => Box::pin(timeout(limit, call)).await.unwrap_or_else(|_| {
                Err(format!(
                    "The call was stopped at its limit of {} ms: outcome unknown.",
                    limit.as_millis()
                )
                .into())
            }),
            None => call.await,
        };
        // Keys are masked before the cut, which could leave half of one.
        let fit = |output| match (self.cx.mask(output), offered.is_own) {
            (output, true) => output,
            (output, false) => tools::cut(output),
        };
        Some(outcome.map(fit).map_err(|error| fit(error.to_string())))
    }
}
