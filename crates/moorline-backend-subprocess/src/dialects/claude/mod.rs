//! Claude Code, over `stream-json` in both directions.

mod stream_json;

use std::path::Path;

use moorline_backend::{BackendError, Feature, Features, SessionMode, SystemPrompt};
use serde_json::{Value, json};

pub(super) use self::stream_json::StreamJson;
use super::denies;
use crate::{
    backend::is_on,
    dialect::{Dialect, Effect, Launch, Program, Protocol, ToolServer},
    relay::ANTHROPIC,
};

const EDITS: &[&str] = &["Edit", "Write", "NotebookEdit"];
const COMMANDS: &[&str] = &["Bash", "PowerShell", "Monitor"];
/// Tools that change the repository or start work without asking.
const UNGUARDED: &[&str] = &["EnterWorktree", "ExitWorktree", "CronCreate", "Workflow"];
/// What sends it to a cloud's models instead, and what it then needs to sign in there.
#[rustfmt::skip]
pub(super) const CLOUDS: &[(&str, &[&str])] = &[
    (BEDROCK, &["AWS_*", "CLAUDE_CODE_SKIP_BEDROCK_AUTH"]),
    (VERTEX, &["CLOUD_ML_REGION", "VERTEX_REGION_*", "GOOGLE_*", "GCLOUD_PROJECT", "CLOUDSDK_CONFIG", "CLAUDE_CODE_SKIP_VERTEX_AUTH"]),
    (FOUNDRY, &["AZURE_CLIENT_*", "AZURE_TENANT_ID", "CLAUDE_CODE_SKIP_FOUNDRY_AUTH"]),
];
const BEDROCK: &str = "CLAUDE_CODE_USE_BEDROCK";
const VERTEX: &str = "CLAUDE_CODE_USE_VERTEX";
const FOUNDRY: &str = "CLAUDE_CODE_USE_FOUNDRY";
const MANAGED_SETTINGS: &str = "/etc/claude-code/managed-settings.json";
/// Linux refuses an argument of 128 KiB.
const MAX_ARGUMENT_BYTES: usize = 100_000;

/// Claude Code.
#[derive(Clone, Copy, Debug)]
pub struct Claude;

impl Dialect for Claude {
    fn name(&self) -> &str {
        "claude"
    }

    fn features(&self) -> Features {
        use Feature::*;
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

    fn answer_tool(&self) -> Option<&str> {
        Some("StructuredOutput")
    }

    #[rustfmt::skip]
    fn program(&self) -> Program {
        Program::new(&["claude"], "install it with `npm install -g @anthropic-ai/claude-code`")
            .oldest([2, 1, 0])
            .variables(&[
                "ANTHROPIC_*", "CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_MAX_*",
                "CLAUDE_CODE_DISABLE_*",
            ])
            .switches(CLOUDS)
            .provider(&["api.anthropic.com", "platform.claude.com", "claude.ai"], "ANTHROPIC_BASE_URL")
    }

    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
        let spec = launch.spec();
        launch.args([
            "-p",
            "--verbose",
            "--output-format=stream-json",
            "--input-format=stream-json",
        ]);
        launch.args(["--include-partial-messages", "--replay-user-messages"]);
        // Answering each request ourselves also works as root, where skipping permissions is refused.
        launch.args(["--permission-prompt-tool", "stdio"]);

        // `ask` outranks any `allow` in the user's or the repository's settings, and this `env` outranks theirs.
        let ask = match spec.guard {
            Some(_) => vec!["*"],
            None => [EDITS, COMMANDS, &["WebFetch", "WebSearch", "mcp__*"]].concat(),
        };
        let mut settings = json!({"permissions": {"defaultMode": "default", "ask": ask}});
        relay(launch)?;
        point_at_endpoint(launch);
        if let Some(url) = launch.endpoint() {
            settings["env"] =
                json!({"ANTHROPIC_BASE_URL": url, BEDROCK: "0", VERTEX: "0", FOUNDRY: "0"});
        }
        if let Some(gateway) = &launch.gateway {
            settings["env"]["ANTHROPIC_API_KEY"] = gateway.token().into();
            settings["env"]["ANTHROPIC_AUTH_TOKEN"] = "".into();
        }
        // In a file, since other users can see a command line.
        let file = launch.file("settings.json", &settings.to_string())?;
        launch.args(["--settings".as_ref(), file.as_os_str()]);
        keep_state(launch)?;

        if let Some(ToolServer { name, command, args }) = launch.tool_server()? {
            let server = json!({"command": command, "args": args, "alwaysLoad": true});
            launch.args([format!("--mcp-config={}", json!({"mcpServers": {name: server}}))]);
        }

        let mut removed = Vec::from_iter((!spec.questions).then_some("AskUserQuestion"));
        for (effect, tools) in
            [(Effect::Edit, EDITS), (Effect::Execute, COMMANDS), (Effect::Unknown, UNGUARDED)]
        {
            removed.extend(tools.iter().filter(|_| denies(launch, effect)));
        }
        if !removed.is_empty() {
            launch.args([format!("--disallowedTools={}", removed.join(","))]);
        }

        launch.args(spec.model.iter().map(|model| format!("--model={model}")));
        launch.args(spec.effort.iter().map(|effort| format!("--effort={effort}")));
        if let Some(prompt) = &spec.system_prompt {
            let (flag, text) = match prompt {
                SystemPrompt::Append(text) => ("--append-system-prompt-file", text),
                SystemPrompt::Replace(text) => ("--system-prompt-file", text),
            };
            let file = launch.file("system-prompt.md", text)?;
            launch.args([flag.as_ref(), file.as_os_str()]);
        }
        // It becomes a tool's parameters, so it must describe an object.
        let schema =
            spec.output_schema.iter().find(|it| it["type"] == "object" && is_in_draft_7(it));
        if let Some(schema) =
            schema.map(Value::to_string).filter(|it| it.len() < MAX_ARGUMENT_BYTES)
        {
            launch.args([format!("--json-schema={schema}")]);
            launch.schema_is_native();
        }
        if spec.mode == SessionMode::Streaming {
            // A background task that ends would open a turn that nobody asked for.
            launch.env("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1");
        }
        let mut protocol = StreamJson::default();
        protocol.reads_ask = spec.guard.is_some();
        protocol.follows_shell =
            spec.guard.is_some() || spec.approval == moorline_backend::ApprovalMode::Prompt;
        protocol.follows_up = spec.guard.as_ref().is_some_and(|guard| guard.follows_up());
        if let Some(resume) = launch.resume() {
            launch.args([format!("--resume={}", resume.transcript)]);
            launch.args(resume.fork.then_some("--fork-session"));
            let end = resume.state["last_message"].as_str().filter(|_| resume.has_grown);
            launch.args(end.map(|message| format!("--resume-session-at={message}")));
            // Otherwise the system prompt that the conversation began with is used again.
            launch.args(spec.system_prompt.as_ref().map(|_| "--system-prompt-snapshot=off"));
            protocol.total_cost = resume.state["total_cost_usd"].as_f64().unwrap_or_default();
        }
        Ok(Box::new(protocol))
    }
}

pub(super) fn keep_state(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    launch.keep(launch.folder("CLAUDE_CONFIG_DIR", ".claude"));
    launch.entrust(launch.variable("HOME").map(|home| Path::new(home).join(".claude.json")));
    for (switch, variable, usual) in [
        (BEDROCK, "AWS_SHARED_CREDENTIALS_FILE", ".aws"),
        (VERTEX, "CLOUDSDK_CONFIG", ".config/gcloud"),
        (FOUNDRY, "AZURE_CONFIG_DIR", ".azure"),
    ] {
        if launch.variable(switch).is_some_and(is_on) {
            launch.entrust(launch.folder(variable, usual));
        }
    }
    if launch.is_confined() {
        // For its commands' files it ignores `TMPDIR`.
        let folder = launch.own_temp_folder()?;
        launch.env("CLAUDE_CODE_TMPDIR", folder);
    }
    Ok(())
}

/// Starts the gateway, unless Claude Code would choose its own endpoint, by a cloud switch or in its settings. The
/// gateway could not then know where to send the requests.
pub(super) fn relay(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    let has_endpoint = launch.base_url().is_some();
    if !has_endpoint && CLOUDS.iter().any(|(switch, _)| launch.variable(switch).is_some_and(is_on))
    {
        launch.do_without_relay(&[ANTHROPIC], "it uses a cloud's models");
    } else if !(has_endpoint && launch.backend.api_key.is_some())
        && settings_name_a_provider(launch)
    {
        launch.do_without_relay(&[ANTHROPIC], "Claude Code's settings name an endpoint or a key");
    } else {
        launch.relay(&[ANTHROPIC])?;
    }
    Ok(())
}

fn settings_name_a_provider(launch: &Launch<'_>) -> bool {
    let users =
        launch.folder("CLAUDE_CONFIG_DIR", ".claude").map(|folder| folder.join("settings.json"));
    let projects = launch.spec().cwd.ancestors().flat_map(|folder| {
        ["settings.json", "settings.local.json"].map(|name| folder.join(".claude").join(name))
    });
    let mut files = users.into_iter().chain(projects).chain([MANAGED_SETTINGS.into()]);
    files.any(|file| {
        let settings = moorline_config::read_json::<Value>(file).ok().flatten().unwrap_or_default();
        let names = [
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_AUTH_TOKEN",
            BEDROCK,
            VERTEX,
            FOUNDRY,
        ];
        !settings["apiKeyHelper"].is_null()
            || names.iter().any(|name| !settings["env"][name].is_null())
    })
}

pub(super) fn point_at_endpoint(launch: &mut Launch<'_>) {
    if launch.api_key_in("ANTHROPIC_API_KEY") {
        launch.env_remove("ANTHROPIC_AUTH_TOKEN");
        launch.env_remove("CLAUDE_CODE_OAUTH_TOKEN");
    }
    if let Some(url) = launch.endpoint() {
        launch.env("ANTHROPIC_BASE_URL", url);
    }
    if launch.base_url().is_some() {
        launch.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
        for (switch, _) in CLOUDS {
            launch.env_remove(switch);
        }
    }
    if let Some(retries) = launch.max_retries() {
        launch.env("CLAUDE_CODE_MAX_RETRIES", retries.to_string());
    }
}

/// Whether the schema uses no keyword newer than draft 7. Claude Code refuses to start with one that does, such as the
/// schema of a tuple.
fn is_in_draft_7(schema: &Value) -> bool {
    let text = schema.to_string();
    let later = [
        "prefixItems",
        "unevaluatedProperties",
        "unevaluatedItems",
        "dependentRequired",
        "dependentSchemas",
    ];
    !later.iter().any(|keyword| text.contains(&format!("\"{keyword}\":")))
}
