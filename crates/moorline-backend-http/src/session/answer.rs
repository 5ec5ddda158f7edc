//! From the model's last reply to the result of the turn.

use moorline_backend::{OutputSchema, TurnResult};
use serde_json::Value;

use crate::clip::clip;
use crate::reply::{Correction, ModelReply, Stop};
use crate::transcript::TurnTally;

const MAX_QUOTE_BYTES: usize = 500;
/// How often the model is asked again, after empty replies in a row or for one turn's schema.
const MAX_CORRECTIONS: u32 = 2;
const EMPTY_NOTE: &str = "<system-reminder>Your last reply was empty. Go on with the task: make the \
    next call or, if the work is done, give your final answer.</system-reminder>";
const MALFORMED_NOTE: &str = "<system-reminder>Your last tool call was malformed and was not run. \
    Make it again, with one valid JSON object as its arguments.</system-reminder>";

/// What to tell the model, if its reply cannot end the turn and it has tries left.
pub(super) fn correction(
    reply: &ModelReply,
    schema: Option<&OutputSchema>,
    tally: &TurnTally,
) -> Option<Correction> {
    let text = reply.text();
    let again = |note: &str| {
        (tally.empty_replies_in_a_row < MAX_CORRECTIONS).then(|| Correction::Empty(note.into()))
    };
    match reply.stop {
        _ if reply.calls().next().is_some() => None,
        Stop::OutOfTokens | Stop::Refused => None,
        Stop::MalformedCall => again(MALFORMED_NOTE),
        Stop::Finished if text.trim().is_empty() => again(EMPTY_NOTE),
        Stop::Finished if tally.schema_corrections >= MAX_CORRECTIONS => None,
        Stop::Finished => {
            let fault = validate(&text, schema?).err()?;
            Some(Correction::Schema(format!(
                "That cannot be used: {fault}. Give the answer again as one JSON value that matches \
                 the schema, with nothing before or after it."
            )))
        }
    }
}

/// The result of a turn whose last reply is this one.
pub(super) fn conclude(reply: &ModelReply, schema: Option<&OutputSchema>) -> TurnResult {
    let text = reply.text();
    let fault = match (reply.stop, schema) {
        (Stop::OutOfTokens, _) => "the model ran out of output tokens".into(),
        (Stop::Refused, _) => "the model or its provider refused to answer".into(),
        (Stop::MalformedCall, _) => "the model kept making malformed tool calls".into(),
        (Stop::Finished, _) if text.trim().is_empty() => "the model's reply was empty".into(),
        (Stop::Finished, None) => return TurnResult::answer(text),
        (Stop::Finished, Some(schema)) => match validate(&text, schema) {
            Ok((json, value)) => return TurnResult::answer(json).with_structured(value),
            Err(fault) => return TurnResult::misfit(with_quote(fault, &text)),
        },
    };
    TurnResult::error(with_quote(fault, &text))
}

fn with_quote(fault: String, reply: &str) -> String {
    match reply.trim() {
        "" => fault,
        reply => format!("{fault}; it said: {}", clip(reply, MAX_QUOTE_BYTES)),
    }
}

/// The answer's JSON, as text and as a value, or what is wrong with it.
fn validate<'a>(text: &'a str, schema: &OutputSchema) -> Result<(&'a str, Value), String> {
    let (json, value) = OutputSchema::find_json(text).map_err(|error| {
        format!("the answer is not the JSON that the output schema asks for: {error}")
    })?;
    if let Err(mut mismatch) = schema.check(&value) {
        mismatch.reason = clip(&mismatch.reason, MAX_QUOTE_BYTES).into_owned();
        return Err(format!("the answer does not match the output schema {mismatch}"));
    }
    Ok((json, value))
}
