//! The ordered replies of a script.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::expect::{MaskedRequest, distance};
use crate::{Conversation, Reply};

const MAX_DIFFERENCES_SHOWN: usize = 4;

#[derive(Clone, Debug, Default)]
pub(crate) struct Queue {
    /// Each with its number in the script, counted from 1.
    unused: VecDeque<(usize, Arc<Reply>)>,
    added: usize,
    /// Whether any reply, used or not, has an expectation.
    pub(crate) is_replay: bool,
}

impl Queue {
    pub(crate) fn push(&mut self, reply: Reply) {
        self.added += 1;
        self.is_replay |= reply.expect.is_some();
        self.unused.push_back((self.added, Arc::new(reply)));
    }

    pub(crate) fn len(&self) -> usize {
        self.unused.len()
    }

    /// Takes the first reply whose expectation the request meets. `None` once all are used; the
    /// error shows the difference from the nearest.
    pub(crate) fn take(&mut self, request: &Conversation) -> Result<Option<Arc<Reply>>, String> {
        if self.unused.front().is_none_or(|(_, reply)| reply.expect.is_none()) {
            return Ok(self.unused.pop_front().map(|(_, reply)| reply));
        }
        let seen = MaskedRequest::of(request);
        let fits = |reply: &Reply| reply.expect.as_ref().is_none_or(|expect| expect.is_met(&seen));
        match self.unused.iter().position(|(_, reply)| fits(reply)) {
            Some(place) => Ok(self.unused.remove(place).map(|(_, reply)| reply)),
            None => Err(self.mismatch(&seen)),
        }
    }

    fn mismatch(&self, seen: &MaskedRequest) -> String {
        let candidates = self
            .unused
            .iter()
            .filter_map(|(number, reply)| Some((number, reply.expect.as_ref()?.differences(seen))));
        let mut message = String::from("the request no longer matches the script");
        if let Some((number, differences)) = candidates.min_by_key(|(_, found)| distance(found)) {
            message += &format!("; the nearest unused reply is number {number}:");
            for difference in differences.iter().take(MAX_DIFFERENCES_SHOWN) {
                message += &format!("\n{difference}");
            }
        }
        message
    }
}
