//! Runs the command that a task's answers must pass. Each run is journalled with its turn, so a restart uses up no
//! attempt.

use moorline_backend::async_trait;

use crate::{Bound, Pause, Record, Rig, Settlement, TaskOptions, driver::Driver, signals::Halt};

/// How much of the end of the last output a failed task's error quotes.
const MAX_QUOTED_BYTES: usize = 2000;

/// Runs a task's [check](crate::TaskOptions::check) in its folder. Put one in [`Rig::checker`].
///
/// The engine calls it after each answer, once the task's children have settled. A failure goes back to the agent as
/// another turn, until the [attempts](TaskOptions::attempts) are used up.
///
/// ```
/// use moorline_backend::async_trait;
/// use moorline_engine::{CheckRun, Checker, Pause};
///
/// /// Takes the "command" for the name of a file that must exist.
/// struct FileExists(std::path::PathBuf);
///
/// #[async_trait]
/// impl Checker for FileExists {
///     async fn run(&self, command: &str) -> Result<CheckRun, Pause> {
///         let is_missing = !self.0.join(command).exists();
///         Ok(CheckRun::new(is_missing.then(|| format!("{command} is missing"))))
///     }
/// }
/// ```
#[async_trait]
pub trait Checker: Send + Sync {
    /// Runs the command to its end. The future is dropped if the task is stopped, which must stop the command. After that,
    /// or a crash, it is called again for the same answer.
    ///
    /// # Errors
    /// If the command cannot be started. The task then pauses, and the attempt does not count.
    async fn run(&self, command: &str) -> Result<CheckRun, Pause>;
}

/// One run of a check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckRun {
    /// What it printed, if it failed. The agent is given this.
    pub failure: Option<String>,
    /// What the user should know.
    pub notices: Vec<String>,
}

impl CheckRun {
    /// A run that failed with this output, or with `None` passed.
    pub fn new(failure: Option<String>) -> Self {
        Self { failure, notices: Vec::new() }
    }
}

impl Driver<'_> {
    /// Gives the prompt of another turn if the answer of this one does not pass.
    pub(crate) async fn check_answer(
        &mut self,
        rig: &Rig,
        turn: u32,
    ) -> Result<Option<String>, Halt> {
        let (Some(command), Some(checker)) = (self.options.check.clone(), &rig.checker) else {
            return Ok(None);
        };
        // Commit the answer first, so that a crash during a long check does not lose it.
        self.journal.commit().await?;
        self.signals.read_inbox().await?;
        // Children settle first, or one could change the files after the check has passed.
        let children = self.signals.inbox.children.clone();
        self.signals.unless_halted(self.waiter.settle_children(&children)).await??;
        // A stop hook may change files too, so it also runs before the check.
        if let Some(boundary) = &rig.boundary
            && !self.signals.unless_halted(boundary.accepts_answer()).await?
        {
            return Ok(None);
        }
        let CheckRun { failure, notices } =
            self.signals.unless_halted(checker.run(&command)).await??;
        self.journal.note(&notices)?;

        let attempt = match &self.journal.ledger.check {
            Some(last) if last.turn == turn => last.result.attempts,
            Some(last) => last.result.attempts + 1,
            None => 1,
        };
        let (passed, output) = (failure.is_none(), failure.unwrap_or_default());
        let attempts = self.options.attempts.unwrap_or(TaskOptions::DEFAULT_ATTEMPTS);
        self.journal.append(Record::Checked { turn, attempt, passed, output })?;
        match &self.journal.ledger.check {
            Some(last) if !passed && attempt < attempts => Ok(Some(format!(
                "This check failed (attempt {attempt} of {attempts}). Mend the cause, without weakening the check or its tests, and then answer again.\n\n$ {command}\n{}",
                last.output
            ))),
            _ if passed => Ok(None),
            _ => Err(Halt::BoundReached(Bound::Attempts)),
        }
    }

    pub(crate) fn out_of_attempts(&self) -> Settlement {
        let mut settlement = Settlement::at_bound(Bound::Attempts);
        if let Some(last) = &self.journal.ledger.check {
            let output = last.output.trim_end();
            let end =
                &output[output.ceil_char_boundary(output.len().saturating_sub(MAX_QUOTED_BYTES))..];
            let attempts = match last.result.attempts {
                1 => "1 attempt".into(),
                many => format!("{many} attempts"),
            };
            settlement.error = Some(format!("the check did not pass in {attempts}:\n{end}"));
        }
        settlement
    }
}
