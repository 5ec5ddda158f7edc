//! Replacing all that precedes the latest compaction with the fewest events that fold to the same.

use moorline_backend::{EventKind, History, Reply};

use super::{Compacted, Entry, Transcript};
use crate::reply::RequestNote;

pub(crate) fn shorten(history: &mut History) {
    let events = history.events();
    let latest = events.iter().enumerate().rev().find_map(|(at, event)| match event {
        EventKind::Compaction { state: Some(state), .. } => Some((at, Compacted::read(state)?)),
        _ => None,
    });
    // A compaction that has totals was written by this function, so the history is short already.
    let Some((at, Compacted { totals: None, .. })) = latest else { return };
    let (before, after) = events.split_at(at + 1);
    let mut transcript = Transcript::default();
    for event in before {
        transcript.apply(event);
    }
    // The loop compacts only between steps. A history that says otherwise is left as it is.
    if transcript.open_step.is_some() || !transcript.uncommitted.is_empty() {
        return;
    }
    let mut shortened = transcript.into_events();
    shortened.extend_from_slice(after);
    history.replace(shortened);
}

impl Transcript {
    /// The entries as they are now, and last a compaction that keeps them all.
    fn into_events(self) -> Vec<EventKind> {
        let (mut events, mut summary, mut keep) = (Vec::new(), String::new(), 0);
        for (at, entry) in self.entries.into_iter().enumerate() {
            match entry {
                Entry::Summary(text) => {
                    summary = text;
                    continue;
                }
                Entry::User(message) => {
                    events.push(EventKind::user_message(message, at > self.turn_start));
                }
                Entry::Step(reply, outputs) => {
                    let calls: Vec<_> = reply.calls().map(|call| call.id.clone()).collect();
                    let (blocks, state) = reply.into_events(RequestNote::default());
                    events.extend(blocks);
                    let reply = Reply::default().with_provider_state(state);
                    events.push(EventKind::ReplyComplete(reply));
                    for (call_id, output) in calls.into_iter().zip(outputs) {
                        events.push(EventKind::ToolResult { call_id, output });
                    }
                }
            }
            keep += 1;
        }
        let compacted = Compacted { totals: Some(self.totals), ..Compacted::keeping(keep) };
        events.push(compacted.into_event(summary));
        events
    }
}
