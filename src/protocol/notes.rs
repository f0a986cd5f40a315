//! What the runtime itself says to a model.

use std::{fmt::Write, path::Path, sync::Arc};

use super::{Notice, NoticeKind, Record};

pub const CONTINUE: &str = "Your work was interrupted by a restart. Carry on where you left off.";
pub const REPLACES_ANSWER: &str = "Only your next answer is kept: it replaces your last one, so \
    make it complete.";
pub const WRAP_UP: &str = "You are almost out of turns or budget. Start nothing new: give your \
    final answer now, and say what is left undone.";

/// A prompt, followed by the paths that belong to this run alone.
pub fn prompt_with_paths(mut prompt: String, artifacts: Option<&Path>) -> String {
    if let Some(artifacts) = artifacts {
        let _ = write!(
            prompt,
            "\n\n(Put files that are not part of the workspace, such as long reports, in {}.)",
            artifacts.display()
        );
    }
    prompt
}

pub fn skill(name: &str, folder: &Path, instructions: &str) -> String {
    format!(
        "# Skill: {name}\nIts files are in {}.\n\n{instructions}",
        folder.display()
    )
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
    let roster = roster(children).unwrap_or_default();
    format!(
        "The earlier turns of this conversation were replaced by this summary:\n\n{summary}\n\n{roster}"
    )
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

/// Lists a model's children, for when it may have lost track of them.
pub fn roster<'a>(children: impl Iterator<Item = &'a Arc<Record>>) -> Option<String> {
    let lines = children.map(|child| {
        let (id, label, status) = (child.id, quoted(&child.label), child.latest.status());
        format!("{id} {label} is {status}\n")
    });
    let lines: String = lines.collect();
    (!lines.is_empty()).then(|| format!("<your-subagents>\n{lines}</your-subagents>"))
}

/// A label as a JSON string that can neither close a tag nor begin a line.
fn quoted(label: &str) -> String {
    let json = serde_json::Value::from(label).to_string();
    json.replace('<', "\\u003c").replace('>', "\\u003e")
}
