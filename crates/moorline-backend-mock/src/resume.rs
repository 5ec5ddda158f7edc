//! What is left of a rule's script when its turn was cut off.

use std::collections::VecDeque;

use moorline_backend::{CallId, EventKind, SessionSpec, ToolCall, ToolOutput};

use crate::{
    Script,
    script::{Step, call_in},
};

/// The history, parted where the turn that the spec resumes begins. The second part is empty for a new turn.
pub(crate) fn split(spec: &SessionSpec) -> (&[EventKind], &[EventKind]) {
    let events = spec.history.events();
    let open = spec.history.open_turn().filter(|_| spec.prompt.is_none());
    events.split_at(events.len() - open.map_or(0, <[_]>::len))
}

/// Takes out of `script` what the spec's history says is done. Returns the calls that are still to be judged.
pub(crate) fn skip_done(script: &mut Script, spec: &SessionSpec) -> Vec<ToolCall> {
    let (earlier, turn) = split(spec);
    if turn.len() > 1 || ends_in_a_new_session(earlier) {
        script.effects.forget_files();
    }
    let steps = &mut script.opening;
    skip_committed(steps, turn);

    let mut unjudged = Vec::new();
    let mut place = usize::from(matches!(kind_at(steps, 0), Some(EventKind::Init { .. })));
    for event in turn {
        let EventKind::ToolUse { call } = event else { continue };
        match turn.iter().rfind(|event| call_in(event) == Some(&call.id)) {
            Some(EventKind::ToolResult { .. }) => drop_steps(steps, &call.id, |_| true),
            Some(EventKind::ToolStarted { repeatable: false, .. }) => {
                drop_steps(steps, &call.id, |_| true);
                let (call_id, output) = (call.id.clone(), ToolOutput::interrupted());
                steps.insert(place, Step::emit(EventKind::ToolResult { call_id, output }));
                place += 1;
            }
            Some(EventKind::ToolStarted { .. }) => {
                let asks = |event: &EventKind| matches!(event, EventKind::ApprovalRequest { .. });
                drop_steps(steps, &call.id, asks);
                unjudged.push(call.clone());
            }
            _ => unjudged.push(call.clone()),
        }
    }
    unjudged
}

/// An engine stores a turn's message before its `Init`; a plain reader of the session gets it after.
fn ends_in_a_new_session(events: &[EventKind]) -> bool {
    let is_init = |event: &EventKind| matches!(event, EventKind::Init { .. });
    events.last().is_some_and(is_init)
        && matches!(events.iter().rfind(|event| !is_init(event)), None | Some(EventKind::Result(_)))
}

/// Drops the replies that `turn` holds, and leaves the steps of their calls.
fn skip_committed(steps: &mut VecDeque<Step>, turn: &[EventKind]) {
    let mut end = 0;
    // The first event is the turn's message, which the script only echoes.
    for event in turn.iter().skip(1).filter(|event| call_in(event).is_none()) {
        let is_it = |place: &usize| kind_at(steps, *place) == Some(event);
        match event {
            EventKind::Init { .. } => {}
            // These count at once, even ahead of a reply that was then lost.
            EventKind::Spent { .. }
            | EventKind::Compaction { .. }
            | EventKind::UserMessage { .. } => {
                if let Some(place) = (0..steps.len()).find(is_it) {
                    steps.remove(place);
                    end -= usize::from(place < end);
                }
            }
            _ => end = (end..steps.len()).find(is_it).map_or(end, |place| place + 1),
        }
    }
    let rest = steps.split_off(end);
    steps.retain(|step| {
        step.kind()
            .is_some_and(|kind| matches!(kind, EventKind::Init { .. }) || call_in(kind).is_some())
    });
    steps.extend(rest);
}

fn kind_at(steps: &VecDeque<Step>, place: usize) -> Option<&EventKind> {
    steps.get(place)?.kind()
}

fn drop_steps(steps: &mut VecDeque<Step>, id: &CallId, which: impl Fn(&EventKind) -> bool) {
    steps.retain(|step| !step.kind().is_some_and(|kind| call_in(kind) == Some(id) && which(kind)));
}
