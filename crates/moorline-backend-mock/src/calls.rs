//! Turns the calls of [`Script::calling`] and [`Script::running`] into steps.

use std::collections::HashSet;

use moorline_backend::{Action, CallId, Event, EventKind, ToolOutput};
use serde_json::{Value, json};

use crate::{
    Script, event,
    script::{Step, call_in},
};

/// A call that gets its id when its session starts.
#[derive(Clone, Debug)]
pub(crate) enum Call {
    Tool(String, Value),
    Command(String),
}

impl Call {
    fn events(self, id: &str) -> Vec<Event> {
        match self {
            // The session puts the real result in the place of this one, if it has the tool.
            Self::Tool(name, arguments) => vec![
                event::tool_use(id, &name, arguments),
                event::reply_complete(),
                event::call_ended(id, ToolOutput::error(format!("unknown tool `{name}`"))),
            ],
            Self::Command(line) => vec![
                event::tool_use_doing(id, "shell", json!({"command": line}), Action::run(line)),
                event::reply_complete(),
                event::tool_started(id),
                event::tool_result(id, ""),
            ],
        }
    }
}

/// Puts the script's calls before its answer, with ids that neither it nor `earlier` nor `dropped` has.
pub(crate) fn insert_into<'a>(
    script: &mut Script,
    earlier: &[EventKind],
    dropped: impl Iterator<Item = &'a CallId>,
) {
    if script.calls.is_empty() {
        return;
    }
    let scripted = script.opening.iter().chain(script.batches.iter().flatten());
    let announced =
        scripted.filter_map(Step::kind).chain(earlier).filter_map(|event| match event {
            EventKind::ToolUse { call } => Some(call.id.to_string()),
            _ => None,
        });
    let taken: HashSet<_> = announced.chain(dropped.map(CallId::to_string)).collect();
    let ids = (1_u64..).map(|number| format!("call_{number}")).filter(|id| !taken.contains(id));

    let answer = script.opening.split_off(start_of_answer(script));
    for (call, id) in std::mem::take(&mut script.calls).into_iter().zip(ids) {
        script.opening.extend(call.events(&id).into_iter().map(Step::emit));
    }
    script.opening.extend(answer);
}

/// The place after the opening and after the calls that the script spells out.
fn start_of_answer(script: &Script) -> usize {
    let (mut start, mut in_reply_with_calls) = (0, false);
    for (place, step) in script.opening.iter().enumerate() {
        match step.kind() {
            None if matches!(step, Step::Echo) => {}
            None | Some(EventKind::Result(_)) => break,
            Some(EventKind::Init { .. } | EventKind::UserMessage { .. }) => {}
            Some(EventKind::ToolUse { .. }) => in_reply_with_calls = true,
            Some(EventKind::ReplyComplete(_)) if in_reply_with_calls => in_reply_with_calls = false,
            Some(event) if call_in(event).is_some() => in_reply_with_calls = false,
            Some(_) => continue,
        }
        start = place + 1;
    }
    start
}
