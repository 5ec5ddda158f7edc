//! What a run closes with: the files changed, the tokens, the cost and the time.

use std::{io, path::PathBuf, time::Duration};

use moorline::Moorline;
use moorline_checkpoint::{DiffOptions, DiffReport, FileDiff};
use moorline_engine::Spend;
use moorline_store::{Position, TaskId};

use super::{width_for, words::describe_usage};
use crate::{
    output::{self, FAINT, GOOD, REMOVED, clip, count, styled},
    spinner::Spinner,
};

const MAX_FILES_NAMED: usize = 8;
/// A person waits for this, and `diff` has the same to say.
const DIFF_TIMEOUT: Duration = Duration::from_secs(3);
/// Asking for the outcome of a task that is over must stay quick however long it ran. This is some 400 calls.
const MAX_RECORDS_COMPARED_AFTERWARDS: u64 = 2000;

/// Prints it, and says whether the task may have changed files. `took` is how long this process drove or waited, unless
/// the task was over before.
pub(crate) async fn print(moorline: &Moorline, task: TaskId, took: Option<Duration>) -> bool {
    let engine = moorline.engine();
    let is_long = |tail: Position| tail.seq() > MAX_RECORDS_COMPARED_AFTERWARDS;
    if took.is_none() && engine.store().journal_tail(task).await.is_ok_and(is_long) {
        print_figures(engine.total_spend(task).await.ok(), took);
        return engine.task(task).await.is_ok_and(|task| task.flow.is_none());
    }
    let gather = async {
        let diff = moorline.diff_with(task, DiffOptions::new()).await;
        (diff, engine.total_spend(task).await)
    };
    let Ok((diff, spend)) =
        Spinner::during("comparing", tokio::time::timeout(DIFF_TIMEOUT, gather)).await
    else {
        output::note(styled(FAINT, "the changes take long to count"));
        return true;
    };
    // A flow has no diff, and what damages either has been reported by now.
    let diff =
        diff.inspect_err(|error| tracing::debug!(%error, "the run closes with no diff")).ok();
    if let Some(diff) = &diff {
        output::note(describe_changes(diff));
    }
    print_figures(spend.ok(), took);
    diff.is_some_and(|diff| !diff.files.is_empty() || !diff.unsure.is_empty())
}

fn print_figures(spend: Option<Spend>, took: Option<Duration>) {
    let spent = spend.map(|Spend { usage, cost_usd, .. }| describe_usage(usage, cost_usd));
    let figures = Vec::from_iter(spent.into_iter().chain(took.map(describe_duration)));
    output::note(styled(FAINT, figures.join(", ")));
}

fn describe_changes(DiffReport { files, unsure, gaps, .. }: &DiffReport) -> String {
    let unsure =
        Vec::from_iter(unsure.iter().filter(|path| files.iter().all(|file| file.path != **path)));
    let mut heading = match files.len() {
        0 if gaps.is_empty() && unsure.is_empty() => return styled(FAINT, "no files changed"),
        number => format!("{} changed", count(number + unsure.len(), "file")),
    };
    if !gaps.is_empty() {
        heading += ", as far as was recorded";
    }
    let width = width_for(io::stderr()) - 26;
    let describe = |FileDiff { path, kind, added, removed, binary, .. }: &FileDiff| {
        let lines = match binary {
            true => String::new(),
            false => format!(
                " {} {}",
                styled(GOOD, format_args!("+{added}")),
                styled(REMOVED, format_args!("-{removed}"))
            ),
        };
        format!("  {kind:9}{}{lines}", clip(&output::path(path), width))
    };
    let doubt = |path: &PathBuf| {
        format!("  {:9}{} (it may be someone else's)", "unsure", clip(&output::path(path), width))
    };
    let named =
        files.iter().map(describe).chain(unsure.iter().copied().map(doubt)).take(MAX_FILES_NAMED);
    let more = (files.len() + unsure.len()).saturating_sub(MAX_FILES_NAMED);
    let more = (more > 0).then(|| styled(FAINT, format_args!("  … {more} more")));
    let lines = [heading].into_iter().chain(named).chain(more);
    Vec::from_iter(lines).join("\n")
}

fn describe_duration(took: Duration) -> String {
    match took.as_secs() {
        ..60 => format!("{:.1}s", took.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}
