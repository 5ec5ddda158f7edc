//! What the fake model says, in terms that belong to no wire.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::{ApiError, Expect, Fault};

/// One answer to one model request. It renders on whichever wire the request came in on.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Reply {
    text: Option<String>,
    chunks: Vec<String>,
    pub(crate) reasoning: Option<String>,
    pub(crate) tool_calls: Vec<ToolCall>,
    #[serde(deserialize_with = "even_if_null")]
    pub(crate) structured: Option<Value>,
    pub(crate) usage: Option<Usage>,
    pub(crate) out_of_tokens: bool,
    pub(crate) refused: bool,
    pub(crate) error: Option<ApiError>,

    pub(crate) events: Option<Vec<Value>>,
    pub(crate) status: Option<u16>,
    pub(crate) json: Option<Value>,
    #[serde(deserialize_with = "text_as_bytes")]
    pub(crate) body: Option<Vec<u8>>,
    pub(crate) headers: BTreeMap<String, String>,

    pub(crate) gate: Option<String>,
    pub(crate) gate_at: Option<usize>,
    stall: bool,
    #[serde(rename = "fault", deserialize_with = "one_or_many")]
    pub(crate) faults: Vec<Fault>,
    pub(crate) expect: Option<Expect>,
    /// For the reader of a script; a recording says here which request this answered.
    note: Option<String>,
}

impl Reply {
    /// An answer in one piece.
    pub fn text(text: impl Into<String>) -> Self {
        Self::default().with_text(text)
    }

    /// An answer streamed as one event for each piece.
    pub fn chunks<T: Into<String>>(chunks: impl IntoIterator<Item = T>) -> Self {
        Self { chunks: chunks.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// One tool call. See [`ToolCall::new`].
    pub fn tool_call(name: impl Into<String>, arguments: Value) -> Self {
        Self::tool_calls([ToolCall::new(name, arguments)])
    }

    /// One command, for whichever agent asks. See [`ToolCall::run`].
    pub fn run(command: impl Into<String>) -> Self {
        Self::tool_calls([ToolCall::run(command)])
    }

    /// One call to a tool of the host, for whichever agent asks. See [`ToolCall::host_tool`].
    pub fn host_tool(name: impl Into<String>, arguments: Value) -> Self {
        Self::tool_calls([ToolCall::host_tool(name, arguments)])
    }

    /// A structured answer: a call of `StructuredOutput` if the request offers that, else the JSON
    /// as text.
    pub fn structured(value: Value) -> Self {
        Self { structured: Some(value), ..Self::default() }
    }

    /// Parallel tool calls.
    pub fn tool_calls(calls: impl IntoIterator<Item = ToolCall>) -> Self {
        Self { tool_calls: calls.into_iter().collect(), ..Self::default() }
    }

    /// An error in the envelope of the request's wire.
    pub fn error(error: ApiError) -> Self {
        Self::default().with_error(error)
    }

    /// No answer at all, until the client goes away.
    pub fn stall() -> Self {
        Self::default().with_fault(Fault::Stall)
    }

    /// Exactly these server-sent events. An object's `type` also becomes its `event:` line, and a
    /// string such as `"[DONE]"` is sent without quotes.
    pub fn events(events: impl IntoIterator<Item = Value>) -> Self {
        Self { events: Some(events.into_iter().collect()), ..Self::default() }
    }

    /// Exactly this status and JSON body.
    pub fn json(status: u16, body: Value) -> Self {
        Self { status: Some(status), json: Some(body), ..Self::default() }
    }

    /// Exactly this status and these bytes, with no header but those of [`Reply::with_header`].
    pub fn raw(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status: Some(status), body: Some(body.into()), ..Self::default() }
    }

    /// Sets the answer's text, which comes before any tool call.
    pub fn with_text(mut self, text: impl Into<String>) -> Self {
        self.text = Some(text.into());
        self.chunks.clear();
        self
    }

    /// Adds reasoning, signed or encrypted as the wire has it.
    pub fn with_reasoning(mut self, reasoning: impl Into<String>) -> Self {
        self.reasoning = Some(reasoning.into());
        self
    }

    /// Adds a tool call.
    pub fn with_tool_call(mut self, call: ToolCall) -> Self {
        self.tool_calls.push(call);
        self
    }

    /// Reports this usage, instead of an estimate of four bytes a token.
    pub fn with_usage(mut self, usage: Usage) -> Self {
        self.usage = Some(usage);
        self
    }

    /// Says that the reply was stopped by the limit on output tokens.
    pub fn out_of_tokens(mut self) -> Self {
        self.out_of_tokens = true;
        self
    }

    /// Says that the model or a filter stopped the reply, after whatever content it has.
    pub fn refused(mut self) -> Self {
        self.refused = true;
        self
    }

    /// Fails with this error: instead of the content, or after it with [`Fault::ErrorAfter200`].
    pub fn with_error(mut self, error: ApiError) -> Self {
        self.error = Some(error);
        self
    }

    /// Adds a response header.
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Adds a fault. Faults combine.
    pub fn with_fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// Keeps an ordered reply for a request that meets `expect`. A request that no unused reply
    /// expects gets HTTP 400 with the difference, and fails the test. Only ordered replies heed this.
    pub fn expecting(mut self, expect: Expect) -> Self {
        self.expect = Some(expect);
        self
    }

    /// Holds the whole reply, head included, until the named [gate](crate::Gate) is open.
    pub fn gated(mut self, gate: impl Into<String>) -> Self {
        (self.gate, self.gate_at) = (Some(gate.into()), None);
        self
    }

    /// Sends the head and `events` events, then holds the rest until the named gate is open.
    pub fn gated_at(mut self, gate: impl Into<String>, events: usize) -> Self {
        (self.gate, self.gate_at) = (Some(gate.into()), Some(events));
        self
    }

    pub(crate) fn pieces(&self) -> &[String] {
        if self.chunks.is_empty() { self.text.as_slice() } else { &self.chunks }
    }

    pub(crate) fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault) || (self.stall && fault == Fault::Stall)
    }

    /// Finds keys that contradict each other, so that none is silently ignored.
    fn check(&self) -> Result<(), &'static str> {
        let neutral = !self.pieces().is_empty()
            || self.reasoning.is_some()
            || !self.tool_calls.is_empty()
            || self.structured.is_some()
            || self.error.is_some();
        let raw = [self.events.is_some(), self.json.is_some(), self.body.is_some()];
        let statuses = [self.status, self.error.as_ref().and_then(ApiError::given_status)];
        let delay = self.error.as_ref().and_then(|error| error.retry_after);
        if self.text.is_some() && !self.chunks.is_empty() {
            Err("a reply has `text` or `chunks`, not both")
        } else if self.structured.is_some() && !self.pieces().is_empty() {
            Err("`structured` stands for the text, so it goes without `text` and `chunks`")
        } else if raw.iter().filter(|given| **given).count() + usize::from(neutral) > 1 {
            Err("`events`, `json` and `body` each stand for the whole reply")
        } else if neutral && self.status.is_some() {
            Err("`status` goes with `json`, `body` or `events`, or inside `error`")
        } else if statuses.iter().flatten().any(|status| !(200..=599).contains(status)) {
            Err("`status` must be from 200 to 599")
        } else if delay.is_some_and(|seconds| !(0.0..=1e9).contains(&seconds)) {
            Err("`retry_after` must be from 0 to 1000000000 seconds")
        } else if self.gate_at.is_some() && self.gate.is_none() {
            Err("`gate_at` needs `gate`")
        } else {
            Ok(())
        }
    }
}

/// A reply from a script file, checked while the parser can still name its line.
pub(crate) struct CheckedReply(pub(crate) Reply);

impl<'de> Deserialize<'de> for CheckedReply {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Object;
        impl<'de> de::Visitor<'de> for Object {
            type Value = CheckedReply;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"a reply such as {"text": "done"}"#)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<CheckedReply, A::Error> {
                let reply = Reply::deserialize(MapAccessDeserializer::new(map))?;
                reply.check().map_err(de::Error::custom)?;
                Ok(CheckedReply(reply))
            }
        }
        deserializer.deserialize_map(Object)
    }
}

fn even_if_null<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(value).map(Some)
}

fn text_as_bytes<'de, D: Deserializer<'de>>(text: D) -> Result<Option<Vec<u8>>, D::Error> {
    Ok(Some(String::deserialize(text)?.into_bytes()))
}

/// Unlike an untagged enum, this keeps the message that lists the known names.
fn one_or_many<'de, D: Deserializer<'de>>(faults: D) -> Result<Vec<Fault>, D::Error> {
    struct Faults;
    impl<'de> de::Visitor<'de> for Faults {
        type Value = Vec<Fault>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a fault or a list of faults")
        }

        fn visit_str<E: de::Error>(self, name: &str) -> Result<Vec<Fault>, E> {
            Ok(vec![Fault::deserialize(name.into_deserializer())?])
        }

        fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Vec<Fault>, A::Error> {
            let object = Value::deserialize(MapAccessDeserializer::new(map))?;
            Ok(vec![Fault::deserialize(object).map_err(de::Error::custom)?])
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Vec<Fault>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(list))
        }
    }
    faults.deserialize_any(Faults)
}

/// A call that the fake model makes.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "CallInFile")]
#[must_use]
pub struct ToolCall {
    pub(crate) target: Target,
    pub(crate) name: String,
    pub(crate) arguments: Value,
    pub(crate) input: Option<String>,
    pub(crate) id: Option<String>,
    pub(crate) namespace: Option<String>,
}

/// How a call's tool is found.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    Named,
    /// Whichever tool runs this command.
    Shell(String),
    /// The host's tool of the call's name, however the agent lists it.
    Host,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a tool call")]
struct CallInFile {
    name: Option<String>,
    run: Option<String>,
    host_tool: Option<String>,
    #[serde(deserialize_with = "even_if_null")]
    arguments: Option<Value>,
    input: Option<String>,
    id: Option<String>,
    namespace: Option<String>,
}

impl TryFrom<CallInFile> for ToolCall {
    type Error = &'static str;

    fn try_from(file: CallInFile) -> Result<Self, Self::Error> {
        let CallInFile { name, run, host_tool, arguments, input, id, namespace } = file;
        let (is_plain, has_arguments) =
            (input.is_none() && namespace.is_none(), arguments.is_some());
        let arguments = arguments.unwrap_or_else(no_arguments);
        let call = match (name, run, host_tool) {
            (Some(name), None, None) => Self::new(name, arguments),
            (None, Some(command), None) if is_plain && !has_arguments => Self::run(command),
            (None, Some(_), None) => return Err("`run` takes no other key but `id`"),
            (None, None, Some(name)) if is_plain => Self::host_tool(name, arguments),
            (None, None, Some(_)) => return Err("`host_tool` takes only `arguments` and `id`"),
            _ => return Err("a tool call has one of `name`, `run` and `host_tool`"),
        };
        Ok(Self { input, id, namespace, ..call })
    }
}

fn no_arguments() -> Value {
    json!({})
}

impl ToolCall {
    /// A function call. A JSON string is sent as it stands, which is the way to script arguments
    /// that are not valid JSON.
    pub fn new(name: impl Into<String>, arguments: Value) -> Self {
        Self {
            target: Target::Named,
            name: name.into(),
            arguments,
            input: None,
            id: None,
            namespace: None,
        }
    }

    /// Runs a command with the tool that the request offers for that: Moorline's, Claude Code's,
    /// Codex's, Gemini CLI's or opencode's. If it offers none, the test fails.
    pub fn run(command: impl Into<String>) -> Self {
        Self { target: Target::Shell(command.into()), ..Self::new("", no_arguments()) }
    }

    /// Calls a tool of the host, under the prefix or namespace that the request's agent gives it.
    /// If the request does not offer it, the test fails.
    pub fn host_tool(name: impl Into<String>, arguments: Value) -> Self {
        Self { target: Target::Host, ..Self::new(name, arguments) }
    }

    /// A call to a free-form tool, such as Codex's `apply_patch`. Wires without such tools send a
    /// function call with the arguments `{"input": input}`.
    pub fn custom(name: impl Into<String>, input: impl Into<String>) -> Self {
        Self { input: Some(input.into()), ..Self::new(name, no_arguments()) }
    }

    /// Uses this id instead of a fresh one.
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Names the tool's namespace on the Responses wire, where Codex offers an MCP server's tools in
    /// `mcp__SERVER`. Other wires have none.
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    pub(crate) fn arguments_text(&self) -> Cow<'_, str> {
        match (&self.input, &self.arguments) {
            (Some(input), _) => json!({"input": input}).to_string().into(),
            (None, Value::String(verbatim)) => verbatim.into(),
            (None, arguments) => arguments.to_string().into(),
        }
    }

    pub(crate) fn arguments_value(&self) -> Value {
        serde_json::from_str(&self.arguments_text()).unwrap_or_else(|_| self.arguments.clone())
    }
}

/// Token counts. The three input counts do not overlap; wires that report a total add them up.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Usage {
    #[serde(alias = "input", alias = "prompt_tokens")]
    pub(crate) input_tokens: u32,
    #[serde(alias = "output", alias = "completion_tokens")]
    pub(crate) output_tokens: u32,
    pub(crate) cache_read_tokens: u32,
    pub(crate) cache_write_tokens: u32,
    pub(crate) reasoning_tokens: u32,
}

impl Usage {
    /// Input tokens that no cache was involved in, and all output tokens.
    pub fn new(input_tokens: u32, output_tokens: u32) -> Self {
        Self { input_tokens, output_tokens, ..Self::default() }
    }

    /// Adds input tokens read from, and written to, the prompt cache.
    pub fn with_cache(mut self, read: u32, written: u32) -> Self {
        (self.cache_read_tokens, self.cache_write_tokens) = (read, written);
        self
    }

    /// Says how many of the output tokens were reasoning.
    pub fn with_reasoning(mut self, tokens: u32) -> Self {
        self.reasoning_tokens = tokens;
        self
    }

    pub(crate) fn all_input(self) -> u64 {
        [self.input_tokens, self.cache_read_tokens, self.cache_write_tokens]
            .map(u64::from)
            .iter()
            .sum()
    }

    pub(crate) fn total(self) -> u64 {
        self.all_input() + u64::from(self.output_tokens)
    }
}
