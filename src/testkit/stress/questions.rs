//! Holding a session's questions against what was asked and answered before.

use std::collections::{BTreeMap, BTreeSet};

use crate::{EventKind, Info, Message, Part, Question, QuestionId, testkit::Scene};

/// What the caller's answer to a question begins with. The question follows.
pub const ANSWER: &str = "answer to ";
/// What a question ends with that its asker may take back, and so ask again.
pub const FLEETING: &str = "(briefly)";

/// What the caller has been told of them, over all the times that the session was opened.
#[derive(Default)]
pub struct Questions {
    /// By its text or its call, both of which are unique.
    ids: BTreeMap<String, QuestionId>,
    settled: BTreeSet<QuestionId>,
}

impl Questions {
    /// Says how `event` is wrong, if it is.
    pub fn hear(&mut self, event: &EventKind) -> Option<String> {
        match event {
            EventKind::Asked { question } => self.is_open(question),
            EventKind::Answered { question_id, .. } if !self.settled.insert(*question_id) => Some(
                format!("{question_id} is answered, and was settled already"),
            ),
            EventKind::QuestionClosed { question_id } => {
                self.settled.insert(*question_id);
                None
            }
            _ => None,
        }
    }

    /// The same for a question that is listed, with the subagents as they are then.
    pub fn listed(&mut self, question: &Question, tree: &[Info]) -> Option<String> {
        let asker = tree.iter().find(|it| it.id == question.place.subagent);
        let may_go_on = |it: &Info| {
            !it.status.has_ended() || it.continuable || it.reason == Some(crate::Reason::Archive)
        };
        match asker.is_some_and(may_go_on) {
            true => self.is_open(question),
            false => Some(format!("{} is open, and its work is over", question.id)),
        }
    }

    fn is_open(&mut self, question: &Question) -> Option<String> {
        let (id, text) = (
            question.id,
            question
                .call
                .as_ref()
                .map_or(&question.text, |it| &it.arguments),
        );
        // The arguments for a tool of the user's need not be unique.
        let is_unique = !text.ends_with(FLEETING) && text.contains("unique");
        match self.ids.insert(text.to_string(), id) {
            _ if self.settled.contains(&id) => Some(format!("{id} was settled, and is open again")),
            Some(first) if first != id && is_unique => {
                Some(format!("{id} asks again what {first} asked"))
            }
            _ => None,
        }
    }
}

/// A result in the history that is the caller's answer to another question than its call asked.
pub fn wrong_answer(scene: &Scene) -> Option<&str> {
    scene.messages.windows(2).find_map(|pair| {
        let (Message::Assistant(parts), Message::Results(results)) = (&*pair[0], &*pair[1]) else {
            return None;
        };
        let mut answers = Part::calls_of(parts).zip(results);
        answers.find_map(|(call, result)| {
            result
                .content
                .strip_prefix(ANSWER)
                .filter(|it| !call.arguments.contains(it))
        })
    })
}
