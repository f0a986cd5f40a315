//! The replies of the `subagent` tool.

use std::{collections::BTreeMap, ops::Not, sync::Arc};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::protocol::{
    Agent, Error, Hint, Info, Inspection, Party, Reason, Report, Status, SubagentId, catalogue,
    wire::{Target, next_offset, page, present, question, result_page, undelivered, unless_empty},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ActionReply {
    pub action: &'static str,
    pub results: Vec<Item>,
    #[serde(skip_serializing_if = "Not::not")]
    pub timed_out: bool,
    /// Where the list of agents goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_offset: Option<usize>,
}

#[derive(Serialize)]
pub struct Item {
    ok: bool,
    #[serde(flatten)]
    subagent: Option<Subagent>,
    #[serde(flatten)]
    more: Map<String, Value>,
}

/// What every item says of its subagent. It is no map, since a reply may hold thousands.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Subagent {
    subagent_id: SubagentId,
    label: Arc<str>,
    agent: Arc<str>,
    generation: u32,
    initiated_by: Party,
    status: Status,
    collected: bool,
    action_hints: Vec<Hint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
}

pub fn bad(target: Option<&Target>, error: Error) -> Item {
    Item {
        ok: false,
        subagent: None,
        more: present([
            ("code", json!(error.code)),
            ("error", error.message.into()),
            ("subagentId", json!(target.map(|target| &target.0))),
        ]),
    }
}

pub fn good(info: &Info) -> Item {
    let asker = info.question.as_ref().map(|it| it.place.subagent);
    Item {
        ok: true,
        subagent: Some(Subagent {
            subagent_id: info.id,
            label: info.label.clone(),
            agent: info.setup.agent.clone(),
            generation: info.generation,
            initiated_by: info.initiated_by,
            status: info.status,
            collected: info.collected,
            action_hints: info.hints.clone(),
            reason: info.reason,
        }),
        more: present([
            ("failure", json!(info.failure)),
            ("question", question(info)),
            ("askedBy", json!(asker.filter(|id| *id != info.id))),
            ("undelivered", undelivered(info)),
            ("worktree", json!(info.worktree)),
        ]),
    }
}

fn good_with(info: &Info, more: Map<String, Value>) -> Item {
    let mut item = good(info);
    item.more.extend(more);
    item
}

/// One page of the agents whose name or description has every word of `query`, and the offset of
/// the next page if there is one.
pub fn agents(all: &[Arc<Agent>], query: &str, offset: usize) -> (Vec<Item>, Option<usize>) {
    let query = query.to_lowercase();
    let matches = all.iter().filter(|agent| {
        let text = format!("{} {}", agent.name, agent.description).to_lowercase();
        query.split_whitespace().all(|word| text.contains(word))
    });
    let (mut page, mut bytes) = (Vec::new(), 0);
    for (index, item) in matches.enumerate().skip(offset) {
        let item = agent(item);
        bytes += json!(item).to_string().len() + 1;
        if bytes > catalogue::MAX_BYTES && !page.is_empty() {
            return (page, Some(index));
        }
        page.push(item);
    }
    (page, None)
}

fn agent(agent: &Agent) -> Item {
    let mut more = present([
        ("name", json!(agent.name)),
        ("description", catalogue::description(agent).into()),
        ("source", json!(agent.source)),
        ("tools", json!(agent.tools)),
        ("skills", json!(agent.skills)),
    ]);
    more.insert("model".into(), json!(agent.model));
    more.insert("thinking".into(), json!(agent.thinking));
    Item {
        ok: true,
        subagent: None,
        more,
    }
}

pub fn started(info: &Info) -> Item {
    good_with(
        info,
        present([("withheldTools", unless_empty(&info.setup.withheld_tools))]),
    )
}

/// The top level of `subtree`, which is in depth-first order, each with what is beneath it.
pub fn listed(subtree: &[Info], parent: SubagentId, wanted: impl Fn(&Info) -> bool) -> Vec<Item> {
    let mut beneath: BTreeMap<SubagentId, Vec<Value>> = BTreeMap::new();
    let mut items = Vec::new();
    for info in subtree.iter().rev() {
        let mut descendants = beneath.remove(&info.id).unwrap_or_default();
        descendants.reverse();
        if info.parent != parent {
            let mut nested = present([
                ("subagentId", json!(info.id)),
                ("label", json!(info.label)),
                ("agent", json!(info.setup.agent)),
                ("status", json!(info.status)),
            ]);
            nested.insert("descendants".into(), descendants.into());
            beneath.entry(info.parent).or_default().push(nested.into());
        } else if wanted(info) {
            items.push(good_with(
                info,
                present([("descendants", descendants.into())]),
            ));
        }
    }
    items.reverse();
    items
}

pub fn inspected(inspection: &Inspection) -> Item {
    let setup = &inspection.setup;
    let path = |path: &std::path::Path| path.display().to_string();
    let details = present([
        ("phase", json!(inspection.phase)),
        ("model", json!(setup.model)),
        ("thinking", json!(setup.thinking)),
        ("tools", json!(setup.tools)),
        ("skills", json!(setup.skills)),
        ("cwd", path(&inspection.cwd).into()),
        ("timeoutMs", json!(inspection.timeout_ms)),
        ("maxTurns", inspection.max_turns.into()),
        (
            "strategy",
            json!(Some(setup.strategy).filter(|it| !crate::protocol::is_zero(it))),
        ),
        ("prompt", json!(inspection.prompt)),
        ("resumable", inspection.resumable.into()),
        ("activity", json!(inspection.activity)),
        ("subtreeUsage", json!(inspection.subtree_usage)),
        ("latestText", json!(inspection.latest_text)),
        ("lastTools", json!(inspection.last_tools)),
        ("steering", json!(inspection.steering)),
        (
            "archiveDir",
            json!(inspection.archive_dir.as_deref().map(path)),
        ),
        (
            "artifactsDir",
            json!(inspection.artifacts_dir().as_deref().map(path)),
        ),
        ("history", json!(inspection.history)),
    ]);
    good_with(inspection, details)
}

pub fn joined(Report { info, output }: &Report) -> Item {
    let output = output.as_deref().map(page);
    let next = output.map_or(Value::Null, |output| next_offset(info, output.len()));
    let mut item = good_with(info, present([("nextOffset", next)]));
    item.more.insert("output".into(), output.into());
    item
}

pub fn paged(info: &Info, offset: usize, text: &str) -> Item {
    good_with(info, result_page(info, offset, text))
}

pub fn removed(mut info: Info, ids: &[SubagentId]) -> Item {
    info.hints.clear();
    good_with(&info, present([("removedIds", json!(ids))]))
}
