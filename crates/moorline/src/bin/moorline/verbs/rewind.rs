//! Puts a task's files back.

use std::path::PathBuf;

use clap::Args;
use moorline::{Error, RewindTarget};
use moorline_checkpoint::{CheckpointError, Conflict, RewindOptions, RewindReport};
use moorline_store::TaskId;

use super::{Context, VerbResult};
use crate::{args::Target, exit::Exit, output, view::changes};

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
    /// Also overwrite what has been changed since, or may be someone else's; --undo brings that back
    #[arg(long)]
    force: bool,
    /// Leave alone what may be someone else's, and rewind the rest
    #[arg(long, conflicts_with_all = ["undo", "redo"])]
    skip_unsure: bool,
    /// Reverse the last rewind
    #[arg(long, conflicts_with_all = ["to_turn", "paths"])]
    undo: bool,
    /// Reverse the last undo, and bring back what it overwrote
    #[arg(long, conflicts_with_all = ["to_turn", "undo", "paths"])]
    redo: bool,
    /// Rewind this copy of the workspace instead
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    folder: Option<PathBuf>,
    /// Only these files and folders; git's state then stays
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub(super) async fn run(context: &Context, request: Rewind) -> VerbResult {
    let task = context.find(&request.target).await?;
    let Rewind { dry_run, force, skip_unsure, .. } = request;
    let target = match request {
        Rewind { undo: true, .. } => RewindTarget::Undo,
        Rewind { redo: true, .. } => RewindTarget::Redo,
        Rewind { to_turn, .. } => RewindTarget::BeforeTurn(to_turn),
    };
    let options = RewindOptions::new().force(force).skip_unsure(skip_unsure).dry_run(dry_run);
    let (moorline, folder) = (&context.moorline, request.folder.as_deref());
    let paths = moorline.paths_in_task(task, folder, ".".as_ref(), &request.paths).await?;
    let rewinding = moorline.rewind_paths(task, folder, target, &paths, options);
    let mut report = match context.showing("rewinding", rewinding).await {
        Err(Error::Checkpoint(CheckpointError::Conflicts(conflicts))) => {
            refuse(task, &request, &conflicts, context.json);
            return Ok(Exit::Failed);
        }
        report => report?,
    };
    // Files travel only through a shared store.
    if folder.is_none() && moorline.environment().get("MOORLINE_STORE").is_some() {
        report.notes.extend(other_copy(context, task).await?);
    }
    if context.json {
        output::json(&moorline::report::rewound(task, target, dry_run, &report));
    } else {
        show(task, &request, &report);
    }
    Ok(if report.incomplete { Exit::Failed } else { Exit::Done })
}

/// A task whose files travel may have copies in several folders, and the user may be standing in the wrong one.
async fn other_copy(context: &Context, task: TaskId) -> Result<Option<String>, Error> {
    let view = context.moorline.engine().inspect(task).await?;
    let is_here = std::env::current_dir().is_ok_and(|here| here.starts_with(&view.workspace));
    Ok((!is_here && !view.snapshots.is_empty()).then(|| {
        format!(
            "these paths are in {}, where the task last ran; `-C .` rewinds a copy in this folder",
            view.workspace.display()
        )
    }))
}

fn refuse(task: TaskId, request: &Rewind, conflicts: &[Conflict], json: bool) {
    changes::print_conflicts(task, conflicts);
    output::note(match request {
        Rewind { force: true, .. } => "They are in the way and cannot be saved; move them first.",
        Rewind { undo: true, .. } => "--force overwrites them, and --redo then brings them back.",
        _ if !conflicts.iter().any(Conflict::is_unsure) => "--force overwrites them.",
        _ => {
            "--force overwrites them; --skip-unsure leaves the unsure ones alone, and `diff --unsure` shows them."
        }
    });
    if json {
        output::json(&moorline::report::rewind_refused(task, conflicts));
    }
}

fn show(task: TaskId, request: &Rewind, report: &RewindReport) {
    let RewindReport { to_turn, paths, git, forced, .. } = report;
    changes::print_rewound(report);
    output::line(match request {
        _ if report.incomplete => {
            "some of the task's changes cannot be taken back, and stay".into()
        }
        _ if paths.is_empty() && git.is_empty() => "nothing to put back".into(),
        Rewind { dry_run: true, .. } => "a dry run; nothing was touched".into(),
        _ if report.redo => "the undo is taken back".into(),
        Rewind { undo: true, .. } if !forced.is_empty() => {
            format!(
                "the rewind is undone; `moorline rewind {task} --redo` brings back what was overwritten"
            )
        }
        Rewind { undo: true, .. } => "the rewind is undone".into(),
        Rewind { paths, .. } if !paths.is_empty() => format!(
            "these files are back as before turn {to_turn}, and git's state stays; `moorline rewind {task} --undo` reverses this"
        ),
        _ => {
            format!("back as before turn {to_turn}; `moorline rewind {task} --undo` reverses this")
        }
    });
}
