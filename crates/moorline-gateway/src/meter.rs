//! Reads a reply's usage as it passes, and reports it once.

use moorline_backend::Usage;
use serde_json::Value;
use tokio::sync::mpsc::OwnedPermit;

use crate::outline::Outliner;
use crate::route::Wire;
use crate::{Shortfall, Spent, Traffic};

/// Each reply or event of the four wires has one of these.
#[rustfmt::skip]
const KNOWN_KEYS: [&str; 9] = [
    "type", "usage", "output", "choices", "candidates", "promptFeedback", "usageMetadata", "embedding", "embeddings",
];

/// Reports on reading the end of the reply, or else when it is dropped.
pub(crate) struct Meter {
    wire: Wire,
    outliner: Outliner,
    spent: Spent,
    /// Set for a success. The body of an error may be any text.
    expects_json: bool,
    has_bytes: bool,
    is_understood: bool,
    /// A place in the owner's queue; `None` once it is used.
    place: Option<OwnedPermit<Traffic>>,
}

impl Meter {
    pub(crate) fn new(wire: Wire, model: Option<String>, place: OwnedPermit<Traffic>) -> Self {
        let spent = Spent { model, ..Spent::default() };
        Self {
            wire,
            outliner: Outliner::default(),
            spent,
            expects_json: false,
            has_bytes: false,
            is_understood: false,
            place: Some(place),
        }
    }

    pub(crate) fn note_success(&mut self) {
        self.expects_json = true;
    }

    /// Must see `bytes` before the agent does, so that the report comes before the reply's end.
    pub(crate) fn read(&mut self, bytes: &[u8]) {
        self.has_bytes |= !bytes.is_empty();
        for byte in bytes {
            let Some(outline) = self.outliner.push(*byte) else { continue };
            let is_last = outline == b"[DONE]"
                || match serde_json::from_str(&String::from_utf8_lossy(outline)) {
                    Ok::<Value, _>(event) => {
                        self.is_understood |= KNOWN_KEYS.iter().any(|key| event.get(key).is_some());
                        note(self.wire, &event, &mut self.spent)
                    }
                    Err(error) => {
                        tracing::debug!(%error, "skipped a part of a reply that is not JSON");
                        false
                    }
                };
            if is_last || self.outliner.is_one_object() {
                self.report();
            }
        }
    }

    /// With no usage yet the place is kept, in case the server sends it after the end.
    fn report(&mut self) {
        if let Some(place) =
            self.place.take_if(|_| self.spent.usage.total() > 0 || self.spent.shortfall.is_some())
        {
            let mut spent = std::mem::take(&mut self.spent);
            spent.hour_cache_write_tokens =
                spent.hour_cache_write_tokens.min(spent.usage.cache_write_tokens);
            place.send(Traffic::Spent(spent));
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.expects_json && self.has_bytes && !self.is_understood {
            self.spent.shortfall = Some(Shortfall::Unreadable);
        }
        self.report();
    }
}

/// Takes what an event or a whole reply tells, and says whether it ends the reply.
fn note(wire: Wire, event: &Value, spent: &mut Spent) -> bool {
    let (wrapper, model) = match wire {
        Wire::Messages => (event.get("message"), "model"),
        Wire::Responses => (event.get("response"), "model"),
        Wire::Chat => (None, "model"),
        Wire::Gemini => (None, "modelVersion"),
    };
    let reply = wrapper.unwrap_or(event);
    if let Some(model) = reply[model].as_str().filter(|model| !model.is_empty()) {
        spent.model = Some(model.to_owned());
    }

    let usage = &reply["usage"];
    let told = match wire {
        Wire::Messages => {
            let hour = count(&usage["cache_creation"]["ephemeral_1h_input_tokens"]);
            spent.hour_cache_write_tokens = spent.hour_cache_write_tokens.max(hour);
            anthropic_usage(usage, spent.usage)
        }
        Wire::Responses => {
            openai_usage(usage, ["input_tokens", "input_tokens_details", "output_tokens"])
        }
        Wire::Chat => {
            openai_usage(usage, ["prompt_tokens", "prompt_tokens_details", "completion_tokens"])
        }
        Wire::Gemini => gemini_usage(&reply["usageMetadata"]),
    };
    if told.total() > 0 {
        spent.usage = told;
    }
    if matches!(wire, Wire::Gemini) {
        if event["promptFeedback"]["blockReason"].is_string() {
            spent.shortfall = Some(Shortfall::Refused);
        } else if event["candidates"][0].is_object() {
            spent.shortfall = gemini_shortfall(&event["candidates"][0]["finishReason"]);
        }
    } else if has_reached_limit(event) {
        spent.shortfall = Some(Shortfall::OutOfTokens);
    }
    !event["error"].is_null() || is_last(wire, event)
}

/// Whether an event of Anthropic's or OpenAI's says that the reply hit its output limit.
fn has_reached_limit(event: &Value) -> bool {
    let response = event.get("response").unwrap_or(event);
    event.get("delta").unwrap_or(event)["stop_reason"] == "max_tokens"
        || event["choices"][0]["finish_reason"] == "length"
        || response["incomplete_details"]["reason"] == "max_output_tokens"
}

/// How a Gemini reply has fallen short, if the chunk with this `finishReason` is its last.
fn gemini_shortfall(reason: &Value) -> Option<Shortfall> {
    match reason.as_str().unwrap_or_default() {
        "" | "FINISH_REASON_UNSPECIFIED" => Some(Shortfall::Cut),
        "MAX_TOKENS" => Some(Shortfall::OutOfTokens),
        "SAFETY" | "RECITATION" | "BLOCKLIST" | "PROHIBITED_CONTENT" | "SPII" => {
            Some(Shortfall::Refused)
        }
        "MALFORMED_FUNCTION_CALL" | "UNEXPECTED_TOOL_CALL" => Some(Shortfall::MalformedCall),
        reason if reason.eq_ignore_ascii_case("STOP") => None,
        _ => Some(Shortfall::Stopped),
    }
}

fn is_last(wire: Wire, event: &Value) -> bool {
    match wire {
        Wire::Messages => event["type"] == "message_stop",
        Wire::Responses => matches!(
            event["type"].as_str(),
            Some("response.completed" | "response.incomplete" | "response.failed" | "error")
        ),
        // Usage follows the chunk with `finish_reason`, so only `[DONE]` ends the reply.
        Wire::Chat => false,
        Wire::Gemini => {
            let reason = event["candidates"][0]["finishReason"].as_str().unwrap_or_default();
            !matches!(reason, "" | "FINISH_REASON_UNSPECIFIED")
                || event["promptFeedback"]["blockReason"].is_string()
        }
    }
}

/// Later events repeat only some of the counts, as running totals.
fn anthropic_usage(usage: &Value, earlier: Usage) -> Usage {
    let latest = |name, earlier| usage[name].as_u64().filter(|now| *now > 0).unwrap_or(earlier);
    let input = latest("input_tokens", earlier.input_tokens);
    Usage::new(input, latest("output_tokens", earlier.output_tokens)).with_cache(
        latest("cache_read_input_tokens", earlier.cache_read_tokens),
        latest("cache_creation_input_tokens", earlier.cache_write_tokens),
    )
}

/// OpenAI's count of input includes what was read from the cache and written to it.
fn openai_usage(usage: &Value, [input, details, output]: [&str; 3]) -> Usage {
    let read = count(&usage[details]["cached_tokens"]);
    let written = count(&usage[details]["cache_write_tokens"]);
    let uncached = count(&usage[input]).saturating_sub(read).saturating_sub(written);
    Usage::new(uncached, count(&usage[output])).with_cache(read, written)
}

/// Gemini's prompt includes the cached part, and its built-in tools and thoughts are counted apart.
fn gemini_usage(usage: &Value) -> Usage {
    let of = |name| count(&usage[name]);
    let read = of("cachedContentTokenCount");
    let input =
        of("promptTokenCount").saturating_sub(read).saturating_add(of("toolUsePromptTokenCount"));
    let output = of("candidatesTokenCount").saturating_add(of("thoughtsTokenCount"));
    Usage::new(input, output).with_cache(read, 0)
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}
