#![doc = include_str!("../README.md")]

mod agent;
mod attachments;
mod backends;
mod blocking;
mod builder;
mod checking;
mod child_landing;
mod continuation;
mod conversation;
mod details;
mod discarded_work;
mod edits;
mod environment;
mod error;
mod export;
mod fitted_tools;
mod flows;
mod garbage;
mod handle;
mod history;
#[cfg(feature = "server")]
mod hosting;
#[cfg(not(feature = "http"))]
#[path = "without_http.rs"]
pub mod http;
mod isolation;
mod landing;
mod listing;
#[cfg(feature = "log")]
mod log;
mod named_agents;
mod pass_env;
mod pinned_guards;
mod project_settings;
mod provision;
pub mod report;
#[cfg(feature = "server")]
mod review;
mod running_tasks;
mod settings;
mod setup;
mod shell;
mod stack;
mod stored_files;
mod task_settings;
mod tool;
#[cfg(feature = "traces")]
mod traces;
mod watched_settings;
mod workspaces;

pub use agent::Agent;
pub use builder::{Builder, Profile};
pub use conversation::{Conversation, ConversationSummary};
pub use edits::{FileEdit, edits_of};
pub use environment::Environment;
pub use error::Error;
pub use flows::FlowRequest;
pub use garbage::{Garbage, GarbageOptions};
pub use handle::Handle;
pub use history::RewindTarget;
#[cfg(feature = "server")]
pub use hosting::Hosting;
pub use landing::{LandReport, LandRequest};
// The crates whose types this one's API names, so that one dependency is enough.
pub use attachments::{argument_or_piped, attach};
pub use moorline_backend as backend;
#[cfg(feature = "http")]
pub use moorline_backend_http as http;
#[cfg(feature = "mock")]
pub use moorline_backend_mock as mock;
#[cfg(feature = "subprocess")]
pub use moorline_backend_subprocess as subprocess;
pub use moorline_checkout as checkout;
pub use moorline_checkpoint as checkpoint;
pub use moorline_config as config;
pub use moorline_engine as engine;
pub use moorline_flow as flow;
pub use moorline_policy as policy;
pub use moorline_process as process;
pub use moorline_protocol as protocol;
#[cfg(feature = "server")]
pub use moorline_server as server;
pub use moorline_store as store;
pub use moorline_workspace as workspace;
pub use settings::{BackendKind, Settings};
pub use stack::Moorline;
pub use tool::{Caller, Tool};
#[cfg(feature = "traces")]
pub use traces::TraceError;
