//! Restarts, confirmed cancellation, and the stress kit.

use std::{
    sync::{Mutex, mpsc},
    time::Duration,
};

use subagent::{
    Code, Limits, RestartPolicy,
    testkit::{self, Clock, Fault, Stress},
};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_crashed_turn_goes_on_from_its_last_message_after_a_growing_pause() {
    let (model, (count, runs)) = (ScriptedModel::new(), counter());
    let (_supervisor, session) = open(builder(&model).tool(count)).await;
    let answer = Step::text("fine")
        .once(Fault::Panic)
        .once(Fault::Panic)
        .once(Fault::Panic);
    let report = session.run(task([call("count"), answer])).await.unwrap();

    assert_completed(&report, "fine");
    assert_eq!(
        (report.activity.restarts, report.generation, runs()),
        (3, 1, 1)
    );
    let requests = model.log().requests;
    let pauses: Vec<_> = requests[1..]
        .windows(2)
        .map(|pair| (pair[1].at - pair[0].at).as_millis())
        .collect();
    assert_eq!(pauses, [100, 200, 400]);
}

#[tokio::test(start_paused = true)]
async fn too_many_crashes_within_the_window_fail_one_generation_and_not_its_sibling() {
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    let sibling = session
        .spawn(task([Step::text("fine").when("later")]))
        .await
        .unwrap();
    let report = session
        .run(task([Step::text("half").always(Fault::Panic)]))
        .await
        .unwrap();
    assert_ended(&report, Reason::Crashed, "a scripted crash");
    assert_eq!(
        (report.activity.restarts, report.output.as_deref()),
        (3, Some("half"))
    );
    model.open("later");
    assert_completed(&sibling.join().await.unwrap(), "fine");
}

#[tokio::test(start_paused = true)]
async fn crashes_outside_the_window_are_forgotten() {
    let policy = RestartPolicy {
        max_restarts: 1,
        window: Duration::from_secs(10),
        ..RestartPolicy::default()
    };
    let (_supervisor, session) = open(builder(&ScriptedModel::new()).restart(policy)).await;
    let slow = Step::text("fine")
        .after(Duration::from_secs(11))
        .once(Fault::Panic)
        .once(Fault::Panic);
    assert_completed(&session.run(task([slow])).await.unwrap(), "fine");
}

#[tokio::test(start_paused = true)]
async fn a_tool_that_dies_after_its_effect_is_not_run_again() {
    let effects = Arc::new(AtomicUsize::new(0));
    let counted = effects.clone();
    let fatal = tool_fn("fatal", "Dies.", move |_, (): ()| {
        counted.fetch_add(1, SeqCst);
        async { Ok::<(), _>(()).inspect(|()| testkit::crash("boom")) }
    });
    let (_supervisor, session) = open(builder(&ScriptedModel::new()).tool(fatal)).await;
    let report = session
        .run(task([call("fatal"), Step::text("$RESULT")]))
        .await
        .unwrap();
    assert!(report.output.unwrap().contains("outcome unknown"));
    assert_eq!(effects.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_killed_actor_restarts_with_its_descendants_and_alone_spends_a_restart() {
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    let leaf = script([Step::text("leaf").when("later")]);
    let middle = [
        Step::spawn([("any", leaf)]),
        Step::join(),
        Step::text("$OUTPUTS"),
    ];
    let top = session.spawn(task(delegating(middle))).await.unwrap();
    model
        .until(|log| log.requests.len() == 5 && log.open == 1)
        .await;
    while session
        .subagent(sub(2))
        .info()
        .await
        .unwrap()
        .activity
        .tool_calls
        < 2
    {}

    assert!(testkit::kill_subagent(&session, sub(2)).await);
    model.until(|log| log.requests.len() == 6).await;
    model.open("later");
    assert_completed(&top.join().await.unwrap(), "leaf");
    let tree = session.tree().await.unwrap();
    let facts: Vec<_> = tree
        .iter()
        .map(|info| (info.generation, info.activity.restarts))
        .collect();
    assert_eq!(facts, [(1, 0), (1, 1), (1, 0)]);
    let told = |text: &str| text.contains("<your-subagents>") && text.contains("sub-3");
    assert!(
        model
            .log()
            .requests
            .iter()
            .any(|scene| scene.user_messages().any(told))
    );
}

#[tokio::test]
async fn work_goes_on_within_its_limit_when_the_semaphore_and_the_archivist_die() {
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let (supervisor, session) =
        open(builder(&model).archive(storage.path()).max_concurrent(1)).await;
    let mut subagents = Vec::new();
    for _ in 0..4 {
        subagents.push(
            session
                .spawn(task([Step::text("fine").when("go")]))
                .await
                .unwrap(),
        );
    }
    assert!(
        testkit::kill_semaphore(&supervisor).await && testkit::kill_archivist(&supervisor).await
    );
    model.open("go");
    for subagent in subagents {
        assert_completed(&subagent.join().await.unwrap(), "fine");
    }
    assert_eq!(
        (model.log().most_open, testkit::slots_claimed(&supervisor)),
        (1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn sessions_take_turns_at_the_slots_also_after_the_semaphore_has_died() {
    for dies in [false, true] {
        let model = ScriptedModel::new();
        let (supervisor, greedy) = open(builder(&model).max_concurrent(1)).await;
        let modest = supervisor.session("modest").await.unwrap();
        let mut subagents = Vec::new();
        for session in [&greedy, &greedy, &greedy, &greedy, &modest, &modest] {
            let slow = Step::text("fine").after(Duration::from_secs(1));
            subagents.push(session.spawn(task([slow])).await.unwrap());
        }
        if dies {
            assert!(testkit::kill_semaphore(&supervisor).await);
        }
        futures::future::try_join_all(subagents.iter().map(|it| it.join()))
            .await
            .unwrap();

        let log = model.log();
        let is_modest =
            |it: &Arc<testkit::Scene>| it.place.as_ref().unwrap().session == *modest.id();
        let turns = Vec::from_iter(log.requests.iter().map(is_modest));
        assert!(
            turns[1..5].chunks(2).all(|pair| pair[0] != pair[1]),
            "{turns:?}"
        );
        assert_eq!(log.most_open, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_providers_pause_is_a_wait_that_holds_no_slot_and_stops_the_clock() {
    let model = ScriptedModel::new();
    let (supervisor, session) = open(builder(&model)).await;
    let limited = task([Step::text("fine").once(Fault::RateLimit(10))]);
    let subagent = session
        .spawn(limited.timeout(Duration::from_secs(5)))
        .await
        .unwrap();
    tokio::time::sleep(Duration::from_secs(6)).await;

    let waits_for = subagent.info().await.unwrap().waiting_for;
    assert!(
        matches!(waits_for, Some(subagent::Wait::Provider { .. })),
        "{waits_for:?}"
    );
    assert_eq!(testkit::slots_claimed(&supervisor), 0);
    assert_completed(&subagent.join().await.unwrap(), "fine");
}

#[tokio::test]
async fn a_dead_session_hangs_nobody_harms_no_other_and_opens_again() {
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let (supervisor, doomed) = open(builder(&model).archive(storage.path())).await;
    let other = supervisor.session("other").await.unwrap();
    let bystander = other
        .spawn(task([Step::text("fine").when("later")]))
        .await
        .unwrap();
    let victim = doomed.spawn(task([Step::hang()])).await.unwrap();
    model.until(|log| log.open == 2).await;

    let (joined, ()) = tokio::join!(victim.join(), testkit::kill_session(&doomed));
    assert_eq!(joined.unwrap_err().code, Code::Closed);
    assert_eq!(doomed.list().await.unwrap_err().code, Code::Closed);
    model.until(|log| log.open == 1).await;
    model.open("later");
    assert_completed(&bystander.join().await.unwrap(), "fine");
    let reopened = supervisor.session("test").await.unwrap();
    assert_ended(
        &reopened.subagent(victim.id()).join().await.unwrap(),
        Reason::Interrupted,
        "",
    );
}

/// The grace period is real time here: a blocked thread would stop a paused clock too.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_tool_that_blocks_its_thread_is_reported_and_its_result_thrown_away() {
    let ((release, released), (started, mut has_started)) = (
        mpsc::channel::<()>(),
        tokio::sync::mpsc::unbounded_channel(),
    );
    let released = Arc::new(Mutex::new(released));
    let stuck = tool_fn("stuck", "Blocks.", move |_, (): ()| {
        let (released, started) = (released.clone(), started.clone());
        async move {
            started.send(())?;
            let _ = released.lock().unwrap().recv();
            Ok("too late")
        }
    });
    let model = ScriptedModel::new();
    let limits = Limits {
        max_concurrent_subagents: 1,
        ..Limits::default()
    };
    let (_supervisor, session) = open(builder(&model).tool(stuck).limits(limits)).await;
    let subagent = session.spawn(task([call("stuck")])).await.unwrap();
    has_started.recv().await;

    assert_eq!(subagent.inspect().await.unwrap().status, Status::Running);
    assert_ended(
        &subagent.cancel().await.unwrap(),
        Reason::Requested,
        "still blocked",
    );
    subagent
        .resume(script([Step::text("$RESULT")]))
        .await
        .unwrap();
    assert!(
        subagent
            .join()
            .await
            .unwrap()
            .output
            .unwrap()
            .contains("outcome unknown")
    );
    drop(release);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_dead_session_is_free_only_once_its_tools_have_left_their_threads() {
    let ((release, released), (started, mut has_started)) = (
        mpsc::channel::<()>(),
        tokio::sync::mpsc::unbounded_channel(),
    );
    let (released, left) = (
        Arc::new(Mutex::new(released)),
        Arc::new(AtomicUsize::new(0)),
    );
    let counted = left.clone();
    let slow = tool_fn("slow", "Blocks.", move |_, (): ()| {
        let (released, started, counted) = (released.clone(), started.clone(), counted.clone());
        async move {
            started.send(())?;
            let _ = released.lock().unwrap().recv();
            Ok(counted.fetch_add(1, SeqCst))
        }
    });
    let (supervisor, session) = open(builder(&ScriptedModel::new()).tool(slow)).await;
    session.spawn(task([call("slow")])).await.unwrap();
    has_started.recv().await;

    let free = async {
        testkit::kill_session(&session).await;
        left.load(SeqCst)
    };
    // Another session's whole life goes by before the tool is let go.
    let late = async {
        supervisor
            .new_session()
            .await
            .unwrap()
            .run(task([]))
            .await
            .unwrap();
        drop(release);
    };
    assert_eq!(tokio::join!(free, late).0, 1);
}

#[tokio::test]
async fn cancel_returns_only_when_a_command_that_ignores_signals_and_floods_is_gone() {
    let workspace = tempfile::tempdir().unwrap();
    let (_supervisor, session) = open(
        builder(&ScriptedModel::new())
            .workspace(workspace.path())
            .grant(["bash"]),
    )
    .await;
    let fifo = workspace.path().join("alive");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&fifo)
            .status()
            .unwrap()
            .success()
    );
    let command = json!({"command": "trap '' TERM INT HUP; exec 3>alive; yes & yes"});
    let top = session
        .spawn(task(delegating([Step::call("bash", command)])))
        .await
        .unwrap();
    // Opening returns once the command holds the other end.
    let alive = tokio::task::spawn_blocking(|| std::fs::File::open(fifo))
        .await
        .unwrap()
        .unwrap();
    rustix::fs::fcntl_setfl(&alive, rustix::fs::OFlags::NONBLOCK).unwrap();

    let report = top.cancel().await.unwrap();
    assert_eq!(report.failure.as_deref(), Some("cancelled by the model"));
    assert_eq!(
        rustix::io::read(&alive, &mut [0]),
        Ok(0),
        "a process still holds the pipe"
    );
}

#[tokio::test]
async fn the_programs_log_shows_spans_that_follow_the_tree() {
    let world = common::World::new().await;
    let child = script([
        Step::spawn([("scout", script([Step::text("fine")]))]),
        Step::join(),
    ]);
    let prompt = script([Step::spawn([("lead", child)]), Step::join()]);
    let ran = common::Ran::of(
        world
            .command(&["run", &prompt])
            .env("SUBAGENT_LOG", "info")
            .spawn()
            .unwrap(),
    )
    .await;
    assert_eq!(ran.code, Some(0));

    let file = std::fs::read_dir(world.storage.join(".logs"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let log = std::fs::read_to_string(file.path()).unwrap();
    let line = log.lines().find(|line| line.contains("ended")).unwrap();
    let order = [
        "gen_ai.agent.id=main",
        "gen_ai.agent.id=sub-1",
        "gen_ai.agent.id=sub-2",
    ];
    assert!(
        order.map(|part| line.find(part).expect(line)).is_sorted(),
        "{line}"
    );
}

#[test]
fn random_scenarios_break_no_invariant() {
    let report = Stress::new().scenarios(256).threads(2).run();
    assert!(report.violations.is_empty(), "{report}");
    assert!(report.scenarios == 256 && report.faults > 256, "{report}");
}

#[test]
fn on_the_paused_clock_a_seed_replays_exactly() {
    let run = |seed| {
        Stress::new()
            .clock(Clock::Paused)
            .seed(seed)
            .scenarios(24)
            .run()
    };
    assert_eq!(run(1014), run(1014));
    assert_ne!(run(1014).digest, run(2000).digest);
}

#[tokio::test(start_paused = true)]
async fn a_crash_in_the_last_turn_does_not_cost_that_turn() {
    let (_supervisor, session) = open(builder(&ScriptedModel::new())).await;
    let only_turn = task([Step::text("made it").once(Fault::Panic)]).max_turns(1);
    let report = session.run(only_turn).await.unwrap();
    assert_completed(&report, "made it");
    assert_eq!(
        (report.activity.model_turns, report.activity.restarts),
        (1, 1)
    );
}
