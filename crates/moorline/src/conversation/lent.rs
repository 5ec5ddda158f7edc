//! A conversation's tools beside the workspace's own.

use std::sync::Arc;

use moorline_backend::{
    Action, Ruling, ToolCall, ToolDefinition, ToolOutput, ToolProvider, async_trait,
};
use moorline_engine::Rig;

/// An editor and a project may well name the same MCP server, and a name that is there twice would fail every turn.
pub(crate) fn leave_out_taken_names(rig: &mut Rig) {
    let (Some(own), Some(lent)) = (&rig.tools, &rig.added_tools) else { return };
    let own = own.tools();
    let is_taken = |tool: &ToolDefinition| own.iter().any(|other| other.name == tool.name);
    let (taken, rest): (Vec<_>, Vec<_>) = lent.tools().iter().cloned().partition(is_taken);
    if let Some(first) = taken.first() {
        rig.notices.push(format!(
            "the workspace has its own tools for some names, such as `{}`, and those are used",
            first.name
        ));
        rig.added_tools = Some(Arc::new(Rest { lent: Arc::clone(lent), tools: rest.into() }));
    }
}

struct Rest {
    lent: Arc<dyn ToolProvider>,
    tools: Arc<[ToolDefinition]>,
}

#[async_trait]
impl ToolProvider for Rest {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.tools)
    }

    fn action(&self, call: &ToolCall) -> Action {
        self.lent.action(call)
    }

    async fn judge(&self, call: &ToolCall) -> Result<Ruling, ToolOutput> {
        self.lent.judge(call).await
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        self.lent.call(call).await
    }
}
