//! The `shell`, `task_output` and `kill_task` tools.

use std::time::Duration;

use moorline_backend::{Capability, ToolCall, ToolEffect, ToolOutput};
use serde::Deserialize;
use serde_json::json;

use super::{Builtin, Reply, arguments, schema, text};
use crate::terminal::{Finished, ProcessEnd, Terminal};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) const SHELL: Builtin = Builtin {
    name: "shell",
    description: "Run a bash command. The folder and variables carry over to the next command; options such as \
                  `set -e` do not. There is no terminal and no input. Use `background` for servers and long jobs. \
                  Whatever still runs is stopped when the task ends.",
    parameters: || {
        let properties = json!({
            "command": {"type": "string"},
            "timeout_s": {"type": "number", "description": "Default: 120, or none in the background"},
            "background": {"type": "boolean", "description": "Return at once with a task id"},
        });
        schema(properties, &["command"])
    },
    effect: ToolEffect::Mutating,
    capability: Capability::Execute,
    available: |tool_context| tool_context.has_shell,
    run: |tool_context, call| Box::pin(shell(&tool_context.terminal, call)),
};

pub(super) const TASK_OUTPUT: Builtin = Builtin {
    name: "task_output",
    description: "Get the state of background tasks, and what they printed since you last asked.",
    parameters: || {
        let properties = json!({
            "task_ids": {"type": "array", "items": {"type": "string"}},
            "timeout_s": {"type": "number", "description": "First wait up to this long for them to end"},
        });
        schema(properties, &["task_ids"])
    },
    effect: ToolEffect::ReadOnly,
    run: |tool_context, call| text(task_output(&tool_context.terminal, call)),
    ..SHELL
};

pub(super) const KILL_TASK: Builtin = Builtin {
    name: "kill_task",
    description: "Stop a background task and everything that it started.",
    parameters: || schema(json!({"task_id": {"type": "string"}}), &["task_id"]),
    effect: ToolEffect::Idempotent,
    run: |tool_context, call| text(kill_task(&tool_context.terminal, call)),
    ..SHELL
};

/// Models write 0 for a field that they mean to leave out.
fn timeout(seconds: Option<f64>) -> Result<Option<Duration>, String> {
    let duration = seconds.filter(|&seconds| seconds != 0.0).map(Duration::try_from_secs_f64);
    duration.transpose().map_err(|_| "`timeout_s` must be a positive number of seconds".into())
}

async fn shell(terminal: &Terminal, call: &ToolCall) -> Reply<ToolOutput> {
    #[derive(Deserialize)]
    struct Arguments {
        command: String,
        timeout_s: Option<f64>,
        background: Option<bool>,
    }
    let Arguments { command, timeout_s, background } = arguments(call)?;
    if command.trim().is_empty() || command.contains('\0') {
        return Err("`command` is empty or holds a NUL character".to_owned().into());
    }
    let timeout = timeout(timeout_s)?;
    if background == Some(true) {
        let id = terminal.start_task(call.id.as_str(), &command, timeout).await?;
        return Ok(ToolOutput::ok(format!("started task {id}")));
    }
    let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
    let Finished { output, ending, killed_jobs } = terminal.run(&command, timeout).await?;
    let failed = ending != ProcessEnd::Exited(0);
    let code = if let ProcessEnd::Exited(code) = ending { Some(code) } else { None };
    let status = match ending {
        ProcessEnd::Exited(0) => output.is_empty().then(|| "no output".into()),
        ProcessEnd::TimedOut => Some(format!("timed out after {timeout:?} and was killed")),
        other => Some(other.to_string()),
    };
    let killed = (!killed_jobs.is_empty()).then(|| {
        format!(
            "the shell had ended, and with it its jobs: {}; `background` outlasts that",
            killed_jobs.join(", ")
        )
    });
    let advice = match terminal.jail.left_behind().await {
        None => terminal.jail.advice(&output, failed).await,
        left_behind => left_behind,
    };
    let text = with_notes(output, status.into_iter().chain(killed).chain(advice));
    Ok(if failed { ToolOutput::error(text).with_exit_code(code) } else { ToolOutput::ok(text) })
}

fn with_notes(mut text: String, notes: impl IntoIterator<Item = String>) -> String {
    for note in notes {
        let newline = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        text.extend([newline, "[", &note, "]"]);
    }
    text
}

async fn task_output(terminal: &Terminal, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        task_ids: Vec<String>,
        timeout_s: Option<f64>,
    }
    let Arguments { task_ids, timeout_s } = arguments(call)?;
    if task_ids.is_empty() {
        return Err("`task_ids` is empty".to_owned().into());
    }
    let tasks: Vec<_> = task_ids.iter().map(|id| terminal.task(id)).collect();
    if let Some(wait) = timeout(timeout_s)? {
        let all_ended = async {
            for task in tasks.iter().flatten() {
                task.ended().await;
            }
        };
        if tokio::time::timeout(wait, all_ended).await.is_err() {
            tracing::debug!("some tasks are still running");
        }
    }
    let mut reports = Vec::new();
    for task in &tasks {
        let task = match task {
            Ok(task) => task,
            Err(lost) => {
                reports.push(lost.clone());
                continue;
            }
        };
        let (output, ending) = task.take_output().await;
        let failed = ending.is_some_and(|ending| ending != ProcessEnd::Exited(0));
        let advice = terminal.jail.advice(&output, failed).await;
        let state = ending.map_or("running".into(), |ending| ending.to_string());
        reports.push(with_notes(format!("[task {}: {state}]\n{output}", task.id), advice));
    }
    let text = reports.join("\n");
    if tasks.iter().all(Result::is_ok) { Ok(text) } else { Err(text.into()) }
}

async fn kill_task(terminal: &Terminal, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        task_id: String,
    }
    let task = terminal.task(&arguments::<Arguments>(call)?.task_id)?;
    Ok(format!("[task {}: {}]", task.id, task.kill().await))
}
