use std::{fmt, path::PathBuf, sync::Arc};

use moorline_backend::{Capability, SessionId, ToolHost, ToolProvider};
use moorline_checkpoint::{HunkTracker, Timeline};
use moorline_hooks::HookSet;
use serde_json::Value;

use crate::{
    WorkspaceError,
    confine::{Confinement, real_folder},
    environment::Variables,
    shared::Shared,
    tools::Selection,
};

const DEFAULT_FORK_BUDGET: u32 = 3;

/// How to create or fork a session. In a fork, whatever is not set is copied from the parent.
#[derive(Clone)]
#[must_use]
pub struct SessionOptions {
    id: SessionId,
    root: Option<String>,
    folder: Option<PathBuf>,
    tools: Option<Selection>,
    no_shell: bool,
    capability: Option<Capability>,
    fork_budget: Option<u32>,
    env: Variables,
    context: Option<Value>,
    hooks: Option<HookSet>,
    host: Option<Arc<dyn ToolHost>>,
    hunk_tracker: Option<HunkTracker>,
    subagent: bool,
}

impl SessionOptions {
    /// A session at the workspace's root, with every tool and capability.
    pub fn new(id: impl Into<SessionId>) -> Self {
        Self {
            id: id.into(),
            root: None,
            folder: None,
            tools: None,
            no_shell: false,
            capability: None,
            fork_budget: None,
            env: Variables::new(),
            context: None,
            hooks: None,
            host: None,
            hunk_tracker: None,
            subagent: false,
        }
    }

    /// Confines it to a root named with [`add_root`](crate::WorkspaceHandle::add_root).
    pub fn root(mut self, name: impl Into<String>) -> Self {
        self.root = Some(name.into());
        self
    }

    /// Where its relative paths and its shell start. A relative folder starts at its root.
    pub fn folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// Offers only these tools. An MCP name may end in `*`, as in `mcp__docs__*`.
    pub fn tools(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tools = Some(Selection::Named(names.into_iter().map(Into::into).collect()));
        self
    }

    /// Offers no tools, for an agent that brings its own. No MCP server starts for it, and Claude
    /// Code's hooks are left to that agent. Turn boundaries and the proxy still work.
    pub fn without_tools(mut self) -> Self {
        self.tools = Some(Selection::None);
        self
    }

    /// Offers the caller's tools instead, behind the same hooks. Those with effects need
    /// [`Capability::All`]. Changes among MCP servers leave the session alone.
    pub fn toolset(mut self, tools: Arc<dyn ToolProvider>) -> Self {
        self.tools = Some(Selection::Own(tools));
        self
    }

    /// Withholds the shell, from its forks too.
    pub fn no_shell(mut self, no_shell: bool) -> Self {
        self.no_shell = no_shell;
        self
    }

    /// What it may do.
    pub fn capability(mut self, capability: Capability) -> Self {
        self.capability = Some(capability);
        self
    }

    /// The most generations of forks and `spawn` children below it; 3 by default. A fork never gets
    /// more than its parent's less one.
    pub fn fork_budget(mut self, generations: u32) -> Self {
        self.fork_budget = Some(generations);
        self
    }

    /// Sets a variable on top of the workspace's, or the parent's.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Anything that the caller wants to find again in [`Session::context`](crate::Session::context).
    pub fn context(mut self, context: Value) -> Self {
        self.context = Some(context);
        self
    }

    /// Runs these hooks, such as a stored [snapshot](crate::WorkspaceHandle::hooks), instead of the
    /// workspace's present ones.
    pub fn hooks(mut self, hooks: HookSet) -> Self {
        self.hooks = Some(hooks);
        self
    }

    /// Adds the `spawn` and memory tools. A fork does not inherit it, since a host acts for one task.
    pub fn host(mut self, host: Arc<dyn ToolHost>) -> Self {
        self.host = Some(host);
        self
    }

    /// Records its turns in the timeline of a tracker that the caller keeps, which must be of this
    /// session's root. A fork does not inherit it, since hunks are per session.
    pub fn hunk_tracker(mut self, tracker: HunkTracker) -> Self {
        self.hunk_tracker = Some(tracker);
        self
    }

    /// Marks it as a subagent's. A fork always is.
    pub fn subagent(mut self, subagent: bool) -> Self {
        self.subagent = subagent;
        self
    }

    pub(crate) fn id(&self) -> &SessionId {
        &self.id
    }

    /// Fills in what was left open, and checks the result.
    pub(super) fn settle(
        self,
        shared: &Shared,
        parent: Option<&Settings>,
    ) -> Result<Settings, WorkspaceError> {
        if self.id.as_str().trim().is_empty() {
            return Err(WorkspaceError::EmptyId);
        }
        let (capability, fork_budget) = match parent {
            Some(parent) => {
                let (capability, left) = parent.for_child(self.capability)?;
                (capability, left.min(self.fork_budget.unwrap_or(left)))
            }
            None => (
                self.capability.unwrap_or_default(),
                self.fork_budget.unwrap_or(DEFAULT_FORK_BUDGET),
            ),
        };
        let place = self.place(shared, parent)?;
        if let Some(tools) = &self.tools {
            tools.check(&shared.mcp)?;
        }
        let tools = self.tools.or_else(|| Some(parent?.tools.clone())).unwrap_or(Selection::All);

        let hooks = self.hooks.or_else(|| Some(parent?.hooks.clone()));
        let hooks = hooks.unwrap_or_else(|| shared.hooks.lock().snapshot());
        let mut env = parent.map(|parent| parent.env.clone()).unwrap_or_default();
        env.extend(self.env);
        crate::environment::scrub(&mut env, &shared.secrets);
        let timeline = match self.hunk_tracker {
            Some(tracker) if real_folder(tracker.timeline().folder())? != place.root => {
                return Err(WorkspaceError::OutsideRoot(tracker.timeline().folder().into()));
            }
            Some(tracker) => tracker.timeline().clone(),
            None => shared.checkpoints.timeline(self.id.as_str(), &place.root),
        };
        Ok(Settings {
            timeline,
            id: self.id,
            parent: parent.map(|parent| parent.id.clone()),
            subagent: self.subagent || parent.is_some(),
            no_shell: self.no_shell || parent.is_some_and(|parent| parent.no_shell),
            context: self.context.or_else(|| Some(parent?.context.clone())).unwrap_or_default(),
            hooks: if matches!(tools, Selection::None) {
                hooks.without_claude_hooks()
            } else {
                hooks
            },
            host: self.host,
            place,
            tools,
            capability,
            fork_budget,
            env,
        })
    }

    fn place(
        &self,
        shared: &Shared,
        parent: Option<&Settings>,
    ) -> Result<Confinement, WorkspaceError> {
        let mut place = parent.map_or(&shared.place, |parent| &parent.place).clone();
        if let Some(name) = &self.root {
            let root = shared.roots.lock().get(name).cloned();
            place.root = root.ok_or_else(|| WorkspaceError::UnknownRoot(name.clone()))?;
            place.folder.clone_from(&place.root);
        }
        if let Some(folder) = &self.folder {
            place.folder = real_folder(&place.root.join(folder))?;
            if place.confined && !place.folder.starts_with(&place.root) {
                return Err(WorkspaceError::OutsideRoot(folder.clone()));
            }
        }
        Ok(place)
    }
}

impl fmt::Debug for SessionOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionOptions").field("id", &self.id).finish_non_exhaustive()
    }
}

/// What never changes in a session's life.
pub(crate) struct Settings {
    pub(crate) id: SessionId,
    pub(crate) parent: Option<SessionId>,
    pub(crate) subagent: bool,
    pub(crate) place: Confinement,
    pub(crate) tools: Selection,
    pub(crate) no_shell: bool,
    pub(crate) capability: Capability,
    pub(crate) fork_budget: u32,
    /// On top of the workspace's.
    pub(crate) env: Variables,
    pub(crate) context: Value,
    pub(crate) hooks: HookSet,
    pub(crate) timeline: Timeline,
    pub(crate) host: Option<Arc<dyn ToolHost>>,
}

impl Settings {
    /// The capability and the largest budget of a fork or a `spawn` child.
    pub(crate) fn for_child(
        &self,
        asked: Option<Capability>,
    ) -> Result<(Capability, u32), WorkspaceError> {
        let (parent, asked) = (self.capability, asked.unwrap_or(self.capability));
        if !asked.is_subset_of(parent) {
            return Err(WorkspaceError::WiderCapability { parent, asked });
        }
        let left = self.fork_budget.checked_sub(1);
        Ok((asked, left.ok_or_else(|| WorkspaceError::ForkBudget(self.id.clone()))?))
    }
}
