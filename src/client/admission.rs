//! Putting what callers bring through the guardrails and the check of files, before the session sees it.

use std::{collections::HashMap, mem::take, sync::Arc};

use super::calls::Client;
use crate::{
    environment::{Passage, PassageKind},
    protocol::{
        Answer, Code, Content, History, Message, Part, QuestionId, Result, Setup, SubagentId, Task,
        Transcript, check_prompt, notes, session::Fork,
    },
};

/// The most text in an imported history, which is far more than any model takes.
const MAX_HISTORY_BYTES: usize = 16 << 20;

/// The agent and the context of the subagent that something is for.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a str, pub &'a Option<Arc<serde_json::Value>>);

impl<'a> From<&'a Setup> for Reader<'a> {
    fn from(setup: &'a Setup) -> Self {
        Self(&setup.agent, &setup.context)
    }
}

impl Client {
    /// The error says that it is about `what`.
    async fn admit(
        &self,
        Reader(agent, context): Reader<'_>,
        kind: PassageKind,
        content: Content,
        what: &str,
    ) -> Result<Content> {
        let passage = Passage {
            session: self.port.env.id.clone(),
            agent: agent.into(),
            kind,
            content,
            context: context.clone(),
        };
        let admitted = Box::pin(self.port.env.admit(passage)).await;
        admitted.map_err(|error| error.code.with(format!("{what}: {error}")))
    }

    /// `last` is the setup of the conversation that `task` goes on with, if there is one.
    pub(super) async fn admit_prompt(&self, last: Option<&Setup>, task: &mut Task) -> Result<()> {
        if task.prompt.trim().is_empty() && !task.attachments.is_empty() {
            task.prompt = notes::NO_CAPTION.into();
        }
        check_prompt("prompt", &task.prompt)?;
        if !self.port.env.screens(!task.attachments.is_empty()) {
            return Ok(());
        }
        let context = self
            .planner(&*self.definitions().await, None)
            .context(task, last)?;
        let reader = Reader(last.map_or(&task.agent, |it| &it.agent), &context);
        let content = Content::compose(take(&mut task.attachments), task.prompt.as_str().into());
        let (media, prompt) = self
            .admit(reader, PassageKind::Prompt, content, "the prompt")
            .await?
            .split();
        let is_rewritten = prompt != task.prompt;
        (task.attachments, task.prompt) = (media, prompt);
        // A model's label is often the start of its prompt, and must not keep what was taken out of that.
        if is_rewritten && task.is_from_model {
            task.label = task.start_of_prompt();
        }
        Ok(())
    }

    pub(super) async fn admit_steer(&self, id: SubagentId, message: Content) -> Result<Content> {
        if !self.port.env.screens(message.media().next().is_some()) {
            return Ok(message);
        }
        let (media, mut text) = message.split();
        if text.trim().is_empty() && !media.is_empty() {
            text = notes::NO_CAPTION.into();
        }
        check_prompt("message", &text)?;
        let message = Content::compose(media, text.into());
        let setup = self.look(id).await?.record.setup.clone();
        self.admit((&*setup).into(), PassageKind::Steer, message, "the message")
            .await
    }

    pub(super) async fn admit_answer(&self, id: QuestionId, mut answer: Answer) -> Result<Answer> {
        if let Answer::Text(text) | Answer::Deny(text) = &mut answer
            && self.port.env.screens(false)
        {
            let open = self.questions().await?;
            // The session refuses the answer to any other, and says which are open.
            *text = match open.iter().find(|it| it.id == id).map(|it| &it.place) {
                Some(place) => {
                    let reader = Reader(&place.agent, &place.context);
                    let admitted = self.admit(
                        reader,
                        PassageKind::Steer,
                        text.clone().into(),
                        "the answer",
                    );
                    admitted.await?.as_str().into()
                }
                None => "".into(),
            };
        }
        Ok(answer)
    }

    /// The conversation that a task brings along, as its subagent is to begin with it.
    pub(super) async fn admit_history(
        &self,
        reader: Reader<'_>,
        mut messages: Vec<Message>,
    ) -> Result<Fork> {
        let invalid = |why| Code::InvalidRequest.with(format!("the history: {why}"));
        if messages.iter().map(Message::bytes).sum::<usize>() > MAX_HISTORY_BYTES {
            return Err(invalid("it has more than the limit of 16 MiB".into()));
        }
        let mut tools = HashMap::new();
        for (index, message) in messages.iter_mut().enumerate() {
            let kinds = match &*message {
                Message::User(_) => vec![PassageKind::Prompt],
                Message::Assistant(parts) => {
                    tools = Part::calls_of(parts)
                        .map(|it| (it.id.clone(), Arc::from(&*it.name)))
                        .collect();
                    Vec::new()
                }
                Message::Results(results) => {
                    let tools = results
                        .iter()
                        .map(|it| tools.remove(&it.call_id).unwrap_or_default());
                    tools.map(PassageKind::ToolResult).collect()
                }
            };
            for (content, kind) in message.contents_mut().into_iter().zip(kinds) {
                let what = format!("message {index} of the history");
                *content = self.admit(reader, kind, take(content), &what).await?;
            }
        }
        Ok(Fork {
            history: History::default(),
            transcript: Transcript::import(messages).map_err(invalid)?.into(),
        })
    }
}
