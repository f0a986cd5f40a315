//! The calls that wait for the answer to a question.

use std::collections::BTreeMap;

use super::command::CallId;
use crate::protocol::{Caller, QuestionId};

#[derive(Default)]
pub struct Askers {
    by_call: BTreeMap<CallId, Asker>,
    by_question: BTreeMap<QuestionId, CallId>,
}

#[derive(Clone, Copy)]
pub struct Asker {
    pub caller: Caller,
    pub tool_call: Option<u32>,
    pub question: QuestionId,
}

impl Askers {
    pub fn insert(&mut self, call: CallId, asker: Asker) {
        self.by_question.insert(asker.question, call);
        self.by_call.insert(call, asker);
    }

    pub fn remove(&mut self, call: CallId) -> Option<Asker> {
        let asker = self.by_call.remove(&call)?;
        self.by_question
            .extract_if(asker.question..=asker.question, |_, it| *it == call)
            .for_each(drop);
        Some(asker)
    }

    /// Gives the call that waits for `question`, which from now on is not told of its answer.
    pub fn unlink(&mut self, question: QuestionId) -> Option<CallId> {
        self.by_question.remove(&question)
    }
}
