//! A session's approvals as a stream, for a host that answers each as it comes.

use std::{fmt, sync::Arc};

use super::port::SessionPort;
use crate::protocol::{
    Answer, Caller, Party, Place, Question, QuestionId, notes,
    ports::ToSession,
    session::{Command, Input},
};

/// A tool call that waits for a yes or a no. [`Session::answer`](crate::Session::answer) can also give
/// a reason, or other arguments.
///
/// Dropping it is a no, unless the session is [attended](crate::SupervisorBuilder::attended) or closing.
#[non_exhaustive]
pub struct Approval {
    /// The id of its [`Question`].
    pub id: QuestionId,
    /// The session and subagent that make the call.
    pub place: Place,
    /// The name of the tool.
    pub tool: String,
    /// The JSON text that the model wrote.
    pub arguments: String,
    /// What the policy hook asked.
    pub question: String,
    // A type with a `Drop` of its own could not have its fields moved out.
    pending: Pending,
}

struct Pending(Arc<SessionPort>, QuestionId);

impl Drop for Pending {
    fn drop(&mut self) {
        self.0
            .send(ToSession::Input(Input::ApprovalDropped(self.1)));
    }
}

impl Approval {
    fn new(port: Arc<SessionPort>, question: &Question) -> Option<Self> {
        let call = question.call.as_ref()?;
        Some(Self {
            id: question.id,
            place: question.place.clone(),
            tool: call.tool.to_string(),
            arguments: call.arguments.to_string(),
            question: question.text.to_string(),
            pending: Pending(port, question.id),
        })
    }

    /// Lets the call run, or refuses it.
    pub fn answer(self, allow: bool) {
        let answer = if allow {
            Answer::Allow
        } else {
            Answer::Deny(notes::NOT_APPROVED.into())
        };
        let Pending(port, id) = &self.pending;
        port.post(Caller::outside(Party::User), Command::Answer(*id, answer));
    }

    /// Whether the call has stopped waiting, as when its subagent was cancelled.
    pub fn is_withdrawn(&self) -> bool {
        let Pending(port, id) = &self.pending;
        !port.approvals.borrow().open.contains_key(id)
    }
}

/// The approvals of one session, from the oldest that is open.
pub struct Approvals {
    port: Arc<SessionPort>,
    holder: u64,
    last: QuestionId,
}

impl Approvals {
    /// Takes over from any earlier holder.
    pub(crate) fn new(port: Arc<SessionPort>) -> Self {
        let mut holder = 0;
        port.approvals.send_modify(|all| {
            all.holder = all.holder.map(|it| it + 1);
            holder = all.holder.unwrap_or_default();
            port.send(ToSession::Input(Input::Approver(true)));
        });
        Self {
            port,
            holder,
            last: QuestionId(0),
        }
    }

    /// The next approval, or `None` once the session is closed or another has taken over. Dropping the
    /// future loses nothing.
    pub async fn recv(&mut self) -> Option<Approval> {
        let (mut changes, holder, last) = (
            self.port.approvals.subscribe(),
            Some(self.holder),
            self.last,
        );
        let all = changes.wait_for(|all| all.holder != holder || all.after(last).is_some());
        let all = all.await.ok().filter(|all| all.holder == holder)?;
        let next = all.after(last)?;
        self.last = next.id;
        Approval::new(self.port.clone(), next)
    }
}

impl Drop for Approvals {
    fn drop(&mut self) {
        // The borrow keeps a new holder's word from overtaking this one.
        let all = self.port.approvals.borrow();
        if all.holder == Some(self.holder) {
            self.port.send(ToSession::Input(Input::Approver(false)));
        }
    }
}

impl fmt::Debug for Approval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Approval")
            .field("id", &self.id)
            .field("place", &self.place)
            .field("tool", &self.tool)
            .field("arguments", &self.arguments)
            .field("question", &self.question)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Approvals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Approvals")
            .field("session", &self.port.env.id)
            .finish_non_exhaustive()
    }
}
