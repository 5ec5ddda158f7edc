//! Follows each call through a turn: announced, judged, perhaps approved, started and finished.

mod carried;

use std::{collections::VecDeque, mem, path::Path};

use moorline_backend::{
    Action, Approval, CallId, Clearance, Event, EventKind, ToolCall, ToolOutput,
    Verdict as GuardVerdict,
};
use serde_json::Value;
use tracing::{Span, debug, info_span};

pub(super) use self::carried::CarriedCallCounts;
use super::{DriverAction, Turn, push};
use crate::{
    activity::StartSignal,
    dialect::{Effect, Verdict},
    policy::Policy,
};

/// How many finished calls are kept for an agent that says afterwards that they ran.
const MAX_FINISHED: usize = 16;

pub(super) struct OpenCall {
    /// The agent's own id for it. `None` for a call that waited for approval when its session ended, until the model
    /// makes it again.
    agents_id: Option<CallId>,
    call: ToolCall,
    effect: Effect,
    started: bool,
    refused: bool,
    has_asked: bool,
    /// The agent has said that it ran, though its result may be yet to come.
    has_run: bool,
    batch: Option<u64>,
    doubt: Option<String>,
    request: Option<ApprovalWait>,
    /// Lasts from the agent's announcing the call to its result.
    span: Span,
}

/// A request for a person's approval.
struct ApprovalWait {
    shown: ToolCall,
    /// Set while the agent waits.
    ticket: Option<Value>,
    answer: Option<Approval>,
}

impl ApprovalWait {
    fn is_for(&self, call: &ToolCall) -> bool {
        match (&self.shown.action, &call.action) {
            (Action::Run { .. } | Action::Ask { .. }, action) => self.shown.action == *action,
            _ => self.shown == *call,
        }
    }
}

/// A call that is over.
pub(crate) struct EndedCall {
    pub(crate) call: ToolCall,
    pub(crate) output: ToolOutput,
    pub(crate) effect: Effect,
    pub(crate) has_run: bool,
    pub(crate) has_asked: bool,
}

impl OpenCall {
    fn new(call: ToolCall) -> Self {
        let span = info_span!("call", id = %call.id, tool = call.name);
        Self {
            agents_id: None,
            call,
            effect: Effect::Unknown,
            started: false,
            refused: false,
            has_asked: false,
            has_run: false,
            batch: None,
            doubt: None,
            request: None,
            span,
        }
    }
}

impl Turn {
    /// The position of the open call that the agent knows by this id.
    pub(super) fn find(&self, agents_id: &CallId) -> Option<usize> {
        self.calls.iter().position(|open| open.agents_id.as_ref() == Some(agents_id))
    }

    /// The position of the open call that has this id in our events.
    fn find_ours(&self, id: &CallId) -> Option<usize> {
        self.calls.iter().position(|open| open.call.id == *id)
    }

    /// The calls that wait for a person.
    pub(crate) fn unanswered(&self) -> impl Iterator<Item = &CallId> {
        let requests = self.calls.iter().filter_map(|open| open.request.as_ref());
        requests.filter(|request| request.answer.is_none()).map(|request| &request.shown.id)
    }

    /// `unique` gives a call an id that is new to the conversation.
    pub(super) fn announce(
        &mut self,
        (mut call, effect): (ToolCall, Effect),
        unique: impl FnOnce(&CallId) -> CallId,
        policy: Policy,
        events: &mut VecDeque<Event>,
    ) {
        let (agents_id, action) = (call.id.clone(), call.action.clone());
        self.reply.flush(events);
        self.reply.has_calls = true;
        let place =
            self.calls.iter().position(|open| open.is_made_again_by(&call)).unwrap_or_else(|| {
                call.id = unique(&call.id);
                events.push_back(EventKind::ToolUse { call: call.clone() }.into());
                self.calls.push(OpenCall::new(call));
                self.calls.len() - 1
            });
        let open = &mut self.calls[place];
        // A carried command may come again in another folder.
        (open.agents_id, open.effect, open.call.action) = (Some(agents_id.clone()), effect, action);
        open.refused = matches!(policy.verdict(effect), Verdict::Deny(_));
        debug!(parent: &open.span, ?effect, open.refused, "the agent makes a call");
        if effect != Effect::Read {
            self.activities.announce(agents_id);
        }
    }

    /// What is judged must be what will run, and the agent may have changed a call, or learnt more of it, since it was
    /// announced.
    pub(super) fn correct(&mut self, call: ToolCall, folder: &Path) {
        let Some(open) = self.find(&call.id).map(|place| &mut self.calls[place]) else { return };
        // A call whose action has only now become known must be judged again, even if it was permitted before.
        let is_known_now = open.call.action == Action::Other && call.action != Action::Other;
        if is_known_now || (!open.has_asked && !open.started) {
            (open.call.arguments, open.call.action) = (call.arguments, call.action.within(folder));
            open.has_asked = false;
        }
    }

    pub(super) fn doubt(&mut self, agents_id: &CallId, reason: String) {
        if let Some(place) = self.find(agents_id) {
            self.calls[place].doubt = Some(reason);
        }
    }

    pub(super) fn put_in_batch(&mut self, agents_id: &CallId, batch: u64) {
        if let Some(place) = self.find(agents_id) {
            self.calls[place].batch = Some(batch);
        }
    }

    /// Whether a call of this one's batch waits for a person.
    fn is_held(&self, place: usize) -> bool {
        let batch = self.calls[place].batch;
        let waits = |open: &OpenCall| open.request.as_ref().is_some_and(|it| it.ticket.is_some());
        batch.is_some() && self.calls.iter().any(|open| open.batch == batch && waits(open))
    }

    /// Marks the permitted calls of a batch as stopped while one of the batch waits for a person, and as running again
    /// afterwards. The agent begins none of them meanwhile.
    fn hold_or_release_batches(&mut self, events: &mut VecDeque<Event>) {
        for place in 0..self.calls.len() {
            let open = &self.calls[place];
            if let Some(id) =
                open.agents_id.as_ref().filter(|_| open.started && open.batch.is_some())
            {
                let activity = match self.is_held(place) {
                    true => self.activities.park(id),
                    false => self.activities.start(id, StartSignal::Permitted),
                };
                push(events, None, activity);
            }
        }
    }

    /// The agent asks whether a call may run.
    pub(super) fn ask(
        &mut self,
        agents_id: &CallId,
        ticket: Value,
        policy: Policy,
        events: &mut VecDeque<Event>,
    ) -> DriverAction {
        let Some(place) = self.find(agents_id) else {
            return DriverAction::deny(ticket, "The call was never announced.");
        };
        self.commit_calls(events);
        self.stop_those_that_ran(events);
        let open = &mut self.calls[place];
        if let Verdict::Deny(reason) = policy.verdict(open.effect) {
            return DriverAction::deny(ticket, reason);
        }
        // Codex asks in our hook, and then in its protocol.
        if mem::replace(&mut open.has_asked, true) && open.started {
            return DriverAction::Answer { ticket, approval: Approval::Allow };
        }
        let call = open.call.clone();
        if let Some(reason) = self.turn_back_if_moved(place) {
            return DriverAction::deny(ticket, &reason);
        }
        match self.hold_for_carried(place, events) {
            Some(denial) => self.settle(place, ticket, denial, events),
            None => DriverAction::Judge { call, ticket },
        }
    }

    /// Takes the guard's verdict on a call, which is to run as `shown`.
    pub(super) fn rule(
        &mut self,
        (shown, verdict): (ToolCall, GuardVerdict),
        ticket: Value,
        policy: Policy,
        events: &mut VecDeque<Event>,
    ) -> Option<DriverAction> {
        let place = self.find_ours(&shown.id)?;
        let open = &mut self.calls[place];
        let verdict = verdict.and(open.doubt.take().map(GuardVerdict::Doubt).unwrap_or_default());
        let earlier = open.request.take().filter(|request| request.is_for(&shown));
        let approval = match (
            verdict.on(&shown.action, policy.approval, open.effect != Effect::Read),
            earlier,
        ) {
            (Clearance::Deny(reason), _) => Approval::Deny { reason },
            (_, Some(ApprovalWait { answer: Some(answer), .. })) => answer,
            (_, Some(request)) => {
                open.request = Some(ApprovalWait { ticket: Some(ticket), ..request });
                self.hold_or_release_batches(events);
                return None;
            }
            (Clearance::Run, None) => Approval::Allow,
            (Clearance::Ask(reason), None) => {
                let parked = open.agents_id.as_ref().and_then(|id| self.activities.park(id));
                let request = EventKind::approval_request_for(shown.clone(), reason);
                let action = DriverAction::Ask(shown.id.clone());
                open.request = Some(ApprovalWait { shown, ticket: Some(ticket), answer: None });
                self.hold_or_release_batches(events);
                push(events, Some(request), parked);
                return Some(action);
            }
        };
        Some(self.settle(place, ticket, approval, events))
    }

    /// Takes a person's answer. It is kept if the model has yet to make the call again.
    pub(super) fn answer(
        &mut self,
        id: &CallId,
        approval: Approval,
        events: &mut VecDeque<Event>,
    ) -> Option<DriverAction> {
        let place = self.find_ours(id)?;
        let request = self.calls[place].request.as_mut()?;
        request.answer = Some(approval.clone());
        let ticket = request.ticket.take()?;
        Some(self.settle(place, ticket, approval, events))
    }

    fn settle(
        &mut self,
        place: usize,
        ticket: Value,
        approval: Approval,
        events: &mut VecDeque<Event>,
    ) -> DriverAction {
        if self.calls[place].call.action.is_question() {
            // Its result is the answer, whatever words the agent then puts around that.
            self.finish(place, ToolOutput::of_answer(&approval), events);
        } else {
            self.calls[place].refused = approval != Approval::Allow;
            self.start(place, StartSignal::Permitted, events);
        }
        self.hold_or_release_batches(events);
        DriverAction::Answer { ticket, approval }
    }

    /// Reports a call as started, once. A question is never started, and a refused call only if its result shows that
    /// it ran anyway.
    pub(super) fn start(&mut self, place: usize, start: StartSignal, events: &mut VecDeque<Event>) {
        self.commit_calls(events);
        let is_held = self.is_held(place);
        let open = &mut self.calls[place];
        if open.call.action.is_question()
            || (open.refused && !matches!(start, StartSignal::Implied))
        {
            return;
        }
        let (call_id, repeatable) = (open.call.id.clone(), open.effect == Effect::Read);
        let is_news = !mem::replace(&mut open.started, true);
        let kind = is_news.then(|| EventKind::tool_started(call_id, repeatable));
        let running = open.agents_id.as_ref().filter(|_| !is_held);
        push(events, kind, running.and_then(|id| self.activities.start(id, start)));
    }

    pub(super) fn finish(
        &mut self,
        place: usize,
        mut output: ToolOutput,
        events: &mut VecDeque<Event>,
    ) -> EndedCall {
        self.commit_calls(events);
        let open = &self.calls[place];
        // An agent reports a call to a tool that we took away as an ordinary error, but it is a denial.
        output.denied |= output.is_error && open.refused;
        // One that fails with no start may have had bad arguments.
        let has_run = !output.denied && (open.started || !output.is_error);
        if !output.denied && !output.interrupted && open.agents_id.is_some() {
            self.start(place, StartSignal::Implied, events);
        }
        let OpenCall { call, agents_id, span, effect, has_asked, .. } = self.calls.remove(place);
        let ToolOutput { is_error, denied, interrupted, .. } = output;
        debug!(parent: &span, is_error, denied, interrupted, "the call has ended");
        let result = EventKind::ToolResult { call_id: call.id.clone(), output: output.clone() };
        push(events, Some(result), agents_id.as_ref().and_then(|id| self.activities.finish(id)));
        if let Some(agents_id) = agents_id.filter(|_| self.follows_up) {
            self.finished.push_front((agents_id, call.clone(), output.clone()));
            self.finished.truncate(MAX_FINISHED);
        }
        EndedCall { call, output, effect, has_run, has_asked }
    }

    /// Gives each call that is still open its result, since the turn is over.
    pub(super) fn finish_all(&mut self, events: &mut VecDeque<Event>) {
        while let Some(open) = self.calls.first() {
            let output = match open.is_carried() {
                true => self.give_up(0),
                false => ToolOutput::interrupted(),
            };
            self.finish(0, output, events);
        }
    }

    /// Gemini CLI gives a reply's results only once all its calls are over, which may take as long as a person does to
    /// approve one. A call alone lasts until its result, so that what the agent's own hooks then do is part of it.
    fn stop_those_that_ran(&mut self, events: &mut VecDeque<Event>) {
        for open in self.calls.iter().filter(|open| open.has_run) {
            push(
                events,
                None,
                open.agents_id.as_ref().and_then(|id| self.activities.finish_now(id)),
            );
        }
    }

    /// The call that the agent says has run, and what came of it.
    pub(super) fn ran(
        &mut self,
        agents_id: &CallId,
        output: ToolOutput,
        events: &mut VecDeque<Event>,
    ) -> Option<(ToolCall, ToolOutput)> {
        if let Some(place) = self.find(agents_id) {
            self.calls[place].has_run = true;
        }
        if self.calls.iter().any(|open| open.has_asked && !open.has_run) {
            self.stop_those_that_ran(events);
        }
        let finished = self.finished.iter().find(|(id, ..)| id == agents_id);
        let open = self.find(agents_id).map(|place| (self.calls[place].call.clone(), output));
        open.or_else(|| finished.map(|(_, call, output)| (call.clone(), output.clone())))
    }
}
