//! What a journal holds.

use std::path::PathBuf;

use moorline_backend::{Approval, CallId, EventKind, TurnReport, UserMessage};
use moorline_store::TaskId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    EngineError, Pause, Settlement, StepEnd, StepStart, TaskOptions, error::decode, recap::Recap,
};

/// One line of a journal.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Entry {
    /// When it was written, in Unix milliseconds.
    pub at_ms: u64,
    /// What it says.
    pub record: Record,
    stored: moorline_store::Record,
}

/// A record with its time, as the two are stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct TimedRecord<R> {
    #[serde(flatten)]
    pub(crate) record: R,
    #[serde(default)]
    pub(crate) at_ms: u64,
    /// Only a glance reads it, and by itself.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub(crate) recap: Option<Recap>,
}

/// What every release can read of any record.
#[derive(Deserialize)]
pub(crate) struct Envelope {
    #[serde(rename = "type")]
    kind: String,
    /// Set by its writer if a reader that cannot read it may go on without it.
    #[serde(default)]
    skippable: bool,
    #[serde(default)]
    at_ms: u64,
}

pub(crate) enum Read<T> {
    Known(T),
    Skipped(Envelope),
}

/// Reads a record of a journal or an inbox. Its checksum has passed, so one that makes no sense is newer, not damaged.
pub(crate) fn read<T: DeserializeOwned>(
    task: TaskId,
    noun: &str,
    stored: &moorline_store::Record,
) -> Result<Read<T>, EngineError> {
    let source = match serde_json::from_str(stored.json()) {
        Ok(known) => return Ok(Read::Known(known)),
        Err(error) => error,
    };
    let place = format!("{noun} {}", stored.seq());
    let envelope: Envelope = decode(task, &place, stored.json().as_bytes())?;
    if !envelope.skippable {
        return Err(EngineError::NewerRecord { task, kind: envelope.kind, place, source });
    }
    tracing::debug!(%task, kind = envelope.kind, place, "skipping a record of a newer version");
    Ok(Read::Skipped(envelope))
}

/// The first release takes a record of a new type for damage. So in a task of format 1 a `spent` record has the type
/// `other`, which that release reads past.
pub(crate) fn for_format_1(spent: &TimedRecord<Record>) -> Value {
    let mut json = serde_json::json!(spent);
    json["type"] = "other".into();
    json
}

fn spent_in_format_1(json: &str) -> Option<EventKind> {
    let mut members: serde_json::Map<String, Value> = serde_json::from_str(json).ok()?;
    members.insert("type".into(), "spent".into());
    serde_json::from_value(members.into()).ok()
}

impl Entry {
    pub(crate) fn new(at_ms: u64, record: Record, stored: moorline_store::Record) -> Self {
        Self { at_ms, record, stored }
    }

    pub(crate) fn decode(
        task: TaskId,
        stored: moorline_store::Record,
    ) -> Result<Self, EngineError> {
        let (record, at_ms) = match read(task, "record", &stored)? {
            Read::Known(TimedRecord { record: Record::Agent(EventKind::Other), at_ms, .. }) => {
                (Record::Agent(spent_in_format_1(stored.json()).unwrap_or(EventKind::Other)), at_ms)
            }
            Read::Known(TimedRecord { record, at_ms, .. }) => (record, at_ms),
            Read::Skipped(Envelope { kind, at_ms, .. }) => (Record::Unknown { kind }, at_ms),
        };
        Ok(Self { at_ms, record, stored })
    }

    /// Its number in the journal, from 1.
    pub fn seq(&self) -> u64 {
        self.stored.seq()
    }

    /// The line as it is stored.
    pub fn json(&self) -> &str {
        self.stored.json()
    }
}

/// What happened to a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Record {
    /// The configuration that the task keeps from its first run on.
    #[non_exhaustive]
    Pinned {
        /// As the provisioner gave it.
        configuration: Value,
    },
    /// The task works in another folder from here on.
    #[non_exhaustive]
    Moved {
        /// The folder.
        workspace: PathBuf,
    },
    /// The task works in a private copy of its workspace.
    #[non_exhaustive]
    Isolated {
        /// Where that is, on the machine that drives it.
        folder: PathBuf,
    },
    /// A turn began.
    #[non_exhaustive]
    TurnStarted {
        /// Counts from 1.
        turn: u32,
        /// What the user said. It has an id unless it is the task's prompt.
        message: UserMessage,
        /// What the workspace added for the model.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        context: Vec<String>,
        /// Why a guard refused the message, which then never reaches the model.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        blocked: Option<String>,
    },
    /// The text and calls since the last whole reply are void.
    ReplyAbandoned,
    /// An approval request was answered.
    #[non_exhaustive]
    Approval {
        /// The call.
        call_id: CallId,
        /// The answer.
        #[serde(flatten)]
        approval: Approval,
    },
    /// The workspace's files were saved to the store.
    #[non_exhaustive]
    Snapshot {
        /// As [`Snapshots::capture`](crate::Snapshots::capture) gave it.
        name: String,
    },
    /// A turn has its result and the workspace has recorded it.
    #[non_exhaustive]
    TurnEnded {
        /// Counts from 1.
        turn: u32,
        /// What the workspace recorded.
        #[serde(flatten)]
        report: TurnReport,
    },
    /// A turn was cut short. It stays open unless the task completes.
    #[non_exhaustive]
    TurnStopped {
        /// Counts from 1.
        turn: u32,
        /// Such as `user`, `deadline`, `paused` or `detached`.
        category: String,
        /// What the workspace recorded.
        #[serde(flatten)]
        report: TurnReport,
    },
    /// The task's check ran on a turn's answer.
    #[non_exhaustive]
    Checked {
        /// Counts from 1.
        turn: u32,
        /// Counts from 1, and starts again after a pass.
        attempt: u32,
        /// Whether it passed.
        passed: bool,
        /// What it printed, if it did not.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        output: String,
    },
    /// Another agent does the task's work from here on.
    #[non_exhaustive]
    AgentChosen {
        /// The task's options with that agent. Their `agent` names it.
        #[cfg_attr(feature = "schema", schemars(with = "serde_json::Map<String, Value>"))]
        options: Box<TaskOptions>,
        /// The name of the one before.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        instead_of: Option<String>,
        /// What stopped that one, unless someone asked for the move.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        because: Option<Pause>,
        /// If someone did, how many such orders the inbox held.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        order: Option<u64>,
    },
    /// The task waits for a limit to end.
    #[non_exhaustive]
    Waiting {
        /// When it wakes, in Unix milliseconds.
        until_ms: u64,
        /// The limit.
        because: Pause,
    },
    /// A step of a flow began.
    StepStarted(StepStart),
    /// A step of a flow has its result.
    StepEnded(StepEnd),
    /// Something that the user should know.
    #[non_exhaustive]
    Notice {
        /// The words.
        text: String,
    },
    /// The attach ended in a pause.
    Paused(Pause),
    /// The task's outcome is decided. Its children settle, and then this becomes its terminal record.
    Completed(Settlement),
    /// A record of a later release, which said that it may be skipped. [`Entry::json`] has all of it.
    #[serde(skip_deserializing)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    #[non_exhaustive]
    Unknown {
        /// Its `type`.
        kind: String,
    },
    /// An event of the agent.
    #[serde(untagged)]
    Agent(EventKind),
}
