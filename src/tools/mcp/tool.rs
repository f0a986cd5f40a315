//! A server's tools, as models see them.

use std::{collections::BTreeMap, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{
    self, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ResourceContents,
};
use serde_json::json;

use super::server::Server;
use crate::{
    protocol::{Media, ToolDefinition, text},
    tools::{Listing, Tool, ToolContext, ToolFuture, ToolSource, arguments, media},
};

const MAX_NAME_BYTES: usize = 64;
/// A server that always has another page must not fill the memory.
const MAX_PAGES: usize = 100;

pub(super) struct Source(pub Arc<Server>);

impl ToolSource for Source {
    fn prefix(&self) -> &str {
        &self.0.prefix
    }

    fn tools(&self) -> Listing<'_> {
        Box::pin(async move {
            let server = &self.0;
            let listing = server
                .request(|peer| async move { peer.list_all_tools_with_max_pages(MAX_PAGES).await });
            let mut listed = listing.await?.items;
            // Names that are valid as they are keep them, and the order is the same each time.
            listed.sort_by_cached_key(|tool| {
                (text::as_name(&tool.name) != tool.name, tool.name.clone())
            });
            listed.dedup_by(|a, b| a.name == b.name);

            let mut tools = BTreeMap::<String, Arc<dyn Tool>>::new();
            for tool in listed {
                let mut name = server.prefix.clone() + &text::as_name(&tool.name);
                if name.len() > MAX_NAME_BYTES || tools.contains_key(&name) {
                    name = format!(
                        "{}_{:08x}",
                        text::head(&name, MAX_NAME_BYTES - 9),
                        hash(&tool.name)
                    );
                }
                tools.insert(
                    name.clone(),
                    Arc::new(McpTool::new(server.clone(), name, tool)),
                );
            }
            Ok(tools.into_values().collect())
        })
    }
}

/// FNV-1a. Names are kept in histories and grants, so this must never change, as std's hash may.
fn hash(name: &str) -> u32 {
    (name.bytes()).fold(0x811c_9dc5, |hash, byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    })
}

struct McpTool {
    server: Arc<Server>,
    /// What the server calls it.
    name: String,
    definition: Arc<ToolDefinition>,
    is_read_only: bool,
}

impl McpTool {
    fn new(server: Arc<Server>, name: String, tool: model::Tool) -> Self {
        let mut parameters = Arc::unwrap_or_clone(tool.input_schema);
        // Providers want an object with properties, and some refuse `$schema`.
        parameters.remove("$schema");
        parameters.insert("type".into(), "object".into());
        parameters.entry("properties").or_insert(json!({}));
        let description = tool.description.map(Into::into).or(tool.title);
        Self {
            server,
            definition: Arc::new(ToolDefinition {
                name,
                description: description.unwrap_or_else(|| tool.name.to_string()),
                parameters: parameters.into(),
            }),
            name: tool.name.into(),
            is_read_only: tool
                .annotations
                .is_some_and(|it| it.read_only_hint == Some(true)),
        }
    }
}

impl Tool for McpTool {
    fn definition(&self) -> Arc<ToolDefinition> {
        self.definition.clone()
    }

    fn changes_things(&self) -> bool {
        !self.is_read_only
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        Box::pin(async move {
            let arguments = arguments::parse(arguments, &self.definition.parameters)?;
            let call = CallToolRequestParams::new(self.name.clone()).with_arguments(arguments);
            // rmcp tells the server when this future is dropped.
            let reply = self
                .server
                .request(|peer| async move { peer.call_tool_once(call).await });
            match reply.await? {
                CallToolResponse::Complete(result) if result.is_error == Some(true) => {
                    Err(as_text(&cx, result).into())
                }
                CallToolResponse::Complete(result) => Ok(as_text(&cx, result)),
                _ => Err("the tool asked for input or began a task; neither is supported".into()),
            }
        })
    }
}

/// The text of `result`. Its images and PDFs are attached to the call.
fn as_text(cx: &ToolContext, result: CallToolResult) -> String {
    let has_text = result
        .content
        .iter()
        .any(|block| matches!(block, ContentBlock::Text(_)));
    let attach = |name: &str, kind: &str, data: &str| match BASE64_STANDARD.decode(data) {
        Ok(data) if media::is_known(&data) => {
            cx.attach(Media::file(name, data));
            None
        }
        _ => Some(format!("[{kind} left out]")),
    };
    let blocks = result.content.into_iter().filter_map(|block| match block {
        ContentBlock::Text(block) => Some(block.text),
        ContentBlock::Image(image) => attach("image", &image.mime_type, &image.data),
        ContentBlock::Audio(audio) => Some(format!("[{} left out]", audio.mime_type)),
        ContentBlock::ResourceLink(link) => Some(format!("[{}]({})", link.name, link.uri)),
        ContentBlock::Resource(embedded) => match embedded.resource {
            ResourceContents::TextResourceContents { text, .. } => Some(text),
            ResourceContents::BlobResourceContents { uri, blob, .. } => attach(
                uri.rsplit('/').next().unwrap_or_default(),
                "binary resource",
                &blob,
            ),
            _ => Some("[unknown resource left out]".into()),
        },
        _ => Some("[unknown content left out]".into()),
    });
    // Where there is text, it repeats the structured result.
    let structured = result.structured_content.filter(|_| !has_text);
    let parts: Vec<_> = blocks
        .chain(structured.map(|json| json.to_string()))
        .collect();
    parts.join("\n")
}
