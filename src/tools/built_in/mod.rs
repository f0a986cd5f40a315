//! The seven built-in tools, and what only they share.

mod bash;
mod capture;
mod change;
mod checks;
mod edit;
mod find;
mod form;
mod grep;
mod ls;
mod read;
mod replace;
mod stamp;
mod walk;
mod write;

use std::sync::Arc;

use super::Tool;

/// The built-in tools.
pub(crate) fn built_in() -> Vec<Arc<dyn Tool>> {
    let changes = Arc::new(change::Changes::default());
    vec![
        Arc::new(read::tool()),
        Arc::new(grep::tool()),
        Arc::new(find::tool()),
        Arc::new(ls::tool()),
        Arc::new(bash::tool().in_order()),
        Arc::new(edit::tool(changes.clone()).in_order()),
        Arc::new(write::tool(changes).in_order()),
    ]
}
