//! The events that a session emits, and the result that ends a turn.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CallActivity, CallId, SessionId, ToolCall, ToolOutput, Trouble, Usage, UserMessage};

/// One thing that happened in a session.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// What happened, in terms that are the same for every backend.
    pub kind: EventKind,
    /// The JSON that it came from, where there was one.
    pub raw: Option<Value>,
    /// From a backend that [tells of its calls](crate::AgentBackend::tells_of_calls). Pass it to
    /// [`TurnBoundary::on_call`](crate::TurnBoundary::on_call) before polling again.
    pub activity: Option<CallActivity>,
}

impl Event {
    /// Attaches the JSON that the event came from.
    #[must_use]
    pub fn with_raw(mut self, raw: Value) -> Self {
        self.raw = Some(raw);
        self
    }
}

impl From<EventKind> for Event {
    fn from(kind: EventKind) -> Self {
        Self { kind, raw: None, activity: None }
    }
}

/// The normalised events.
///
/// A session opens with one `Init`. A turn is its `UserMessage` (absent when an open turn is resumed), any number
/// of steps, and exactly one `Result`, unless it is aborted. A step is deltas, `Reasoning`, `Text` and `ToolUse`,
/// then the `ReplyComplete` that commits them as one, then for each call an optional `ApprovalRequest`,
/// `ToolStarted` (absent for a question, and when the call is refused before it runs) and one `ToolResult`.
/// `Retry`, `Compaction`, `Requesting`, `Spent` and `Other` may come anywhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// The session is up.
    #[non_exhaustive]
    Init {
        /// The session's id.
        session_id: SessionId,
        /// The model, where known.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        model: Option<String>,
        /// Names the agent's own transcript, for agents that keep one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        resume_token: Option<String>,
    },
    /// The agent took a message.
    #[non_exhaustive]
    UserMessage {
        /// The message, with its id echoed.
        message: UserMessage,
        /// Whether it joined the running turn instead of opening one.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        steer: bool,
    },
    /// A piece of streamed text. The whole comes again as `Text`.
    #[serde(rename = "assistant_delta")]
    TextDelta {
        /// The piece.
        text: String,
    },
    /// A whole block of the reply's text.
    #[serde(rename = "assistant_text")]
    Text {
        /// The block.
        text: String,
    },
    /// A whole block of reasoning.
    Reasoning {
        /// The block.
        text: String,
    },
    /// The model asked for a call.
    ToolUse {
        /// The call.
        call: ToolCall,
    },
    /// The reply is whole: the text, reasoning and calls since the last one now count.
    ReplyComplete(Reply),
    /// The call waits for [`SessionControl::approve`](crate::SessionControl::approve): for leave to run, or for the
    /// answer if its action is a question.
    #[non_exhaustive]
    ApprovalRequest {
        /// The call as it will run, after any rewriting.
        call: ToolCall,
        /// Why a guard wants it approved.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// The call is about to run. A backend that runs the host's tools does not begin it until it is polled again.
    #[non_exhaustive]
    ToolStarted {
        /// The call.
        call_id: CallId,
        /// Whether running it twice is harmless.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        repeatable: bool,
    },
    /// The call is over. The model hears of it only after the next poll.
    ToolResult {
        /// The call.
        call_id: CallId,
        /// What came of it.
        #[serde(flatten)]
        output: ToolOutput,
    },
    /// A request failed and will be made again. What it had streamed is void.
    #[non_exhaustive]
    Retry {
        /// Counts retries of this request from 1.
        attempt: u32,
        /// The wait before it.
        delay_ms: u64,
        /// What went wrong.
        reason: String,
    },
    /// The conversation was shortened to fit the model's context.
    #[non_exhaustive]
    Compaction {
        /// Stands for what was dropped.
        summary: String,
        /// Whatever else the backend needs to rebuild the shortened conversation from the history.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        state: Option<Value>,
    },
    /// The turn is over.
    Result(TurnResult),
    /// Something with no neutral meaning; see [`Event::raw`].
    Other,
    /// The agent is about to ask a model. The request is not sent until the session is polled again, so a reader that
    /// aborts here pays nothing more.
    Requesting,
    /// What one request cost, a sub-agent's too. A session that tells of this leaves the usage of its replies at zero.
    #[non_exhaustive]
    Spent {
        /// The model that was asked, where known.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        model: Option<String>,
        /// The tokens.
        usage: Usage,
        /// Their price in US dollars, where known.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cost_usd: Option<f64>,
    },
}

impl EventKind {
    /// Makes [`Init`](Self::Init).
    pub fn init(
        session_id: SessionId,
        model: Option<String>,
        resume_token: Option<String>,
    ) -> Self {
        Self::Init { session_id, model, resume_token }
    }

    /// Makes [`UserMessage`](Self::UserMessage).
    pub fn user_message(message: UserMessage, steer: bool) -> Self {
        Self::UserMessage { message, steer }
    }

    /// Makes [`ApprovalRequest`](Self::ApprovalRequest).
    pub fn approval_request(call: ToolCall) -> Self {
        Self::approval_request_for(call, None)
    }

    /// Makes [`ApprovalRequest`](Self::ApprovalRequest) with a guard's reason.
    pub fn approval_request_for(call: ToolCall, reason: Option<String>) -> Self {
        Self::ApprovalRequest { call, reason }
    }

    /// Makes [`ToolStarted`](Self::ToolStarted).
    pub fn tool_started(call_id: CallId, repeatable: bool) -> Self {
        Self::ToolStarted { call_id, repeatable }
    }

    /// Makes [`Retry`](Self::Retry).
    pub fn retry(attempt: u32, delay_ms: u64, reason: String) -> Self {
        Self::Retry { attempt, delay_ms, reason }
    }

    /// Makes [`Spent`](Self::Spent).
    pub fn spent(model: Option<String>, usage: Usage, cost_usd: Option<f64>) -> Self {
        Self::Spent { model, usage, cost_usd }
    }

    /// Makes [`Compaction`](Self::Compaction).
    pub fn compaction(summary: String, state: Option<Value>) -> Self {
        Self::Compaction { summary, state }
    }
}

/// What closes one reply of the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Reply {
    /// Tokens of this reply alone; zero where they come as [`EventKind::Spent`], or only at the end of the turn.
    pub usage: Usage,
    /// Its price in US dollars, where known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<f64>,
    /// What the provider must get back unchanged, such as signatures. Only its backend reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_state: Option<Value>,
}

impl Reply {
    /// A reply with its usage alone.
    pub fn new(usage: Usage) -> Self {
        Self { usage, ..Self::default() }
    }

    /// Sets the price.
    #[must_use]
    pub fn with_cost(self, cost_usd: Option<f64>) -> Self {
        Self { cost_usd, ..self }
    }

    /// Sets the provider's state.
    #[must_use]
    pub fn with_provider_state(self, provider_state: Option<Value>) -> Self {
        Self { provider_state, ..self }
    }
}

/// How a turn ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct TurnResult {
    /// The final answer, or what went wrong.
    pub text: String,
    /// Whether the turn failed, whatever the agent's exit code says.
    pub is_error: bool,
    /// Set when the failure lies in the surroundings. Left out of the history, such a turn is still open and can be resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<Trouble>,
    /// When the limit that is the trouble ends, in Unix milliseconds, if the provider has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resets_at_ms: Option<u64>,
    /// Whether it failed only because its answer did not pass the spec's output schema.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub misfit: bool,
    /// The answer as a value that passed the spec's output schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub structured: Option<Value>,
    /// Tokens of this turn alone, its replies' included.
    pub usage: Usage,
    /// Price of this turn alone in US dollars, where known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<f64>,
    /// How many replies the model gave in this turn.
    pub num_turns: u32,
    /// What the user should know about how the turn ran, such as a conversation rebuilt from the history.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<String>,
    /// What the backend needs in a later session, such as an agent's running totals. Only it reads this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_state: Option<Value>,
}

impl TurnResult {
    /// A turn that ended in an answer.
    pub fn answer(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// A turn that failed on its own account.
    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::answer(text) }
    }

    /// A turn that its surroundings stopped.
    pub fn troubled(trouble: Trouble, text: impl Into<String>) -> Self {
        Self { trouble: Some(trouble), ..Self::error(text) }
    }

    /// A turn whose answer did not pass the output schema, for this reason.
    pub fn misfit(why: impl Into<String>) -> Self {
        Self { misfit: true, ..Self::error(why) }
    }

    /// Sets when the limit that has stopped the turn ends.
    #[must_use]
    pub fn with_reset(self, at: Option<SystemTime>) -> Self {
        let since_1970 = at.and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        Self {
            resets_at_ms: since_1970.and_then(|since| since.as_millis().try_into().ok()),
            ..self
        }
    }

    /// Sets what the turn spent.
    #[must_use]
    pub fn with_usage(self, usage: Usage, cost_usd: Option<f64>, num_turns: u32) -> Self {
        Self { usage, cost_usd, num_turns, ..self }
    }

    /// Sets the validated value.
    #[must_use]
    pub fn with_structured(self, value: Value) -> Self {
        Self { structured: Some(value), ..self }
    }
}
