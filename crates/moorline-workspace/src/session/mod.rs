//! The [`Session`]: one agent's tools, terminal, hooks and checkpoints.
//!
//! [`calls`] makes it a [`ToolProvider`], and [`turns`] a [`TurnBoundary`]. [`assembly`] builds its parts.

mod agent_guard;
mod assembly;
mod calls;
mod guard;
mod options;
mod search;
mod turns;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
    sync::Arc,
};

pub(crate) use assembly::SessionState;
use moorline_backend::{CallId, Capability, SessionId, ToolProvider, TurnBoundary};
use moorline_checkpoint::{HunkTracker, Timeline};
use moorline_hooks::{HookEvent, HookInput, HookSet};
pub(crate) use options::Rights;
pub use options::SessionOptions;
use serde_json::Value;

use crate::{
    Activity, WorkspaceError, WorkspaceEventKind,
    blocking::blocking,
    error::Optional,
    facts,
    shared::Shared,
    tools::{Selection, Toolset},
};

/// One agent's place in a workspace. Cheap to clone.
///
/// It is a [`ToolProvider`] and a [`TurnBoundary`]. A call that was not
/// [admitted](ToolProvider::admit) first still passes the guards.
#[derive(Clone)]
pub struct Session {
    pub(crate) state: Arc<SessionState>,
}

impl Session {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        parent: Option<&Self>,
        options: SessionOptions,
    ) -> Result<Self, WorkspaceError> {
        let settings = options.resolve(shared, parent.map(|parent| &parent.state.settings))?;
        // Held until this session is listed, so that no MCP change falls in between.
        let mut followers = shared.followers.lock();
        let state = Arc::new(SessionState::new(shared, settings)?);
        followers.retain(|follower| follower.strong_count() > 0);
        followers.push(Arc::downgrade(&state));
        Ok(Self { state })
    }

    /// Its id.
    pub fn id(&self) -> &SessionId {
        &self.state.settings.id
    }

    /// The session that it was forked from.
    pub fn parent(&self) -> Option<&SessionId> {
        self.state.settings.parent.as_ref()
    }

    /// Where its relative paths start.
    pub fn folder(&self) -> &Path {
        &self.state.settings.place.folder
    }

    /// What it may do.
    pub fn capability(&self) -> Capability {
        self.state.settings.capability
    }

    /// How many generations of forks may descend from it.
    pub fn fork_budget(&self) -> u32 {
        self.state.settings.fork_budget
    }

    /// What its creator attached to it; null if nothing.
    pub fn context(&self) -> &Value {
        &self.state.settings.context
    }

    /// The hooks that it runs.
    pub fn hooks(&self) -> &HookSet {
        &self.state.settings.hooks
    }

    /// The workspace's variables with its own on top, and no secrets.
    pub fn environment(&self) -> BTreeMap<String, String> {
        self.state.jail.environment()
    }

    /// The variables that send an agent's own traffic through this session's proxy, which starts
    /// now if it has not yet. Empty unless [hosts are listed](crate::WorkspaceOptions::allow_host).
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    ///
    /// # Errors
    /// [`WorkspaceError::Process`] if the proxy cannot start.
    pub fn proxy_environment(&self) -> Result<Vec<(String, String)>, WorkspaceError> {
        Ok(self.state.jail.proxy()?.map(|proxy| proxy.environment()).unwrap_or_default())
    }

    /// The sandbox for an agent that brings its own tools. `None` if the mode is off, or is auto and this
    /// system has none, which gives a notice. List the agent's provider among the
    /// [hosts](crate::WorkspaceOptions::allow_host) if the network is closed. Blocks.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    ///
    /// # Errors
    /// [`WorkspaceError::Process`] if a sandbox is required and unavailable, or the proxy cannot start.
    pub fn agent_sandbox(&self) -> Result<Option<crate::AgentSandbox>, WorkspaceError> {
        self.state.jail.agent()
    }

    /// Every `HOST:PORT` that its proxy has refused so far.
    pub fn denied_egress(&self) -> Vec<String> {
        self.state.jail.denied_egress()
    }

    /// Its `events.jsonl`, if the [event log](crate::WorkspaceOptions::event_log) is on.
    pub fn event_log(&self) -> Option<&Path> {
        self.state.recorder.log_path()
    }

    /// Text for the system prompt: the user's and the project's instructions, such as `AGENTS.md`, those
    /// of the MCP servers that are [running](crate::WorkspaceHandle::connect_mcp), and the list of
    /// skills. In a session [for a model](SessionOptions::for_model), facts about the environment come
    /// first; they stay the same through a conversation. Empty if there is none of that. Blocks.
    pub fn instructions(&self) -> String {
        let SessionState { shared, settings, carryover, instructions, .. } = &*self.state;
        let (toolset, mut sections) = (self.state.toolset(), Vec::new());
        if settings.for_model {
            sections.push(facts::describe(
                &shared.setup,
                &settings.place,
                carryover,
                toolset.offers("shell"),
            ));
        }
        sections.extend(instructions.at_start());
        let tools = self.tools();
        let servers = tools.iter().filter_map(|tool| shared.mcp.origin(&tool.name));
        for server in servers.map(|(server, _)| server).collect::<BTreeSet<_>>() {
            let text = shared.mcp.instructions(&server);
            sections.extend(text.map(|text| format!("# From the MCP server `{server}`\n\n{text}")));
        }
        if toolset.offers("skill") {
            sections.push(shared.config.skills.list());
        }
        let mut text = sections.join("\n\n");
        shared.setup.secrets.redact(&mut text);
        text
    }

    /// Its checkpoints, for diffs and rewinds. They cover its root.
    pub fn timeline(&self) -> &Timeline {
        &self.state.settings.timeline
    }

    /// Its hunks.
    pub fn hunk_tracker(&self) -> HunkTracker {
        self.timeline().hunk_tracker()
    }

    /// This session as a backend's tools. An engine offers a task only those that its capability allows, and refuses a
    /// task of another folder. An agent CLI keeps its own tools, which are then held to this session's limits.
    pub fn tool_provider(&self) -> Arc<dyn ToolProvider> {
        Arc::new(self.clone())
    }

    /// This session as an engine's turn boundary.
    pub fn turn_boundary(&self) -> Arc<dyn TurnBoundary> {
        Arc::new(self.clone())
    }

    /// Whether a turn has put it in always-approve mode.
    pub fn always_approve(&self) -> bool {
        self.state.turns.lock().always_approve
    }

    /// What it is doing.
    pub fn activity(&self) -> Activity {
        let open_turns = usize::from(self.state.turns.lock().open);
        let calls = self.state.calls.lock().running();
        let background_tasks = self.state.tool_context.terminal.running_tasks();
        Activity { open_turns, calls, background_tasks, draining: self.state.shared.is_draining() }
    }

    /// Stops a running call and its processes. Returns whether there was one.
    pub fn cancel_call(&self, call: &CallId) -> bool {
        self.state.calls.lock().cancel(|id| id == call) > 0
    }

    /// Stops every running call, but no background task. Returns how many there were.
    pub fn cancel_calls(&self) -> usize {
        self.state.calls.lock().cancel(|_| true)
    }

    /// Frees the id, stops the calls, the shell and the background tasks, waits until they are gone
    /// and runs the session-end hooks. Other clones then refuse all work. A
    /// [lasting shell](SessionOptions::shell) is left running.
    ///
    /// Returns the notices that no turn boundary has given yet.
    pub async fn end(&self) -> Vec<String> {
        self.state.ended.get_or_init(|| self.end_once()).await;
        self.state.recorder.take_notices()
    }

    async fn end_once(&self) {
        let state = &self.state;
        if !state.ending.is_cancelled() {
            state.ending.cancel();
            state.shared.setup.count(|metrics| metrics.sessions.dec());
            if let Some(sessions) = state.shared.sessions.upgrade() {
                sessions.lock().remove(self.id());
            }
        }
        state.shared.navigation.files.close_where(|owner| owner.session == self.id().as_str());
        match state.settings.shell {
            Some(_) => state.tool_context.terminal.release_processes().await,
            None => state.tool_context.terminal.closed().await,
        }
        if state.turns.lock().close() {
            state.hooks.run(HookEvent::SessionEnd, HookInput::session_end).await;
        }
        state.hooks.finish().await;
        let session = self.clone();
        let tidy = blocking(move || {
            if session.state.settings.shell.is_none() {
                session.state.jail.close();
            }
            session.state.tool_context.editor.note.remove_if_empty();
        });
        tidy.await.or_log("tidy up", self.folder());
        state.recorder.record(WorkspaceEventKind::SessionEnded);
        state.recorder.flush().await;
    }

    pub(crate) fn rebuild_tools(&self) {
        let SessionState { shared, settings, tool_context, ending, .. } = &*self.state;
        if !ending.is_cancelled() && matches!(*settings.tools, Selection::All | Selection::Named(_))
        {
            let (tool_context, tools) = (Arc::clone(tool_context), Arc::clone(&settings.tools));
            self.swap_tools(|| {
                Toolset::new(
                    tool_context,
                    tools,
                    settings.capability,
                    &shared.mcp,
                    &mut shared.latest_tools.lock(),
                )
            });
        }
    }

    fn swap_tools(&self, build: impl FnOnce() -> Toolset) {
        let mut toolset = self.state.toolset.lock();
        let old = std::mem::replace(&mut *toolset, build());
        self.state.shared.setup.count(|metrics| {
            metrics.toolset_swaps.inc();
            if !Arc::ptr_eq(&old.tool_context.terminal, &toolset.tool_context.terminal) {
                metrics.orphaned_terminals.inc();
            }
        });
        drop(toolset);
        self.state.recorder.record(WorkspaceEventKind::ToolsChanged);
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("id", self.id()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use crate::{SessionOptions, WorkspaceHandle, WorkspaceMetrics, WorkspaceOptions};

    #[test]
    fn the_tripwire_fires_only_when_a_swap_changes_the_terminal() {
        let root = tempfile::tempdir().unwrap();
        let metrics = WorkspaceMetrics::register(&prometheus::Registry::new()).unwrap();
        let options = WorkspaceOptions::new(root.path()).metrics(metrics.clone());
        let handle = WorkspaceHandle::open(options).unwrap();
        let [session, stranger] =
            ["a", "b"].map(|id| handle.create_session(SessionOptions::new(id)).unwrap());
        session.rebuild_tools();
        assert_eq!(metrics.orphaned_terminals.get(), 0);

        session.swap_tools(|| stranger.state.toolset());
        assert_eq!(metrics.orphaned_terminals.get(), 1);
    }
}
