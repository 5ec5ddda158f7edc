//! The trait that each wire format implements to turn a response's events into a reply.

use moorline_backend::Usage;
use serde_json::Value;

use crate::failure::Failure;
use crate::reply::ModelReply;

/// A whole reply, and the tokens that its request used.
#[derive(Debug, PartialEq)]
pub(crate) struct Decoded {
    pub(crate) reply: ModelReply,
    pub(crate) usage: Usage,
}

/// One wire's state while a reply comes in.
pub(super) trait Decoder: Send {
    /// Takes an event, or a whole reply, and says whether the reply is over. New answer text is
    /// pushed on `deltas`.
    fn event(
        &mut self,
        kind: &str,
        event: &Value,
        deltas: &mut Vec<String>,
    ) -> Result<bool, Failure>;

    /// Takes `[DONE]`.
    fn done_marker(&mut self) {}

    /// What the reply has been said to use before its end. Most wires tell only at the end.
    fn usage_so_far(&self) -> Usage {
        Usage::default()
    }

    /// How many blocks it holds so far, so that the reader can bound them.
    fn blocks(&self) -> usize;

    /// The reply, if enough has come to know that it is whole.
    fn finish(self: Box<Self>) -> Option<Decoded>;
}
