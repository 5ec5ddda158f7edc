//! What a flow needs of the program around it. The `moorline` crate is such a host.

use std::{path::PathBuf, time::Duration};

use moorline_backend::{Capability, async_trait};
use moorline_engine::{FlowSite, Pause, TaskOptions, TaskRequest};
use moorline_store::TaskId;
use serde_json::Value;

use crate::{Landed, Landing, Obstacle, Output};

/// What a flow needs of the program around it: agents by name, shells and landing. The `moorline` crate has one, so
/// implement this only to run flows without that.
///
/// Any method may be dropped, and called again for the same thing after a crash.
///
/// ```
/// use moorline_backend::async_trait;
/// use moorline_engine::{FlowSite, Pause, PauseCode, TaskOptions};
/// use moorline_flow::{Ask, Changes, Host, Landed, Landing, Obstacle, Shell};
/// use moorline_store::TaskId;
///
/// /// Runs agents, and has neither shells nor landing.
/// struct AgentsOnly;
///
/// #[async_trait]
/// impl Host for AgentsOnly {
///     async fn spawn(&self, site: &FlowSite, ask: &Ask) -> Result<(), Pause> {
///         let mut options = TaskOptions::default();
///         options.agent = Some(ask.agent.clone());
///         options.isolate = ask.isolate;
///         options.capability = ask.capability;
///         (options.check, options.attempts) = ask.check.clone().unzip();
///         site.engine().spawn(ask.request(options)).await?;
///         Ok(())
///     }
///
///     async fn shell(&self, _: &FlowSite, _: Option<TaskId>) -> Result<Box<dyn Shell>, Pause> {
///         Err(Pause::new(PauseCode::Program, "this host runs no commands"))
///     }
///
///     async fn land(&self, _: &FlowSite, _: Changes, _: &Landing) -> Result<Result<Landed, Obstacle>, Pause> {
///         Ok(Err(Obstacle::Refused("this host lands nothing".into())))
///     }
/// }
/// ```
#[async_trait]
pub trait Host: Send + Sync {
    /// Records the task that [`Ask::request`] gives for the named agent. The flow then drives it.
    ///
    /// # Errors
    /// If there is no such agent, or the task cannot be stored. The flow pauses before the step has begun.
    async fn spawn(&self, site: &FlowSite, ask: &Ask) -> Result<(), Pause>;

    /// Told before the flow drives a child, new or not, so that it can be given to another agent.
    ///
    /// # Errors
    /// If the child cannot be made ready. The flow pauses.
    async fn before_wait(&self, _site: &FlowSite, _child: TaskId) -> Result<(), Pause> {
        Ok(())
    }

    /// A shell in the private folder of the task `beside`, or else in the flow's own.
    ///
    /// # Errors
    /// If the folder or its sandbox cannot be had. The flow pauses, and the command does not count as begun.
    async fn shell(&self, site: &FlowSite, beside: Option<TaskId>)
    -> Result<Box<dyn Shell>, Pause>;

    /// Merges changes into the flow's folder, once however often it is asked. An [`Obstacle`] is recorded as the step's
    /// error.
    ///
    /// # Errors
    /// Trouble that a later try may not meet. The flow pauses, and asks again when it goes on.
    async fn land(
        &self,
        site: &FlowSite,
        changes: Changes,
        landing: &Landing,
    ) -> Result<Result<Landed, Obstacle>, Pause>;

    /// The task that last worked on the changes of `task`: itself, or one that a landing gave them to.
    ///
    /// # Errors
    /// If the tasks cannot be read. The flow pauses.
    async fn last_resolver(&self, _site: &FlowSite, task: TaskId) -> Result<TaskId, Pause> {
        Ok(task)
    }
}

/// Runs one command of a flow. The flow gets a shell from [`Host::shell`], calls [`run`](Self::run) at most once, and
/// then [`close`](Self::close). Dropping it must stop the command and all that it started.
///
/// ```
/// use std::time::Duration;
///
/// use moorline_backend::async_trait;
/// use moorline_engine::Pause;
/// use moorline_flow::{Output, Shell};
///
/// struct DryRun;
///
/// #[async_trait]
/// impl Shell for DryRun {
///     async fn run(&mut self, line: &str, _timeout: Duration) -> Output {
///         Output::new(Some(0), format!("would run: {line}"))
///     }
///
///     async fn close(self: Box<Self>) -> Result<(), Pause> {
///         Ok(())
///     }
/// }
/// ```
#[async_trait]
pub trait Shell: Send {
    /// Runs a line to its end, or kills it after `timeout`. A line that is killed or cannot be run has no exit code.
    async fn run(&mut self, line: &str, timeout: Duration) -> Output;

    /// Stops what the line has left running, and keeps what it has changed.
    ///
    /// # Errors
    /// If the changes cannot be kept. The flow pauses with no result for the command, which then counts as cut off.
    async fn close(self: Box<Self>) -> Result<(), Pause>;
}

/// What is to land.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Changes {
    /// The settled task that last worked in their private folder. It may be a reviewer's.
    pub task: TaskId,
    /// The task whose agent and conversation get what has to be resolved.
    pub author: TaskId,
    /// Whether an earlier try at this landing was cut off.
    pub may_have_landed: bool,
}

/// A flow's question to an agent.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ask {
    /// The agent's name.
    pub agent: String,
    /// Whether it works in a private folder.
    pub is_private: bool,
    /// Whether that folder is to be made for it.
    pub isolate: bool,
    /// Narrows what it may do.
    pub capability: Option<Capability>,
    /// A command that its answer must pass, and how many attempts it has.
    pub check: Option<(String, u32)>,
    pub(crate) output_schema: Option<Value>,
    pub(crate) prompt: String,
    pub(crate) id: TaskId,
    pub(crate) flow: TaskId,
    pub(crate) step: String,
    pub(crate) workspace: PathBuf,
    pub(crate) files_from: Option<TaskId>,
    pub(crate) conversation: Option<TaskId>,
}

impl Ask {
    /// The task to spawn, given the agent's options with the fields above applied.
    pub fn request(&self, mut options: TaskOptions) -> TaskRequest {
        options.output_schema = self.output_schema.clone().or(options.output_schema);
        let request = TaskRequest::new(&self.workspace, self.prompt.as_str())
            .options(options)
            .with_id(self.id)
            .for_step(self.flow, &self.step);
        match self.files_from {
            Some(previous) if self.conversation == Some(previous) => request.continuing(previous),
            Some(previous) => request.continuing(previous).in_conversation_of(self.conversation),
            None => request,
        }
    }
}
