//! Reports of when an agent's own calls start and stop changing files.

use std::{ops::RangeInclusive, path::PathBuf, time::SystemTime};

use crate::CallId;

/// What an agent with tools of its own is doing to its folder, so that its changes can be told from other people's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallActivity {
    /// Names the call or the job, in the agent's own terms.
    pub call: CallId,
    /// What it does from now on.
    pub stage: CallStage,
    /// When that came about, as closely as is known. `None` means now; for a call that starts, that it waits until the
    /// session is polled again.
    pub since: Option<RangeInclusive<SystemTime>>,
    /// Unless this is empty, the call changes only these absolute paths.
    pub paths: Vec<PathBuf>,
}

impl CallActivity {
    /// A stage that begins now. Set the other fields directly.
    pub fn new(call: impl Into<CallId>, stage: CallStage) -> Self {
        Self { call: call.into(), stage, since: None, paths: Vec::new() }
    }
}

/// How a call may be changing files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallStage {
    /// It runs, and the agent waits for it.
    Running,
    /// It runs while the agent goes on.
    Background,
    /// It has ended, or waits for a person.
    Stopped,
}
