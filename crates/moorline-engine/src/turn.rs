//! One turn, as one session. Each event is as durable as it must be before the session is polled again.

use std::collections::HashSet;

use moorline_backend::{
    AgentSession, BackendError, CallId, EventKind, Feature, Secrets, SessionControl, SessionSpec,
    SystemPrompt, ToolEffect, TurnEnd, TurnOpening, TurnOutcome, TurnReport, TurnResult, TurnStart,
};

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
}

impl Driver<'_> {
    pub(crate) async fn run_turn(&mut self, work: Work) -> Result<(), Halt> {
        let number = self.journal.ledger.turns + u32::from(matches!(work, Work::Fresh(_)));
        if self.open_turn().is_some_and(|turn| turn.result.is_some()) {
            let rig = self.rig(true).await?;
            return self.end_turn(&rig, number).await;
        }
        if let Err(halt) = self.signals.check().and_then(|()| self.check_tokens()) {
            // A turn that a crash left open still needs its closing checkpoint, if the workspace is to be had.
            if matches!(work, Work::Resume)
                && let Ok(rig) = self.rig(false).await
            {
                self.stop_turn(&rig, number, &halt).await;
            }
            return Err(halt);
        }
        let rig = self.rig(true).await?;
        match self.open_and_run(&rig, number, work).await {
            Ok(()) => self.end_turn(&rig, number).await,
            Err(halt) => {
                self.stop_turn(&rig, number, &halt).await;
                Err(halt)
            }
        }
    }

    fn open_turn(&self) -> Option<&OpenTurn> {
        self.journal.ledger.open_turn.as_ref()
    }

    async fn open_and_run(&mut self, rig: &Rig, number: u32, work: Work) -> Result<(), Halt> {
        self.journal.abandon_partial_reply()?;
        let opening = self.announce(rig, number, &work).await?;
        self.journal.note(&opening.notices)?;
        let mut spec = self.spec(rig);
        if let Work::Fresh(message) = work {
            let TurnOpening { context, blocked, .. } = opening;
            let is_blocked = blocked.is_some();
            self.snapshot(rig).await?;
            self.journal.append(Record::TurnStarted { turn: number, message, context, blocked })?;
            if is_blocked {
                return Ok(());
            }
            if let Some(EventKind::UserMessage { message, .. }) =
                self.journal.history.events().last()
            {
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
            let _ = self
                .signals
                .guard(async { while let Ok(Some(_)) = session.next_event().await {} })
                .await;
        }
        // A driver that lost its lock has no time for a graceful stop.
        if !matches!(pumped, Err(Halt::Lost)) {
            session.abort().await;
        }
        pumped
    }

    async fn announce(&mut self, rig: &Rig, number: u32, work: &Work) -> Result<TurnOpening, Halt> {
        let Some(boundary) = &rig.boundary else { return Ok(TurnOpening::default()) };
        let prompt = match (work, self.journal.history.open_turn()) {
            (Work::Fresh(message), _) | (_, Some([EventKind::UserMessage { message, .. }, ..])) => {
                &message.text[..]
            }
            _ => "",
        };
        let is_message = |event: &&EventKind| {
            matches!(event, EventKind::UserMessage { .. } | EventKind::ReplyComplete(_))
        };
        let mut start = TurnStart::new(number, prompt);
        start.model = self.task.options.model.clone().or(rig.model.clone());
        start.message_count = self.journal.history.events().iter().filter(is_message).count();
        start.resumed = matches!(work, Work::Resume);
        start.always_approve =
            Some(self.task.options.approve == moorline_backend::ApprovalMode::Always);
        Ok(self.signals.guard(boundary.before_turn(&start)).await?.map_err(Pause::from)?)
    }

    fn spec(&self, rig: &Rig) -> SessionSpec {
        let options = &self.task.options;
        let mut spec = SessionSpec::new(self.task.id.to_string(), self.workspace());
        spec.history = self.journal.history.clone();
        spec.model = options.model.clone().or(rig.model.clone());
        spec.effort = options.effort.clone();
        spec.system_prompt =
            with_instructions(options.system_prompt.clone(), rig.instructions.as_deref());
        spec.capability = self.task.capability();
        spec.approval = options.approve;
        spec.output_schema = options.output_schema.clone();
        spec.env = rig.env.clone();
        spec.tools = rig.tools.clone();
        spec.sequential_tools = rig.tools.is_some() && options.tool_budget.is_some();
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
                        self.record(rig, event.kind, &mut session).await?;
                    }
                    Ok(None) => return Err(Pause::new(PauseCode::Provider, "the agent stopped with no result").into()),
                    Err(error) => return self.session_broke(error),
                },
                // Nothing is ready, so readers get to see what there is.
                () = async {}, if self.journal.has_unflushed() => self.journal.flush().await?,
            }
            // Until its first event, the requests in the ledger are those of an earlier session.
            if opened {
                self.deliver_mail(rig, &*control, &mut session)?;
            }
        }
        Ok(())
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
                if !ledger.replies.contains_key(&letter.id)
                    && session.offered.insert(letter.id.clone())
                {
                    // A message that the session does not take stays in the inbox and gets its own turn.
                    let _ = control.steer(letter.for_agent());
                }
            }
        }
        let waiting = ledger.open_turn.iter().flat_map(|turn| &turn.awaiting_approval);
        let answers: Vec<_> = waiting
            .filter_map(|call| Some((call.id.clone(), mailbox.answer_to(call)?.clone())))
            .collect();
        for (call_id, approval) in answers {
            // It fails only if the agent has stopped waiting, which its next events will show.
            let _ = control.approve(&call_id, approval.clone());
            self.journal.append(Record::Approval { call_id, approval })?;
        }
        Ok(())
    }

    async fn record(
        &mut self,
        rig: &Rig,
        mut event: EventKind,
        session: &mut Session,
    ) -> Result<(), Halt> {
        redact(&mut event, &rig.secrets);
        match &event {
            // The turn's own message is already in `turn_started`.
            EventKind::Other | EventKind::UserMessage { steer: false, .. } => Ok(()),
            EventKind::UserMessage { .. } => {
                self.journal.append(Record::Agent(event))?;
                self.check_tokens()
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
                let pause = result.trouble.map(|trouble| Pause::new(trouble.into(), &result.text));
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
            && self.task.options.tool_budget.is_some_and(|budget| started.len() as u64 >= budget)
        {
            return Err(Halt::Trip(Bound::ToolBudget));
        }
        self.check_tokens()
    }

    fn check_tokens(&self) -> Result<(), Halt> {
        let spent = self
            .task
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
        let report = self
            .report(rig, number, if failed { TurnOutcome::Failed } else { TurnOutcome::Completed })
            .await?;
        self.journal.append(Record::TurnEnded { turn: number, report })?;
        // Otherwise nobody is told anything before the next commit.
        if has_waiters {
            self.journal.commit().await?;
        }
        Ok(())
    }

    /// The halt stands whether or not this works.
    async fn stop_turn(&mut self, rig: &Rig, number: u32, halt: &Halt) {
        let (category, context) = match halt {
            Halt::Lost => return,
            Halt::Detach => ("detached".to_owned(), None),
            Halt::Pause(pause) => ("paused".to_owned(), Some(pause.error.clone())),
            Halt::Cancel => ("user".to_owned(), None),
            Halt::Trip(bound) => (bound.to_string(), None),
        };
        let mut rig = rig.clone();
        // A turn that will be resumed goes on from the files of its last committed call.
        if matches!(halt, Halt::Detach | Halt::Pause(_)) && !acts_unpolled(&rig) {
            rig.snapshots = None;
        }
        if let Ok(report) = self
            .report(&rig, number, TurnOutcome::Cancelled { category: category.clone(), context })
            .await
        {
            let _ = self.journal.append(Record::TurnStopped { turn: number, category, report });
        }
    }
}

/// Whether the agent runs its own tools, and so does not wait for the journal.
fn acts_unpolled(rig: &Rig) -> bool {
    !rig.backend.features().has(Feature::HostTools)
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

fn redact(event: &mut EventKind, secrets: &Secrets) {
    let text = match event {
        EventKind::ToolResult { output, .. } => &mut output.text,
        EventKind::Result(result) => &mut result.text,
        EventKind::Text { text }
        | EventKind::TextDelta { text }
        | EventKind::Retry { reason: text, .. } => text,
        _ => return,
    };
    secrets.redact(text);
}

/// Where the crash sweep kills the process: just before a call runs, and just after.
fn crash_point() {
    #[cfg(feature = "failpoints")]
    fail::fail_point!("crash");
}
