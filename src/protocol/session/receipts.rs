//! Receipts and notices that an outside caller has taken, and may yet abandon.
//!
//! A receipt is committed before the reply shows it, and the caller may drop its future meanwhile.
//! So what a call took is put back unless its caller confirms that it has the reply.

use std::collections::{BTreeMap, btree_map::Entry};

use super::command::CallId;
use crate::protocol::{NoticeKind, Party, Record, SubagentId};

/// One party's view of one generation of a subagent.
pub type Subject = (SubagentId, u32, Party);

#[derive(Default)]
pub struct Unconfirmed {
    by_call: BTreeMap<CallId, Vec<Subject>>,
    /// With how many calls are about to show each. It is put back only if all are abandoned.
    taken: BTreeMap<Subject, (u32, Taken)>,
}

/// It holds no list, since a cancel makes one for each of thousands of subagents.
#[derive(Default, PartialEq)]
pub struct Taken {
    pub receipt: bool,
    finished: bool,
    activity: bool,
}

impl Taken {
    pub fn notices(&self) -> Vec<NoticeKind> {
        let kinds = [
            (NoticeKind::Activity, self.activity),
            (NoticeKind::Finished, self.finished),
        ];
        kinds
            .into_iter()
            .filter_map(|(kind, is_taken)| is_taken.then_some(kind))
            .collect()
    }
}

impl Unconfirmed {
    /// `call` is about to show `party` the end of `record`, and if it `collects`, to set the receipt.
    pub fn hold_end(&mut self, call: CallId, record: &Record, party: Party, collects: bool) {
        let number = record.latest.number;
        let news =
            (record.news.iter()).filter(|news| (news.to, news.generation) == (party, number));
        let receipt = collects && !record.latest.receipts.contains(&party);
        self.hold(
            call,
            (record.id, number, party),
            receipt,
            news.map(|news| news.kind),
        );
    }

    pub fn hold(
        &mut self,
        call: CallId,
        subject: Subject,
        receipt: bool,
        notices: impl IntoIterator<Item = NoticeKind>,
    ) {
        let (holders, taken) = self.taken.entry(subject).or_default();
        *holders += 1;
        taken.receipt |= receipt;
        for kind in notices {
            match kind {
                NoticeKind::Finished => taken.finished = true,
                NoticeKind::Activity => taken.activity = true,
            }
        }
        self.by_call.entry(call).or_default().push(subject);
    }

    /// The call is over. Gives what is to be put back.
    pub fn settle(&mut self, call: CallId, is_confirmed: bool) -> Vec<(Subject, Taken)> {
        let mut unused = Vec::new();
        for subject in self.by_call.remove(&call).unwrap_or_default() {
            let Entry::Occupied(mut entry) = self.taken.entry(subject) else {
                continue;
            };
            let (holders, taken) = entry.get_mut();
            *holders -= 1;
            if is_confirmed {
                *taken = Taken::default();
            }
            if *holders == 0
                && let (_, taken) = entry.remove()
                && taken != Taken::default()
            {
                unused.push((subject, taken));
            }
        }
        unused
    }
}
