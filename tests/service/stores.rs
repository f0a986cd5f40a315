//! Stores, and what the archivist does when one misbehaves.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use subagent::{
    Code, SessionId, store as contract,
    store::{
        Batch, Committed, Fact, FolderStore, History, KeptReport, MemoryStore, OutputRange, Store,
        StoreFuture, StoredSession, Transcript, Uuid, Writer,
    },
    testkit::{self, check_store},
};

use super::*;

/// The store in memory, compiled outside the crate to show that it needs only the public API.
#[path = "../../src/store/memory.rs"]
#[allow(dead_code, reason = "the crate uses more of it")]
mod outside;

/// What becomes of a commit.
#[derive(Clone, Copy, Debug)]
enum Trick {
    Honest,
    Panics,
    Fails,
    Hangs,
    /// It takes effect, and then reports a failure.
    FailsAfterwards,
    ForgetsRuns,
    ForgetsReports,
    ForgetsState,
    ForgetsDeletions,
    ForgetsBeginnings,
    ForgetsBatchesWithoutFacts,
}

/// A store in memory that plays tricks on commits. Clones are the same store.
#[derive(Clone)]
struct Tricky {
    inner: outside::MemoryStore,
    trick: Arc<Mutex<Box<Choose>>>,
    /// What becomes of an opening, or a read of a history.
    read_trick: Arc<Mutex<Trick>>,
    opened: Arc<AtomicUsize>,
}

type Choose = dyn FnMut(&SessionId) -> Trick + Send;

struct TrickyWriter(Tricky, SessionId, Box<dyn Writer>);

impl Tricky {
    fn new() -> Self {
        Self {
            inner: outside::MemoryStore::new(),
            trick: Arc::new(Mutex::new(Box::new(|_| Trick::Honest))),
            read_trick: Arc::new(Mutex::new(Trick::Honest)),
            opened: Arc::default(),
        }
    }

    fn play(&self, choose: impl FnMut(&SessionId) -> Trick + Send + 'static) {
        *self.trick.lock() = Box::new(choose);
    }

    async fn before_read(&self) {
        let trick = *self.read_trick.lock();
        match trick {
            Trick::Panics => testkit::crash("a scripted panic"),
            Trick::Hangs => std::future::pending().await,
            _ => {}
        }
    }

    fn play_on(&self, session: &Session, trick: Trick) {
        let victim = session.id().clone();
        self.play(move |id| if *id == victim { trick } else { Trick::Honest });
    }
}

impl Store for Tricky {
    fn open<'a>(&'a self, id: &'a SessionId) -> StoreFuture<'a, (Box<dyn Writer>, StoredSession)> {
        Box::pin(async move {
            self.opened.fetch_add(1, SeqCst);
            self.before_read().await;
            let (writer, stored) = self.inner.open(id).await?;
            Ok((
                Box::new(TrickyWriter(self.clone(), id.clone(), writer)) as _,
                stored,
            ))
        })
    }

    fn reopen<'a>(&'a self, id: &'a SessionId, epoch: u64) -> StoreFuture<'a, Box<dyn Writer>> {
        Box::pin(async move {
            self.opened.fetch_add(1, SeqCst);
            let writer = self.inner.reopen(id, epoch).await?;
            Ok(Box::new(TrickyWriter(self.clone(), id.clone(), writer)) as _)
        })
    }

    fn facts<'a>(&'a self, id: &'a SessionId, after: u64) -> StoreFuture<'a, Vec<Fact>> {
        self.inner.facts(id, after)
    }

    fn history<'a>(&'a self, history: &'a History) -> StoreFuture<'a, Transcript> {
        Box::pin(async {
            self.before_read().await;
            self.inner.history(history).await
        })
    }

    fn has_histories(&self, histories: Vec<History>) -> StoreFuture<'_, Vec<bool>> {
        self.inner.has_histories(histories)
    }

    fn output<'a>(&'a self, part: &'a OutputRange) -> StoreFuture<'a, Vec<u8>> {
        self.inner.output(part)
    }

    fn report<'a>(&'a self, id: &'a SessionId, key: Uuid) -> StoreFuture<'a, KeptReport> {
        self.inner.report(id, key)
    }

    fn delete<'a>(&'a self, id: &'a SessionId) -> StoreFuture<'a, ()> {
        self.inner.delete(id)
    }

    fn is_durable(&self) -> bool {
        self.inner.is_durable()
    }
}

impl Writer for TrickyWriter {
    fn epoch(&self) -> u64 {
        self.2.epoch()
    }

    fn seq(&self) -> u64 {
        self.2.seq()
    }

    fn commit(&mut self, mut batch: Arc<Batch>) -> StoreFuture<'_, Committed> {
        let trick = (self.0.trick.lock())(&self.1);
        let failure = || Err(Code::Archive.with("a scripted failure"));
        Box::pin(async move {
            match trick {
                Trick::Honest => {}
                Trick::Panics => testkit::crash("a scripted panic"),
                Trick::Fails => return failure(),
                Trick::Hangs => std::future::pending().await,
                Trick::FailsAfterwards => {
                    return self.2.commit(batch).await.and_then(|_| failure());
                }
                Trick::ForgetsRuns => Arc::make_mut(&mut batch).runs.clear(),
                Trick::ForgetsReports => Arc::make_mut(&mut batch).reports.clear(),
                Trick::ForgetsState => Arc::make_mut(&mut batch).state = None,
                Trick::ForgetsDeletions => Arc::make_mut(&mut batch)
                    .reports
                    .retain(|_, it| it.is_some()),
                Trick::ForgetsBeginnings => Arc::make_mut(&mut batch)
                    .runs
                    .values_mut()
                    .for_each(|it| it.begins = false),
                Trick::ForgetsBatchesWithoutFacts if batch.facts.is_empty() => {
                    return Ok(Committed::default());
                }
                Trick::ForgetsBatchesWithoutFacts => {}
            }
            self.2.commit(batch).await
        })
    }

    fn close(self: Box<Self>) -> StoreFuture<'static, ()> {
        self.2.close()
    }
}

#[tokio::test]
async fn the_memory_store_conforms() {
    check_store(MemoryStore::new()).await;
}

#[tokio::test]
async fn the_folder_store_conforms() {
    let storage = tempfile::tempdir().unwrap();
    check_store(FolderStore::new(&storage).unwrap()).await;
}

#[tokio::test]
async fn a_store_from_outside_the_crate_conforms_unless_it_forgets_a_part_of_its_batches() {
    check_store(Tricky::new()).await;
    for trick in [
        Trick::ForgetsRuns,
        Trick::ForgetsReports,
        Trick::ForgetsState,
        Trick::ForgetsDeletions,
        Trick::ForgetsBeginnings,
        Trick::ForgetsBatchesWithoutFacts,
    ] {
        let store = Tricky::new();
        store.play(move |_| trick);
        let checked = AssertUnwindSafe(check_store(store)).catch_unwind().await;
        assert!(checked.is_err(), "{trick:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_keeps_panicking_failing_or_hanging_fails_only_its_own_session() {
    for (trick, cause) in [
        (Trick::Panics, "a scripted panic"),
        (Trick::Fails, "a scripted failure"),
        (Trick::Hangs, "gave no answer"),
    ] {
        let (store, (count, runs)) = (Tricky::new(), counter());
        let builder = builder(&ScriptedModel::new()).tool(count);
        let (supervisor, unlucky) = open(builder.store(store.clone())).await;
        let other = supervisor.session("other").await.unwrap();
        store.play_on(&unlucky, trick);

        let began = tokio::time::Instant::now();
        let bystander = async {
            assert_completed(
                &other.run(task([Step::text("fine")])).await.unwrap(),
                "fine",
            );
            began.elapsed()
        };
        let (refused, took) = tokio::join!(unlucky.spawn(task([call("count")])), bystander);
        let error = refused.unwrap_err();
        assert!(
            error.code == Code::Archive && error.message.contains(cause),
            "{error}"
        );
        assert!(took < began.elapsed(), "it waited for the other session");
        assert_eq!(runs(), 0);

        store.play_on(&unlucky, Trick::Honest);
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert_completed(
            &unlucky.run(task([Step::text("again")])).await.unwrap(),
            "again",
        );
    }
}

#[tokio::test(start_paused = true)]
async fn nobody_notices_a_write_that_goes_wrong_once() {
    for trick in [
        Trick::Panics,
        Trick::Fails,
        Trick::Hangs,
        Trick::FailsAfterwards,
    ] {
        let (store, (count, runs)) = (Tricky::new(), counter());
        let mut tricks = [trick, Trick::Honest].into_iter().cycle();
        store.play(move |_| tricks.next().unwrap());
        let builder = builder(&ScriptedModel::new()).tool(count);
        let (supervisor, session) = open(builder.store(store.clone())).await;
        let subagent = session
            .spawn(task([call("count"), Step::text("$RESULT")]))
            .await
            .unwrap();
        let report = subagent.join().await.unwrap();
        assert_completed(&report, "1");

        testkit::kill_session(&session).await;
        let session = supervisor.session("test").await.unwrap();
        assert_eq!(
            session.subagent(report.id).join().await.unwrap(),
            report,
            "{trick:?}"
        );
        assert_eq!(runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn closing_says_whether_the_last_changes_were_committed() {
    for trick in [Trick::Fails, Trick::Hangs] {
        let store = Tricky::new();
        let (supervisor, lucky) = open(builder(&ScriptedModel::new()).store(store.clone())).await;
        let mut sessions = vec![lucky];
        for id in ["closed", "shut-down"] {
            sessions.push(supervisor.session(id).await.unwrap());
        }
        for session in &sessions {
            session.spawn(task([Step::hang()])).await.unwrap();
        }
        assert_eq!(sessions[0].try_close().await, Ok(()));

        store.play(move |_| trick);
        assert_eq!(
            sessions[1].try_close().await.unwrap_err().code,
            Code::Archive
        );
        assert_eq!(
            supervisor.try_shutdown().await.unwrap_err().code,
            Code::Archive
        );
    }
}

#[tokio::test]
async fn the_writers_die_with_the_archivist_and_the_next_opens_them_anew() {
    let store = Tricky::new();
    let (supervisor, session) = open(builder(&ScriptedModel::new()).store(store.clone())).await;
    for kills in 0..3 {
        assert_completed(
            &session.run(task([Step::text("fine")])).await.unwrap(),
            "fine",
        );
        assert_eq!(store.opened.load(SeqCst), 1 + kills);
        assert!(testkit::kill_archivist(&supervisor).await);
    }
}

#[tokio::test]
async fn a_session_that_is_opened_elsewhere_stops_at_its_next_commit() {
    let (store, model, (count, runs)) = (MemoryStore::new(), ScriptedModel::new(), counter());
    let (_first, fenced) = open(builder(&model).tool(count).store(store.clone())).await;
    fenced
        .spawn(task([call("count").when("go")]))
        .await
        .unwrap();
    model.until(|log| log.open == 1).await;

    let (_second, successor) = open(builder(&model).store(store)).await;
    model.open("go");
    common::eventually(fenced.closed()).await;
    assert_eq!(fenced.try_close().await.unwrap_err().code, Code::Locked);
    assert_eq!(runs(), 0);
    assert_ended(
        &successor.subagent(sub(1)).join().await.unwrap(),
        Reason::Interrupted,
        "",
    );
}

#[tokio::test(start_paused = true)]
async fn a_read_that_panics_or_hangs_is_an_error_for_that_call_alone() {
    for trick in [Trick::Panics, Trick::Hangs] {
        let store = Tricky::new();
        let (supervisor, session) = open(builder(&ScriptedModel::new()).store(store.clone())).await;
        let subagent = session.spawn(task([])).await.unwrap();
        subagent.join().await.unwrap();

        *store.read_trick.lock() = trick;
        assert_eq!(
            subagent.resume("more").await.unwrap_err().code,
            Code::Archive
        );
        assert_eq!(
            supervisor.session("other").await.unwrap_err().code,
            Code::Archive
        );
        *store.read_trick.lock() = Trick::Honest;
        subagent.resume("more").await.unwrap();
        assert_eq!(supervisor.try_shutdown().await, Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_has_lost_its_writer_does_not_take_the_session_back() {
    let (store, model, (count, runs)) = (Tricky::new(), ScriptedModel::new(), counter());
    let (_first, stale) = open(builder(&model).tool(count).store(store.clone())).await;
    stale.spawn(task([call("count").when("go")])).await.unwrap();
    model.until(|log| log.open == 1).await;
    store.play(|_| Trick::Hangs);
    model.open("go");
    tokio::time::sleep(Duration::from_secs(1)).await;

    let (_second, successor) = open(builder(&model).store(store.inner.clone())).await;
    store.play(|_| Trick::Honest);
    stale.closed().await;
    assert_eq!(runs(), 0);
    assert_completed(
        &successor.run(task([Step::text("mine")])).await.unwrap(),
        "mine",
    );
}
