//! Codex, over its app server.

mod calls;
pub(super) mod endpoint;
mod hooks;
mod server;

use moorline_backend::{Action, BackendError, Capability, Feature, Features, SystemPrompt};
use serde_json::{Value, json};

use self::hooks::Hooks;
pub(super) use self::server::AppServer;
use super::{Fields, denies};
use crate::dialect::{Dialect, Effect, Launch, Program, Protocol, ToolServer, Verdict};

/// The folders that its sandbox makes as mount points, and leaves behind when a command is stopped.
const PLACEHOLDERS: [&str; 4] = [".git", ".codex", ".aws", ".agents"];

const MAX_REMEMBERED_CALLS: usize = 256;

/// Codex.
#[derive(Clone, Copy, Debug)]
pub struct Codex;

impl Dialect for Codex {
    fn name(&self) -> &str {
        "codex"
    }

    fn features(&self) -> Features {
        use Feature::{Capability, *};
        Features::of([Streaming, Steering, Approvals, Model, Effort, Capability, Images, Guard])
            .with(AddedTools)
            .with(Questions)
            .with(AppendSystemPrompt)
            .with(ReplaceSystemPrompt)
    }

    fn reports_every_call(&self) -> bool {
        true
    }

    fn has_question_tool(&self) -> bool {
        true
    }

    fn program(&self) -> Program {
        Program::new(&["codex"], "install it with `npm install -g @openai/codex`")
            .oldest([0, 177, 0])
            .variables(&["OPENAI_*", "CODEX_HOME", "CODEX_API_KEY"])
            .provider(&["api.openai.com", "auth.openai.com", "chatgpt.com"], "OPENAI_BASE_URL")
    }

    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
        let spec = launch.spec();
        launch.args(["app-server"]);
        endpoint::relay(launch)?;
        let (our_provider, mut settings) = endpoint::settings(launch);
        settings.extend(endpoint::bypass_proxy(launch));
        for (key, value) in settings {
            configure(launch, &key, value);
        }
        let (no_edits, no_commands) =
            (denies(launch, Effect::Edit), denies(launch, Effect::Execute));
        let allows = |effect| launch.verdict(effect) == Verdict::Allow;
        // Codex reads files with commands, so a reader may run them, in a sandbox that it cannot ask to leave.
        let is_reader = spec.capability == Capability::ReadOnly && launch.shell();
        let never_asks = is_reader || (allows(Effect::Edit) && allows(Effect::Execute));
        let allows_mcp = never_asks && allows(Effect::Unknown);
        let only_reads = no_edits && no_commands;
        let sandbox = match (only_reads, launch.agent_sandbox()) {
            // Its own sandbox cannot be made inside ours, which takes its place.
            _ if launch.is_confined() => "danger-full-access",
            (true, _) => "read-only",
            (false, true) => "workspace-write",
            (false, false) => "danger-full-access",
        };
        launch.needs.only_reads = only_reads;
        if is_reader && launch.is_confined() && !launch.has_limited_network() {
            let why =
                "a read-only codex runs commands, so a sandbox around it must close the network";
            return Err(BackendError::Invalid(why.into()));
        }
        configure(launch, "sandbox_workspace_write.exclude_slash_tmp", true);
        configure(launch, "sandbox_workspace_write.network_access", true);
        // Its commands then get a TMPDIR that is removed afterwards, placeholders and all.
        launch.own_temp_folder()?;
        keep_state(launch);
        let hooks = Hooks::install(launch, is_reader)?;
        if let Some(ToolServer { name, command, args }) = launch.tool_server()? {
            for (key, value) in [
                ("command", json!(command)),
                ("args", json!(args)),
                ("required", json!(true)),
                ("default_tools_approval_mode", json!("approve")),
                ("tool_timeout_sec", json!(hooks::TIMEOUT_S)),
            ] {
                configure(launch, &format!("mcp_servers.{name}.{key}"), value);
            }
        }
        if spec.questions {
            configure(launch, "features.default_mode_request_user_input", true);
        }
        // Its provider does the searching, so there is nothing to wait before.
        if launch.is_guarded(&Action::fetch(None)) {
            configure(launch, "web_search", "disabled");
        }
        let was_cut_off = spec.history.open_turn().is_some();
        for folder in PLACEHOLDERS.map(|name| spec.cwd.join(name)) {
            if was_cut_off || !folder.exists() {
                launch.remove_if_left_empty(folder);
            }
        }

        let mut thread = json!({
            "sandbox": sandbox,
            "approvalPolicy": if never_asks { "never" } else { "untrusted" },
            "approvalsReviewer": "user",
            "model": spec.model,
            "cwd": std::path::absolute(&spec.cwd).ok().as_deref().and_then(|cwd| cwd.to_str()),
        });
        match &spec.system_prompt {
            Some(SystemPrompt::Append(text)) => thread["developerInstructions"] = json!(text),
            Some(SystemPrompt::Replace(text)) => thread["baseInstructions"] = json!(text),
            None => {}
        }
        let mut server = AppServer::default();
        (server.our_provider, server.hooks) = (our_provider, hooks);
        server.takes_questions = spec.questions;
        (server.never_asks, server.allows_mcp) = (never_asks, allows_mcp);
        if let Some(resume) = launch.resume() {
            server.reopen = Some(if resume.fork { "thread/fork" } else { "thread/resume" });
            server.total = resume.state["total"].clone();
            thread["threadId"] = json!(resume.transcript);
            if resume.has_grown {
                thread["lastTurnId"] = resume.state["last_turn"].clone();
            }
            thread["excludeTurns"] = true.into();
        } else {
            // These say when the model made each call. A thread that is opened again cannot have them.
            thread["experimentalRawEvents"] = true.into();
        }
        let schema = spec.output_schema.iter().find(|it| it["type"] == "object" && is_strict(it));
        if schema.is_some() {
            launch.schema_is_native();
        }
        server.thread_params = thread;
        server.turn_params = json!({"effort": spec.effort, "outputSchema": schema});
        Ok(Box::new(server))
    }
}

pub(super) fn keep_state(launch: &mut Launch<'_>) {
    launch.keep(launch.folder("CODEX_HOME", ".codex"));
}

/// Overrides one of Codex's settings. It reads the value as TOML, in which JSON's strings, numbers and booleans are
/// valid too.
fn configure(launch: &mut Launch<'_>, key: &str, value: impl Into<Value>) {
    launch.args(["-c".to_owned(), format!("{key}={}", value.into())]);
}

/// Codex sends a schema as strict, and providers refuse a strict one with an open or optional property.
fn is_strict(schema: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return schema.items().iter().all(is_strict) };
    let mut properties = schema["properties"].as_object().into_iter().flatten();
    let is_closed = schema["additionalProperties"] == false
        && properties.all(|(name, _)| schema["required"].items().contains(&json!(name)));
    (schema["type"] != "object" || is_closed) && keywords.values().all(is_strict)
}
