mod calls;
mod checkpoints;
mod hooks;
mod options;
mod turns;

use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use moorline_backend::{CallId, Capability, SessionId, ToolProvider, TurnBoundary};
use moorline_hooks::{HookInput, HookSet};
pub use options::SessionOptions;
pub(crate) use options::Settings;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::{
    Activity, WorkspaceError, WorkspaceEventKind, instructions,
    jail::Jail,
    recorder::Recorder,
    shared::Shared,
    terminal::Terminal,
    tools::{Selection, Toolset},
};

/// One agent's place in a workspace. Cheap to clone.
///
/// It is a [`ToolProvider`] and a [`TurnBoundary`]. A call that was not
/// [admitted](ToolProvider::admit) first still passes the guards.
#[derive(Clone)]
pub struct Session(pub(crate) Arc<State>);

pub(crate) struct State {
    pub(crate) shared: Arc<Shared>,
    pub(crate) settings: Settings,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) jail: Jail,
    pub(crate) toolset: Mutex<Toolset>,
    terminal: Arc<Terminal>,
    calls: Mutex<calls::Calls>,
    turns: Mutex<turns::Turns>,
    ending: CancellationToken,
    ended: OnceCell<()>,
}

impl Session {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        parent: Option<&Self>,
        options: SessionOptions,
    ) -> Result<Self, WorkspaceError> {
        let settings = options.settle(shared, parent.map(|parent| &parent.0.settings))?;
        let recorder = Arc::new(Recorder::new(settings.id.clone(), Arc::clone(shared)));
        let ending = CancellationToken::new();
        let terminal = Arc::new(Terminal::new(ending.child_token()));
        // Held until this session is listed, so that no MCP change falls in between.
        let mut followers = shared.followers.lock();
        let toolset = Toolset::build(shared, &settings, Arc::clone(&terminal));
        if toolset.offers("shell") {
            shared.enforcement.admit_shell(|notice| recorder.notice(notice))?;
        }
        shared.count(|metrics| metrics.sessions.inc());
        let state = Arc::new(State {
            shared: Arc::clone(shared),
            jail: Jail::new(Arc::clone(shared), &settings, Arc::clone(&recorder)),
            settings,
            recorder,
            toolset: Mutex::new(toolset),
            terminal,
            calls: Mutex::default(),
            turns: Mutex::default(),
            ending,
            ended: OnceCell::new(),
        });
        followers.retain(|follower| follower.strong_count() > 0);
        followers.push(Arc::downgrade(&state));
        Ok(Self(state))
    }

    /// Its id.
    pub fn id(&self) -> &SessionId {
        &self.0.settings.id
    }

    /// The session that it was forked from.
    pub fn parent(&self) -> Option<&SessionId> {
        self.0.settings.parent.as_ref()
    }

    /// Where its relative paths start.
    pub fn folder(&self) -> &Path {
        &self.0.settings.place.folder
    }

    /// What it may do.
    pub fn capability(&self) -> Capability {
        self.0.settings.capability
    }

    /// How many generations of forks may descend from it.
    pub fn fork_budget(&self) -> u32 {
        self.0.settings.fork_budget
    }

    /// What its creator attached to it; null if nothing.
    pub fn context(&self) -> &Value {
        &self.0.settings.context
    }

    /// The hooks that it runs.
    pub fn hooks(&self) -> &HookSet {
        &self.0.settings.hooks
    }

    /// The workspace's variables with its own on top, and no secrets.
    pub fn environment(&self) -> BTreeMap<String, String> {
        self.0.jail.environment()
    }

    /// The variables that send an agent's own traffic through this session's proxy, which starts
    /// now if it has not yet. Empty unless [hosts are listed](crate::WorkspaceOptions::allow_host).
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn proxy_environment(&self) -> Result<Vec<(String, String)>, WorkspaceError> {
        Ok(self.0.jail.proxy()?.map(|proxy| proxy.environment()).unwrap_or_default())
    }

    /// Every `HOST:PORT` that its proxy has refused so far.
    pub fn denied_egress(&self) -> Vec<String> {
        self.0.jail.denied_egress()
    }

    /// Its `events.jsonl`, if the [event log](crate::WorkspaceOptions::event_log) is on.
    pub fn event_log(&self) -> Option<&Path> {
        self.0.recorder.log_path.as_deref()
    }

    /// Text for the system prompt: `AGENTS.md`, else `CLAUDE.md`, of each folder from the root down
    /// to the session's, and the list of skills. Empty if there is none of that.
    pub fn instructions(&self) -> String {
        let State { shared, settings, recorder, .. } = &*self.0;
        let config = shared.options.config_dir.as_deref();
        let mut sections =
            instructions::files(config, &settings.place, |text| recorder.notice(text));
        if self.0.toolset.lock().offers("skill") {
            sections.push(instructions::skill_list(&shared.skills));
        }
        let mut text = sections.join("\n\n");
        shared.secrets.redact(&mut text);
        text
    }

    /// This session as a backend's tools.
    pub fn tool_provider(&self) -> Arc<dyn ToolProvider> {
        Arc::new(self.clone())
    }

    /// This session as an engine's turn boundary.
    pub fn turn_boundary(&self) -> Arc<dyn TurnBoundary> {
        Arc::new(self.clone())
    }

    /// Whether a turn has put it in always-approve mode.
    pub fn always_approve(&self) -> bool {
        self.0.turns.lock().always_approve
    }

    /// What it is doing.
    pub fn activity(&self) -> Activity {
        let open_turns = usize::from(self.0.turns.lock().open);
        let calls = self.0.calls.lock().running();
        let background_tasks = self.0.terminal.running_tasks();
        Activity { open_turns, calls, background_tasks, draining: self.0.shared.is_draining() }
    }

    /// Stops a running call and its processes. Returns whether there was one.
    pub fn cancel_call(&self, call: &CallId) -> bool {
        self.0.calls.lock().cancel(|id| id == call) > 0
    }

    /// Stops every running call, but no background task. Returns how many there were.
    pub fn cancel_calls(&self) -> usize {
        self.0.calls.lock().cancel(|_| true)
    }

    /// Frees the id, stops the calls, the shell and the background tasks, waits until they are gone
    /// and runs the session-end hooks. Other clones then refuse all work.
    ///
    /// Returns the notices that no turn boundary has given yet.
    pub async fn end(&self) -> Vec<String> {
        self.0.ended.get_or_init(|| self.end_once()).await;
        self.0.recorder.take_notices()
    }

    async fn end_once(&self) {
        let state = &self.0;
        if !state.ending.is_cancelled() {
            state.ending.cancel();
            state.shared.count(|metrics| metrics.sessions.dec());
            state.shared.sessions.upgrade().map(|all| all.lock().remove(self.id()));
        }
        state.shared.navigation.files.close_where(|owner| owner.session == self.id().as_str());
        state.terminal.closed().await;
        if state.turns.lock().close() {
            self.run_hooks(moorline_hooks::HookEvent::SessionEnd, HookInput::session_end).await;
        }
        state.jail.close();
        crate::tools::remove_empty_note(state.shared.home(), self.id());
        state.recorder.record(WorkspaceEventKind::SessionEnded);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.ending.is_cancelled()
    }

    pub(crate) fn rebuild_tools(&self) {
        let State { shared, settings, terminal, ending, .. } = &*self.0;
        if !ending.is_cancelled() && !matches!(settings.tools, Selection::Own(_) | Selection::None)
        {
            self.swap_tools(|| Toolset::build(shared, settings, Arc::clone(terminal)));
        }
    }

    fn swap_tools(&self, build: impl FnOnce() -> Toolset) {
        let mut toolset = self.0.toolset.lock();
        let old = std::mem::replace(&mut *toolset, build());
        self.0.shared.count(|metrics| {
            metrics.toolset_swaps.inc();
            if !Arc::ptr_eq(&old.terminal, &toolset.terminal) {
                metrics.orphaned_terminals.inc();
            }
        });
        drop(toolset);
        self.0.recorder.record(WorkspaceEventKind::ToolsChanged);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if !self.ending.is_cancelled() {
            self.ending.cancel();
            self.shared.count(|metrics| metrics.sessions.dec());
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("id", self.id()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{WorkspaceHandle, WorkspaceMetrics, WorkspaceOptions};

    #[test]
    fn the_tripwire_fires_only_when_a_swap_changes_the_terminal() {
        let root = tempfile::tempdir().unwrap();
        let metrics = WorkspaceMetrics::register(&prometheus::Registry::new()).unwrap();
        let options = WorkspaceOptions::new(root.path()).metrics(metrics.clone());
        let session = WorkspaceHandle::open(options)
            .unwrap()
            .create_session(SessionOptions::new("s"))
            .unwrap();
        session.rebuild_tools();
        assert_eq!(metrics.orphaned_terminals.get(), 0);

        let stranger = Arc::new(Terminal::new(CancellationToken::new()));
        session.swap_tools(|| Toolset::build(&session.0.shared, &session.0.settings, stranger));
        assert_eq!(metrics.orphaned_terminals.get(), 1);
    }
}
