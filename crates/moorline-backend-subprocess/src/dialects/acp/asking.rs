//! Makes an ACP agent ask before its calls, for which the protocol has no one way.

use std::path::{Path, PathBuf};

use moorline_backend::{Action, BackendError};
use serde_json::{Value, json};

use crate::{
    dialect::{Effect, Launch, Verdict},
    dialects::Fields,
};

pub(super) const OPENCODE: &str = "OpenCode";
pub(super) const CLAUDE_AGENT: &str = "@agentclientprotocol/claude-agent-acp";
pub(super) const GEMINI: &str = "gemini-cli";
/// The session modes in which agents ask, the strictest first.
const MODES: [&str; 2] = ["read-only", "default"];

#[derive(Default)]
pub(super) struct PermissionSetup {
    /// Whether a guard, the capability or the approval mode could hold back any call.
    pub(super) is_needed: bool,
    guards_reading: bool,
    guards_mcp: bool,
    /// A file of opencode's with permissions that deny, which ours would replace.
    opencode_denies: Option<PathBuf>,
    /// The agent is known to ask before every call.
    pub(super) is_certain: bool,
    /// The command of a hook for claude-agent-acp, which alone is told where a `cd` has left its shell.
    hook: Option<String>,
    pub(super) shell_folder: Option<String>,
}

impl PermissionSetup {
    pub(super) fn of(launch: &Launch<'_>) -> Self {
        let is_needed = launch.spec().guard.is_some()
            || [Effect::Edit, Effect::Execute, Effect::Unknown]
                .iter()
                .any(|&it| launch.verdict(it) != Verdict::Allow);
        let guards_reading =
            [Action::read([""; 0]), Action::search([""; 0])].iter().any(|it| launch.is_guarded(it));
        Self {
            is_needed,
            guards_reading,
            guards_mcp: launch.is_guarded(&Action::mcp("server", "tool")),
            ..Self::default()
        }
    }

    pub(super) fn install_hook(&mut self, launch: &mut Launch<'_>) -> Result<(), BackendError> {
        self.hook = self.is_needed.then(|| launch.hook()).transpose()?;
        Ok(())
    }

    /// opencode takes these only from its environment, which comes before it says who it is.
    pub(super) fn set_up_opencode(&mut self, launch: &mut Launch<'_>) {
        let given = launch
            .variable("OPENCODE_CONFIG_CONTENT")
            .and_then(|text| serde_json::from_slice(text.as_encoded_bytes()).ok());
        let mut config = given.filter(Value::is_object).unwrap_or(json!({}));
        if let Some(url) = launch.base_url().and(launch.endpoint()) {
            // Else it goes to a hosted model of its own.
            let options = json!({"options": {"baseURL": format!("{url}/v1")}});
            config["enabled_providers"] = json!(["anthropic", "openai"]);
            config["provider"] = json!({"anthropic": options, "openai": options});
            launch.env("OPENCODE_DISABLE_MODELS_FETCH", "1");
            launch.env("OPENCODE_DISABLE_AUTOUPDATE", "1");
        }
        if self.is_needed {
            // It is to stop at a denial, so that its model hears the reason before it goes on.
            config["experimental"] = json!({"continue_loop_on_deny": false});
            // It never passes on a sub-agent's request for permission, which would then wait for ever.
            // The last two come before a call's own request, and do not say what the call does.
            let permissions = r#"{"*": "ask", "task": "deny", "external_directory": "allow", "doom_loop": "allow"}"#;
            launch.env("OPENCODE_PERMISSION", permissions);
            self.opencode_denies = opencode_files(launch).find(|file| {
                let config =
                    moorline_config::read_json::<Value>(file).ok().flatten().unwrap_or_default();
                config["permission"].to_string().contains(r#""deny""#)
            });
        }
        launch.env("OPENCODE_CONFIG_CONTENT", config.to_string());
    }

    /// Takes the name that the agent gives, and refuses an agent that cannot be made to ask as the guards need.
    pub(super) fn note_agent(&mut self, name: &str) -> Result<(), BackendError> {
        self.is_certain = self.is_needed && [OPENCODE, CLAUDE_AGENT].contains(&name);
        match &self.opencode_denies {
            Some(file) if name == OPENCODE => Err(BackendError::Invalid(format!(
                "opencode can be made to ask only by replacing the `permission` in {}; give its denials as rules instead",
                file.display()
            ))),
            _ if self.guards_reading && !self.is_certain => Err(BackendError::Invalid(
                "a rule or a hook guards reading, and this ACP agent reads without asking".into(),
            )),
            _ if self.guards_mcp && ![CLAUDE_AGENT, GEMINI].contains(&name) => Err(BackendError::Invalid(
                "a rule or a hook guards MCP tools, and this ACP agent does not say which calls are theirs".into(),
            )),
            _ => Ok(()),
        }
    }

    /// For the `_meta` of a request that opens a session. It outranks what claude-agent-acp's settings allow.
    pub(super) fn session_meta(&self) -> Option<Value> {
        let mut settings = json!({"permissions": {"ask": ["*"]}});
        if let Some(command) = &self.hook {
            let hook = json!({"type": "command", "command": command});
            settings["hooks"] = json!({"PreToolUse": [{"matcher": "Bash", "hooks": [hook]}]});
        }
        self.is_certain.then(|| json!({"claudeCode": {"options": {"settings": settings}}}))
    }

    /// The mode to change to, given the reply that opened a session.
    pub(super) fn mode(&self, session: &Value) -> Option<&'static str> {
        let offered = session["modes"]["availableModes"].items();
        let mode = MODES.into_iter().find(|&mode| offered.iter().any(|it| it["id"] == mode))?;
        let current = &session["modes"]["currentModeId"];
        // In that mode claude-agent-acp pays a second model to judge each call.
        let is_judged_by_model = current == "auto" && mode == "default";
        ((self.is_needed || is_judged_by_model) && current != mode).then_some(mode)
    }
}

fn opencode_files(launch: &Launch<'_>) -> impl Iterator<Item = PathBuf> {
    let in_home = launch.variable("HOME").map(|home| Path::new(home).join(".config"));
    let users = launch
        .variable("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .or(in_home)
        .map(|it| it.join("opencode"));
    let projects = launch
        .spec()
        .cwd
        .ancestors()
        .flat_map(|folder| [folder.to_owned(), folder.join(".opencode")]);
    users
        .into_iter()
        .chain(projects)
        .flat_map(|folder| ["opencode.json", "opencode.jsonc"].map(|name| folder.join(name)))
}
