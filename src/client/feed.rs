//! Sending to subscribers without ever waiting for one.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::protocol::SubagentId;

/// How far a subscriber may fall behind. Memory is taken only as it does.
const CAPACITY: usize = 1 << 16;

/// A subscriber fell too far behind, and this many items were dropped at this point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the subscriber fell behind and missed {0} items")]
pub struct Missed(pub u64);

pub(crate) struct Feed<T> {
    /// `None` once it is closed.
    subscribers: Mutex<Option<Vec<Subscriber<T>>>>,
    /// Spares the senders the lock, and building the item, while nobody listens.
    wanted: AtomicBool,
}

struct Subscriber<T> {
    /// `None` marks a gap.
    items: mpsc::Sender<Option<T>>,
    /// The size of the gap whose mark is in the queue.
    missed: Arc<AtomicU64>,
    /// The top of the subtree that it is interested in.
    top: SubagentId,
}

impl<T> Default for Feed<T> {
    fn default() -> Self {
        Self {
            subscribers: Mutex::new(Some(Vec::new())),
            wanted: AtomicBool::new(false),
        }
    }
}

impl<T: Clone> Feed<T> {
    pub fn subscribe(&self) -> Subscription<T> {
        self.subscribe_to(SubagentId::MAIN)
    }

    /// A subscription that [`send_to`](Self::send_to) knows by `top`.
    pub fn subscribe_to(&self, top: SubagentId) -> Subscription<T> {
        let ((sender, items), missed) = (mpsc::channel(CAPACITY), Arc::<AtomicU64>::default());
        if let Some(subscribers) = &mut *self.subscribers.lock() {
            subscribers.retain(|subscriber| !subscriber.items.is_closed());
            subscribers.push(Subscriber {
                items: sender,
                missed: missed.clone(),
                top,
            });
            self.wanted.store(true, Relaxed);
        }
        Subscription {
            items,
            missed,
            known: None,
            first: None,
        }
    }

    pub fn send(&self, item: impl FnOnce() -> T) {
        self.send_to(|_| true, item);
    }

    /// Sends only to those whose subtree it `concerns`, so that no other is woken for it.
    pub fn send_to(&self, concerns: impl Fn(SubagentId) -> bool, item: impl FnOnce() -> T) {
        if self.wanted.load(Relaxed)
            && let Some(subscribers) = &mut *self.subscribers.lock()
        {
            let item = item();
            subscribers.retain_mut(|it| !concerns(it.top) || it.offer(&item));
            self.wanted.store(!subscribers.is_empty(), Relaxed);
        }
    }

    /// Ends every subscription, after the items that it has yet to read, and any later one at once.
    pub fn close(&self) {
        self.subscribers.lock().take();
    }
}

impl<T: Clone> Subscriber<T> {
    fn offer(&mut self, item: &T) -> bool {
        let widen_gap = |missed| (missed > 0).then_some(missed + 1);
        if self
            .missed
            .fetch_update(Relaxed, Relaxed, widen_gap)
            .is_err()
        {
            // The last place is kept for the mark.
            let fits = self.items.capacity() > 1;
            self.missed.store(u64::from(!fits), Relaxed);
            let _ = self.items.try_send(fits.then(|| item.clone()));
        }
        !self.items.is_closed()
    }
}

/// Items in order, until their session closes or their generation ends. It is also a [`futures::Stream`].
///
/// Reading slowly slows nobody: 65,536 items wait, and then [`Missed`] stands for the rest.
#[derive(Debug)]
pub struct Subscription<T> {
    items: mpsc::Receiver<Option<T>>,
    missed: Arc<AtomicU64>,
    /// The items up to this number are skipped, since the subscriber began from a state that holds them.
    known: Option<(u64, Numbering<T>)>,
    /// What comes before the items that are sent.
    first: Option<Box<T>>,
}

type Numbering<T> = fn(&T) -> u64;

impl<T> Subscription<T> {
    pub(crate) fn ended() -> Self
    where
        T: Clone,
    {
        Feed::default().subscribe()
    }

    pub(crate) fn after(self, number: u64, number_of: Numbering<T>) -> Self {
        Self {
            known: Some((number, number_of)),
            ..self
        }
    }

    pub(crate) fn beginning_with(self, first: Option<T>) -> Self {
        let first = first.map(Box::new);
        Self { first, ..self }
    }

    /// Has it end after the items that wait.
    pub(crate) fn close(&mut self) {
        self.items.close();
    }

    /// The next item, or `None` at the end. Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Option<Result<T, Missed>> {
        futures::StreamExt::next(self).await
    }
}

impl<T> futures::Stream for Subscription<T> {
    type Item = Result<T, Missed>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(Some(Ok(*first)));
        }
        let item = loop {
            match (ready!(self.items.poll_recv(cx)), self.known) {
                (Some(Some(item)), Some((known, number_of))) if number_of(&item) <= known => {}
                (item, _) => break item,
            }
        };
        Poll::Ready(item.map(|item| item.ok_or_else(|| Missed(self.missed.swap(0, Relaxed)))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_slow_subscriber_is_told_what_it_missed_and_where() {
        let feed = Feed::default();
        let mut slow = feed.subscribe().after(0, |n| *n as u64);
        (0..CAPACITY + 9).for_each(|n| feed.send(|| n));
        for expected in 1..CAPACITY - 1 {
            assert_eq!(slow.recv().await, Some(Ok(expected)));
        }
        assert_eq!(slow.recv().await, Some(Err(Missed(10))));
        feed.send(|| 7);
        feed.close();
        assert_eq!((slow.recv().await, slow.recv().await), (Some(Ok(7)), None));
    }
}
