//! Keeps a headless Gemini CLI for another turn, although it takes one prompt.
//!
//! `preload.cjs` has it wait where it would have ended, and go on with a new prompt. Over ACP it would take more prompts by
//! itself, but there it runs no hooks, and so could not be guarded as well. A Gemini CLI that the module does not fit never
//! says that it waits, and exits after its turn.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use moorline_backend::{BackendError, TurnResult};
use serde_json::{Value, json};

use super::own_settings;
use crate::{
    dialect::{Launch, Outbox, Report},
    dialects::time_of,
    hook,
    launch::cannot_write,
    lines::MAX_LINE_BYTES,
};

/// The type of the line with which the module says that a turn has ended.
pub(super) const WAITING: &str = "moorline/waiting";
const ENDED_AT: &str = "ended_at";

/// Tells the module where later prompts will come, if the agent can be kept.
pub(super) fn set_up(launch: &Launch<'_>) -> Result<Value, BackendError> {
    // It tells its usage only as it exits, so the gateway has to. And it counts its turns for as long as it runs.
    let is_possible = launch.backend.pool.is_some()
        && launch.gateway.is_some()
        && own_settings(launch).all(|settings| settings["model"]["maxSessionTurns"].is_null());
    let Some(folder) = launch.hook_folder.as_ref().filter(|_| is_possible) else {
        return Ok(Value::Null);
    };
    let [bell, file] = hook::install_resident(folder).map_err(cannot_write(folder))?;
    Ok(json!({"bell": bell.to_string_lossy(), "file": file.to_string_lossy()}))
}

#[derive(Default)]
pub(super) struct BetweenTurns {
    is_waiting: bool,
}

impl BetweenTurns {
    pub(super) fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    /// Takes a [`WAITING`] line.
    pub(super) fn end_turn(&mut self, line: &Value, out: &mut Outbox) {
        self.is_waiting = true;
        let mut result = TurnResult::answer("");
        result.provider_state = Some(json!({ENDED_AT: line["timestamp"]}));
        out.report(Report::Done(result));
    }

    /// Has a waiting agent go on with `prompt`, or with none exit.
    pub(super) fn release(&mut self, prompt: Option<&str>, out: &mut Outbox) {
        if std::mem::take(&mut self.is_waiting) {
            out.answer_hook(&hook::RESIDENT.into(), json!({"prompt": prompt}));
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
        let (mut from, mut line) = (BufReader::new(File::open(file)?), Vec::new());
        while (&mut from).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line)? > 0 {
            if line.len() > MAX_LINE_BYTES {
                return Err(io::Error::other("a line of the transcript is too long"));
            }
            let record: Value = serde_json::from_slice(&line).unwrap_or_default();
            let stamps = [&record["timestamp"], &record["$set"]["lastUpdated"]];
            if stamps.into_iter().any(|stamp| time_of(stamp) > Some(end)) {
                break;
            }
            to.write_all(line.trim_ascii_end())?;
            to.write_all(b"\n")?;
            line.clear();
        }
        to.flush()
    };
    write().map_err(cannot_write(&copy))?;
    Ok(copy)
}
