//! One line of a journal, as it is printed.

use moorline_engine::Record;
use schemars::{JsonSchema, Schema, json_schema};
use serde::{Deserialize, Serialize};

/// One line of a task's journal, as `moorline watch --json` prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = or_of_a_later_release)]
#[non_exhaustive]
pub struct JournalRecord {
    /// Its number in the journal, from 1.
    pub seq: u64,
    /// What happened.
    #[serde(flatten)]
    pub record: Record,
    /// When it was written, in Unix milliseconds.
    #[serde(default)]
    pub at_ms: u64,
    /// On some records of a long journal: a summary of those before, so that a list need not read them. Its members may
    /// change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recap: Option<serde_json::Value>,
    /// Whether a reader that does not know this `type` may go on without it. Otherwise it must refuse the task.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skippable: bool,
    /// The CRC-32, in hex, of the line's bytes before `,"crc"`.
    pub crc: String,
}

/// A record that may be skipped is passed on as it is, whatever its type.
fn or_of_a_later_release(schema: &mut Schema) {
    let later = json_schema!({
        "description": "A record of a later release, which this one passes on unread.",
        "type": "object",
        "properties": {"type": {"type": "string"}, "skippable": {"const": true}},
        "required": ["seq", "type", "skippable", "crc"],
    });
    let description = schema.remove("description");
    *schema = json_schema!({"description": description, "anyOf": [schema, later]});
}
