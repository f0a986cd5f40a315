//! Sharing the work on a large session among a few threads.

use std::{panic, thread};

const MOST_THREADS: usize = 4;
/// Fewer items than this are not worth a thread.
const LEAST_SHARE: usize = 500;

/// What `work` makes of each of `items`, in order.
pub fn map<I: Sync, T: Send>(
    items: &[I],
    work: impl Fn(&I) -> T + Sync,
) -> impl Iterator<Item = T> {
    let work = |share: &[I]| Vec::from_iter(share.iter().map(&work));
    let threads = (items.len() / LEAST_SHARE).clamp(1, MOST_THREADS);
    let mut shares = items.chunks(items.len().div_ceil(threads).max(1));
    let own = shares.next().unwrap_or_default();
    let done: Vec<_> = thread::scope(|scope| {
        let others = Vec::from_iter(shares.map(|share| scope.spawn(|| work(share))));
        let joined = others.into_iter().map(|other| {
            other
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
        });
        [work(own)].into_iter().chain(joined).collect()
    });
    done.into_iter().flatten()
}
