//! Chooses the variables that tools are given: those that find toolchains, and no provider keys.

use std::{collections::BTreeMap, env, path::Path};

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
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
];

pub(crate) const FIXED_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The documentation of `WorkspaceOptions::new` lists these.
const TOOLCHAIN_VARIABLES: [&str; 8] = [
    "PATH",
    "CARGO_HOME",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "GOROOT",
    "JAVA_HOME",
    "DOTNET_ROOT",
    "PYENV_ROOT",
];

pub(crate) fn toolchains_of_process() -> Variables {
    let value = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let set = TOOLCHAIN_VARIABLES.iter().filter_map(|&name| Some((name.into(), value(name)?)));
    let mut variables: Variables = set.collect();
    // rustup would look in the shell's home, which is not the user's.
    let usual = value("HOME").map(|home| format!("{home}/.rustup"));
    if let Some(usual) = usual.filter(|folder| Path::new(folder).is_dir()) {
        variables.entry("RUSTUP_HOME".into()).or_insert(usual);
    }
    variables
}

pub(crate) fn secret_values(environment: &Variables) -> impl Iterator<Item = String> {
    SECRET_VARIABLES.iter().filter_map(|&name| environment.get(name).cloned())
}

/// Removes the secret variables, and any other whose value holds a secret.
pub(crate) fn scrub(environment: &mut Variables, secrets: &Secrets) {
    environment.retain(|name, value| {
        // With the task's id a command could act as the task.
        let named = SECRET_VARIABLES.contains(&name.as_str()) || name == "MOORLINE_TASK_ID";
        !named && !secrets.occur_in(value)
    });
}
