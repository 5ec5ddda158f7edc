//! Shell commands as steps.

use std::time::Duration;

use moorline_engine::{Pause, StepStart};
use moorline_store::TaskId;
use serde::{Deserialize, Serialize};

use crate::step::{Attach, Repeat, Step, StepResult, describe};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

/// A shell command for [`Flow::run`](crate::Flow::run). A string is one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Command {
    line: String,
    repeat: Repeat,
    timeout: Duration,
}

impl Command {
    /// A line for the shell. Add any text that is not your own with [`arg`](Self::arg).
    pub fn new(line: impl Into<String>) -> Self {
        Self { line: line.into(), repeat: Repeat::Never, timeout: DEFAULT_TIMEOUT }
    }

    /// Adds one argument, quoted so that it stays text.
    pub fn arg(mut self, text: impl AsRef<str>) -> Self {
        // The shell refuses a line with a NUL, which is the only thing that cannot be quoted.
        let quoted = shlex::Quoter::new().allow_nul(true).quote(text.as_ref()).unwrap_or_default();
        self.line.extend([" ", &quoted]);
        self
    }

    /// Says that it does no harm twice, so that it runs again if it was cut off.
    pub fn repeatable(self) -> Self {
        Self { repeat: Repeat::Allowed, ..self }
    }

    /// Kills it after this long, which counts as a failure. The default is an hour.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.max(Duration::from_millis(1)), ..self }
    }

    pub(crate) fn describe(&self, step: String) -> StepStart {
        describe(step, &format!("run {}", self.line), "")
    }

    pub(crate) fn describe_in_private_folder(&self, step: String) -> StepStart {
        describe(step, &format!("run {}", self.line), "private")
    }
}

impl From<&str> for Command {
    fn from(line: &str) -> Self {
        Self::new(line)
    }
}

impl From<String> for Command {
    fn from(line: String) -> Self {
        Self::new(line)
    }
}

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use = "the command may have failed"]
pub struct Output {
    /// `None` if it was killed or could not be run.
    pub exit_code: Option<i32>,
    /// What it printed on both streams. The middle of a long output is left out.
    pub text: String,
}

impl Output {
    /// For a [`Shell`](crate::Shell).
    pub fn new(exit_code: Option<i32>, text: impl Into<String>) -> Self {
        Self { exit_code, text: text.into() }
    }

    /// Whether it exited with 0.
    pub fn succeeded(&self) -> bool {
        self.exit_code == Some(0)
    }
}

/// Runs it in the private folder of the task `beside`, or else in the flow's.
pub(crate) async fn run(
    attach: &Attach,
    step: &Step<'_>,
    command: &Command,
    beside: Option<TaskId>,
) -> Result<StepResult<Output>, Pause> {
    // Before the step begins, so that a shell that cannot be had does not count as a command that was cut off.
    let mut shell = attach.host.shell(&attach.site, beside).await?;
    let result = match step.start(command.repeat).await {
        Ok(()) => Ok(shell.run(&command.line, command.timeout).await),
        Err(cut_off) => Err(cut_off),
    };
    shell.close().await?;
    Ok(result)
}
