//! The results of a diff, a rewind and a landing as the [objects](crate::protocol) that `--json` and the MCP tools give.

use std::path::PathBuf;

use moorline_checkout::CheckoutError;
use moorline_checkpoint::{Conflict, DiffReport, FileDiff, RewindReport};
use moorline_protocol::{
    Diff, FileChange, LandRefused, LandState, Landed, PathChange, RewindRefused, Rewound,
    SkippedPath,
};
use moorline_store::TaskId;
use serde_json::json;

use crate::{Error, RewindTarget};

/// What a task changed. `stat` leaves out the patches.
pub fn diff(task: TaskId, report: &DiffReport, stat: bool) -> Diff {
    let describe = |file: &FileDiff| {
        let mut change = FileChange::default();
        change.path = file.path.to_string_lossy().into();
        change.change = file.kind.to_string();
        (change.added, change.removed, change.binary) = (file.added, file.removed, file.binary);
        change.patch = (!stat).then(|| String::from_utf8_lossy(&file.patch).into());
        change
    };
    let mut diff = Diff::new(task, report.files.iter().map(describe).collect());
    diff.unsure = as_text(&report.unsure);
    diff.incomplete = !report.gaps.is_empty();
    diff.notices = [&report.gaps[..], &report.notes].concat();
    diff
}

/// What a rewind to `target` did.
pub fn rewound(
    task: TaskId,
    target: RewindTarget,
    dry_run: bool,
    report: &RewindReport,
) -> Rewound {
    let mut rewound = Rewound::new(task, report.to_turn);
    (rewound.undo, rewound.dry_run) = (target == RewindTarget::Undo, dry_run);
    for change in &report.paths {
        rewound.paths.push(PathChange::new(change.path.to_string_lossy(), change.kind.to_string()));
    }
    for skip in &report.skipped {
        // Its stored name, since its `Display` is a phrase for a person.
        let reason = json!(skip.reason).as_str().unwrap_or_default().to_owned();
        rewound.skipped.push(SkippedPath::new(skip.path.to_string_lossy(), reason));
    }
    (rewound.git, rewound.notices) = (report.git.clone(), report.notes.clone());
    (rewound.redo, rewound.incomplete) = (report.redo, report.incomplete);
    rewound.forced = report.forced.iter().map(ToString::to_string).collect();
    rewound
}

/// A rewind that these conflicts have stopped.
pub fn rewind_refused(task: TaskId, conflicts: &[Conflict]) -> RewindRefused {
    let error = match conflicts.iter().all(Conflict::is_unsure) {
        true => "nothing was touched, because it is unsure whose these changes are",
        false => "nothing was touched, because these have been changed since",
    };
    let mut refused =
        RewindRefused::new(task, error, conflicts.iter().map(ToString::to_string).collect());
    refused.unsure =
        conflicts.iter().filter(|it| it.is_unsure()).map(ToString::to_string).collect();
    refused
}

/// What a landing, or its undoing, did.
pub fn landed(
    task: TaskId,
    state: LandState,
    dry_run: bool,
    report: moorline_checkout::Landed,
) -> Landed {
    let mut landed = Landed::new(task, state);
    for change in &report.paths {
        landed.paths.push(PathChange::new(change.path.to_string_lossy(), change.kind.to_string()));
    }
    (landed.branch, landed.commit) = (report.branch, report.commit);
    landed.notices = [report.warnings, report.notices].concat();
    landed.dry_run = dry_run;
    landed
}

/// A landing that a conflict or a failed check has stopped. `None` for any other error.
pub fn land_refused(task: TaskId, error: &Error) -> Option<LandRefused> {
    let because = |why| format!("nothing was touched, because {why}");
    Some(match error {
        Error::Checkout(CheckoutError::Conflicts(paths)) => {
            let error = because("these have been changed at the destination too");
            LandRefused::conflict(task, error, as_text(paths))
        }
        Error::Checkout(CheckoutError::Uncommitted(paths)) => {
            let error = because("these would bring your uncommitted work into the commit");
            LandRefused::conflict(task, error, as_text(paths))
        }
        Error::Check { output } => LandRefused::check(
            task,
            because("the check failed on the merged files"),
            output.clone(),
        ),
        _ => return None,
    })
}

fn as_text(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.to_string_lossy().into()).collect()
}
