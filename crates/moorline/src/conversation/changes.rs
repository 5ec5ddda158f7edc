//! A conversation's diffs and rewinds, prompt by prompt.

use moorline_checkpoint::{DiffOptions, DiffReport, RewindOptions, RewindReport};
use moorline_store::TaskId;

use super::Conversation;
use crate::{Error, RewindTarget};

impl Conversation {
    /// What each prompt has changed, less what was rewound, the oldest first. Those with nothing to show are left out.
    ///
    /// # Errors
    /// If a task or its checkpoints cannot be read.
    pub async fn diff(&self, options: DiffOptions) -> Result<Vec<(TaskId, DiffReport)>, Error> {
        let mut reports = Vec::new();
        for task in self.tasks().await? {
            let report = self.0.moorline.diff_with(task, options.clone()).await?;
            if !report.files.is_empty() || !report.unsure.is_empty() || !report.gaps.is_empty() {
                reports.push((task, report));
            }
        }
        Ok(reports)
    }

    /// Takes back the changes of the latest prompt that still has any, and names its task. The model is told with the
    /// next prompt. `None` if there is nothing to take back.
    ///
    /// # Errors
    /// As [`Moorline::rewind`](crate::Moorline::rewind): while a prompt runs, or if someone has changed the same files since.
    pub async fn rewind(
        &self,
        options: RewindOptions,
    ) -> Result<Option<(TaskId, RewindReport)>, Error> {
        let moorline = &self.0.moorline;
        let target = RewindTarget::BeforeTurn(1);
        for task in self.tasks().await?.into_iter().rev() {
            let plan = moorline.rewind(task, None, target, options.dry_run(true)).await;
            let is_nothing = |plan: &RewindReport| plan.paths.is_empty() && plan.git.is_empty();
            match plan {
                Ok(plan) if is_nothing(&plan) && !plan.incomplete => continue,
                // Going on to an earlier prompt would hide that this one's changes stay.
                Ok(plan) if is_nothing(&plan) => return Ok(Some((task, plan))),
                _ => {}
            }
            let mut report = moorline.rewind(task, None, target, options).await?;
            if !self.0.kept.shell.jobs().is_empty() {
                report.notes.push(
                    "background jobs still run, and what they write between prompts stays".into(),
                );
            }
            if !options.is_dry_run() {
                self.0.rewound.lock().push(task);
            }
            return Ok(Some((task, report)));
        }
        Ok(None)
    }

    /// Reverses the latest [`rewind`](Self::rewind) since the conversation was opened. `None` if there is none.
    ///
    /// # Errors
    /// As for a rewind.
    pub async fn undo_rewind(
        &self,
        options: RewindOptions,
    ) -> Result<Option<(TaskId, RewindReport)>, Error> {
        let Some(task) = self.0.rewound.lock().last().copied() else { return Ok(None) };
        let report = self.0.moorline.rewind(task, None, RewindTarget::Undo, options).await?;
        if !options.is_dry_run() {
            self.0.rewound.lock().pop();
        }
        Ok(Some((task, report)))
    }
}
