//! Notices the processes that a call leaves running, as with `&`, which no agent reports.

use std::time::Duration;

use moorline_process::Child;

use crate::dialect::Report;

/// Stands for all of them, as one background job.
const JOB: &str = "processes that calls left running";
const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Orphans {
    /// Those that were there before the first call, and so are the agent's own helpers.
    helpers: Option<Vec<u32>>,
    are_running: bool,
}

impl Orphans {
    /// What must be reported ahead of `report`.
    pub(super) fn before(&mut self, report: &Report, agent: &Child) -> Option<Report> {
        match report {
            Report::Call(..) if self.helpers.is_none() => {
                self.helpers = Some(agent.orphans());
                None
            }
            Report::Finished(..) | Report::Ran { .. } if !self.are_running && self.exist(agent) => {
                self.are_running = true;
                Some(Report::InBackground(JOB.into()))
            }
            _ => None,
        }
    }

    /// Waits until those that were reported have ended. Cancel-safe.
    pub(super) async fn ended(&mut self, agent: &Child) -> Report {
        if !self.are_running {
            return std::future::pending().await;
        }
        while self.exist(agent) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
        self.are_running = false;
        Report::BackgroundOver(JOB.into())
    }

    fn exist(&self, agent: &Child) -> bool {
        let helpers = self.helpers.as_deref().unwrap_or_default();
        agent.orphans().iter().any(|orphan| !helpers.contains(orphan))
    }
}
