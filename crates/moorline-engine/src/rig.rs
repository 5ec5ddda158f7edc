//! What a task runs on, and who provides it.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::{
    AgentBackend, Guard, HostError, Secrets, ToolHost, ToolProvider, TurnBoundary, async_trait,
    both_guards,
};
use moorline_store::TaskId;
use serde_json::Value;

use crate::{Checker, Engine, FlowBody, Pause, Task, TaskOptions};

/// Builds the [`Rig`] that a task runs on. If every task can have the same one, a `Rig` is itself a provisioner.
///
/// A task may be driven by many processes in turn, and each builds the rig anew from the [`Site`]. So whatever must
/// stay the same belongs in the task's options or in [`Rig::pin`]. Only [`provision`](Self::provision) has no default.
///
/// ```
/// use std::sync::Arc;
///
/// use moorline_backend::{AgentBackend, async_trait};
/// use moorline_engine::{Pause, PauseCode, Provisioner, Rig, Site};
///
/// struct ByAgentName {
///     reviewer: Arc<dyn AgentBackend>,
///     coder: Arc<dyn AgentBackend>,
/// }
///
/// #[async_trait]
/// impl Provisioner for ByAgentName {
///     async fn provision(&self, site: Site) -> Result<Rig, Pause> {
///         match site.task.options.agent.as_deref() {
///             Some("reviewer") => Ok(Rig::new(self.reviewer.clone())),
///             Some("coder") | None => Ok(Rig::new(self.coder.clone())),
///             Some(other) => Err(Pause::new(PauseCode::Program, format!("there is no agent `{other}`"))),
///         }
///     }
/// }
/// ```
#[async_trait]
pub trait Provisioner: Send + Sync {
    /// Builds a rig. It is called at each attach that has a turn to run or to close, and again whenever the task
    /// changes agent or has waited for a limit to end. An attach that only settles the task needs no rig.
    ///
    /// The future is dropped if the task is cancelled, its deadline passes or the wait ends. No [`Teardown`] runs then,
    /// so dropping must stop whatever has been started.
    ///
    /// # Errors
    /// The task pauses with this reason, and the next attach calls again. If the pause is [about the
    /// agent](Pause::is_about_the_agent), the task's fallbacks are tried first.
    async fn provision(&self, site: Site) -> Result<Rig, Pause>;

    /// Called when the `spawn` tool's isolated `child` has settled. If it succeeded, merge its changes into the folder
    /// of its parent, whose [workspace](Site::workspace) is given. It may be dropped and called again for the same
    /// child, and must merge only once.
    ///
    /// The inner result is for the parent's model: what has landed, or why nothing has.
    ///
    /// # Errors
    /// The parent pauses with this reason, and calls again when it goes on.
    async fn land_child(
        &self,
        _engine: &Engine,
        _child: TaskId,
        _workspace: &Path,
    ) -> Result<Result<String, HostError>, Pause> {
        Ok(Err(HostError::Refused("this engine cannot land a child's changes".into())))
    }

    /// Whether it can give a task a [private folder](Task::private_folder).
    fn isolates(&self) -> bool {
        false
    }

    /// The name of the backend that a task with these options gets, for reports. It must start nothing.
    fn backend_name(&self, _options: &TaskOptions) -> Option<String> {
        None
    }

    /// Called when a wait begins to drive a task, or finds at its first look that the task has settled. It is for
    /// following the journal in the background, and must not block. The value that it returns is dropped when that
    /// attach is over.
    fn observe_attach(&self, _engine: &Engine, _task: &Task) -> Option<Box<dyn Send>> {
        None
    }

    /// Words to add to the message of a pause that another agent might not meet, such as how to move the task to one.
    /// `task` has the options of its present agent, and all its others as fallbacks.
    async fn advice_on(&self, _engine: &Engine, _pause: &Pause, _task: &Task) -> Option<String> {
        None
    }

    /// The code of the flow with this name, for a wait that [brings none](crate::WaitOptions::flow).
    fn flow(&self, _name: &str) -> Option<Arc<dyn FlowBody>> {
        None
    }

    /// Asked at each attach to a flow, which is to work in `folder`. If files follow their tasks between machines, it
    /// brings them there, and gives what saves them after each step.
    ///
    /// # Errors
    /// If the files cannot be brought. The flow pauses. The future may be dropped, as that of `provision` may.
    async fn files_of_flow(
        &self,
        _engine: &Engine,
        _flow: &Task,
        _folder: &Path,
    ) -> Result<Option<Arc<dyn Snapshots>>, Pause> {
        Ok(None)
    }
}

/// A task that needs a rig.
#[non_exhaustive]
pub struct Site {
    /// The engine that is asking.
    pub engine: Engine,
    /// The request, with the options of the agent that it has now.
    pub task: Task,
    /// The folder to work in, which is no longer the request's if the task has moved.
    pub workspace: PathBuf,
    /// Child tasks and memory, for the tools.
    pub host: Arc<dyn ToolHost>,
    /// The [`Rig::pin`] of the task's first run, or else its parent's.
    pub pinned: Option<Value>,
    /// The names of the task's committed [`Snapshots`], oldest first.
    pub snapshots: Vec<String>,
    /// Whether the task is stopping, and the rig only closes its last turn. No model is asked and no
    /// tool is called, so nothing needs starting for them.
    pub stopping: bool,
}

/// The parts that a task runs on. Start from [`Rig::new`] and set fields.
///
/// A rig is also a [`Provisioner`] that gives every task a copy of itself.
#[derive(Clone)]
#[non_exhaustive]
pub struct Rig {
    /// Runs each turn as one single-shot session.
    pub backend: Arc<dyn AgentBackend>,
    /// Where a task with a [private folder](Task::private_folder) works. Without it, such a task pauses.
    pub folder: Option<PathBuf>,
    /// The tools, for a backend that takes the host's.
    pub tools: Option<Arc<dyn ToolProvider>>,
    /// Tools that go beside those, or beside an agent's own, whichever backend it is.
    pub added_tools: Option<Arc<dyn ToolProvider>>,
    /// Judges every call, whichever backend runs it.
    pub guard: Option<Arc<dyn Guard>>,
    /// Told when turns begin and end.
    pub boundary: Option<Arc<dyn TurnBoundary>>,
    /// Saves the files with each call that has effects, or with each turn if the agent runs its own tools.
    pub snapshots: Option<Arc<dyn Snapshots>>,
    /// Runs the task's [check](crate::TaskOptions::check). Without it, such a task pauses.
    pub checker: Option<Arc<dyn Checker>>,
    /// Run before the attach ends.
    pub teardown: Option<Arc<dyn Teardown>>,
    /// The model for a task that names none.
    pub model: Option<String>,
    /// Goes at the end of the system prompt.
    pub instructions: Option<String>,
    /// Variables for the agent's process.
    pub env: BTreeMap<String, String>,
    /// Configuration that the task must keep even if its files change. Only the first run's is stored.
    pub pin: Option<Value>,
    /// What the user should know.
    pub notices: Vec<String>,
    /// Blanked out of tool output and answers before they are stored.
    pub secrets: Secrets,
}

impl Rig {
    /// A backend alone.
    pub fn new(backend: Arc<dyn AgentBackend>) -> Self {
        Self {
            backend,
            folder: None,
            tools: None,
            added_tools: None,
            guard: None,
            boundary: None,
            snapshots: None,
            checker: None,
            teardown: None,
            model: None,
            instructions: None,
            env: BTreeMap::new(),
            pin: None,
            notices: Vec::new(),
            secrets: Secrets::default(),
        }
    }

    /// Sets [`tools`](Self::tools).
    #[must_use]
    pub fn with_tools(self, tools: Arc<dyn ToolProvider>) -> Self {
        Self { tools: Some(tools), ..self }
    }

    /// Sets [`added_tools`](Self::added_tools).
    #[must_use]
    pub fn with_added_tools(self, tools: Arc<dyn ToolProvider>) -> Self {
        Self { added_tools: Some(tools), ..self }
    }

    /// Adds a [`guard`](Self::guard), after any that it has.
    #[must_use]
    pub fn with_guard(mut self, guard: Arc<dyn Guard>) -> Self {
        self.guard = Some(match self.guard {
            Some(earlier) => both_guards(earlier, guard),
            None => guard,
        });
        self
    }

    /// Sets [`boundary`](Self::boundary).
    #[must_use]
    pub fn with_boundary(self, boundary: Arc<dyn TurnBoundary>) -> Self {
        Self { boundary: Some(boundary), ..self }
    }
}

#[async_trait]
impl Provisioner for Rig {
    async fn provision(&self, _site: Site) -> Result<Rig, Pause> {
        Ok(self.clone())
    }

    fn backend_name(&self, _options: &TaskOptions) -> Option<String> {
        Some(self.backend.name().into())
    }
}

/// Saves a task's files, so that they can follow it to another machine. Put one in [`Rig::snapshots`].
///
/// The engine journals the name of each snapshot. At a later attach, the provisioner finds the names in
/// [`Site::snapshots`] and restores the files from them.
///
/// ```
/// use moorline_backend::async_trait;
/// use moorline_engine::{Pause, PauseCode, Snapshots};
/// # async fn upload_changed_files() -> std::io::Result<Option<String>> { Ok(None) }
///
/// struct Uploader;
///
/// #[async_trait]
/// impl Snapshots for Uploader {
///     async fn capture(&self) -> Result<Option<String>, Pause> {
///         upload_changed_files().await.map_err(|error| Pause::new(PauseCode::Storage, error))
///     }
/// }
/// ```
#[async_trait]
pub trait Snapshots: Send + Sync {
    /// Durably saves the files and names what was saved; `None` if nothing changed.
    ///
    /// It is called before and after each turn, and after each call with effects unless the agent runs its own tools.
    /// The name is committed together with the result of that call or turn. After a crash in between, the snapshot is
    /// never used.
    ///
    /// # Errors
    /// If the files cannot be saved. The task pauses, and the call or turn does not count as done.
    async fn capture(&self) -> Result<Option<String>, Pause>;
}

/// Stops what a rig started. Put one in [`Rig::teardown`].
///
/// ```
/// use moorline_backend::async_trait;
/// use moorline_engine::Teardown;
/// use tokio_util::{sync::CancellationToken, task::TaskTracker};
///
/// struct Helpers {
///     stop: CancellationToken,
///     running: TaskTracker,
/// }
///
/// #[async_trait]
/// impl Teardown for Helpers {
///     async fn teardown(&self) {
///         self.stop.cancel();
///         self.running.close();
///         self.running.wait().await;
///     }
/// }
/// ```
#[async_trait]
pub trait Teardown: Send + Sync {
    /// Returns once the rig's processes are gone. It is called once for each rig: before the attach ends, or when the
    /// task changes agent or begins to wait for a limit. It is not called if the wait is dropped or the process is
    /// killed.
    async fn teardown(&self);
}

impl fmt::Debug for Rig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rig").field("backend", &self.backend.name()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Site")
            .field("task", &self.task.id)
            .field("workspace", &self.workspace)
            .finish_non_exhaustive()
    }
}
