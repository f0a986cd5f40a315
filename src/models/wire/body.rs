//! The JSON of a request body, and the forms that all providers ask of its parts.

use std::{
    borrow::Cow,
    hash::{DefaultHasher, Hash, Hasher},
};

use base64::{display::Base64Display, prelude::BASE64_STANDARD};
use serde::{Serialize, de::IgnoredAny};
use serde_json::{Map, Value};

use crate::{
    models::{Request, profile::Profile},
    protocol::{
        Content, ContentPart, Media, Opaque, ToolCall, ToolResult,
        text::{as_name, head, is_name},
    },
};

/// Sends siblings and their follow-ups, which share a prefix, to the same cache.
pub fn cache_key(request: &Request) -> String {
    let mut hasher = DefaultHasher::new();
    (request.place.session.as_str(), &request.place.agent).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// JSON that is being written for one model.
pub struct Body<'a> {
    pub bytes: Vec<u8>,
    pub profile: &'a Profile,
}

impl Body<'_> {
    /// Appends JSON text.
    pub fn raw(&mut self, json: &str) -> &mut Self {
        self.bytes.extend_from_slice(json.as_bytes());
        self
    }

    /// Appends JSON text, then a value.
    pub fn put(&mut self, json: &str, value: &(impl Serialize + ?Sized)) -> &mut Self {
        self.raw(json);
        serde_json::to_writer(&mut self.bytes, value).expect("plain data, written to memory");
        self
    }

    /// Begins an element of the open array.
    pub fn element(&mut self) -> &mut Self {
        match self.bytes.last() {
            Some(b'[') => self,
            _ => self.raw(","),
        }
    }

    /// Appends a field whose value is an array, unless it would be empty.
    pub fn array<T>(
        &mut self,
        name: &str,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) -> &mut Self {
        let mut items = items.into_iter().peekable();
        if items.peek().is_some() {
            self.put(",", name).raw(":[");
            items.for_each(|item| write(self.element(), item));
            self.raw("]");
        }
        self
    }

    /// Appends JSON text, then the bytes of `media` in base64.
    pub fn base64(&mut self, json: &str, media: &Media) -> &mut Self {
        let data = Base64Display::new(&media.data, &BASE64_STANDARD);
        self.put(json, &format_args!("{data}"))
    }

    /// The same as a `data:` URL.
    pub fn data_url(&mut self, json: &str, media: &Media) -> &mut Self {
        let data = Base64Display::new(&media.data, &BASE64_STANDARD);
        self.put(
            json,
            &format_args!("data:{};base64,{data}", media.media_type),
        )
    }

    /// The parts of `content` with a note for each that the model cannot see, unless all of it is text then.
    pub fn parts(&self, content: &Content) -> Option<Vec<ContentPart>> {
        content.media().next()?;
        let is_seen = |part: &ContentPart| match part {
            ContentPart::Text(_) => false,
            ContentPart::Image(_) => self.profile.sees_images,
            ContentPart::Document(_) => self.profile.sees_documents,
        };
        let parts = content.parts();
        let as_sent = |part: &ContentPart| match is_seen(part) {
            true => Some(part.clone()),
            false => Some(ContentPart::Text(non_blank(&part.as_text())?.into())),
        };
        (parts.iter().any(is_seen)).then(|| parts.iter().filter_map(as_sent).collect())
    }

    /// The text of `result`, where only text may stand. What else the model can see of it is added to `attached`,
    /// which is to follow as a user's message.
    pub fn text_of<'r>(
        &self,
        result: &'r ToolResult,
        attached: &mut Vec<ContentPart>,
    ) -> Cow<'r, str> {
        let Some(parts) = self.parts(&result.content) else {
            return content(result).into();
        };
        let (media, texts): (Vec<_>, Vec<_>) =
            parts.into_iter().partition(|it| it.media().is_some());
        let label = format!("From the result of the call {}:", result.call_id);
        attached.extend([ContentPart::Text(label.into())].into_iter().chain(media));
        let texts = texts.iter().map(ContentPart::as_text);
        let texts = texts.chain(["(The rest is in the next user message.)".into()]);
        Vec::from_iter(texts).join("\n").into()
    }

    /// The JSON object in `opaque`, if this model made it.
    pub fn own<'o>(&self, opaque: &'o Opaque) -> Option<&'o str> {
        let json = opaque.json.trim();
        (opaque.origin == self.profile.origin && is_object(json)).then_some(json)
    }

    /// Adds the fields in `opaque` to the open object, if this model made it.
    pub fn fields(&mut self, opaque: Option<&Opaque>) -> &mut Self {
        let object = opaque.and_then(|opaque| self.own(opaque));
        match object.and_then(|object| non_blank(&object[1..object.len() - 1])) {
            Some(fields) => self.raw(",").raw(fields),
            None => self,
        }
    }
}

/// Whether `json` is one whole JSON object.
pub fn is_object(json: &str) -> bool {
    let json = json.trim();
    json.starts_with('{') && json.ends_with('}') && serde_json::from_str::<IgnoredAny>(json).is_ok()
}

pub fn non_blank(text: &str) -> Option<&str> {
    (!text.trim_start().is_empty()).then_some(text)
}

/// The arguments of a past call. Servers parse them, and refuse the request if they are not an
/// object; the call's result has told the model what was wrong.
pub fn arguments(call: &ToolCall) -> &str {
    // Parsed in full, since skipping over it would let half a surrogate pair through.
    match serde_json::from_str::<Map<String, Value>>(&call.arguments) {
        Ok(_) => &call.arguments,
        Err(_) => "{}",
    }
}

/// The content of a result, which some servers refuse if it is empty.
pub fn content(result: &ToolResult) -> &str {
    non_blank(&result.content).unwrap_or("(no output)")
}

/// The name of a document, which OpenAI requires, and by which it tells the type.
pub fn file_name(media: &Media) -> String {
    let name = media.name.as_deref().unwrap_or("document");
    format!("{}.pdf", name.trim_end_matches(".pdf"))
}

/// `text` as 1 to 64 of `A-Za-z0-9_-`, which providers demand even of a name that a model made up.
pub fn identifier(text: &str) -> Cow<'_, str> {
    if text.is_empty() {
        "_".into()
    } else if is_name(text, 64) {
        text.into()
    } else {
        head(&as_name(text), 64).to_owned().into()
    }
}
