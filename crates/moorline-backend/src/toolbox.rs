//! Tools made of closures.

use std::{fmt, pin::Pin, sync::Arc};

use async_trait::async_trait;

use crate::{ToolCall, ToolDefinition, ToolOutput, ToolProvider};

type Running = Pin<Box<dyn Future<Output = ToolOutput> + Send>>;
type Handler = Arc<dyn Fn(ToolCall) -> Running + Send + Sync>;

/// A [`ToolProvider`] made of closures, for [`SessionSpec::added_tools`](crate::SessionSpec::added_tools).
///
/// ```
/// use moorline_backend::{ToolDefinition, ToolEffect, ToolOutput, Toolbox};
/// use serde_json::json;
///
/// let parameters = json!({"type": "object", "properties": {"to": {"type": "string"}}});
/// let deploy = ToolDefinition::new("deploy", "Ships the build", parameters, ToolEffect::Mutating);
/// let tools = Toolbox::new().with(deploy, |call| async move {
///     ToolOutput::ok(format!("deployed to {}", call.arguments["to"]))
/// });
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Toolbox {
    definitions: Arc<[ToolDefinition]>,
    handlers: Vec<Handler>,
}

impl Toolbox {
    /// No tools yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tool. Its arguments are an object, which `run` has to check.
    pub fn with<F: Future<Output = ToolOutput> + Send + 'static>(
        mut self,
        tool: ToolDefinition,
        run: impl Fn(ToolCall) -> F + Send + Sync + 'static,
    ) -> Self {
        self.definitions = self.definitions.iter().cloned().chain([tool]).collect();
        self.handlers.push(Arc::new(move |call| Box::pin(run(call))));
        self
    }
}

#[async_trait]
impl ToolProvider for Toolbox {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.definitions)
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        let mut tools = self.definitions.iter().zip(&self.handlers);
        match tools.find(|(tool, _)| tool.name == call.name) {
            Some((_, run)) => run(call.clone()).await,
            None => ToolOutput::error(format!("unknown tool `{}`", call.name)),
        }
    }
}

impl fmt::Debug for Toolbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.definitions.iter().map(|tool| &tool.name)).finish()
    }
}
