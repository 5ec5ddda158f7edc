//! A conversation's tools beside those that its tasks have anyway.

use std::sync::Arc;

use moorline_backend::{
    Action, Capability, Ruling, ToolCall, ToolDefinition, ToolOutput, ToolProvider, async_trait,
};
use moorline_engine::Rig;

/// An editor and a project may well name the same MCP server, and a name that is there twice would fail every turn.
pub(crate) fn add(rig: &mut Rig, conversation_tools: Arc<dyn ToolProvider>) {
    let own: Vec<_> = rig.tools.iter().chain(&rig.added_tools).map(|it| it.tools()).collect();
    let is_taken = |tool: &ToolDefinition| {
        own.iter().flat_map(|all| all.iter()).any(|it| it.name == tool.name)
    };
    let (taken, free): (Vec<_>, Vec<_>) =
        conversation_tools.tools().iter().cloned().partition(is_taken);
    if let Some(first) = taken.first() {
        rig.notices.push(format!(
            "the workspace has its own tools for some names, such as `{}`, and those are used",
            first.name
        ));
    }
    let programs = rig.added_tools.take();
    let tools = programs.iter().flat_map(|it| it.tools().to_vec()).chain(free).collect();
    rig.added_tools = Some(Arc::new(JoinedTools { programs, conversation_tools, tools }));
}

struct JoinedTools {
    programs: Option<Arc<dyn ToolProvider>>,
    conversation_tools: Arc<dyn ToolProvider>,
    tools: Arc<[ToolDefinition]>,
}

impl JoinedTools {
    fn provider_of(&self, name: &str) -> &dyn ToolProvider {
        let programs = self.programs.as_deref();
        programs
            .filter(|it| it.tools().iter().any(|tool| tool.name == name))
            .unwrap_or(&*self.conversation_tools)
    }
}

#[async_trait]
impl ToolProvider for JoinedTools {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.tools)
    }

    fn capability_for(&self, tool: &ToolDefinition) -> Capability {
        self.provider_of(&tool.name).capability_for(tool)
    }

    fn action(&self, call: &ToolCall) -> Action {
        self.provider_of(&call.name).action(call)
    }

    async fn judge(&self, call: &ToolCall) -> Result<Ruling, ToolOutput> {
        self.provider_of(&call.name).judge(call).await
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        self.provider_of(&call.name).call(call).await
    }
}
