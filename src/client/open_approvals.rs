//! A session's open approvals as of its last commit, which can be read without a message to it.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

use crate::protocol::{EventKind, Question, QuestionId};

pub struct OpenApprovals {
    pub open: BTreeMap<QuestionId, Arc<Question>>,
    /// Counts those who have held [`Approvals`](super::Approvals). `None` once the session is gone.
    pub holder: Option<u64>,
}

impl OpenApprovals {
    pub fn new(questions: Vec<Arc<Question>>) -> Self {
        let approvals = questions.into_iter().filter(|it| it.call.is_some());
        Self {
            open: approvals.map(|it| (it.id, it)).collect(),
            holder: Some(0),
        }
    }

    pub fn after(&self, id: QuestionId) -> Option<&Arc<Question>> {
        Some(
            self.open
                .range((Bound::Excluded(id), Bound::Unbounded))
                .next()?
                .1,
        )
    }

    /// The change that `event` makes, if it can make any.
    pub fn change(event: &EventKind) -> Option<impl FnOnce(&mut Self)> {
        let (asked, settled) = match event {
            EventKind::Asked { question } if question.call.is_some() => {
                (Some(question.clone()), None)
            }
            EventKind::Answered {
                question_id: id, ..
            }
            | EventKind::QuestionClosed { question_id: id } => (None, Some(*id..=*id)),
            EventKind::Restored => (None, Some(QuestionId(0)..=QuestionId(u64::MAX))),
            _ => return None,
        };
        Some(move |all: &mut Self| {
            all.open.extend(asked.map(|it| (it.id, it)));
            if let Some(ids) = settled {
                all.open.extract_if(ids, |_, _| true).for_each(drop);
            }
        })
    }
}
