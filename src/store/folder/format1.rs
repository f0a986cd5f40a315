//! Reading a journal of format 1, which had no write-ahead log.
//!
//! There a run's log was written before the journal, and so could be ahead of it. A line that held a
//! steering message, a notice or a receipt named its event, and counted only if the journal got that far.

use std::{collections::HashMap, io, path::Path};

use serde_json::Value;

use super::files;
use crate::protocol::{Log, Tree};

/// Sets `upto` on the log of each interrupted or active run: the last event of the journal on which
/// its lines may depend. `tree` is what the first `lines` of the journal at `path` come to.
pub fn fence_logs(path: &Path, lines: usize, tree: &mut Tree) -> io::Result<()> {
    let mut fences = Fences::default();
    let journal = files::read(path)?;
    for line in files::whole_lines(&journal).take(lines) {
        fences.read(&serde_json::from_slice(line)?);
    }
    for id in Vec::from_iter(tree.records().map(|record| record.id)) {
        tree.amend(id, |record| {
            if !record.latest.has_ended() {
                record.history.push_log(&record.latest.run);
            }
            for Log { run, upto, .. } in &mut record.history.logs {
                let fence = fences.by_run.get(&run.run.to_string());
                upto.get_or_insert(fence.copied().unwrap_or_default());
            }
        });
    }
    Ok(())
}

#[derive(Default)]
struct Fences {
    /// The UUID of each subagent's latest run.
    latest_runs: HashMap<String, String>,
    by_run: HashMap<String, u64>,
}

impl Fences {
    fn read(&mut self, line: &Value) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let in_header = line["state"]["tree"]["records"]
            .as_array()
            .into_iter()
            .flatten();
        for record in in_header.chain(line.get("record")) {
            let id = text(&record["id"]);
            self.latest_runs
                .insert(id.clone(), text(&record["latest"]["run"]["run"]));
            self.set(&id, &record["latest"]["committed"]);
        }
        let id = text(&line["subagentId"]);
        match line["type"].as_str() {
            Some("spawned" | "resumed") => {
                _ = self.latest_runs.insert(id, text(&line["run"]["run"]))
            }
            Some("toolFinished" | "delivered") => self.set(&id, &line["seq"]),
            Some("returned") => self.set(&id, &line["upto"]),
            _ => {}
        }
    }

    fn set(&mut self, subagent: &str, seq: &Value) {
        self.by_run
            .extend(self.latest_runs.get(subagent).cloned().zip(seq.as_u64()));
    }
}
