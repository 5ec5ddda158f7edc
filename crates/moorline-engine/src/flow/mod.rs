//! Driving a task whose body is a program's own code. The driver stays the only writer of the journal, and the code
//! sends it requests.

mod site;
mod step;

use std::sync::Arc;

use moorline_backend::{Approval, EventKind, ToolCall, ToolOutput, TurnResult, async_trait};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::site::{FlowAttach, Request};
pub use self::{
    site::FlowSite,
    step::{StepEnd, StepStart},
};
use crate::{
    Bound, FlowCall, Pause, PauseCode, Record, Settlement, Snapshots, driver::Driver, signals::Halt,
};

/// How many requests may wait for the driver, and so share one sync.
const MAX_REQUESTS: usize = 256;

/// The code of a flow: a task that a program's own code carries out, and no agent. Write one with `moorline-flow`,
/// which replays the steps that are recorded.
///
/// The engine gets it from [`WaitOptions::flow`](crate::WaitOptions::flow), or else from
/// [`Provisioner::flow`](crate::Provisioner::flow).
///
/// ```
/// use moorline_backend::async_trait;
/// use moorline_engine::{FlowBody, FlowSite};
/// use serde_json::Value;
///
/// struct ReturnsItsInput;
///
/// #[async_trait]
/// impl FlowBody for ReturnsItsInput {
///     async fn run(&self, site: FlowSite) -> Result<Value, String> {
///         let call = site.task().flow.as_ref().ok_or("this task is no flow")?;
///         Ok(call.input.clone())
///     }
/// }
/// ```
#[async_trait]
pub trait FlowBody: Send + Sync {
    /// Runs the flow from its beginning, at each attach. It is dropped when the attach ends. The value becomes the
    /// task's answer.
    ///
    /// # Errors
    /// Words for a person, which fail the task for good. To go on later instead, call [`FlowSite::pause`].
    async fn run(&self, site: FlowSite) -> Result<Value, String>;
}

/// The driver's side of a [`FlowSite`].
struct FlowRequests {
    requests: mpsc::Receiver<Request>,
    questions: Vec<(Box<ToolCall>, oneshot::Sender<Approval>)>,
    snapshots: Option<Arc<dyn Snapshots>>,
}

impl Driver<'_> {
    pub(crate) async fn run_flow(&mut self, call: &FlowCall) -> Result<Settlement, Halt> {
        self.signals.check()?;
        let engine = &self.waiter.engine;
        let Some(body) = self.goal.flow.clone().or_else(|| engine.provisioner.flow(&call.name))
        else {
            let why = format!(
                "this process does not have the code of the flow `{}`; run the program that has",
                call.name
            );
            return Err(Pause::new(PauseCode::Program, why).into());
        };
        let folder = self.workspace();
        let arriving = engine.provisioner.files_of_flow(engine, self.task, &folder);
        let snapshots = self.signals.unless_halted(arriving).await??;
        self.note_workspace(folder.clone())?;
        if self.journal.ledger.turns == 0 {
            // A flow has a single turn, which its questions to a person belong to.
            let (message, context) = (self.task.first_message(), Vec::new());
            self.journal.append(Record::TurnStarted {
                turn: 1,
                message,
                context,
                blocked: None,
            })?;
        }
        // Called to look up the budgets. Holding them keeps their totals cached from one child to the next.
        self.is_over_budget().await?;
        self.journal.flush().await?;

        let (sender, requests) = mpsc::channel(MAX_REQUESTS);
        let (children, stop_children) = (TaskTracker::new(), CancellationToken::new());
        let stop_on_drop = stop_children.clone().drop_guard();
        let site = FlowSite {
            attach: Arc::new(FlowAttach {
                waiter: self.waiter.clone(),
                task: self.task.clone(),
                folder,
                earlier_children: self.signals.inbox.children.iter().copied().collect(),
                requests: sender,
                children: children.clone(),
                stop_children,
            }),
        };
        let mut pending = FlowRequests { requests, questions: Vec::new(), snapshots };
        let ended = self.serve(&mut pending, body.run(site.clone())).await;
        drop(stop_on_drop);
        pending.requests.close();
        // Write the records that are still queued, so that a step which has just finished does not count as cut off.
        let last_records = match &ended {
            Err(Halt::LockLost) => Ok(()),
            _ => self.take_requests(&mut pending, None).await,
        };
        children.close();
        children.wait().await;
        let result = ended?;
        last_records?;
        self.conclude(result).await
    }

    async fn serve<T>(
        &mut self,
        pending: &mut FlowRequests,
        body: impl Future<Output = T>,
    ) -> Result<T, Halt> {
        let mut body = std::pin::pin!(body);
        loop {
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    signal?;
                    self.signals.read_inbox().await?;
                }
                Some(request) = pending.requests.recv() => self.take_requests(pending, Some(request)).await?,
                result = &mut body => return Ok(result),
            }
            self.answer_questions(pending).await?;
        }
    }

    /// Takes `first` and all that wait behind it, with one sync.
    async fn take_requests(
        &mut self,
        pending: &mut FlowRequests,
        first: Option<Request>,
    ) -> Result<(), Halt> {
        let waiting = std::iter::from_fn(|| pending.requests.try_recv().ok()).take(MAX_REQUESTS);
        let requests = Vec::from_iter(first.into_iter().chain(waiting));
        if let Some(snapshots) = &pending.snapshots
            && requests.iter().any(|it| matches!(it, Request::Append { save_files: true, .. }))
            && let Some(name) = snapshots.capture().await?
        {
            self.journal.append(Record::Snapshot { name })?;
        }
        let (mut replies, mut must_sync, mut pause) = (Vec::new(), false, None);
        for request in requests {
            match request {
                Request::Append { record, sync, done, .. } => {
                    self.journal.append(*record)?;
                    replies.push((done, self.journal.last_seq));
                    must_sync |= sync;
                }
                Request::Ask { call, answer } => {
                    self.journal
                        .append(Record::Agent(EventKind::approval_request((*call).clone())))?;
                    pending.questions.push((call, answer));
                    self.waiter.leave_place();
                    must_sync = true;
                }
                Request::Pause(asked) => pause = pause.or(Some(asked)),
            }
        }
        if must_sync {
            self.journal.commit().await?;
        } else {
            self.journal.flush().await?;
        }
        for (done, seq) in replies {
            if done.send(seq).is_err() {
                tracing::trace!(seq, "a step was dropped while it was being recorded");
            }
        }
        pause.map_or(Ok(()), |pause| Err(pause.into()))
    }

    /// Passes on the answers that have come, and withdraws the questions that the flow no longer waits for.
    async fn answer_questions(&mut self, pending: &mut FlowRequests) -> Result<(), Halt> {
        for (call, asker) in std::mem::take(&mut pending.questions) {
            let answer = self.signals.inbox.answer_to(&call).cloned();
            let output = match &answer {
                Some(answer) => ToolOutput::of_answer(answer),
                None if asker.is_closed() => {
                    ToolOutput::error("The flow has gone on without an answer.")
                }
                None => {
                    pending.questions.push((call, asker));
                    continue;
                }
            };
            self.journal
                .append(Record::Agent(EventKind::ToolResult { call_id: call.id, output }))?;
            self.journal.flush().await?;
            self.signals.unless_halted(self.waiter.take_place()).await?;
            if answer.is_some_and(|answer| asker.send(answer).is_err()) {
                tracing::debug!("an answer came just as the flow went on without it");
            }
        }
        Ok(())
    }

    async fn conclude(&mut self, result: Result<Value, String>) -> Result<Settlement, Halt> {
        match result {
            Ok(value) => {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                Ok(Settlement::of_turn(&TurnResult::answer(text).with_structured(value)))
            }
            Err(error) => {
                // Its children see a cancel or the deadline too, and the flow may have failed for that.
                self.signals.read_inbox().await?;
                let stopped_by = self.is_over_budget().await?.then_some(Bound::CostBudget);
                Ok(Settlement { stopped_by, ..Settlement::failed(error) })
            }
        }
    }
}
