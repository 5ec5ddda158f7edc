//! What a flow's steps leave in its journal. `moorline-flow` gives them their meaning.

use moorline_store::TaskId;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A step has begun.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct StepStart {
    /// Its name, which no other step of the flow has.
    pub step: String,
    /// What it does, for a person. It may be cut short.
    pub does: String,
    /// Stands for all that it was given, so that changed code is noticed.
    pub digest: String,
    /// The child that does its work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskId>,
}

impl StepStart {
    /// Describes a step that has no child.
    pub fn new(
        step: impl Into<String>,
        does: impl Into<String>,
        digest: impl Into<String>,
    ) -> Self {
        Self { step: step.into(), does: does.into(), digest: digest.into(), task: None }
    }
}

/// A step has its result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct StepEnd {
    /// Its name.
    pub step: String,
    /// What came of it, whether or not it worked.
    #[serde(default)]
    pub result: Value,
    /// Why it did not work, for a person.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl StepEnd {
    /// Describes the end of a step.
    pub fn new(step: impl Into<String>, result: Value, error: Option<String>) -> Self {
        Self { step: step.into(), result, error }
    }
}
