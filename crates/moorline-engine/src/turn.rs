//! One turn, as one session. Each event is as durable as it must be before the session is polled again.

use std::{collections::HashSet, sync::Arc};

use moorline_backend::{
    AgentSession, BackendError, CallActivity, CallId, EventKind, Feature, History, SessionControl,
    SessionSpec, SystemPrompt, ToolCall, ToolEffect, TurnEnd, TurnOpening, TurnOutcome, TurnReport,
    TurnResult, TurnStart, Verdict,
};

use serde_json::Value;
use tracing::Instrument;

use crate::{
    Bound, MessageId, Pause, PauseCode, Record, Rig,
    driver::{Driver, Work},
    ledger::OpenTurn,
    signals::Halt,
};

/// What this session has been through, which a later one starts afresh.
#[derive(Default)]
struct Session {
    offered: HashSet<MessageId>,
    running_with_effects: HashSet<CallId>,
    /// The end of the streamed text, held back while it may be the start of a secret.
    held_text: String,
    is_parked: bool,
    metering: crate::spending::Metering,
}

impl Driver<'_> {
    pub(crate) async fn run_turn(&mut self, work: Work) -> Result<(), Halt> {
        let number = self.journal.ledger.turns + u32::from(matches!(work, Work::Fresh(_)));
        self.run_numbered_turn(number, work).instrument(tracing::info_span!("turn", number)).await
    }

    async fn run_numbered_turn(&mut self, number: u32, work: Work) -> Result<(), Halt> {
        if self.open_turn().is_some_and(|turn| turn.result.is_some()) {
            // An answer that was paid for is kept, even if the task has been told to stop since.
            let rig = self.rig(self.signals.check().is_ok()).await?;
            if self.options.check.is_some() && self.signals.check().is_ok() {
                // What the check changes is the turn's work too.
                self.announce(&rig, number, &Work::Resume).await?;
            }
            return self.end_turn(&rig, number).await;
        }
        if let Err(halt) = self.may_go_on().await {
            // A turn that a crash left open still needs its closing checkpoint, if the workspace is to be had.
            if matches!(work, Work::Resume) {
                match self.rig(false).await {
                    Ok(rig) => self.stop_turn(&rig, number, &halt).await,
                    Err(why) => tracing::warn!(?why, "the turn gets no closing checkpoint"),
                }
            }
            return Err(halt);
        }
        let rig = self.rig(true).await?;
        self.load_conversation(&rig).await?;
        self.prepare_for(&rig, &work).await?;
        match self.open_and_run(&rig, number, work).await {
            Ok(()) => self.end_turn(&rig, number).await,
            Err(halt) => {
                self.stop_turn(&rig, number, &halt).await;
                Err(halt)
            }
        }
    }

    async fn may_go_on(&mut self) -> Result<(), Halt> {
        self.signals.check()?;
        self.check_tokens()?;
        let is_spent = self.is_over_budget().await?;
        let is_answered = self.open_turn().is_some_and(|turn| turn.answered);
        if is_spent && !is_answered { Err(Halt::Trip(Bound::CostBudget)) } else { Ok(()) }
    }

    async fn prepare_for(&mut self, rig: &Rig, work: &Work) -> Result<(), Halt> {
        if let Work::Fresh(message) = work
            && message.id.is_some()
            && let Some(letter) = self.signals.mailbox.letters.front()
        {
            self.prepare(rig, letter.annotations.clone()).await?;
        }
        Ok(())
    }

    async fn prepare_for_answers(&mut self, rig: &Rig) -> Result<(), Halt> {
        while let Some(annotations) = self.signals.mailbox.unprepared.pop_front() {
            self.prepare(rig, annotations).await?;
        }
        Ok(())
    }

    /// Fetches what came with a message or an answer, before the agent hears of it.
    async fn prepare(&mut self, rig: &Rig, annotations: Value) -> Result<(), Halt> {
        let Some(preparation) = &self.waiter.preparation else { return Ok(()) };
        self.signals.guard(preparation.before_message(self.task, &annotations)).await??;
        if let Some(folder) = &rig.folder {
            let preparing = preparation.in_private_folder(self.task, folder, Some(&annotations));
            self.signals.guard(preparing).await??;
        }
        Ok(())
    }

    fn history(&self) -> History {
        self.journal.conversation.as_ref().map(|said| said.history.clone()).unwrap_or_default()
    }

    fn open_turn(&self) -> Option<&OpenTurn> {
        self.journal.ledger.open_turn.as_ref()
    }

    async fn open_and_run(&mut self, rig: &Rig, number: u32, work: Work) -> Result<(), Halt> {
        self.journal.abandon_partial_reply()?;
        if acts_unpolled(rig) {
            self.await_answers().await?;
        }
        self.prepare_for_answers(rig).await?;
        let opening = self.announce(rig, number, &work).await?;
        self.journal.note(&opening.notices)?;
        let mut spec = self.spec(rig);
        spec.process_log.clone_from(&opening.process_log);
        if let Work::Fresh(message) = work {
            let TurnOpening { context, blocked, .. } = opening;
            let is_blocked = blocked.is_some();
            self.snapshot(rig).await?;
            self.journal.append(Record::TurnStarted { turn: number, message, context, blocked })?;
            if is_blocked {
                return Ok(());
            }
            if let Some([EventKind::UserMessage { message, .. }, ..]) = self.history().open_turn() {
                spec.prompt = Some(message.clone());
            }
        }
        if acts_unpolled(rig) {
            self.journal.commit().await?;
        }
        let mut session = match self.signals.guard(rig.backend.start(spec)).await? {
            Ok(session) => session,
            Err(error) => return self.session_broke(error),
        };
        let pumped = self.pump(rig, &mut *session).await;
        if pumped.is_ok() {
            // An agent may still be saving its transcript. Whatever interrupts that, the turn has its result.
            let ending = async {
                while session.next_event().await?.is_some() {}
                Ok::<_, BackendError>(())
            };
            match self.signals.guard(ending).await {
                Ok(Ok(())) => {}
                cut_short => tracing::debug!(?cut_short, "the session did not end by itself"),
            }
        }
        // A driver that lost its lock has no time for a graceful stop.
        if !matches!(pumped, Err(Halt::Lost)) {
            session.abort().await;
        }
        pumped
    }

    async fn announce(&mut self, rig: &Rig, number: u32, work: &Work) -> Result<TurnOpening, Halt> {
        let Some(boundary) = &rig.boundary else { return Ok(TurnOpening::default()) };
        let history = self.history();
        let prompt = match (work, history.open_turn()) {
            (Work::Fresh(message), _) | (_, Some([EventKind::UserMessage { message, .. }, ..])) => {
                &message.text[..]
            }
            _ => "",
        };
        let mut start = TurnStart::new(number, prompt);
        start.model = self.options.model.clone().or(rig.model.clone());
        start.message_count =
            self.journal.conversation.as_ref().map_or(0, |said| said.message_count);
        start.resumed = matches!(work, Work::Resume);
        start.tells_of_calls = tells_of_calls(rig);
        start.always_approve = Some(self.options.approve == moorline_backend::ApprovalMode::Always);
        Ok(self.signals.guard(boundary.before_turn(&start)).await?.map_err(Pause::from)?)
    }

    fn spec(&self, rig: &Rig) -> SessionSpec {
        let options = &self.options;
        let folder = rig.folder.clone().unwrap_or_else(|| self.workspace());
        let mut spec = SessionSpec::new(self.task.id.to_string(), folder);
        spec.history = self.history();
        spec.model = options.model.clone().or(rig.model.clone());
        spec.effort = options.effort.clone();
        spec.system_prompt =
            with_instructions(options.system_prompt.clone(), rig.instructions.as_deref());
        spec.capability = options.capability.unwrap_or_default();
        spec.approval = options.approve;
        spec.output_schema = options.output_schema.clone();
        spec.env = rig.env.clone();
        spec.tools = rig.tools.clone();
        spec.guard = rig.guard.clone();
        if options.tool_budget.is_some()
            && acts_unpolled(rig)
            && rig.backend.features().has(Feature::Guard)
        {
            // With any guard, an agent is made to wait before its calls.
            spec.guard.get_or_insert_with(|| Arc::new(|_: &ToolCall| Verdict::Pass));
        }
        spec.added_tools = rig.added_tools.clone();
        spec.questions = options.questions;
        spec.metered = self.has_budget();
        let runs_tools = rig.tools.is_some() || (rig.added_tools.is_some() && !acts_unpolled(rig));
        spec.sequential_tools = runs_tools && options.tool_budget.is_some();
        spec
    }

    /// A spec that can never work fails the turn; anything else may be mended.
    fn session_broke(&mut self, error: BackendError) -> Result<(), Halt> {
        match error {
            BackendError::Unavailable { trouble, message, .. } => {
                Err(Pause::new(trouble.into(), message).into())
            }
            error => Ok(self
                .journal
                .append(Record::Agent(EventKind::Result(TurnResult::error(error.to_string()))))?),
        }
    }

    /// Reads the session until the turn has its result.
    async fn pump(&mut self, rig: &Rig, agent: &mut dyn AgentSession) -> Result<(), Halt> {
        let (control, mut session) = (agent.control(), Session::default());
        let mut opened = false;
        while self.open_turn().is_some_and(|turn| turn.result.is_none()) {
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    signal?;
                    self.signals.read_mail().await?;
                }
                event = agent.next_event(), if !self.journal.is_full() => match event {
                    Ok(Some(event)) => {
                        opened = true;
                        pass_on(rig, event.activity).await?;
                        if let Some(event) = self.hold_back_secrets(rig, event.kind, &mut session)? {
                            self.record(rig, event, &mut session).await?;
                        }
                    }
                    Ok(None) => return Err(Pause::new(PauseCode::Provider, "the agent stopped with no result").into()),
                    Err(error) => return self.session_broke(error),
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
                self.mind_place(&mut session).await?;
                self.prepare_for_answers(rig).await?;
                self.deliver_mail(rig, &*control, &mut session)?;
            }
        }
        Ok(())
    }

    /// A turn that waits for a person lets another task run meanwhile, and queues again once it has an answer.
    async fn mind_place(&mut self, session: &mut Session) -> Result<(), Halt> {
        if self.waiter.place.is_none() {
            return Ok(());
        }
        let waiting = self.open_turn().map_or(&[][..], |turn| &turn.awaiting_approval);
        let is_parked = !waiting.is_empty()
            && waiting.iter().all(|call| self.signals.mailbox.answer_to(call).is_none());
        match (std::mem::replace(&mut session.is_parked, is_parked), is_parked) {
            (false, true) => self.waiter.leave_place(),
            (true, false) => self.signals.guard(self.waiter.take_place()).await?,
            _ => {}
        }
        Ok(())
    }

    /// The journal masks a secret within one record, but a stream may split one between two.
    fn hold_back_secrets(
        &mut self,
        rig: &Rig,
        event: EventKind,
        session: &mut Session,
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

    fn deliver_mail(
        &mut self,
        rig: &Rig,
        control: &dyn SessionControl,
        session: &mut Session,
    ) -> Result<(), Halt> {
        let (mailbox, ledger) = (&self.signals.mailbox, &self.journal.ledger);
        if rig.backend.features().has(Feature::Steering) {
            for letter in mailbox.letters.iter().filter(|letter| letter.steer) {
                if !ledger.taken.contains(&letter.id) && session.offered.insert(letter.id.clone()) {
                    // A message that the session does not take stays in the inbox and gets its own turn.
                    if let Err(error) = control.steer(letter.for_agent()) {
                        tracing::debug!(%error, message = %letter.id, "a message will be queued instead");
                    }
                }
            }
        }
        let waiting = ledger.open_turn.iter().flat_map(|turn| &turn.awaiting_approval);
        let answers: Vec<_> = waiting
            .filter_map(|call| Some((call.id.clone(), mailbox.answer_to(call)?.clone())))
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

    async fn record(
        &mut self,
        rig: &Rig,
        event: EventKind,
        session: &mut Session,
    ) -> Result<(), Halt> {
        self.mind_metering(&mut session.metering, &event)?;
        match &event {
            // The turn's own message is already in `turn_started`.
            EventKind::Other | EventKind::UserMessage { steer: false, .. } => Ok(()),
            EventKind::UserMessage { .. } => {
                self.journal.append(Record::Agent(event))?;
                self.check_tokens()
            }
            EventKind::Requesting => match self.is_over_budget().await? {
                true => Err(Halt::Trip(Bound::CostBudget)),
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
            EventKind::Init { .. } if acts_unpolled(rig) => self.commit(event).await,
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
                if session.running_with_effects.remove(call_id) && !acts_unpolled(rig) {
                    self.snapshot(rig).await?;
                }
                self.commit(event).await?;
                // Read now, so that a message sent during the call is sure to make the next request.
                self.signals.read_mail().await?;
                self.check_tokens()
            }
            EventKind::Result(result) => {
                let pause = result.trouble.map(|trouble| Pause {
                    resets_at_ms: result.resets_at_ms,
                    ..Pause::new(trouble.into(), &result.text)
                });
                if acts_unpolled(rig) {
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

    /// The sync that keeps an effect from ever running twice.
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
            return Err(Halt::Trip(Bound::ToolBudget));
        }
        self.check_tokens()
    }

    fn check_tokens(&self) -> Result<(), Halt> {
        let spent = self
            .options
            .token_budget
            .is_some_and(|budget| self.journal.ledger.spend().usage.total() >= budget);
        let answered = self.open_turn().is_some_and(|turn| turn.answered);
        if spent && !answered { Err(Halt::Trip(Bound::TokenBudget)) } else { Ok(()) }
    }

    /// Appends without flushing, so that the name is committed with the record that follows.
    async fn snapshot(&mut self, rig: &Rig) -> Result<(), Halt> {
        if let Some(snapshots) = &rig.snapshots
            && let Some(name) = snapshots.capture().await?
        {
            self.journal.append(Record::Snapshot { name })?;
        }
        Ok(())
    }

    async fn report(
        &mut self,
        rig: &Rig,
        number: u32,
        outcome: TurnOutcome,
    ) -> Result<TurnReport, Halt> {
        let Some(boundary) = &rig.boundary else { return Ok(TurnReport::default()) };
        // The workspace may be slow, so the journal goes first; but it is told even if the journal cannot be written.
        let flushed = self.journal.flush().await;
        let report =
            boundary.after_turn(&TurnEnd::new(number, outcome)).await.map_err(Pause::from)?;
        flushed?;
        self.snapshot(rig).await?;
        Ok(report)
    }

    async fn end_turn(&mut self, rig: &Rig, number: u32) -> Result<(), Halt> {
        let turn = self.open_turn();
        let failed =
            turn.and_then(|turn| turn.result.as_ref()).is_none_or(|result| result.is_error);
        let has_waiters = turn.is_some_and(|turn| !turn.messages.is_empty());
        let objection = match failed {
            true => None,
            false => match self.check_answer(rig, number).await {
                Ok(objection) => objection,
                Err(halt) => {
                    self.stop_turn(rig, number, &halt).await;
                    return Err(halt);
                }
            },
        };
        let mut report = self
            .report(rig, number, if failed { TurnOutcome::Failed } else { TurnOutcome::Completed })
            .await?;
        report.go_on =
            objection.into_iter().chain(report.go_on).reduce(|check, hook| check + "\n\n" + &hook);
        self.journal.append(Record::TurnEnded { turn: number, report })?;
        // Otherwise nobody is told anything before the next commit.
        if has_waiters {
            self.journal.commit().await?;
        }
        Ok(())
    }

    /// The halt stands whether or not this works.
    async fn stop_turn(&mut self, rig: &Rig, number: u32, halt: &Halt) {
        let Some((category, context)) = why_stopped(halt) else { return };
        let mut rig = rig.clone();
        // A turn that will be resumed goes on from the files of its last committed call.
        if matches!(halt, Halt::Detach | Halt::Move | Halt::Newer(_) | Halt::Pause(_))
            && !acts_unpolled(&rig)
        {
            rig.snapshots = None;
        }
        let outcome = TurnOutcome::Cancelled { category: category.clone(), context };
        let recorded = self.report(&rig, number, outcome).await.and_then(|report| {
            Ok(self.journal.append(Record::TurnStopped { turn: number, category, report })?)
        });
        if let Err(why) = recorded {
            tracing::warn!(?why, "cannot record that the turn stopped");
        }
    }
}

/// A [category](TurnOutcome::Cancelled) and more detail; `None` if the driver may no longer write.
fn why_stopped(halt: &Halt) -> Option<(String, Option<String>)> {
    Some(match halt {
        Halt::Lost => return None,
        Halt::Detach | Halt::Move | Halt::Newer(_) => ("detached".to_owned(), None),
        Halt::Pause(pause) => ("paused".to_owned(), Some(pause.error.clone())),
        Halt::Cancel => ("user".to_owned(), None),
        Halt::Trip(bound) => (bound.to_string(), None),
    })
}

/// Whether the agent runs its own tools, and so does not wait for the journal.
fn acts_unpolled(rig: &Rig) -> bool {
    !rig.backend.features().has(Feature::HostTools)
}

fn tells_of_calls(rig: &Rig) -> bool {
    rig.backend.tells_of_calls()
        && rig.boundary.as_ref().is_some_and(|boundary| boundary.follows_calls())
}

async fn pass_on(rig: &Rig, activity: Option<CallActivity>) -> Result<(), Pause> {
    match (&rig.boundary, activity) {
        (Some(boundary), Some(activity)) if tells_of_calls(rig) => {
            Ok(boundary.on_call(&activity).await?)
        }
        _ => Ok(()),
    }
}

fn with_instructions(
    prompt: Option<SystemPrompt>,
    instructions: Option<&str>,
) -> Option<SystemPrompt> {
    let Some(instructions) = instructions else { return prompt };
    Some(match prompt {
        None => SystemPrompt::Append(instructions.to_owned()),
        Some(SystemPrompt::Append(text)) => {
            SystemPrompt::Append(format!("{instructions}\n\n{text}"))
        }
        Some(SystemPrompt::Replace(text)) => {
            SystemPrompt::Replace(format!("{text}\n\n{instructions}"))
        }
    })
}

/// Where the crash sweep kills the process: just before a call runs, and just after.
fn crash_point() {
    #[cfg(feature = "failpoints")]
    fail::fail_point!("crash");
}
