//! Checking images and PDFs, and fitting them to what every provider takes.
//!
//! A provider that refuses a file refuses every later request of that history too, so none enters one unchecked.

#[cfg(feature = "media")]
mod file;

#[cfg(feature = "media")]
pub use file::is_known;

use crate::protocol::{Content, ContentPart, Media};

/// The largest file that is looked at.
pub const MAX_FILE_BYTES: u64 = 50 << 20;
/// In base64 this stays below Gemini's 20 MB for a request, which is the lowest.
const MAX_MESSAGE_BYTES: usize = 14_000_000;
/// Anthropic's limit for a request.
const MAX_FILES: usize = 100;

/// `content` with its images and documents as they can be sent, or why one cannot. Blocks.
pub fn fit(content: &Content) -> Result<Content, String> {
    let count = content.media().count();
    if count > MAX_FILES {
        return Err(format!(
            "a message has {count} images and documents, and the limit is {MAX_FILES}"
        ));
    }
    let mut bytes = 0;
    let fit = |part: &ContentPart| {
        let Some(media) = part.media() else {
            return Ok(part.clone());
        };
        let refuse = |why| match &media.name {
            Some(name) => format!("the file {name:?} {why}"),
            None => format!("a file of {} bytes {why}", media.data.len()),
        };
        let fitted = fit_file(media).map_err(refuse)?;
        bytes += fitted.data.len();
        match bytes > MAX_MESSAGE_BYTES {
            true => Err(refuse("takes its message past the limit of 14 MB".into())),
            false => Ok(fitted.into()),
        }
    };
    content.parts().iter().map(fit).collect()
}

#[cfg(feature = "media")]
fn fit_file(media: &Media) -> Result<Media, String> {
    if media.data.len() as u64 > MAX_FILE_BYTES {
        return Err("has more than the limit of 50 MiB".into());
    }
    std::panic::catch_unwind(|| file::fit(media)).unwrap_or_else(|_| Err("is damaged".into()))
}

#[cfg(not(feature = "media"))]
fn fit_file(_: &Media) -> Result<Media, String> {
    Err("needs the Cargo feature `media`".into())
}

#[cfg(not(feature = "media"))]
pub fn is_known(_: &[u8]) -> bool {
    false
}
