//! Running the tool calls of one reply.

use std::{collections::VecDeque, mem::replace, panic, sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};
use tracing::Instrument;

use super::{
    conversation::Conversation,
    run::{Run, TaskGuard},
    stop::Stop,
    telemetry,
};
use crate::{
    environment::{Action, CallEffect, Offered, Passage, PassageKind, Verdict, judge},
    protocol::{
        Answer, CallState, Content, Entry, ProposedCall, ToolCall, ToolDefinition, ToolResult,
        notes,
        session::{Ask, CallEnd, CallStart, Directive, Progress},
        text,
    },
    tools::{self, ToolContext, ToolEnvironment, ToolError},
};

/// How many calls of one reply work at once. Those that only wait are not counted.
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
    /// An earlier worker has left it open, so it may have asked for an approval already.
    is_inherited: bool,
    /// It was approved with other arguments than the model wrote, and `call` has those.
    is_changed: bool,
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
    pub async fn run_open_calls(
        &self,
        conversation: &mut Conversation,
        are_inherited: bool,
    ) -> Result<(), Stop> {
        let numbered = (conversation.next_call..).zip(conversation.transcript.open_calls());
        let run = conversation.run.clone();
        let mut next = VecDeque::from_iter(numbered.map(|(number, (_, call, state))| Call {
            is_inherited: are_inherited,
            ..self.prepare(&run, number, call, state)
        }));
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
                let span = telemetry::tool_span(&run.span, &call.call);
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
            is_inherited: false,
            is_changed: false,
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
    async fn run(mut self) -> Result<impl Iterator<Item = Entry>, Stop> {
        let (permit, began) = (self.permit().await?, Instant::now());
        let (content, outcome) = match &permit {
            Ok(offered) => match self.invoke(offered).await? {
                Ok(content) => (content, "ok"),
                Err(content) => (content, "tool_error"),
            },
            Err(refusal) => (refusal.into(), "refused"),
        };
        // A model can make up any number of names.
        let tool = self
            .tool
            .as_ref()
            .map_or("unknown", |it| &it.definition.name);
        telemetry::tool_ended(tool, outcome, began);
        let end = CallEnd {
            number: self.cx.call(),
            tool: text::head(&self.call.name, 64).into(),
            result: ToolResult {
                call_id: self.call.id,
                is_error: outcome != "ok",
                content,
            },
            file: self.cx.stamped_file(),
            was_wait: self.effect == CallEffect::Waits,
        };
        let entries = end.clone().into_entries();
        self.run.tell(Progress::FinishCall(end));
        Ok(entries)
    }

    /// The tool, or what to tell the model instead.
    async fn permit(&mut self) -> Result<Result<Offered, String>, Stop> {
        let is_free = self.run.port.env.options.policies.is_empty() && !self.is_inherited;
        let Some(offered) = self.tool.clone().ok().filter(|_| !is_free) else {
            return Ok(self.tool.clone());
        };
        // Boxed, so that what few calls need is no part of each.
        let refusal = Box::pin(self.refusal()).await?;
        self.effect = (offered.effect)(&self.call.arguments);
        Ok(refusal.map_or(Ok(offered), |why| {
            Err(format!("The host denied this call: {why}"))
        }))
    }

    /// Asks the policies, and a person if they say so.
    async fn refusal(&mut self) -> Result<Option<String>, Stop> {
        let earlier = match self.is_inherited {
            true => self.approval(None).await?,
            false => None,
        };
        // A wait that is taken up again was permitted when it began.
        let is_judged = self.cx.is_resumed();
        // Another process may have stricter policies than the one that asked.
        let may_be_stale = earlier.is_some() && self.run.briefing.is_continued;
        let answer = match earlier {
            None if is_judged => None,
            None => match self.judge().await {
                Verdict::Allow => None,
                Verdict::Deny(why) => return Ok(Some(why)),
                Verdict::Ask(question) => self.approval(Some(question.into())).await?,
            },
            answer => answer,
        };
        match answer {
            Some(Answer::Deny(why)) => return Ok(Some(why.to_string())),
            Some(Answer::AllowWith(arguments)) => {
                (self.call.arguments, self.is_changed) = (arguments.to_string(), true)
            }
            _ => {}
        }
        if !is_judged
            && (self.is_changed || may_be_stale)
            && let Verdict::Deny(why) = self.judge().await
        {
            return Ok(Some(why));
        }
        Ok(None)
    }

    async fn judge(&self) -> Verdict {
        let (name, arguments) = (self.call.name.clone(), self.call.arguments.clone());
        judge(
            &self.run.port.env.options.policies,
            &self.run.place,
            Action::Tool { name, arguments },
        )
        .await
    }

    /// Waits for the answer to its approval, if it has asked for one or does so now with this `question`.
    async fn approval(&self, question: Option<Arc<str>>) -> Result<Option<Answer>, Stop> {
        let call = || ProposedCall {
            tool: self.call.name.as_str().into(),
            arguments: self.call.arguments.as_str().into(),
        };
        let ask = Ask {
            key: format!("approval:{}", self.call.id).into(),
            call: question.is_some().then(call),
            text: question,
        };
        self.run
            .client(self.cx.call())
            .ask(ask)
            .await
            .map_err(Stop::refused)
    }

    async fn invoke(&self, offered: &Offered) -> Result<Result<Content, Content>, Stop> {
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
        Ok(self.finish(offered, outcome).await)
    }

    /// What the model gets of a call's outcome.
    async fn finish(
        &self,
        offered: &Offered,
        outcome: Result<String, ToolError>,
    ) -> Result<Content, Content> {
        let mut is_error = outcome.is_err();
        // Keys and whatever a guardrail looks for go before the cut, which could leave half of one.
        let mut text = self
            .cx
            .mask(outcome.unwrap_or_else(|error| error.to_string()));
        let (env, mut media) = (&self.run.port.env, self.cx.attachments());
        if env.screens(!media.is_empty()) {
            let kind = PassageKind::ToolResult(self.call.name.as_str().into());
            let passage = Passage::new(&self.run.place, kind, Content::compose(media, text.into()));
            let withheld = |why| format!("The call has run, but its result is withheld: {why}");
            (media, text) = Box::pin(env.admit(passage))
                .await
                .map_err(withheld)?
                .split();
        }
        if !offered.is_own {
            let fitted = tools::fit(text, offered.tool.max_output_bytes());
            is_error |= fitted.is_err();
            text = fitted.unwrap_or_else(|cut| cut);
        }
        if self.is_changed {
            text.insert_str(0, &notes::changed_arguments(&self.call.arguments));
        }
        let content = Content::compose(media, text.into());
        if is_error { Err(content) } else { Ok(content) }
    }
}
