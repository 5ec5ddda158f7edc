//! Drives a task for one attach: runs the turns that are due, and then settles it.
//!
//! Other modules add methods to [`Driver`] for turns, checks, budgets, failover and flows.

use std::{path::PathBuf, sync::Arc};

use moorline_backend::UserMessage;
use moorline_store::{Attachment, TaskId};

use crate::{
    Bound, Ending, EngineError, Pause, PauseCode, Record, Rig, Settlement, Site, Task, TaskOptions,
    conversation::Conversation,
    engine::check_message,
    error::{decode, encode, if_found},
    host::TaskToolHost,
    journal::Journal,
    signals::{Halt, Signals},
    spending::Budget,
    wait::{WaitGoal, Waiter},
};

/// Holds a task's attach lock, and is the only writer of its journal.
pub(crate) struct Driver<'a> {
    pub(crate) waiter: &'a Waiter,
    pub(crate) task: &'a Task,
    /// The task's options, with the agent that it has now.
    pub(crate) options: TaskOptions,
    /// Its cost budget and those above it, once they have been looked up.
    pub(crate) budgets: Option<Vec<Budget>>,
    pub(crate) goal: &'a WaitGoal,
    pub(crate) journal: Journal,
    pub(crate) signals: Signals,
    rig: Option<Rig>,
}

/// The turn to run next.
pub(crate) enum NextTurn {
    Fresh(UserMessage),
    /// The journal's open turn.
    Resume,
}

/// What a rig is needed for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RigUse {
    RunTurns,
    /// The task is already stopping, and only has to close its open turn. No signal interrupts that.
    CloseTurn,
}

/// What becomes of a task once its rig is taken down.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Afterwards {
    Settles,
    GoesOn,
}

impl<'a> Driver<'a> {
    /// Gives the terminal record that it has written, or `None` if the task had one already.
    pub(crate) async fn drive(
        waiter: &'a Waiter,
        task: &'a Task,
        attachment: Box<dyn Attachment>,
        goal: &'a WaitGoal,
    ) -> Result<Option<Settlement>, Halt> {
        let engine = &waiter.engine;
        let read = async {
            // The last holder may have settled it just before we got the lock.
            if engine.store.terminal(task.id).await?.is_some() {
                return Ok(None);
            }
            let ledger = engine.ledger(task.id).await?;
            let signals = Signals::open(waiter, task, &*attachment, &ledger).await?;
            Ok::<_, EngineError>(Some((ledger, signals)))
        };
        match read.await {
            Ok(Some((ledger, signals))) => {
                tracing::debug!(
                    turns = ledger.turns,
                    resumes = ledger.open_turn.is_some(),
                    "attached"
                );
                let options = match ledger.agents.current() {
                    Some(agent) => task.options.moved_to(agent),
                    None => task.options.clone(),
                };
                let journal = Journal::new(waiter, task, attachment, ledger);
                Self { waiter, task, options, budgets: None, goal, journal, signals, rig: None }
                    .run()
                    .await
                    .map(Some)
            }
            nothing_to_drive => {
                attachment.detach().await;
                nothing_to_drive.map(|_| None).map_err(Halt::from)
            }
        }
    }

    async fn run(mut self) -> Result<Settlement, Halt> {
        let completion = self.complete().await;
        let afterwards = if completion.is_ok() { Afterwards::Settles } else { Afterwards::GoesOn };
        self.take_down_rig(afterwards).await;
        let mut settled = match completion {
            Ok(completion) => self.settle(completion).await,
            Err(halt) => Err(halt),
        };
        match &mut settled {
            Ok(_) => {}
            Err(Halt::LockLost) => tracing::warn!("lost the attach lock"),
            Err(halt) => {
                // This may fail for the very reason that we halt, and the next attach does without it.
                if let Err(error) = self.record_halt(halt).await {
                    tracing::warn!(%error, "cannot record why the attach ended");
                }
            }
        }
        self.journal.attachment.detach().await;
        settled
    }

    /// Stops the agent and the tools. The next turn gets a new rig.
    pub(crate) async fn take_down_rig(&mut self, afterwards: Afterwards) {
        if let Some(rig) = self.rig.take() {
            let is_over = afterwards == Afterwards::Settles;
            rig.backend.let_go(&self.task.id.to_string().into(), is_over).await;
            if let Some(teardown) = rig.teardown {
                teardown.teardown().await;
            }
        }
    }

    async fn record_halt(&mut self, halt: &mut Halt) -> Result<(), EngineError> {
        if let Halt::Pause(pause) = halt {
            self.journal.secrets.redact(&mut pause.error);
            tracing::warn!(code = %pause.code, error = pause.error, "paused");
            self.journal.append(Record::Paused(pause.clone()))?;
        } else {
            tracing::debug!(?halt, "detached");
        }
        if self.journal.has_unflushed() { self.journal.flush().await } else { Ok(()) }
    }

    /// Decides the task's outcome, unless that is already recorded.
    async fn complete(&mut self) -> Result<Settlement, Halt> {
        if let Some(recorded) = &self.journal.ledger.completion {
            return Ok(recorded.clone());
        }
        let ended_ms = self.waiter.engine.now_ms();
        let completion = match self.task.pending_terminal.clone() {
            Some(by_another_tool) => Settlement { ended_ms, ..by_another_tool },
            None => {
                let ending = match &self.task.flow {
                    // Boxed, so that an agent's task does not carry a flow's state.
                    Some(call) => Box::pin(self.run_flow(call)).await,
                    None => self.run_turns().await,
                };
                self.sum_up(ending).await?
            }
        };
        self.journal.append(Record::Completed(completion.clone()))?;
        Ok(completion)
    }

    async fn sum_up(&mut self, ending: Result<Settlement, Halt>) -> Result<Settlement, Halt> {
        let ending = match ending {
            // If the task has been cancelled or is past its deadline, it settles as that instead of pausing.
            Err(Halt::Pause(pause)) => match self.signals.read_inbox().await {
                Err(stop @ (Halt::Cancel | Halt::BoundReached(_))) => {
                    tracing::debug!(%pause, "stopping instead of pausing");
                    Err(stop)
                }
                _ => Err(Halt::Pause(pause)),
            },
            ending => ending,
        };
        let ending = match ending {
            Err(Halt::Cancel) => Settlement::cancelled(),
            Err(Halt::BoundReached(Bound::Attempts)) => self.out_of_attempts(),
            Err(Halt::BoundReached(bound)) => Settlement::at_bound(bound),
            other => other?,
        };
        self.journal.abandon_partial_reply()?;
        let engine = &self.waiter.engine;
        let mut settlement = self.journal.ledger.sum_up(ending, engine.now_ms());
        settlement.agent.clone_from(&self.options.agent);
        settlement.backend = engine.backend_name(self.task, Some(&self.options));
        if self.options.check.is_some() {
            settlement.check.get_or_insert_default();
        }
        if settlement.state == Ending::Cancelled {
            engine.record_any_damage(self.task.id, &mut settlement).await;
        }
        Ok(settlement)
    }

    /// Runs turns until the inbox closes empty, and returns how the last one ended.
    async fn run_turns(&mut self) -> Result<Settlement, Halt> {
        // Another tool's request has not been through `spawn`.
        if self.task.format.is_none()
            && let Err(refusal) = check_message(&self.task.first_message())
        {
            return Ok(Settlement::failed(refusal.to_string()));
        }
        loop {
            if let Some(next) = self.next_turn() {
                if self.goal_is_met() {
                    return Err(Halt::Detach);
                }
                self.wait_and_move_if_due().await?;
                match self.run_turn(next).await {
                    Err(Halt::Pause(pause)) => self.fail_over_or_wait(pause).await?,
                    Err(Halt::Move) => {}
                    ended => ended?,
                }
                if self.next_turn().is_none() {
                    // The inbox need not be read: it will not close if something has come.
                    continue;
                }
            } else if self.close_inbox().await? {
                return Ok(self
                    .journal
                    .ledger
                    .last_turn
                    .clone()
                    .unwrap_or_else(|| Settlement::failed("no turn ran")));
            }
            self.signals.inbox.refresh(&*self.waiter.engine.store).await?;
        }
    }

    /// Closes the inbox, unless something has been posted since it was last read. Says whether it did.
    async fn close_inbox(&mut self) -> Result<bool, Halt> {
        // Commit first. Once the inbox is closed the task can no longer be cancelled, so a later attach must not find a
        // turn still open.
        self.journal.commit().await?;
        let inbox = &mut self.signals.inbox;
        inbox.is_complete = self.journal.attachment.close_inbox(Some(inbox.read_to)).await?;
        Ok(inbox.is_complete)
    }

    fn next_turn(&mut self) -> Option<NextTurn> {
        let (ledger, messages) = (&self.journal.ledger, &mut self.signals.inbox.messages);
        while messages.pop_front_if(|sent| ledger.taken.contains(&sent.id)).is_some() {}
        if ledger.open_turn.is_some() {
            Some(NextTurn::Resume)
        } else if let Some((prompt, _)) = &ledger.go_on {
            Some(NextTurn::Fresh(prompt.as_str().into()))
        } else if ledger.turns == 0 {
            Some(NextTurn::Fresh(self.task.first_message()))
        } else {
            messages.front().map(|sent| NextTurn::Fresh(sent.for_agent()))
        }
    }

    fn goal_is_met(&self) -> bool {
        self.goal.message.as_ref().is_some_and(|id| self.journal.ledger.has_answered(id))
    }

    pub(crate) fn workspace(&self) -> PathBuf {
        let moved = self.goal.workspace.as_ref().or(self.journal.ledger.moved_to.as_ref());
        moved.unwrap_or(&self.task.workspace).clone()
    }

    pub(crate) fn note_workspace(&mut self, workspace: PathBuf) -> Result<(), EngineError> {
        if workspace == *self.journal.ledger.moved_to.as_ref().unwrap_or(&self.task.workspace) {
            return Ok(());
        }
        self.journal.append(Record::Moved { workspace })
    }

    /// The rig, which is built on first use.
    pub(crate) async fn rig(&mut self, purpose: RigUse) -> Result<Rig, Halt> {
        if let Some(rig) = &self.rig {
            return Ok(rig.clone());
        }
        let is_stopping = purpose == RigUse::CloseTurn;
        if !is_stopping {
            self.wait_for_predecessors().await?;
            if let Some(preparation) = &self.waiter.preparation {
                self.signals.unless_halted(preparation.before_attach(self.task)).await??;
            }
        }
        let site = self.site(is_stopping).await?;
        let (workspace, provisioning) =
            (site.workspace.clone(), self.waiter.engine.provisioner.provision(site));
        let rig = if is_stopping {
            provisioning.await?
        } else {
            self.signals.unless_halted(provisioning).await??
        };
        let rig = rig.fitted_to_backend();
        self.rig = Some(rig.clone());
        rig.require_folder(rig.folder.as_ref().unwrap_or(&workspace)).await?;
        self.journal.secrets = rig.secrets.clone();
        self.note_workspace(workspace)?;
        match &rig.folder {
            Some(folder) if self.journal.ledger.folder.as_ref() != Some(folder) => {
                self.journal.append(Record::Isolated { folder: folder.clone() })?;
            }
            None if self.task.private_folder.is_some() => {
                let why =
                    "the task is to run in a private folder, which this engine cannot give it";
                return Err(Pause::new(PauseCode::Workspace, why).into());
            }
            _ => {}
        }
        if self.options.check.is_some() && rig.checker.is_none() {
            let why = "the task has a check, which this engine cannot run";
            return Err(Pause::new(PauseCode::Program, why).into());
        }
        if let (None, Some(configuration)) = (&self.journal.ledger.pinned, &rig.pin) {
            self.journal.append(Record::Pinned { configuration: configuration.clone() })?;
        }
        self.journal.note(&rig.notices)?;
        if !is_stopping
            && let Some(preparation) = &self.waiter.preparation
            && let Some(folder) = &rig.folder
        {
            self.signals
                .unless_halted(preparation.in_private_folder(self.task, folder, None))
                .await??;
        }
        Ok(rig)
    }

    async fn site(&self, stopping: bool) -> Result<Site, EngineError> {
        let host = TaskToolHost {
            waiter: self.waiter.clone(),
            task: self.task.id,
            options: self.options.clone(),
            workspace: self.workspace(),
            earlier_children: self.signals.inbox.children.iter().copied().collect(),
            pauses: self.signals.child_pause_sender.clone(),
        };
        let pinned = match (&self.journal.ledger.pinned, self.task.parent) {
            // A child takes its parent's pinned configuration. Otherwise an agent could rewrite its guards' files and
            // have a child act for it.
            (None, Some(parent)) => self.pinned_by_parent(parent).await?,
            (pinned, _) => pinned.clone(),
        };
        Ok(Site {
            engine: self.waiter.engine.clone(),
            task: Task { options: self.options.clone(), ..self.task.clone() },
            workspace: self.workspace(),
            host: Arc::new(host),
            pinned,
            snapshots: self.journal.ledger.snapshots.clone(),
            stopping,
        })
    }

    async fn pinned_by_parent(
        &self,
        parent: TaskId,
    ) -> Result<Option<serde_json::Value>, EngineError> {
        let engine = &self.waiter.engine;
        let Some(parent) = if_found(engine.task(parent).await)? else { return Ok(None) };
        let ledger = engine.ledger(parent.id).await?;
        let same_folder = [Some(&parent.workspace), ledger.moved_to.as_ref()]
            .contains(&Some(&self.task.workspace));
        Ok(ledger.pinned.filter(|_| same_folder))
    }

    async fn wait_for_predecessors(&mut self) -> Result<(), Halt> {
        for id in self.waiter.engine.unsettled_predecessors(self.task).await?.into_iter().rev() {
            self.signals
                .unless_halted(self.waiter.settle_relative(id, self.goal.workspace.clone()))
                .await??;
        }
        Ok(())
    }

    /// Reads the conversation, unless an earlier turn of this attach has.
    pub(crate) async fn load_conversation(&mut self, rig: &Rig) -> Result<(), Halt> {
        if self.journal.conversation.is_some() {
            return Ok(());
        }
        let (engine, task, has_begun) =
            (&self.waiter.engine, self.task, self.journal.ledger.turns > 0);
        let reading = async {
            let (mut conversation, notice) =
                Conversation::before(engine, task, Arc::clone(&rig.backend)).await?;
            // The task's own journal matters only if a turn has begun. Nothing that this attach has appended so far is
            // for the model.
            if has_begun {
                conversation.read_journal(engine, task.id).await?;
            }
            Ok::<_, EngineError>((conversation, notice))
        };
        let (conversation, notice) = self.signals.unless_halted(reading).await??;
        self.journal.conversation = Some(conversation);
        Ok(self.journal.note(notice.as_slice())?)
    }

    /// Settles the children, and then writes the terminal record, which it returns.
    async fn settle(&mut self, mut completion: Settlement) -> Result<Settlement, Halt> {
        let engine = &self.waiter.engine;
        self.journal.attachment.close_inbox(None).await?;
        self.signals.inbox.refresh(&*engine.store).await?;
        let children = engine.children(self.task, &self.signals.inbox).await?;
        if !children.is_empty() {
            self.journal.commit().await?;
        }
        // A flow waits for each child that it wants, so it has given up on any that is left.
        let cancel = completion.state != Ending::Succeeded
            || self.signals.inbox.cancelled
            || self.task.flow.is_some();
        let settling = async {
            if cancel {
                self.waiter.cancel_children(&children).await?;
            }
            self.waiter.settle_children(&children).await
        };
        tokio::select! {
            biased;
            () = self.signals.lost.clone() => return Err(Halt::LockLost),
            settled = settling => settled?,
        }
        if !cancel {
            completion.notices.extend(engine.notice_of_failed(&children).await?);
        }
        engine
            .add_up_totals(&mut completion, &children, &self.signals.inbox.removed_children)
            .await?;
        let terminal = encode(&completion)?;
        self.journal.attachment.settle(&terminal).await?;
        tracing::info!(state = %completion.state, "settled");
        // From the stored text, so that this wait and any later one give the same cost to the last digit.
        Ok(decode(self.task.id, "the terminal record", &terminal)?)
    }
}
