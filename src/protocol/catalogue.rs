//! The list of agents that a model chooses from, in a bounded size however many there are.

use std::{fmt::Write, sync::Arc};

use super::{Agent, Message, Source, Transcript, text};

/// The most that a list of agents takes, in a prompt, an error or a reply.
pub const MAX_BYTES: usize = 8000;
/// The most of one description that is ever shown.
const DESCRIPTION_BYTES: usize = 1000;
/// A shorter start of a description says little, so the later agents go without one instead.
const LEAST_DESCRIPTION_BYTES: usize = 40;
/// What a line takes besides its name, a description besides its text, and the end of the list.
const LINE_BYTES: usize = "- \n".len();
const FRAME_BYTES: usize = ": …".len();
const ENDING_BYTES: usize = 40;

const HEADING: &str = "# Agents that you can delegate to\n";

/// A line for each agent. Names come before descriptions, which share the room that is left.
pub fn describe(agents: &[Arc<Agent>]) -> String {
    let (named, room) = that_fit(agents, LINE_BYTES);
    let descriptions = Vec::from_iter(named.iter().map(|agent| description(agent)));
    // The built-in agents suit most tasks, so no number of others crowds out their descriptions.
    let built_in = named.partition_point(|agent| agent.source == Source::Builtin);
    let mut shares = Vec::from_iter(descriptions.iter().map(String::len));
    let mut others = shares.split_off(built_in);
    others.truncate(room / (LEAST_DESCRIPTION_BYTES + FRAME_BYTES));
    shares.extend(text::shares(&others, room - others.len() * FRAME_BYTES));
    shares.resize(named.len(), 0);

    let mut list = String::from(HEADING);
    for ((agent, description), share) in named.iter().zip(&descriptions).zip(shares) {
        let _ = match text::head(description, share) {
            whole if whole.len() == description.len() => {
                writeln!(list, "- {}: {whole}", agent.name)
            }
            "" => writeln!(list, "- {}", agent.name),
            start => writeln!(list, "- {}: {start}…", agent.name),
        };
    }
    match agents.len() - named.len() {
        0 if agents.is_empty() => list + "None.",
        0 => list + "Use one of these names.",
        more => list + &format!("There are {more} more."),
    }
}

/// The names alone, for an error.
pub fn names(agents: &[Arc<Agent>]) -> String {
    let named = that_fit(agents, ", ".len()).0;
    let names = Vec::from_iter(named.iter().map(|agent| &*agent.name)).join(", ");
    match agents.len() - named.len() {
        0 if agents.is_empty() => "none".into(),
        0 => names,
        more => format!("{names} and {more} more"),
    }
}

/// An agent's description as one line, so that it cannot pass for another entry of the list.
pub fn description(agent: &Agent) -> String {
    let words = text::head(&agent.description, DESCRIPTION_BYTES).split_whitespace();
    let mark = agent.fork.then_some("(Sees your conversation.)");
    Vec::from_iter(mark.into_iter().chain(words)).join(" ")
}

/// The agents whose names fit, with `each` more bytes for every one, and the room that is left.
/// The built-in ones come first, and then those that were defined nearest to the work.
fn that_fit(agents: &[Arc<Agent>], each: usize) -> (Vec<&Agent>, usize) {
    let nearest_first = [Source::Builtin, Source::Host, Source::Project, Source::User];
    let mut agents = Vec::from_iter(agents.iter().map(|agent| &**agent));
    agents.sort_by_key(|agent| nearest_first.iter().position(|it| *it == agent.source));
    let mut room = MAX_BYTES - HEADING.len() - ENDING_BYTES;
    agents.retain(|agent| {
        let whole =
            (agent.source == Source::Builtin).then_some(agent.description.len() + FRAME_BYTES);
        let left = room.checked_sub(agent.name.len() + each + whole.unwrap_or(0));
        room = left.unwrap_or(room);
        left.is_some()
    });
    (agents, room)
}

/// A system prompt without the list at its end.
pub fn strip(system: &str) -> &str {
    system.rsplit_once(HEADING).map_or(system, |(rest, _)| rest)
}

/// Whether `list` is the latest one that the model of `transcript` was shown.
pub fn is_known(list: &str, transcript: &Transcript) -> bool {
    let notes = transcript.messages().iter().rev();
    let notes = notes.filter_map(|message| match &**message {
        Message::User(text) => Some(text.as_str()),
        _ => None,
    });
    let mut texts = notes.chain([&*transcript.system]);
    (texts.find(|text| text.contains(HEADING))).is_some_and(|latest| latest.contains(list))
}
