//! Turns what an agent reports into events, in the order that every backend must keep. It does no I/O: whatever has to
//! be sent or asked is returned to the driver as a [`DriverAction`].

mod calls;
mod ending;
mod spending;

use std::{
    collections::{HashSet, VecDeque},
    mem,
    path::PathBuf,
    time::SystemTime,
};

use moorline_backend::{
    Action, Approval, BackendError, CallActivity, CallId, Event, EventKind, OutputSchema,
    SessionId, SessionSpec, ToolCall, ToolOutput, Trouble, UserMessage, Verdict,
};
use moorline_gateway::{Shortfall, Spent};
use serde_json::Value;
use tracing::debug;

pub(crate) use self::{calls::EndedCall, spending::UsageTotal};
use self::{
    calls::{CarriedCallCounts, OpenCall},
    spending::{Pricing, Spending},
};
use crate::{
    activity::{Activities, StartSignal},
    dialect::Report,
    lines::MAX_LINE_BYTES,
    policy::Policy,
    resume::{self, Reminder},
    shorten, tool_server,
};

/// After this many unreadable replies in a row the turn is given up, since opencode would ask again without end.
const MAX_UNREADABLE_REPLIES: u32 = 16;
const MAX_PROBE_TOKENS: u64 = 32;

const MAX_RELAYED: usize = 256;

/// The state of one session, as its agent's reports have left it.
pub(crate) struct Sequencer {
    /// The events that the driver has yet to hand to the reader.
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
    carried_counts: CarriedCallCounts,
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
pub(crate) enum DriverAction {
    /// Ask the guard, and pass its verdict to [`Sequencer::rule`].
    Judge { call: ToolCall, ticket: Value },
    /// Give the agent this answer to its request for permission.
    Answer { ticket: Value, approval: Approval },
    /// Take a person's answer on this call, and pass it to [`Sequencer::answer`].
    Ask(CallId),
    /// Ask the guard about the call that has run, if it is known, and give the agent what it says.
    FollowUp { ran: Option<(ToolCall, ToolOutput)>, ticket: Value },
    /// Check that a call which ran without asking would have been allowed.
    Review(EndedCall),
    /// The turn is over. `untaken` are the steering messages that the agent never took.
    EndTurn { untaken: VecDeque<UserMessage> },
    /// Prompt the agent again within the turn. `state` is the `provider_state` with which it has stopped.
    Remind { reminder: Reminder, state: Value },
    /// Start the agent again, without the transcript that it could not find.
    Relaunch,
    /// Give the agent only the exit timeout from now on.
    AwaitExit,
}

impl DriverAction {
    fn deny(ticket: Value, reason: &str) -> Self {
        Self::Answer { ticket, approval: Approval::Deny { reason: reason.into() } }
    }
}

impl Sequencer {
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

    pub(crate) fn apply(&mut self, report: Report) -> Result<Option<DriverAction>, BackendError> {
        match report {
            Report::Broken(error) => Err(error),
            Report::At(time) => {
                if let Some(turn) = &mut self.turn {
                    turn.activities.time = time;
                }
                Ok(None)
            }
            Report::Exiting => Ok(Some(DriverAction::AwaitExit)),
            Report::TranscriptMissing if self.turn.as_ref().is_some_and(Turn::was_reminded) => {
                Ok(Some(DriverAction::Relaunch))
            }
            Report::Ready { .. } | Report::TranscriptMissing if self.is_ready => Ok(None),
            Report::TranscriptMissing => Ok(Some(DriverAction::Relaunch)),
            Report::Ready { transcript, model } => {
                self.announce(transcript, model);
                Ok(None)
            }
            Report::Done(result) if !self.is_ready && result.is_error => Err(
                BackendError::unavailable(result.trouble.unwrap_or(Trouble::Provider), result.text),
            ),
            Report::Permission { ticket, .. } if self.turn.is_none() => {
                Ok(Some(DriverAction::deny(ticket, "No turn is running.")))
            }
            Report::Ran { ticket, .. } if self.turn.is_none() => {
                Ok(Some(DriverAction::FollowUp { ran: None, ticket }))
            }
            // The job was an earlier process's. Ignoring it keeps the session from being announced before the agent has
            // named its transcript.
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

    fn apply_in_turn(&mut self, report: Report) -> Result<Option<DriverAction>, BackendError> {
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
            Report::Spent(usage) => turn.spending.add_reported(usage, &self.pricing),
            Report::Call(ToolCall { id, action: Action::Mcp { server, .. }, .. }, _)
                if self.has_tool_server
                    && server == tool_server::NAME
                    && turn.find(&id).is_none() =>
            {
                turn.relayed.push_front(id);
                turn.relayed.truncate(MAX_RELAYED);
            }
            Report::Permission { call, ticket } if turn.relayed.contains(&call) => {
                return Ok(Some(DriverAction::Answer { ticket, approval: Approval::Allow }));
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
                let action = turn.ask(&call, ticket, self.policy, events);
                return match turn.left_undone().filter(|_| turn.has_held_too_many()) {
                    Some(why) => Err(BackendError::Invalid(why)),
                    None => Ok(Some(action)),
                };
            }
            Report::Started(id) => {
                if let Some(place) = turn.find(&id) {
                    turn.start(place, StartSignal::Reported, events);
                }
            }
            Report::Ran { call, output, ticket } => {
                return Ok(Some(DriverAction::FollowUp {
                    ran: turn.ran(&call, output, events),
                    ticket,
                }));
            }
            Report::Finished(id, output) => {
                return Ok(turn
                    .find(&id)
                    .map(|place| DriverAction::Review(turn.finish(place, output, events))));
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
                turn.spending.add_interim_result(&result);
                let state = result.provider_state.unwrap_or_default();
                return Ok(Some(DriverAction::Remind { reminder, state }));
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
    ) -> Option<DriverAction> {
        self.turn.as_mut()?.rule((shown, verdict), ticket, self.policy, &mut self.events)
    }

    /// Takes the engine's answer on a call, which it names by our id.
    pub(crate) fn answer(&mut self, call: &CallId, approval: Approval) -> Option<DriverAction> {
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
}

impl Turn {
    /// What the model said last is not its answer, since it is prompted again.
    fn set_reply_aside(&mut self, events: &mut VecDeque<Event>) {
        self.commit_calls(events);
        self.reply.flush(events);
        self.reply.text.clear();
    }

    /// Commits the open reply if it has calls. One without is committed only as a turn's answer, which is how a later
    /// session recognises an answer.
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

/// Queues an event, an activity or both. Activity that comes with no event of its own gets an `Other`.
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
