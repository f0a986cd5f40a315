//! A tool made from a typed async function.

use std::{any::Any, marker::PhantomData, sync::Arc};

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

use super::{Tool, ToolContext, ToolError, ToolFuture, arguments};
use crate::protocol::{Content, ContentPart, Media, ToolDefinition, text};

/// Makes a tool from an async function.
///
/// The model is shown the schema of `A`, with the doc comments of its fields. Arguments that do
/// not fit are refused by name before `function` runs. Text, [`Content`] or [`Media`] that it returns reaches
/// the model as it is, and any other value as JSON.
///
/// ```
/// use subagent::tools::tool_fn;
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Lookup {
///     /// The order's number.
///     id: usize,
/// }
///
/// struct Orders(Vec<String>);
///
/// let lookup = tool_fn("lookup", "Find an order.", |cx, args: Lookup| async move {
///     let Orders(orders) = cx.get()?;
///     Ok(orders.get(args.id).ok_or("no such order")?.clone())
/// });
/// ```
pub fn tool_fn<A, O, F, Fut>(
    name: impl Into<String>,
    description: impl Into<String>,
    function: F,
) -> impl Tool
where
    A: DeserializeOwned + JsonSchema + 'static,
    O: Serialize + 'static,
    F: Fn(ToolContext, A) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<O, ToolError>> + Send + 'static,
{
    FunctionTool {
        definition: Arc::new(ToolDefinition {
            name: name.into(),
            description: description.into(),
            parameters: arguments::schema::<A>(),
        }),
        function,
        arguments: PhantomData,
    }
}

struct FunctionTool<A, F> {
    definition: Arc<ToolDefinition>,
    function: F,
    arguments: PhantomData<fn(A)>,
}

impl<A, O, F, Fut> Tool for FunctionTool<A, F>
where
    A: DeserializeOwned + 'static,
    O: Serialize + 'static,
    F: Fn(ToolContext, A) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<O, ToolError>> + Send + 'static,
{
    fn definition(&self) -> Arc<ToolDefinition> {
        self.definition.clone()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        Box::pin(async move {
            let arguments = arguments::parse(arguments, &self.definition.parameters)?;
            let output = (self.function)(cx.clone(), arguments).await?;
            let Some((media, text)) = as_content(&output).as_ref().map(Content::split) else {
                return into_text(output);
            };
            media.into_iter().for_each(|it| cx.attach(it));
            Ok(text)
        })
    }
}

fn as_content(output: &dyn Any) -> Option<Content> {
    let media = output
        .downcast_ref::<Media>()
        .cloned()
        .map(ContentPart::from);
    let part = media.or_else(|| output.downcast_ref().cloned());
    (part.map(|part| Content::from_iter([part]))).or_else(|| output.downcast_ref().cloned())
}

fn into_text(mut output: impl Serialize + 'static) -> Result<String, ToolError> {
    if let Some(text) = (&mut output as &mut dyn Any).downcast_mut::<String>() {
        return Ok(std::mem::take(text));
    }
    Ok(text::from_value(&output)?)
}
