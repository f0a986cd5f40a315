//! The schema of an answer, in the part of JSON Schema that every provider's structured output takes.
//!
//! It may allow more than the task's schema does, as where it lacks a minimum: the runtime checks the
//! answer against that one anyway. It must not keep the model from any answer that it could mean.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

/// OpenAI's limit on nesting. It also ends a schema that refers to itself.
const MAX_DEPTH: usize = 10;
/// References can make a small schema stand for a huge one.
const MAX_NODES: usize = 2000;
/// What cannot be left out without changing the answer's shape.
const INEXPRESSIBLE: [&str; 6] = [
    "allOf",
    "if",
    "not",
    "patternProperties",
    "prefixItems",
    "unevaluatedProperties",
];

/// `schema` with no references, closed objects and every property required, unless it cannot be put so.
pub fn strict(schema: &Value) -> Option<Value> {
    let strict = Narrowing {
        root: schema,
        nodes: 0,
    }
    .node(schema, 0)?;
    (strict["type"] == "object").then_some(strict)
}

struct Narrowing<'a> {
    root: &'a Value,
    nodes: usize,
}

impl Narrowing<'_> {
    fn node(&mut self, schema: &Value, depth: usize) -> Option<Value> {
        self.nodes += 1;
        let has = |keyword: &str| schema.get(keyword).is_some();
        if depth > MAX_DEPTH || self.nodes > MAX_NODES || INEXPRESSIBLE.into_iter().any(has) {
            return None;
        }
        let choices = schema.get("anyOf").or(schema.get("oneOf"));
        let mut strict = match (schema.get("$ref"), choices) {
            (None, None) => self.typed(schema, depth)?,
            _ if has("properties") => return None,
            (Some(target), _) => self.node(
                self.root.pointer(target.as_str()?.strip_prefix('#')?)?,
                depth + 1,
            )?,
            (None, Some(choices)) => {
                let choices = choices
                    .as_array()?
                    .iter()
                    .map(|it| self.node(it, depth + 1));
                json!({"anyOf": choices.collect::<Option<Vec<_>>>()?})
            }
        };
        if has("description") {
            strict["description"] = schema["description"].clone();
        }
        Some(strict)
    }

    fn typed(&mut self, schema: &Value, depth: usize) -> Option<Value> {
        let mut strict = json!({"type": schema.get("type")?});
        if let Some(values) =
            (schema.get("const").map(|it| json!([it]))).or(schema.get("enum").cloned())
        {
            strict["enum"] = values;
        }
        if allows(schema, "array") {
            strict["items"] = self.node(schema.get("items")?, depth + 1)?;
        }
        if allows(schema, "object") {
            if schema
                .get("additionalProperties")
                .is_some_and(|it| it != false)
            {
                return None;
            }
            let mut required = schema["required"].as_array().cloned().unwrap_or_default();
            let mut properties = Map::new();
            for (name, property) in schema["properties"].as_object()? {
                let narrowed = self.node(property, depth + 1)?;
                if !required.iter().any(|it| it == name) {
                    // Otherwise the model would have to make a value up.
                    (allows(&narrowed, "null") || property.get("default").is_some())
                        .then_some(())?;
                    required.push(name.as_str().into());
                }
                properties.insert(name.clone(), narrowed);
            }
            (required.len() == properties.len()).then_some(())?;
            strict["properties"] = properties.into();
            (strict["required"], strict["additionalProperties"]) = (required.into(), false.into());
        }
        Some(strict)
    }
}

fn allows(schema: &Value, kind: &str) -> bool {
    let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    schema["type"] == kind
        || list("type").any(|it| it == kind)
        || list("anyOf").any(|it| allows(it, kind))
}

/// JSON in which the properties of each schema come as its `required` lists them. A model writes them in
/// that order, and a type may well put its reasons before its verdict.
pub struct InOrder<'a>(pub &'a Value);

struct Properties<'a>(&'a Map<String, Value>, &'a [Value]);

#[derive(Serialize)]
#[serde(untagged)]
enum Field<'a> {
    Properties(Properties<'a>),
    Other(InOrder<'a>),
}

impl Serialize for InOrder<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(InOrder)),
            Value::Object(fields) => {
                serializer.collect_map(fields.iter().map(|(name, value)| {
                    match (name.as_str(), value, &self.0["required"]) {
                        ("properties", Value::Object(all), Value::Array(order)) => {
                            (name, Field::Properties(Properties(all, order)))
                        }
                        _ => (name, Field::Other(InOrder(value))),
                    }
                }))
            }
            plain => plain.serialize(serializer),
        }
    }
}

impl Serialize for Properties<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut properties = Vec::from_iter(self.0.iter().map(|(name, it)| (name, InOrder(it))));
        properties.sort_by_cached_key(|(name, _)| self.1.iter().position(|it| it == *name));
        serializer.collect_map(properties)
    }
}
