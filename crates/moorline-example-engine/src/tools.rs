//! Two small tools, for backends that bring none. `moorline-workspace` has a full and properly confined set.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::{
    Capability, ToolCall, ToolDefinition, ToolEffect, ToolOutput, ToolProvider, async_trait,
};
use serde_json::json;

pub(crate) struct Files {
    folder: PathBuf,
    tools: Arc<[ToolDefinition]>,
}

impl Files {
    pub(crate) fn new(folder: &Path, capability: Capability) -> Arc<Self> {
        let text = json!({"type": "string"});
        let read = json!({"type": "object", "properties": {"name": text}});
        let write = json!({"type": "object", "properties": {"name": text, "content": text}});
        let mut tools =
            vec![ToolDefinition::new("read", "Reads a file.", read, ToolEffect::ReadOnly)];
        if Capability::ReadWrite.is_subset_of(capability) {
            tools.push(ToolDefinition::new("write", "Writes a file.", write, ToolEffect::Mutating));
        }
        Arc::new(Self { folder: folder.to_owned(), tools: tools.into() })
    }
}

#[async_trait]
impl ToolProvider for Files {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::clone(&self.tools)
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        let argument = |key: &str| call.arguments[key].as_str().unwrap_or_default();
        let path = self.folder.join(argument("name"));
        if argument("name").contains('/') || path.is_symlink() {
            return ToolOutput::denied("Only plain files directly in the folder can be used.");
        }
        let outcome = match call.name.as_str() {
            "write" => fs::write(path, argument("content")).map(|()| "Written.".into()),
            _ => fs::read_to_string(path),
        };
        outcome.map_or_else(|error| ToolOutput::error(error.to_string()), ToolOutput::ok)
    }
}
