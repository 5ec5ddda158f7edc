//! What hooks are told of an event, and where they run.

use std::path::PathBuf;

use moorline_policy::CopiedProject;
use serde_json::Value;

use crate::HookEvent;

/// Where hooks run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HookContext {
    /// Passed on as `session_id`.
    pub session_id: String,
    /// The hook's working folder, against which tools' paths are made absolute.
    pub cwd: PathBuf,
    /// `MOORLINE_PROJECT_DIR` and `CLAUDE_PROJECT_DIR`, and where a relative program is found.
    pub project: PathBuf,
    /// What `~` stands for in a hook's `if`.
    pub home: Option<PathBuf>,
    /// Set if the session works in a copy of the project, so that a hook's `if` may name paths of either.
    pub copy: Option<CopiedProject>,
}

impl HookContext {
    /// A session that works at the top of its project.
    pub fn new(session_id: impl Into<String>, project: impl Into<PathBuf>) -> Self {
        let project = project.into();
        Self {
            session_id: session_id.into(),
            cwd: project.clone(),
            project,
            home: None,
            copy: None,
        }
    }
}

/// An event, with what its hooks are told.
#[derive(Clone, Debug)]
pub struct HookInput {
    pub(crate) event: HookEvent,
    pub(crate) detail: Option<(&'static str, Value)>,
    pub(crate) call: Option<HookCall>,
}

#[derive(Clone, Debug)]
pub(crate) struct HookCall {
    pub(crate) id: String,
    pub(crate) tool: String,
    pub(crate) arguments: Value,
    /// The output, and whether it is an error.
    pub(crate) result: Option<(String, bool)>,
}

impl HookInput {
    /// A session starts afresh, or takes up an earlier conversation.
    pub fn session_start(resumed: bool) -> Self {
        Self::plain(HookEvent::SessionStart, "source", if resumed { "resume" } else { "startup" })
    }

    /// A session ends.
    pub fn session_end() -> Self {
        Self::plain(HookEvent::SessionEnd, "reason", "other")
    }

    /// The user has sent a prompt.
    pub fn prompt_submit(prompt: &str) -> Self {
        Self::plain(HookEvent::PromptSubmit, "prompt", prompt)
    }

    /// A turn has completed.
    pub fn stop() -> Self {
        Self::plain(HookEvent::Stop, "stop_hook_active", false)
    }

    /// A turn has completed that a stop hook had asked for.
    pub fn stop_again() -> Self {
        Self::plain(HookEvent::Stop, "stop_hook_active", true)
    }

    /// A tool is about to be called.
    pub fn before_tool(call_id: &str, tool: &str, arguments: Value) -> Self {
        let call = HookCall { id: call_id.into(), tool: tool.into(), arguments, result: None };
        Self { event: HookEvent::BeforeTool, detail: None, call: Some(call) }
    }

    /// A tool has been called.
    pub fn after_tool(id: &str, tool: &str, arguments: Value, output: &str, failed: bool) -> Self {
        let result = Some((output.to_owned(), failed));
        let call = HookCall { id: id.into(), tool: tool.into(), arguments, result };
        Self { event: HookEvent::AfterTool, detail: None, call: Some(call) }
    }

    fn plain(event: HookEvent, key: &'static str, value: impl Into<Value>) -> Self {
        Self { event, detail: Some((key, value.into())), call: None }
    }
}
