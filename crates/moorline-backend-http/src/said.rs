//! One reply of the model, and how it is split into events and put together again.

use moorline_backend::{EventKind, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::redact::Redactor;
use crate::wire::Wire;

const STATE_FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Said {
    pub(crate) blocks: Vec<Block>,
    pub(crate) stop: Stop,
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
}

/// The stored `provider_state`: all that the events before it do not say.
#[derive(Deserialize, Serialize)]
struct State {
    format: u32,
    wire: Wire,
    stop: Stop,
    seals: Vec<StoredSeal>,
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

impl Said {
    pub(crate) fn new(blocks: impl IntoIterator<Item = Block>, stop: Stop) -> Self {
        let counts = |block: &Block| match &block.part {
            Part::Reasoning(_) if !block.seal.is_null() => true,
            part => !part.is_empty(),
        };
        Self { blocks: blocks.into_iter().filter(counts).collect(), stop }
    }

    /// Joins what [`Said::into_events`] split. Seals of another wire mean nothing here and are left out.
    pub(crate) fn rejoin(mut blocks: Vec<Block>, state: Option<&Value>, wire: Wire) -> Self {
        let state = state.and_then(|state| State::deserialize(state).ok());
        let Some(state) = state.filter(|state| state.format == STATE_FORMAT) else {
            return Self { blocks, stop: Stop::Finished };
        };
        for StoredSeal { at, hidden, seal } in
            state.seals.into_iter().filter(|_| state.wire == wire)
        {
            if hidden {
                blocks.insert(at.min(blocks.len()), Part::Reasoning(String::new()).sealed(seal));
            } else if let Some(block) = blocks.get_mut(at) {
                block.seal = seal;
            }
        }
        Self { blocks, stop: state.stop }
    }

    pub(crate) fn into_events(self, wire: Wire) -> (Vec<EventKind>, Option<Value>) {
        let (mut events, mut seals) = (Vec::new(), Vec::new());
        for (at, Block { part, seal }) in self.blocks.into_iter().enumerate() {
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
        let needed = !seals.is_empty() || self.stop != Stop::Finished;
        let state = State { format: STATE_FORMAT, wire, stop: self.stop, seals };
        (events, needed.then(|| json!(state)))
    }

    pub(crate) fn redact(&mut self, redactor: &Redactor) {
        for Block { part, seal } in &mut self.blocks {
            redactor.value(seal);
            match part {
                Part::Text(text) => _ = redactor.text(text),
                Part::Reasoning(text) => {
                    // A signature does not hold for changed text.
                    if redactor.text(text) && seal.get("signature").is_some() {
                        *seal = Value::Null;
                    }
                }
                Part::Call(call) => {
                    let mut id = call.id.to_string();
                    if redactor.text(&mut id) {
                        call.id = "".into();
                    }
                    redactor.text(&mut call.name);
                    redactor.value(&mut call.arguments);
                }
            }
        }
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
