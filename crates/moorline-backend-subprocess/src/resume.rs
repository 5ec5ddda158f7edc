//! Decides from the history how a conversation goes on, and what the agent is told.

use std::{borrow::Cow, collections::HashMap};

use moorline_backend::{
    Action, CallId, EventKind, SessionSpec, ToolCall, ToolDefinition, ToolOutput, UserMessage,
};
use serde_json::{Value, json};

use crate::tool_server::{self, messages::listed_name};

/// Below Codex's limit on a prompt, and the smallest context among the agents' models.
pub(crate) const MAX_RECORD_BYTES: usize = 400_000;
pub(crate) const MAX_CALL_BYTES: usize = 2_000;
const MAX_RETOLD: usize = 8;
const MAX_RETOLD_BYTES: usize = MAX_RECORD_BYTES / MAX_RETOLD;

/// In the `provider_state` of a turn that failed on a request with a picture.
const PICTURE_REFUSED: &str = "picture_refused";

/// In the `provider_state` of a turn whose agent may be kept: the name that its pool knows it by.
pub(crate) const KEPT: &str = "kept_as";

/// In the `provider_state` of such a turn, if it left background jobs running.
pub(crate) const LEFT_JOBS: &str = "left_jobs";

const GO_ON: &str = "Your work on the latest request was cut off. Carry on from where it stopped. \
    Do not repeat a call that has run; one that was interrupted may have taken effect, so check first.";

const WAS_GIVEN_UP: &str = "Your work on the previous request was stopped. In case it was not saved, here is that request with \
    your latest calls, and then the new message.";

const MAKE_AGAIN: &str = "These calls were only waiting for the user's approval or answer. They have not run and were not \
    rejected, whatever their results say. Make each of them again now, exactly as before, to get the user's answer:";

const NOT_DONE: &str = "Your work on the latest request is not done yet. See to what follows, and then give your whole answer.";

const HAVE_FINISHED: &str =
    "These calls have finished, whatever their results say, so do not make them again:";

const WERE_INTERRUPTED: &str = "These calls were interrupted, and may have taken effect:";

/// An agent's own transcript to go on from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resume {
    /// As in [`Report::Ready`](crate::dialect::Report::Ready).
    pub transcript: String,
    /// Whether it belongs to a session with another id, and so must be left as it is. An agent that cannot copy a
    /// transcript reports it missing.
    pub fork: bool,
    /// The `provider_state` of its latest result.
    pub state: Value,
    /// Whether the transcript of a fork may hold later turns of another session, and so is to be taken only up to that
    /// result.
    pub has_grown: bool,
}

impl Resume {
    pub(crate) fn find(dialect: &str, spec: &SessionSpec) -> Option<Self> {
        // `proven` is the latest transcript that the model has answered in. One announced since may still be empty.
        let (mut announced, mut proven, mut state) = (None, None, None);
        for event in spec.history.events() {
            match event {
                EventKind::Init { session_id, resume_token, .. } => {
                    announced = Some((session_id, resume_token.as_deref()));
                }
                EventKind::ReplyComplete(_) => proven = announced,
                EventKind::Result(result) if result.provider_state == Some(picture_refused()) => {
                    (announced, proven, state) = (None, None, None);
                }
                EventKind::Result(result) => {
                    (proven, state) = (announced, result.provider_state.as_ref());
                }
                _ => {}
            }
        }
        let (owner, token) = proven.or(announced)?;
        let (fork, state) = (*owner != spec.session_id, state.cloned().unwrap_or_default());
        // An agent whose turn was cut off was not kept.
        let is_at_result = matches!(spec.history.events().last(), Some(EventKind::Result(_)));
        Some(Self {
            transcript: token?.strip_prefix(dialect)?.strip_prefix(':')?.to_owned(),
            has_grown: fork && is_at_result && state.get(KEPT).is_some(),
            fork,
            state,
        })
    }
}

/// The state that gives up an agent's transcript, since the agent would send the picture in it with every later message.
pub(crate) fn picture_refused() -> Value {
    json!({PICTURE_REFUSED: true})
}

/// The turn that this session takes up, if it has no prompt of its own.
pub(crate) fn cut_off_turn(spec: &SessionSpec) -> Option<&[EventKind]> {
    spec.history.open_turn().filter(|_| spec.prompt.is_none())
}

/// What to say in place of a cut-off turn's message, to an agent that has its transcript.
pub(crate) fn go_on(spec: &SessionSpec, turn: &[EventKind]) -> UserMessage {
    let is_first = !earlier(spec, turn).iter().any(|event| matches!(event, EventKind::Result(_)));
    let has_calls = turn.iter().any(|event| matches!(event, EventKind::ToolUse { .. }));
    if is_first && has_calls {
        // The transcript exists, so it has the request.
        return GO_ON.into();
    }
    let mut message = request_of(turn);
    message.text =
        format!("{GO_ON} In case it was not saved, here it is:\n\n{}", history_as_text(turn));
    message
}

/// A new message for an agent that has its transcript. If the turn before was cut off and never taken up, the agent may
/// have died before saving it, and its model would then take those calls for not made.
pub(crate) fn after_given_up_turn(spec: &SessionSpec, next: &UserMessage) -> UserMessage {
    let mut message = next.clone();
    if let Some(turn) = spec.history.open_turn().filter(|_| spec.prompt.as_ref() == Some(next)) {
        let is_call = |(_, event): &(_, &EventKind)| matches!(event, EventKind::ToolUse { .. });
        let latest = turn.iter().enumerate().rev().filter(is_call).take(MAX_RETOLD).last();
        let calls = latest.map(|(place, _)| history_as_text(&turn[place..])).unwrap_or_default();
        message.text = format!(
            "{WAS_GIVEN_UP}\n\n<record>\nUser: {}\n{}</record>\n\n{}",
            clip(&request_of(turn).text, MAX_RETOLD_BYTES),
            clip(&calls, MAX_RETOLD_BYTES),
            next.text
        );
    }
    message
}

/// The first message for an agent that has no transcript, and whether it holds a rebuilt conversation.
/// `next` is the message to answer; with none, the cut-off turn is taken up.
pub(crate) fn rebuild(spec: &SessionSpec, next: Option<&UserMessage>) -> (UserMessage, bool) {
    let turn = spec.history.open_turn().filter(|_| next.is_none()).unwrap_or_default();
    let mut message = next.cloned().unwrap_or_else(|| request_of(turn));
    let is_news =
        |event: &EventKind| !matches!(event, EventKind::Init { .. } | EventKind::Spent { .. });
    if !earlier(spec, turn).iter().chain(turn.iter().skip(1)).any(is_news) {
        return (message, false);
    }
    message.text = format!(
        "This conversation began elsewhere. Here is its record. The calls in it have already been made.\n\n\
         <record>\n{}</record>\n\n{}",
        history_as_text(spec.history.events()),
        next.map_or(GO_ON, |next| &next.text)
    );
    (message, true)
}

fn earlier<'a>(spec: &'a SessionSpec, turn: &[EventKind]) -> &'a [EventKind] {
    let events = spec.history.events();
    &events[..events.len() - turn.len()]
}

fn request_of(turn: &[EventKind]) -> UserMessage {
    match turn.first() {
        Some(EventKind::UserMessage { message, .. }) => message.clone(),
        _ => UserMessage::default(),
    }
}

pub(crate) fn outputs(events: &[EventKind]) -> HashMap<&CallId, &ToolOutput> {
    let outputs = events.iter().filter_map(|event| match event {
        EventKind::ToolResult { call_id, output } => Some((call_id, output)),
        _ => None,
    });
    outputs.collect()
}

/// The arguments of a call to `tool` that succeeded, unless another call or a message has come since.
pub(crate) fn accepted_answer<'a>(turn: &'a [EventKind], tool: &str) -> Option<&'a Value> {
    let is_news = |event: &&EventKind| {
        matches!(event, EventKind::ToolUse { .. } | EventKind::UserMessage { .. })
    };
    let EventKind::ToolUse { call } = turn.iter().rfind(is_news)? else { return None };
    let was_accepted = outputs(turn).get(&call.id).is_some_and(|output| !output.is_error);
    (call.name == tool && was_accepted).then_some(&call.arguments)
}

/// The calls that waited for approval and never started, each as it was shown and with the reason.
pub(crate) fn parked(turn: &[EventKind]) -> HashMap<&CallId, (&ToolCall, &Option<String>)> {
    let mut parked = HashMap::new();
    for event in turn {
        match event {
            EventKind::ApprovalRequest { call, reason, .. } => {
                parked.insert(&call.id, (call, reason));
            }
            EventKind::ToolStarted { call_id, .. } | EventKind::ToolResult { call_id, .. } => {
                parked.remove(call_id);
            }
            _ => {}
        }
    }
    parked
}

/// No agent can be handed a call, so its model is asked to make the parked ones again.
fn about_parked(turn: &[EventKind], tools: &[ToolDefinition]) -> String {
    let parked = parked(turn);
    let waiting = calls(turn).filter_map(|call| Some(as_parked(call, parked.get(&call.id)?.0)));
    make_again(&Vec::from_iter(waiting), tools)
}

/// The call as the model made it, in the folder that it was `shown` with. An agent may tell that only when it asks.
pub(crate) fn as_parked(call: &ToolCall, shown: &ToolCall) -> ToolCall {
    let mut call = call.clone();
    if let (Action::Run { folder, .. }, Action::Run { folder: shown, .. }) =
        (&mut call.action, &shown.action)
    {
        folder.clone_from(shown);
    }
    call
}

pub(crate) fn folder_of(call: &ToolCall) -> String {
    match &call.action {
        Action::Run { folder: Some(folder), .. } => format!(
            "in the folder {}: give that as its working folder, and only if your tool takes none, first go there with a `cd` of its own",
            json!(folder)
        ),
        _ => "in the project's own folder".into(),
    }
}

/// Asks the model to make these calls again. Their arguments are given at length, so that it can. A command is
/// described in words, since the agent may have told us another name for its tool than the model knows.
fn make_again(calls: &[ToolCall], tools: &[ToolDefinition]) -> String {
    let describe = |call: &ToolCall| match &call.action {
        Action::Run { command, .. } => {
            let command = json!(clip(command, MAX_RETOLD_BYTES));
            format!("the shell command {command}, {}", folder_of(call))
        }
        _ => describe_within(MAX_RETOLD_BYTES, call, tools),
    };
    listed(MAKE_AGAIN, calls.iter().map(describe))
}

fn retell(call: &ToolCall, output: &ToolOutput, tools: &[ToolDefinition]) -> String {
    let verb = if output.denied { "was denied, and did not run" } else { "gave" };
    format!("{} {verb}: {}", describe(call, tools), clip(&output.text, MAX_RETOLD_BYTES))
}

/// For a model that has stopped without making its parked calls again.
pub(crate) struct Reminder {
    /// Those that were denied or answered meanwhile.
    pub(crate) finished: Vec<(ToolCall, ToolOutput)>,
    pub(crate) due: Vec<ToolCall>,
}

impl Reminder {
    pub(crate) fn message(&self, tools: &[ToolDefinition]) -> UserMessage {
        let finished = self.finished.iter().map(|(call, output)| retell(call, output, tools));
        [NOT_DONE.into(), listed(HAVE_FINISHED, finished), make_again(&self.due, tools)]
            .concat()
            .into()
    }
}

/// The latest results of the host's `tools`, answers of the user and denials.
fn about_finished(turn: &[EventKind], tools: &[ToolDefinition]) -> String {
    let outputs = outputs(turn);
    let was_denied = |call: &ToolCall| outputs.get(&call.id).is_some_and(|output| output.denied);
    let ours = calls(turn)
        .rev()
        .filter(|call| call.action.is_question() || is_among(call, tools) || was_denied(call));
    let lines = ours.filter_map(|call| {
        let output = outputs.get(&call.id).filter(|output| !output.interrupted)?;
        Some(retell(call, output, tools))
    });
    listed(HAVE_FINISHED, lines.take(MAX_RETOLD))
}

fn about_interrupted(turn: &[EventKind], tools: &[ToolDefinition]) -> String {
    let (outputs, parked) = (outputs(turn), parked(turn));
    let interrupted = calls(turn).rev().filter(|call| {
        !parked.contains_key(&call.id)
            && outputs.get(&call.id).is_none_or(|output| output.interrupted)
    });
    listed(WERE_INTERRUPTED, interrupted.take(MAX_RETOLD).map(|call| describe(call, tools)))
}

/// What the model must know of a cut-off turn's calls, since its agent may not have had time to save them. `tools` are
/// the host's.
pub(crate) fn about_calls(turn: &[EventKind], tools: &[ToolDefinition]) -> String {
    [about_finished(turn, tools), about_interrupted(turn, tools), about_parked(turn, tools)]
        .concat()
}

pub(crate) fn calls(turn: &[EventKind]) -> impl DoubleEndedIterator<Item = &ToolCall> {
    turn.iter().filter_map(|event| match event {
        EventKind::ToolUse { call } => Some(call),
        _ => None,
    })
}

fn is_among(call: &ToolCall, tools: &[ToolDefinition]) -> bool {
    tools.iter().any(|tool| tool.name == call.name)
}

fn describe(call: &ToolCall, tools: &[ToolDefinition]) -> String {
    describe_within(MAX_CALL_BYTES, call, tools)
}

/// Describes a call, with its arguments cut to `bytes`. A host's tool is described by the parts of its name, since each
/// agent has its own way to join the names of a server and its tool.
fn describe_within(bytes: usize, call: &ToolCall, tools: &[ToolDefinition]) -> String {
    let arguments = call.arguments.to_string();
    let (name, arguments) = (&call.name, clip(&arguments, bytes));
    match is_among(call, tools) {
        true => format!(
            "your tool whose name has `{}` and ends in `{}`, with {arguments}",
            tool_server::NAME,
            listed_name(name, tools)
        ),
        false => format!("{name} {arguments}"),
    }
}

/// A heading with a bulleted list, or nothing if there are no lines.
fn listed(heading: &str, lines: impl Iterator<Item = String>) -> String {
    let list: String = lines.map(|line| format!("\n- {line}")).collect();
    if list.is_empty() { list } else { format!("\n\n{heading}{list}") }
}

/// The events as text. If they are too long, the latest request and the newest entries are kept.
fn history_as_text(events: &[EventKind]) -> String {
    let outputs = outputs(events);
    let entry = |event: &EventKind| match event {
        EventKind::UserMessage { message, .. } => Some(format!("User: {}\n", message.text)),
        EventKind::Text { text } => Some(format!("You: {text}\n")),
        EventKind::ToolUse { call } => {
            let outcome = match outputs.get(&call.id).filter(|output| !output.interrupted) {
                None => "It was interrupted and may have taken effect.".to_owned(),
                Some(output) if output.denied => "It was denied.".to_owned(),
                Some(output) => {
                    let verb = if output.is_error { "failed" } else { "returned" };
                    format!("It ran and {verb}: {}", clip(&output.text, MAX_CALL_BYTES))
                }
            };
            let arguments = call.arguments.to_string();
            Some(format!(
                "You called {} {}\n{outcome}\n",
                call.name,
                clip(&arguments, MAX_CALL_BYTES)
            ))
        }
        _ => None,
    };
    let request = events
        .iter()
        .rposition(|event| matches!(event, EventKind::UserMessage { steer: false, .. }));
    let (mut kept, mut bytes) = (Vec::new(), 0);
    for (place, event) in events.iter().enumerate().rev() {
        let Some(entry) = entry(event) else { continue };
        let had_room = bytes <= MAX_RECORD_BYTES;
        bytes += entry.len();
        if bytes <= MAX_RECORD_BYTES || Some(place) == request {
            kept.push(entry);
        } else if had_room {
            kept.push("[Earlier entries are left out.]\n".into());
        }
    }
    kept.into_iter().rev().collect()
}

pub(crate) fn clip(text: &str, bytes: usize) -> Cow<'_, str> {
    if text.len() <= bytes {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(bytes)]).into()
}

#[test]
fn only_a_turn_that_was_given_up_is_retold_before_the_next_message() {
    let call = ToolCall::new("c", "Bash", json!({"command": "deploy"}));
    let mut events = vec![
        EventKind::user_message("ship it".into(), false),
        EventKind::ToolUse { call },
        EventKind::tool_started("c".into(), false),
    ];
    let told = |events: &[EventKind]| {
        let mut spec = SessionSpec::new("s", "/").with_history(events.iter().cloned().collect());
        spec.prompt = Some("next".into());
        after_given_up_turn(&spec, &"next".into()).text
    };
    let text = told(&events);
    assert!(["ship it", "deploy", "interrupted"].iter().all(|it| text.contains(it)), "{text}");
    assert!(text.ends_with("\n\nnext"));
    events.push(EventKind::Result(moorline_backend::TurnResult::answer("done")));
    assert_eq!(told(&events), "next");
}
