//! What a call does, described in the same terms for every agent, so that one guard can judge them all.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Question;

/// What a call does, in the same terms on every backend. A path starts at the task's folder, unless it lies outside.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Runs a command line.
    #[non_exhaustive]
    Run {
        /// As the model wrote it.
        command: String,
        /// Where it runs, if the call names another folder than the task's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        folder: Option<String>,
    },
    /// Creates, changes, moves or deletes files.
    #[non_exhaustive]
    Edit {
        /// The files, as far as the agent tells.
        paths: Vec<String>,
    },
    /// Reads files.
    #[non_exhaustive]
    Read {
        /// The files, as far as the agent tells.
        paths: Vec<String>,
    },
    /// Lists or searches files.
    #[non_exhaustive]
    Search {
        /// Where, if the call says.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        paths: Vec<String>,
    },
    /// Fetches a page, or searches the web.
    #[non_exhaustive]
    Fetch {
        /// The page; none for a search.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        url: Option<String>,
    },
    /// Calls a tool of an MCP server.
    #[non_exhaustive]
    Mcp {
        /// The server's name.
        server: String,
        /// The tool's name there.
        tool: String,
    },
    /// Starts another agent.
    Spawn,
    /// Asks the user.
    #[non_exhaustive]
    Ask {
        /// Usually one. An agent's own tool may put several at once, and one answer is then given to them all.
        #[serde(default)]
        questions: Vec<Question>,
    },
    /// Anything else. A kind that a later release adds is read as this, and so is a call that the first release stored.
    #[default]
    #[serde(other)]
    Other,
}

impl Action {
    /// Makes [`Run`](Self::Run).
    pub fn run(command: impl Into<String>) -> Self {
        Self::run_in(command, None)
    }

    /// Makes [`Run`](Self::Run) with a folder.
    pub fn run_in(command: impl Into<String>, folder: Option<String>) -> Self {
        Self::Run { command: command.into(), folder }
    }

    /// Makes [`Edit`](Self::Edit).
    pub fn edit(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::Edit { paths: paths.into_iter().map(Into::into).collect() }
    }

    /// Makes [`Read`](Self::Read).
    pub fn read(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::Read { paths: paths.into_iter().map(Into::into).collect() }
    }

    /// Makes [`Search`](Self::Search).
    pub fn search(paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::Search { paths: paths.into_iter().map(Into::into).collect() }
    }

    /// Makes [`Fetch`](Self::Fetch).
    pub fn fetch(url: Option<String>) -> Self {
        Self::Fetch { url }
    }

    /// Makes [`Mcp`](Self::Mcp).
    pub fn mcp(server: impl Into<String>, tool: impl Into<String>) -> Self {
        Self::Mcp { server: server.into(), tool: tool.into() }
    }

    /// Makes [`Ask`](Self::Ask).
    pub fn ask(questions: impl IntoIterator<Item = Question>) -> Self {
        Self::Ask { questions: questions.into_iter().collect() }
    }

    /// Whether it is [`Ask`](Self::Ask).
    pub fn is_question(&self) -> bool {
        matches!(self, Self::Ask { .. })
    }

    /// For a name of the form `mcp__SERVER__TOOL`.
    pub fn of_mcp_tool(name: &str) -> Option<Self> {
        let (server, tool) = name.strip_prefix("mcp__")?.split_once("__")?;
        Some(Self::mcp(server, tool))
    }

    /// Its paths; none for the kinds that have none.
    pub fn paths(&self) -> &[String] {
        match self {
            Self::Edit { paths } | Self::Read { paths } | Self::Search { paths } => paths,
            _ => &[],
        }
    }

    /// Gives each path its plain form from the absolute `folder`, and drops repeats.
    #[must_use]
    pub fn within(mut self, folder: &Path) -> Self {
        let plain = |path: &str| {
            let full = without_dots(&folder.join(path));
            let inside = full.strip_prefix(folder).unwrap_or(&full).to_string_lossy();
            if inside.is_empty() { ".".to_owned() } else { inside.into() }
        };
        match &mut self {
            Self::Edit { paths } | Self::Read { paths } | Self::Search { paths } => {
                let mut seen = std::collections::HashSet::new();
                *paths = paths
                    .iter()
                    .map(|path| plain(path))
                    .filter(|path| seen.insert(path.clone()))
                    .collect();
            }
            Self::Run { folder, .. } => {
                *folder = folder.as_deref().map(plain).filter(|it| it != ".")
            }
            _ => {}
        }
        self
    }
}

/// An absolute path with no `.` or `..`. No link is followed.
pub fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => {
                plain.pop();
            }
            name => plain.push(name),
        }
    }
    plain
}
