//! Shows what a task changed.

use std::{io::IsTerminal, path::PathBuf};

use clap::Args;
use moorline_checkpoint::{DiffOptions, DiffReport};

use super::{Context, VerbResult};
use crate::{
    args::Target,
    exit::Exit,
    output,
    view::changes::{self, coloured, summary},
};

#[derive(Args)]
pub(crate) struct Diff {
    #[command(flatten)]
    target: Target,
    /// Only count the changed lines of each file
    #[arg(long)]
    stat: bool,
    /// Also show the changes that may be someone else's
    #[arg(long)]
    unsure: bool,
    /// Only these files and folders
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub(super) async fn run(context: &Context, request: Diff) -> VerbResult {
    let Diff { target, stat, unsure: shows_unsure, paths } = request;
    let task = context.find(&target).await?;
    let paths = context.moorline.paths_in_task(task, None, ".".as_ref(), &paths).await?;
    let options = DiffOptions::new().paths(&paths).unsure(shows_unsure);
    let report = context.showing("comparing", context.moorline.diff_with(task, options)).await?;
    let exit = if report.gaps.is_empty() { Exit::Done } else { Exit::Failed };
    if context.json {
        output::json(&moorline::report::diff(task, &report, stat));
        return Ok(exit);
    }
    changes::print_notes(&report, shows_unsure);
    let DiffReport { files, unsure, gaps, notes, .. } = report;
    let forced = context.moorline.environment().get("CLICOLOR_FORCE").is_some_and(|on| on != "0");
    if files.is_empty() {
        match context.moorline.checkpoints().timeline(&task.to_string(), "").can_undo() {
            _ if !gaps.is_empty() || !notes.is_empty() || !unsure.is_empty() => {}
            Ok(true) if paths.is_empty() => output::note(format_args!(
                "the task's changes were rewound; `moorline rewind {task} --undo` brings them back"
            )),
            _ => output::note("no files changed"),
        }
    } else if stat {
        output::text(summary(&files));
    } else if std::io::stdout().is_terminal() || forced {
        for file in &files {
            output::text(coloured(file));
        }
    } else {
        for file in &files {
            output::raw(&file.patch);
        }
    }
    Ok(exit)
}
