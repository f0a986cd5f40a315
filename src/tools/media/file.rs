//! Decoding one image or PDF.

use std::{io::Cursor, sync::Arc};

use hayro_syntax::Pdf;
use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, Rgb, RgbImage,
    codecs::jpeg::JpegEncoder, metadata::Orientation,
};

use crate::protocol::Media;

/// Anthropic's limit, once a request has more than 20 images.
const MAX_SIDE: u32 = 2000;
/// In base64 this stays below Anthropic's 5 MB for an image.
const MAX_IMAGE_BYTES: usize = 3_400_000;
/// More than a phone's photo has. Decoding takes up to 8 bytes for each.
const MAX_PIXELS: u64 = 64_000_000;
/// Claude, which counts the most, has a token for each square of this many pixels, up to a limit.
const PATCH: u32 = 28;
const MAX_IMAGE_TOKENS: u32 = 4784;
/// Anthropic's limit for a request.
const MAX_PAGES: usize = 600;
/// Providers send a page as its text and as an image.
const PAGE_TOKENS: u32 = 3000;

/// Whether a file that begins so is of a kind that models take.
pub fn is_known(start: &[u8]) -> bool {
    as_pdf(start).is_some() || image_format(start).is_some()
}

/// A PDF, without the byte order mark or blank lines that some programs put before one.
fn as_pdf(data: &[u8]) -> Option<&[u8]> {
    let data = data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data);
    Some(data.trim_ascii_start()).filter(|it| it.starts_with(b"%PDF-"))
}

fn image_format(start: &[u8]) -> Option<ImageFormat> {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    image::guess_format(start)
        .ok()
        .filter(|it| matches!(it, Png | Jpeg | Gif | WebP))
}

/// `media` with its true type and its tokens, and made smaller if it must be. The error follows its name.
pub fn fit(media: &Media) -> Result<Media, String> {
    let (media_type, data, tokens) = match image_format(&media.data) {
        Some(format) => fit_image(&media.data, format)?,
        None if let Some(pdf) = as_pdf(&media.data) => {
            let pdf = Arc::from(pdf);
            let tokens = pdf_tokens(&pdf)?;
            ("application/pdf", pdf, tokens)
        }
        None => return Err("is no PNG, JPEG, GIF, WebP or PDF".into()),
    };
    Ok(Media {
        name: media.name.clone(),
        tokens,
        ..Media::new(media_type, data)
    })
}

fn pdf_tokens(data: &Arc<[u8]>) -> Result<u32, String> {
    let pdf =
        Pdf::new(Arc::new(data.clone())).map_err(|error| format!("cannot be read: {error}"))?;
    match pdf.pages().len() {
        0 => Err("is a PDF without pages".into()),
        pages @ ..=MAX_PAGES => Ok(pages as u32 * PAGE_TOKENS),
        pages => Err(format!("has {pages} pages, and the limit is {MAX_PAGES}")),
    }
}

fn fit_image(
    data: &Arc<[u8]>,
    format: ImageFormat,
) -> Result<(&'static str, Arc<[u8]>, u32), String> {
    let damaged = |error| format!("is a damaged image: {error}");
    let mut decoder =
        (ImageReader::with_format(Cursor::new(data), format).into_decoder()).map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(format!(
            "has {width} by {height} pixels, and the limit is 64 million"
        ));
    }
    if format == ImageFormat::Jpeg && is_cut_short(data) {
        return Err("is a damaged image: its end is missing".into());
    }
    // Providers ignore a camera's tag for which way is up, and have no business with where it was.
    let has_tags = decoder.exif_metadata().is_ok_and(|it| it.is_some());
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    let is_large = width.max(height) > MAX_SIDE;
    if is_large {
        image = image.thumbnail(MAX_SIDE, MAX_SIDE);
    }
    image.apply_orientation(orientation);
    let tokens =
        MAX_IMAGE_TOKENS.min(image.width().div_ceil(PATCH) * image.height().div_ceil(PATCH));

    // Gemini takes no GIF, and OpenAI no animated one.
    let is_fine = !is_large && !has_tags && format != ImageFormat::Gif;
    let (format, data) = match is_fine && data.len() <= MAX_IMAGE_BYTES {
        true => (format, data.clone()),
        false => encode(&image, format).map_err(damaged)?,
    };
    Ok((format.to_mime_type(), data, tokens))
}

/// Whether a JPEG has no end mark after its picture begins. The decoder would fill the rest with grey.
fn is_cut_short(jpeg: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    let mut at = 2;
    // The segments before it are skipped whole, since one may hold a thumbnail with an end of its own.
    while let Some(rest @ &[0xFF, marker, high, low, ..]) = jpeg.get(at..) {
        at += match marker {
            START_OF_SCAN => return memchr::memmem::find(rest, b"\xFF\xD9").is_none(),
            0xFF => 1,
            _ => 2 + usize::from(u16::from_be_bytes([high, low])),
        };
    }
    false
}

/// Without loss if it was no JPEG and fits so, since text in a screenshot must stay sharp.
fn encode(image: &DynamicImage, was: ImageFormat) -> ImageResult<(ImageFormat, Arc<[u8]>)> {
    let mut bytes = Vec::new();
    if was != ImageFormat::Jpeg {
        image.write_to(Cursor::new(&mut bytes), ImageFormat::Png)?;
        if bytes.len() <= MAX_IMAGE_BYTES {
            return Ok((ImageFormat::Png, bytes.into()));
        }
    }
    let opaque = on_white(image);
    for quality in [85, 60, 30] {
        bytes.clear();
        opaque.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, quality))?;
        if bytes.len() <= MAX_IMAGE_BYTES {
            break;
        }
    }
    Ok((ImageFormat::Jpeg, bytes.into()))
}

/// A JPEG has no transparency, and dark lines on nothing would be lost on black.
fn on_white(image: &DynamicImage) -> RgbImage {
    let pixels = image.to_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = pixels[(x, y)].0.map(u16::from);
        Rgb([red, green, blue].map(|it| (255 - (255 - it) * alpha / 255) as u8))
    })
}
