//! Asks an agent for a structured answer, and checks the one that it gives.

use moorline_backend::{OutputSchema, TurnResult};
use serde_json::Value;

use crate::resume::clip;

const MAX_QUOTE_BYTES: usize = 500;

/// Gives a successful result its checked value, or else turns it into an error.
pub(crate) fn enforce(schema: &OutputSchema, result: &mut TurnResult) {
    let in_text = || OutputSchema::find_json(&result.text).ok().map(|(_, value)| value);
    let problem = match result.structured.take().or_else(in_text) {
        None => "the answer is not the JSON that the output schema asks for".to_owned(),
        Some(value) => match schema.check(&value) {
            Ok(()) => {
                result.text = value.to_string();
                result.structured = Some(value);
                return;
            }
            Err(mut mismatch) => {
                mismatch.reason = clip(&mismatch.reason, MAX_QUOTE_BYTES).into_owned();
                format!("the answer does not match the output schema {mismatch}")
            }
        },
    };
    result.text = format!("{problem}; it said: {}", clip(&result.text, MAX_QUOTE_BYTES));
    (result.is_error, result.misfit) = (true, true);
}

/// What is added to each prompt for an agent that cannot be given the schema by other means.
pub(crate) fn instruction(schema: &Value) -> String {
    format!("\n\nEnd with a message that is only a JSON value matching this JSON Schema: {schema}")
}
