//! What the verbs that concern no one task print.

use moorline_store::TaskId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What `doctor` prints. Start from `default()` and set fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Checkup {
    /// Each kind of agent.
    pub backends: Vec<Finding>,
    /// Each variable that may hold a key. No key is shown.
    pub keys: Vec<Finding>,
    /// The operating system's sandbox.
    pub sandbox: Finding,
    /// The store, and the configuration that leads to it.
    pub store: Finding,
    /// The tasks, in all workspaces, that cannot be read whole.
    #[serde(default)]
    pub damaged: Vec<DamagedTask>,
}

/// Whether one thing can be used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Finding {
    /// The thing.
    pub name: String,
    /// Whether it can.
    pub usable: bool,
    /// What was found, or what is wrong.
    pub detail: String,
}

impl Finding {
    /// A thing that can be used if `outcome` is `Ok`.
    pub fn new(name: impl Into<String>, outcome: Result<String, impl ToString>) -> Self {
        let usable = outcome.is_ok();
        Self { name: name.into(), usable, detail: outcome.unwrap_or_else(|why| why.to_string()) }
    }
}

/// A task that cannot be read whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct DamagedTask {
    /// The task.
    pub task: TaskId,
    /// What is wrong, and where.
    pub error: String,
}

impl DamagedTask {
    /// Describes such a task.
    pub fn new(task: TaskId, error: impl Into<String>) -> Self {
        Self { task, error: error.into() }
    }
}

/// What `trust` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TrustGrant {
    /// The project.
    pub workspace: String,
    /// False after `--revoke`.
    pub trusted: bool,
    /// The configuration files and folders that the grant covers.
    pub covers: Vec<String>,
    /// What else the user should know, such as that a folder above needs a grant of its own.
    #[serde(default)]
    pub notices: Vec<String>,
}

impl TrustGrant {
    /// Describes a grant, or its withdrawal.
    pub fn new(workspace: impl Into<String>, trusted: bool, covers: Vec<String>) -> Self {
        Self { workspace: workspace.into(), trusted, covers, notices: Vec::new() }
    }
}

/// What `login` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SignedIn {
    /// The provider.
    pub provider: String,
    /// Always true.
    pub signed_in: bool,
}

impl SignedIn {
    /// Describes a sign-in.
    pub fn new(provider: impl Into<String>) -> Self {
        Self { provider: provider.into(), signed_in: true }
    }
}

/// What `canary` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Canaries {
    /// Whether all of them passed.
    pub passed: bool,
    /// Each check.
    pub canaries: Vec<CanaryResult>,
}

impl Canaries {
    /// Sums up the checks.
    pub fn new(canaries: Vec<CanaryResult>) -> Self {
        Self { passed: canaries.iter().all(|canary| canary.state == CanaryState::Passed), canaries }
    }
}

/// How one check went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CanaryResult {
    /// The check.
    pub name: String,
    /// How it went.
    pub state: CanaryState,
    /// Why it did not pass.
    pub detail: Option<String>,
}

impl CanaryResult {
    /// Describes a check.
    pub fn new(name: impl Into<String>, state: CanaryState, detail: Option<String>) -> Self {
        Self { name: name.into(), state, detail }
    }
}

/// The ways that a check can go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CanaryState {
    /// The runtime kept the session together.
    Passed,
    /// It lost something.
    Failed,
    /// It could not be reached, or broke the protocol.
    Error,
}

/// What `demo` prints once all of it has worked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Demo {
    /// The task that was killed and resumed.
    pub task: TaskId,
    /// Whether its work was taken back.
    pub rewound: bool,
    /// Always `scripted`.
    pub model: String,
    /// Whether the project's check passed after the fix.
    pub check_passed: bool,
    /// How many calls the model asked for.
    pub calls: usize,
    /// How many were started.
    pub starts: usize,
}

impl Demo {
    /// Describes a demo that worked.
    pub fn new(task: TaskId, calls: usize, starts: usize) -> Self {
        Self { task, rewound: true, model: "scripted".into(), check_passed: true, calls, starts }
    }
}

/// What `completions` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Completions {
    /// The script for the shell.
    pub script: String,
}

impl Completions {
    /// Wraps a script.
    pub fn new(script: impl Into<String>) -> Self {
        Self { script: script.into() }
    }
}

/// What `man` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ManPage {
    /// The page, in roff.
    pub page: String,
}

impl ManPage {
    /// Wraps a page.
    pub fn new(page: impl Into<String>) -> Self {
        Self { page: page.into() }
    }
}

/// What `man --into` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ManPages {
    /// The names of the files that it wrote.
    pub pages: Vec<String>,
}

impl ManPages {
    /// Wraps the names.
    pub fn new(pages: Vec<String>) -> Self {
        Self { pages }
    }
}
