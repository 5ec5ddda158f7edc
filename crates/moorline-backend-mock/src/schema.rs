//! Holds a script's answers to the spec's output schema, as a real backend would.

use moorline_backend::{OutputSchema, TurnResult};

/// Gives a successful result its checked value, or else turns it into an error. The mock is stricter than the real
/// backends: it does not look for JSON inside a code block.
pub(crate) fn enforce(schema: &OutputSchema, result: &mut TurnResult) {
    if result.is_error {
        return;
    }
    let value = result.structured.take().or_else(|| serde_json::from_str(&result.text).ok());
    let fault = match value.as_ref().map(|value| schema.check(value)) {
        Some(Ok(())) => {
            result.structured = value;
            return;
        }
        Some(Err(mismatch)) => mismatch.to_string(),
        None => "since it is not JSON".to_owned(),
    };
    result.text = format!("the answer does not match the output schema {fault}");
    (result.is_error, result.misfit) = (true, true);
}
