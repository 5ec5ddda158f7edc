//! Puts a task's files back.

use std::path::PathBuf;

use clap::Args;
use moorline::{Error, RewindTarget};
use moorline_checkpoint::{CheckpointError, Conflict, RewindOptions, RewindReport};
use moorline_store::TaskId;
use serde_json::{Value, json};

use super::{Context, Outcome};
use crate::{
    args::Target,
    exit::Exit,
    output::{self, BAD, FAINT, WARN, excerpt, styled},
};

const MAX_SKIPS_SHOWN: usize = 10;

#[derive(Args)]
pub(crate) struct Rewind {
    #[command(flatten)]
    target: Target,
    /// Put the files back as they were before this turn
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    to_turn: u32,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Also overwrite what has been changed since; --undo brings that back
    #[arg(long)]
    force: bool,
    /// Reverse the last rewind
    #[arg(long, conflicts_with = "to_turn")]
    undo: bool,
    /// Rewind this copy of the workspace instead
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    folder: Option<PathBuf>,
}

pub(super) async fn run(context: &Context, request: Rewind) -> Outcome {
    let Rewind { target: Target { task }, to_turn, dry_run, force, undo, ref folder } = request;
    let target = if undo { RewindTarget::Undo } else { RewindTarget::BeforeTurn(to_turn) };
    let options = RewindOptions::new().force(force).dry_run(dry_run);
    let rewinding = context.moorline.rewind(task, folder.as_deref(), target, options);
    match context.showing("rewinding", rewinding).await {
        Ok(report) if context.json => drop(output::json(&as_json(&request, &report))),
        Ok(report) => show(&request, &report),
        Err(Error::Checkpoint(CheckpointError::Conflicts(conflicts))) => {
            refuse(task, &conflicts, force, context.json);
            return Ok(Exit::Failed);
        }
        Err(error) => return Err(error.into()),
    }
    Ok(Exit::Done)
}

fn names(conflicts: &[Conflict]) -> Vec<String> {
    conflicts.iter().map(ToString::to_string).collect()
}

fn refuse(task: TaskId, conflicts: &[Conflict], forced: bool, json: bool) {
    let error = "nothing was touched, because these have been changed since";
    output::note(format_args!("{} {error}:", styled(BAD, "error:")));
    names(conflicts)
        .iter()
        .for_each(|name| output::note(format_args!("  {}", excerpt(name, 4096))));
    output::note(match forced {
        true => "They are in the way and cannot be saved; move them first.",
        false => "--force overwrites them.",
    });
    if json {
        output::json(
            &json!({"task": task, "error": error, "code": "conflict", "conflicts": names(conflicts)}),
        );
    }
}

fn as_json(request: &Rewind, report: &RewindReport) -> Value {
    let paths = report.paths.iter();
    let paths =
        paths.map(|it| json!({"path": it.path.to_string_lossy(), "change": it.kind.to_string()}));
    let skipped = report.skipped.iter();
    let skipped = skipped.map(|it| json!({"path": it.path.to_string_lossy(), "reason": it.reason}));
    json!({
        "task": request.target.task,
        "to_turn": report.to_turn,
        "undo": request.undo,
        "dry_run": request.dry_run,
        "paths": paths.collect::<Vec<_>>(),
        "git": report.git,
        "forced": names(&report.forced),
        "skipped": skipped.collect::<Vec<_>>(),
        "notices": report.notes,
    })
}

fn show(request: &Rewind, report: &RewindReport) {
    let RewindReport { to_turn, paths, git, forced, skipped, notes, .. } = report;
    for change in paths {
        output::line(format_args!("{:9} {}", change.kind, output::path(&change.path)));
    }
    for item in git {
        output::line(format_args!("{:9} git {}", "moved", output::safe(item)));
    }
    for name in names(forced) {
        output::line(format_args!("{} {}", styled(WARN, "forced   "), excerpt(&name, 4096)));
    }
    for skip in skipped.iter().take(MAX_SKIPS_SHOWN) {
        let line = format!("skipped   {} ({})", output::path(&skip.path), skip.reason);
        output::line(styled(FAINT, line));
    }
    if skipped.len() > MAX_SKIPS_SHOWN {
        let more = skipped.len() - MAX_SKIPS_SHOWN;
        output::line(styled(FAINT, format_args!("skipped   {more} more, which --json lists")));
    }
    notes.iter().for_each(|note| output::notice(note));
    let task = request.target.task;
    output::line(match request {
        _ if paths.is_empty() && git.is_empty() => "nothing to put back".into(),
        Rewind { dry_run: true, .. } => "a dry run; nothing was touched".into(),
        Rewind { undo: true, .. } => "the rewind is undone".into(),
        _ => {
            format!("back as before turn {to_turn}; `moorline rewind {task} --undo` reverses this")
        }
    });
}
