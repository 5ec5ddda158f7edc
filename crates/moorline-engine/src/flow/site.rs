//! What a flow's code may ask of the driver that holds its task.

use std::{
    collections::HashSet,
    convert::Infallible,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::FutureExt;
use moorline_backend::{Action, Approval, Question, ToolCall};
use moorline_store::TaskId;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use super::{StepEnd, StepStart};
use crate::{Engine, EngineError, Outcome, Pause, Record, Settlement, Task, wait::Waiter};

pub(super) enum Request {
    /// Is answered with the record's number.
    Append {
        record: Box<Record>,
        sync: bool,
        save_files: bool,
        done: oneshot::Sender<u64>,
    },
    Ask {
        call: Box<ToolCall>,
        answer: oneshot::Sender<Approval>,
    },
    Pause(Pause),
}

/// One attach to a flow's task. Once that has ended, its async methods never return, so that no more of the flow runs.
#[derive(Clone)]
pub struct FlowSite {
    pub(super) attach: Arc<FlowAttach>,
}

pub(super) struct FlowAttach {
    pub(super) waiter: Waiter,
    pub(super) task: Task,
    pub(super) folder: PathBuf,
    pub(super) earlier_children: HashSet<TaskId>,
    pub(super) requests: mpsc::Sender<Request>,
    /// Those that this attach drives, which the driver stops and waits for before it lets go.
    pub(super) children: TaskTracker,
    pub(super) stop_children: CancellationToken,
}

impl FlowSite {
    /// The engine.
    pub fn engine(&self) -> &Engine {
        &self.attach.waiter.engine
    }

    /// The flow's request.
    pub fn task(&self) -> &Task {
        &self.attach.task
    }

    /// The folder to work in, which is no longer the request's if the flow has moved.
    pub fn folder(&self) -> &Path {
        &self.attach.folder
    }

    /// The time by the engine's clock, in Unix milliseconds.
    pub fn now_ms(&self) -> u64 {
        self.engine().now_ms()
    }

    /// Whether this child had been spawned before this attach began.
    pub fn had_child(&self, child: TaskId) -> bool {
        self.attach.earlier_children.contains(&child)
    }

    /// Records that a step begins. With `sync`, the record survives a power loss by the time this returns.
    pub async fn start_step(&self, start: StepStart, sync: bool) {
        let record = Box::new(Record::StepStarted(start));
        self.request(|done| Request::Append { record, sync, save_files: false, done }).await;
    }

    /// Durably records a step's result and gives the record's number. With `save_files`, what has changed in the folder
    /// is recorded with it, where files follow their tasks between machines.
    pub async fn end_step(&self, end: StepEnd, save_files: bool) -> u64 {
        let record = Box::new(Record::StepEnded(end));
        self.request(|done| Request::Append { record, sync: true, save_files, done }).await
    }

    /// Waits for [`Engine::answer`], or for a denial through [`Engine::approve`]. The step's name is the call's id.
    pub async fn ask_person(&self, step: &str, question: &str) -> Approval {
        let arguments = json!({"question": question});
        let action = Action::ask([Question::from_arguments(&arguments)]);
        let call = Box::new(ToolCall::new(step, "ask_user", arguments).with_action(action));
        self.request(|answer| Request::Ask { call, answer }).await
    }

    /// Drives a child, or waits for whoever does, until it settles or pauses. Dropping this stops the child's agent, and
    /// leaves the child resumable.
    ///
    /// # Errors
    /// If the child has been removed, or is of a later release.
    pub async fn wait_for_child(
        &self,
        child: TaskId,
    ) -> Result<Result<Settlement, Pause>, EngineError> {
        let stop = self.attach.stop_children.child_token();
        let waiter = Waiter {
            stop: stop.clone().cancelled_owned().boxed().shared(),
            ..self.attach.waiter.clone()
        };
        let (folder, _stop_on_drop) = (self.attach.folder.clone(), stop.drop_guard());
        // A task of its own, so that the agent is stopped in good order even when the flow's future is just dropped.
        let waiting = async move { waiter.wait_in(child, Some(folder)).await };
        match self.attach.children.spawn(waiting.in_current_span()).await {
            Ok(Ok(Outcome::Settled(settlement))) => Ok(Ok(settlement)),
            Ok(Ok(Outcome::Paused(pause))) => Ok(Err(pause.passed_up_from(child))),
            Ok(Err(error)) => Err(error),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Ok(Ok(Outcome::Unfinished(_))) | Err(_) => std::future::pending().await,
        }
    }

    /// Ends the attach in a pause. Steps that are still running are cut off.
    pub async fn pause(&self, pause: Pause) -> Infallible {
        self.send(Request::Pause(pause)).await;
        std::future::pending().await
    }

    async fn request<T>(&self, make: impl FnOnce(oneshot::Sender<T>) -> Request) -> T {
        let (reply, replied) = oneshot::channel();
        self.send(make(reply)).await;
        match replied.await {
            Ok(reply) => reply,
            Err(_) => std::future::pending().await,
        }
    }

    async fn send(&self, request: Request) {
        if self.attach.requests.send(request).await.is_err() {
            tracing::debug!("a flow goes no further, since its attach has ended");
        }
    }
}

impl fmt::Debug for FlowSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FlowSite").field("task", &self.attach.task.id).finish_non_exhaustive()
    }
}
