//! Decisions about questions: who is asked, who may answer, and when one is passed on.

use std::sync::Arc;

use super::{Rules, Tree};
use crate::protocol::{
    Answer, Caller, Code, Detail, EventKind, Question, QuestionId, Result, Setup, SubagentId,
    names_tool, notes, text::some_of,
};

/// How many questions one note to a model holds.
const QUESTIONS_IN_A_NOTE: usize = 20;

impl Tree {
    /// The nearest ancestor of `id` that can steer the work beneath it, or `Some(None)` for the host and the
    /// user. Those two count if they can steer that work, or the session `is_attended`.
    pub fn addressee(&self, mut id: SubagentId, is_attended: bool) -> Option<Option<SubagentId>> {
        loop {
            let record = &self.records[&id];
            let parent =
                (id != SubagentId::MAIN && record.works_for_parent()).then_some(record.parent);
            match parent {
                _ if !record.latest.skips_parent => return Some(parent),
                Some(parent) => id = parent,
                None => return is_attended.then_some(None),
            }
        }
    }

    /// Whether `question` is for `caller`. The host stands in for a main agent whose children were continued without it.
    pub fn is_for(&self, question: &Question, caller: Caller) -> bool {
        let is_at_work = |id: &SubagentId| self.get(*id).is_some_and(|it| !it.latest.has_ended());
        question.to.filter(is_at_work) == caller.generation.map(|_| caller.id)
    }

    /// Refuses to continue `id` with a `setup` that lacks the tool of a call which is approved, or may yet be.
    pub fn check_approvals(&self, id: SubagentId, setup: &Setup) -> Result<()> {
        let own = self
            .questions
            .asked_by(id)
            .filter_map(|it| self.questions.get(it));
        let mut calls = own
            .filter(|it| !matches!(it.answer, Some(Answer::Deny(_))))
            .filter_map(|it| it.question.call.as_ref());
        match calls.find(|call| !names_tool(&setup.tools, &call.tool)) {
            Some(call) => Err(Code::InvalidRequest.with(format!(
                "{id} has asked for the approval of a call of {}, which the session does not grant: grant it, or \
                 deny the call or cancel the work",
                call.tool
            ))),
            None => Ok(()),
        }
    }

    /// Whether the model of `id` has a question that it must be reminded of before it finishes.
    pub(super) fn needs_reminder(&self, id: SubagentId) -> bool {
        self.questions
            .addressed_to(Some(id))
            .any(|it| !it.is_reminded)
            && self.records[&id].setup.manages_children()
    }
}

impl Rules<'_> {
    /// The id of the next question, which is the number of the fact that asks it.
    pub fn next_question_id(&self) -> QuestionId {
        QuestionId(self.tree.seq + 1)
    }

    /// Opens a question, which its subagent will know again by `key`.
    pub fn ask(&mut self, key: Arc<str>, question: Question) {
        let (asker, generation) = (question.place.subagent, question.place.generation);
        let question = question.into();
        self.emit_with(
            asker,
            generation,
            EventKind::Asked { question },
            Some(Detail::Key(key)),
        );
    }

    pub fn answer(&mut self, question_id: QuestionId, answer: Answer) -> Result<()> {
        let questions = &self.tree.questions;
        let Some(asked) = questions.get(question_id).filter(|it| it.answer.is_none()) else {
            let open = some_of(questions.open().map(|it| it.id));
            return Err(Code::NotFound.with(format!(
                "{question_id} is not open: it has been answered, its work is over, or it was never asked; \
                 the open questions: {open}"
            )));
        };
        answer.check(&asked.question)?;
        let (asker, answer) = (asked.question.place.subagent, answer.into());
        self.emit(
            asker,
            EventKind::Answered {
                question_id,
                answer,
            },
        );
        Ok(())
    }

    /// Settles an open question that nobody is there to answer.
    pub fn leave_unanswered(&mut self, question_id: QuestionId, why: &str) {
        self.answer(question_id, Answer::Deny(why.into()))
            .expect("the question is open");
    }

    /// The questions that the model of `id` is to read before its next turn. After an answer those are
    /// the ones that it is now reminded of, and otherwise the ones that it `has_seen` nowhere yet.
    pub fn questions_to_read(
        &mut self,
        id: SubagentId,
        after_answer: bool,
        has_seen: impl Fn(QuestionId) -> bool,
    ) -> Vec<Arc<Question>> {
        if self.tree.questions.is_empty() || !self.tree.records[&id].setup.manages_children() {
            return Vec::new();
        }
        let own = self.tree.questions.addressed_to(Some(id));
        let due = own.filter(|it| !it.is_reminded && (after_answer || !has_seen(it.question.id)));
        let due = Vec::from_iter(due.take(QUESTIONS_IN_A_NOTE).map(|it| it.question.clone()));
        for question in due.iter().filter(|_| after_answer) {
            let question_id = question.id;
            self.emit(question.place.subagent, EventKind::Reminded { question_id });
        }
        due
    }

    /// `id` has given its own answer, and will answer no question. Those go to the next above it.
    pub fn pass_questions_on(&mut self, id: SubagentId, is_attended: bool) {
        let own = self.tree.questions.addressed_to(Some(id));
        for question in Vec::from_iter(own.map(|it| it.question.clone())) {
            match self.tree.addressee(id, is_attended) {
                Some(to) => {
                    let question = Arc::new(Question {
                        to,
                        ..Question::clone(&question)
                    });
                    self.emit(question.place.subagent, EventKind::Asked { question });
                }
                None => self.leave_unanswered(question.id, notes::NOBODY_ANSWERS),
            }
        }
    }
}
