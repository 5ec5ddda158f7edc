//! The editor's MCP servers, as tools for any backend. How to reach them may be secret, and is kept only here.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use agent_client_protocol_schema::v1::McpServer;
use moorline::Environment;
use moorline_backend::{Action, ToolCall, ToolDefinition, ToolOutput, ToolProvider, async_trait};
use moorline_mcp::{HubEvent, McpHub, ServerConfig};
use parking_lot::Mutex;
use serde_json::json;
use sha2::{Digest, Sha256};

const MAX_SERVERS: usize = 64;
const MAX_PROBLEMS: usize = 256;
/// The longest name that a tool is offered under. It leaves room for the prefix that agent CLIs add.
const MAX_NAME: usize = 48;

type Definitions = Arc<[ToolDefinition]>;

pub(super) struct Servers {
    hub: McpHub,
    folder: PathBuf,
    configs: Mutex<Vec<ServerConfig>>,
    problems: Problems,
    /// The hub's tools, and the same with names that fit.
    offered: Mutex<(Definitions, Definitions)>,
}

/// What the user has yet to be told.
#[derive(Clone, Default)]
struct Problems(Arc<Mutex<Vec<String>>>);

impl Problems {
    fn add(&self, problem: String) {
        let mut all = self.0.lock();
        if all.len() < MAX_PROBLEMS && !all.contains(&problem) {
            all.push(problem);
        }
    }
}

impl Servers {
    pub(super) fn new(environment: &Environment, folder: &Path) -> Self {
        let problems = Problems::default();
        let observed = problems.clone();
        let hub = McpHub::new(environment.without_secrets(), move |event| match event {
            HubEvent::ServerLost { server, cause, .. } => {
                observed.add(format!("MCP server `{server}` {cause}"));
            }
            HubEvent::ToolLeftOut { server, tool, cause, .. } => {
                observed.add(format!("`{tool}` of MCP server `{server}` was left out: {cause}"));
            }
            _ => {}
        });
        hub.add_root(folder);
        let (configs, offered) = Default::default();
        Self { hub, folder: folder.into(), configs, problems, offered }
    }

    /// A server that is named again as it was keeps running.
    pub(super) fn replace(&self, servers: Vec<McpServer>) {
        let mut wanted: Vec<ServerConfig> = Vec::new();
        for server in &servers {
            let why = match self.config(server) {
                None => "its transport is not supported".into(),
                Some(config) if wanted.iter().any(|other| other.name() == config.name()) => {
                    "another has its name".into()
                }
                Some(_) if wanted.len() == MAX_SERVERS => format!("there are over {MAX_SERVERS}"),
                Some(config) => {
                    wanted.push(config);
                    continue;
                }
            };
            let name = json!(server)["name"].take();
            let name = name.as_str().unwrap_or_default();
            self.problems.add(format!("MCP server `{name}` was left out: {why}"));
        }
        let mut configs = self.configs.lock();
        for gone in configs.iter().filter(|config| !wanted.contains(config)) {
            self.hub.remove(gone.name());
        }
        for new in wanted.iter().filter(|config| !configs.contains(config)) {
            self.hub.add(new.clone());
        }
        *configs = wanted;
    }

    pub(super) async fn connect(&self) {
        self.hub.connect().await;
    }

    pub(super) async fn shut_down(&self) {
        self.hub.shutdown().await;
    }

    pub(super) fn take_problems(&self) -> Vec<String> {
        std::mem::take(&mut self.problems.0.lock())
    }

    fn config(&self, server: &McpServer) -> Option<ServerConfig> {
        match server {
            McpServer::Stdio(it) => {
                let config = ServerConfig::stdio(&it.name, it.command.to_string_lossy(), &it.args);
                let config = config.current_dir(&self.folder);
                Some(it.env.iter().fold(config, |config, it| config.env(&it.name, &it.value)))
            }
            McpServer::Http(it) => {
                let config = ServerConfig::http(&it.name, &it.url);
                Some(
                    it.headers.iter().fold(config, |config, it| config.header(&it.name, &it.value)),
                )
            }
            _ => None,
        }
    }

    fn name_in_hub(&self, call: &ToolCall) -> String {
        let tools = self.hub.tools();
        let tool = tools.iter().find(|tool| fitted(&tool.name) == call.name);
        tool.map_or(&call.name, |tool| &tool.name).clone()
    }
}

/// The hub's names are ASCII. One that is too long ends in a hash, so that it still differs from its neighbours.
fn fitted(name: &str) -> String {
    if name.len() <= MAX_NAME {
        return name.into();
    }
    let hash: String = Sha256::digest(name)[..4].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}_{hash}", &name[..name.floor_char_boundary(MAX_NAME - 9)])
}

#[async_trait]
impl ToolProvider for Servers {
    fn tools(&self) -> Definitions {
        let (tools, mut offered) = (self.hub.tools(), self.offered.lock());
        if !Arc::ptr_eq(&tools, &offered.0) {
            let fit = |tool: &ToolDefinition| {
                let mut tool = tool.clone();
                tool.name = fitted(&tool.name);
                tool
            };
            *offered = (Arc::clone(&tools), tools.iter().map(fit).collect());
        }
        Arc::clone(&offered.1)
    }

    /// With the true names, so that a rule binds a tool whose name was shortened.
    fn action(&self, call: &ToolCall) -> Action {
        let origin = self.hub.origin(&self.name_in_hub(call));
        origin.map_or_else(|| call.action.clone(), |(server, tool)| Action::mcp(server, tool))
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        self.hub.call(&self.name_in_hub(call), &call.arguments).await
    }
}
