//! Sees that each request for permission gets one answer, also if its call ends first. An agent may send no other until then.

use std::{
    collections::{HashSet, VecDeque},
    mem,
};

use agent_client_protocol_schema::v1 as acp;
use serde_json::{Value, json};

use crate::dialect::Outbox;

const MAX_REQUESTS: usize = 256;

#[derive(Default)]
pub(super) struct PermissionRequests {
    /// The id of each, and its call.
    unanswered: Vec<(Value, String)>,
    /// At a rejection opencode drops the other calls that wait, and ends its prompt. It still asks about them, one by
    /// one, and would run none whatever the answer.
    pub(super) rejection_drops_all: bool,
    is_dropping: bool,
    /// The open calls that were let through, and so are not dropped.
    permitted: HashSet<String>,
    /// The latest calls that were dropped, whose requests may come after the prompt has ended.
    dropped: VecDeque<String>,
}

impl PermissionRequests {
    /// Returns whether the request is to be judged. If not, it has been cancelled.
    pub(super) fn take(&mut self, id: &Value, call: &str, out: &mut Outbox) -> bool {
        let is_void = self.is_dropping || self.dropped.iter().any(|it| it == call);
        if is_void || self.unanswered.len() == MAX_REQUESTS {
            answer(id, None, out);
            return false;
        }
        self.unanswered.push((id.clone(), call.into()));
        true
    }

    /// Notes a verdict. Returns whether the request still waits for it.
    pub(super) fn settle(&mut self, id: &Value, is_permitted: bool) -> bool {
        let Some(place) = self.unanswered.iter().position(|(open, _)| open == id) else {
            return false;
        };
        let (_, call) = self.unanswered.remove(place);
        self.is_dropping |= self.rejection_drops_all && !is_permitted;
        if self.rejection_drops_all && is_permitted {
            self.permitted.insert(call);
        }
        true
    }

    /// Forgets that a call with this id was dropped, since some endpoints use an id again.
    pub(super) fn begin_call(&mut self, call: &str) {
        self.dropped.retain(|it| it != call);
    }

    /// Returns whether the call ended without the permission that it needed.
    pub(super) fn end_call(&mut self, call: &str, out: &mut Outbox) -> bool {
        let mut was_waiting = false;
        for (id, _) in self.unanswered.extract_if(.., |(_, open)| open == call) {
            answer(&id, None, out);
            was_waiting = true;
        }
        let was_dropped = !self.permitted.remove(call) && self.is_dropping;
        if was_dropped {
            self.dropped.push_front(call.into());
            self.dropped.truncate(MAX_REQUESTS);
        }
        was_waiting || was_dropped
    }

    /// Cancels what still waits, since a prompt is over or another begins.
    pub(super) fn reset(&mut self, out: &mut Outbox) {
        for (id, _) in mem::take(&mut self.unanswered) {
            answer(&id, None, out);
        }
        self.permitted.clear();
        self.is_dropping = false;
    }
}

/// With no `option`, the request is cancelled.
pub(super) fn answer(id: &Value, option: Option<String>, out: &mut Outbox) {
    let outcome = option.map_or(acp::RequestPermissionOutcome::Cancelled, |option| {
        acp::RequestPermissionOutcome::Selected(acp::SelectedPermissionOutcome::new(option))
    });
    let result = acp::RequestPermissionResponse::new(outcome);
    out.send(json!({"jsonrpc": "2.0", "id": id, "result": result}));
}
