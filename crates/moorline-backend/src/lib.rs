#![doc = include_str!("../README.md")]

mod action;
mod activity;
mod boundary;
mod capability;
#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
mod event;
mod guard;
mod history;
mod id;
mod message;
#[cfg(feature = "output-schema")]
mod output_schema;
mod prices;
mod question;
mod secrets;
mod session;
mod session_tools;
mod spec;
mod tool;
mod toolbox;
mod usage;

pub use action::{Action, without_dots};
pub use activity::{CallActivity, CallStage};
pub use async_trait::async_trait;
pub use boundary::{
    BoundaryError, TurnBoundary, TurnEnd, TurnOpening, TurnOutcome, TurnReport, TurnStart,
};
pub use capability::{Capability, UnknownCapability};
pub use error::{BackendError, Trouble};
pub use event::{Event, EventKind, Reply, TurnResult};
pub use guard::{Clearance, Guard, Ruling, Verdict, both_guards};
pub use history::History;
pub use id::{CallId, SessionId};
pub use message::{Image, UserMessage};
#[cfg(feature = "output-schema")]
pub use output_schema::{OutputSchema, SchemaMismatch};
pub use prices::{Price, PriceList};
pub use question::Question;
pub use secrets::Secrets;
pub use session::{AgentBackend, AgentSession, Approval, ExitStatus, SessionControl};
pub use session_tools::SessionTools;
pub use spec::{ApprovalMode, Feature, Features, SessionMode, SessionSpec, SystemPrompt};
pub use tool::{
    Admission, HostError, Outcome, ToolCall, ToolDefinition, ToolEffect, ToolHost, ToolOutput,
    ToolProvider,
};
pub use toolbox::Toolbox;
pub use usage::Usage;
