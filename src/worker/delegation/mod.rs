//! The delegation tools, as translations onto a [`Client`](crate::client::Client).

mod flat;
mod full;
mod paging;
mod single;
mod tool;

pub(crate) use single::Audience;
pub use tool::Delegation;
pub(super) use tool::tools;
