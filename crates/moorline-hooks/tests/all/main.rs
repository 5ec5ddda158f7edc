#![allow(clippy::unwrap_used, missing_docs)]

mod claude;
mod loading;
mod native;

use std::fs;

use moorline_hooks::{Decision, HookContext, HookInput, HookOutcome, HookRegistry, Origin};
use serde_json::{Value, json};

struct Project {
    folder: tempfile::TempDir,
    registry: HookRegistry,
}

impl Project {
    fn new(file: &Value) -> Self {
        Self::with_origin(file, Origin::User)
    }

    fn with_origin(file: &Value, origin: Origin) -> Self {
        let (folder, mut registry) = (tempfile::tempdir().unwrap(), HookRegistry::new());
        fs::write(folder.path().join("hooks.json"), file.to_string()).unwrap();
        registry.load(&folder.path().join("hooks.json"), origin);
        assert_eq!(registry.errors(), []);
        Self { folder, registry }
    }

    async fn run(&self, input: HookInput) -> HookOutcome {
        let (context, path) = (HookContext::new("s", self.folder.path()), env!("PATH"));
        self.registry.snapshot().run(&input, &context, |_, run| Ok(run.env("PATH", path))).await
    }

    /// What hooks that run `cat >>seen` were given.
    fn seen(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.folder.path().join("seen")).unwrap_or_default();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn shell(command: &str) -> HookInput {
    HookInput::before_tool("c", "shell", json!({"command": command}))
}

fn denial(outcome: &HookOutcome) -> Option<&str> {
    match &outcome.decision {
        Decision::Deny(reason) => Some(reason),
        _ => None,
    }
}
