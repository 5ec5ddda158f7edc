//! Lands an isolated task's changes.

use std::{cell::Cell, path::PathBuf};

use clap::Args;
use moorline::{Error, LandRequest, report};
use moorline_checkout::CheckoutError;
use moorline_protocol::{LandState, Landed, PathChange};
use moorline_store::TaskId;

use super::{Context, VerbResult, wait};
use crate::{
    args::Target,
    exit::{Exit, Failure},
    interrupt,
    output::{self, BAD, FAINT, safe, styled},
};

#[derive(Args)]
pub(crate) struct Land {
    #[command(flatten)]
    target: Target,
    /// Make one commit on this branch instead, which is created at the task's starting commit if need be
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
    /// That commit's message (default: the start of the task's prompt)
    #[arg(long, value_name = "TEXT", requires = "branch", allow_hyphen_values = true, value_parser = not_blank)]
    message: Option<String>,
    /// First run this command, sandboxed, on exactly the merged files
    #[arg(long, value_name = "CMD", value_parser = not_blank)]
    check: Option<String>,
    /// Give a conflict or a failed check to the task's agent, and try again
    #[arg(long, conflicts_with = "dry_run")]
    pub(super) resolve: bool,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Reverse the last landing
    #[arg(long, conflicts_with_all = ["message", "check", "resolve", "folder", "paths"])]
    undo: bool,
    /// Land in this copy of the workspace instead
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    folder: Option<PathBuf>,
    /// Only these files and folders
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

fn not_blank(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("it is empty") } else { Ok(text.into()) }
}

/// Why nothing landed.
enum Stop {
    Refused(Error),
    Failed(Failure),
    Signal(Exit),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub(super) async fn run(context: &Context, arguments: Land) -> VerbResult {
    let task = context.find(&arguments.target).await?;
    let outcome = match arguments.undo {
        true => undo(context, task, &arguments).await,
        false => land(context, task, &arguments).await,
    };
    match outcome {
        Ok(landed) if context.json => {
            output::json(&landed);
        }
        Ok(landed) => show(&landed),
        Err(Stop::Refused(error)) => return refuse(context, task, &arguments, error),
        Err(Stop::Failed(failure)) => return Err(failure),
        Err(Stop::Signal(exit)) => {
            Failure::refused("interrupted; run the same command again to finish")
                .report(context.json);
            return Ok(exit);
        }
    }
    Ok(Exit::Done)
}

async fn undo(context: &Context, task: TaskId, arguments: &Land) -> Result<Landed, Stop> {
    let moorline = &context.moorline;
    if let Some(branch) = &arguments.branch {
        let last = moorline.undo_landing(task, true).await;
        if last.is_ok_and(|last| last.branch.as_ref() != Some(branch)) {
            let why = format_args!(
                "the task's last landing was not on `{branch}`; leave out --branch to undo that one"
            );
            return Err(Stop::Failed(Failure::refused(why)));
        }
    }
    let undone = context.showing("undoing", moorline.undo_landing(task, arguments.dry_run)).await?;
    Ok(report::landed(task, LandState::Undone, arguments.dry_run, undone))
}

async fn land(context: &Context, task: TaskId, arguments: &Land) -> Result<Landed, Stop> {
    let (moorline, folder) = (&context.moorline, arguments.folder.as_deref());
    let paths = moorline.paths_in_task(task, folder, ".".as_ref(), &arguments.paths).await?;
    let mut request =
        LandRequest::new().paths(paths).resolve(arguments.resolve).dry_run(arguments.dry_run);
    if let Some(branch) = &arguments.branch {
        request = request.branch(branch);
    }
    if let Some(message) = &arguments.message {
        request = request.message(message);
    }
    if let Some(check) = &arguments.check {
        request = request.check(check);
    }
    if let Some(folder) = folder {
        request = request.folder(folder);
    }

    let (interrupted, is_driving) = (interrupt::listen().map_err(Stop::Failed)?, Cell::new(false));
    let drive = async |resolver: TaskId| {
        if !context.json {
            output::note(styled(
                FAINT,
                format_args!("task {resolver} goes on from the merged files"),
            ));
        }
        is_driving.set(true);
        let found = wait::drive_quietly(context, resolver).await;
        is_driving.set(false);
        found.map_err(Stop::Failed)
    };
    let stop = async {
        let exit = interrupted.await;
        // A driver hears the signal itself, and stops its agent first.
        if is_driving.get() { std::future::pending().await } else { exit }
    };
    let landing = moorline.land_driving(task, &request, drive);
    let landing = async {
        if arguments.resolve { landing.await } else { context.showing("landing", landing).await }
    };
    let report = tokio::select! {
        biased;
        exit = stop => return Err(Stop::Signal(exit)),
        report = landing => report?,
    };
    let mut landed = report::landed(task, LandState::Landed, arguments.dry_run, report.landed);
    landed.resolved_by = report.resolved_by;
    Ok(landed)
}

fn refuse(context: &Context, task: TaskId, arguments: &Land, error: Error) -> VerbResult {
    let Some(refusal) = report::land_refused(task, &error) else {
        return Err(error.into());
    };
    let headline = format!("{} {}", styled(BAD, "error:"), refusal.error);
    match &refusal.output {
        Some(printed) => output::note(format_args!("{}\n{headline}", safe(printed.trim_end()))),
        None => output::note(format_args!("{headline}:")),
    }
    for path in &refusal.conflicts {
        output::note(format_args!("  {}", output::path(path.as_ref())));
    }
    let holds_users_work = matches!(error, Error::Checkout(CheckoutError::Uncommitted(_)));
    match holds_users_work {
        true => output::note(
            "Land without --branch, or commit that work and land on a branch that has it.",
        ),
        false => advise(arguments, !refusal.conflicts.is_empty()),
    }
    if context.json {
        output::json(&refusal);
    }
    Ok(Exit::Failed)
}

fn advise(arguments: &Land, is_conflict: bool) {
    if !arguments.resolve && !arguments.undo {
        output::note("--resolve gives that to the task's agent.");
    }
    if arguments.resolve && is_conflict {
        output::note(
            "You can finish those files by hand in the task's folder, which `show` names.",
        );
    }
    if arguments.branch.is_none() && !arguments.undo && is_conflict && arguments.paths.is_empty() {
        output::note(
            "If the task wrote over uncommitted work that you no longer want, name that file to land it.",
        );
    }
    if arguments.branch.is_some() && !arguments.undo && is_conflict {
        output::note(
            "If they are changes that you have not committed, commit or stash them first.",
        );
    }
}

fn show(landed: &Landed) {
    let Landed { task, paths, branch, commit, notices, .. } = landed;
    for PathChange { path, change, .. } in paths {
        output::line(format_args!("{change:9} {}", output::path(path.as_ref())));
    }
    notices.iter().for_each(|notice| output::notice(notice));
    let place = match (branch, commit) {
        (Some(branch), Some(commit)) => format!(" on {} as {commit:.12}", safe(branch)),
        _ => String::new(),
    };
    output::line(match landed.state {
        _ if landed.dry_run => "a dry run; nothing was touched".into(),
        LandState::Undone => "the landing is undone".into(),
        _ if paths.is_empty() => format!("task {task}: landed{place}, with nothing to change"),
        _ => format!("task {task}: landed{place}; `moorline land {task} --undo` reverses this"),
    });
}
