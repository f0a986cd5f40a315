//! Adding the user's fields, and the schema of the answer, to those that a format writes.

use serde_json::{Map, Value, map::Entry};

use super::{
    body::Body,
    format::Format,
    schema::{self, InOrder},
};
use crate::models::ModelError;

/// Adds them to a body that has only its [options](Format::options) so far.
pub fn add<F: Format>(body: &mut Body, schema: Option<&Value>) -> Result<(), ModelError> {
    let sampling = &body.profile.sampling;
    let output = schema.and_then(schema::strict).map(F::output);
    if output.is_none() && sampling.is_empty() {
        return Ok(());
    }
    sampling
        .check()
        .map_err(|error| ModelError::Fatal(error.message))?;
    let mut users = sampling.fields().clone();
    // The profile has the limit, and each format its own name for that.
    users.retain(|name, value| name != "max_tokens" && !value.is_null());
    if let Some(stop) = users.remove("stop") {
        let lacking = || ModelError::Fatal("this API has no request field `stop`".into());
        let texts = if stop.is_array() {
            stop
        } else {
            vec![stop].into()
        };
        users.insert(F::STOP.ok_or_else(lacking)?.into(), texts);
    }

    let mut fields = serde_json::from_slice(&body.raw("}").bytes).expect("a format writes JSON");
    for more in output.into_iter().chain([users.into()]) {
        merge(&mut fields, more).map_err(|path| {
            let path = &path[1..];
            ModelError::Fatal(format!(
                "the request field `{path}` is the runtime's own, and cannot be set"
            ))
        })?;
    }
    body.bytes.clear();
    body.put("", &InOrder(&fields)).bytes.pop();
    Ok(())
}

/// Adds what `own` lacks. The error is the path of a value that `more` would change.
fn merge(own: &mut Value, more: Value) -> Result<(), String> {
    match (own, more) {
        (Value::Object(own), Value::Object(more)) => merge_objects(own, more),
        (own, more) if *own == more => Ok(()),
        _ => Err(String::new()),
    }
}

fn merge_objects(own: &mut Map<String, Value>, more: Map<String, Value>) -> Result<(), String> {
    for (name, value) in more {
        match own.entry(&name) {
            Entry::Vacant(place) => drop(place.insert(value)),
            Entry::Occupied(place) => {
                merge(place.into_mut(), value).map_err(|path| format!(".{name}{path}"))?
            }
        }
    }
    Ok(())
}
