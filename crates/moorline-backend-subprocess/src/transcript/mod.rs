//! Puts what an agent reports into the seam's order of events.

mod calls;
mod spending;

use std::{
    collections::{HashSet, VecDeque},
    mem,
    path::PathBuf,
    time::SystemTime,
};

use moorline_backend::{
    Action, Approval, BackendError, CallActivity, CallId, Event, EventKind, SessionId, SessionSpec,
    ToolCall, ToolOutput, Trouble, TurnResult, UserMessage, Verdict,
};
use moorline_gateway::{Shortfall, Spent};
use serde_json::{Value, json};
use tracing::debug;

pub(crate) use self::{calls::Ended, spending::Bill};
use self::{
    calls::{Insistence, OpenCall},
    spending::{Pricing, Spending},
};
use crate::{
    activity::{Activities, Start},
    dialect::Report,
    lines::MAX_LINE_BYTES,
    policy::Policy,
    resume::{self, Reminder},
    schema::OutputSchema,
    shorten, tool_server,
};

/// opencode asks again at once after such a reply, without end.
const MAX_UNREADABLE_REPLIES: u32 = 16;
const MAX_PROBE_TOKENS: u64 = 32;

const MAX_RELAYED: usize = 256;

pub(crate) struct Transcript {
    pub(crate) events: VecDeque<Event>,
    session_id: SessionId,
    dialect: String,
    folder: PathBuf,
    follows_up: bool,
    policy: Policy,
    schema: Option<OutputSchema>,
    used_ids: HashSet<CallId>,
    pub(crate) pricing: Pricing,
    pub(crate) has_tool_server: bool,
    /// What a pool is to know the agent by after this turn, if there is one.
    pub(crate) kept_as: Option<String>,
    /// Whether the last turn ended with a call still at work.
    pub(crate) has_left_calls: bool,
    /// The background jobs that it left running.
    pub(crate) left_jobs: Vec<CallId>,
    /// Whether those go on after the turn.
    pub(crate) keeps_jobs: bool,
    /// Those of an earlier turn, whose calls have had their results.
    pub(crate) earlier_jobs: Vec<CallId>,
    pub(crate) is_ready: bool,
    pub(crate) turn: Option<Turn>,
    pub(crate) last_turn_failed: bool,
}

#[derive(Default)]
pub(crate) struct Turn {
    /// The events that open the turn, held until `Init` is out.
    opening: Vec<EventKind>,
    calls: Vec<OpenCall>,
    insistence: Insistence,
    /// The agent's ids for its latest calls to the host's tools, which are judged and reported when they arrive there.
    relayed: VecDeque<CallId>,
    /// Whether a guard wants to hear of the calls that have run.
    follows_up: bool,
    /// The latest of those, by the agent's ids.
    finished: VecDeque<(CallId, ToolCall, ToolOutput)>,
    pub(crate) activities: Activities,
    reply: OpenReply,
    last_text: String,
    spending: Spending,
    /// Of the latest reply that the gateway saw.
    shortfall: Option<Shortfall>,
    /// When the limit that the latest request has met ends.
    limited_until: Option<SystemTime>,
    /// How many replies in a row could not be read.
    unreadable: u32,
    replies: u32,
    /// Whether the user has sent a picture that the model has not replied to.
    has_unseen_picture: bool,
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

/// What a report leaves for the driver to do.
pub(crate) enum Duty {
    /// Ask the guard, and pass its verdict to [`Transcript::rule`].
    Judge {
        call: ToolCall,
        ticket: Value,
    },
    Answer {
        ticket: Value,
        approval: Approval,
    },
    /// Take a person's answer on this call, and pass it to [`Transcript::answer`].
    Ask(CallId),
    FollowUp {
        ran: Option<(ToolCall, ToolOutput)>,
        ticket: Value,
    },
    Ended(Ended),
    EndTurn {
        untaken: VecDeque<UserMessage>,
    },
    /// Prompt the agent again within the turn. `state` is the `provider_state` with which it has stopped.
    Remind {
        reminder: Reminder,
        state: Value,
    },
    Relaunch,
    AwaitExit,
}

impl Duty {
    fn deny(ticket: Value, reason: &str) -> Self {
        Self::Answer { ticket, approval: Approval::Deny { reason: reason.into() } }
    }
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
            folder: std::path::absolute(&spec.cwd).unwrap_or_else(|_| spec.cwd.clone()),
            follows_up: spec.guard.as_ref().is_some_and(|guard| guard.follows_up()),
            policy,
            schema: spec.output_schema.as_ref().map(OutputSchema::compile).transpose()?,
            used_ids: used_ids.chain(spec.history.dropped_calls().cloned()).collect(),
            pricing: Pricing { asked_for: spec.model.clone(), ..Pricing::default() },
            has_tool_server: false,
            kept_as: None,
            has_left_calls: false,
            left_jobs: Vec::new(),
            keeps_jobs: false,
            earlier_jobs: Vec::new(),
            is_ready: false,
            turn: None,
            last_turn_failed: false,
        })
    }

    pub(crate) fn open_turn(&mut self, message: UserMessage) {
        let has_unseen_picture = !message.images.is_empty();
        let mut opening = vec![EventKind::user_message(message, false)];
        if self.is_ready {
            self.events.extend(opening.drain(..).map(Event::from));
        }
        let follows_up = self.follows_up;
        self.turn = Some(Turn { opening, follows_up, has_unseen_picture, ..Turn::default() });
    }

    /// Takes up a turn that was cut off. Returns whether its final reply was already committed.
    pub(crate) fn resume_turn(&mut self, events: &[EventKind], answer_tool: Option<&str>) -> bool {
        let mut turn = Turn { follows_up: self.follows_up, ..Turn::default() };
        let (outputs, parked) = (resume::outputs(events), resume::parked(events));
        let (mut reply, mut is_answered) = (OpenReply::default(), false);
        for event in events {
            turn.spending.inherited.add_event(event);
            match event {
                EventKind::UserMessage { message, .. } => {
                    turn.has_unseen_picture |= !message.images.is_empty();
                    is_answered = false;
                }
                EventKind::Text { text } => reply.add_text(text),
                EventKind::ToolUse { call } => {
                    reply.has_calls = true;
                    if let Some(&(shown, reason)) = parked.get(&call.id) {
                        turn.carry(call.clone(), shown.clone());
                        turn.opening
                            .push(EventKind::approval_request_for(shown.clone(), reason.clone()));
                    } else if !outputs.contains_key(&call.id) {
                        let (call_id, output) = (call.id.clone(), ToolOutput::interrupted());
                        turn.opening.push(EventKind::ToolResult { call_id, output });
                    }
                }
                EventKind::ReplyComplete(committed) => {
                    turn.has_unseen_picture = false;
                    turn.replies += shorten::replies_in(committed);
                    is_answered = !reply.has_calls;
                    turn.last_text = mem::take(&mut reply).text;
                }
                // A reply that only made a parked call again has no call of its own.
                EventKind::ToolResult { .. } => is_answered = false,
                _ => {}
            }
        }
        if let Some(answer) = answer_tool.and_then(|tool| resume::accepted_answer(events, tool)) {
            (is_answered, turn.last_text) = (true, answer.to_string());
        }
        is_answered &= turn.opening.is_empty();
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
            Report::At(time) => {
                self.turn.iter_mut().for_each(|turn| turn.activities.time = time.clone());
                Ok(None)
            }
            Report::Exiting => Ok(Some(Duty::AwaitExit)),
            Report::TranscriptMissing if self.turn.as_ref().is_some_and(Turn::was_reminded) => {
                Ok(Some(Duty::Relaunch))
            }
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
                Ok(Some(Duty::deny(ticket, "No turn is running.")))
            }
            Report::Ran { ticket, .. } if self.turn.is_none() => {
                Ok(Some(Duty::FollowUp { ran: None, ticket }))
            }
            // Of an earlier process. The agent has yet to name its transcript.
            Report::BackgroundOver(_) if !self.is_ready => Ok(None),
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
        debug!(transcript, model, "the agent is ready");
        self.is_ready = true;
        self.pricing.running.clone_from(&model);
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
            Report::Spent(usage) => turn.spending.hear(usage, &self.pricing),
            Report::Call(ToolCall { id, action: Action::Mcp { server, .. }, .. }, _)
                if self.has_tool_server
                    && server == tool_server::NAME
                    && turn.find(&id).is_none() =>
            {
                turn.relayed.push_front(id);
                turn.relayed.truncate(MAX_RELAYED);
            }
            Report::Permission { call, ticket } if turn.relayed.contains(&call) => {
                return Ok(Some(Duty::Answer { ticket, approval: Approval::Allow }));
            }
            Report::Call(call, _) if self.earlier_jobs.contains(&call.id) => {}
            Report::Call(mut call, effect) if turn.find(&call.id).is_none() => {
                turn.relayed.retain(|id| *id != call.id);
                // Some agents and endpoints count from zero in each process.
                let unique = |id: &CallId| {
                    let mut id = id.clone();
                    while !self.used_ids.insert(id.clone()) {
                        id = format!("{id}-{}", self.used_ids.len()).into();
                    }
                    id
                };
                call.action = call.action.within(&self.folder);
                turn.announce((call, effect), unique, self.policy, events);
            }
            Report::Call(call, _) => turn.correct(call, &self.folder),
            Report::InBatch(id, batch) => turn.put_in_batch(&id, batch),
            Report::Doubt(id, reason) => turn.doubt(&id, reason),
            Report::Permission { call, ticket } => {
                let duty = turn.ask(&call, ticket, self.policy, events);
                return match turn.left_undone().filter(|_| turn.has_held_too_many()) {
                    Some(why) => Err(BackendError::Invalid(why)),
                    None => Ok(Some(duty)),
                };
            }
            Report::Started(id) => {
                turn.find(&id)
                    .into_iter()
                    .for_each(|place| turn.start(place, Start::Reported, events));
            }
            Report::Ran { call, output, ticket } => {
                return Ok(Some(Duty::FollowUp { ran: turn.ran(&call, output, events), ticket }));
            }
            Report::Finished(id, output) => {
                return Ok(turn
                    .find(&id)
                    .map(|place| Duty::Ended(turn.finish(place, output, events))));
            }
            Report::Edits(id, path) => turn.activities.add_path(&id, path),
            Report::InBackground(id) => push(events, None, turn.activities.start_job(id)),
            Report::BackgroundOver(id) => push(events, None, turn.activities.finish_job(&id)),
            Report::Steered => {
                let taken = turn.steers.pop_front();
                turn.has_unseen_picture |= taken.iter().any(|message| !message.images.is_empty());
                events.extend(taken.map(|message| EventKind::user_message(message, true).into()));
            }
            Report::Retry { delay_ms, reason } => {
                turn.commit_calls(events);
                turn.reply = OpenReply::default();
                turn.retries += 1;
                events.push_back(EventKind::retry(turn.retries, delay_ms, reason).into());
            }
            Report::LimitedUntil(end) => turn.limited_until = turn.limited_until.max(Some(end)),
            Report::Reprompted => turn.set_reply_aside(events),
            Report::Compacted => {
                events.push_back(EventKind::compaction(String::new(), None).into());
            }
            Report::Done(result)
                if !result.is_error
                    && turn.shortfall.is_none()
                    && let Some(reminder) = turn.remind(events) =>
            {
                turn.set_reply_aside(events);
                turn.spending.hear_interim(&result);
                let state = result.provider_state.unwrap_or_default();
                return Ok(Some(Duty::Remind { reminder, state }));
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

    /// Takes the guard's verdict on a call, which is to run as `shown`.
    pub(crate) fn rule(
        &mut self,
        shown: ToolCall,
        verdict: Verdict,
        ticket: Value,
    ) -> Option<Duty> {
        self.turn.as_mut()?.rule((shown, verdict), ticket, self.policy, &mut self.events)
    }

    /// Takes the engine's answer on a call, which it names by our id.
    pub(crate) fn answer(&mut self, call: &CallId, approval: Approval) -> Option<Duty> {
        self.turn.as_mut()?.answer(call, approval, &mut self.events)
    }

    /// The gateway holds a request. Says whether it may go on.
    pub(crate) fn note_request(&mut self) -> bool {
        if let Some(turn) = &mut self.turn {
            if turn.unreadable >= MAX_UNREADABLE_REPLIES {
                return false;
            }
            turn.spending.expect_count();
            (turn.shortfall, turn.limited_until) = (None, None);
            self.events.extend(self.is_ready.then(|| EventKind::Requesting.into()));
        }
        true
    }

    /// The provider has refused a request, and said when to ask again.
    pub(crate) fn note_limit(&mut self, end: SystemTime) {
        if let Some(turn) = &mut self.turn {
            turn.limited_until = turn.limited_until.max(Some(end));
        }
    }

    /// The gateway has counted a request.
    pub(crate) fn note_spent(&mut self, spent: Spent) {
        let Some(turn) = &mut self.turn else { return };
        let is_unreadable = spent.shortfall == Some(Shortfall::Unreadable);
        turn.unreadable = if is_unreadable { turn.unreadable + 1 } else { 0 };
        // A tiny request for one token only tests the provider, and may end after the turn's own.
        let is_probe = spent.shortfall == Some(Shortfall::OutOfTokens)
            && spent.usage.output_tokens == 1
            && spent.usage.total() <= MAX_PROBE_TOKENS;
        turn.shortfall = spent.shortfall.filter(|_| !is_probe && !is_unreadable);
        if spent.usage.total() == 0 {
            return;
        }
        let event = turn.spending.count(spent, &self.pricing);
        match self.is_ready {
            true => self.events.push_back(event.into()),
            false => turn.opening.push(event),
        }
    }

    /// Ends a call that the driver has run or refused itself, and returns our id for it.
    pub(crate) fn finish_now(&mut self, agents_id: &CallId, output: ToolOutput) -> Option<CallId> {
        let turn = self.turn.as_mut()?;
        let (place, now) = (turn.find(agents_id)?, SystemTime::now());
        turn.activities.time = now..=now;
        Some(turn.finish(place, output, &mut self.events).call.id)
    }

    fn conclude(&mut self, mut result: TurnResult) -> Option<Duty> {
        let (mut turn, events) = (self.turn.take()?, &mut self.events);
        let claims_success = !result.is_error;
        self.left_jobs = turn.activities.jobs().into();
        // Codex leaves the call of a background job open.
        for job in self.left_jobs.iter().filter(|_| self.keeps_jobs && claims_success) {
            let output = ToolOutput::ok("It goes on in the background.").with_background(true);
            if let Some(place) = turn.find(job) {
                turn.finish(place, output, events);
            }
        }
        self.has_left_calls = !turn.calls.is_empty();
        if let Some(why) = turn.left_undone().filter(|_| claims_success) {
            (result.is_error, result.text, result.structured) = (true, why, None);
        }
        turn.finish_all(events);
        // Gemini CLI takes whatever text has come for the answer, and a blocked prompt for a broken stream.
        let is_misread = |shortfall: &Shortfall| {
            claims_success
                || (*shortfall == Shortfall::Refused && result.trouble == Some(Trouble::Provider))
        };
        result = match turn.shortfall.filter(is_misread) {
            _ if turn.unreadable >= MAX_UNREADABLE_REPLIES => {
                TurnResult::troubled(Trouble::Provider, "the provider's replies cannot be read")
            }
            Some(Shortfall::Cut) => {
                TurnResult::troubled(Trouble::Provider, "the model's reply was cut off")
            }
            Some(Shortfall::OutOfTokens) => {
                TurnResult::error("the model's reply reached the output limit")
            }
            Some(Shortfall::Refused) => {
                TurnResult::error("the provider refused the prompt or the model's reply")
            }
            Some(Shortfall::MalformedCall) => {
                TurnResult::error("the model's last tool call was malformed")
            }
            Some(_) => TurnResult::error("the provider stopped the model's reply before its end"),
            None => result,
        };
        if result.trouble.is_some() {
            result = result.with_reset(turn.limited_until);
        }
        if result.is_error && result.trouble.is_none() && turn.has_unseen_picture {
            result.provider_state = Some(resume::picture_refused());
        }
        if !result.is_error {
            turn.reply.flush(events);
            if !turn.reply.text.is_empty() {
                turn.commit(events);
            }
            if result.text.is_empty() {
                result.text = turn.last_text;
            }
            if result.text.trim().is_empty() && result.structured.is_none() {
                (result.is_error, result.text) = (true, "the model's reply was empty".into());
            } else if let Some(schema) = &self.schema {
                schema.enforce(&mut result);
            }
        } else if result.text.trim().is_empty() {
            result.text = format!("{} failed and gave no reason", self.dialect);
        }
        turn.spending.settle(&mut result, &self.pricing);
        if let Some(name) = self.kept_as.as_deref().filter(|_| !result.is_error)
            && let Value::Object(state) = result.provider_state.get_or_insert(json!({}))
        {
            state.insert(resume::KEPT.into(), name.into());
            if !self.left_jobs.is_empty() {
                state.insert(resume::LEFT_JOBS.into(), true.into());
            }
        }
        result.num_turns = turn.replies;
        result.notices.append(&mut turn.notices);
        self.last_turn_failed = result.is_error;
        events.push_back(EventKind::Result(result).into());
        Some(Duty::EndTurn { untaken: turn.steers })
    }
}

impl Turn {
    /// What the model said last is not its answer, since it is prompted again.
    fn set_reply_aside(&mut self, events: &mut VecDeque<Event>) {
        self.commit_calls(events);
        self.reply.flush(events);
        self.reply.text.clear();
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
        (self.replies, self.retries, self.has_unseen_picture) = (self.replies + 1, 0, false);
        events.push_back(EventKind::ReplyComplete(self.spending.close_reply()).into());
    }
}

/// Activity that comes with no event of its own gets an `Other`.
fn push(events: &mut VecDeque<Event>, kind: Option<EventKind>, activity: Option<CallActivity>) {
    if kind.is_some() || activity.is_some() {
        let mut event = Event::from(kind.unwrap_or(EventKind::Other));
        event.activity = activity;
        events.push_back(event);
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
