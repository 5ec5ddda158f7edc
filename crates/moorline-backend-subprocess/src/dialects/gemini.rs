//! Gemini CLI: headless for one turn, and over ACP where a session needs approvals or more turns.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use moorline_backend::{
    BackendError, Feature, Features, SystemPrompt, ToolCall, ToolOutput, Trouble, TurnResult,
    Usage, UserMessage,
};
use serde_json::{Value, json};

use super::{Fields, denies, not_a_command};
use crate::{
    dialect::{Dialect, Effect, Launch, Outbox, Program, Protocol, Report, failure},
    launch::cannot_write,
};

const EDITS: &[&str] = &["write_file", "replace"];
const COMMANDS: &[&str] = &["run_shell_command"];
#[rustfmt::skip]
const READS: &[&str] = &[
    "read_file", "read_many_files", "list_directory", "glob", "grep_search", "update_topic", "write_todos",
];
const EXIT_NO_AUTH: i32 = 41;
const EXIT_BAD_INPUT: i32 = 42;

/// Gemini CLI. Approvals and streaming sessions need the `acp` feature.
#[derive(Clone, Copy, Debug)]
pub struct Gemini;

impl Dialect for Gemini {
    fn name(&self) -> &str {
        "gemini"
    }

    fn features(&self) -> Features {
        use Feature::*;
        let headless = Features::of([Model, Capability, AppendSystemPrompt, ReplaceSystemPrompt]);
        if cfg!(feature = "acp") { headless.with(Streaming).with(Approvals) } else { headless }
    }

    #[rustfmt::skip]
    fn program(&self) -> Program {
        Program::new(&["gemini"], "install it with `npm install -g @google/gemini-cli`")
            .oldest([0, 72, 0])
            .variables(&["GEMINI_API_KEY", "GEMINI_MODEL", "GEMINI_CLI_HOME", "GOOGLE_*"])
    }

    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
        let (spec, own_folder) = (launch.spec(), own_folder(launch));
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
        set_up(launch, json!({"tools": {"exclude": removed.concat()}}), memory)?;
        launch.args(spec.model.iter().map(|model| format!("--model={model}")));

        #[cfg(feature = "acp")]
        if spec.mode == moorline_backend::SessionMode::Streaming
            || spec.approval == moorline_backend::ApprovalMode::Prompt
        {
            launch.args(["--acp", "--approval-mode=default"]);
            return Ok(Box::new(super::acp::Client::new(launch, None)?));
        }

        launch.args(["--output-format=stream-json"]);
        write_before_exit(launch)?;
        // Headless, a tool that would have to ask is not offered.
        match (denies(launch, Effect::Unknown), no_edits, no_commands) {
            (false, ..) => launch.args(["--approval-mode=yolo"]),
            (true, false, _) => launch.args(["--approval-mode=auto_edit"]),
            (true, true, false) => {
                launch.args(["--approval-mode=default", "--allowed-tools=run_shell_command"]);
            }
            (true, true, true) => launch.args(["--approval-mode=default"]),
        }
        let mut headless = Headless { resumes: launch.resume().is_some(), ..Headless::default() };
        match launch.resume() {
            Some(resume) if resume.fork => {
                match own_folder.and_then(|folder| find_transcript(&folder, &resume.transcript)) {
                    Some(file) => launch.args(["--session-file".into(), file]),
                    None => headless.cannot_fork = true,
                }
            }
            resume => launch.args(resume.map(|resume| format!("--resume={}", resume.transcript))),
        }
        Ok(Box::new(headless))
    }
}

/// It exits without waiting for a full pipe, which loses the end of a long answer and the result after it. So Node is
/// made to block on stdout, in that process alone.
fn write_before_exit(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    let options =
        launch.variable("NODE_OPTIONS").unwrap_or_default().to_string_lossy().into_owned();
    let script = format!(
        "process.stdout._handle?.setBlocking?.(true); process.env.NODE_OPTIONS = {};",
        json!(options)
    );
    let file = launch.file("blocking.cjs", &script)?;
    launch.env("NODE_OPTIONS", format!("{options} --require {}", json!(file.to_string_lossy())));
    Ok(())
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
    let read = |name| real.as_ref().and_then(|real| fs::read_to_string(real.join(name)).ok());
    let mut settings = match real.as_ref().map(|real| real.join("settings.json")) {
        Some(file) => moorline_config::read_json(&file)
            .map_err(|error| BackendError::unavailable(Trouble::Provider, error.to_string()))?
            .unwrap_or_default(),
        None => Value::Null,
    };
    if let Some(url) = launch.base_url() {
        launch.env("GOOGLE_GEMINI_BASE_URL", url.strip_suffix("/v1beta").unwrap_or(url));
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
    let Some(real) = real.filter(|real| fs::create_dir_all(real.join("tmp")).is_ok()) else {
        return Ok(());
    };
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
    let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    entries(folder.join("tmp"))
        .flat_map(|project| entries(project.path().join("chats")))
        .filter(|file| file.file_name().to_string_lossy().ends_with(&ending))
        .max_by_key(|file| file.metadata().map(|metadata| metadata.len()).ok())
        .map(|file| file.path())
}

#[derive(Default)]
pub(super) struct Headless {
    resumes: bool,
    cannot_fork: bool,
    last_error: String,
    /// A failed turn's message and usage, until the exit code tells its HTTP status.
    failed: Option<(String, Usage)>,
}

impl Protocol for Headless {
    fn open(&mut self, out: &mut Outbox) {
        if self.cannot_fork {
            out.report(Report::TranscriptMissing);
        }
    }

    fn prompt(&mut self, message: &UserMessage, out: &mut Outbox) {
        out.send_last(&not_a_command(&message.text));
    }

    fn receive(&mut self, line: &Value, out: &mut Outbox) {
        let id = line["tool_id"].text();
        match line["type"].text() {
            "init" => out.report(Report::Ready {
                transcript: line["session_id"].owned(),
                model: line["model"].owned(),
            }),
            "message" if line["role"] == "assistant" => {
                out.report(Report::Delta(line["content"].text().into()));
            }
            "tool_use" => {
                let name = line["tool_name"].text();
                let effects =
                    [(READS, Effect::Read), (EDITS, Effect::Edit), (COMMANDS, Effect::Execute)];
                let effect = effects.into_iter().find(|(tools, _)| tools.contains(&name));
                let call = ToolCall::new(id, name, line["parameters"].clone());
                out.report(Report::Call(
                    call,
                    effect.map_or(Effect::Unknown, |(_, effect)| effect),
                ));
                out.report(Report::Started(id.into()));
            }
            "tool_result" => {
                let text = line["error"]["message"].as_str().unwrap_or(line["output"].text());
                let output = match (line["status"].text(), line["error"]["type"].text()) {
                    ("success", _) => ToolOutput::ok(text),
                    (_, "policy_violation") => ToolOutput::denied(text),
                    _ => ToolOutput::error(text),
                };
                out.report(Report::Finished(id.into(), output));
            }
            "error" => self.last_error = line["message"].text().into(),
            "result" => {
                let stats = &line["stats"];
                let (input, cached) = (stats["input_tokens"].count(), stats["cached"].count());
                // Thinking shows only in the total.
                let output = stats["total_tokens"].count().saturating_sub(input);
                let usage = Usage::new(
                    input.saturating_sub(cached),
                    output.max(stats["output_tokens"].count()),
                )
                .with_cache(cached, 0);
                if line["status"] == "success" {
                    out.report(Report::Spent(usage));
                    return out.report(Report::Done(TurnResult::answer("")));
                }
                let message = line["error"]["message"].as_str().unwrap_or(&self.last_error);
                self.failed = Some((message.to_owned(), usage));
                out.report(Report::Exiting);
            }
            _ => {}
        }
    }

    fn exited(&mut self, code: Option<i32>, stderr: &str, out: &mut Outbox) {
        match (self.failed.take(), code) {
            (Some((message, usage)), code) => {
                // It exits with the HTTP status modulo 256. SIGTERM's 143 lies just below.
                let status =
                    code.and_then(|code| u64::try_from(code).ok()).filter(|&code| code >= 144);
                out.report(Report::Spent(usage));
                out.report(Report::Done(failure(status.map(|code| code + 256), &message)));
            }
            (None, Some(EXIT_BAD_INPUT)) if self.resumes => out.report(Report::TranscriptMissing),
            (None, Some(EXIT_NO_AUTH)) => {
                out.report(Report::Done(TurnResult::troubled(Trouble::Auth, stderr.trim())));
            }
            _ => {}
        }
    }
}
