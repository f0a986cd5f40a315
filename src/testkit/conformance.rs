//! The conformance suite for stores.

use std::{sync::Arc, time::Duration};

use serde_json::json;

use super::{
    faults::{kill_archivist, kill_session},
    model::ScriptedModel,
    samples,
    scene::Scene,
    script::{Step, script},
};
use crate::{
    api::{Session, Supervisor},
    protocol::{
        Agent, Batch, Code, Entry, EventKind, Fact, History, LogEntry, Message, Page, Party,
        Reason, Result, SessionId, Status, SubagentId, Task, hash_key,
    },
    store::Store,
    tools::tool_fn,
    worker::delegation::Delegation,
};

/// Checks that `store` keeps the contract of [`Store`], in sessions with new ids.
///
/// It runs real sessions on the store, kills and reopens them, and drives its writers by hand. It
/// cannot cut the power: that a commit is durable when it returns is the store's own to show.
///
/// ```
/// # #[tokio::main]
/// # async fn main() {
/// subagent::testkit::check_store(subagent::store::MemoryStore::new()).await;
/// # }
/// ```
///
/// # Panics
/// At the first thing that the store gets wrong, saying what.
pub async fn check_store(store: impl Store) {
    let suite = Suite::new(Arc::new(store)).await;
    let checks = async {
        suite.gives_back_a_session_as_it_was_left().await?;
        suite.keeps_all_that_a_killed_session_committed().await?;
        suite.builds_a_history_from_many_runs_and_branches().await?;
        suite
            .gives_a_fork_only_the_start_of_its_parents_log()
            .await?;
        suite.keeps_the_report_of_a_key().await?;
        suite.gives_only_the_output_that_is_meant().await?;
        suite.commits_a_batch_once().await?;
        suite.commits_a_batch_without_facts().await?;
        suite.has_one_writer().await?;
        suite.replaces_only_the_latest_writer().await?;
        suite.deletes_only_a_closed_session().await
    };
    match tokio::time::timeout(Duration::from_secs(300), checks).await {
        Ok(checked) => checked.expect("a call failed that the store should have served"),
        Err(_) => panic!("the store has left a call unanswered"),
    }
    suite
        .supervisor
        .try_shutdown()
        .await
        .expect("the last commits succeed");
}

struct Suite {
    store: Arc<dyn Store>,
    model: ScriptedModel,
    supervisor: Supervisor,
}

/// Text that is far longer than a preview, with what databases and JSON are apt to trip over.
fn awkward_text() -> String {
    "Grüße \0 \u{2028} \"\\ 🦀\r\n".repeat(1000)
}

fn is_from(request: &Scene, session: &Session) -> bool {
    request
        .place
        .as_ref()
        .is_some_and(|place| place.session == *session.id())
}

fn says(text: &str) -> String {
    script([Step::text(text)])
}

impl Suite {
    async fn new(store: Arc<dyn Store>) -> Self {
        let draw = tool_fn("draw", "Draws.", |cx, (): ()| async move {
            if cfg!(feature = "media") {
                cx.attach(samples::image());
            }
            Ok("drawn")
        });
        let (model, agent) = (
            ScriptedModel::new(),
            Agent::new("any", "Draws.").tools(["draw", "subagent"]),
        );
        let builder = Supervisor::builder()
            .model(model.clone())
            .tool(draw)
            .agent(agent);
        let supervisor = builder
            .store(store.clone())
            .start()
            .await
            .expect("the options are valid");
        Self {
            store,
            model,
            supervisor,
        }
    }

    async fn reopen(&self, session: &Session) -> Result<Session> {
        self.supervisor.session(session.id().as_str()).await
    }

    /// The history that a follow-up is sent, without its own prompt.
    async fn history_of(&self, session: &Session, id: SubagentId) -> Result<Vec<Arc<Message>>> {
        let subagent = session.subagent(id);
        subagent.join().await?;
        subagent.resume(says("followed up")).await?;
        assert_eq!(subagent.join().await?.status, Status::Completed);
        let mut messages = self
            .model
            .log()
            .requests
            .pop()
            .expect("it asked its model")
            .messages
            .clone();
        messages.pop();
        Ok(messages)
    }

    async fn gives_back_a_session_as_it_was_left(&self) -> Result<()> {
        let (session, other) = (
            self.supervisor.new_session().await?,
            self.supervisor.new_session().await?,
        );
        let (tree, mut events) = session.subscribe().await?;
        assert_eq!(tree, [], "a new session is empty");
        let steps = [Step::call("draw", json!({})), Step::text(awkward_text())];
        let subagent = session.spawn(Task::new("any", script(steps))).await?;
        other
            .run(Task::new("any", says("another session's")))
            .await?;
        let (report, usage) = (subagent.join().await?, session.usage().await?);
        let sent = self
            .model
            .log()
            .requests
            .into_iter()
            .rfind(|it| is_from(it, &session));
        session.try_close().await?;

        let mut heard = Vec::new();
        while let Some(Ok(event)) = events.recv().await {
            heard.push((*event).clone());
        }
        let stored = self.store.facts(session.id(), 2).await?;
        assert_eq!(
            Vec::from_iter(stored.iter().map(Fact::event)),
            heard[2..],
            "`facts` gives those after a `seq`"
        );

        let session = self.reopen(&session).await?;
        assert_eq!(
            session.subagent(report.id).join().await?,
            report,
            "a report outlives its session"
        );
        assert_eq!(
            (report.output, session.usage().await?),
            (Some(awkward_text()), usage)
        );
        let page = json!({"action": "result", "subagentIds": [subagent.id()], "offset": 2});
        let page = session.call(Delegation::Subagent, page).await?;
        let page = page["results"][0]["text"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        assert!(
            page.len() > 2048 && awkward_text()[2..].starts_with(&page),
            "`output` gives a range"
        );
        let history = self.history_of(&session, subagent.id()).await?;
        assert_eq!(
            history[..3],
            sent.expect("it asked its model").messages[..],
            "a history comes back as it was sent"
        );
        Ok(())
    }

    async fn keeps_all_that_a_killed_session_committed(&self) -> Result<()> {
        let session = self.supervisor.new_session().await?;
        let talks = Step::text(awkward_text()).and_call("draw", json!({}));
        let subagent = session
            .spawn(Task::new("any", script([talks, Step::hang()])))
            .await?;
        let asked_twice = |it: &Arc<Scene>| is_from(it, &session) && it.messages.len() == 3;
        self.model
            .until(|log| log.requests.iter().any(asked_twice))
            .await;
        // The session's writer is opened anew, and must go on where the last one left off.
        kill_archivist(&self.supervisor).await;
        subagent.steer("waiting").await?;
        kill_session(&session).await;

        let session = self.reopen(&session).await?;
        let report = session.subagent(subagent.id()).join().await?;
        assert_eq!(
            (report.reason, &report.undelivered[..]),
            (Some(Reason::Interrupted), &["waiting".into()][..])
        );
        assert_eq!(
            report.output,
            Some(awkward_text()),
            "an output is kept before its run ends"
        );
        assert_eq!(
            self.history_of(&session, report.id).await?.len(),
            3,
            "a log counts before its run ends"
        );
        Ok(())
    }

    async fn builds_a_history_from_many_runs_and_branches(&self) -> Result<()> {
        let session = self.supervisor.new_session().await?;
        let id = session.spawn(Task::new("any", says("first"))).await?.id();
        assert_eq!(self.history_of(&session, id).await?.len(), 2);
        let (snapshot, usage) = (session.snapshot().await?, session.usage().await?);
        assert_eq!(
            self.history_of(&session, id).await?.len(),
            4,
            "a checkpoint includes the history before it"
        );
        session.restore(snapshot).await?;
        kill_session(&session).await;

        let session = self.reopen(&session).await?;
        assert!(
            session.usage().await?.tokens() > usage.tokens(),
            "a batch's state takes the place of the journal"
        );
        assert_eq!(
            self.history_of(&session, id).await?.len(),
            4,
            "a branch sees nothing of another"
        );

        let mut run = session.subagent(id).info().await?.run;
        let mut histories = vec![History::at(run.clone())];
        run.run = uuid::Uuid::now_v7();
        histories.push(History::at(run));
        assert_eq!(
            self.store.has_histories(histories.clone()).await?,
            [true, false],
            "`has_histories` tells which are missing"
        );
        let missing = self
            .store
            .history(&histories[1])
            .await
            .err()
            .map(|it| it.code);
        assert_eq!(
            missing,
            Some(Code::NotFound),
            "a history that is missing is no empty one"
        );
        Ok(())
    }

    async fn gives_a_fork_only_the_start_of_its_parents_log(&self) -> Result<()> {
        let session = self.supervisor.new_session().await?;
        let fork =
            json!({"agent": "self", "label": "fork", "prompt": says("forked"), "fork": true});
        let spawn = Step::call("subagent", json!({"action": "spawn", "spawns": [fork]}));
        let steps = [
            Step::call("draw", json!({})),
            spawn,
            Step::join(),
            Step::text("done"),
        ];
        session
            .prompt(Task::new("any", script(steps)))
            .await?
            .join()
            .await?;
        session.try_close().await?;

        let session = self.reopen(&session).await?;
        let history = self
            .history_of(&session, session.tree().await?[0].id)
            .await?;
        assert_eq!(
            history.len(),
            5,
            "a fork has three messages of its parent's, and two of its own"
        );
        Ok(())
    }

    async fn keeps_the_report_of_a_key(&self) -> Result<()> {
        let task = || Task::new("any", says(&awkward_text())).key("once");
        let session = self.supervisor.new_session().await?;
        let id = session.run(task()).await?.id;
        kill_session(&session).await;
        let session = self.reopen(&session).await?;
        let report = session.run(task()).await?;
        assert_eq!(
            (report.id, report.output),
            (id, Some(awkward_text())),
            "a report outlives its record"
        );
        session.try_close().await?;

        let (mut writer, _) = self.store.open(session.id()).await?;
        let reports = [(hash_key("once"), None)].into();
        writer
            .commit(
                Batch {
                    after: writer.seq(),
                    reports,
                    ..Batch::default()
                }
                .into(),
            )
            .await?;
        let report = self.store.report(session.id(), hash_key("once")).await;
        assert_eq!(
            report.err().map(|it| it.code),
            Some(Code::NotFound),
            "`None` deletes a report"
        );
        writer.close().await
    }

    async fn gives_only_the_output_that_is_meant(&self) -> Result<()> {
        let session = self.supervisor.new_session().await?;
        let (early, late) = (awkward_text(), format!("later: {}", awkward_text()));
        let steps = [
            Step::text(&early).and_call("draw", json!({})),
            Step::text(&late).when("later"),
        ];
        let subagent = session.spawn(Task::new("any", script(steps))).await?;
        let asked_twice = |it: &Arc<Scene>| is_from(it, &session) && it.messages.len() == 3;
        self.model
            .until(|log| log.requests.iter().any(asked_twice))
            .await;
        let record = session.handle.client.look(subagent.id()).await?.record;
        let Page::Stored(all_of_early) = Page::of(&record, None, 0, usize::MAX)? else {
            unreachable!("it is longer than a preview");
        };
        self.model.open("later");
        subagent.join().await?;
        session.try_close().await?;

        let output = self
            .reopen(&session)
            .await?
            .subagent(subagent.id())
            .output()
            .await;
        assert!(
            output == Ok(Some(late)),
            "an output takes the place of the one before"
        );
        let stale = self.store.output(&all_of_early).await;
        assert!(
            stale.is_err() || stale == Ok(early.into()),
            "`output` refuses one of another length or start"
        );
        Ok(())
    }

    async fn commits_a_batch_without_facts(&self) -> Result<()> {
        let (id, next) = self.session_with_next_batch().await?;
        let (mut writer, stored) = self.store.open(&id).await?;
        let run = stored
            .state
            .tree
            .records()
            .next()
            .expect("it has a subagent")
            .latest
            .run
            .clone();
        let mut batch = Batch {
            after: next.after,
            ..Batch::default()
        };
        let change = batch.run(&run);
        (change.begins, change.entries) = (true, vec![(0, LogEntry(Entry::user("anew")))]);
        writer.commit(batch.into()).await?;

        let mut log = History::default();
        log.push_log(&run);
        assert_eq!(
            self.store.history(&log).await?.messages(),
            [Message::User("anew".into()).into()],
            "a batch without facts counts, and a run that `begins` has a new log"
        );
        writer.close().await
    }

    async fn replaces_only_the_latest_writer(&self) -> Result<()> {
        let (id, batch) = self.session_with_next_batch().await?;
        let lost = self.store.open(&id).await?.0.epoch();
        let replacement = self.store.reopen(&id, lost).await?;
        assert_eq!(
            replacement.seq(),
            batch.after,
            "a lost writer can be replaced"
        );
        let lost = replacement.epoch();
        drop(replacement);

        let (mut owner, _) = self.store.open(&id).await?;
        assert!(
            self.store.reopen(&id, lost).await.is_err(),
            "`reopen` takes no session from its new owner"
        );
        assert!(
            owner.commit(batch).await.is_ok(),
            "a refused `reopen` fences nobody"
        );
        owner.close().await?;
        let refusal = self.store.reopen(&id, lost).await.err().map(|it| it.code);
        assert_eq!(refusal, Some(Code::Locked), "`reopen` refuses an old epoch");
        Ok(())
    }

    /// A closed session with one subagent, and a batch that could come next in it.
    async fn session_with_next_batch(&self) -> Result<(SessionId, Arc<Batch>)> {
        let session = self.supervisor.new_session().await?;
        let report = session
            .spawn(Task::new("any", says("done")))
            .await?
            .join()
            .await?;
        session.try_close().await?;
        let last = self
            .store
            .facts(session.id(), 0)
            .await?
            .pop()
            .expect("`facts` gives the journal");
        let fact = Fact {
            seq: last.seq + 1,
            subagent_id: report.id,
            kind: EventKind::Collected { party: Party::User },
            ..last.clone()
        };
        let batch = Batch {
            after: last.seq,
            facts: vec![fact],
            ..Batch::default()
        };
        Ok((session.id().clone(), batch.into()))
    }

    async fn commits_a_batch_once(&self) -> Result<()> {
        let (id, batch) = self.session_with_next_batch().await?;
        let (mut writer, stored) = self.store.open(&id).await?;
        assert_eq!(
            (writer.seq(), stored.seq()),
            (batch.after, batch.after),
            "a writer knows the last fact"
        );
        for _ in 0..2 {
            writer.commit(batch.clone()).await?;
            assert_eq!(writer.seq(), batch.last());
            assert_eq!(
                self.store.facts(&id, batch.after).await?,
                batch.facts,
                "a batch that comes again changes nothing"
            );
        }
        drop(writer);
        assert_eq!(
            self.store.open(&id).await?.1.seq(),
            batch.last(),
            "a commit needs no close"
        );
        Ok(())
    }

    async fn has_one_writer(&self) -> Result<()> {
        let (id, batch) = self.session_with_next_batch().await?;
        let (mut first, _) = self.store.open(&id).await?;
        let refusal = match self.store.open(&id).await {
            Ok(_second) => first.commit(batch.clone()).await.err(),
            Err(error) => Some(error),
        };
        assert_eq!(
            refusal.map(|it| it.code),
            Some(Code::Locked),
            "a second writer is refused, or fences the first"
        );
        assert_eq!(
            self.store.facts(&id, batch.after).await?,
            [],
            "a refused commit changes nothing"
        );
        Ok(())
    }

    async fn deletes_only_a_closed_session(&self) -> Result<()> {
        let (id, _) = self.session_with_next_batch().await?;
        let (writer, _) = self.store.open(&id).await?;
        assert_eq!(
            self.store.delete(&id).await.err().map(|it| it.code),
            Some(Code::Locked)
        );
        writer.close().await?;
        self.store.delete(&id).await?;
        assert_eq!(
            self.store.delete(&id).await.err().map(|it| it.code),
            Some(Code::NotFound)
        );
        let facts = self.store.facts(&id, u64::MAX).await;
        assert_eq!(
            facts.err().map(|it| it.code),
            Some(Code::NotFound),
            "a session that is gone has no facts"
        );
        let (writer, stored) = self.store.open(&id).await?;
        assert_eq!(stored.seq(), 0, "a deleted session is gone");
        writer.close().await
    }
}
