//! Gives the results of added tools their limits where an agent CLI calls them, and so no workspace session does.

use std::sync::Arc;

use moorline_backend::{
    Action, Capability, Ruling, ToolCall, ToolDefinition, ToolOutput, ToolProvider, async_trait,
};
use moorline_workspace::Session;

pub(crate) struct FittedTools {
    pub(crate) tools: Arc<dyn ToolProvider>,
    pub(crate) session: Session,
}

#[async_trait]
impl ToolProvider for FittedTools {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        self.tools.tools()
    }

    fn capability_for(&self, tool: &ToolDefinition) -> Capability {
        self.tools.capability_for(tool)
    }

    fn action(&self, call: &ToolCall) -> Action {
        self.tools.action(call)
    }

    async fn judge(&self, call: &ToolCall) -> Result<Ruling, ToolOutput> {
        self.tools.judge(call).await
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        self.session.redact_and_cut(self.tools.call(call).await).await
    }
}
