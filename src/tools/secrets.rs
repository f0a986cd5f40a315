//! Keeping a session's keys out of commands' environments and out of tools' output.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    sync::Arc,
};

use memchr::memmem;

/// Where providers' keys usually are, whether or not this process uses them.
const KEY_VARIABLES: [&str; 10] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_OAUTH_TOKEN",
    "AZURE_OPENAI_API_KEY",
    "GEMINI_API_KEY",
    "GOOGLE_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_API_KEY",
    "OPENROUTER_API_KEY",
];

/// What a masked key begins with. Stars make up the rest of its length, so that a stream can be
/// masked in place.
///
/// A shorter key is a local server's placeholder, such as `x` or `ollama`. It is not masked, and
/// counts in a variable only as a whole word, or it would take `PATH` and `HOME` away.
const MASK: &str = "[hidden]";

/// Gives the keys as they are now, since some are fetched and expire.
pub(crate) type SecretSource = Arc<dyn Fn() -> Vec<Arc<str>> + Send + Sync>;

/// A session's keys at one moment.
pub(crate) struct Secrets(pub Vec<Arc<str>>);

impl Secrets {
    fn maskable(&self) -> impl Iterator<Item = &[u8]> {
        let keys = self.0.iter().map(|key| key.as_bytes());
        keys.filter(|key| key.len() >= MASK.len())
    }

    pub fn longest(&self) -> usize {
        self.maskable().map(<[u8]>::len).max().unwrap_or(0)
    }

    pub fn is_in(&self, bytes: &[u8]) -> bool {
        self.maskable()
            .any(|key| memmem::find(bytes, key).is_some())
    }

    pub fn mask_bytes(&self, bytes: &mut [u8]) {
        // Every place is found first, since one key may lie within another.
        let places = self
            .maskable()
            .flat_map(|key| memmem::find_iter(bytes, key).map(|at| at..at + key.len()));
        for place in Vec::from_iter(places) {
            let (mask, rest) = bytes[place].split_at_mut(MASK.len());
            mask.copy_from_slice(MASK.as_bytes());
            rest.fill(b'*');
        }
    }

    pub fn mask(&self, text: String) -> String {
        if !self.is_in(text.as_bytes()) {
            return text;
        }
        let mut bytes = text.into_bytes();
        self.mask_bytes(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Whether `text` has what one of the keys is masked as.
    pub fn has_mask(&self, text: &str) -> bool {
        let stars = |at: usize| text[at + MASK.len()..].bytes().take_while(|it| *it == b'*');
        let mut masks = text.match_indices(MASK);
        masks.any(|(at, _)| {
            let length = MASK.len() + stars(at).count();
            self.maskable().any(|key| key.len() == length)
        })
    }

    /// The variables of this process that a command must not get.
    pub fn variables(&self) -> Vec<OsString> {
        let hidden = env::vars_os().filter(|(name, value)| self.is_in_variable(name, value));
        hidden.map(|(name, _)| name).collect()
    }

    fn is_in_variable(&self, name: &OsStr, value: &OsStr) -> bool {
        let mut words = value.as_bytes().split(u8::is_ascii_whitespace);
        KEY_VARIABLES.iter().any(|known| name == *known)
            || self.is_in(value.as_bytes())
            || words.any(|word| !word.is_empty() && self.0.iter().any(|key| key.as_bytes() == word))
    }
}
