//! All that is known of one task.

use std::collections::VecDeque;

use moorline_backend::EventKind;
use moorline_engine::{Record, TaskView};
use moorline_protocol::{PendingApproval, TaskDetails};
use moorline_store::TaskId;

use crate::{Error, Moorline};

impl Moorline {
    /// A task as it stands, with its transcript and what it and its descendants have spent.
    ///
    /// # Errors
    /// If the task does not exist, or cannot be read.
    pub async fn details(&self, task: TaskId) -> Result<TaskDetails, Error> {
        self.details_within(task, usize::MAX).await
    }

    /// The calls of a task's descendants that wait for approval or for an answer.
    ///
    /// # Errors
    /// If the task cannot be read, or the store fails.
    pub async fn waiting_below(&self, view: &TaskView) -> Result<Vec<PendingApproval>, Error> {
        if view.children.is_empty() || view.settlement.is_some() {
            return Ok(Vec::new());
        }
        let calls = self.engine().waiting_calls(view.task.id).await?.into_iter();
        let below = calls.filter(|(task, _)| *task != view.task.id);
        Ok(below.map(|(task, call)| PendingApproval::new(task, call)).collect())
    }

    /// Keeps only as many of the transcript's last records as fit in `max_bytes`.
    pub(crate) async fn details_within(
        &self,
        task: TaskId,
        max_bytes: usize,
    ) -> Result<TaskDetails, Error> {
        let engine = self.engine();
        let mut view = engine.inspect(task).await?;
        if view.folder.is_none() {
            view.folder = self.private_folder(&view.task).await.unwrap_or_default();
        }
        let total = match engine.total_spend(task).await {
            // One child that cannot be read must not hide its parent.
            Err(error) if error.is_about_one_task() => None,
            total => Some(total?),
        };
        let (mut follower, mut lines) = (engine.follower(task), VecDeque::new());
        let (mut bytes, mut omitted) = (0, 0);
        while let Some(entry) = follower.try_next().await? {
            match entry.record {
                Record::Agent(EventKind::TextDelta { .. }) | Record::Pinned { .. } => {}
                _ if entry.json().len() > max_bytes => omitted += 1,
                _ => {
                    bytes += entry.json().len();
                    lines.push_back(entry.json().to_owned());
                }
            }
            while let Some(oldest) = lines.pop_front_if(|_| bytes > max_bytes) {
                (bytes, omitted) = (bytes - oldest.len(), omitted + 1);
            }
        }
        let transcript = lines.into_iter().flat_map(|line| serde_json::from_str(&line)).collect();
        let waiting_below = self.waiting_below(&view).await?;
        let mut details = TaskDetails::new(view, transcript);
        details.waiting_below = waiting_below;
        details.omitted_records = (omitted > 0).then_some(omitted);
        if let Some(total) = total {
            details = details.with_total(total);
        }
        Ok(details)
    }
}
