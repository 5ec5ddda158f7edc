#![doc = include_str!("../README.md")]

mod confine;
mod environment;
mod error;
mod events;
mod handle;
mod instructions;
mod jail;
mod metrics;
mod navigation;
mod options;
mod recorder;
mod session;
mod shared;
mod skills;
mod sources;
mod terminal;
mod tools;
mod trust;

pub use environment::SECRET_VARIABLES;
pub use error::WorkspaceError;
pub use events::{CallOutcome, Denial, WorkspaceEvent, WorkspaceEventKind};
pub use handle::{Activity, WorkspaceHandle};
pub use metrics::WorkspaceMetrics;
pub use moorline_checkpoint::{CheckpointOptions, Checkpoints, HunkTracker, Timeline};
pub use moorline_config::ConfigError;
pub use moorline_hooks::{Hook, HookEvent, HookSet};
pub use moorline_mcp::ServerConfig;
pub use moorline_process::HostRule;
pub use moorline_search as search;
pub use options::{SandboxMode, WorkspaceOptions};
pub use session::{Session, SessionOptions};
#[doc(hidden)]
pub use tools::recover_edits;
pub use trust::{Trust, TrustStore};
