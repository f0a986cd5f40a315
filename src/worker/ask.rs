//! The `ask` tool.

use std::sync::{Arc, LazyLock};

use super::run::Run;
use crate::{
    environment::{CallEffect, Offered},
    protocol::{ASK_TOOL, Code, ToolDefinition, wire},
    tools::{Tool, ToolContext, ToolFuture},
};

/// The tool of a generation whose agent lists it.
pub fn tool(run: &Arc<Run>) -> Option<Offered> {
    let is_listed = run.setup.has_tool(ASK_TOOL)
        && run
            .port
            .env
            .options
            .toolbox
            .is_provided_by_runtime(ASK_TOOL);
    is_listed.then(|| Offered {
        effect: |_| CallEffect::Waits,
        ..Offered::own(Arc::new(AskTool(run.clone())))
    })
}

struct AskTool(Arc<Run>);

impl Tool for AskTool {
    fn definition(&self) -> Arc<ToolDefinition> {
        static DEFINITION: LazyLock<Arc<ToolDefinition>> =
            LazyLock::new(|| wire::ask::definition().into());
        DEFINITION.clone()
    }

    fn call<'a>(&'a self, cx: ToolContext, arguments: &'a str) -> ToolFuture<'a> {
        Box::pin(async move {
            let question = cx.mask(wire::ask::parse(wire::json(arguments)?)?);
            match self
                .0
                .client(cx.call())
                .ask_for_text(cx.call_id().into(), question.into())
                .await
            {
                Err(error) if error.code == Code::Unanswered => Err(format!(
                    "{error}. Do what you can without, and say what you assumed or left undone."
                )
                .into()),
                answer => Ok(answer?),
            }
        })
    }
}
