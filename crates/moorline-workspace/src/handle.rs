//! The [`WorkspaceHandle`], which opens a workspace and holds its sessions.

use std::{
    fmt,
    path::Path,
    sync::{Arc, atomic::Ordering},
};

use moorline_backend::SessionId;
use moorline_policy::Rules;
use tokio::{sync::broadcast, task::JoinSet};
use tracing::Instrument;

use crate::{
    ConfigError, Hook, HookSet, ServerConfig, Session, SessionOptions, Trust, WorkspaceError,
    WorkspaceEvent, WorkspaceOptions,
    confine::real_folder,
    shared::{Sessions, Shared},
};

/// A workspace and its sessions. Cheap to clone.
///
/// When the last clone and the last [`Session`] are dropped, every process is killed;
/// [`shutdown`](Self::shutdown) also waits until they are gone.
#[derive(Clone)]
pub struct WorkspaceHandle {
    shared: Arc<Shared>,
    sessions: Arc<Sessions>,
}

/// What is going on in a workspace or a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// Turns that have begun and not ended.
    pub open_turns: usize,
    /// Tool calls that are running or being judged by hooks.
    pub calls: usize,
    /// Background tasks that are running.
    pub background_tasks: usize,
    /// Whether the workspace has stopped taking new sessions and turns.
    pub draining: bool,
}

impl Activity {
    /// Whether there is no turn, call or background task.
    pub fn is_idle(&self) -> bool {
        self.open_turns + self.calls + self.background_tasks == 0
    }
}

impl WorkspaceHandle {
    /// Reads the configuration. A bad file is listed in [`load_errors`](Self::load_errors).
    ///
    /// # Errors
    /// [`WorkspaceError::Folder`] if the root is no folder, and [`WorkspaceError::Io`] if a temporary home is needed
    /// and cannot be made.
    pub fn open(options: WorkspaceOptions) -> Result<Self, WorkspaceError> {
        let sessions = Arc::default();
        Ok(Self { shared: Shared::open(options, Arc::downgrade(&sessions))?, sessions })
    }

    /// The root, with its links resolved.
    pub fn root(&self) -> &Path {
        &self.shared.setup.options.root
    }

    /// Where its sessions' checkpoints are kept.
    pub fn checkpoints(&self) -> &crate::Checkpoints {
        &self.shared.checkpoints
    }

    /// The live searches that its sessions [have opened](Session::open_file_search).
    pub fn file_searches(&self) -> &moorline_search::FileSearches {
        &self.shared.navigation.files
    }

    /// Names another root, such as a worktree, for [`SessionOptions::root`].
    ///
    /// # Errors
    /// [`WorkspaceError::Folder`] if it is no folder.
    pub fn add_root(&self, name: impl Into<String>, folder: &Path) -> Result<(), WorkspaceError> {
        self.shared.roots.lock().insert(name.into(), real_folder(folder)?);
        Ok(())
    }

    /// How the root's own configuration stood when it was opened.
    pub fn trust(&self) -> Trust {
        self.shared.config.trust
    }

    /// The configuration that could not be loaded. A primary session's first turn also gives these
    /// as notices.
    pub fn load_errors(&self) -> &[ConfigError] {
        &self.shared.config.errors
    }

    /// Whether the files still give the hooks, rules, trust and [errors](Self::load_errors) that it was opened with. A
    /// handle never takes up a change, so a program that keeps one for long asks this before each new session, and opens
    /// another if not. Blocks.
    pub fn has_current_guards(&self) -> bool {
        self.shared.config.is_current(&self.shared.setup)
    }

    /// What else the user should hear about the workspace, such as a server that did not start.
    /// A primary session's turn boundaries also give each of these once.
    pub fn notices(&self) -> Vec<String> {
        self.shared.bus.notices_from(0)
    }

    /// Creates a primary session.
    ///
    /// # Errors
    /// If the id is [empty](WorkspaceError::EmptyId) or [in use](WorkspaceError::DuplicateId), or the workspace is
    /// [draining](WorkspaceError::Draining). If `options` name a root, a folder or a tool that is not there, or a
    /// folder outside the root. [`WorkspaceError::Process`] if it has a shell, and a sandbox is required and
    /// unavailable.
    pub fn create_session(&self, options: SessionOptions) -> Result<Session, WorkspaceError> {
        self.insert(None, options)
    }

    /// Creates a session from copies of its parent's settings, except where `options` differs.
    /// It gets a terminal of its own, and can never have a wider capability.
    ///
    /// # Errors
    /// [`WorkspaceError::UnknownParent`], [`WorkspaceError::WiderCapability`] or [`WorkspaceError::ForkBudget`] if
    /// there is no such parent or it cannot give what is asked. Otherwise as [`create_session`](Self::create_session).
    pub fn fork_session(
        &self,
        parent: &SessionId,
        options: SessionOptions,
    ) -> Result<Session, WorkspaceError> {
        self.insert(Some(parent), options)
    }

    fn insert(
        &self,
        parent: Option<&SessionId>,
        options: SessionOptions,
    ) -> Result<Session, WorkspaceError> {
        let mut sessions = self.sessions.lock();
        if self.shared.is_draining() {
            return Err(WorkspaceError::Draining);
        }
        if sessions.contains_key(options.id()) {
            return Err(WorkspaceError::DuplicateId(options.id().clone()));
        }
        let find = |id| {
            sessions.get(id).ok_or_else(|| WorkspaceError::UnknownParent(SessionId::clone(id)))
        };
        let session = Session::new(&self.shared, parent.map(find).transpose()?, options)?;
        sessions.insert(session.id().clone(), session.clone());
        Ok(session)
    }

    /// A live session.
    pub fn session(&self, id: &SessionId) -> Option<Session> {
        self.sessions.lock().get(id).cloned()
    }

    /// The live sessions, ordered by id.
    pub fn sessions(&self) -> Vec<Session> {
        self.sessions.lock().values().cloned().collect()
    }

    /// [Ends](Session::end) `target` at the request of `caller`, who must be that same session.
    ///
    /// # Errors
    /// [`WorkspaceError::NotOwner`] if the two differ, and [`WorkspaceError::UnknownSession`] if there is no such
    /// session.
    pub async fn drop_session(
        &self,
        caller: &SessionId,
        target: &SessionId,
    ) -> Result<(), WorkspaceError> {
        if caller != target {
            return Err(WorkspaceError::NotOwner {
                caller: caller.clone(),
                target: target.clone(),
            });
        }
        self.session(target)
            .ok_or_else(|| WorkspaceError::UnknownSession(target.clone()))?
            .end()
            .await;
        Ok(())
    }

    /// The hooks that a new session would get. Store this to give a later session the same ones.
    pub fn hooks(&self) -> HookSet {
        self.shared.config.hooks.lock().snapshot()
    }

    /// The `permissions` of Claude Code's settings files, as a new session would get them.
    pub fn rules(&self) -> Rules {
        self.shared.config.rules.clone()
    }

    /// Adds a hook for the sessions created from now on.
    pub fn add_hook(&self, hook: Hook) {
        self.shared.config.hooks.lock().add(hook);
    }

    /// Adds or replaces an MCP server, and [connects](Self::connect_mcp).
    pub async fn add_mcp_server(&self, server: ServerConfig) {
        self.shared.mcp.add(server);
        self.connect_mcp().await;
    }

    /// Stops an MCP server. Returns whether there was one of that name.
    pub fn remove_mcp_server(&self, name: &str) -> bool {
        self.shared.mcp.remove(name)
    }

    /// Starts the MCP servers now rather than at the next turn, and waits until each is ready or
    /// has become a [notice](Self::notices).
    pub async fn connect_mcp(&self) {
        self.shared.mcp.connect().await;
    }

    /// Every session's events from now on. A receiver that falls 4,096 behind is told that it lagged.
    pub fn subscribe(&self) -> broadcast::Receiver<WorkspaceEvent> {
        self.shared.bus.subscribe()
    }

    /// The sum of the sessions' activity.
    pub fn activity(&self) -> Activity {
        let mut total = Activity { draining: self.shared.is_draining(), ..Activity::default() };
        for activity in self.sessions().iter().map(Session::activity) {
            total.open_turns += activity.open_turns;
            total.calls += activity.calls;
            total.background_tasks += activity.background_tasks;
        }
        total
    }

    /// Refuses new sessions and turns from now on. Open turns run to their end.
    pub fn drain(&self) {
        self.shared.draining.store(true, Ordering::SeqCst);
    }

    /// Drains, ends every session, stops the MCP and language servers and drops the code indexes.
    pub async fn shutdown(&self) {
        self.drain();
        let end = |session: Session| async move { session.end().await }.in_current_span();
        self.sessions().into_iter().map(end).collect::<JoinSet<_>>().join_all().await;
        self.shared.mcp.shutdown().await;
        self.shared.navigation.shutdown().await;
    }
}

impl fmt::Debug for WorkspaceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkspaceHandle").field("root", &self.root()).finish_non_exhaustive()
    }
}
