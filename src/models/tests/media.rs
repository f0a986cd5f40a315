//! Images and documents in request bodies.

use super::*;
use crate::protocol::{Content, Media, ToolCall, ToolResult};

/// A prompt with an image and a PDF, and a call whose result has both too.
fn conversation() -> Conversation {
    let files = || {
        vec![
            Media::new("image/png", *b"PNG"),
            Media::new("application/pdf", *b"PDF"),
        ]
    };
    let mut conversation = Conversation::new("");
    conversation.messages = vec![Message::user(Content::compose(files(), "Look.".into())).into()];
    conversation.push(Message::Assistant(vec![Part::Call(ToolCall {
        id: "c1".into(),
        name: "read".into(),
        arguments: "{}".into(),
        opaque: None,
    })]));
    conversation.push(Message::Results(vec![ToolResult {
        call_id: "c1".into(),
        content: Content::compose(files(), "Found.".into()),
        is_error: false,
    }]));
    conversation
}

fn body(api: Api, model: &ProviderModel) -> Value {
    serde_json::from_slice(&conversation().body(api, model)).unwrap()
}

#[test]
fn chat_completions_has_a_results_files_in_a_users_message() {
    let api = Api::ChatCompletions;
    let messages = &body(api, &model(api, "gpt-4o"))["messages"];
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}});
    let pdf = json!({"type": "file", "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,UERG"}});
    assert_eq!(
        messages[1]["content"],
        json!([image, pdf, {"type": "text", "text": "Look."}])
    );
    assert_eq!(
        messages[3]["content"],
        "Found.\n(The rest is in the next user message.)"
    );
    let label = json!({"type": "text", "text": "From the result of the call c1:"});
    assert_eq!(
        messages[4],
        json!({"role": "user", "content": [label, image, pdf]})
    );

    let gemini = body(api, &Provider::gemini("key").model("any"));
    assert_eq!(
        gemini["messages"][1]["content"][1]["image_url"]["url"],
        "data:application/pdf;base64,UERG"
    );
}

#[test]
fn responses_has_them_in_the_prompt_and_in_the_output() {
    let input = &body(Api::Responses, &model(Api::Responses, "gpt-4o"))["input"];
    let parts = |text| {
        json!([
            {"type": "input_image", "detail": "auto", "image_url": "data:image/png;base64,UE5H"},
            {"type": "input_file", "filename": "document.pdf", "file_data": "data:application/pdf;base64,UERG"},
            {"type": "input_text", "text": text},
        ])
    };
    assert_eq!(
        (&input[0]["content"], &input[2]["output"]),
        (&parts("Look."), &parts("Found."))
    );
}

#[test]
fn messages_has_them_in_the_prompt_and_in_the_result() {
    let messages = &body(Api::Messages, &model(Api::Messages, "claude-haiku-4-5"))["messages"];
    let parts = |text| {
        json!([
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "UE5H"}},
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "UERG"}},
            {"type": "text", "text": text},
        ])
    };
    assert_eq!(messages[0]["content"], parts("Look."));
    assert_eq!(messages[2]["content"][0]["content"], parts("Found."));
}

#[test]
fn messages_has_only_text_in_an_error() {
    let (model, mut conversation) = (model(Api::Messages, "claude-haiku-4-5"), conversation());
    if let Message::Results(results) = Arc::make_mut(&mut conversation.messages[2]) {
        results[0].is_error = true;
    }
    let body: Value = serde_json::from_slice(&conversation.body(Api::Messages, &model)).unwrap();
    assert!(body["messages"][2]["content"][0]["content"].is_string());
    assert_eq!(body["messages"][3]["content"][1]["type"], "image");
}

#[test]
fn a_model_that_cannot_see_gets_a_note() {
    for api in APIS {
        let blind = conversation().json(api, &model(api, "unknown")).to_string();
        assert_eq!(
            blind.matches("[image/png of 3 bytes, not shown]").count(),
            2,
            "{blind}"
        );
        assert!(
            !blind.contains("UE5H") && !blind.contains("UERG"),
            "{blind}"
        );

        let half = body(api, &model(api, "unknown").sees_images(true)).to_string();
        assert_eq!(
            half.matches("[application/pdf of 3 bytes, not shown]")
                .count(),
            2,
            "{half}"
        );
        assert_eq!(half.matches("UE5H").count(), 2, "{half}");
    }
}
