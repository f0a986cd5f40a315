//! The whole state of the UI, and how each message changes it.

use std::{sync::Arc, time::Duration};

use crossterm::event::{Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use subagent::{SubagentId, config::Definitions};
use tokio::time::Instant;

use super::{
    agents::Agents,
    chat::Chat,
    conversations::Conversations,
    intent::{Confirm, Form, Intent, Page},
    message::{Call, Command, Look, Purpose, Update},
    questions::Questions,
    settings::Settings,
    transcript::{Tone, Transcript},
    world::World,
};
use crate::show;

/// The exit status after Ctrl-C.
const INTERRUPTED: u8 = 130;
/// An Esc this soon after the one that led to the chat is a bounce, and cancels nothing.
const BOUNCE: Duration = Duration::from_millis(500);

pub struct App {
    pub world: World,
    pub page: Page,
    pub chat: Chat,
    pub conversations: Conversations,
    pub agents: Agents,
    pub settings: Settings,
    pub questions: Questions,
    /// Has the keyboard before the page.
    pub form: Option<Form>,
    /// Has the keyboard before all else.
    pub confirm: Option<Confirm>,
    /// What the last action came to. It stays until the next key.
    pub flash: Option<(Tone, String)>,
    /// What the user has just started. It is shown as soon as the tree has it.
    spawned: Option<SubagentId>,
    esc_counts_from: Instant,
}

impl App {
    pub fn new(draft: &str, now: Instant) -> Self {
        Self {
            world: World::default(),
            page: Page::Chat,
            chat: Chat::new(draft),
            conversations: Conversations::default(),
            agents: Agents::default(),
            settings: Settings::default(),
            questions: Questions::default(),
            form: None,
            confirm: None,
            flash: None,
            spawned: None,
            esc_counts_from: now,
        }
    }

    pub fn transcript(&mut self) -> &mut Transcript {
        &mut self.chat.transcript
    }

    /// The conversation that the user has before their eyes.
    pub fn focus(&self) -> Option<SubagentId> {
        let selected = self.conversations.selected().map(|info| info.id);
        selected.filter(|_| self.page == Page::Conversations)
    }

    pub fn update(&mut self, message: Update, now: Instant) -> Option<Command> {
        let focus = self.focus();
        let command = self.apply(message, now);
        // Selecting is what collects, however briefly the selection lasts.
        let is_new = self.focus().is_some_and(|id| Some(id) != focus);
        let receipt = self.conversations.receipt().filter(|_| is_new);
        command.or(receipt.map(Command::Call))
    }

    fn apply(&mut self, message: Update, now: Instant) -> Option<Command> {
        match message {
            Update::Input(Event::Key(key)) if key.kind != KeyEventKind::Release => {
                return self.key(key, now);
            }
            Update::Input(Event::Paste(text)) => self.paste(&text),
            Update::Input(_) => {}
            Update::Event(event) => return self.chat.event(&event).map(Command::Call),
            Update::Missed => {
                let text = "The screen fell behind, so the chat may have a gap here.";
                self.transcript().note(Tone::Warning, text);
            }
            Update::Delta(delta) => self.transcript().delta(&delta),
            Update::Looked(look) => self.looked(*look, now),
            Update::Defined(definitions) => self.defined(definitions),
            Update::Prompted(generation, text) => self.transcript().prompt(generation, text),
            Update::Replied(turn, text) => self.transcript().mend(turn, text),
            Update::Spawned(id) => {
                self.spawned = Some(id);
                self.flash = Some((Tone::Good, format!("Started {id}.")));
            }
            Update::Done(text) => self.flash = Some((Tone::Good, text)),
            Update::Refused(call, why) => {
                self.flash = Some((Tone::Bad, why));
                match call {
                    Call::Submit(purpose, text)
                        if purpose != Purpose::Chat && self.form.is_none() =>
                    {
                        self.form = Some(Form::new(purpose, &text));
                    }
                    Call::Submit(_, text) => self.chat.give_back(&text),
                    Call::Answer(id, _) => self.questions.reopen(id),
                    _ => {}
                }
            }
        }
        None
    }

    fn looked(&mut self, look: Look, now: Instant) {
        let was_cut_off = self.world.is_cut_off();
        let world = &mut self.world;
        (world.main, world.tree, world.usage) = (look.main, look.tree, look.usage);
        self.conversations.update(&world.tree, look.detail);
        let is_listed = |id: &mut SubagentId| world.tree.iter().any(|info| info.id == *id);
        if let Some(id) = self.spawned.take_if(is_listed)
            && self.page == Page::Agents
            && self.form.is_none()
        {
            self.conversations.select(id, &world.tree);
            self.page = Page::Conversations;
        }
        self.questions.update(look.questions, now);
        if !was_cut_off && world.is_cut_off() {
            let text = "Some work was interrupted. /continue carries it on.";
            self.transcript().note(Tone::Warning, text);
        }
        let told = self.chat.transcript.notices(&look.notices);
        let shows_error = matches!(self.flash, Some((Tone::Bad, _)));
        if told.is_some() && self.page != Page::Chat && !shows_error {
            self.flash = told;
        }
    }

    fn defined(&mut self, definitions: Arc<Definitions>) {
        for problem in &definitions.problems {
            if !self.world.definitions.problems.contains(problem) {
                self.transcript().note(Tone::Warning, problem.to_string());
            }
        }
        self.world.definitions = definitions;
    }

    fn paste(&mut self, text: &str) {
        match (&self.confirm, &mut self.form, self.page) {
            (Some(_), ..) | (None, None, Page::Agents | Page::Settings) => {}
            (None, Some(form), _) => form.editor.paste(text),
            (None, None, Page::Chat) => self.chat.editor.paste(text),
            (None, None, Page::Conversations) => self.conversations.paste(text, &self.world.tree),
        }
    }

    fn key(&mut self, key: KeyEvent, now: Instant) -> Option<Command> {
        self.flash = None;
        let control = match key.code {
            KeyCode::Char(letter) if key.modifiers == KeyModifiers::CONTROL => Some(letter),
            _ => None,
        };
        if let Some(Confirm { then, .. }) = self.confirm.take() {
            return match (control, key.code, then) {
                (Some('c'), _, Command::Exit(_)) => Some(Command::Exit(INTERRUPTED)),
                (None, KeyCode::Char('y' | 'Y'), then) => Some(then),
                _ => None,
            };
        }
        let intent = match control {
            Some('c') => return self.leave(INTERRUPTED),
            Some('l') => return Some(Command::Repaint),
            Some(letter @ ('y' | 'n' | 'r' | 'o')) => self.questions.key(letter, now),
            _ if self.questions.scroll(key) => None,
            _ => self.page_key(key, now),
        };
        match intent? {
            Intent::Call(call) => return Some(Command::Call(call)),
            Intent::Leave => return self.leave(0),
            Intent::Type(form) => _ = self.form.get_or_insert(form),
            Intent::Confirm(confirm) => self.confirm = Some(confirm),
            Intent::Open(page) => self.page = page,
            Intent::Refuse(why) => self.flash = Some((Tone::Warning, why)),
        }
        None
    }

    fn page_key(&mut self, key: KeyEvent, now: Instant) -> Option<Intent> {
        if let Some(mut form) = self.form.take() {
            if key.code == KeyCode::Esc {
                return None;
            }
            return Some(match form.editor.key(key) {
                Some(text) => Intent::Call(Call::Submit(form.purpose, text)),
                None => Intent::Type(form),
            });
        }
        let world = &self.world;
        match (key.code, self.page) {
            (KeyCode::Tab, Page::Chat) if self.chat.complete() => None,
            (KeyCode::Tab, page) => Some(Intent::Open(page.step(1))),
            (KeyCode::BackTab, page) => Some(Intent::Open(page.step(Page::ALL.len() - 1))),
            (KeyCode::Esc, Page::Conversations) if self.conversations.back(&world.tree) => None,
            (KeyCode::Esc, Page::Chat) if now >= self.esc_counts_from => {
                Some(Intent::Call(Call::Interrupt))
            }
            (KeyCode::Esc, _) => {
                self.esc_counts_from = now + BOUNCE;
                Some(Intent::Open(Page::Chat))
            }
            (_, Page::Chat) => self.chat.key(key),
            (_, Page::Conversations) => self.conversations.key(key, &world.tree),
            (_, Page::Agents) => self.agents.key(key, &world.definitions),
            (_, Page::Settings) => self.settings.key(key, &world.definitions),
        }
    }

    fn leave(&mut self, status: u8) -> Option<Command> {
        let active = self
            .world
            .tree
            .iter()
            .filter(|info| !info.status.has_ended());
        let who = match (self.world.busy_main(), active.count()) {
            (None, 0) => return Some(Command::Exit(status)),
            (Some(_), 0) => "the main agent".into(),
            (None, count) => show::counted(count, "subagent"),
            (Some(_), count) => format!("the main agent and {}", show::counted(count, "subagent")),
        };
        self.confirm = Some(Confirm {
            question: format!("Stop {who}, and leave?"),
            then: Command::Exit(status),
        });
        None
    }
}
