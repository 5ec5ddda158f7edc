//! The roster: which tools exist, which of them a session has, and the way to each.
//!
//! A new built-in tool is one [`Builtin`] value, listed in [`BUILTINS`].

mod files;
mod host;
mod read;
mod search;
mod shell;

use std::{pin::Pin, sync::Arc};

pub use files::recover_edits;
pub(crate) use files::remove_empty_note;
use moorline_backend::{
    Capability, ToolCall, ToolDefinition, ToolEffect, ToolOutput, ToolProvider,
};
use moorline_mcp::McpHub;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Denial, Session, WorkspaceError, WorkspaceEventKind, confine::PathError, session::Settings,
    shared::Shared, terminal::Terminal,
};

pub(crate) const MCP_PREFIX: &str = "mcp__";

static BUILTINS: &[Builtin] = &[
    read::READ,
    read::LIST,
    search::FIND,
    search::SEARCH,
    #[cfg(feature = "symbols")]
    search::SYMBOLS,
    #[cfg(feature = "lsp")]
    search::LSP,
    files::FILES,
    shell::SHELL,
    shell::TASK_OUTPUT,
    shell::KILL_TASK,
    host::SPAWN,
    host::COMMIT_MEMORY,
    host::RECALL_MEMORY,
    read::SKILL,
];

type Reply = Result<String, ToolError>;
type Running<'a> = Pin<Box<dyn Future<Output = Reply> + Send + 'a>>;

struct Builtin {
    name: &'static str,
    description: &'static str,
    parameters: fn() -> Value,
    effect: ToolEffect,
    capability: Capability,
    /// Whether the session has what the tool works with.
    available: fn(&Shared, &Settings) -> bool,
    run: for<'a> fn(&'a Session, &'a ToolCall) -> Running<'a>,
}

pub(crate) fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().map(|tool| tool.name)
}

fn builtin(name: &str) -> Option<&'static Builtin> {
    BUILTINS.iter().find(|tool| tool.name == name)
}

/// Text for the model.
#[derive(Debug)]
pub(crate) enum ToolError {
    Failed(String),
    Denied(Denial, String),
}

impl From<String> for ToolError {
    fn from(text: String) -> Self {
        Self::Failed(text)
    }
}

impl From<PathError> for ToolError {
    fn from(error: PathError) -> Self {
        Self::Denied(Denial::Confinement, error.to_string())
    }
}

/// The tools that a session asked for.
#[derive(Clone)]
pub(crate) enum Selection {
    All,
    Named(Vec<String>),
    Own(Arc<dyn ToolProvider>),
    None,
}

impl Selection {
    pub(crate) fn check(&self, mcp: &McpHub) -> Result<(), WorkspaceError> {
        let Self::Named(names) = self else { return Ok(()) };
        // A server's tools are not known until it has started.
        let servers: Vec<_> =
            mcp.servers().iter().map(|name| format!("{MCP_PREFIX}{name}__")).collect();
        let known = |name: &str| {
            builtin(name).is_some()
                || name == "mcp__*"
                || mcp.origin(name).is_some()
                || servers.iter().any(|prefix| name.starts_with(prefix))
        };
        let unknown = names.iter().find(|name| !known(name));
        unknown.map_or(Ok(()), |name| Err(WorkspaceError::UnknownTool(name.clone())))
    }

    fn includes(&self, tool: &str) -> bool {
        let names = |name: &String| {
            name.strip_suffix('*').map_or(name == tool, |start| tool.starts_with(start))
        };
        match self {
            Self::All => true,
            Self::Named(listed) => listed.iter().any(names),
            Self::Own(_) | Self::None => false,
        }
    }
}

/// A session's tools at one moment, and the terminal that they work in.
pub(crate) struct Toolset {
    pub(crate) terminal: Arc<Terminal>,
    offered: Arc<[ToolDefinition]>,
    /// The caller's own list, from which `offered` was last filtered.
    source: Arc<[ToolDefinition]>,
}

impl Toolset {
    pub(crate) fn build(shared: &Shared, settings: &Settings, terminal: Arc<Terminal>) -> Self {
        let allowed = |name, needs: Capability| {
            settings.tools.includes(name) && needs.is_subset_of(settings.capability)
        };
        let builtins = BUILTINS
            .iter()
            .filter(|tool| {
                allowed(tool.name, tool.capability) && (tool.available)(shared, settings)
            })
            .map(|tool| {
                ToolDefinition::new(tool.name, tool.description, (tool.parameters)(), tool.effect)
            });
        let mcp = shared.mcp.tools();
        let mcp = mcp.iter().filter(|tool| allowed(&tool.name, foreign_capability(tool))).cloned();
        Self { terminal, offered: builtins.chain(mcp).collect(), source: Arc::default() }
    }

    pub(crate) fn definitions(&mut self, settings: &Settings) -> Arc<[ToolDefinition]> {
        if let Selection::Own(tools) = &settings.tools {
            let source = tools.tools();
            if !Arc::ptr_eq(&source, &self.source) {
                let allowed = |tool: &&ToolDefinition| {
                    foreign_capability(tool).is_subset_of(settings.capability)
                };
                self.offered = source.iter().filter(allowed).cloned().collect();
                self.source = source;
            }
        }
        Arc::clone(&self.offered)
    }

    pub(crate) fn offers(&self, name: &str) -> bool {
        self.offered.iter().any(|tool| tool.name == name)
    }
}

/// Nothing says whether a foreign tool's effect is an edit or a command, so it needs both.
fn foreign_capability(tool: &ToolDefinition) -> Capability {
    if tool.effect == ToolEffect::ReadOnly { Capability::ReadOnly } else { Capability::All }
}

/// Whether the session may make this call at all.
pub(crate) fn check(session: &Session, call: &ToolCall) -> Result<(), ToolError> {
    let (name, settings) = (&call.name, &session.0.settings);
    let offered = session.tools();
    if offered.iter().any(|tool| tool.name == *name) {
        return match &call.arguments {
            Value::Object(_) | Value::Null => Ok(()),
            other => {
                Err(format!("the arguments of `{name}` are not a JSON object: {other:.200}").into())
            }
        };
    }
    let foreign = |tools: Arc<[ToolDefinition]>| {
        tools.iter().find(|tool| tool.name == *name).map(foreign_capability)
    };
    let needs = match &settings.tools {
        Selection::Own(tools) => foreign(tools.tools()),
        _ => builtin(name)
            .map(|tool| tool.capability)
            .or_else(|| foreign(session.0.shared.mcp.tools())),
    };
    let refusal = match needs {
        Some(needs) if needs.is_subset_of(settings.capability) => {
            format!("`{name}` is turned off in this session")
        }
        Some(needs) => format!(
            "`{name}` needs the capability `{needs}`; this session has `{}`",
            settings.capability
        ),
        None => {
            let names: Vec<_> = offered.iter().map(|tool| tool.name.as_str()).collect();
            return Err(
                format!("unknown tool `{name}`; the tools are: {}", names.join(", ")).into()
            );
        }
    };
    Err(ToolError::Denied(Denial::Capability, refusal))
}

/// Runs a call that has passed [`check`].
pub(crate) async fn run(session: &Session, call: &ToolCall) -> Result<ToolOutput, ToolError> {
    if let Selection::Own(tools) = &session.0.settings.tools {
        return Ok(tools.call(call).await);
    }
    if let Some(tool) = builtin(&call.name) {
        return (tool.run)(session, call).await.map(ToolOutput::ok);
    }
    let mcp = &session.0.shared.mcp;
    if let Some((server, tool)) = mcp.origin(&call.name) {
        session.0.recorder.record(WorkspaceEventKind::McpCall {
            call: call.id.clone(),
            server,
            tool,
        });
    }
    Ok(mcp.call(&call.name, &call.arguments).await)
}

fn arguments<T: for<'de> Deserialize<'de>>(call: &ToolCall) -> Result<T, ToolError> {
    let parsed = match &call.arguments {
        Value::Null => T::deserialize(json!({})),
        arguments => T::deserialize(arguments),
    };
    parsed.map_err(|error| format!("bad arguments for `{}`: {error}", call.name).into())
}

fn schema(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}

/// Runs file I/O off the async threads.
async fn blocking(
    session: &Session,
    work: impl FnOnce(&Session) -> Reply + Send + 'static,
) -> Reply {
    let session = session.clone();
    tokio::task::spawn_blocking(move || work(&session)).await.map_err(|error| error.to_string())?
}
