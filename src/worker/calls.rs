//! Running the tool calls of one reply.

use std::{collections::VecDeque, mem::replace, panic, sync::Arc, time::Duration};

use tokio::{sync::oneshot, task::JoinSet, time::timeout};
use tracing::Instrument;

use super::{
    conversation::Conversation,
    run::{Run, TaskGuard},
    stop::Stop,
};
use crate::{
    environment::{Action, Approval, CallEffect, Offered, Verdict, judge},
    protocol::{
        CallState, Entry, ToolCall, ToolDefinition, ToolResult,
        session::{CallEnd, CallStart, Directive, Progress},
        text,
    },
    tools::{self, ToolContext, ToolEnvironment},
};

/// How many calls of one reply work at once. Those that only wait for children are not counted.
const MAX_AT_ONCE: usize = 16;

/// The tools of one generation.
pub struct Toolset {
    tools: Vec<Offered>,
    pub definitions: Vec<Arc<ToolDefinition>>,
    /// The length of those in JSON.
    pub bytes: usize,
    environment: Arc<ToolEnvironment>,
    guard: TaskGuard,
}

struct Call {
    run: Arc<Run>,
    call: ToolCall,
    /// The tool, or what to tell the model instead.
    tool: Result<Offered, String>,
    effect: CallEffect,
    cx: ToolContext,
}

/// How many calls with each effect are running.
#[derive(Default)]
struct Running([usize; 4]);

impl Running {
    fn count(&mut self, effect: CallEffect) -> &mut usize {
        &mut self.0[effect as usize]
    }

    /// Whether the next call in the model's order may begin.
    fn admits(&mut self, next: CallEffect) -> bool {
        use CallEffect::{Changes, Manages, Reads, Waits};
        let [reads, changes, manages, waits] =
            [Reads, Changes, Manages, Waits].map(|it| *self.count(it));
        match next {
            _ if changes > 0 => false,
            Changes => reads + manages + waits == 0,
            // A join must see the children that the calls before it start.
            Waits => manages == 0,
            Reads | Manages => reads + manages < MAX_AT_ONCE,
        }
    }
}

impl Toolset {
    pub fn new(tools: Vec<Offered>, environment: ToolEnvironment, guard: TaskGuard) -> Self {
        let definitions = Vec::from_iter(tools.iter().map(|offered| offered.definition.clone()));
        Self {
            bytes: serde_json::to_vec(&definitions).map_or(0, |json| json.len()),
            definitions,
            tools,
            environment: environment.into(),
            guard,
        }
    }

    /// Runs the calls that lack a result until each has one: a call that changes things alone and in
    /// the model's order, and the rest side by side.
    ///
    /// Each has a task of its own, so that one which blocks its thread holds up nothing else.
    pub async fn run_open_calls(&self, conversation: &mut Conversation) -> Result<(), Stop> {
        let numbered = (conversation.next_call..).zip(conversation.transcript.open_calls());
        let run = conversation.run.clone();
        let mut next = VecDeque::from_iter(
            numbered.map(|(number, (_, call, state))| self.prepare(&run, number, call, state)),
        );
        conversation.next_call += next.len() as u32;
        let may_fork = (next.iter())
            .any(|call| matches!(call.effect, CallEffect::Manages | CallEffect::Waits));
        *run.live_view.transcript.lock() = may_fork.then(|| conversation.transcript.clone().into());
        let (mut tasks, mut running, mut held_back) = (JoinSet::new(), Running::default(), 0);
        loop {
            let mut ready = Vec::new();
            while let Some(call) = next.pop_front_if(|call| running.admits(call.effect)) {
                *running.count(call.effect) += 1;
                ready.push(call);
            }
            if replace(&mut held_back, next.len()) != held_back {
                run.tell(Progress::HoldBack(held_back));
            }
            for call in ready {
                let span = tracing::info_span!(
                    parent: &run.span,
                    "execute_tool",
                    gen_ai.operation.name = "execute_tool",
                    gen_ai.tool.name = call.call.name,
                    gen_ai.tool.call.id = call.call.id,
                );
                let (guard, effect) = (self.guard.clone(), call.effect);
                let task = async move {
                    let _guard = guard;
                    (effect, call.run().await)
                };
                tasks.spawn(task.instrument(span));
            }
            match tasks.join_next().await {
                None => break,
                Some(Ok((effect, entries))) => {
                    conversation.apply(entries?);
                    *running.count(effect) -= 1;
                }
                Some(Err(error)) => {
                    panic::resume_unwind(error.try_into_panic().or(Err(Stop::DECIDED))?)
                }
            }
        }
        run.live_view.transcript.lock().take();
        self.environment.end_reply();
        Ok(())
    }

    fn prepare(&self, run: &Arc<Run>, number: u32, call: &ToolCall, state: &CallState) -> Call {
        let (tool, guard) = (self.tool(&call.name), Arc::downgrade(&self.guard));
        let resumed = match state {
            CallState::Waiting(id) => Some(id.clone()),
            _ => None,
        };
        Call {
            run: run.clone(),
            effect: tool
                .as_ref()
                .map_or(CallEffect::Reads, |it| (it.effect)(&call.arguments)),
            cx: ToolContext::new(self.environment.clone(), number, guard as _).resuming(resumed),
            tool,
            call: call.clone(),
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
    /// Gives the session its result, and then the entries that this adds to the history.
    async fn run(self) -> Result<impl Iterator<Item = Entry>, Stop> {
        let outcome = match self.permit().await {
            Ok(offered) => self.invoke(offered).await?,
            Err(refusal) => Err(refusal),
        };
        let end = CallEnd {
            number: self.cx.call(),
            tool: text::head(&self.call.name, 64).into(),
            result: ToolResult {
                call_id: self.call.id,
                is_error: outcome.is_err(),
                content: self.cx.result(outcome.unwrap_or_else(|error| error)),
            },
            file: self.cx.stamped_file(),
            was_wait: self.effect == CallEffect::Waits,
        };
        let entries = end.clone().into_entries();
        self.run.tell(Progress::FinishCall(end));
        Ok(entries)
    }

    async fn permit(&self) -> Result<Offered, String> {
        let offered = self.tool.clone()?;
        // A wait that is taken up again was permitted when it began.
        let policies = &self.run.port.env.options.policies;
        if policies.is_empty() || self.cx.is_resumed() {
            return Ok(offered);
        }
        let (name, arguments) = (self.call.name.clone(), self.call.arguments.clone());
        let allowed = match Box::pin(judge(
            policies,
            &self.run.place,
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
        let approver = self
            .run
            .port
            .approver()
            .ok_or("it needs an approval, and there is nobody to ask")?;
        self.run.tell(Progress::AwaitApproval(self.cx.call()));
        let (answer, answered) = oneshot::channel();
        let approval = Approval {
            place: self.run.place.clone(),
            tool: self.call.name.clone(),
            arguments: self.call.arguments.clone(),
            question,
            answer,
        };
        let asked = approver.send(approval).await.is_ok();
        drop(approver);
        (asked && answered.await == Ok(true))
            .then_some(())
            .ok_or("it was not approved")
    }

    async fn invoke(&self, offered: Offered) -> Result<Result<String, String>, Stop> {
        let start = CallStart {
            number: self.cx.call(),
            call_id: self.call.id.clone(),
            tool: self.call.name.as_str().into(),
            arguments: text::head(&self.call.arguments, 200).into(),
            wait: (self.effect == CallEffect::Waits).then(|| self.cx.call_id().into()),
        };
        let Directive::Call { limit_ms } = self.run.ask(Progress::StartCall(start)).await? else {
            unreachable!("a call is told to run");
        };
        let call = offered.tool.call(self.cx.clone(), &self.call.arguments);
        let works = matches!(self.effect, CallEffect::Reads | CallEffect::Changes);
        let outcome = match limit_ms.filter(|_| works) {
            Some(limit) => Box::pin(timeout(Duration::from_millis(limit), call))
                .await
                .unwrap_or_else(|_| {
                    Err(format!(
                        "The call was stopped at its limit of {limit} ms: outcome unknown."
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
        Ok(outcome.map(fit).map_err(|error| fit(error.to_string())))
    }
}
