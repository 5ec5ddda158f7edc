//! The errors of a step, and of a whole run.

use std::path::PathBuf;

use moorline_engine::{Bound, EngineError, Pause, Settlement};
use moorline_store::TaskId;
use serde::{Deserialize, Serialize};

/// Any error, so that `?` works on all of them in a flow.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a flow, a branch of it and a closure's step return.
pub type Result<T, E = BoxError> = std::result::Result<T, E>;

/// Why a step did not work. It is recorded, so a replay gives the same error and the flow takes the same path.
///
/// Trouble in the surroundings, such as a quota, is not among these: it pauses the flow, and the step goes on later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum StepError {
    /// The agent's task failed, was cancelled or met a bound.
    #[error("{message}")]
    #[non_exhaustive]
    Agent {
        /// That task.
        task: TaskId,
        /// Its error.
        message: String,
        /// The bound, such as a budget or the attempts at a check.
        stopped_by: Option<Bound>,
    },
    /// The agent's answer was not of the type that was asked for, even after it was told so.
    #[error("{message}")]
    #[non_exhaustive]
    BadAnswer {
        /// The task that gave the last answer.
        task: TaskId,
        /// What was wrong with that.
        message: String,
    },
    /// A closure returned an error, of which only the words can be recorded.
    #[error("{message}")]
    #[non_exhaustive]
    Failed {
        /// Its text and that of its sources.
        message: String,
    },
    /// The step had begun when its process stopped, and it is not repeatable.
    #[error(
        "the step `{step}` was cut off and is not run again; it may have taken effect, wholly or in part"
    )]
    #[non_exhaustive]
    CutOff {
        /// Its name.
        step: String,
    },
    /// The changes conflict with others. Nothing has landed.
    #[error("the changes conflict with others in {}", list(paths))]
    #[non_exhaustive]
    Conflict {
        /// Where.
        paths: Vec<PathBuf>,
    },
    /// The landing's check failed on the merged files. Nothing has landed.
    #[error("the check failed on the merged files:\n{output}")]
    #[non_exhaustive]
    Check {
        /// What it printed.
        output: String,
    },
    /// A person declined to answer, or a landing was refused for another reason.
    #[error("{reason}")]
    #[non_exhaustive]
    Refused {
        /// Why.
        reason: String,
    },
}

fn list(paths: &[PathBuf]) -> String {
    Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ")
}

/// Why a run of a flow gave no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// It has failed or was cancelled, for good. Running it again gives this again.
    #[error("flow {task} {}: {}", settlement.state, settlement.error.as_deref().unwrap_or_default())]
    #[non_exhaustive]
    Ended {
        /// The flow's task.
        task: TaskId,
        /// Its terminal record.
        settlement: Box<Settlement>,
    },
    /// Its surroundings stopped it, or its code does not fit its record. Run it again once that is mended.
    #[error("flow {task} is paused ({}): {pause}", pause.code)]
    #[non_exhaustive]
    Paused {
        /// The flow's task.
        task: TaskId,
        /// What to mend.
        #[source]
        pause: Box<Pause>,
    },
    /// The wait timed out or was stopped. Running it again goes on.
    #[error("flow {0} was stopped before its end; run it again to go on")]
    Stopped(TaskId),
    /// It has succeeded, with a result of another type than the code now has.
    #[error(
        "flow {task} has finished, but its result is not of the type that the code returns: {source}"
    )]
    #[non_exhaustive]
    OtherResult {
        /// The flow's task.
        task: TaskId,
        /// How they differ.
        source: serde_json::Error,
    },
    /// The engine refused or failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
}

/// An error's text, with that of each source which it does not already quote.
pub(crate) fn with_sources(error: &BoxError) -> String {
    let (mut text, mut source) = (error.to_string(), error.source());
    while let Some(cause) = source {
        let words = cause.to_string();
        if !text.contains(&words) {
            text = format!("{text}: {words}");
        }
        source = cause.source();
    }
    text
}
