//! Cuts a history down to what resuming needs.
//!
//! The agent keeps its own transcript. Our history is needed only to name that transcript, to take up a turn that was
//! cut off, and to retell the conversation, within a size limit, to an agent that has lost it.

use std::collections::{BTreeSet, HashMap};

use moorline_backend::{
    CallId, EventKind, History, Image, Reply, ToolCall, ToolOutput, TurnResult,
};
use serde_json::{Value, json};

use crate::{
    resume::{self, MAX_CALL_BYTES, MAX_RECORD_BYTES},
    sequencer::UsageTotal,
};

/// Copying what is kept pays only once it frees about this much.
const WORTH_FREEING: usize = 256 * 1024;
/// One whole character more than is retold of a call, so that the retelling is clipped at the same place as before.
const KEPT_CALL_BYTES: usize = MAX_CALL_BYTES + 4;
/// In the `provider_state` of a reply that carries the usage of dropped ones: how many it counts as.
const REPLIES: &str = "stands_for_replies";

/// How many of the model's replies this one counts as.
pub(crate) fn replies_in(reply: &Reply) -> u32 {
    let count = reply.provider_state.as_ref().and_then(|state| state[REPLIES].as_u64());
    count.map_or(1, |count| count.try_into().unwrap_or(u32::MAX))
}

/// A call to `answer_tool` has the structured answer for its arguments.
pub(crate) fn shorten(history: &mut History, answer_tool: Option<&str>) {
    let events = history.events();
    let turn = events.len() - history.open_turn().map_or(0, <[_]>::len);
    let cut = start_of_retelling(events).min(start_of_last_reply(events, turn));
    // A call with no result may have been waiting for approval, and is then taken up just as it was.
    let (has_result, parked) = (resume::outputs(&events[turn..]), resume::parked(&events[turn..]));
    let last_call = resume::calls(&events[turn..]).next_back();
    let answer = last_call.filter(|call| Some(&*call.name) == answer_tool).map(|call| &call.id);
    let is_kept_whole = |place: usize| match &events[place] {
        _ if place <= turn => place == turn,
        EventKind::ToolUse { call } | EventKind::ApprovalRequest { call, .. } => {
            parked.contains_key(&call.id) || Some(&call.id) == answer
        }
        EventKind::ToolResult { call_id, .. } => Some(call_id) == answer,
        EventKind::ToolStarted { call_id, .. } => !has_result.contains_key(call_id),
        _ => false,
    };
    let mut still_needed = places_still_needed(events, turn, cut);
    still_needed.extend((turn..cut).filter(|&place| is_kept_whole(place)));
    let freed = events.iter().enumerate().map(|(place, event)| match place {
        _ if is_kept_whole(place) || (place < cut && still_needed.contains(&place)) => 0,
        _ if place < cut => size_of::<EventKind>() + text_bytes(event),
        _ => spare_bytes(event),
    });
    if freed.sum::<usize>() < WORTH_FREEING {
        return;
    }

    let last_reply = events[..cut].iter().rposition(is_reply).filter(|&place| place > turn);
    let kept = still_needed.range(..cut).copied().chain(cut..events.len());
    let kept: Vec<_> = kept
        .filter_map(|place| match place {
            _ if is_kept_whole(place) => Some(events[place].clone()),
            _ if Some(place) == last_reply => Some(sum_of_replies(&events[turn..cut])),
            _ => without_spare(&events[place]),
        })
        .collect();
    tracing::debug!(from = events.len(), to = kept.len(), "shortened a history");
    history.replace(kept);
}

fn is_reply(event: &EventKind) -> bool {
    matches!(event, EventKind::ReplyComplete(_))
}

/// The first event that could still be retold to an agent, whatever events follow. Each event's size is underestimated,
/// so that too much is kept rather than too little.
fn start_of_retelling(events: &[EventKind]) -> usize {
    let (mut bytes, mut outputs) = (0, HashMap::new());
    for (place, event) in events.iter().enumerate().rev() {
        bytes += match event {
            EventKind::UserMessage { message, .. } => "User: ".len() + message.text.len(),
            EventKind::Text { text } => "You: ".len() + text.len(),
            EventKind::ToolUse { call } => {
                let arguments = json_bytes(&call.arguments).min(MAX_CALL_BYTES);
                "You called It was denied.".len()
                    + arguments
                    + outputs.remove(&call.id).unwrap_or(0)
            }
            EventKind::ToolResult { call_id, output } if !output.denied && !output.interrupted => {
                outputs.insert(call_id, output.text.len().min(MAX_CALL_BYTES));
                0
            }
            _ => 0,
        };
        if bytes > MAX_RECORD_BYTES {
            return place;
        }
    }
    0
}

/// The open turn's last reply may be its answer, so it is kept whole.
fn start_of_last_reply(events: &[EventKind], turn: usize) -> usize {
    let mut ends = (turn..events.len()).rev().filter(|&place| is_reply(&events[place]));
    ends.nth(1).map_or(turn, |place| place + 1)
}

/// The places of the few events before `cut` that still decide something.
fn places_still_needed(events: &[EventKind], turn: usize, cut: usize) -> BTreeSet<usize> {
    let last = |end: usize, wanted: fn(&EventKind) -> bool| events[..end].iter().rposition(wanted);
    let is_init = |event: &EventKind| matches!(event, EventKind::Init { .. });
    let result = last(cut, |event| matches!(event, EventKind::Result(_)));
    let reply = last(cut, is_reply);
    let request = last(cut, |event| matches!(event, EventKind::UserMessage { steer: false, .. }));
    // The transcript that the model last answered in, and the one announced last.
    let inits = [result.max(reply).and_then(|end| last(end, is_init)), last(cut, is_init)];
    let mut places: BTreeSet<_> =
        [result, reply, request].into_iter().chain(inits).flatten().collect();

    // Of the open turn's calls: those with no result, and one to show that it has made some.
    let mut answered: HashMap<&CallId, usize> = HashMap::new();
    let mut has_call = false;
    for (place, event) in events.iter().enumerate().skip(turn).rev() {
        match event {
            EventKind::ToolResult { call_id, .. } => {
                answered.insert(call_id, place);
            }
            EventKind::ToolUse { call } => {
                let result = answered.remove(&call.id);
                if place < cut && (result.is_none() || !has_call) {
                    places.extend([place].into_iter().chain(result));
                    has_call = true;
                }
            }
            _ => {}
        }
    }
    places
}

fn sum_of_replies(events: &[EventKind]) -> EventKind {
    let (mut total, mut count) = (UsageTotal::default(), 0u32);
    for event in events {
        total.add_event(event);
        if let EventKind::ReplyComplete(reply) = event {
            count = count.saturating_add(replies_in(reply));
        }
    }
    EventKind::ReplyComplete(
        Reply::new(total.usage)
            .with_cost(total.cost_usd)
            .with_provider_state(Some(json!({REPLIES: count}))),
    )
}

/// About how much text an event holds.
fn text_bytes(event: &EventKind) -> usize {
    match event {
        EventKind::UserMessage { message, .. } => message.text.len() + spare_bytes(event),
        EventKind::Text { text } => text.len(),
        EventKind::ToolUse { call } => json_bytes(&call.arguments),
        EventKind::ToolResult { output, .. } => output.text.len(),
        _ => spare_bytes(event),
    }
}

/// About how much [`without_spare`] takes from an event. It is nothing the second time.
fn spare_bytes(event: &EventKind) -> usize {
    let beyond_call = |bytes: usize| bytes.saturating_sub(2 * KEPT_CALL_BYTES);
    let pictures = |images: &[Image]| images.iter().map(|image| image.base64.len()).sum::<usize>();
    match event {
        EventKind::UserMessage { message, .. } => pictures(&message.images),
        EventKind::Reasoning { text } | EventKind::Compaction { summary: text, .. } => text.len(),
        EventKind::ToolUse { call } => beyond_call(json_bytes(&call.arguments)),
        EventKind::ApprovalRequest { call, .. } => json_bytes(&call.arguments),
        EventKind::ToolResult { output, .. } => {
            beyond_call(output.text.len()) + pictures(&output.images)
        }
        EventKind::ReplyComplete(Reply { provider_state: Some(state), .. })
            if state[REPLIES].is_null() =>
        {
            json_bytes(state)
        }
        EventKind::Result(result) => result.text.len(),
        _ => 0,
    }
}

/// The event with only what is ever read of it; `None` if nothing is.
fn without_spare(event: &EventKind) -> Option<EventKind> {
    Some(match event {
        EventKind::Reasoning { .. }
        | EventKind::ApprovalRequest { .. }
        | EventKind::ToolStarted { .. } => return None,
        EventKind::UserMessage { message, steer, .. } => {
            EventKind::user_message(message.text.as_str().into(), *steer)
        }
        EventKind::ToolUse { call } => {
            let mut room = KEPT_CALL_BYTES;
            let arguments = start_of_json(&call.arguments, &mut room);
            EventKind::ToolUse { call: ToolCall::new(call.id.clone(), &call.name, arguments) }
        }
        EventKind::ToolResult { call_id, output } => {
            let mut kept = ToolOutput::ok(start_of(&output.text, KEPT_CALL_BYTES));
            (kept.is_error, kept.denied) = (output.is_error, output.denied);
            kept.interrupted = output.interrupted;
            EventKind::ToolResult { call_id: call_id.clone(), output: kept }
        }
        EventKind::ReplyComplete(reply) if replies_in(reply) == 1 => {
            EventKind::ReplyComplete(Reply::new(reply.usage).with_cost(reply.cost_usd))
        }
        EventKind::Compaction { .. } => EventKind::compaction(String::new(), None),
        EventKind::Result(result) => {
            let mut kept = TurnResult::default();
            kept.provider_state.clone_from(&result.provider_state);
            EventKind::Result(kept)
        }
        other => other.clone(),
    })
}

fn start_of(text: &str, bytes: usize) -> &str {
    &text[..text.ceil_char_boundary(bytes)]
}

/// No more than the length of its JSON text.
fn json_bytes(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(json_bytes).sum(),
        Value::Object(members) => {
            members.iter().map(|(name, item)| name.len() + json_bytes(item)).sum()
        }
        _ => 0,
    }
}

/// A value whose JSON text begins with the same `bytes` bytes.
fn start_of_json(value: &Value, bytes: &mut usize) -> Value {
    *bytes = bytes.saturating_sub(1);
    match value {
        Value::String(text) => {
            let kept = start_of(text, *bytes);
            *bytes = bytes.saturating_sub(kept.len());
            kept.into()
        }
        Value::Array(items) => items
            .iter()
            .map_while(|item| (*bytes > 0).then(|| start_of_json(item, bytes)))
            .collect(),
        Value::Object(members) => {
            let kept = members.iter().map_while(|(name, item)| {
                (*bytes > 0).then(|| {
                    *bytes = bytes.saturating_sub(name.len());
                    (name.clone(), start_of_json(item, bytes))
                })
            });
            Value::Object(kept.collect())
        }
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use moorline_backend::{SessionSpec, Usage, UserMessage};

    use super::*;
    use crate::{
        dialect::Report,
        policy::Policy,
        resume::{self, Resume},
        sequencer::Sequencer,
    };

    /// All that a session takes from a history, with a prompt and without.
    fn behaviour(history: &History) -> String {
        let spec = SessionSpec::new("s1", "/").with_history(history.clone());
        let policy = Policy { capability: spec.capability, approval: spec.approval, shell: true };
        let mut transcript = Sequencer::new("claude", &spec, policy).unwrap();
        let resumed = resume::cut_off_turn(&spec).map(|turn| {
            let is_answered = transcript.resume_turn(turn, None);
            let taken_id = ToolCall::new("c1", "Bash", json!({}));
            if !is_answered {
                transcript.apply(Report::Call(taken_id, crate::dialect::Effect::Read)).unwrap();
            }
            transcript.apply(Report::Done(TurnResult::answer(""))).unwrap();
            (is_answered, resume::go_on(&spec, turn), resume::rebuild(&spec, None))
        });
        let rebuilt = resume::rebuild(&spec, Some(&"next".into()));
        format!("{:?}", (Resume::find("claude", &spec), resumed, rebuilt, transcript.events))
    }

    /// One step of a conversation, which may be cut off, end its turn or begin one.
    fn step(random: &mut fastrand::Rng, number: usize, turn_length: usize) -> Vec<EventKind> {
        let mut text = || "é".repeat([0, 3, 999, 1_001, 9_000][random.usize(..5)]) + "x";
        let [said, argument, printed] = [(); 3].map(|()| text());
        let mut events = Vec::new();
        let opens = number == 0 || random.usize(..turn_length) == 0;
        if opens && number > 0 && random.bool() {
            let mut result = TurnResult::answer(&said);
            result.provider_state = Some(json!({"total": number}));
            events.push(EventKind::Result(result));
        }
        if opens || random.usize(..50) == 0 {
            let message = UserMessage::new(&said).with_image(Image::new("image/png", &printed));
            events.push(EventKind::user_message(message, !opens));
        }
        if opens || random.usize(..90) == 0 {
            let (session, token) = (format!("s{}", random.u8(..2)), format!("claude:{number}"));
            events.push(EventKind::init(session.into(), None, Some(token)));
        }
        events
            .extend([EventKind::Reasoning { text: said.clone() }, EventKind::Text { text: said }]);
        let reply = EventKind::ReplyComplete(Reply::new(Usage::new(number as u64, 1)));
        if random.usize(..10) == 0 {
            return [events, vec![reply]].concat();
        }
        let call_id = CallId::from(format!("c{number}"));
        let arguments = json!({"a": [1, "\"", argument], "b": argument});
        events.push(EventKind::ToolUse { call: ToolCall::new(call_id.clone(), "Bash", arguments) });
        events.extend([reply, EventKind::tool_started(call_id.clone(), false)]);
        let output = match random.usize(..40) {
            0 => return events,
            1 => ToolOutput::denied(printed),
            2 => ToolOutput::interrupted(),
            3 => ToolOutput::error(printed),
            _ => ToolOutput::ok(printed),
        };
        events.push(EventKind::ToolResult { call_id, output });
        events
    }

    #[test]
    fn a_short_history_goes_on_as_the_whole_does_and_stays_small() {
        for (seed, turn_length) in [3, 40, 300, usize::MAX].into_iter().enumerate() {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let (mut whole, mut short) = (History::new(), History::new());
            for number in 0..700 {
                for event in step(&mut random, number, turn_length) {
                    whole.push(event.clone());
                    short.push(event);
                    if random.usize(..20) == 0 {
                        shorten(&mut short, None);
                    }
                    if random.usize(..600) == 0 {
                        shorten(&mut short, None);
                        assert!(behaviour(&short) == behaviour(&whole), "{seed}, step {number}");
                    }
                }
            }
            shorten(&mut short, None);
            assert!(behaviour(&short) == behaviour(&whole), "{seed}");
            let bytes = |history: &History| json!(history.events()).to_string().len();
            assert!(bytes(&whole) > 10_000_000 && bytes(&short) < 1_000_000, "{}", bytes(&short));

            let before = short.clone();
            shorten(&mut short, None);
            assert!(std::ptr::eq(before.events(), short.events()), "it was copied for no gain");
        }
    }
}
