//! The questions of a session, and how each fact changes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::protocol::{Answer, Detail, EventKind, Fact, Question, QuestionId, SubagentId, is_zero};

/// A question that is open, or whose answer its subagent may yet need.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Asked {
    pub question: Arc<Question>,
    /// What its subagent knows it by, also after a crash.
    key: Arc<str>,
    /// It is asked within the main agent's work.
    #[serde(default, skip_serializing_if = "is_zero")]
    is_under_main: bool,
    /// The model that it is addressed to has been reminded of it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub is_reminded: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Vec<Asked>", from = "Vec<Asked>")]
pub struct Questions {
    by_id: BTreeMap<QuestionId, Asked>,
    by_asker: BTreeMap<(SubagentId, Arc<str>), QuestionId>,
    /// The open ones that a steer can answer, by whom they are addressed to, and by each subagent on their way there.
    by_addressee: BTreeSet<(Option<SubagentId>, QuestionId)>,
    by_path: BTreeSet<(Option<SubagentId>, QuestionId)>,
}

impl Asked {
    /// Its asker, and each of the asker's ancestors below the one that is asked.
    pub fn path(&self) -> impl Iterator<Item = SubagentId> {
        let Question { place, to, .. } = &*self.question;
        let main =
            (self.is_under_main && place.subagent != SubagentId::MAIN).then_some(SubagentId::MAIN);
        let above = place.ancestors.iter().rev().copied().chain(main);
        [place.subagent]
            .into_iter()
            .chain(above)
            .take_while(|id| Some(*id) != *to)
    }
}

impl Questions {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn get(&self, id: QuestionId) -> Option<&Asked> {
        self.by_id.get(&id)
    }

    pub fn find(&self, asker: SubagentId, key: &Arc<str>) -> Option<&Asked> {
        self.get(*self.by_asker.get(&(asker, key.clone()))?)
    }

    /// Those without an answer, oldest first.
    pub fn open(&self) -> impl Iterator<Item = &Arc<Question>> {
        let open = self.by_id.values().filter(|it| it.answer.is_none());
        open.map(|it| &it.question)
    }

    pub fn asked_by(&self, asker: SubagentId) -> impl Iterator<Item = QuestionId> {
        let from_there = self.by_asker.range((asker, Arc::default())..);
        from_there
            .take_while(move |((by, _), _)| *by == asker)
            .map(|(_, id)| *id)
    }

    /// The open questions for this ancestor, or else for the host. Approvals are not among them.
    pub fn addressed_to(&self, to: Option<SubagentId>) -> impl Iterator<Item = &Asked> {
        self.under(&self.by_addressee, to)
    }

    /// Those that `id` has asked, or that go past it to somebody above.
    pub fn passing(&self, id: SubagentId) -> impl Iterator<Item = &Arc<Question>> {
        self.under(&self.by_path, Some(id)).map(|it| &it.question)
    }

    fn under<'a>(
        &'a self,
        index: &'a BTreeSet<(Option<SubagentId>, QuestionId)>,
        key: Option<SubagentId>,
    ) -> impl Iterator<Item = &'a Asked> {
        let all = (key, QuestionId(0))..=(key, QuestionId(u64::MAX));
        index.range(all).map(|(_, id)| &self.by_id[id])
    }

    /// `payer` is that of the subagent which `fact` is about.
    pub fn apply(&mut self, fact: &Fact, payer: SubagentId) {
        match (&fact.kind, &fact.detail) {
            (EventKind::Asked { question }, Some(Detail::Key(key))) => self.insert(Asked {
                question: question.clone(),
                key: key.clone(),
                is_under_main: payer == SubagentId::MAIN,
                is_reminded: false,
                answer: None,
            }),
            (EventKind::Asked { question }, _) => self.change(question.id, |it| {
                (it.question, it.is_reminded) = (question.clone(), false);
            }),
            (EventKind::Reminded { question_id }, _) => {
                self.change(*question_id, |it| it.is_reminded = true)
            }
            (
                EventKind::Answered {
                    question_id,
                    answer,
                },
                _,
            ) => {
                self.change(*question_id, |it| it.answer = Some(Answer::clone(answer)));
            }
            (EventKind::QuestionClosed { question_id }, _) => _ = self.remove(*question_id),
            _ => {}
        }
    }

    fn change(&mut self, id: QuestionId, change: impl FnOnce(&mut Asked)) {
        if let Some(mut asked) = self.remove(id) {
            change(&mut asked);
            self.insert(asked);
        }
    }

    fn insert(&mut self, asked: Asked) {
        let Question {
            id,
            place,
            to,
            call,
            ..
        } = &*asked.question;
        self.by_asker
            .insert((place.subagent, asked.key.clone()), *id);
        if asked.answer.is_none() && call.is_none() {
            self.by_addressee.insert((*to, *id));
            self.by_path.extend(asked.path().map(|it| (Some(it), *id)));
        }
        self.by_id.insert(*id, asked);
    }

    fn remove(&mut self, id: QuestionId) -> Option<Asked> {
        let asked = self.by_id.remove(&id)?;
        self.by_asker
            .remove(&(asked.question.place.subagent, asked.key.clone()));
        self.by_addressee.remove(&(asked.question.to, id));
        asked
            .path()
            .for_each(|it| _ = self.by_path.remove(&(Some(it), id)));
        Some(asked)
    }
}

impl From<Questions> for Vec<Asked> {
    fn from(questions: Questions) -> Self {
        questions.by_id.into_values().collect()
    }
}

impl From<Vec<Asked>> for Questions {
    fn from(stored: Vec<Asked>) -> Self {
        let mut questions = Self::default();
        stored.into_iter().for_each(|it| questions.insert(it));
        questions
    }
}
