//! Questions and approvals: what a subagent waits to be told.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Code, Error, Place, Result, SubagentId, Timestamp, check_prompt, id::written_as_displayed, text,
};

/// Names a question within its session, as in `q-17`. It is never used again, even after a restore.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QuestionId(pub(crate) u64);

/// Something that a subagent has asked, or a tool call that waits for an approval.
///
/// It stays open through drains and crashes, until it is answered or its work ends for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Question {
    /// What to give [`Session::answer`](crate::Session::answer).
    pub id: QuestionId,
    /// The session and subagent that ask.
    pub place: Place,
    /// The ancestor that is asked, or `None` for the host and the user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<SubagentId>,
    /// What the subagent asked, or for an approval, what the policy hook did.
    pub text: Arc<str>,
    /// For an approval, the call that waits for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<ProposedCall>,
    /// When it was first asked.
    pub asked_at: Timestamp,
}

/// A tool call that has not been approved yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProposedCall {
    /// The name of the tool.
    pub tool: Arc<str>,
    /// The JSON text that the model wrote.
    pub arguments: Arc<str>,
}

/// What settles a [`Question`]. In JSON: `{"text": "…"}`, `"allow"`, `{"allowWith": {…}}` or `{"deny": "…"}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Answer {
    /// The answer to a question that is no approval.
    Text(Arc<str>),
    /// The call runs.
    Allow,
    /// The call runs with these arguments, unless a policy hook denies that. Its model is told of the change.
    AllowWith(Value),
    /// The call is refused, or the question stays unanswered, for this reason.
    Deny(Arc<str>),
}

impl Answer {
    /// Refuses an answer of the wrong kind for `question`, and one that is blank or too long.
    pub(crate) fn check(&self, question: &Question) -> Result<()> {
        let id = question.id;
        let wrong = match (self, &question.call) {
            (Self::Text(text), None) => return check_prompt("answer", text),
            (Self::Deny(reason), _) => return check_prompt("reason", reason),
            (Self::Allow | Self::AllowWith(Value::Object(_)), Some(_)) => return Ok(()),
            (Self::AllowWith(_), Some(_)) => {
                format!("the arguments for {id} must be a JSON object")
            }
            (Self::Text(_), Some(_)) => format!("{id} is an approval: allow or deny it"),
            (_, None) => format!("{id} is no approval: answer it with text, or deny it"),
        };
        Err(Code::InvalidRequest.with(wrong))
    }
}

impl From<&str> for Answer {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Answer {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl FromStr for QuestionId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = text.strip_prefix("q-").and_then(|it| it.parse().ok());
        number.map(Self).ok_or_else(|| {
            let text = text::head(text, 140);
            Code::NotFound.with(format!("{text:?} is not a question id such as q-17"))
        })
    }
}

impl fmt::Display for QuestionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "q-{}", self.0)
    }
}

written_as_displayed!(QuestionId);
