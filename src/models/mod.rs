//! Language models: the [`Model`] trait, and providers that implement it.

mod model;

pub(crate) use model::Encoded;
pub use model::{Completion, Model, ModelError, ModelInfo, Price, Reply, Request, Stream};
