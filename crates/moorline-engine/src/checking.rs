//! A command that an answer must pass. Its runs are journalled by turn, so a restart uses up no attempt.

use moorline_backend::async_trait;

use crate::{Bound, Pause, Record, Rig, Settlement, driver::Driver, signals::Halt};

const DEFAULT_ATTEMPTS: u32 = 3;
/// How much of the end of the last output a failed task's error quotes.
const MAX_QUOTED_BYTES: usize = 2000;

/// Runs a task's [check](crate::TaskOptions::check) in its folder.
#[async_trait]
pub trait Checker: Send + Sync {
    /// Runs the command to its end. It may be dropped, and asked again for the same answer.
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
        // The answer was paid for, and a check may take long.
        self.journal.commit().await?;
        self.signals.read_mail().await?;
        // A child could otherwise undo what has passed.
        let children = self.signals.mailbox.children.clone();
        self.signals.guard(self.waiter.settle_children(&children, false)).await??;
        // So could a stop hook.
        if let Some(boundary) = &rig.boundary
            && !self.signals.guard(boundary.accepts_answer()).await?
        {
            return Ok(None);
        }
        let CheckRun { failure, notices } = self.signals.guard(checker.run(&command)).await??;
        self.journal.note(&notices)?;

        let attempt = match &self.journal.ledger.check {
            Some(last) if last.turn == turn => last.result.attempts,
            Some(last) => last.result.attempts + 1,
            None => 1,
        };
        let (passed, output) = (failure.is_none(), failure.unwrap_or_default());
        let attempts = self.options.attempts.unwrap_or(DEFAULT_ATTEMPTS);
        self.journal.append(Record::Checked { turn, attempt, passed, output })?;
        match &self.journal.ledger.check {
            Some(last) if !passed && attempt < attempts => Ok(Some(format!(
                "This check failed (attempt {attempt} of {attempts}). Mend the cause, without weakening the check or its tests, and then answer again.\n\n$ {command}\n{}",
                last.output
            ))),
            _ if passed => Ok(None),
            _ => Err(Halt::Trip(Bound::Attempts)),
        }
    }

    pub(crate) fn out_of_attempts(&self) -> Settlement {
        let mut settlement = Settlement::tripped(Bound::Attempts);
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
