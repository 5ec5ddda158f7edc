//! From the model's last reply to the result of the turn.

use jsonschema::Validator;
use moorline_backend::{BackendError, TurnResult};
use serde_json::Value;

use crate::compaction::clip;
use crate::said::{Said, Stop};

const MAX_QUOTE_BYTES: usize = 500;

pub(super) fn compile(schema: &Value) -> Result<Validator, BackendError> {
    jsonschema::validator_for(schema)
        .map_err(|error| BackendError::Invalid(format!("the output schema is not valid: {error}")))
}

pub(super) fn conclude(said: &Said, schema: Option<&Validator>) -> TurnResult {
    let text = said.text();
    let failed = |why: &str| match text.trim() {
        "" => TurnResult::error(why),
        text => TurnResult::error(format!("{why}; it said: {}", clip(text, MAX_QUOTE_BYTES))),
    };
    let schema = match (said.stop, schema) {
        (Stop::OutOfTokens, _) => return failed("the model ran out of output tokens"),
        (Stop::Refused, _) => return failed("the model or its provider refused to answer"),
        (Stop::Finished, None) => return TurnResult::answer(text),
        (Stop::Finished, Some(schema)) => schema,
    };
    let whole = serde_json::from_str::<Value>(&text).map(|value| (text.trim(), value));
    let inside_fence = |error| {
        let json = fenced(&text);
        json.and_then(|json| Some((json, serde_json::from_str(json).ok()?))).ok_or(error)
    };
    let (json, value) = match whole.or_else(inside_fence) {
        Ok(parsed) => parsed,
        Err(error) => {
            return failed(&format!(
                "the answer is not the JSON that the output schema asks for: {error}"
            ));
        }
    };
    if let Err(error) = schema.validate(&value) {
        let (place, why) = (error.instance_path(), error.to_string());
        let why = clip(&why, MAX_QUOTE_BYTES);
        return failed(&format!(
            "the answer does not match the output schema at `#{place}`: {why}"
        ));
    }
    TurnResult::answer(json).with_structured(value)
}

/// What stands inside a Markdown code fence, which models like to put around JSON.
fn fenced(text: &str) -> Option<&str> {
    let (_language, rest) = text.split_once("```")?.1.split_once('\n')?;
    Some(rest.rsplit_once("```")?.0.trim())
}
