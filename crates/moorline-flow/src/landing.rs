//! What a landing is asked, and what comes of it.

use std::path::PathBuf;

use moorline_store::TaskId;
use serde::{Deserialize, Serialize};

use crate::StepError;

/// How [`Conversation::land`](crate::Conversation::land) merges an agent's changes.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
#[must_use]
pub struct Landing {
    /// A command that must pass on exactly the merged files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
    /// Whether the agent is given a conflict or a failed check to mend, up to three times.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resolve: bool,
    /// The branch that gets them as one commit, in place of the flow's folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// That commit's message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Landing {
    /// Into the files of the flow's folder, with no check.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`check`](Self::check).
    pub fn with_check(self, command: impl Into<String>) -> Self {
        Self { check: Some(command.into()), ..self }
    }

    /// Sets [`resolve`](Self::resolve).
    pub fn resolving(self) -> Self {
        Self { resolve: true, ..self }
    }

    /// Sets [`branch`](Self::branch) and [`message`](Self::message).
    pub fn on_branch(self, branch: impl Into<String>, message: impl Into<String>) -> Self {
        Self { branch: Some(branch.into()), message: Some(message.into()), ..self }
    }
}

/// What has landed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Landed {
    /// The paths that it changed.
    pub paths: Vec<PathBuf>,
    /// The commit, on a branch.
    pub commit: Option<String>,
    /// The last task that mended the changes, if one had to.
    pub resolved_by: Option<TaskId>,
    /// What the user should know.
    pub notices: Vec<String>,
}

/// For a [`Host`](crate::Host): what kept changes from landing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Obstacle {
    /// These paths conflict.
    Conflicts(Vec<PathBuf>),
    /// The check failed with this output.
    Check(String),
    /// Anything else that trying again would not mend.
    Refused(String),
}

impl From<Obstacle> for StepError {
    fn from(obstacle: Obstacle) -> Self {
        match obstacle {
            Obstacle::Conflicts(paths) => Self::Conflict { paths },
            Obstacle::Check(output) => Self::Check { output },
            Obstacle::Refused(reason) => Self::Refused { reason },
        }
    }
}
