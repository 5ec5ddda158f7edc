//! Puts what an agent reports into the seam's order of events.

use std::{
    collections::{HashSet, VecDeque},
    mem,
};

use moorline_backend::{
    BackendError, CallId, Event, EventKind, Reply, SessionId, SessionSpec, ToolCall, ToolOutput,
    Trouble, TurnResult, Usage, UserMessage,
};
use serde_json::Value;

use crate::{
    dialect::{Effect, Report, Verdict},
    lines::MAX_LINE_BYTES,
    policy::Policy,
    resume,
    schema::OutputSchema,
};

pub(crate) struct Transcript {
    pub(crate) events: VecDeque<Event>,
    session_id: SessionId,
    dialect: String,
    policy: Policy,
    schema: Option<OutputSchema>,
    used_ids: HashSet<CallId>,
    pub(crate) is_ready: bool,
    pub(crate) turn: Option<Turn>,
    pub(crate) last_turn_failed: bool,
}

#[derive(Default)]
pub(crate) struct Turn {
    /// The events that open the turn, held until `Init` is out.
    opening: Vec<EventKind>,
    calls: Vec<OpenCall>,
    reply: OpenReply,
    last_text: String,
    /// Spent in this session: in all, and since the last reply was committed.
    spent: Usage,
    unassigned: Usage,
    /// Spent in the sessions that were cut off.
    inherited: Usage,
    replies: u32,
    retries: u32,
    pub(crate) notices: Vec<String>,
    /// Messages offered to the agent and not yet taken.
    pub(crate) steers: VecDeque<UserMessage>,
}

/// What has come since the last `ReplyComplete`.
#[derive(Default)]
struct OpenReply {
    reasoning: String,
    streamed: String,
    text: String,
    has_calls: bool,
}

struct OpenCall {
    agents_id: CallId,
    call: ToolCall,
    effect: Effect,
    started: bool,
    refused: bool,
}

/// What a report leaves for the driver to do.
pub(crate) enum Duty {
    Allow { ticket: Value },
    Deny { ticket: Value, reason: &'static str },
    Ask { call: CallId, ticket: Value },
    Withdraw(CallId),
    EndTurn { untaken: VecDeque<UserMessage> },
    Relaunch,
    AwaitExit,
}

impl Transcript {
    pub(crate) fn new(
        dialect: &str,
        spec: &SessionSpec,
        policy: Policy,
    ) -> Result<Self, BackendError> {
        let used_ids = spec.history.events().iter().filter_map(|event| match event {
            EventKind::ToolUse { call } => Some(call.id.clone()),
            _ => None,
        });
        Ok(Self {
            events: VecDeque::new(),
            session_id: spec.session_id.clone(),
            dialect: dialect.to_owned(),
            policy,
            schema: spec.output_schema.as_ref().map(OutputSchema::compile).transpose()?,
            used_ids: used_ids.collect(),
            is_ready: false,
            turn: None,
            last_turn_failed: false,
        })
    }

    pub(crate) fn open_turn(&mut self, message: UserMessage) {
        let mut opening = vec![EventKind::user_message(message, false)];
        if self.is_ready {
            self.events.extend(opening.drain(..).map(Event::from));
        }
        self.turn = Some(Turn { opening, ..Turn::default() });
    }

    /// Takes up a turn that was cut off. Returns whether its final reply was already committed.
    pub(crate) fn resume_turn(&mut self, events: &[EventKind]) -> bool {
        let (mut turn, outputs) = (Turn::default(), resume::outputs(events));
        let (mut reply, mut is_answered) = (OpenReply::default(), false);
        for event in events {
            match event {
                EventKind::Text { text } => reply.add_text(text),
                EventKind::ToolUse { call } => {
                    reply.has_calls = true;
                    if !outputs.contains_key(&call.id) {
                        let (call_id, output) = (call.id.clone(), ToolOutput::interrupted());
                        turn.opening.push(EventKind::ToolResult { call_id, output });
                    }
                }
                EventKind::ReplyComplete(committed) => {
                    turn.inherited += committed.usage;
                    turn.replies += 1;
                    is_answered = !reply.has_calls;
                    turn.last_text = mem::take(&mut reply).text;
                }
                EventKind::UserMessage { .. } => is_answered = false,
                _ => {}
            }
        }
        if !is_answered {
            turn.last_text.clear();
        }
        self.turn = Some(turn);
        is_answered
    }

    pub(crate) fn has_open_call(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| !turn.calls.is_empty())
    }

    pub(crate) fn apply(&mut self, report: Report) -> Result<Option<Duty>, BackendError> {
        match report {
            Report::Broken(error) => Err(error),
            Report::Exiting => Ok(Some(Duty::AwaitExit)),
            Report::Ready { .. } | Report::TranscriptMissing if self.is_ready => Ok(None),
            Report::TranscriptMissing => Ok(Some(Duty::Relaunch)),
            Report::Ready { transcript, model } => {
                self.announce(transcript, model);
                Ok(None)
            }
            Report::Done(result) if !self.is_ready && result.is_error => Err(
                BackendError::unavailable(result.trouble.unwrap_or(Trouble::Provider), result.text),
            ),
            Report::Permission { ticket, .. } if self.turn.is_none() => {
                Ok(Some(Duty::Deny { ticket, reason: "No turn is running." }))
            }
            _ if self.turn.is_none() => Ok(None),
            report => {
                if !self.is_ready {
                    self.announce(None, None);
                }
                self.apply_in_turn(report)
            }
        }
    }

    fn announce(&mut self, transcript: Option<String>, model: Option<String>) {
        self.is_ready = true;
        let resume_token = transcript.map(|id| format!("{}:{id}", self.dialect));
        let init = EventKind::init(self.session_id.clone(), model, resume_token);
        let opening = self.turn.iter_mut().flat_map(|turn| turn.opening.drain(..));
        self.events.extend([init].into_iter().chain(opening).map(Event::from));
    }

    fn apply_in_turn(&mut self, report: Report) -> Result<Option<Duty>, BackendError> {
        let (Some(turn), events) = (&mut self.turn, &mut self.events) else { return Ok(None) };
        match report {
            Report::Delta(text) => {
                turn.reply.streamed.push_str(&text);
                events.push_back(EventKind::TextDelta { text }.into());
            }
            Report::Text(text) => {
                turn.reply.streamed = text;
                turn.reply.flush(events);
            }
            Report::Reasoning(text) => turn.reply.reasoning.push_str(&text),
            Report::Spent(usage) => {
                turn.spent += usage;
                turn.unassigned += usage;
            }
            Report::Call(mut call, effect) if turn.find(&call.id).is_none() => {
                let agents_id = call.id.clone();
                // Some agents and endpoints count from zero in each process.
                while !self.used_ids.insert(call.id.clone()) {
                    call.id = format!("{}-{}", call.id, self.used_ids.len()).into();
                }
                turn.reply.flush(events);
                turn.reply.has_calls = true;
                events.push_back(EventKind::ToolUse { call: call.clone() }.into());
                let refused = matches!(self.policy.verdict(effect), Verdict::Deny(_));
                turn.calls.push(OpenCall { agents_id, call, effect, started: false, refused });
            }
            Report::Permission { call, ticket } => {
                return Ok(Some(turn.decide(&call, ticket, self.policy, events)));
            }
            Report::Started(id) => {
                if let Some(place) = turn.find(&id).filter(|&place| !turn.calls[place].refused) {
                    turn.start(place, events);
                }
            }
            Report::Finished(id, output) => {
                return Ok(turn.find(&id).map(|place| turn.finish(place, output, events)));
            }
            Report::Steered => {
                let taken = turn.steers.pop_front();
                events.extend(taken.map(|message| EventKind::user_message(message, true).into()));
            }
            Report::Retry { delay_ms, reason } => {
                turn.commit_calls(events);
                turn.reply = OpenReply::default();
                turn.retries += 1;
                events.push_back(EventKind::retry(turn.retries, delay_ms, reason).into());
            }
            Report::Compacted => {
                events.push_back(EventKind::compaction(String::new(), None).into());
            }
            Report::Done(result) => return Ok(self.conclude(result)),
            _ => {}
        }
        let OpenReply { reasoning, streamed, text, .. } = &turn.reply;
        if reasoning.len() + streamed.len() + text.len() > MAX_LINE_BYTES {
            let message = format!("{} gave a reply of over 64 MiB", self.dialect);
            return Err(BackendError::unavailable(Trouble::Provider, message));
        }
        Ok(None)
    }

    /// Records the engine's answer on a call, which it names by our id.
    pub(crate) fn decided(&mut self, call: &CallId, is_allowed: bool) {
        let Some(turn) = &mut self.turn else { return };
        let Some(place) = turn.calls.iter().position(|open| open.call.id == *call) else { return };
        turn.calls[place].refused = !is_allowed;
        if is_allowed {
            turn.start(place, &mut self.events);
        }
    }

    fn conclude(&mut self, mut result: TurnResult) -> Option<Duty> {
        let (mut turn, events) = (self.turn.take()?, &mut self.events);
        while !turn.calls.is_empty() {
            turn.finish(0, ToolOutput::interrupted(), events);
        }
        if !result.is_error {
            turn.reply.flush(events);
            if !turn.reply.text.is_empty() {
                turn.commit(events);
            }
            if result.text.is_empty() {
                result.text = turn.last_text;
            }
            if let Some(schema) = &self.schema {
                schema.enforce(&mut result);
            }
        } else if result.text.trim().is_empty() {
            result.text = format!("{} failed and gave no reason", self.dialect);
        }
        if result.usage.total() == 0 {
            result.usage = turn.spent;
        }
        result.usage += turn.inherited;
        result.num_turns = turn.replies;
        result.notices.append(&mut turn.notices);
        self.last_turn_failed = result.is_error;
        events.push_back(EventKind::Result(result).into());
        Some(Duty::EndTurn { untaken: turn.steers })
    }
}

impl Turn {
    fn find(&self, agents_id: &CallId) -> Option<usize> {
        self.calls.iter().position(|open| open.agents_id == *agents_id)
    }

    fn decide(
        &mut self,
        agents_id: &CallId,
        ticket: Value,
        policy: Policy,
        events: &mut VecDeque<Event>,
    ) -> Duty {
        let Some(place) = self.find(agents_id) else {
            return Duty::Deny { ticket, reason: "The call was never announced." };
        };
        self.commit_calls(events);
        match policy.verdict(self.calls[place].effect) {
            Verdict::Allow => {
                self.start(place, events);
                Duty::Allow { ticket }
            }
            Verdict::Deny(reason) => Duty::Deny { ticket, reason },
            Verdict::Ask => {
                let call = self.calls[place].call.clone();
                let duty = Duty::Ask { call: call.id.clone(), ticket };
                events.push_back(EventKind::approval_request(call).into());
                duty
            }
        }
    }

    fn start(&mut self, place: usize, events: &mut VecDeque<Event>) {
        self.commit_calls(events);
        let open = &mut self.calls[place];
        if !mem::replace(&mut open.started, true) {
            let (call_id, repeatable) = (open.call.id.clone(), open.effect == Effect::Read);
            events.push_back(EventKind::tool_started(call_id, repeatable).into());
        }
    }

    fn finish(
        &mut self,
        place: usize,
        mut output: ToolOutput,
        events: &mut VecDeque<Event>,
    ) -> Duty {
        self.commit_calls(events);
        // To an agent, a tool that was taken away is merely unknown.
        output.denied |= output.is_error && self.calls[place].refused;
        if !output.denied && !output.interrupted {
            self.start(place, events);
        }
        let call_id = self.calls.remove(place).call.id;
        events.push_back(EventKind::ToolResult { call_id: call_id.clone(), output }.into());
        Duty::Withdraw(call_id)
    }

    /// A reply with no call is committed only as a turn's answer, which is how a later session knows one.
    fn commit_calls(&mut self, events: &mut VecDeque<Event>) {
        if self.reply.has_calls {
            self.commit(events);
            self.last_text.clear();
        }
    }

    fn commit(&mut self, events: &mut VecDeque<Event>) {
        self.reply.flush(events);
        self.last_text = mem::take(&mut self.reply).text;
        (self.replies, self.retries) = (self.replies + 1, 0);
        events.push_back(
            EventKind::ReplyComplete(Reply::new(mem::take(&mut self.unassigned))).into(),
        );
    }
}

impl OpenReply {
    /// Emits what came in pieces as whole blocks.
    fn flush(&mut self, events: &mut VecDeque<Event>) {
        if !self.reasoning.is_empty() {
            events.push_back(EventKind::Reasoning { text: mem::take(&mut self.reasoning) }.into());
        }
        if !self.streamed.is_empty() {
            let text = mem::take(&mut self.streamed);
            self.add_text(&text);
            events.push_back(EventKind::Text { text }.into());
        }
    }

    fn add_text(&mut self, block: &str) {
        if !self.text.is_empty() {
            self.text.push_str("\n\n");
        }
        self.text.push_str(block);
    }
}
