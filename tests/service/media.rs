//! Images and PDFs.

use std::io::Cursor;

use image::{DynamicImage, GenericImageView, ImageEncoder, ImageFormat, codecs::jpeg::JpegEncoder};
use subagent::{
    Code, Content, ContentPart, Media, Message,
    testkit::{Scene, samples},
};

use super::*;

fn picture(width: u32, height: u32, format: ImageFormat) -> Media {
    let mut bytes = Cursor::new(Vec::new());
    DynamicImage::new_rgb8(width, height)
        .write_to(&mut bytes, format)
        .unwrap();
    Media::file("picture", bytes.into_inner())
}

fn files_in(scene: &Scene) -> Vec<Media> {
    let contents = scene.messages.iter().flat_map(|message| match &**message {
        Message::User(content) => vec![content],
        Message::Results(results) => results.iter().map(|it| &it.content).collect(),
        Message::Assistant(_) => Vec::new(),
    });
    contents.flat_map(Content::media).cloned().collect()
}

fn names_in(scene: &Scene) -> Vec<String> {
    let name = |it: Media| format!("{} {}", it.name.unwrap(), it.media_type);
    files_in(scene).into_iter().map(name).collect()
}

#[tokio::test]
async fn those_of_a_prompt_a_result_and_a_steer_outlive_a_crash_and_are_stored_once() {
    let report = tool_fn("report", "Reports.", |_, (): ()| async {
        Ok(Content::from_iter([
            ContentPart::Text("Sales:".into()),
            samples::pdf(1).into(),
        ]))
    });
    let (model, storage) = (ScriptedModel::new(), tempfile::tempdir().unwrap());
    let (supervisor, session) = open(builder(&model).tool(report).archive(storage.path())).await;
    let work = task([call("report"), Step::text("seen").when("go")]).attach(samples::image());
    let subagent = session.spawn(work).await.unwrap();
    model.until(|log| log.requests.len() == 2).await;
    subagent
        .steer_with("And this.", [picture(3, 3, ImageFormat::Jpeg)])
        .await
        .unwrap();

    let session = crash_and_continue(&supervisor, &session).await;
    model.open("go");
    let subagent = session.subagent(sub(1));
    subagent.join().await.unwrap();
    let mut all = vec![
        "dot.png image/png",
        "blank.pdf application/pdf",
        "picture image/jpeg",
    ];
    assert_eq!(names_in(&last_request(&model)), all);

    subagent
        .resume_with(Task::follow_up("One more.").attach(picture(2, 2, ImageFormat::WebP)))
        .await
        .unwrap();
    subagent.join().await.unwrap();
    all.push("picture image/webp");
    assert_eq!(names_in(&last_request(&model)), all);
    supervisor.shutdown().await;
    assert_eq!(stored(storage.path()).matches(r#""mediaType""#).count(), 4);
}

#[tokio::test]
async fn those_of_a_steer_that_was_never_delivered_do_not_come_with_a_later_one() {
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    let subagent = session.spawn(task([Step::hang()])).await.unwrap();
    model.until(|log| log.requests.len() == 1).await;
    subagent
        .steer_with("Old.", [samples::image()])
        .await
        .unwrap();
    subagent.cancel().await.unwrap();
    subagent
        .resume(script([Step::text("a").when("go")]))
        .await
        .unwrap();
    model.until(|log| log.requests.len() == 2).await;
    subagent
        .steer_with("New.", [samples::pdf(1)])
        .await
        .unwrap();
    model.open("go");
    subagent.join().await.unwrap();
    subagent.resume("Again.").await.unwrap();
    subagent.join().await.unwrap();
    assert_eq!(
        names_in(&last_request(&model)),
        ["blank.pdf application/pdf"]
    );
}

#[tokio::test]
async fn an_image_is_scaled_turned_upright_and_converted_as_providers_need() {
    let mut sideways = Vec::new();
    let mut encoder = JpegEncoder::new(&mut sideways);
    let rotate_90 = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    encoder.set_exif_metadata(rotate_90.into()).unwrap();
    DynamicImage::new_rgb8(40, 20)
        .write_with_encoder(encoder)
        .unwrap();

    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    for (media, kind, size) in [
        (picture(4000, 10, ImageFormat::Png), "image/png", (2000, 5)),
        (picture(8, 4, ImageFormat::Gif), "image/png", (8, 4)),
        (Media::new("image/png", sideways), "image/jpeg", (20, 40)),
    ] {
        session
            .run(Task::new("any", "Look.").attach(media))
            .await
            .unwrap();
        let sent = files_in(&last_request(&model)).remove(0);
        assert_eq!(
            (
                &*sent.media_type,
                image::load_from_memory(&sent.data).unwrap().dimensions()
            ),
            (kind, size)
        );
    }
}

#[tokio::test]
async fn a_pdf_after_a_byte_order_mark_is_the_same_pdf_and_needs_no_caption() {
    let (model, pdf) = (ScriptedModel::new(), samples::pdf(1).data);
    let (_supervisor, session) = open(builder(&model)).await;
    let saved = Media::file("saved.pdf", ["\u{feff}\r\n".as_bytes(), &pdf].concat());
    session
        .run(Task::new("any", "").attach(saved))
        .await
        .unwrap();
    assert_eq!(files_in(&last_request(&model))[0].data, pdf);
}

#[tokio::test]
async fn a_file_counts_by_its_tokens_and_not_by_its_bytes() {
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    let tokens = async |task: Task| session.run(task).await.unwrap().usage.input;
    let look = || Task::new("any", "Look.");
    let plain = tokens(look()).await;
    let image = tokens(look().attach(picture(280, 280, ImageFormat::Png))).await - plain;
    let pdf = tokens(look().attach(samples::pdf(2))).await - plain;
    assert!(
        (100..120).contains(&image) && (6000..6020).contains(&pdf),
        "{image} {pdf}"
    );
}

#[tokio::test]
async fn a_document_that_nearly_fills_the_window_is_seen_before_any_summary() {
    let model = ScriptedModel::new().context_window(100_000);
    let manual = tool_fn("manual", "Fetches.", |_, (): ()| async {
        Ok(samples::pdf(30))
    });
    let (_supervisor, session) = open(builder(&model).tool(manual)).await;
    session
        .run(task([call("manual")]).attach(samples::image()))
        .await
        .unwrap();
    let request = last_request(&model);
    assert_eq!(
        (names_in(&request).len(), model.log().requests.len()),
        (2, 2)
    );
    assert_eq!(
        request.messages[0].typed(),
        Some(&*script([call("manual")]))
    );
}

#[tokio::test]
async fn a_file_that_cannot_be_sent_is_refused_by_name_for_its_task_alone() {
    let whole = picture(64, 64, ImageFormat::Png).data;
    let photo = picture(64, 64, ImageFormat::Jpeg).data;
    let mut huge = picture(8, 8, ImageFormat::Gif).data.to_vec();
    huge[6..10].fill(0x7f);
    let model = ScriptedModel::new();
    let (_supervisor, session) = open(builder(&model)).await;
    for (media, why) in [
        (
            Media::file("cut.png", &whole[..whole.len() / 2]),
            r#""cut.png" is a damaged image"#,
        ),
        (
            Media::file("cut.jpg", &photo[..photo.len() - 9]),
            r#""cut.jpg" is a damaged image"#,
        ),
        (Media::file("huge.gif", huge), "limit is 64 million"),
        (
            Media::file("notes.txt", *b"Hello."),
            r#""notes.txt" is no PNG"#,
        ),
        (Media::file("empty.png", []), r#""empty.png" is no PNG"#),
        (
            Media::file("bad.pdf", *b"%PDF-1.4 and no more"),
            r#""bad.pdf" cannot be read"#,
        ),
        (samples::pdf(601), "has 601 pages"),
        (Media::file("big.png", vec![0; 51 << 20]), "50 MiB"),
    ] {
        let refused = session.spawn(Task::new("any", "Look.").attach(media)).await;
        assert_refused(refused, Code::InvalidRequest, why);
    }
    assert!(model.log().requests.is_empty());
    assert_completed(&session.run(Task::new("any", "Go.")).await.unwrap(), "done");
}

#[tokio::test]
async fn read_shows_an_image_and_names_a_damaged_one() {
    let (model, workspace, dot) = (
        ScriptedModel::new(),
        tempfile::tempdir().unwrap(),
        samples::image(),
    );
    std::fs::write(workspace.path().join("dot"), &dot.data).unwrap();
    std::fs::write(workspace.path().join("cut.png"), &dot.data[..40]).unwrap();
    let (_supervisor, session) =
        open(builder(&model).workspace(workspace.path()).grant(["read"])).await;
    let read = |path| Step::call("read", json!({"path": path}));
    let report = session
        .run(task([read("dot"), read("cut.png"), Step::text("$RESULT")]))
        .await
        .unwrap();
    assert_eq!(names_in(&last_request(&model)), ["dot image/png"]);
    assert!(
        report
            .output
            .unwrap()
            .contains(r#""cut.png" is a damaged image"#)
    );
}

#[tokio::test]
async fn run_takes_attachments() {
    let world = common::World::new().await;
    let dot = world.workspace.join("dot.png");
    std::fs::write(&dot, samples::image().data).unwrap();
    let run = async |file: &str| {
        let mut command =
            world.command(&["run", "--model", "openai/gpt-4o", "--attach", file, "Look."]);
        common::Ran::of(command.spawn().unwrap()).await
    };
    assert_eq!(run(dot.to_str().unwrap()).await.code, Some(0));
    assert_eq!(
        last_request(&world.model).user_messages().next(),
        Some("[\"image_url\"]\nLook.")
    );
    assert!(
        run("missing.png")
            .await
            .stderr
            .contains("--attach missing.png")
    );
}
