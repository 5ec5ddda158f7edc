//! Reads a turn's session. Each event is made as durable as it must be before the session is read again.

use std::collections::HashSet;

use moorline_backend::{
    AgentSession, CallActivity, CallId, EventKind, Feature, SessionControl, ToolEffect, TurnResult,
};

use super::{runs_own_tools, tells_of_calls};
use crate::{
    Bound, MessageId, Pause, PauseCode, Record, Rig, driver::Driver, signals::Halt,
    spending::UsageWatch,
};

/// What the driver remembers while it reads one session. None of it is journalled, so a later session starts afresh.
#[derive(Default)]
struct SessionState {
    /// The steering messages that the session has been given.
    offered: HashSet<MessageId>,
    running_with_effects: HashSet<CallId>,
    /// The end of the streamed text, held back while it may be the start of a secret.
    held_text: String,
    is_parked: bool,
    usage_watch: UsageWatch,
}

impl Driver<'_> {
    /// Reads the session until the turn has its result.
    pub(super) async fn read_session(
        &mut self,
        rig: &Rig,
        agent: &mut dyn AgentSession,
    ) -> Result<(), Halt> {
        let (control, mut session) = (agent.control(), SessionState::default());
        let mut opened = false;
        while self.open_turn().is_some_and(|turn| turn.result.is_none()) {
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    signal?;
                    self.signals.read_inbox().await?;
                }
                event = agent.next_event(), if !self.journal.is_full() => match event {
                    Ok(Some(event)) => {
                        opened = true;
                        report_activity(rig, event.activity).await?;
                        if let Some(event) = self.hold_back_secrets(rig, event.kind, &mut session)? {
                            self.record_event(rig, event, &mut session).await?;
                        }
                    }
                    Ok(None) => return Err(Pause::new(PauseCode::Provider, "the agent stopped with no result").into()),
                    Err(error) => return self.on_backend_error(error),
                },
                // Nothing is ready, so readers get to see what there is.
                () = async {}, if self.journal.has_unflushed() => self.journal.flush().await?,
            }
            let is_between_calls = self
                .open_turn()
                .is_some_and(|turn| turn.result.is_none() && turn.open_calls.is_empty());
            if is_between_calls && self.is_told_to_move() {
                return Err(Halt::Move);
            }
            if is_between_calls
                && let Some(reason) = rig.boundary.as_ref().and_then(|it| it.wants_to_stop())
            {
                control.abort();
                return self.commit(EventKind::Result(TurnResult::error(reason))).await;
            }
            // Until its first event, the requests in the ledger are those of an earlier session.
            if opened {
                self.update_place(&mut session).await?;
                self.prepare_for_answers(rig).await?;
                self.deliver_inbox(rig, &*control, &mut session)?;
            }
        }
        Ok(())
    }

    /// A turn that waits for a person lets another task run meanwhile, and queues again once it has an answer.
    async fn update_place(&mut self, session: &mut SessionState) -> Result<(), Halt> {
        if self.waiter.place.is_none() {
            return Ok(());
        }
        let waiting = self.open_turn().map_or(&[][..], |turn| &turn.awaiting_approval);
        let is_parked = !waiting.is_empty()
            && waiting.iter().all(|call| self.signals.inbox.answer_to(call).is_none());
        match (std::mem::replace(&mut session.is_parked, is_parked), is_parked) {
            (false, true) => self.waiter.leave_place(),
            (true, false) => self.signals.unless_halted(self.waiter.take_place()).await?,
            _ => {}
        }
        Ok(())
    }

    /// Holds back the end of streamed text while it may be the start of a secret. The journal masks only a secret that
    /// lies within one record.
    fn hold_back_secrets(
        &mut self,
        rig: &Rig,
        event: EventKind,
        session: &mut SessionState,
    ) -> Result<Option<EventKind>, Halt> {
        let held = &mut session.held_text;
        match event {
            EventKind::TextDelta { text } => {
                held.push_str(&text);
                let text = rig.secrets.release(held);
                return Ok((!text.is_empty()).then_some(EventKind::TextDelta { text }));
            }
            // These end the streamed text. Other events may come in the middle of it.
            EventKind::Text { .. } | EventKind::ReplyComplete(_) | EventKind::Result(_)
                if !held.is_empty() =>
            {
                let text = std::mem::take(held);
                self.journal.append(Record::Agent(EventKind::TextDelta { text }))?;
            }
            EventKind::Retry { .. } => held.clear(),
            _ => {}
        }
        Ok(Some(event))
    }

    /// Passes the inbox's steering messages and answers to the session.
    fn deliver_inbox(
        &mut self,
        rig: &Rig,
        control: &dyn SessionControl,
        session: &mut SessionState,
    ) -> Result<(), Halt> {
        let (inbox, ledger) = (&self.signals.inbox, &self.journal.ledger);
        if rig.backend.features().has(Feature::Steering) {
            for sent in inbox.messages.iter().filter(|sent| sent.steer) {
                if !ledger.taken.contains(&sent.id) && session.offered.insert(sent.id.clone()) {
                    // A message that the session does not take stays in the inbox and gets its own turn.
                    if let Err(error) = control.steer(sent.for_agent()) {
                        tracing::debug!(%error, message = %sent.id, "a message will be queued instead");
                    }
                }
            }
        }
        let waiting = ledger.open_turn.iter().flat_map(|turn| &turn.awaiting_approval);
        let answers: Vec<_> = waiting
            .filter_map(|call| Some((call.id.clone(), inbox.answer_to(call)?.clone())))
            .collect();
        for (call_id, approval) in answers {
            // It fails only if the agent has stopped waiting, which its next events will show.
            if let Err(error) = control.approve(&call_id, approval.clone()) {
                tracing::warn!(%error, call = %call_id, "the agent did not take an answer");
            }
            self.journal.append(Record::Approval { call_id, approval })?;
        }
        Ok(())
    }

    /// Journals an event as durably as it must be before the session is read again, and applies the budgets.
    async fn record_event(
        &mut self,
        rig: &Rig,
        event: EventKind,
        session: &mut SessionState,
    ) -> Result<(), Halt> {
        self.check_usage_is_told(&mut session.usage_watch, &event)?;
        match &event {
            // The turn's own message is already in `turn_started`.
            EventKind::Other | EventKind::UserMessage { steer: false, .. } => Ok(()),
            EventKind::UserMessage { .. } => {
                self.journal.append(Record::Agent(event))?;
                self.check_tokens()
            }
            EventKind::Requesting => match self.is_over_budget().await? {
                true => Err(Halt::BoundReached(Bound::CostBudget)),
                false => self.check_tokens(),
            },
            EventKind::Spent { .. } => {
                self.journal.append(Record::Agent(event))?;
                Ok(self.journal.flush().await?)
            }
            EventKind::Retry { .. } => {
                self.journal.abandon_partial_reply()?;
                Ok(self.journal.append(Record::Agent(event))?)
            }
            EventKind::Init { .. } if runs_own_tools(rig) => self.commit(event).await,
            EventKind::Compaction { .. } => self.commit(event).await,
            EventKind::ApprovalRequest { call, .. } => {
                self.check_budgets(&call.id)?;
                self.commit(event).await
            }
            EventKind::ToolStarted { call_id, repeatable, .. } => {
                self.check_budgets(call_id)?;
                if !repeatable || self.has_effects(rig, call_id) {
                    session.running_with_effects.insert(call_id.clone());
                    self.commit_start(event).await
                } else {
                    self.journal.append(Record::Agent(event))?;
                    Ok(self.journal.flush().await?)
                }
            }
            EventKind::ToolResult { call_id, .. } => {
                crash_point();
                // With its files unsaved the call must not count as done, for they may never reach the next machine.
                if session.running_with_effects.remove(call_id) && !runs_own_tools(rig) {
                    self.snapshot(rig).await?;
                }
                self.commit(event).await?;
                // Read now, so that a message sent during the call is sure to make the next request.
                self.signals.read_inbox().await?;
                self.check_tokens()
            }
            EventKind::Result(result) => {
                let pause = result.trouble.map(|trouble| Pause {
                    resets_at_ms: result.resets_at_ms,
                    ..Pause::new(trouble.into(), &result.text)
                });
                if runs_own_tools(rig) {
                    self.snapshot(rig).await?;
                }
                self.journal.append(Record::Agent(event))?;
                pause.map_or(Ok(()), |pause| Err(pause.into()))
            }
            _ => Ok(self.journal.append(Record::Agent(event))?),
        }
    }

    async fn commit(&mut self, event: EventKind) -> Result<(), Halt> {
        self.journal.append(Record::Agent(event))?;
        Ok(self.journal.commit().await?)
    }

    /// Makes the start of a call durable before it runs, which is what keeps an effect from ever running twice.
    async fn commit_start(&mut self, started: EventKind) -> Result<(), Halt> {
        self.journal.append(Record::Agent(started))?;
        // Lets the crash sweep show that it notices a missing sync.
        #[cfg(feature = "failpoints")]
        if fail::eval("skip_start_sync", |_| ()).is_some() {
            return Ok(self.journal.flush().await?);
        }
        self.journal.commit().await?;
        crash_point();
        Ok(())
    }

    fn has_effects(&self, rig: &Rig, call: &CallId) -> bool {
        let (Some(tools), Some(name)) =
            (&rig.tools, self.open_turn().and_then(|turn| turn.open_calls.get(call)))
        else {
            return true;
        };
        !tools.tools().iter().any(|tool| tool.name == *name && tool.effect == ToolEffect::ReadOnly)
    }

    fn check_budgets(&self, call: &CallId) -> Result<(), Halt> {
        let started = &self.journal.ledger.started_calls;
        if !started.contains(call)
            && self.options.tool_budget.is_some_and(|budget| started.len() as u64 >= budget)
        {
            return Err(Halt::BoundReached(Bound::ToolBudget));
        }
        self.check_tokens()
    }
}

async fn report_activity(rig: &Rig, activity: Option<CallActivity>) -> Result<(), Pause> {
    match (&rig.boundary, activity) {
        (Some(boundary), Some(activity)) if tells_of_calls(rig) => {
            Ok(boundary.on_call(&activity).await?)
        }
        _ => Ok(()),
    }
}

/// Where the crash sweep kills the process: just before a call runs, and just after.
fn crash_point() {
    #[cfg(feature = "failpoints")]
    fail::fail_point!("crash");
}
