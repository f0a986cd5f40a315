//! Receipts and notices that an outside caller has taken, and may yet abandon.
//!
//! A receipt is written before the reply shows it, and the caller may drop its future meanwhile. So
//! each such call holds a [`Ticket`], and what it took is put back unless the ticket is kept.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{SessionRef, State};
use crate::protocol::{NoticeKind, Party, Record, SubagentId};

/// One party's view of one generation.
type Subject = (SubagentId, u32, Party);

#[derive(Default)]
pub struct Unconfirmed {
    by_ticket: BTreeMap<u64, Vec<Subject>>,
    taken: BTreeMap<Subject, Taken>,
}

#[derive(Default)]
struct Taken {
    /// How many calls are about to show it. It is put back only if all are abandoned.
    holders: usize,
    receipt: bool,
    notices: Vec<NoticeKind>,
}

pub struct Ticket {
    session: SessionRef,
    pub number: u64,
    kept: bool,
}

impl Ticket {
    pub(super) fn new(session: SessionRef, number: u64) -> Self {
        Self {
            session,
            number,
            kept: false,
        }
    }

    /// The caller has its reply. Nothing may be awaited between this and returning that.
    pub fn keep(mut self) {
        self.kept = true;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (number, kept) = (self.number, self.kept);
        self.session
            .tell(move |state| state.settle_ticket(number, kept));
    }
}

impl Unconfirmed {
    /// The call with `ticket` is about to show `party` the end of `record`, and if it `collects`,
    /// to set the receipt.
    pub(super) fn hold_end(&mut self, ticket: u64, record: &Record, party: Party, collects: bool) {
        let number = record.latest.number;
        let news =
            (record.news.iter()).filter(|news| (news.to, news.generation) == (party, number));
        let receipt = collects && !record.latest.receipts.contains(&party);
        self.hold(
            ticket,
            (record.id, number, party),
            receipt,
            news.map(|news| news.kind),
        );
    }

    pub(super) fn hold(
        &mut self,
        ticket: u64,
        subject: Subject,
        receipt: bool,
        notices: impl IntoIterator<Item = NoticeKind>,
    ) {
        let taken = self.taken.entry(subject).or_default();
        taken.holders += 1;
        taken.receipt |= receipt;
        taken.notices.extend(notices);
        self.by_ticket.entry(ticket).or_default().push(subject);
    }
}

impl State {
    fn settle_ticket(&mut self, ticket: u64, kept: bool) {
        for subject in self
            .unconfirmed
            .by_ticket
            .remove(&ticket)
            .unwrap_or_default()
        {
            let Entry::Occupied(mut entry) = self.unconfirmed.taken.entry(subject) else {
                continue;
            };
            let taken = entry.get_mut();
            taken.holders -= 1;
            if kept {
                *taken = Taken {
                    holders: taken.holders,
                    ..Taken::default()
                };
            }
            if taken.holders == 0
                && let Taken {
                    receipt, notices, ..
                } = entry.remove()
                && (receipt || !notices.is_empty())
            {
                let (id, generation, party) = subject;
                self.rules().unsee(id, generation, party, receipt, notices);
            }
        }
    }
}
