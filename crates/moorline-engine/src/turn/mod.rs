//! Runs one turn: opens it with the workspace, starts a session for it, and ends it.

mod session;

use std::sync::Arc;

use moorline_backend::{
    BackendError, EventKind, Feature, History, SessionSpec, SystemPrompt, ToolCall, TurnEnd,
    TurnOpening, TurnOutcome, TurnReport, TurnResult, TurnStart, Verdict,
};
use serde_json::Value;
use tracing::Instrument;

use crate::{
    Bound, Pause, Record, Rig,
    driver::{Driver, NextTurn, RigUse},
    ledger::OpenTurn,
    signals::Halt,
};

impl Driver<'_> {
    pub(crate) async fn run_turn(&mut self, next: NextTurn) -> Result<(), Halt> {
        let number = self.journal.ledger.turns + u32::from(matches!(next, NextTurn::Fresh(_)));
        self.run_numbered_turn(number, next).instrument(tracing::info_span!("turn", number)).await
    }

    async fn run_numbered_turn(&mut self, number: u32, next: NextTurn) -> Result<(), Halt> {
        if self.open_turn().is_some_and(|turn| turn.result.is_some()) {
            // An answer that was paid for is kept, even if the task has been told to stop since.
            let purpose =
                if self.signals.check().is_ok() { RigUse::RunTurns } else { RigUse::CloseTurn };
            let rig = self.rig(purpose).await?;
            if self.options.check.is_some() && self.signals.check().is_ok() {
                // The workspace must have the turn open again, so that what the check changes counts as the turn's
                // work.
                self.call_before_turn(&rig, number, &NextTurn::Resume).await?;
            }
            return self.end_turn(&rig, number).await;
        }
        if let Err(halt) = self.may_go_on().await {
            // A turn that a crash left open still needs its closing checkpoint, if the workspace is to be had.
            if matches!(next, NextTurn::Resume) {
                match self.rig(RigUse::CloseTurn).await {
                    Ok(rig) => self.stop_turn(&rig, number, &halt).await,
                    Err(why) => tracing::warn!(?why, "the turn gets no closing checkpoint"),
                }
            }
            return Err(halt);
        }
        let rig = self.rig(RigUse::RunTurns).await?;
        self.load_conversation(&rig).await?;
        self.prepare_for(&rig, &next).await?;
        match self.open_and_run(&rig, number, next).await {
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
        if is_spent && !is_answered { Err(Halt::BoundReached(Bound::CostBudget)) } else { Ok(()) }
    }

    async fn prepare_for(&mut self, rig: &Rig, next: &NextTurn) -> Result<(), Halt> {
        if let NextTurn::Fresh(message) = next
            && message.id.is_some()
            && let Some(sent) = self.signals.inbox.messages.front()
        {
            self.prepare(rig, sent.annotations.clone()).await?;
        }
        Ok(())
    }

    async fn prepare_for_answers(&mut self, rig: &Rig) -> Result<(), Halt> {
        while let Some(annotations) = self.signals.inbox.unprepared.pop_front() {
            self.prepare(rig, annotations).await?;
        }
        Ok(())
    }

    /// Fetches what came with a message or an answer, before the agent hears of it.
    async fn prepare(&mut self, rig: &Rig, annotations: Value) -> Result<(), Halt> {
        let Some(preparation) = &self.waiter.preparation else { return Ok(()) };
        self.signals.unless_halted(preparation.before_message(self.task, &annotations)).await??;
        if let Some(folder) = &rig.folder {
            let preparing = preparation.in_private_folder(self.task, folder, Some(&annotations));
            self.signals.unless_halted(preparing).await??;
        }
        Ok(())
    }

    fn history(&self) -> History {
        self.journal
            .conversation
            .as_ref()
            .map(|conversation| conversation.history.clone())
            .unwrap_or_default()
    }

    fn open_turn(&self) -> Option<&OpenTurn> {
        self.journal.ledger.open_turn.as_ref()
    }

    async fn open_and_run(&mut self, rig: &Rig, number: u32, next: NextTurn) -> Result<(), Halt> {
        self.journal.abandon_partial_reply()?;
        if runs_own_tools(rig) {
            self.await_answers().await?;
        }
        self.prepare_for_answers(rig).await?;
        let opening = self.call_before_turn(rig, number, &next).await?;
        self.journal.note(&opening.notices)?;
        let mut spec = self.spec(rig);
        spec.process_log.clone_from(&opening.process_log);
        if let NextTurn::Fresh(message) = next {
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
        if runs_own_tools(rig) {
            self.journal.commit().await?;
        }
        let mut session = match self.signals.unless_halted(rig.backend.start(spec)).await? {
            Ok(session) => session,
            Err(error) => return self.on_backend_error(error),
        };
        let outcome = self.read_session(rig, &mut *session).await;
        if outcome.is_ok() {
            // An agent may still be saving its transcript. Whatever interrupts that, the turn has its result.
            let ending = async {
                while session.next_event().await?.is_some() {}
                Ok::<_, BackendError>(())
            };
            match self.signals.unless_halted(ending).await {
                Ok(Ok(())) => {}
                cut_short => tracing::debug!(?cut_short, "the session did not end by itself"),
            }
        }
        // A driver that lost its lock has no time for a graceful stop.
        if !matches!(outcome, Err(Halt::LockLost)) {
            session.abort().await;
        }
        outcome
    }

    async fn call_before_turn(
        &mut self,
        rig: &Rig,
        number: u32,
        next: &NextTurn,
    ) -> Result<TurnOpening, Halt> {
        let Some(boundary) = &rig.boundary else { return Ok(TurnOpening::default()) };
        let history = self.history();
        let prompt = match (next, history.open_turn()) {
            (NextTurn::Fresh(message), _)
            | (_, Some([EventKind::UserMessage { message, .. }, ..])) => &message.text[..],
            _ => "",
        };
        let mut start = TurnStart::new(number, prompt);
        start.model = self.options.model.clone().or(rig.model.clone());
        start.message_count =
            self.journal.conversation.as_ref().map_or(0, |conversation| conversation.message_count);
        start.resumed = matches!(next, NextTurn::Resume);
        start.tells_of_calls = tells_of_calls(rig);
        start.always_approve = Some(self.options.approve == moorline_backend::ApprovalMode::Always);
        Ok(self.signals.unless_halted(boundary.before_turn(&start)).await?.map_err(Pause::from)?)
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
            && runs_own_tools(rig)
            && rig.backend.features().has(Feature::Guard)
        {
            // With any guard, an agent is made to wait before its calls.
            spec.guard.get_or_insert_with(|| Arc::new(|_: &ToolCall| Verdict::Pass));
        }
        spec.added_tools = rig.added_tools.clone();
        spec.questions = options.questions;
        spec.metered = self.has_budget();
        let runs_tools = rig.tools.is_some() || (rig.added_tools.is_some() && !runs_own_tools(rig));
        spec.sequential_tools = runs_tools && options.tool_budget.is_some();
        spec
    }

    /// Handles a backend's error. An agent that is unavailable pauses the task, and any other error fails the turn.
    fn on_backend_error(&mut self, error: BackendError) -> Result<(), Halt> {
        match error {
            BackendError::Unavailable { trouble, message, .. } => {
                Err(Pause::new(trouble.into(), message).into())
            }
            error => Ok(self
                .journal
                .append(Record::Agent(EventKind::Result(TurnResult::error(error.to_string()))))?),
        }
    }

    fn check_tokens(&self) -> Result<(), Halt> {
        let spent = self
            .options
            .token_budget
            .is_some_and(|budget| self.journal.ledger.spend().usage.total() >= budget);
        let answered = self.open_turn().is_some_and(|turn| turn.answered);
        if spent && !answered { Err(Halt::BoundReached(Bound::TokenBudget)) } else { Ok(()) }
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

    async fn call_after_turn(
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
            .call_after_turn(
                rig,
                number,
                if failed { TurnOutcome::Failed } else { TurnOutcome::Completed },
            )
            .await?;
        report.go_on =
            objection.into_iter().chain(report.go_on).reduce(|check, hook| check + "\n\n" + &hook);
        self.journal.append(Record::TurnEnded { turn: number, report })?;
        // The sender of a message waits for this record. With none, it can go with the next commit.
        if has_waiters {
            self.journal.commit().await?;
        }
        Ok(())
    }

    /// Tells the workspace and the journal that the turn was cut short. A failure is only logged, since the driver
    /// halts either way.
    async fn stop_turn(&mut self, rig: &Rig, number: u32, halt: &Halt) {
        let Some((category, context)) = why_stopped(halt) else { return };
        let mut rig = rig.clone();
        // A turn that will be resumed goes on from the files of its last committed call.
        if matches!(halt, Halt::Detach | Halt::Move | Halt::Newer(_) | Halt::Pause(_))
            && !runs_own_tools(&rig)
        {
            rig.snapshots = None;
        }
        let outcome = TurnOutcome::Cancelled { category: category.clone(), context };
        let recorded = self.call_after_turn(&rig, number, outcome).await.and_then(|report| {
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
        Halt::LockLost => return None,
        Halt::Detach | Halt::Move | Halt::Newer(_) => ("detached".to_owned(), None),
        Halt::Pause(pause) => ("paused".to_owned(), Some(pause.error.clone())),
        Halt::Cancel => ("user".to_owned(), None),
        Halt::BoundReached(bound) => (bound.to_string(), None),
    })
}

/// Whether the agent runs its own tools, and so does not wait for the journal.
fn runs_own_tools(rig: &Rig) -> bool {
    !rig.backend.features().has(Feature::HostTools)
}

fn tells_of_calls(rig: &Rig) -> bool {
    rig.backend.tells_of_calls()
        && rig.boundary.as_ref().is_some_and(|boundary| boundary.follows_calls())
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
