//! The terminal UI.
//!
//! [`App`] is plain state: an [`Update`] changes it and may yield a [`Command`], and drawing
//! changes nothing but scroll positions and cached layouts. [`Link`] runs the commands side by
//! side and turns all that the session does into messages. The loop here joins the two to the
//! terminal, and waits for no call.

mod agents;
mod app;
mod chat;
mod conversations;
mod editor;
mod frame;
mod intent;
mod link;
mod message;
mod question;
mod questions;
mod rows;
mod screen;
mod scroll;
mod settings;
#[cfg(test)]
mod tests;
mod text;
mod transcript;
mod widget;
mod world;

use std::{
    io::{self, IsTerminal},
    panic::{self, AssertUnwindSafe},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use crossterm::event::EventStream;
use futures::{FutureExt, StreamExt};
use subagent::{Archive, Code, Info, SubagentId, SupervisorBuilder};
use tokio::time::{Instant, sleep_until};

use self::{
    app::App,
    link::Link,
    message::{Call, Command, Update},
    screen::Screen,
    transcript::Tone,
};
use crate::{
    cli::Common,
    host::Host,
    setup::{DefaultGrant, Startup},
    show,
    signals::Signals,
    variables,
};

/// The least time between two drawings.
const FRAME: Duration = Duration::from_millis(25);

/// What the chat opens with.
#[derive(Default)]
pub struct Opening {
    /// The first thing that it says.
    pub greeting: String,
    /// What is ready in the input line.
    pub draft: String,
    /// Whether to carry on interrupted work.
    pub carry_on: bool,
}

pub async fn main(common: &Common) -> Result<ExitCode> {
    require_terminal()?;
    let mut setup = Startup::resolve(common, DefaultGrant::AllButBash).await?;
    setup.builder = setup.builder.attended();
    let mut greeting = format!("Working in {}.", setup.workspace.display());
    if !setup.grant.iter().any(|tool| tool == "bash") {
        setup.builder = ask_before_bash(setup.builder);
        greeting += " You are asked before each shell command.";
    }
    let opening = Opening {
        greeting,
        carry_on: common.carry_on,
        ..Opening::default()
    };
    run(Host::start(setup, common).await?, opening).await
}

pub fn require_terminal() -> Result<()> {
    let is_dumb = std::env::var("TERM").is_ok_and(|term| term == "dumb");
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb,
        "the chat needs a terminal on stdin and stdout. Without one, use `subagent run \"TASK\"`; \
         `subagent --help` lists the other commands"
    );
    Ok(())
}

fn ask_before_bash(builder: SupervisorBuilder) -> SupervisorBuilder {
    crate::setup::ask_before(builder, vec!["bash".into()], "Run this command?")
}

/// Shows the session until the user leaves, and shuts it down however that happens.
pub async fn run(host: Host, opening: Opening) -> Result<ExitCode> {
    let ran = AssertUnwindSafe(show(&host, opening)).catch_unwind().await;
    let usage = host.session.usage().await;
    let tree = host.session.subscribe().await;
    let ran = match ran {
        Ok(code) => Ok(host.shut_down(code).await),
        Err(panic) => {
            host.supervisor.shutdown().await;
            Err(panic)
        }
    };

    if let Ok(usage) = usage {
        show::note(format_args!("usage: {}", show::usage_in_full(&usage)));
    }
    if host.archived {
        let goes_on = |info: &Info| !info.status.has_ended() || show::is_cut_off(info);
        let flag = match tree {
            Ok((all, _)) if all.iter().any(goes_on) => " --continue",
            _ => "",
        };
        let id = host.session.id();
        show::note(format_args!("to come back: subagent --session {id}{flag}"));
    }
    ran.unwrap_or_else(|panic| panic::resume_unwind(panic))
}

async fn show(host: &Host, opening: Opening) -> Result<ExitCode> {
    let mut signals = Signals::listen(host)?;
    let mut link = Link::new(&host.session, &host.config, &host.choice).await?;
    let mut app = App::new(&opening.draft, Instant::now());
    if host.archived {
        let archive = Archive::new(variables::storage()?);
        let id = host.session.id().clone();
        let read = move || archive.session(&id)?.transcript(SubagentId::MAIN);
        match tokio::task::spawn_blocking(read).await? {
            Ok(earlier) => app.transcript().recall(&earlier),
            Err(error) if error.code == Code::NotFound => {}
            Err(error) => {
                let why = format!("The earlier chat cannot be read: {error}");
                app.transcript().note(Tone::Bad, why);
            }
        }
    }
    app.transcript().note(Tone::Quiet, opening.greeting);
    if opening.carry_on
        && let Some(outcome) = link.run(Call::Continue).await
    {
        app.update(outcome, Instant::now());
    }

    let (mut screen, mut inputs) = (Screen::enter()?, EventStream::new());
    let (mut is_stale, mut next_frame) = (true, Instant::now());
    loop {
        let message = tokio::select! {
            biased;
            code = signals.next() => return Ok(code),
            () = sleep_until(next_frame), if is_stale => {
                screen.draw(|frame| frame::draw(frame, &mut app))?;
                (is_stale, next_frame) = (false, Instant::now() + FRAME);
                continue;
            }
            input = inputs.next() => Update::Input(input.context("the terminal has closed")??),
            message = link.next(app.focus()) => message?,
        };
        is_stale = true;
        match app.update(message, Instant::now()) {
            Some(Command::Call(call)) => link.start(call),
            Some(Command::Repaint) => screen.clear()?,
            Some(Command::Exit(code)) => return Ok(code.into()),
            None => {}
        }
    }
}
