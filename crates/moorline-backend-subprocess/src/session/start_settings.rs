//! All that an agent is told at its start and never again. A kept agent serves only a session that would tell it the same.

use std::{
    collections::BTreeMap, ffi::OsString, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc,
};

use moorline_backend::{
    Action, ApprovalMode, Capability, Guard, SessionSpec, SystemPrompt, ToolDefinition,
};
use moorline_process::SandboxPolicy;
use serde_json::{Value, json};

use crate::SubprocessBackend;

#[derive(PartialEq)]
pub(super) struct StartSettings {
    dialect: String,
    command: Vec<OsString>,
    environment: Arc<BTreeMap<String, OsString>>,
    base_url: Option<String>,
    api_key: Option<String>,
    shell: bool,
    own_sandbox: bool,
    confinement: Option<u64>,
    max_retries: Option<u32>,
    cwd: PathBuf,
    /// Another folder may have taken that name, and the agent would still be in the old one.
    cwd_inode: Option<u64>,
    model: Option<String>,
    effort: Option<String>,
    system_prompt: Option<SystemPrompt>,
    capability: Capability,
    approval: ApprovalMode,
    output_schema: Option<Value>,
    env: BTreeMap<String, String>,
    added_tools: Option<Arc<[ToolDefinition]>>,
    questions: bool,
    metered: bool,
    guard: Option<[bool; 5]>,
    claude_guards: Vec<Value>,
}

impl StartSettings {
    /// It blocks, to read the folder's inode and settings files.
    pub(super) fn of(backend: &SubprocessBackend, spec: &SessionSpec) -> Self {
        Self {
            dialect: backend.dialect.name().into(),
            command: backend.command.clone(),
            environment: Arc::clone(&backend.environment),
            base_url: backend.base_url.clone(),
            api_key: backend.api_key.clone(),
            shell: backend.shell,
            own_sandbox: backend.sandbox,
            confinement: backend.confinement.as_deref().map(SandboxPolicy::stamp),
            max_retries: backend.max_retries,
            cwd: spec.cwd.clone(),
            cwd_inode: spec.cwd.metadata().ok().map(|found| found.ino()),
            model: spec.model.clone(),
            effort: spec.effort.clone(),
            system_prompt: spec.system_prompt.clone(),
            capability: spec.capability,
            approval: spec.approval,
            output_schema: spec.output_schema.clone(),
            env: spec.env.clone(),
            added_tools: spec.added_tools.as_ref().map(|tools| tools.tools()),
            questions: spec.questions,
            metered: spec.metered,
            guard: spec.guard.as_deref().map(what_dialects_ask),
            claude_guards: claude_guards(backend, spec),
        }
    }
}

/// The guard's answers to the questions that dialects put to it at launch. The guard itself may differ between turns.
fn what_dialects_ask(guard: &dyn Guard) -> [bool; 5] {
    let kinds = [
        Action::read([""; 0]),
        Action::search([""; 0]),
        Action::fetch(None),
        Action::mcp("server", "tool"),
    ];
    let [read, search, web_search, mcp] = kinds.map(|kind| guard.is_aimed_at(&kind));
    [read, search, web_search, mcp, guard.follows_up()]
}

/// The hooks and rules in Claude Code's settings files, if that is the agent. It takes up a change only after about a
/// second, so a kept one could run the next turn under the old ones.
fn claude_guards(backend: &SubprocessBackend, spec: &SessionSpec) -> Vec<Value> {
    let is_over_acp =
        backend.command.iter().any(|word| word.to_string_lossy().contains("claude-agent-acp"));
    if backend.dialect.name() != "claude" && !is_over_acp {
        return Vec::new();
    }
    let folder = |name| backend.environment.get(name).map(PathBuf::from);
    let users = folder("CLAUDE_CONFIG_DIR").or_else(|| Some(folder("HOME")?.join(".claude")));
    let projects =
        ["settings.json", "settings.local.json"].map(|name| spec.cwd.join(".claude").join(name));
    let guards_in = |file: PathBuf| {
        // A broken file is the workspace's to report. Here it only has to differ from a sound one.
        let settings: Value = moorline_config::read_json(&file).ok().flatten().unwrap_or_default();
        let permissions = &settings["permissions"];
        json!([
            settings["hooks"],
            settings["disableAllHooks"],
            permissions["ask"],
            permissions["deny"]
        ])
    };
    users
        .map(|folder| folder.join("settings.json"))
        .into_iter()
        .chain(projects)
        .map(guards_in)
        .collect()
}
