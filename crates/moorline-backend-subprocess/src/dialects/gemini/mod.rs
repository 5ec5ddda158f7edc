//! Gemini CLI: headless for one turn, and over ACP where a session needs more turns, or approvals with its hooks off.

mod headless;
mod keeping;

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use moorline_backend::{ApprovalMode, BackendError, Feature, Features, SystemPrompt, Trouble};
use serde_json::{Value, json};

pub(super) use self::headless::Headless;
use super::denies;
use crate::{
    backend::is_on,
    dialect::{Dialect, Effect, Launch, Program, Protocol, ToolServer},
    launch::cannot_write,
    relay::GOOGLE,
};

const EDITS: &[&str] = &["write_file", "replace"];
const COMMANDS: &[&str] = &["run_shell_command"];
/// The longest that Node can wait.
const HOOK_TIMEOUT_MS: i32 = i32::MAX;

/// Gemini CLI. Streaming sessions need the `acp` feature.
#[derive(Clone, Copy, Debug)]
pub struct Gemini;

impl Dialect for Gemini {
    fn name(&self) -> &str {
        "gemini"
    }

    fn features(&self) -> Features {
        use Feature::*;
        let headless = Features::of([
            Model,
            Capability,
            Guard,
            Approvals,
            AddedTools,
            Questions,
            AppendSystemPrompt,
            ReplaceSystemPrompt,
        ]);
        if cfg!(feature = "acp") { headless.with(Streaming) } else { headless }
    }

    fn reports_every_call(&self) -> bool {
        true
    }

    #[rustfmt::skip]
    fn program(&self) -> Program {
        Program::new(&["gemini"], "install it with `npm install -g @google/gemini-cli`")
            .oldest([0, 72, 0])
            .variables(&["GEMINI_API_KEY", "GEMINI_MODEL", "GEMINI_CLI_HOME", "GOOGLE_*"])
            .provider(&["generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", "oauth2.googleapis.com"], "GOOGLE_GEMINI_BASE_URL")
    }

    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
        let (spec, own_folder) = (launch.spec(), own_folder(launch));
        keep_state(launch);
        relay(launch)?;
        let (no_edits, no_commands) =
            (denies(launch, Effect::Edit), denies(launch, Effect::Execute));
        let removed =
            [if no_edits { EDITS } else { &[] }, if no_commands { COMMANDS } else { &[] }];
        let mut memory = "";
        match &spec.system_prompt {
            Some(SystemPrompt::Append(text)) => memory = text,
            Some(SystemPrompt::Replace(text)) => {
                let file = launch.file("system.md", text)?;
                launch.env("GEMINI_SYSTEM_MD", file);
            }
            None => {}
        }
        let mut settings = json!({"tools": {"exclude": removed.concat()}});
        if let Some(server) = launch.tool_server()? {
            settings["mcpServers"] = tool_server_settings(&server);
        }
        launch.args(spec.model.iter().map(|model| format!("--model={model}")));

        #[cfg(feature = "acp")]
        if spec.mode == moorline_backend::SessionMode::Streaming
            || (spec.approval == ApprovalMode::Prompt && has_hooks_off(launch))
        {
            set_up(launch, settings, memory)?;
            launch.args(["--acp", "--approval-mode=default"]);
            return Ok(Box::new(super::acp::AcpClient::new(launch, None)?));
        }

        let needs_hooks = spec.guard.is_some() || spec.approval == ApprovalMode::Prompt;
        if needs_hooks && has_hooks_off(launch) {
            return Err(cannot_be_guarded());
        }
        // The first of these shows whether hooks run at all, since an administrator too can turn them off.
        let hook = json!({"type": "command", "name": "moorline", "command": launch.hook()?, "timeout": HOOK_TIMEOUT_MS});
        settings["hooks"] = json!({"SessionStart": [{"hooks": [hook]}], "BeforeTool": [{"hooks": [hook]}], "AfterTool": [{"hooks": [hook]}]});
        set_up(launch, settings, memory)?;
        launch.args(["--output-format=stream-json"]);
        preload(launch)?;
        // Headless, a tool that would have to ask is not offered.
        match (denies(launch, Effect::Unknown), no_edits, no_commands) {
            (false, ..) => launch.args(["--approval-mode=yolo"]),
            (true, false, _) => launch.args(["--approval-mode=auto_edit"]),
            (true, true, false) => {
                launch.args(["--approval-mode=default", "--allowed-tools=run_shell_command"]);
            }
            (true, true, true) => launch.args(["--approval-mode=default"]),
        }
        let mut headless = Headless::default();
        headless.resumes = launch.resume().is_some();
        headless.needs_hooks = needs_hooks;
        match launch.resume() {
            Some(resume) if resume.fork => {
                match own_folder.and_then(|folder| find_transcript(&folder, &resume.transcript)) {
                    Some(file) if resume.has_grown => {
                        let copy = keeping::copy_up_to(launch, &file, &resume.state)?;
                        launch.args(["--session-file".into(), copy]);
                    }
                    Some(file) => launch.args(["--session-file".into(), file]),
                    None => headless.cannot_fork = true,
                }
            }
            resume => launch.args(resume.map(|resume| format!("--resume={}", resume.transcript))),
        }
        Ok(Box::new(headless))
    }
}

/// The settings for the host's MCP server. It is marked as trusted, since its calls are judged when they arrive there.
fn tool_server_settings(ToolServer { name, command, args }: &ToolServer) -> Value {
    json!({*name: {"command": command, "args": args, "trust": true, "timeout": HOOK_TIMEOUT_MS}})
}

/// Has Node load `preload.cjs`, in that process alone.
fn preload(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    let options =
        launch.variable("NODE_OPTIONS").unwrap_or_default().to_string_lossy().into_owned();
    let settings = json!({"nodeOptions": options, "prompts": keeping::set_up(launch)?});
    let script = format!("{}exports.setUp({settings});\n", include_str!("preload.cjs"));
    let file = launch.file("preload.cjs", &script)?;
    launch.env("NODE_OPTIONS", format!("{options} --require {}", json!(file.to_string_lossy())));
    Ok(())
}

fn cannot_be_guarded() -> BackendError {
    BackendError::Invalid("gemini has its hooks turned off, so its calls cannot be guarded".into())
}

fn has_hooks_off(launch: &Launch<'_>) -> bool {
    own_settings(launch).any(|settings| settings["hooksConfig"]["enabled"] == false)
}

/// The administrator's, the user's and the project's.
fn own_settings(launch: &Launch<'_>) -> impl Iterator<Item = Value> {
    let folders = [
        Some("/etc/gemini-cli".into()),
        own_folder(launch),
        Some(launch.spec().cwd.join(".gemini")),
    ];
    let read = |folder: PathBuf| moorline_config::read_json(folder.join("settings.json")).ok()?;
    folders.into_iter().flatten().filter_map(read)
}

/// Starts the gateway, unless Gemini CLI is set to sign in another way, when it would ignore a key in the environment.
pub(super) fn relay(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    let is_other_way = |settings: Value| {
        settings["security"]["auth"]["selectedType"]
            .as_str()
            .is_some_and(|way| way != "gemini-api-key")
    };
    let switches = ["GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_GCA"];
    let signs_in_otherwise = own_settings(launch).any(is_other_way)
        || switches.iter().any(|switch| launch.variable(switch).is_some_and(is_on));
    if signs_in_otherwise && !launch.is_given_a_provider() {
        launch.do_without_relay(&[GOOGLE], "Gemini CLI is set to sign in another way");
        return Ok(());
    }
    launch.relay(&[GOOGLE])
}

pub(super) fn keep_state(launch: &mut Launch<'_>) {
    launch.keep(own_folder(launch));
    if launch.variable("GOOGLE_GENAI_USE_VERTEXAI").is_some_and(is_on) {
        launch.entrust(launch.folder("CLOUDSDK_CONFIG", ".config/gcloud"));
    }
}

fn own_folder(launch: &Launch<'_>) -> Option<PathBuf> {
    let home = launch.variable("GEMINI_CLI_HOME").or(launch.variable("HOME"))?;
    Some(Path::new(home).join(".gemini"))
}

/// Gemini CLI takes most settings only from its home folder. So it gets a scratch one, with the user's settings under
/// ours, and links to all else in the real one, its transcripts included.
pub(super) fn set_up(
    launch: &mut Launch<'_>,
    mut ours: Value,
    memory: &str,
) -> Result<(), BackendError> {
    // It refuses to run headless in a folder that it does not trust.
    launch.env("GEMINI_CLI_TRUST_WORKSPACE", "true");
    launch.env("GEMINI_CLI_NO_RELAUNCH", "true");
    if launch.api_key_in("GEMINI_API_KEY") {
        ours["security"]["auth"]["selectedType"] = "gemini-api-key".into();
    }
    if let Some(retries) = launch.max_retries() {
        ours["general"]["maxAttempts"] = retries.saturating_add(1).into();
    }
    let real = own_folder(launch);
    let read = |name| {
        let text = moorline_config::read_text(real.as_ref()?.join(name));
        text.inspect_err(|error| tracing::warn!(%error, "a file of the agent's is left out"))
            .ok()?
    };
    let mut settings = match real.as_ref().map(|real| real.join("settings.json")) {
        Some(file) => moorline_config::read_json(&file)
            .map_err(|error| BackendError::unavailable(Trouble::Provider, error.to_string()))?
            .unwrap_or_default(),
        None => Value::Null,
    };
    if let Some(url) = launch.endpoint() {
        launch.env("GOOGLE_GEMINI_BASE_URL", url.strip_suffix("/v1beta").unwrap_or(&url));
    }
    if launch.base_url().is_some() {
        ours["privacy"]["usageStatisticsEnabled"] = false.into();
        ours["telemetry"]["enabled"] = false.into();
        ours["general"]["enableAutoUpdate"] = false.into();
        ours["general"]["enableAutoUpdateNotification"] = false.into();
        if settings["model"]["name"].is_null() {
            // Its default first asks a second model which one to use.
            ours["model"]["name"] = "pro".into();
        }
    }
    merge(&mut settings, ours);
    let memory = format!("{}\n\n{memory}", read("GEMINI.md").unwrap_or_default());

    let home = launch.scratch()?;
    let folder = home.join(".gemini");
    overlay(real.as_deref(), &folder, &settings, memory.trim()).map_err(cannot_write(&folder))?;
    launch.env("GEMINI_CLI_HOME", home);
    Ok(())
}

fn overlay(real: Option<&Path>, folder: &Path, settings: &Value, memory: &str) -> io::Result<()> {
    fs::create_dir(folder)?;
    fs::write(folder.join("settings.json"), settings.to_string())?;
    fs::write(folder.join("GEMINI.md"), memory)?;
    // Where nothing can be saved, later turns are rebuilt from the history.
    let Some(real) = real else { return Ok(()) };
    if let Err(error) = fs::create_dir_all(real.join("tmp")) {
        tracing::warn!(folder = ?real, %error, "the agent cannot save its transcript");
        return Ok(());
    }
    for entry in fs::read_dir(real)? {
        let entry = entry?;
        let link = folder.join(entry.file_name());
        if !link.exists() {
            symlink(entry.path(), link)?;
        }
    }
    Ok(())
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(over)) => base.extend(over),
        (base, over) => *base = over,
    }
}

/// Transcripts are `tmp/PROJECT/chats/session-TIME-ID.jsonl`, with the first eight characters of the id.
fn find_transcript(folder: &Path, id: &str) -> Option<PathBuf> {
    let ending = format!("-{}.jsonl", id.get(..8)?);
    let entries = |path: PathBuf| {
        let entries = fs::read_dir(&path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let failed = |error: &io::Error| tracing::trace!(?path, %error, "no transcripts here");
        entries.inspect_err(failed).unwrap_or_default().into_iter()
    };
    entries(folder.join("tmp"))
        .flat_map(|project| entries(project.path().join("chats")))
        .filter(|file| file.file_name().to_string_lossy().ends_with(&ending))
        .max_by_key(|file| file.metadata().map(|metadata| metadata.len()).ok())
        .map(|file| file.path())
}
