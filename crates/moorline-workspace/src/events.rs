//! The events that a workspace's sessions report.

use moorline_backend::{CallId, SessionId};
use serde::{Deserialize, Serialize};

/// Something that happened in a session. It goes on the bus and in the session's event log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkspaceEvent {
    /// The session.
    pub session: SessionId,
    /// Milliseconds since the Unix epoch.
    pub at_ms: u64,
    /// What happened.
    #[serde(flatten)]
    pub kind: WorkspaceEventKind,
}

/// What a [`WorkspaceEvent`] reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum WorkspaceEventKind {
    /// A turn began.
    #[non_exhaustive]
    TurnStarted {
        /// Counts from 1.
        number: u32,
        /// The model, where known.
        model: Option<String>,
        /// How many messages the conversation held.
        message_count: usize,
        /// False for a primary session.
        subagent: bool,
    },
    /// A turn stopped.
    #[non_exhaustive]
    TurnEnded {
        /// As when it began.
        number: u32,
        /// `completed`, `cancelled` or `failed`.
        outcome: String,
        /// A cancellation's category.
        category: Option<String>,
        /// A cancellation's detail.
        context: Option<String>,
    },
    /// Always-approve mode was toggled.
    #[non_exhaustive]
    AlwaysApprove {
        /// Its new state.
        on: bool,
    },
    /// A tool began to run.
    #[non_exhaustive]
    ToolStarted {
        /// The call.
        call: CallId,
        /// The tool.
        tool: String,
    },
    /// A call that began has ended.
    #[non_exhaustive]
    ToolEnded {
        /// The call.
        call: CallId,
        /// How.
        outcome: CallOutcome,
    },
    /// A guard stopped a call.
    #[non_exhaustive]
    ToolDenied {
        /// The call.
        call: CallId,
        /// The tool.
        tool: String,
        /// Which guard.
        by: Denial,
    },
    /// A call went to an MCP server.
    #[non_exhaustive]
    McpCall {
        /// The call.
        call: CallId,
        /// The server.
        server: String,
        /// The server's own name for the tool.
        tool: String,
    },
    /// The session's tools were rebuilt because the MCP tool set changed.
    ToolsChanged,
    /// The code index of the session's root took in changes to source files, whoever made them.
    #[non_exhaustive]
    FilesChanged {
        /// The first 100, from the root.
        paths: Vec<String>,
        /// How many there were.
        count: usize,
    },
    /// The code index of the session's root found that git's HEAD had moved.
    HeadMoved,
    /// The proxy refused a connection, and has not yet sent its 403.
    #[non_exhaustive]
    EgressDenied {
        /// `HOST:PORT`.
        target: String,
    },
    /// The session ended. This is its last event.
    SessionEnded,
}

/// How a call that began has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallOutcome {
    /// It worked.
    Ok,
    /// It failed.
    Error,
    /// It was cancelled or dropped.
    Cancelled,
}

/// The guard that stopped a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Denial {
    /// The session's capability, fork budget or choice of tools.
    Capability,
    /// The rules on paths.
    Confinement,
    /// A hook.
    Hook,
    /// A rule.
    Rule,
}
