//! A tool's arguments: the schema that a model is shown, and reading what it then writes.

use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::protocol::{text, wire::is_filler};

/// The schema of `T`, as short and plain as it can be: it is sent with every request.
pub(crate) fn plain_schema<T: JsonSchema>() -> Schema {
    SchemaSettings::draft2020_12()
        .with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        })
        .with_transform(RecursiveTransform(simplify))
        .into_generator()
        .into_root_schema_for::<T>()
}

/// The schema of a tool that takes an `A`.
pub(super) fn schema<A: JsonSchema>() -> Value {
    let mut schema = plain_schema::<A>();
    // Providers want an object with properties, even from a tool that takes `()`.
    let root = schema.ensure_object();
    root.remove("description");
    root.insert("type".into(), "object".into());
    root.entry("properties").or_insert(json!({}));
    schema.to_value()
}

fn simplify(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else {
        return;
    };
    schema.remove("title");
    if schema.get("type").is_some_and(is_numeric) {
        // Such as `uint32`, which JSON Schema does not define.
        schema.remove("format");
    }
    let required = schema.get("required").cloned().unwrap_or_default();
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        for (name, property) in properties {
            if !lists(&required, name) {
                remove_null(property);
            }
        }
    }
}

/// A field that may be left out need not offer `null` too.
fn remove_null(property: &mut Value) {
    let Value::Object(property) = property else {
        return;
    };
    if property.get("default") == Some(&Value::Null) {
        property.remove("default");
    }
    if let Some(Value::Array(values)) = property.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(types)) = property.get("type")
        && let [only, null] = &types[..]
        && null == "null"
    {
        property.insert("type".into(), only.clone());
    }
    if let Some(Value::Array(choices)) = property.get("anyOf")
        && let [Value::Object(only), null] = &choices[..]
        && null["type"] == "null"
    {
        let only = only.clone();
        property.remove("anyOf");
        for (key, value) in only {
            property.entry(key).or_insert(value);
        }
    }
}

/// The error of a call whose tool never ran.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadArguments(String);

/// Reads the `arguments` that a model wrote for `schema`, forgiving the usual sloppiness.
pub(super) fn parse<A: DeserializeOwned>(
    arguments: &str,
    schema: &Value,
) -> Result<A, BadArguments> {
    if let Ok(clean) = serde_json::from_str(arguments) {
        return Ok(clean);
    }
    let mut value = match arguments.trim() {
        "" | "null" => json!({}),
        json => serde_json::from_str(json)
            .map_err(|error| BadArguments(format!("the arguments are not valid JSON: {error}")))?,
    };
    mend(&mut value, schema);
    serde_path_to_error::deserialize(&value).or_else(|error| {
        // `()` is read from `null` only.
        if value == json!({})
            && let Ok(unit) = A::deserialize(Value::Null)
        {
            return Ok(unit);
        }
        // The message may quote a value of any size.
        let error = error.to_string();
        Err(BadArguments(format!(
            "invalid arguments: {}",
            text::head(&error, 1000)
        )))
    })
}

/// Turns `value` into what `schema` asks for, wherever only one thing can be meant.
fn mend(value: &mut Value, schema: &Value) {
    let types = &schema["type"];
    if let Value::String(json) = value
        && !types.is_null()
        && !lists(types, "string")
        && let Ok(inner) = serde_json::from_str(json)
    {
        *value = inner;
    }
    if value.is_object() && types == "array" {
        *value = Value::Array(vec![value.take()]);
    }
    match value {
        Value::Number(number) if number.is_f64() && lists(types, "integer") => {
            // A whole float is displayed with no fraction.
            if let Some(Ok(whole)) = number.as_f64().map(|float| float.to_string().parse()) {
                *number = whole;
            }
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| mend(item, &schema["items"])),
        Value::Object(fields) => {
            fields.retain(|name, field| match schema["properties"].get(name) {
                Some(property) => {
                    mend(field, property);
                    lists(&schema["required"], name) || !is_filler(field) || fits(field, property)
                }
                None => !is_filler(field) || schema["additionalProperties"] != false,
            })
        }
        _ => {}
    }
}

/// Whether `value` may be of the type that `schema` names, and so mean something.
fn fits(value: &Value, schema: &Value) -> bool {
    let types = &schema["type"];
    if let Value::Array(allowed) = &schema["enum"] {
        return allowed.contains(value);
    }
    match value {
        Value::Null => false,
        _ if types.is_null() => true,
        Value::Bool(_) => lists(types, "boolean"),
        Value::Number(_) => is_numeric(types),
        Value::String(_) => lists(types, "string"),
        Value::Array(_) => lists(types, "array"),
        Value::Object(_) => lists(types, "object"),
    }
}

fn is_numeric(types: &Value) -> bool {
    lists(types, "integer") || lists(types, "number")
}

/// Whether `names` is `name`, or an array that holds it.
fn lists(names: &Value, name: &str) -> bool {
    match names {
        Value::Array(names) => names.iter().any(|listed| listed == name),
        single => single == name,
    }
}
