//! What a key asks of the UI as a whole.

use super::{
    editor::Editor,
    message::{Call, Command, Purpose},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Page {
    Chat,
    Conversations,
    Agents,
    Settings,
}

/// A text that is being typed for something other than the chat.
pub struct Form {
    pub purpose: Purpose,
    pub editor: Editor,
}

/// A question to which `y` is yes.
pub struct Confirm {
    pub question: String,
    pub then: Command,
}

/// What a page makes of a key.
pub enum Intent {
    Call(Call),
    Type(Form),
    Confirm(Confirm),
    Open(Page),
    /// It cannot be done, for this reason.
    Refuse(String),
    Leave,
}

impl Page {
    pub const ALL: [Self; 4] = [
        Self::Chat,
        Self::Conversations,
        Self::Agents,
        Self::Settings,
    ];

    pub fn step(self, by: usize) -> Self {
        Self::ALL[(self as usize + by) % Self::ALL.len()]
    }
}

impl Form {
    pub fn new(purpose: Purpose, text: &str) -> Self {
        let editor = Editor::new(text);
        Self { purpose, editor }
    }
}
