//! What a prompt or a tool result holds: text, and perhaps images and documents.

use std::{borrow::Cow, fmt, ops::Deref, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// How many bytes of text are likely to make one token.
pub(crate) const BYTES_PER_TOKEN: usize = 4;

/// The parts of a user message or a tool result, in order. Clones share them.
///
/// It dereferences to its text, in which each image or document is a short note. So code that
/// handles only text can treat it as a `str`, and drops nothing in silence.
///
/// ```
/// use subagent::{Content, ContentPart, Media};
///
/// let chart = Media::new("image/png", vec![0x89, b'P', b'N', b'G']);
/// let content = Content::from_iter([ContentPart::Text("Sales:".into()), chart.into()]);
/// assert_eq!(content.parts().len(), 2);
/// assert_eq!(content, "Sales:\n[image/png of 4 bytes, not shown]");
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Content {
    text: Arc<str>,
    /// `None` for plain text, which is nearly all content and so takes one allocation.
    parts: Option<Arc<[ContentPart]>>,
}

/// One part of a [`Content`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum ContentPart {
    /// Text for the model to read.
    Text(Arc<str>),
    /// A picture, such as a PNG or a JPEG.
    Image(Media),
    /// A file that a provider reads as a whole, such as a PDF.
    Document(Media),
}

/// The bytes of an image or a document. In JSON they are in base64.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Media {
    /// The IANA media type, such as `image/png`.
    pub media_type: Arc<str>,
    /// The whole file.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub data: Arc<[u8]>,
    /// What to call it in errors and notes, and for a provider that asks for a file's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Arc<str>>,
    /// About how many tokens it takes. It is set when the file is checked.
    #[serde(default, skip_serializing_if = "super::is_zero")]
    pub(crate) tokens: u32,
}

impl Media {
    /// A file of this IANA media type.
    pub fn new(media_type: impl Into<Arc<str>>, data: impl Into<Arc<[u8]>>) -> Self {
        Self {
            media_type: media_type.into(),
            data: data.into(),
            name: None,
            tokens: 0,
        }
    }

    /// A file of this name. The runtime tells its type from its bytes.
    pub fn file(name: &str, data: impl Into<Arc<[u8]>>) -> Self {
        Self {
            name: Some(super::text::head(name, 200).into()),
            ..Self::new("application/octet-stream", data)
        }
    }
}

impl From<Media> for ContentPart {
    fn from(media: Media) -> Self {
        match media.media_type.starts_with("image/") {
            true => Self::Image(media),
            false => Self::Document(media),
        }
    }
}

impl ContentPart {
    /// Its image or document.
    pub fn media(&self) -> Option<&Media> {
        match self {
            Self::Text(_) => None,
            Self::Image(media) | Self::Document(media) => Some(media),
        }
    }

    /// Its text, or a note that stands for it.
    pub(crate) fn as_text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => Cow::from(&**text),
            Self::Image(media) | Self::Document(media) => format!("[{media:?}, not shown]").into(),
        }
    }
}

impl Content {
    /// Its parts, in order.
    pub fn parts(&self) -> Cow<'_, [ContentPart]> {
        match &self.parts {
            Some(parts) => Cow::Borrowed(parts),
            None => vec![ContentPart::Text(self.text.clone())].into(),
        }
    }

    /// Its text, with a note in place of each image or document.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Its images and documents.
    pub fn media(&self) -> impl Iterator<Item = &Media> {
        let parts = self.parts.iter().flat_map(|parts| parts.iter());
        parts.filter_map(ContentPart::media)
    }

    /// The same content, with each text and each name of a file as `rewrite` gives it.
    ///
    /// ```
    /// let content = subagent::Content::from("Call 555-0100.");
    /// assert_eq!(content.map_text(|text| text.replace("555-0100", "[phone]")), "Call [phone].");
    /// ```
    #[must_use]
    pub fn map_text(&self, mut rewrite: impl FnMut(&str) -> String) -> Self {
        let parts = self.parts().into_owned().into_iter();
        Self::from_iter(parts.map(|part| match part {
            ContentPart::Text(text) => ContentPart::Text(rewrite(&text).into()),
            ContentPart::Image(mut media) | ContentPart::Document(mut media) => {
                media.name = media.name.map(|name| rewrite(&name).into());
                media.into()
            }
        }))
    }

    /// `media` and then `text`, which is the order in which models read them best.
    pub(crate) fn compose(media: Vec<Media>, text: Arc<str>) -> Self {
        if media.is_empty() {
            return text.into();
        }
        let text = (!text.is_empty()).then_some(ContentPart::Text(text));
        Self::from_iter(media.into_iter().map(Into::into).chain(text))
    }

    /// Its images and documents, and its text without the notes that stand for those.
    pub(crate) fn split(&self) -> (Vec<Media>, String) {
        let parts = self.parts();
        let texts = parts.iter().filter(|part| part.media().is_none());
        let text = Vec::from_iter(texts.map(ContentPart::as_text)).join("\n");
        (self.media().cloned().collect(), text)
    }

    /// The length of a text that would take as much of a context window.
    pub(crate) fn weight(&self) -> usize {
        self.text.len() + self.media_tokens() * BYTES_PER_TOKEN
    }

    pub(crate) fn media_tokens(&self) -> usize {
        self.media().map(|media| media.tokens as usize).sum()
    }

    /// Its last part that is text.
    pub(crate) fn last_text(&self) -> Option<&str> {
        let Some(parts) = &self.parts else {
            return Some(&self.text);
        };
        parts.iter().rev().find_map(|part| match part {
            ContentPart::Text(text) => Some(&**text),
            _ => None,
        })
    }
}

impl FromIterator<ContentPart> for Content {
    fn from_iter<I: IntoIterator<Item = ContentPart>>(parts: I) -> Self {
        let parts = Arc::<[_]>::from_iter(parts);
        if let [ContentPart::Text(text)] = &*parts {
            return text.clone().into();
        }
        let texts = parts.iter().map(ContentPart::as_text);
        Self {
            text: Vec::from_iter(texts).join("\n").into(),
            parts: Some(parts),
        }
    }
}

impl From<Arc<str>> for Content {
    fn from(text: Arc<str>) -> Self {
        Self { text, parts: None }
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Arc::<str>::from(text).into()
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for Content {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl Deref for Content {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl PartialEq<str> for Content {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}

impl PartialEq<&str> for Content {
    fn eq(&self, other: &&str) -> bool {
        self == *other
    }
}

impl PartialEq<String> for Content {
    fn eq(&self, other: &String) -> bool {
        self == other.as_str()
    }
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.parts {
            Some(parts) => parts.fmt(f),
            None => fmt::Debug::fmt(&self.text, f),
        }
    }
}

impl fmt::Debug for Media {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            write!(f, "{name:?}, ")?;
        }
        write!(f, "{} of {} bytes", self.media_type, self.data.len())
    }
}

/// Plain text is a JSON string, and anything else a list of parts.
impl Serialize for Content {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.parts {
            Some(parts) => parts.serialize(serializer),
            None => serializer.serialize_str(&self.text),
        }
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a string or a list of parts")]
        enum Form {
            Text(Arc<str>),
            Parts(Vec<ContentPart>),
        }
        Ok(match Form::deserialize(deserializer)? {
            Form::Text(text) => text.into(),
            Form::Parts(parts) => parts.into_iter().collect(),
        })
    }
}

fn to_base64<S: Serializer>(data: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(data))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<[u8]>, D::Error> {
    let data = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
    data.map(Into::into).map_err(de::Error::custom)
}
