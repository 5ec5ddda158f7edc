//! Keeps a headless Gemini CLI for another turn, although it takes one prompt.
//!
//! It waits in its `AfterAgent` hook, and a hook that denies the answer gives it the reason as its next prompt. Over ACP it
//! would take more prompts, but there it runs no hooks, and so could not be guarded as well.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
};

use moorline_backend::{BackendError, ToolCall, TurnResult};
use serde_json::{Value, json};

use super::{own_folder, own_settings};
use crate::{
    dialect::{Launch, Outbox, Report},
    dialects::time_of,
    launch::cannot_write,
};

/// To it they are all one prompt, in which ten like answers, or five like calls in a row, are a loop that it stops.
const MAX_TURNS: u32 = 8;
const ENDED_AT: &str = "ended_at";

/// It tells its usage only as it exits, so the gateway has to. And another `AfterAgent` hook may not be content with an
/// answer that we had already passed on.
pub(super) fn is_possible(launch: &Launch<'_>) -> bool {
    let has_a_say = |settings: Value| {
        !settings["hooks"]["AfterAgent"].is_null()
            || !settings["model"]["maxSessionTurns"].is_null()
    };
    let extensions =
        own_folder(launch).and_then(|folder| folder.join("extensions").read_dir().ok());
    let mut extensions = extensions.into_iter().flatten().flatten();
    launch.backend.pool.is_some()
        && launch.gateway.is_some()
        && !own_settings(launch).any(has_a_say)
        && !extensions.any(|extension| extension.path().join("hooks").exists())
}

#[derive(Default)]
pub(super) struct Keeping {
    /// The ticket of the hook in which it waits.
    waits_in: Option<Value>,
    turns: u32,
    last_call: Option<(String, Value)>,
    repeats_a_call: bool,
}

impl Keeping {
    pub(super) fn is_waiting(&self) -> bool {
        self.waits_in.is_some()
    }

    pub(super) fn note(&mut self, call: &ToolCall) {
        let call = Some((call.name.clone(), call.arguments.clone()));
        self.repeats_a_call = self.last_call == call;
        self.last_call = call;
    }

    /// Ends the turn here, or lets the agent go on to its own result and exit.
    pub(super) fn after_answer(&mut self, ticket: &Value, event: &Value, out: &mut Outbox) {
        self.turns += 1;
        if self.turns == MAX_TURNS || self.repeats_a_call || time_of(&event["timestamp"]).is_none()
        {
            return out.answer_hook(ticket, json!({}));
        }
        self.waits_in = Some(ticket.clone());
        let mut result = TurnResult::answer("");
        result.provider_state = Some(json!({ENDED_AT: event["timestamp"]}));
        out.report(Report::Done(result));
    }

    /// Has a waiting agent go on with `prompt`, or with none exit.
    pub(super) fn release(&mut self, prompt: Option<&str>, out: &mut Outbox) {
        if let Some(ticket) = self.waits_in.take() {
            let answer =
                prompt.map_or(json!({}), |text| json!({"decision": "deny", "reason": text}));
            out.answer_hook(&ticket, answer);
        }
    }
}

/// A copy of a transcript without what was added after the turn that `state` is of.
pub(super) fn copy_up_to(
    launch: &mut Launch<'_>,
    file: &Path,
    state: &Value,
) -> Result<PathBuf, BackendError> {
    let Some(end) = time_of(&state[ENDED_AT]) else { return Ok(file.into()) };
    let copy = launch.scratch()?.join("transcript.jsonl");
    let write = || -> io::Result<()> {
        let mut to = BufWriter::new(File::create(&copy)?);
        for line in BufReader::new(File::open(file)?).lines() {
            let line = line?;
            let record: Value = serde_json::from_str(&line).unwrap_or_default();
            let stamps = [&record["timestamp"], &record["$set"]["lastUpdated"]];
            if stamps.into_iter().any(|stamp| time_of(stamp) > Some(end)) {
                break;
            }
            writeln!(to, "{line}")?;
        }
        to.flush()
    };
    write().map_err(cannot_write(&copy))?;
    Ok(copy)
}
