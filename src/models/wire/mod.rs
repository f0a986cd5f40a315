//! The three wire formats, with no I/O: a conversation to bytes, and bytes to a reply.
//!
//! Each is a [`Format`] in a file of its own. [`encode()`] has one write a [`Body`](body::Body), and a
//! [`Reader`] has one fill in a [`Draft`](draft::Draft).

mod body;
mod calls;
mod chat;
mod decode;
mod draft;
mod encode;
mod fields;
mod format;
mod messages;
mod responses;
mod schema;

pub(super) use self::{
    chat::Chat,
    decode::Reader,
    draft::Progress,
    encode::encode,
    format::Format,
    messages::Messages,
    responses::{Responses, is_commentary},
};
