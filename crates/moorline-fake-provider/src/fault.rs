//! The ways in which a reply can be made to misbehave.

use serde::Deserialize;

/// A way for a reply to misbehave. A script file spells these in snake case, as `"bare_cr"` or
/// `{"cut_at": 120}`. A quirk of one wire changes nothing on the others.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// Sends nothing, until the client goes away.
    Stall,
    /// Sends the head and this many events, then nothing, until the client goes away.
    StallAfter(usize),
    /// Closes the connection without answering.
    Disconnect,
    /// Closes the connection after this many bytes of the body.
    CutAt(usize),
    /// Ends the body cleanly after this many events.
    EndAfter(usize),
    /// Ends the body cleanly after the content, without the events that finish a reply.
    Truncate,
    /// Writes the body one byte at a time.
    OneByteWrites,
    /// Waits this many milliseconds before each event.
    DripMs(u64),
    /// Streams the content under HTTP 200, then the reply's error (by default, an overload).
    #[serde(rename = "error_after_200")]
    ErrorAfter200,
    /// HTTP 429 with `retry-after` in seconds. The delay is that of the reply's error, else 1 s.
    RetryAfterSeconds,
    /// HTTP 429 with `retry-after-ms`.
    RetryAfterMs,
    /// HTTP 429 with `retry-after` as an HTTP date.
    RetryAfterDate,
    /// Starts the body with a byte-order mark.
    ByteOrderMark,
    /// Ends lines with CRLF.
    Crlf,
    /// Ends lines with CR alone.
    BareCr,
    /// Leaves out the space after `data:` and `event:`.
    NoSpace,
    /// Puts a comment, an empty `data:` and a `data: : ping` before each event.
    KeepAlives,
    /// Leaves the last event without its line endings.
    NoFinalBlankLine,
    /// Sends no `content-type`.
    NoContentType,
    /// Answers with one JSON body although a stream was asked for.
    JsonBody,
    /// Chat: tool call fragments have no `index`.
    CallsWithoutIndex,
    /// Chat: every tool call claims index 0.
    CallsAllIndexZero,
    /// Chat: tool calls have no `id`.
    CallsWithoutId,
    /// Chat: later fragments of a call carry an empty `id` and `name`.
    BlankIdOnContinuation,
    /// Chat: a reply with tool calls finishes with `stop`.
    StopWithToolCalls,
    /// Chat: the stream opens with a chunk that has no choices and blank identity fields.
    EmptyChoices,
    /// Chat: the finishing chunk has no `delta`.
    NoDelta,
    /// Chat: there is no `[DONE]`.
    NoDone,
    /// Chat: there is no `finish_reason`.
    NoFinishReason,
    /// Chat: the first call carries a Gemini thought signature, which must come back.
    ThoughtSignature,
    /// Responses: the final event has an empty `output`, as it always has on Codex.
    EmptyFinalOutput,
    /// Responses: an `error` event nests its code and message under `error`.
    NestedError,
    /// Responses: events have no `sequence_number`, `output_index` or `content_index`.
    NoIndexes,
    /// Chat: reasoning comes as OpenRouter relays Claude's, in signed `reasoning_details`.
    ReasoningDetails,
    /// Chat: the reply finishes with Gemini's `MALFORMED_FUNCTION_CALL`.
    MalformedFunctionCall,
}
