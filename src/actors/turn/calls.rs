//! Running the tool calls of one reply.

use std::{collections::BTreeSet, panic, sync::Arc};

use tokio::{sync::oneshot, task::JoinSet};
use tracing::Instrument;

use super::Turns;
use crate::{
    actors::{
        Action, Approval, Verdict,
        job::Job,
        policy,
        session::{OpenCall, Wait},
        toolbox::Offered,
    },
    protocol::{ToolCall, ToolResult, text},
    tools::{self, ToolContext},
};

/// The tools whose calls in one reply take effect in the order in which the model wrote them.
const IN_ORDER: [&str; 2] = ["edit", "write"];

struct Call {
    job: Arc<Job>,
    call: ToolCall,
    /// The tool, or what to tell the model instead.
    tool: Result<Offered, String>,
    cx: ToolContext,
    /// Resolves when the call that must come first is over.
    after: Option<oneshot::Receiver<()>>,
}

impl Turns {
    /// Runs the calls side by side, until each has given the session its result.
    ///
    /// Each has a task of its own, so that one which blocks its thread holds up nothing else.
    pub(super) async fn run_calls(&self, calls: Vec<OpenCall>) {
        let in_order = calls.iter().filter(|it| IN_ORDER.contains(&&*it.call.name));
        let in_order = BTreeSet::from_iter(in_order.map(|it| it.number));
        if in_order.len() > 1 {
            let queue = in_order.clone();
            self.job
                .tell(move |state, job| state.queue_calls(job, queue));
        }
        let (mut running, mut last_in_order) = (JoinSet::new(), None);
        for OpenCall {
            number,
            call,
            resumed,
        } in calls
        {
            let span = tracing::info_span!(
                parent: &self.job.span,
                "execute_tool",
                gen_ai.operation.name = "execute_tool",
                gen_ai.tool.name = call.name,
                gen_ai.tool.call.id = call.id,
            );
            let (over, is_over) = in_order
                .contains(&number)
                .then(oneshot::channel::<()>)
                .unzip();
            let busy = self.busy.clone();
            let call = Call {
                job: self.job.clone(),
                tool: self.tool(&call.name),
                call,
                cx: ToolContext::new(self.scope.clone(), number, Arc::downgrade(&busy) as _)
                    .resuming(resumed),
                after: is_over.and_then(|is_over| last_in_order.replace(is_over)),
            };
            let task = async move {
                let _held = (busy, over);
                call.run().await
            };
            running.spawn(task.instrument(span));
        }
        while let Some(ended) = running.join_next().await {
            if let Err(Ok(panic)) = ended.map_err(|error| error.try_into_panic()) {
                panic::resume_unwind(panic);
            }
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
    async fn run(mut self) -> Option<()> {
        let permitted = self.permit().await;
        if let Some(earlier) = self.after.take() {
            let _ = earlier.await;
        }
        let outcome = match permitted {
            Ok(offered) => self.invoke(offered).await?,
            Err(refusal) => Err(refusal),
        };
        let (number, name) = (self.cx.call(), self.call.name);
        let result = ToolResult {
            call_id: self.call.id,
            is_error: outcome.is_err(),
            content: outcome.unwrap_or_else(|error| error),
        };
        self.job
            .tell(move |state, job| state.tool_finished(job, number, &name, result));
        Some(())
    }

    async fn permit(&self) -> Result<Offered, String> {
        let offered = self.tool.clone()?;
        // A wait that is taken up again was permitted when it began.
        let policy = self.job.session.env.options.policy.as_ref();
        let Some(policy) = policy.filter(|_| !self.cx.is_resumed()) else {
            return Ok(offered);
        };
        let (name, arguments) = (self.call.name.clone(), self.call.arguments.clone());
        let allowed = match Box::pin(policy::judge(
            policy,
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
        let wait = (offered.is_wait)(&self.call.arguments).then(|| self.cx.call_id().into());
        self.job
            .with_slot(move |state, job| state.start_tool(job, number, id, name, arguments, wait))
            .await?;
        let outcome = offered
            .tool
            .call(self.cx.clone(), &self.call.arguments)
            .await;
        let cut = |output| {
            if offered.is_own {
                output
            } else {
                tools::cut(output)
            }
        };
        Some(outcome.map(cut).map_err(|error| cut(error.to_string())))
    }
}
