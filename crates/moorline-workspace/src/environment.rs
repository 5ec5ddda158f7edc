//! Keeps provider keys out of what tools are given, and out of what they return.

use std::collections::BTreeMap;

use moorline_backend::Secrets;

pub(crate) type Variables = BTreeMap<String, String>;

/// The variables that never reach a tool, a hook or an MCP server. A program should also pass
/// these to [`moorline_process::conceal_variables`] as it starts.
pub const SECRET_VARIABLES: &[&str] = &[
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "AZURE_OPENAI_API_KEY",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
    "GEMINI_API_KEY",
    "GOOGLE_API_KEY",
    "MOORLINE_API_KEY",
    "MOORLINE_SERVE_TOKEN",
    "MOORLINE_STORE",
    "OPENAI_API_KEY",
    "OPENAI_CUSTOM_HEADERS",
    "OPENROUTER_API_KEY",
];

pub(crate) fn secret_values(environment: &Variables) -> impl Iterator<Item = String> {
    SECRET_VARIABLES.iter().filter_map(|&name| environment.get(name).cloned())
}

pub(crate) fn scrub(environment: &mut Variables, secrets: &Secrets) {
    environment.retain(|name, value| {
        // With the task's id a command could act as the task.
        let named = SECRET_VARIABLES.contains(&name.as_str()) || name == "MOORLINE_TASK_ID";
        !named && !secrets.occur_in(value)
    });
}
