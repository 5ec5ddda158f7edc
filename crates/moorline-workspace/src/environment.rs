//! Keeps provider keys out of what tools are given, and out of what they return.

use std::collections::BTreeMap;

pub(crate) type Variables = BTreeMap<String, String>;

/// The variables that never reach a tool, a hook or an MCP server. A program should also pass
/// these to [`moorline_process::conceal_variables`] as it starts.
pub const SECRET_VARIABLES: &[&str] = &[
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "AZURE_OPENAI_API_KEY",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
    "GEMINI_API_KEY",
    "GOOGLE_API_KEY",
    "MOORLINE_API_KEY",
    "MOORLINE_SERVE_TOKEN",
    "MOORLINE_STORE",
    "OPENAI_API_KEY",
    "OPENROUTER_API_KEY",
];

/// Local servers take placeholder keys such as `ollama`, which also occur in ordinary text.
const SHORTEST_SECRET: usize = 12;

pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub(crate) fn gather(environment: &Variables, mut values: Vec<String>) -> Self {
        values.extend(SECRET_VARIABLES.iter().filter_map(|&name| environment.get(name).cloned()));
        values.retain(|value| value.len() >= SHORTEST_SECRET);
        Self(values)
    }

    pub(crate) fn scrub(&self, environment: &mut Variables) {
        environment.retain(|name, value| {
            // With the task's id a command could act as the task.
            let named = SECRET_VARIABLES.contains(&name.as_str()) || name == "MOORLINE_TASK_ID";
            !named && !self.0.iter().any(|secret| value.contains(secret))
        });
    }

    pub(crate) fn redact(&self, text: &mut String) {
        for secret in &self.0 {
            if text.contains(secret) {
                *text = text.replace(secret, "[redacted]");
            }
        }
    }
}
