//! Structured output. No agent can be relied on to check it.

use jsonschema::Validator;
use moorline_backend::{BackendError, TurnResult};
use serde_json::Value;

use crate::resume::clip;

const MAX_QUOTE_BYTES: usize = 500;

pub(crate) struct OutputSchema(Validator);

impl OutputSchema {
    pub(crate) fn compile(schema: &Value) -> Result<Self, BackendError> {
        let invalid =
            |error| BackendError::Invalid(format!("the output schema is not valid: {error}"));
        jsonschema::validator_for(schema).map(Self).map_err(invalid)
    }

    /// Makes an answer a checked value, or else an error.
    pub(crate) fn enforce(&self, result: &mut TurnResult) {
        let problem = match result.structured.take().or_else(|| json_in(&result.text)) {
            None => "the answer is not the JSON that the output schema asks for".to_owned(),
            Some(value) => match self.0.validate(&value) {
                Ok(()) => {
                    result.text = value.to_string();
                    result.structured = Some(value);
                    return;
                }
                Err(error) => format!(
                    "the answer does not match the output schema at `#{}`: {}",
                    error.instance_path(),
                    clip(&error.to_string(), MAX_QUOTE_BYTES)
                ),
            },
        };
        result.text = format!("{problem}; it said: {}", clip(&result.text, MAX_QUOTE_BYTES));
        (result.is_error, result.misfit) = (true, true);
    }
}

/// For an agent that has no control of its own.
pub(crate) fn instruction(schema: &Value) -> String {
    format!("\n\nEnd with a message that is only a JSON value matching this JSON Schema: {schema}")
}

/// The text as JSON, or else the first Markdown code block that is.
fn json_in(text: &str) -> Option<Value> {
    let blocks = text.split("```").skip(1).step_by(2);
    let bodies = blocks.filter_map(|block| Some(block.split_once('\n')?.1));
    [text].into_iter().chain(bodies).find_map(|json| serde_json::from_str(json).ok())
}
