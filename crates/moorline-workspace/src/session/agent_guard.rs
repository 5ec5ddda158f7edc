//! Limits an agent CLI's own tools to what the session's tools may do.

use moorline_backend::{Action, Capability, Guard, Ruling, ToolCall, ToolOutput, async_trait};

use super::{Session, guard::SessionGuard};
use crate::{
    Denial,
    tools::{MCP_PREFIX, Selection, ToolError},
};

/// Agents' tools for their own plans and answers. They have no action, and touch nothing.
const BOOKKEEPING: &[&str] = &[
    "StructuredOutput",
    "TaskCreate",
    "TaskGet",
    "TaskList",
    "TaskUpdate",
    "TodoWrite",
    "ToolSearch",
    "complete_task",
    "enter_plan_mode",
    "todowrite",
    "update_plan",
    "update_topic",
    "write_todos",
];

/// Judges every call of an agent CLI. Unlike [`SessionGuard`], it passes over none, since an agent's tool may have the
/// name of one of the session's.
pub(super) struct AgentGuard {
    inner: SessionGuard,
}

impl AgentGuard {
    pub(super) fn new(session: Session) -> Self {
        Self { inner: SessionGuard { session } }
    }

    fn limits(&self) -> Limits<'_> {
        let settings = &self.inner.session.state.settings;
        Limits {
            capability: settings.capability,
            no_shell: settings.no_shell,
            tools: &settings.tools,
        }
    }
}

#[async_trait]
impl Guard for AgentGuard {
    async fn check(&self, call: &ToolCall) -> Ruling {
        let is_bookkeeping = call.action == Action::Other && BOOKKEEPING.contains(&&*call.name);
        let judged = match self.limits().refusal(&call.action).filter(|_| !is_bookkeeping) {
            Some(why) => {
                Err(ToolError::Denied(Denial::Capability, format!("`{}` {why}", call.name)))
            }
            None => self.inner.judge(call).await,
        };
        self.inner.conclude(call, judged).await
    }

    fn is_aimed_at(&self, kind: &Action) -> bool {
        self.limits().refusal(kind).is_some() || self.inner.is_aimed_at(kind)
    }

    fn follows_up(&self) -> bool {
        self.inner.follows_up()
    }

    async fn follow_up(&self, call: &ToolCall, output: &ToolOutput) -> Vec<String> {
        self.inner.notes_after(call, output).await
    }
}

struct Limits<'a> {
    capability: Capability,
    no_shell: bool,
    tools: &'a Selection,
}

impl Limits<'_> {
    /// Why the session's own tools could not do this.
    fn refusal(&self, action: &Action) -> Option<String> {
        let is_whole = !matches!(self.tools, Selection::Named(_));
        let has = |tool: &str| is_whole || self.tools.includes(tool);
        let (needs, is_on) = match action {
            Action::Ask { .. } => return None,
            Action::Read { .. } => (Capability::ReadOnly, has("read")),
            // The action does not tell a listing from a search of what files hold.
            Action::Search { .. } => (Capability::ReadOnly, has("search")),
            Action::Edit { .. } => (Capability::ReadWrite, has("files")),
            Action::Run { .. } => (Capability::Execute, has("shell") && !self.no_shell),
            Action::Mcp { server, tool, .. } => {
                (Capability::All, has(&format!("{MCP_PREFIX}{server}__{tool}")))
            }
            // Not every agent makes the calls of its subagents wait, so one could do anything.
            Action::Spawn => (Capability::All, is_whole && !self.no_shell),
            _ => (Capability::All, is_whole),
        };
        if !needs.is_subset_of(self.capability) {
            return Some(format!(
                "needs the capability `{needs}`; this session has `{}`",
                self.capability
            ));
        }
        (!is_on).then(|| "is turned off in this session".into())
    }
}

#[test]
fn the_whole_table_of_limits() {
    use Capability::{All, Execute, ReadOnly, ReadWrite};
    let actions = [
        Action::ask([]),
        Action::read(["a"]),
        Action::search(["a"]),
        Action::edit(["a"]),
        Action::run("true"),
        Action::mcp("docs", "find"),
        Action::Spawn,
        Action::fetch(None),
        Action::Other,
    ];
    let named = |names: &[&str]| Selection::Named(names.iter().map(|&name| name.into()).collect());
    for (capability, no_shell, tools, expected) in [
        (All, false, Selection::All, "yyyyyyyyy"),
        (All, false, Selection::None, "yyyyyyyyy"),
        (All, true, Selection::All, "yyyy-y-yy"),
        (ReadOnly, false, Selection::All, "yyy------"),
        (ReadWrite, false, Selection::None, "yyyy-----"),
        (Execute, false, Selection::All, "yyy-y----"),
        (All, false, named(&["read", "shell", "mcp__docs__*"]), "yy--yy---"),
        (All, false, named(&["search", "files"]), "y-yy-----"),
    ] {
        let limits = Limits { capability, no_shell, tools: &tools };
        let cell = |action| if limits.refusal(action).is_some() { '-' } else { 'y' };
        assert_eq!(String::from_iter(actions.iter().map(cell)), expected);
    }
}
