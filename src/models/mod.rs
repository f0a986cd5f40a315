//! Language models: the [`Model`] trait, and providers that implement it.

mod answer;
mod api;
pub(crate) mod compaction;
mod discover;
mod failure;
mod fallback;
mod files;
mod http;
mod model;
mod profile;
mod provider;
mod registry;
mod retry;
mod served;
mod setup;
mod table;
#[cfg(test)]
mod tests;
mod value;
mod wire;

pub(crate) use answer::NoAnswer;
pub use api::Api;
pub use fallback::Fallback;
pub(crate) use model::Encoded;
pub use model::{
    Collector, Completion, Model, ModelError, ModelInfo, Price, Reply, Request, Stream,
};
pub use provider::Provider;
pub use registry::Models;
/// The version that [`Provider::client`] takes.
pub use reqwest;
pub(crate) use retry::{Cooldowns, LONGEST_PAUSE, pauses};
pub use served::ProviderModel;
