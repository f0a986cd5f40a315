//! What the host keeps out of a history, and how much of a result gets in.

use subagent::{Code, Message, PassageKind};

use super::*;

const CARD: &str = "4242-4242";

#[tokio::test]
async fn what_a_guardrail_takes_out_is_neither_sent_nor_stored() {
    let model = ScriptedModel::with(|scene| {
        match scene
            .messages
            .iter()
            .filter(|it| matches!(***it, Message::Assistant(_)))
            .count()
        {
            1 => call("card").and_call("broken", json!({})).when("go"),
            2 => Step::call("ask", json!({"question": "Which?"})),
            _ => Step::text("done"),
        }
    });
    // The card lies across the place where the result is cut.
    let card = tool_fn("card", "Finds.", |_, (): ()| async {
        Ok(format!("0123 {CARD} and more"))
    })
    .output_limit(12);
    let broken = tool_fn("broken", "Fails.", |_, (): ()| async {
        Err::<(), _>(CARD.into())
    });
    let (storage, kinds) = (
        tempfile::tempdir().unwrap(),
        Arc::new(parking_lot::Mutex::new(Vec::new())),
    );
    let seen = kinds.clone();
    let builder = builder(&model)
        .tool(card)
        .tool(broken)
        .agent(Agent::new("any", "Does.").tools(["*", "ask"]));
    let builder = builder.archive(storage.path()).guardrail(move |passage| {
        assert_eq!(
            (passage.context::<u8>().unwrap(), &*passage.agent),
            (7, "any")
        );
        seen.lock().push(passage.kind.clone());
        async move {
            Ok(passage
                .content
                .map_text(|text| text.replace(CARD, "[card]")))
        }
    });
    let (supervisor, session) = open(builder).await;

    let history = [Message::user(CARD), Message::assistant("Noted.")];
    let subagent = session
        .spawn(Task::new("any", CARD).history(history).context(7))
        .await
        .unwrap();
    model.until(|log| log.requests.len() == 1).await;
    subagent.steer(CARD).await.unwrap();
    model.open("go");
    let question = subagent.join().await.unwrap().question.clone().unwrap();
    session.answer(question.id, CARD).await.unwrap();
    subagent.join().await.unwrap();
    subagent.resume(CARD).await.unwrap();
    assert_completed(&subagent.join().await.unwrap(), "done");
    supervisor.shutdown().await;

    let sent = format!("{:?}", last_request(&model).messages);
    assert_eq!(sent.matches("[card]").count(), 7, "{sent}");
    assert!(!(sent + &stored(storage.path())).contains("4242-"));
    for kind in [
        PassageKind::Prompt,
        PassageKind::Steer,
        PassageKind::ToolResult("card".into()),
    ] {
        assert!(kinds.lock().contains(&kind));
    }
}

#[tokio::test(start_paused = true)]
async fn a_guardrail_that_fails_lets_nothing_through_and_harms_no_other_task() {
    let model = ScriptedModel::new();
    let echo = tool_fn("echo", "Echoes.", |cx, (): ()| async move {
        cx.context::<String>()
    });
    let (_supervisor, session) = open(builder(&model).tool(echo).guardrail(|passage| async move {
        match passage.content.as_str() {
            "refuse" => Err("not allowed".into()),
            "crash" => subagent::testkit::crash(CARD),
            "hang" => std::future::pending().await,
            _ => Ok(passage.content),
        }
    }))
    .await;
    for (text, why) in [
        ("refuse", "a guardrail refused it: not allowed"),
        ("crash", "a guardrail panicked"),
        ("hang", "a guardrail took more than 30s"),
    ] {
        assert_refused(
            session.spawn(Task::new("any", text)).await,
            Code::Denied,
            why,
        );
        let report = session
            .run(task([call("echo"), Step::text("$RESULT")]).context(text))
            .await
            .unwrap();
        assert_completed(
            &report,
            &format!("The call has run, but its result is withheld: {why}"),
        );
    }
    assert_eq!(model.log().requests.len(), 6);
}

#[tokio::test]
async fn a_tool_sets_its_own_limit_and_json_is_whole_or_an_error() {
    let rows = || json!(vec!["row"; 20_000]);
    let tool = |name| tool_fn(name, "Lists.", move |_, (): ()| async move { Ok(rows()) });
    let lines = tool_fn("lines", "Lists.", |_, (): ()| async {
        Ok(format!("{:#}", json!(vec![1; 3000])))
    });
    let model = ScriptedModel::new();
    let tools = builder(&model)
        .tool(tool("wide").output_limit(1 << 20).in_order())
        .tool(tool("usual"))
        .tool(lines);
    let (_supervisor, session) = open(tools).await;
    session
        .run(task([call("wide")
            .and_call("usual", json!({}))
            .and_call("lines", json!({}))]))
        .await
        .unwrap();
    let request = last_request(&model);
    let Message::Results(results) = &*request.messages[2] else {
        panic!("{request:?}")
    };
    assert_eq!(
        Vec::from_iter(results.iter().map(|it| it.is_error)),
        [false, true, false]
    );
    assert_eq!(results[0].content, rows().to_string());
    assert!(
        results[1]
            .content
            .starts_with("[The call has run, but its JSON has 120001 bytes")
    );
    assert_eq!(results[2].content.lines().count(), 3002);
}

#[tokio::test]
async fn the_label_of_a_delegated_task_keeps_nothing_that_was_taken_out() {
    let storage = tempfile::tempdir().unwrap();
    let builder = builder(&ScriptedModel::new()).archive(storage.path());
    let builder = builder.guardrail(|passage| async move {
        Ok(passage.content.map_text(|it| it.replace(CARD, "")))
    });
    let (supervisor, session) = open(builder).await;
    let arguments = json!({"agent": "any", "prompt": format!("Refund {CARD}.")});
    session
        .call(subagent::Delegation::Delegate, arguments)
        .await
        .unwrap();
    supervisor.shutdown().await;
    assert!(!stored(storage.path()).contains(CARD));
}

#[tokio::test]
async fn a_prompt_that_is_held_up_while_the_main_agent_ends_does_not_lose_the_conversation() {
    let (model, held) = (ScriptedModel::new(), Arc::new(tokio::sync::Barrier::new(2)));
    let gate = held.clone();
    let (_supervisor, session) = open(builder(&model).guardrail(move |passage| {
        let gate = gate.clone();
        async move {
            if passage.content == "Second." {
                gate.wait().await;
                gate.wait().await;
            }
            Ok(passage.content)
        }
    }))
    .await;
    let main = session
        .prompt(task([Step::text("first").when("go")]))
        .await
        .unwrap();
    let ending = async {
        held.wait().await;
        model.open("go");
        main.join().await.unwrap();
        held.wait().await;
    };
    let (second, ()) = tokio::join!(session.prompt(Task::main("Second.")), ending);
    assert_refused(second, Code::Active, "at work");
}
