//! Plays a script.

use std::{collections::VecDeque, pin::Pin, sync::Arc};

use moorline_backend::{
    AgentSession, Approval, BackendError, CallId, Clearance, Event, EventKind, ExitStatus, Feature,
    Features, OutputSchema, SessionControl, SessionId, SessionMode, SessionSpec, ToolCall,
    ToolEffect, ToolOutput, UserMessage, async_trait,
};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::{
    Script, SessionRecord,
    guarding::{CallJudge, CallOutcome},
    schema,
    script::{Step, call_in},
    spending::Spending,
};

const MAX_WAITING_MESSAGES: usize = 1024;

type CallFuture = Pin<Box<dyn Future<Output = CallOutcome> + Send>>;

pub(crate) struct MockSession {
    id: SessionId,
    steps: VecDeque<Step>,
    batches: VecDeque<VecDeque<Step>>,
    /// The message that opened the running turn, until it is echoed.
    message: Option<UserMessage>,
    /// Kept here, so that a read which is dropped at its yield still makes progress.
    yielded: bool,
    call_judge: CallJudge,
    schema: Option<OutputSchema>,
    spending: Spending,
    /// The calls that have been announced and not yet judged.
    unjudged: Vec<ToolCall>,
    /// Kept here, so that a read which is dropped does not ask the guard or run a tool twice.
    call_in_progress: Option<CallFuture>,
    /// Set until the open reply is complete, or the call under way has ended.
    holds_host_calls: bool,
    in_turn: bool,
    answered: bool,
    exit: Option<ExitStatus>,
    rendezvous: usize,
    started: watch::Receiver<usize>,
    control: Arc<Control>,
}

struct Control {
    mode: SessionMode,
    features: Features,
    record: Arc<Mutex<SessionRecord>>,
    state: Mutex<ControlState>,
    changed: Notify,
}

#[derive(Default)]
struct ControlState {
    /// The messages that the session has not taken yet.
    messages: VecDeque<(UserMessage, Delivery)>,
    awaited: Option<CallId>,
    /// Set while a guard's request is open: its call, and then the answer.
    asked_by_guard: Option<(ToolCall, Option<Approval>)>,
    aborted: bool,
    status: Option<ExitStatus>,
}

#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    OwnTurn,
    /// To the running turn, if there is one.
    Steer,
}

/// What a read does next.
enum Next {
    Event(Box<Event>),
    End,
    /// Only a message, an approval or an abort can move the session on.
    WaitForCommand,
    /// The last event is held until enough sessions have started.
    WaitForRendezvous,
    /// A call is being judged or run.
    WaitForCall,
}

impl MockSession {
    pub(crate) fn new(
        spec: SessionSpec,
        (script, unjudged): (Script, Vec<ToolCall>),
        (schema, call_judge): (Option<OutputSchema>, CallJudge),
        features: Features,
        record: Arc<Mutex<SessionRecord>>,
        started: watch::Receiver<usize>,
    ) -> Self {
        let (state, changed) = (Mutex::default(), Notify::new());
        Self {
            unjudged,
            spending: Spending::before(&spec),
            call_judge,
            schema,
            call_in_progress: None,
            id: script.session_id.unwrap_or(spec.session_id),
            steps: script.opening,
            batches: script.batches,
            message: spec.prompt,
            yielded: false,
            holds_host_calls: false,
            in_turn: false,
            answered: false,
            exit: script.exit,
            rendezvous: script.rendezvous,
            started,
            control: Arc::new(Control { mode: spec.mode, features, record, state, changed }),
        }
    }

    fn advance(&mut self, state: &mut ControlState) -> Next {
        if state.aborted {
            state.status.get_or_insert(ExitStatus::Aborted);
        }
        if state.status.is_some() {
            self.call_in_progress = None;
            return Next::End;
        }
        if state.awaited.is_some() {
            return Next::WaitForCommand;
        }
        if self.call_in_progress.is_some() {
            return Next::WaitForCall;
        }
        if let Some((call, Some(answer))) =
            state.asked_by_guard.take_if(|(_, answer)| answer.is_some())
        {
            match answer {
                _ if call.action.is_question() => {
                    self.end_call(call.id, ToolOutput::of_answer(&answer))
                }
                Approval::Allow => {}
                Approval::Deny { reason } if !reason.trim().is_empty() => {
                    self.end_call(call.id, ToolOutput::denied(reason))
                }
                _ => self.end_call(call.id, ToolOutput::denied("The user denied this call.")),
            }
        }
        if self.in_turn
            && let Some(place) =
                state.messages.iter().position(|(_, delivery)| *delivery == Delivery::Steer)
            && let Some((message, _)) = state.messages.remove(place)
        {
            let steer = true;
            return Next::Event(Box::new(EventKind::user_message(message, steer).into()));
        }
        loop {
            if self.at_last_event() && *self.started.borrow() < self.rendezvous {
                return Next::WaitForRendezvous;
            }
            if let Some(call) = self.take_unjudged() {
                self.call_in_progress = Some(Box::pin(self.call_judge.clone().judge(call)));
                return Next::WaitForCall;
            }
            match self.steps.pop_front() {
                Some(Step::Run(call)) => {
                    self.call_in_progress = Some(Box::pin(self.call_judge.clone().run(*call)));
                    return Next::WaitForCall;
                }
                Some(Step::Emit(event)) => return self.emit(*event, state),
                Some(Step::Echo) => {
                    if let Some(message) = self.message.take() {
                        let echo = EventKind::user_message(message, false);
                        return self.emit(echo.into(), state);
                    }
                }
                Some(Step::Stall) => {
                    self.steps.push_front(Step::Stall);
                    return Next::WaitForCommand;
                }
                None if !self.has_later_turns() && self.ends_by_itself() => {
                    let earned =
                        if self.answered { ExitStatus::Completed } else { ExitStatus::Failed };
                    state.status = Some(self.exit.unwrap_or(earned));
                    return Next::End;
                }
                None => {
                    let Some((message, _)) = state.messages.pop_front() else {
                        return Next::WaitForCommand;
                    };
                    self.message = Some(message);
                    self.steps = self.batches.pop_front().unwrap_or_default();
                }
            }
        }
    }

    /// A call that has to be judged before the next step.
    fn take_unjudged(&mut self) -> Option<ToolCall> {
        let event = match self.steps.front() {
            Some(Step::Emit(event)) => &event.kind,
            _ => &EventKind::Other,
        };
        let is_host_call_due = match event {
            EventKind::Init { .. } => false,
            EventKind::Result(_) => true,
            _ => !self.holds_host_calls,
        };
        let place = self.unjudged.iter().position(|call| {
            call_in(event) == Some(&call.id)
                || (is_host_call_due && self.call_judge.host_effect(call).is_some())
        })?;
        Some(self.unjudged.remove(place))
    }

    fn apply(&mut self, outcome: CallOutcome) {
        let (call, clearance) = match outcome {
            CallOutcome::Judged(call, clearance) => (call, clearance),
            CallOutcome::Ended(call, output) => return self.end_call(call.id, output),
        };
        if let Some(effect) = self.call_judge.host_effect(&call) {
            self.holds_host_calls = true;
            self.drop_steps_of(&call.id);
            let started = EventKind::tool_started(call.id.clone(), effect != ToolEffect::Mutating);
            self.steps.push_front(Step::Run(Box::new(call.clone())));
            self.steps.push_front(Step::emit(started));
        }
        let next_event = self.steps.front().and_then(Step::kind);
        let is_scripted = matches!(next_event, Some(EventKind::ApprovalRequest { .. }));
        match clearance {
            Clearance::Run => {}
            Clearance::Deny(reason) => self.end_call(call.id, ToolOutput::denied(reason)),
            Clearance::Ask(reason) => {
                self.control.state.lock().asked_by_guard = Some((call.clone(), None));
                if !is_scripted {
                    let request = EventKind::approval_request_for(call, reason);
                    self.steps.push_front(Step::emit(request));
                }
            }
        }
    }

    /// Puts a result in the place of what the script has the call do.
    fn end_call(&mut self, call_id: CallId, output: ToolOutput) {
        self.holds_host_calls = true;
        self.drop_steps_of(&call_id);
        let result = EventKind::ToolResult { call_id, output };
        self.steps.push_front(Step::emit(result));
    }

    fn drop_steps_of(&mut self, id: &CallId) {
        self.steps.retain(|step| match step {
            Step::Emit(event) => call_in(&event.kind) != Some(id),
            Step::Run(call) => call.id != *id,
            Step::Echo | Step::Stall => true,
        });
    }

    fn has_later_turns(&self) -> bool {
        self.control.mode == SessionMode::Streaming && !self.batches.is_empty()
    }

    fn ends_by_itself(&self) -> bool {
        self.control.mode == SessionMode::SingleShot || self.exit.is_some()
    }

    fn at_last_event(&self) -> bool {
        !self.has_later_turns()
            && matches!(self.steps.front(), Some(Step::Emit(_)))
            && !self.steps.iter().skip(1).any(|step| matches!(step, Step::Emit(_)))
    }

    fn emit(&mut self, mut event: Event, state: &mut ControlState) -> Next {
        self.spending.add(&event.kind);
        match &mut event.kind {
            EventKind::Init { session_id, .. } if session_id.as_str().is_empty() => {
                *session_id = self.id.clone();
                if let Some(id) = event.raw.as_mut().and_then(|raw| raw.get_mut("session_id")) {
                    *id = self.id.as_str().into();
                }
            }
            EventKind::Init { .. } => {}
            EventKind::Result(result) => {
                self.spending.settle(result);
                if let Some(schema) = &self.schema {
                    schema::enforce(schema, result);
                }
                (self.in_turn, self.answered) = (false, !result.is_error);
            }
            EventKind::ApprovalRequest { call, .. } => state.awaited = Some(call.id.clone()),
            EventKind::ReplyComplete(_) | EventKind::ToolResult { .. } => {
                (self.in_turn, self.holds_host_calls) = (true, false);
            }
            EventKind::ToolUse { call } => {
                (self.in_turn, self.holds_host_calls) = (true, true);
                if self.call_judge.host_effect(call).is_some() {
                    call.action = self.call_judge.host_tools.action(call);
                }
                self.unjudged.push(call.clone());
            }
            _ => self.in_turn = true,
        }
        Next::Event(Box::new(event))
    }
}

#[async_trait]
impl AgentSession for MockSession {
    fn session_id(&self) -> &SessionId {
        &self.id
    }

    async fn next_event(&mut self) -> Result<Option<Event>, BackendError> {
        // Yields once for each event, as a real agent would, so that an engine's other sessions get to run.
        if !std::mem::replace(&mut self.yielded, true) {
            tokio::task::yield_now().await;
        }
        let control = Arc::clone(&self.control);
        loop {
            let next = self.advance(&mut control.state.lock());
            match next {
                Next::Event(event) => {
                    self.yielded = false;
                    return Ok(Some(*event));
                }
                Next::End => return Ok(None),
                Next::WaitForCommand => control.changed.notified().await,
                Next::WaitForCall => {
                    let Some(call_in_progress) = &mut self.call_in_progress else { continue };
                    let outcome = tokio::select! {
                        biased;
                        () = control.changed.notified() => continue,
                        outcome = call_in_progress => outcome,
                    };
                    self.call_in_progress = None;
                    self.apply(outcome);
                }
                Next::WaitForRendezvous => tokio::select! {
                    biased;
                    () = control.changed.notified() => {}
                    changed = self.started.changed() => if changed.is_err() {
                        control.state.lock().status = Some(ExitStatus::Failed);
                        return Err(BackendError::Invalid(format!(
                            "the mock was dropped after {} of the {} sessions of a rendezvous had started",
                            *self.started.borrow(),
                            self.rendezvous
                        )));
                    },
                },
            }
        }
    }

    fn control(&self) -> Arc<dyn SessionControl> {
        self.control.clone()
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        self.control.state.lock().status
    }
}

impl Drop for MockSession {
    fn drop(&mut self) {
        self.control.abort();
    }
}

impl Control {
    fn require(&self, feature: Feature) -> Result<(), BackendError> {
        if self.features.has(feature) {
            Ok(())
        } else {
            Err(BackendError::unsupported("mock", feature))
        }
    }

    fn accept(&self, message: UserMessage, delivery: Delivery) -> Result<(), BackendError> {
        if !message.images.is_empty() {
            self.require(Feature::Images)?;
        }
        let mut state = self.state.lock();
        if state.aborted || state.status.is_some() {
            return Err(BackendError::Closed);
        }
        if state.messages.len() >= MAX_WAITING_MESSAGES {
            return Err(BackendError::QueueFull(MAX_WAITING_MESSAGES));
        }
        self.record.lock().messages.push(message.clone());
        state.messages.push_back((message, delivery));
        self.changed.notify_one();
        Ok(())
    }
}

impl SessionControl for Control {
    fn send(&self, message: UserMessage) -> Result<(), BackendError> {
        match self.mode {
            SessionMode::SingleShot => Err(BackendError::Closed),
            SessionMode::Streaming => self.accept(message, Delivery::OwnTurn),
        }
    }

    fn steer(&self, message: UserMessage) -> Result<(), BackendError> {
        self.require(Feature::Steering)?;
        self.accept(message, Delivery::Steer)
    }

    fn approve(&self, call: &CallId, approval: Approval) -> Result<(), BackendError> {
        let mut state = self.state.lock();
        if state.awaited.take_if(|awaited| awaited == call).is_none() {
            return Err(BackendError::Invalid(format!("call {call} is not waiting for approval")));
        }
        if let Some((_, answer)) = &mut state.asked_by_guard {
            *answer = Some(approval.clone());
        }
        self.record.lock().approvals.push((call.clone(), approval));
        self.changed.notify_one();
        Ok(())
    }

    fn abort(&self) {
        self.state.lock().aborted = true;
        self.changed.notify_one();
    }
}
