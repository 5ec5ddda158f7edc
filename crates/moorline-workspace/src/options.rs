//! The settings of a workspace.

use std::{collections::BTreeMap, ffi::OsString, fmt, path::PathBuf, str::FromStr};

use moorline_policy::CopiedProject;
use moorline_process::HostRule;
use serde::{Deserialize, Serialize};

use crate::{Checkpoints, TrustStore, WorkspaceMetrics, environment::toolchains_of_process};

/// Whether the shell runs in the operating system's sandbox, ordered from the loosest to the strictest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SandboxMode {
    /// Never. An untrusted project's hooks are still sandboxed.
    Off,
    /// Where there is one; elsewhere without, and with a notice.
    #[default]
    Auto,
    /// Always. Where there is none, a session with a shell is refused.
    Required,
    /// As `Required`. The usual credential files in the home folder are also hidden, and git's hooks
    /// and configuration are read-only, which takes a mount namespace.
    Strict,
}

impl FromStr for SandboxMode {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

/// How to open a workspace. Apart from [toolchains](Self::new), nothing of the user's is read or written unless it is named here.
#[derive(Clone)]
#[must_use]
pub struct WorkspaceOptions {
    pub(crate) root: PathBuf,
    pub(crate) home: Option<PathBuf>,
    pub(crate) config_dir: Option<PathBuf>,
    pub(crate) user_home: Option<PathBuf>,
    pub(crate) trust: Option<TrustStore>,
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) toolchains: BTreeMap<String, String>,
    pub(crate) inherits_toolchains: bool,
    pub(crate) names_flags: bool,
    pub(crate) secrets: Vec<String>,
    pub(crate) confined: bool,
    pub(crate) sandbox: SandboxMode,
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) frozen: Vec<PathBuf>,
    pub(crate) copy: Option<CopiedProject>,
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) hidden_if_present: Vec<PathBuf>,
    pub(crate) no_network: bool,
    pub(crate) hosts: Vec<HostRule>,
    pub(crate) checkpoints: Option<Checkpoints>,
    pub(crate) event_log: bool,
    pub(crate) metrics: Option<WorkspaceMetrics>,
}

impl WorkspaceOptions {
    /// A confined, untrusted workspace at `root`, with a temporary home.
    ///
    /// So that the shell finds the user's toolchains, these variables are taken from this process, and no others: `PATH`,
    /// `CARGO_HOME`, `RUSTUP_HOME` (by default `~/.rustup`), `RUSTUP_TOOLCHAIN`, `GOROOT`, `JAVA_HOME`, `DOTNET_ROOT` and
    /// `PYENV_ROOT`. The sandbox may write the package cache in that `CARGO_HOME`. See
    /// [`inherits_toolchains`](Self::inherits_toolchains).
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            home: None,
            config_dir: None,
            user_home: None,
            trust: None,
            environment: BTreeMap::new(),
            toolchains: toolchains_of_process(),
            inherits_toolchains: true,
            names_flags: false,
            secrets: Vec::new(),
            confined: true,
            sandbox: SandboxMode::Auto,
            writable: Vec::new(),
            readable: Vec::new(),
            frozen: Vec::new(),
            copy: None,
            hidden: Vec::new(),
            hidden_if_present: Vec::new(),
            no_network: false,
            hosts: Vec::new(),
            checkpoints: None,
            event_log: false,
            metrics: None,
        }
    }

    /// Where the handle keeps its state. It is created when first needed, and hidden from tools.
    pub fn home(mut self, folder: impl Into<PathBuf>) -> Self {
        self.home = Some(folder.into());
        self
    }

    /// The user's configuration folder, with any of `hooks.json`, `hooks/`, `mcp.json`, `skills/`,
    /// `plugins/` and `AGENTS.md`. Apart from skills and plugins it is hidden from tools.
    pub fn config_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.config_dir = Some(folder.into());
        self
    }

    /// Also loads the settings, instructions and skills that the user keeps for Claude Code and Codex
    /// under this folder, and the machine's `/etc/claude-code/CLAUDE.md`.
    pub fn user_home(mut self, folder: impl Into<PathBuf>) -> Self {
        self.user_home = Some(folder.into());
        self
    }

    /// Where to look for the user's grants. Without it no project is trusted.
    pub fn trust(mut self, grants: TrustStore) -> Self {
        self.trust = Some(grants);
        self
    }

    /// Adds to the base environment of shells, hooks and MCP servers. The
    /// [`SECRET_VARIABLES`](crate::SECRET_VARIABLES), copies of their values and variables that are
    /// not UTF-8 are left out.
    pub fn environment(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        self.environment.extend(variables.into_iter().filter_map(|(name, value)| {
            name.into().into_string().ok().zip(value.into().into_string().ok())
        }));
        self
    }

    /// Whether the variables that [`new`](Self::new) lists come from this process, as they do by default. Otherwise there
    /// is only the given [environment](Self::environment), whose `PATH` is the system's folders unless it has one.
    pub fn inherits_toolchains(mut self, inherits: bool) -> Self {
        self.inherits_toolchains = inherits;
        self
    }

    /// Says that the program has the `moorline` command's flags and verbs, such as `--allow-write` and `moorline trust`,
    /// so that advice and notices may name them. Off by default.
    pub fn names_flags(mut self, names_flags: bool) -> Self {
        self.names_flags = names_flags;
        self
    }

    /// Treats one more value, such as a key read from a file, as a secret.
    pub fn secret(mut self, value: impl Into<String>) -> Self {
        self.secrets.push(value.into());
        self
    }

    /// Whether the file tools are kept inside a session's root. They are by default.
    pub fn confined(mut self, confined: bool) -> Self {
        self.confined = confined;
        self
    }

    /// Whether the shell runs in a sandbox.
    pub fn sandbox(mut self, mode: SandboxMode) -> Self {
        self.sandbox = mode;
        self
    }

    /// Lets the shell write in one more folder. A relative one starts at the root.
    pub fn allow_write(mut self, folder: impl Into<PathBuf>) -> Self {
        self.writable.push(folder.into());
        self
    }

    /// Lets the shell read in a folder that lies inside the home or a [hidden](Self::hide) one.
    pub fn allow_read(mut self, folder: impl Into<PathBuf>) -> Self {
        self.readable.push(folder.into());
        self
    }

    /// Keeps the sandbox from changing even the modes and times of files in a folder, but for its writable parts. It takes
    /// a mount namespace, which a [strict](SandboxMode::Strict) sandbox always has.
    pub fn freeze(mut self, folder: impl Into<PathBuf>) -> Self {
        self.frozen.push(folder.into());
        self
    }

    /// Says that `top`, which is the root or lies above it, is a private copy of the project `original`. Trust, hooks,
    /// rules and servers then go by the original, and the shell may write in all of the copy. Both paths must be free of links.
    pub fn copy_of(mut self, top: impl Into<PathBuf>, original: impl Into<PathBuf>) -> Self {
        let (top, original) = (top.into(), original.into());
        self.copy = Some(CopiedProject::new(&original, &top));
        self.allow_read(top).freeze(original)
    }

    /// Makes a file or folder unreadable to tools. A relative one starts at the root.
    pub fn hide(mut self, path: impl Into<PathBuf>) -> Self {
        self.hidden.push(path.into());
        self
    }

    /// As [`hide`](Self::hide), for a path of the user's that may come and go. The sandbox does not
    /// create it in order to cover it.
    pub fn hide_if_present(mut self, path: impl Into<PathBuf>) -> Self {
        self.hidden_if_present.push(path.into());
        self
    }

    /// Closes the shell's network, but for any [allowed hosts](Self::allow_host).
    pub fn no_network(mut self, closed: bool) -> Self {
        self.no_network = closed;
        self
    }

    /// Lets the shell reach a host through a proxy, and closes the rest of its network.
    pub fn allow_host(mut self, host: HostRule) -> Self {
        self.hosts.push(host);
        self
    }

    /// Keeps checkpoints in this store, with its own limits and metrics, instead of one under the
    /// home. Put it in the home or in a [hidden](Self::hide) folder.
    pub fn checkpoints(mut self, store: Checkpoints) -> Self {
        self.checkpoints = Some(store);
        self
    }

    /// Whether each session writes an `events.jsonl` under the home. Off by default.
    pub fn event_log(mut self, on: bool) -> Self {
        self.event_log = on;
        self
    }

    /// Where to count what happens.
    pub fn metrics(mut self, metrics: WorkspaceMetrics) -> Self {
        self.metrics = Some(metrics);
        self
    }
}

impl fmt::Debug for WorkspaceOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The rest may hold keys.
        f.debug_struct("WorkspaceOptions").field("root", &self.root).finish_non_exhaustive()
    }
}
