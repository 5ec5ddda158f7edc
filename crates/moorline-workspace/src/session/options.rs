//! The settings of a session, and how a fork inherits them.

use std::{fmt, path::PathBuf, sync::Arc};

use moorline_backend::{Capability, SessionId, ToolHost, ToolProvider};
use moorline_checkpoint::{HunkTracker, Timeline};
use moorline_hooks::HookSet;
use moorline_policy::Rules;
use serde_json::Value;

use crate::{
    LastingShell, WorkspaceError,
    claude_hooks::ClaudeHooks,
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
    agent_is_claude: Option<bool>,
    rules: Option<Rules>,
    more_rules: Rules,
    host: Option<Arc<dyn ToolHost>>,
    adopts_children: bool,
    hunk_tracker: Option<HunkTracker>,
    subagent: bool,
    for_model: Option<bool>,
    continues: Option<SessionId>,
    process_log: Option<PathBuf>,
    shell: Option<LastingShell>,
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
            agent_is_claude: None,
            rules: None,
            more_rules: Rules::new(),
            host: None,
            adopts_children: false,
            hunk_tracker: None,
            subagent: false,
            for_model: None,
            continues: None,
            process_log: None,
            shell: None,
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
    /// Code's hooks are left to that agent. Turn boundaries and the proxy still work. For any
    /// other agent than Claude Code, use [`for_agent`](Self::for_agent).
    pub fn without_tools(mut self) -> Self {
        self.tools = Some(Selection::None);
        self
    }

    /// Offers no tools, for an agent that brings its own and whose calls go through the session's
    /// [guard](crate::Session::guard). If it `is_claude_code`, the hooks that it will find in its
    /// settings files are left to it.
    pub fn for_agent(mut self, is_claude_code: bool) -> Self {
        self.agent_is_claude = Some(is_claude_code);
        self.without_tools()
    }

    /// Offers the caller's tools instead, behind the same hooks. Those with effects need
    /// [`Capability::All`]. Changes among MCP servers leave the session alone. To keep the built-in tools, give yours as
    /// [`SessionSpec::added_tools`](moorline_backend::SessionSpec::added_tools).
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

    /// Follows these rules, such as stored [ones](crate::WorkspaceHandle::rules), instead of the workspace's.
    pub fn rules(mut self, rules: Rules) -> Self {
        self.rules = Some(rules);
        self
    }

    /// Follows these rules as well.
    pub fn add_rules(mut self, rules: Rules) -> Self {
        self.more_rules = self.more_rules.and(rules, "");
        self
    }

    /// Adds the `spawn` and memory tools. A fork does not inherit it, since a host acts for one task.
    pub fn host(mut self, host: Arc<dyn ToolHost>) -> Self {
        self.host = Some(host);
        self
    }

    /// Says that each child of its host runs as the [session that the host names](ToolHost::child_session), in the same
    /// root and store of checkpoints. A child's work then counts as this session's, call by call. Otherwise all that
    /// changes while a child runs does.
    pub fn adopts_children(mut self, adopts_children: bool) -> Self {
        self.adopts_children = adopts_children;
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

    /// Says that a model makes its calls and reads the results. Off by default, for a program.
    ///
    /// - `read` numbers the lines, unless a call sets `line_numbers` to false.
    /// - [`instructions`](crate::Session::instructions) begins with the system, the date, the folder,
    ///   git's state and what the sandbox allows.
    /// - A result may end with notes: a subfolder's instructions, or that a background task has ended.
    /// - What the model takes for granted is kept in the [home](crate::WorkspaceOptions::home), for
    ///   a later session with the same id or one that [continues](Self::continues) it: those facts,
    ///   the files that it has seen, the shell's folder and what was running. Delete that with
    ///   [`forget_session`](crate::forget_session).
    pub fn for_model(mut self, for_model: bool) -> Self {
        self.for_model = Some(for_model);
        self
    }

    /// Names the session [for a model](Self::for_model) whose conversation it goes on with.
    pub fn continues(mut self, previous: impl Into<SessionId>) -> Self {
        self.continues = Some(previous.into());
        self
    }

    /// Says that its commands run within [`Session::attribute`](crate::Session::attribute) of `principal`, which can then
    /// tell after a crash how long they went on.
    pub fn works_for(mut self, principal: &crate::Session) -> Self {
        self.process_log = Some(principal.timeline().process_log());
        self
    }

    /// Uses this shell, and leaves it and its jobs running when the session ends. Give it to one session at a time. A
    /// session of another handle or folder, or with other variables, kills it and starts another. A fork does not inherit it.
    pub fn shell(mut self, shell: LastingShell) -> Self {
        self.shell = Some(shell);
        self
    }

    pub(crate) fn id(&self) -> &SessionId {
        &self.id
    }

    /// Fills in what was left open, and checks the result.
    pub(super) fn resolve(
        self,
        shared: &Shared,
        parent: Option<&Settings>,
    ) -> Result<Settings, WorkspaceError> {
        if self.id.as_str().trim().is_empty() {
            return Err(WorkspaceError::EmptyId);
        }
        let (capability, fork_budget) = match parent {
            Some(parent) => {
                let (capability, left) = parent.rights().for_child(self.capability)?;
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
        let tools = self.tools.map(Arc::new).or_else(|| Some(Arc::clone(&parent?.tools)));
        let tools = tools.unwrap_or_else(|| Arc::new(Selection::All));

        let hooks = self.hooks.or_else(|| Some(parent?.all_hooks().clone()));
        let hooks = hooks.unwrap_or_else(|| shared.config.hooks.lock().snapshot());
        let agent_is_claude = self.agent_is_claude.or_else(|| parent?.agent_is_claude);
        let (hooks, claude_hooks) = match (&*tools, agent_is_claude) {
            (Selection::None, Some(true)) => {
                let shared_hooks = ClaudeHooks::new(hooks, &shared.setup, &place.folder);
                (shared_hooks.for_session(), Some(shared_hooks))
            }
            (Selection::None, None) => (hooks.without_claude_hooks(), None),
            _ => (hooks, None),
        };
        let (rules, lost_rules) = match (self.rules, parent) {
            (Some(rules), _) => (rules, Vec::new()),
            (None, Some(parent)) => (Rules::clone(&parent.rules), parent.lost_rules.clone()),
            (None, None) => (shared.config.rules.clone(), shared.config.lost_rules.clone()),
        };
        let mut env = parent.map(|parent| parent.env.clone()).unwrap_or_default();
        env.extend(self.env);
        crate::environment::scrub(&mut env, &shared.setup.secrets);
        let timeline = match self.hunk_tracker {
            Some(tracker) if real_folder(tracker.timeline().folder())? != place.root => {
                return Err(WorkspaceError::OutsideRoot(tracker.timeline().folder().into()));
            }
            Some(tracker) => tracker.timeline().clone(),
            None => shared.checkpoints.timeline(self.id.as_str(), &place.root),
        };
        Ok(Settings {
            process_log: self.process_log.unwrap_or_else(|| timeline.process_log()),
            timeline,
            id: self.id,
            parent: parent.map(|parent| parent.id.clone()),
            subagent: self.subagent || parent.is_some(),
            no_shell: self.no_shell || parent.is_some_and(|parent| parent.no_shell),
            context: self.context.or_else(|| Some(parent?.context.clone())).unwrap_or_default(),
            hooks,
            claude_hooks,
            agent_is_claude,
            rules: rules.and(self.more_rules, "").into(),
            lost_rules,
            host: self.host,
            adopts_children: self.adopts_children,
            for_model: self.for_model.or(parent.map(|parent| parent.for_model)).unwrap_or(false),
            continues: self.continues,
            shell: self.shell,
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
        let mut place = parent.map_or(&shared.setup.place, |parent| &parent.place).clone();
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
    pub(crate) tools: Arc<Selection>,
    pub(crate) no_shell: bool,
    pub(crate) capability: Capability,
    pub(crate) fork_budget: u32,
    /// On top of the workspace's.
    pub(crate) env: Variables,
    pub(crate) context: Value,
    pub(crate) hooks: HookSet,
    /// Set if the agent is a Claude Code, which runs some hooks itself.
    pub(crate) claude_hooks: Option<ClaudeHooks>,
    agent_is_claude: Option<bool>,
    pub(crate) rules: Arc<Rules>,
    pub(crate) lost_rules: Vec<String>,
    pub(crate) timeline: Timeline,
    pub(crate) process_log: PathBuf,
    pub(crate) host: Option<Arc<dyn ToolHost>>,
    pub(crate) adopts_children: bool,
    pub(crate) for_model: bool,
    pub(crate) continues: Option<SessionId>,
    pub(crate) shell: Option<LastingShell>,
}

impl Settings {
    /// Its own hooks, and those that are left to Claude Code.
    pub(crate) fn all_hooks(&self) -> &HookSet {
        self.claude_hooks.as_ref().map_or(&self.hooks, |hooks| &hooks.all)
    }

    pub(crate) fn rights(&self) -> Rights {
        Rights { id: self.id.clone(), capability: self.capability, fork_budget: self.fork_budget }
    }
}

/// What a session can pass on.
pub(crate) struct Rights {
    id: SessionId,
    capability: Capability,
    fork_budget: u32,
}

impl Rights {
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
