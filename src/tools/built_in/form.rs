//! The encoding in which a file was saved, which `edit` and `write` keep.

use std::borrow::Cow;

use crate::tools::ToolError;

/// A file's content with a byte for each ASCII character, and a byte order mark as in UTF-8.
pub(super) struct Decoded<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// How it writes a UTF-16 code unit, if that is its encoding.
    utf16: Option<fn(u16) -> [u8; 2]>,
}

impl<'a> Decoded<'a> {
    pub fn new(file: &'a [u8]) -> Result<Self, ToolError> {
        match file {
            [0xFF, 0xFE, ..] => Self::from_utf16(file, u16::from_le_bytes, u16::to_le_bytes),
            [0xFE, 0xFF, ..] => Self::from_utf16(file, u16::from_be_bytes, u16::to_be_bytes),
            _ => Ok(Self {
                bytes: file.into(),
                utf16: None,
            }),
        }
    }

    fn from_utf16(
        file: &[u8],
        decode: fn([u8; 2]) -> u16,
        encode: fn(u16) -> [u8; 2],
    ) -> Result<Self, ToolError> {
        let (pairs, odd) = file.as_chunks();
        let text: Result<String, _> =
            char::decode_utf16(pairs.iter().copied().map(decode)).collect();
        let (Ok(text), []) = (text, odd) else {
            return Err("it starts as UTF-16 but is not valid UTF-16".into());
        };
        Ok(Self {
            bytes: text.into_bytes().into(),
            utf16: Some(encode),
        })
    }

    /// Whether `text` can go into it. In an encoding that is unknown, only ASCII is certain.
    pub fn can_hold(&self, text: &str) -> bool {
        text.is_ascii() || str::from_utf8(&self.bytes).is_ok()
    }

    /// Changed content, in the file's encoding.
    pub fn encode(&self, changed: Vec<u8>) -> Result<Vec<u8>, ToolError> {
        Ok(match self.utf16 {
            Some(encode) => str::from_utf8(&changed)?
                .encode_utf16()
                .flat_map(encode)
                .collect(),
            None => changed,
        })
    }
}
