//! A function's input and output, as the prompt and the answer of its subagent.

use std::any::TypeId;

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    environment::Signature,
    protocol::{Returns, text},
    tools::plain_schema,
};

/// What a [function](crate::SupervisorBuilder::agent_fn) or one of its steps returns. Any error fits, with `?`.
pub type AgentResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn is<T: 'static, U: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<U>()
}

pub fn signature<I: DeserializeOwned + JsonSchema + 'static, O: 'static>() -> Signature {
    Signature {
        check: |prompt| input::<I>(prompt).map(drop),
        is_same: |one, other| as_json::<I>(one) == as_json::<I>(other),
        returns: returns::<O>(),
    }
}

fn returns<O: 'static>() -> Returns {
    if is::<O, String>() || is::<O, &'static str>() {
        Returns::Text
    } else {
        Returns::Json
    }
}

/// What a model has to know to write the prompt, unless any text will do.
pub fn describe_input<I: JsonSchema + 'static>() -> Option<String> {
    let is_free = is::<I, String>() || is::<I, ()>();
    (!is_free).then(|| {
        format!(
            "Its prompt is JSON of this schema: {}",
            plain_schema::<I>().as_value()
        )
    })
}

fn as_json<I: 'static>(prompt: &str) -> serde_json::Value {
    match serde_json::from_str(text::unfence(prompt)) {
        _ if is::<I, ()>() => serde_json::Value::Null,
        Ok(json) if !is::<I, String>() => json,
        // Such as a path, or the name of a variant, which `Task::with_input` leaves without quotes.
        _ => prompt.into(),
    }
}

/// Reads a prompt, or says what is wrong with it.
pub fn input<I: DeserializeOwned + JsonSchema + 'static>(prompt: &str) -> Result<I, String> {
    let json = as_json::<I>(prompt);
    let as_text = || serde_json::from_value(prompt.into()).ok();
    serde_path_to_error::deserialize(json).or_else(|error| {
        let (error, expected) = (error.to_string(), describe_input::<I>().unwrap_or_default());
        as_text().ok_or_else(|| format!("does not fit: {}. {expected}", text::head(&error, 300)))
    })
}

pub fn output<O: Serialize + 'static>(value: &O) -> serde_json::Result<String> {
    match returns::<O>() {
        Returns::Text => text::from_value(value),
        Returns::Json => serde_json::to_string(value),
    }
}
