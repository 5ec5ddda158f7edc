//! Keeps the requests that the server has received.

use std::collections::VecDeque;

use crate::Request;

/// A bounded log also drops its oldest requests once their bodies take this much.
const MAX_BYTES: usize = 256 << 20;

/// The requests received, oldest first.
#[derive(Default)]
pub(crate) struct Log {
    requests: VecDeque<Request>,
    bytes: usize,
    pub(crate) dropped: usize,
}

impl Log {
    pub(crate) fn push(&mut self, request: &Request, keep: Option<usize>) {
        self.bytes += request.body().len();
        self.requests.push_back(request.unparsed());
        while keep.is_some_and(|keep| self.requests.len() > keep || self.bytes > MAX_BYTES) {
            self.bytes -= self.requests.pop_front().map_or(0, |oldest| oldest.body().len());
            self.dropped += 1;
        }
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.iter().cloned().collect()
    }
}
