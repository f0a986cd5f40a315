//! What the runtime itself says to a model.

use std::{fmt::Write, path::Path, sync::Arc};

use super::{Message, Notice, NoticeKind, Party, Question, Record, text};

/// How many children a roster describes, and how many active ones it names at all.
const ROSTER_LINES: usize = 20;
const ROSTER_IDS: usize = 200;

pub const CONTINUE: &str = "Your work was interrupted by a restart. Carry on where you left off.";
pub const FORKED: &str = "You are a fork: a subagent that starts from the conversation above, which goes \
    on without you. Its subagents are not yours. Do only the task in this message, and answer with the result.";
/// The text of a prompt or a steering message that has only files.
pub const NO_CAPTION: &str = "(See the attachment.)";
pub const BEGINS: &str = "The conversation begins.";
pub const GO_ON: &str = "Go on.";
pub const REPLACES_ANSWER: &str = "Only your next answer is kept: it replaces your last one, so \
    make it complete.";
pub const NO_ANSWER: &str = "Your last reply held no answer. Call a tool, or give your final answer \
    as plain text.";
pub const CALL_AS_TEXT: &str = "Your last reply held a tool call as text, so it was not run. Make \
    the call properly, or give your final answer as plain text.";
pub const WRAP_UP: &str = "You are almost out of turns or budget. Start nothing new: give your \
    final answer now, and say what is left undone.";

pub const NOBODY_ANSWERS: &str = "nobody is there to answer";
pub const NOBODY_APPROVES: &str = "it needs an approval, and there is nobody to ask";
pub const NOT_APPROVED: &str = "it was not approved";

/// The longest question that a model may ask, and the most of any that it is shown.
pub const QUESTION_BYTES: usize = 4000;

/// What sets the runtime's words apart from a caller's, for the model and for whoever reads along.
const OPEN: &str = "<supervisor>\n";
const CLOSE: &str = "\n</supervisor>";

/// The text of a user message that holds `notes`, unless there are none.
pub fn marked(notes: impl IntoIterator<Item = String>) -> Option<String> {
    let notes = notes.into_iter().reduce(|all, next| all + "\n\n" + &next)?;
    Some(format!("{OPEN}{notes}{CLOSE}"))
}

/// Where a generation is to put its files. The folder is the run's own, so this is no part of the
/// system prompt.
pub fn artifacts(folder: &Path) -> String {
    format!(
        "Put files that are not part of the workspace, such as long reports, in {}",
        folder.display()
    )
}

/// A caller's `text`, in which nothing passes for a note of the runtime's.
pub fn unmarked(text: Arc<str>) -> Arc<str> {
    match text.contains(OPEN) {
        true => text.replace(OPEN, &OPEN.replace('<', "&lt;")).into(),
        false => text,
    }
}

/// A prompt with `notes` after it, unless there are none.
pub fn prompt(prompt: &str, notes: Vec<String>) -> Option<String> {
    Some(format!("{prompt}\n\n{}", marked(notes)?))
}

impl Message {
    /// The prompt or steering message that this is, without its files and the notes that the runtime adds.
    pub fn typed(&self) -> Option<&str> {
        let Self::User(text) = self else {
            return None;
        };
        let text = text.last_text()?;
        match text.strip_suffix(CLOSE) {
            Some(rest) if rest.starts_with(OPEN) => None,
            Some(rest) => Some(
                rest.rsplit_once(OPEN)
                    .map_or(text, |(typed, _)| typed.trim_end()),
            ),
            None => Some(text),
        }
    }
}

/// What stays of a message that can never fit the model.
pub fn shortened(message: &str) -> String {
    let bytes = message.len();
    let note = format!("This message had {bytes} bytes, which is more than fits.");
    format!("{}…\n\n{OPEN}{note}{CLOSE}", text::head(message, 300))
}

pub fn skill(name: &str, folder: &Path, instructions: &str) -> String {
    format!(
        "# Skill: {name}\nIts files are in {}.\n\n{instructions}",
        folder.display()
    )
}

/// What a host's instructions come under, where they are no part of the system prompt.
pub fn instructions(text: &str) -> String {
    format!("Follow these instructions from now on:\n{text}")
}

pub fn output_rule(schema: &serde_json::Value) -> String {
    format!(
        "Your final answer must be one JSON value, with no other text, that matches this JSON Schema:\n{schema}"
    )
}

pub fn invalid_output(mistakes: &str) -> String {
    format!(
        "That answer does not match the JSON Schema: {mistakes}\nAnswer again, with only the JSON value."
    )
}

pub fn summary<'a>(summary: &str, children: impl Iterator<Item = &'a Arc<Record>>) -> String {
    let summary = format!(
        "The earlier turns of this conversation were replaced by this summary:\n\n{summary}"
    );
    marked([summary].into_iter().chain(roster(children))).unwrap_or_default()
}

pub fn notices(notices: &[Notice]) -> String {
    let mut text = String::from("<subagent-notices>\n");
    for notice in notices {
        let (id, label, status) = (notice.subagent_id, quoted(&notice.label), notice.status);
        let _ = match notice.kind {
            NoticeKind::Finished => writeln!(
                text,
                "finished: {id} {label} is {status}; join it to get its result"
            ),
            NoticeKind::Activity => writeln!(
                text,
                "activity: the user gave {id} {label} work, which is {status}"
            ),
        };
    }
    text + "</subagent-notices>"
}

/// The open questions for a model, which has just tried to finish if this `is_reminder`.
pub fn questions(questions: &[Arc<Question>], is_reminder: bool) -> String {
    let lines = String::from_iter(questions.iter().map(|it| asks(it) + "\n"));
    let warning = if is_reminder {
        " If you finish without, it gets no answer from you."
    } else {
        ""
    };
    format!(
        "<subagent-questions>\n{lines}</subagent-questions>\nEach waits until you `steer` it with the answer.{warning}"
    )
}

pub fn asks(question: &Question) -> String {
    format!(
        "{} asks: {}",
        question.place.subagent,
        quoted(&question_text(question))
    )
}

pub fn question_text(question: &Question) -> String {
    text::excerpt(&question.text, QUESTION_BYTES).into()
}

/// What comes before the result of a call that was approved with other arguments.
pub fn changed_arguments(arguments: &str) -> String {
    let start = text::excerpt(arguments, QUESTION_BYTES);
    format!(
        "{OPEN}This call was approved with other arguments, and ran with those: {start}{CLOSE}\n"
    )
}

/// Lists a model's children, for when it may have lost track of them: the active ones first, then
/// those that it has yet to collect. Of very many, `list` has the rest.
pub fn roster<'a>(children: impl Iterator<Item = &'a Arc<Record>>) -> Option<String> {
    let mut children: Vec<_> = children.collect();
    children.sort_by_key(|child| {
        (
            child.latest.has_ended(),
            child.latest.receipts.contains(&Party::Model),
        )
    });
    let active = children.partition_point(|child| !child.latest.has_ended());
    let (named, rest) = children.split_at(children.len().min(ROSTER_LINES));
    let mut lines = String::new();
    for child in named {
        let (label, status) = (quoted(text::head(&child.label, 60)), child.latest.status());
        let _ = writeln!(lines, "{} {label} is {status}", child.id);
    }
    if !rest.is_empty() {
        let ids = children
            .iter()
            .take(active.min(ROSTER_IDS))
            .skip(ROSTER_LINES);
        let ids: String = ids
            .map(|child| format!("{} is active; ", child.id))
            .collect();
        let _ = writeln!(lines, "{ids}`list` shows all {}", children.len());
    }
    (!lines.is_empty()).then(|| format!("<your-subagents>\n{lines}</your-subagents>"))
}

/// A label as a JSON string that can neither close a tag nor begin a line.
fn quoted(label: &str) -> String {
    let json = serde_json::Value::from(label).to_string();
    json.replace('<', "\\u003c").replace('>', "\\u003e")
}
