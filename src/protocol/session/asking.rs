//! Waiting for answers and approvals, and waking those who can give them.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
};

use super::{
    askers::Asker,
    command::{Ask, CallId, Reply},
    commits::IfUnwritten,
    effect::Effect,
    lifecycle::Stage,
    machine::Machine,
};
use crate::protocol::{
    Answer, Caller, Code, EventKind, Question, QuestionId, Result, SubagentId, Wait, check_prompt,
    notes,
};

impl Machine {
    /// The questions and approvals that are open, oldest first.
    pub fn questions(&self) -> Vec<Arc<Question>> {
        self.tree.questions.open().cloned().collect()
    }

    /// Replies with the answer, now or when there is one. Meanwhile the `tool_call` needs no slot.
    pub(super) fn ask(&mut self, call: CallId, caller: Caller, tool_call: Option<u32>, ask: Ask) {
        let key = ask.key.clone();
        if !self.goes_on(caller) || self.is_suspended(caller.id) {
            return self.reply(call, Err(Code::Closed.with("your own work is ending")));
        } else if self.tree.questions.find(caller.id, &key).is_none()
            && let Break(reply) = self.open_question(caller.id, ask)
        {
            return self.reply(call, reply.map(Reply::Answer));
        }
        let asked = self
            .tree
            .questions
            .find(caller.id, &key)
            .expect("it has been asked");
        if let Some(answer) = asked.answer.clone() {
            return self.give_answer(call, answer);
        }
        let (question, is_approval) = (asked.question.id, asked.question.call.is_some());
        self.askers.insert(
            call,
            Asker {
                caller,
                tool_call,
                question,
            },
        );
        self.set_wait(
            caller,
            tool_call,
            call,
            Some(if is_approval {
                Wait::Approval
            } else {
                Wait::Answer
            }),
        );
    }

    /// Breaks with the reply instead, if there is nothing to ask or nobody to answer.
    fn open_question(
        &mut self,
        id: SubagentId,
        Ask { key, text, call }: Ask,
    ) -> ControlFlow<Result<Option<Answer>>> {
        let Some(text) = text else {
            return Break(Ok(None));
        };
        let is_attended = self.settings.is_attended;
        let to = match (&call, check_prompt("question", &text)) {
            (Some(_), _) => (is_attended || self.has_approver)
                .then_some(None)
                .ok_or(notes::NOBODY_APPROVES),
            (None, Ok(())) => self
                .tree
                .addressee(id, is_attended)
                .ok_or(notes::NOBODY_ANSWERS),
            (None, Err(error)) => return Break(Err(error)),
        };
        let to = match to {
            Ok(to) => to,
            Err(why) => return Break(Ok(Some(Answer::Deny(why.into())))),
        };
        let (place, asked_at) = (self.place(self.record(id)), self.now);
        let mut rules = self.rules();
        let id = rules.next_question_id();
        rules.ask(
            key,
            Question {
                id,
                place,
                to,
                text,
                call,
                asked_at,
            },
        );
        Continue(())
    }

    fn give_answer(&mut self, call: CallId, answer: Answer) {
        self.after_commit(
            Effect::Reply(call, Ok(Reply::Answer(Some(answer)))),
            IfUnwritten::Fail,
        );
    }

    /// A question has been addressed to somebody. It ends their waits for its asker, and for room that it would make.
    pub(super) fn asked(&mut self, question: &Question) {
        let asked = self
            .tree
            .questions
            .get(question.id)
            .filter(|_| question.call.is_none());
        let Some(path) = asked.map(|it| Vec::from_iter(it.path())) else {
            return;
        };
        for (call, caller) in Vec::from_iter(
            path.iter()
                .flat_map(|id| self.joins.ending_at_question(*id)),
        ) {
            if self.tree.is_for(question, caller) {
                self.answer_join(call, false);
            }
        }
        self.refuse_queued_if_wanted(question.to.unwrap_or(SubagentId::MAIN));
        question.to.inspect(|to| self.reconsider_answer(*to));
    }

    pub(super) fn answered(&mut self, id: SubagentId, question: QuestionId, answer: Answer) {
        if let Some(call) = self.askers.unlink(question)
            && let Some(Asker {
                caller, tool_call, ..
            }) = self.askers.remove(call)
        {
            self.give_answer(call, answer);
            self.set_wait(caller, tool_call, call, None);
        }
        self.wake(id);
    }

    /// A call has stopped waiting. A model's question stays open for when the call is taken up again.
    pub(super) fn abandon_question(&mut self, call: CallId) {
        let Some(Asker {
            caller,
            tool_call,
            question: question_id,
        }) = self.askers.remove(call)
        else {
            return;
        };
        self.reply(call, Err(Code::Closed.with("the call was abandoned")));
        self.set_wait(caller, tool_call, call, None);
        if self.gives_up_what_it_drops(caller) && self.record(caller.id).setup.is_function() {
            self.rules()
                .emit(caller.id, EventKind::QuestionClosed { question_id });
        }
    }

    pub(super) fn set_approver(&mut self, has_approver: bool) {
        self.has_approver = has_approver;
        for question in self
            .questions()
            .iter()
            .filter(|it| !has_approver && it.call.is_some())
        {
            self.approval_dropped(question.id);
        }
    }

    /// Denies a call that would otherwise wait for nobody. In a session that is closing, it waits for the next process.
    pub(super) fn approval_dropped(&mut self, id: QuestionId) {
        let is_open = self
            .tree
            .questions
            .get(id)
            .is_some_and(|it| it.answer.is_none());
        if is_open && !self.settings.is_attended && self.lifecycle.stage == Stage::Open {
            self.rules().leave_unanswered(id, notes::NOT_APPROVED);
        }
    }

    /// The note of the questions that the model of `id` is to read before its next turn, if there are any.
    pub(super) fn note_of_questions(
        &mut self,
        id: SubagentId,
        after_answer: bool,
    ) -> Option<String> {
        let mut seen = std::mem::take(&mut self.active(id).questions_seen);
        let due = self
            .rules()
            .questions_to_read(id, after_answer, |it| seen.contains(&it));
        seen.retain(|it| self.tree.questions.get(*it).is_some());
        seen.extend(due.iter().map(|it| it.id));
        self.active(id).questions_seen = seen;
        (!due.is_empty()).then(|| notes::questions(&due, after_answer))
    }
}
