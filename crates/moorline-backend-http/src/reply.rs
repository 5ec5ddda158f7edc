//! One reply of the model, and how it is split into events and put together again.
//!
//! A *seal* is whatever a provider wants back unchanged with a part of a reply, such as a signature or encrypted
//! reasoning.

use moorline_backend::{EventKind, Secrets, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::gauge::Measurement;
use crate::provider::Wire;

const STATE_FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ModelReply {
    pub(crate) blocks: Vec<Block>,
    pub(crate) stop: Stop,
    /// The wire that it came on. Its seals mean nothing on another.
    pub(crate) wire: Option<Wire>,
    /// A digest of the request that it answered, for models that tie their reasoning to that.
    pub(crate) prefix: Option<String>,
    /// What the model is told about a reply that cannot stand as the answer.
    pub(crate) correction: Option<Correction>,
    /// Whether the key was taken out of a call's arguments, which are then not what the model meant.
    pub(crate) has_masked_call: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Block {
    pub(crate) part: Part,
    /// What must go back with the part, in its wire's own terms; `null` if nothing.
    pub(crate) seal: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    Text(String),
    /// Empty where the provider shows only a seal.
    Reasoning(String),
    Call(ToolCall),
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stop {
    #[default]
    Finished,
    OutOfTokens,
    Refused,
    /// The model began a call that its own provider could not read.
    MalformedCall,
}

/// Why a reply cannot stand as the answer, with the text that tells the model so. The text is stored, so that a later
/// release rebuilds exactly the request that was answered.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Correction {
    /// The reply held neither an answer nor a call.
    Empty(String),
    /// The answer did not pass the output schema.
    Schema(String),
}

impl Correction {
    pub(crate) fn text(&self) -> &str {
        let (Self::Empty(text) | Self::Schema(text)) = self;
        text
    }
}

/// What a request is tried without, after the whole was refused. It becomes part of the
/// conversation only with a reply, which shows that leaving it out helped.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Omissions {
    /// Signatures and encrypted reasoning.
    pub(crate) seals: bool,
    /// Every picture but those that the user sent in this turn.
    pub(crate) images: bool,
    /// The messages and results of earlier turns that the provider never answered.
    pub(crate) unanswered: bool,
}

impl Omissions {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// What a stored reply says about the request that it answered.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct RequestNote {
    /// What had to be left out before the provider took it.
    #[serde(skip_serializing_if = "Omissions::is_empty")]
    pub(crate) omitted: Omissions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) size: Option<Measurement>,
}

/// The stored `provider_state`: all that the events before it do not say.
#[derive(Deserialize, Serialize)]
struct StoredState {
    format: u32,
    wire: Wire,
    stop: Stop,
    seals: Vec<StoredSeal>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    prefix: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    correction: Option<Correction>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_masked_call: bool,
    #[serde(default)]
    request: RequestNote,
}

#[derive(Deserialize, Serialize)]
struct StoredSeal {
    /// The position of its block in the reply.
    at: usize,
    /// Whether that block had no event of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    hidden: bool,
    seal: Value,
}

impl StoredState {
    fn read(state: &Value) -> Option<Self> {
        let state = Self::deserialize(state)
            .inspect_err(|error| tracing::debug!(%error, "a reply's state is another backend's"));
        state.ok().filter(|state| state.format == STATE_FORMAT)
    }
}

impl Part {
    pub(crate) fn sealed(self, seal: Value) -> Block {
        Block { part: self, seal }
    }

    pub(crate) fn plain(self) -> Block {
        self.sealed(Value::Null)
    }

    /// A call from the text of its arguments. Text that is not a JSON object is kept as a string.
    pub(crate) fn call(id: &str, name: &str, arguments: &str, stop: Stop) -> Self {
        let parse = |text: &str| serde_json::from_str::<Value>(text).ok();
        let parsed = match parse(arguments) {
            Some(Value::String(encoded_twice)) => parse(&encoded_twice),
            Some(Value::Null) => Some(json!({})),
            // After a cut, blank arguments may be ones that never got to start.
            None if arguments.trim().is_empty() && stop == Stop::Finished => Some(json!({})),
            parsed => parsed,
        };
        let arguments = parsed.filter(Value::is_object).unwrap_or_else(|| arguments.into());
        Self::Call(ToolCall::new(id, name, arguments))
    }

    fn is_empty(&self) -> bool {
        matches!(self, Self::Text(text) | Self::Reasoning(text) if text.is_empty())
    }
}

impl Block {
    fn has_content(&self) -> bool {
        match &self.part {
            Part::Reasoning(_) if !self.seal.is_null() => true,
            part => !part.is_empty(),
        }
    }
}

impl ModelReply {
    pub(crate) fn new(blocks: impl IntoIterator<Item = Block>, stop: Stop) -> Self {
        let blocks = blocks.into_iter().filter(Block::has_content).collect();
        Self { blocks, stop, ..Self::default() }
    }

    /// Joins what [`ModelReply::into_events`] split.
    pub(crate) fn rejoin(mut blocks: Vec<Block>, state: Option<&Value>) -> (Self, RequestNote) {
        let Some(state) = state.and_then(StoredState::read) else {
            return (Self::new(blocks, Stop::Finished), RequestNote::default());
        };
        for StoredSeal { at, hidden, seal } in state.seals {
            if hidden {
                blocks.insert(at.min(blocks.len()), Part::Reasoning(String::new()).sealed(seal));
            } else if let Some(block) = blocks.get_mut(at) {
                block.seal = seal;
            }
        }
        let reply = Self {
            wire: Some(state.wire),
            prefix: state.prefix,
            correction: state.correction,
            has_masked_call: state.has_masked_call,
            ..Self::new(blocks, state.stop)
        };
        (reply, state.request)
    }

    /// The events of its blocks, and the state for the event that commits them.
    pub(crate) fn into_events(self, request: RequestNote) -> (Vec<EventKind>, Option<Value>) {
        let Self { blocks, stop, wire, prefix, correction, has_masked_call } = self;
        let (mut events, mut seals) = (Vec::new(), Vec::new());
        for (at, Block { part, seal }) in blocks.into_iter().enumerate() {
            let hidden = part.is_empty();
            if !seal.is_null() {
                seals.push(StoredSeal { at, hidden, seal });
            }
            match part {
                _ if hidden => {}
                Part::Text(text) => events.push(EventKind::Text { text }),
                Part::Reasoning(text) => events.push(EventKind::Reasoning { text }),
                Part::Call(call) => events.push(EventKind::ToolUse { call }),
            }
        }
        let state = wire.map(|wire| {
            let format = STATE_FORMAT;
            json!(StoredState {
                format,
                wire,
                stop,
                seals,
                prefix,
                correction,
                has_masked_call,
                request
            })
        });
        (events, state)
    }

    pub(crate) fn redact(&mut self, secrets: &Secrets) {
        for Block { part, seal } in &mut self.blocks {
            secrets.redact_json(seal);
            match part {
                Part::Text(text) => _ = secrets.redact(text),
                Part::Reasoning(text) => {
                    // A signature does not hold for changed text.
                    if secrets.redact(text) && seal.get("signature").is_some() {
                        *seal = Value::Null;
                    }
                }
                Part::Call(call) => {
                    if secrets.occur_in(call.id.as_str()) {
                        call.id = "".into();
                    }
                    secrets.redact(&mut call.name);
                    self.has_masked_call |= secrets.occur_in_json(&call.arguments.to_string());
                    secrets.redact_json(&mut call.arguments);
                }
            }
        }
    }

    /// Whether later requests hold it. Providers refuse a reply that is blank or holds reasoning
    /// alone, and what the model had said before a refusal must be thrown away.
    pub(crate) fn goes_back(&self) -> bool {
        self.calls().next().is_some()
            || (self.stop != Stop::Refused && !self.text().trim().is_empty())
    }

    pub(crate) fn has_seals(&self) -> bool {
        self.blocks.iter().any(|block| !block.seal.is_null())
    }

    pub(crate) fn remove_seals(&mut self) {
        for block in &mut self.blocks {
            block.seal = Value::Null;
        }
        self.blocks.retain(Block::has_content);
    }

    /// Keeps only the seals that sign nothing, and merely name the field that reasoning came in.
    pub(crate) fn remove_signatures(&mut self) {
        let signed = self.blocks.iter_mut().filter(|block| !block.seal.is_string());
        for block in signed {
            block.seal = Value::Null;
        }
        self.blocks.retain(Block::has_content);
    }

    pub(crate) fn has_reasoning(&self) -> bool {
        self.blocks.iter().any(|block| matches!(block.part, Part::Reasoning(_)))
    }

    pub(crate) fn text(&self) -> String {
        let texts = self.blocks.iter().filter_map(|block| match &block.part {
            Part::Text(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    pub(crate) fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.blocks.iter().filter_map(|block| match &block.part {
            Part::Call(call) => Some(call),
            _ => None,
        })
    }
}
