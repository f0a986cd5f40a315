//! The files that people write by hand.

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    path::Path,
};

use jsonc_parser::ParseOptions;
use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::protocol::{Code, Result};

const MAX_BYTES: u64 = 1 << 20;

/// JSON, with comments and trailing commas.
pub(super) const JSON: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

/// The text of a file, with `\n` for line ends, or `None` if there is no such file.
pub(super) fn text(path: &Path) -> Result<Option<String>, String> {
    let bytes = match bytes(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.to_string()),
        Err(_) if path.is_symlink() => return Err("it is a link to a missing file".into()),
        Err(_) => return Ok(None),
    };
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    Ok(Some(text.replace("\r\n", "\n").replace('\r', "\n")))
}

fn bytes(path: &Path) -> io::Result<Vec<u8>> {
    // Without NONBLOCK, opening a FIFO waits for a writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > MAX_BYTES {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a JSON file. One that is missing, blank or `{}` holds the default.
pub(crate) fn json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let read = || parse(&text(path)?.unwrap_or_default());
    read().map_err(|cause| Code::InvalidRequest.with(format!("{}: {cause}", path.display())))
}

pub(super) fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    let json = jsonc_parser::parse_to_serde_value(text, &JSON);
    match json.map_err(|error| format!("not valid JSON: {error}"))? {
        Value::Null => Ok(T::default()),
        Value::Object(fields) if fields.is_empty() => Ok(T::default()),
        json => typed(json),
    }
}

/// Reads `json` as a `T`. An error names the key, and quotes no text, which may be an API key.
pub(super) fn typed<T: DeserializeOwned>(json: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let message = error.to_string();
        let Some((found, expected)) = message.rsplit_once(", expected ") else {
            return message;
        };
        let found = match found.split_once("string \"") {
            Some((before, _)) => &format!("{before}text"),
            None => found,
        };
        let expected = match expected {
            "usize" | "u64" | "u32" => "a whole number",
            "a nonzero u64" => "a whole number above 0",
            "f64" => "a number",
            "a sequence" => "a list",
            name if name == "a map" || name.starts_with("struct ") => "an object",
            words => words,
        };
        format!("{found}, expected {expected}")
    })
}
