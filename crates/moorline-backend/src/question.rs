//! What an agent asks the user, and the tool that it asks with if it has none of its own.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Approval, ToolDefinition, ToolEffect, ToolOutput};

pub(crate) const ASK_USER: &str = "ask_user";

/// One question for the user.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Question {
    /// The words.
    pub text: String,
    /// Answers that the agent suggests. Any other may be given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
}

impl Question {
    /// Reads the shape that agents' tools share: a `question`, and `options` that are texts or have a `label`.
    pub fn from_arguments(arguments: &Value) -> Self {
        let options = arguments["options"].as_array().into_iter().flatten();
        let labels = options.filter_map(|option| option.as_str().or(option["label"].as_str()));
        Self {
            text: arguments["question"].as_str().unwrap_or_default().to_owned(),
            options: labels.map(str::to_owned).collect(),
        }
    }
}

/// The words, and then any options in brackets.
impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.options[..] {
            [] => f.write_str(&self.text),
            options => write!(f, "{} [{}]", self.text, options.join(" / ")),
        }
    }
}

impl ToolOutput {
    /// The result of a call that asked the user.
    pub fn of_answer(answer: &Approval) -> Self {
        match answer {
            Approval::Answer { text } => Self::ok(text),
            Approval::Deny { reason } if !reason.trim().is_empty() => Self::denied(reason),
            _ => Self::denied("The user gave no answer."),
        }
    }
}

pub(crate) fn ask_user() -> ToolDefinition {
    let parameters = json!({
        "type": "object",
        "properties": {
            "question": {"type": "string"},
            "options": {"type": "array", "items": {"type": "string"}, "description": "Answers to suggest"},
        },
        "required": ["question"],
    });
    let description = "Asks the user one question and waits for the answer, which may take long. \
                       Use it for a choice or a fact that you cannot find out yourself.";
    ToolDefinition::new(ASK_USER, description, parameters, ToolEffect::ReadOnly)
}
