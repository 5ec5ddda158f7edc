//! Lists the built-in tools, picks those that a session has, and sends each call to its tool.
//!
//! A new built-in tool is one [`Builtin`] value, listed in [`BUILTINS`].

mod conform;
mod files;
mod host;
mod read;
mod search;
mod shell;

use std::{pin::Pin, sync::Arc};

pub(crate) use host::Host;
use moorline_backend::{
    Action, Capability, ToolCall, ToolDefinition, ToolEffect, ToolOutput, ToolProvider,
};
use moorline_mcp::McpHub;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Denial, WorkspaceError, config::Skills, confine::PathError, edits::Editor,
    navigation::SessionSearch, paths::Paths, terminal::Terminal,
};

pub(crate) const MCP_PREFIX: &str = "mcp__";

const PATH_KEYS: [&str; 2] = ["path", "to"];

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

/// What the built-in tools work with. Each is handed only its own part.
pub(crate) struct ToolContext {
    pub(crate) paths: Arc<Paths>,
    pub(crate) editor: Arc<Editor>,
    pub(crate) finder: Arc<SessionSearch>,
    pub(crate) terminal: Arc<Terminal>,
    pub(crate) skills: Arc<Skills>,
    pub(crate) host: Option<Host>,
    pub(crate) has_shell: bool,
    pub(crate) numbers_lines: bool,
}

type Reply<T = String> = Result<T, ToolError>;
type ToolFuture<'a> = Pin<Box<dyn Future<Output = Reply<ToolOutput>> + Send + 'a>>;

struct Builtin {
    name: &'static str,
    description: &'static str,
    parameters: fn() -> Value,
    effect: ToolEffect,
    capability: Capability,
    /// Whether the session has what it needs, such as a shell or a host.
    available: fn(&ToolContext) -> bool,
    run: for<'a> fn(&'a ToolContext, &'a ToolCall) -> ToolFuture<'a>,
}

impl Builtin {
    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new(self.name, self.description, (self.parameters)(), self.effect)
    }
}

/// For a tool whose result is text alone.
fn text<'a>(reply: impl Future<Output = Reply> + Send + 'a) -> ToolFuture<'a> {
    Box::pin(async { reply.await.map(ToolOutput::ok) })
}

pub(crate) fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().map(|tool| tool.name)
}

fn builtin(name: &str) -> Option<&'static Builtin> {
    BUILTINS.iter().find(|tool| tool.name == name)
}

/// Why a call failed or was denied, in words for the model.
#[derive(Debug)]
pub(crate) enum ToolError {
    Failed(String),
    Denied(Denial, String),
}

impl ToolError {
    /// Says which operation of a `files` call it is about.
    pub(crate) fn in_operation(self, number: usize) -> Self {
        let explain = |text| format!("operation {number} failed, so nothing was changed: {text}");
        match self {
            Self::Failed(text) => Self::Failed(explain(text)),
            Self::Denied(by, text) => Self::Denied(by, explain(text)),
        }
    }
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

    pub(crate) fn includes(&self, tool: &str) -> bool {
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

/// A session's tools at one moment.
#[derive(Clone)]
pub(crate) struct Toolset {
    pub(crate) tool_context: Arc<ToolContext>,
    selection: Arc<Selection>,
    capability: Capability,
    offered: Arc<[ToolDefinition]>,
    /// The servers' list or the caller's own, from which `offered` was last filtered.
    source: Arc<[ToolDefinition]>,
}

/// The list of tools that a workspace made last. Its sessions mostly want the same one, which is slow to make and large.
#[derive(Default)]
pub(crate) struct LatestTools {
    offered: Arc<[ToolDefinition]>,
    source: Arc<[ToolDefinition]>,
}

impl Toolset {
    pub(crate) fn new(
        tool_context: Arc<ToolContext>,
        selection: Arc<Selection>,
        capability: Capability,
        mcp: &McpHub,
        latest: &mut LatestTools,
    ) -> Self {
        let allowed =
            |name, needs: Capability| selection.includes(name) && needs.is_subset_of(capability);
        let builtins = BUILTINS
            .iter()
            .filter(|tool| allowed(tool.name, tool.capability) && (tool.available)(&tool_context));
        let source = mcp.tools();
        let served = source.iter().filter(|tool| allowed(&tool.name, foreign_capability(tool)));
        let names = builtins.clone().map(|tool| tool.name);
        let names = names.chain(served.clone().map(|tool| tool.name.as_str()));
        if !Arc::ptr_eq(&source, &latest.source)
            || names.ne(latest.offered.iter().map(|tool| tool.name.as_str()))
        {
            let offered = builtins.map(Builtin::definition).chain(served.cloned()).collect();
            *latest = LatestTools { offered, source: Arc::clone(&source) };
        }
        let offered = Arc::clone(&latest.offered);
        Self { tool_context, selection, capability, offered, source }
    }

    pub(crate) fn definitions(&mut self) -> Arc<[ToolDefinition]> {
        if let Selection::Own(tools) = &*self.selection {
            let source = tools.tools();
            if !Arc::ptr_eq(&source, &self.source) {
                let allowed =
                    |tool: &&ToolDefinition| foreign_capability(tool).is_subset_of(self.capability);
                self.offered = source.iter().filter(allowed).cloned().collect();
                self.source = source;
            }
        }
        Arc::clone(&self.offered)
    }

    pub(crate) fn offers(&self, name: &str) -> bool {
        self.offered.iter().any(|tool| tool.name == name)
    }

    /// Whether the tool is one of ours, and not a server's or the caller's.
    pub(crate) fn is_builtin(&self, name: &str) -> bool {
        !matches!(*self.selection, Selection::Own(_)) && builtin(name).is_some()
    }

    /// What a task needs to be offered one of these tools, when it may have less than the session.
    pub(crate) fn capability_for(&self, tool: &ToolDefinition) -> Capability {
        match (&*self.selection, builtin(&tool.name)) {
            (Selection::Own(tools), _) if tool.effect == ToolEffect::ReadOnly => {
                tools.capability_for(tool)
            }
            (Selection::Own(_), _) | (_, None) => foreign_capability(tool),
            // A child can be given all that the session has.
            (_, Some(ours)) if ours.name == host::SPAWN.name => self.capability,
            (_, Some(ours)) => ours.capability,
        }
    }

    pub(crate) fn has_effects(&self, name: &str) -> bool {
        self.offered.iter().any(|tool| tool.name == name && tool.effect != ToolEffect::ReadOnly)
    }

    /// The call as it will run, which is what the guards must judge, if the session may make it at all.
    pub(crate) async fn accept(&self, call: &ToolCall) -> Result<ToolCall, ToolError> {
        let tool = self.offered.iter().find(|tool| tool.name == call.name);
        let tool = tool.ok_or_else(|| self.why_not(&call.name))?;
        let mut call = call.clone();
        if matches!(*self.selection, Selection::Own(_)) {
            conform::require_object(&call.name, &call.arguments)?;
        } else {
            call.arguments = conform::arguments(tool, call.arguments, self.is_builtin(&call.name))?;
        }
        if self.paths_in(&call).into_iter().any(Paths::may_expand) {
            let paths = Arc::clone(&self.tool_context.paths);
            return blocking(move || expand_paths(&paths, &mut call.arguments).map(|()| call))
                .await;
        }
        Ok(call)
    }

    /// What a call does, with its paths as they are written.
    pub(crate) fn action(&self, call: &ToolCall) -> Action {
        if let Selection::Own(tools) = &*self.selection {
            return tools.action(call);
        }
        let mut call = call.clone();
        let is_builtin = self.is_builtin(&call.name);
        if is_builtin && let Some(tool) = self.offered.iter().find(|tool| tool.name == call.name) {
            call.arguments = conform::arguments(tool, call.arguments.clone(), is_builtin)
                .unwrap_or(call.arguments);
        }
        match call.name.as_str() {
            "shell" => Action::run(call.arguments["command"].as_str().unwrap_or_default()),
            "files" => Action::edit(self.paths_in(&call)),
            "read" => Action::read(self.paths_in(&call)),
            "list" | "find" | "search" | "symbols" | "lsp" => Action::search(self.paths_in(&call)),
            "spawn" => Action::Spawn,
            name => Action::of_mcp_tool(name).unwrap_or_default(),
        }
    }

    /// The paths in the workspace that an accepted call names.
    pub(crate) fn paths_in<'a>(&self, call: &'a ToolCall) -> Vec<&'a str> {
        if !self.is_builtin(&call.name) || call.name == read::SKILL.name {
            return Vec::new();
        }
        let operations = call.arguments["operations"].as_array().into_iter().flatten();
        let holders = operations.chain([&call.arguments]);
        holders.flat_map(|holder| PATH_KEYS.map(|key| holder[key].as_str())).flatten().collect()
    }

    fn why_not(&self, name: &str) -> ToolError {
        let foreign = self.source.iter().find(|tool| tool.name == name).map(foreign_capability);
        let ours = builtin(name).filter(|_| self.is_builtin(name));
        let refusal = match ours.map(|tool| tool.capability).or(foreign) {
            Some(needs) if needs.is_subset_of(self.capability) => {
                format!("`{name}` is turned off in this session")
            }
            Some(needs) => {
                format!(
                    "`{name}` needs the capability `{needs}`; this session has `{}`",
                    self.capability
                )
            }
            None => {
                let names: Vec<_> = self.offered.iter().map(|tool| tool.name.as_str()).collect();
                return format!("unknown tool `{name}`; the tools are: {}", names.join(", "))
                    .into();
            }
        };
        ToolError::Denied(Denial::Capability, refusal)
    }

    /// Runs a call that has been [accepted](Self::accept).
    pub(crate) async fn run(&self, call: &ToolCall, mcp: &McpHub) -> Result<ToolOutput, ToolError> {
        if let Selection::Own(tools) = &*self.selection {
            return Ok(tools.call(call).await);
        }
        if let Some(tool) = builtin(&call.name) {
            return (tool.run)(&self.tool_context, call).await;
        }
        let mut output = mcp.call(&call.name, &call.arguments).await;
        crate::pictures::check(&mut output);
        Ok(output)
    }
}

fn expand_paths(paths: &Paths, arguments: &mut Value) -> Reply<()> {
    for key in PATH_KEYS {
        if let Some(Value::String(path)) = arguments.get_mut(key) {
            *path = paths.expand(path)?;
        }
    }
    let operations = arguments.get_mut("operations").and_then(Value::as_array_mut);
    operations.into_iter().flatten().try_for_each(|operation| expand_paths(paths, operation))
}

/// What a server's or the caller's tool needs. Nothing says whether its effect is an edit or a command, so it needs
/// both.
fn foreign_capability(tool: &ToolDefinition) -> Capability {
    if tool.effect == ToolEffect::ReadOnly { Capability::ReadOnly } else { Capability::All }
}

fn arguments<T: for<'de> Deserialize<'de>>(call: &ToolCall) -> Result<T, ToolError> {
    let parsed = T::deserialize(&call.arguments);
    parsed.map_err(|error| format!("bad arguments for `{}`: {error}", call.name).into())
}

fn schema(properties: Value, required: &[&str]) -> Value {
    // Moved in afterwards, since `json!` would copy them.
    let mut schema = json!({"type": "object", "properties": null, "required": required});
    schema["properties"] = properties;
    schema
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Reply<T> + Send + 'static) -> Reply<T> {
    crate::blocking::blocking(work).await.map_err(|error| error.to_string())?
}
