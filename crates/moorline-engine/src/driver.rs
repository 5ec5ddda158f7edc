//! One attach: run the turns that are due, then settle.

use std::{path::PathBuf, sync::Arc};

use moorline_backend::{History, UserMessage};
use moorline_store::{Attachment, StoreError, TaskId};

use crate::{
    Ending, EngineError, Outcome, Pause, Record, Rig, Settlement, Site, Task,
    engine::check_message,
    error::encode,
    host::Host,
    journal::Journal,
    ledger::extend_history,
    signals::{Halt, Signals},
    wait::{Goal, Waiter},
};

pub(crate) struct Driver<'a> {
    pub(crate) waiter: &'a Waiter,
    pub(crate) task: &'a Task,
    goal: &'a Goal,
    pub(crate) journal: Journal,
    pub(crate) signals: Signals,
    rig: Option<Rig>,
}

pub(crate) enum Work {
    Fresh(UserMessage),
    Resume,
}

impl<'a> Driver<'a> {
    pub(crate) async fn attach(
        waiter: &'a Waiter,
        task: &'a Task,
        attachment: Box<dyn Attachment>,
        goal: &'a Goal,
    ) -> Result<Self, EngineError> {
        let signals = Signals::open(waiter, task, &*attachment).await?;
        let journal = Journal::load(waiter, task.id, attachment).await?;
        Ok(Self { waiter, task, goal, journal, signals, rig: None })
    }

    pub(crate) async fn run(mut self) -> Result<(), Halt> {
        let completion = self.complete().await;
        if let Some(teardown) = self.rig.take().and_then(|rig| rig.teardown) {
            teardown.teardown().await;
        }
        let halt = match completion {
            Ok(completion) => self.settle(completion).await,
            Err(halt) => Err(halt),
        };
        // These may fail for the very reason that we halt, and the next attach does without them.
        if let Err(Halt::Pause(pause)) = &halt {
            let _ = self.journal.append(Record::Paused(pause.clone()));
        }
        if self.journal.has_unflushed() && !matches!(halt, Ok(()) | Err(Halt::Lost)) {
            let _ = self.journal.flush().await;
        }
        self.journal.attachment.detach().await;
        halt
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
                let ending = self.run_turns().await;
                self.sum_up(ending).await?
            }
        };
        self.journal.append(Record::Completed(completion.clone()))?;
        Ok(completion)
    }

    async fn sum_up(&mut self, ending: Result<Settlement, Halt>) -> Result<Settlement, Halt> {
        let ending = match ending {
            Err(Halt::Cancel) => Settlement::cancelled(),
            Err(Halt::Trip(bound)) => Settlement::tripped(bound),
            other => other?,
        };
        self.journal.abandon_partial_reply()?;
        let ledger = &self.journal.ledger;
        Ok(Settlement {
            usage: ledger.spend().usage,
            cost_usd: ledger.spend().cost_usd,
            denied_egress: ledger.denied_egress.clone(),
            notices: ledger.notices.clone(),
            ended_ms: self.waiter.engine.now_ms(),
            ..ending
        })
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
            if let Some(work) = self.next_work() {
                if self.goal_is_met() {
                    return Err(Halt::Detach);
                }
                self.run_turn(work).await?;
            } else if self
                .journal
                .attachment
                .close_inbox(Some(self.signals.mailbox.read_to))
                .await?
            {
                return Ok(self
                    .journal
                    .ledger
                    .last_turn
                    .clone()
                    .unwrap_or_else(|| Settlement::failed("no turn ran")));
            }
            self.signals.mailbox.refresh(&*self.waiter.engine.store).await?;
        }
    }

    fn next_work(&mut self) -> Option<Work> {
        let (ledger, letters) = (&self.journal.ledger, &mut self.signals.mailbox.letters);
        while letters.pop_front_if(|letter| ledger.replies.contains_key(&letter.id)).is_some() {}
        if ledger.open_turn.is_some() {
            Some(Work::Resume)
        } else if ledger.turns == 0 {
            Some(Work::Fresh(self.task.first_message()))
        } else {
            letters.front().map(|letter| Work::Fresh(letter.for_agent()))
        }
    }

    fn goal_is_met(&self) -> bool {
        self.goal
            .message
            .as_ref()
            .is_some_and(|id| matches!(self.journal.ledger.replies.get(id), Some(Some(_))))
    }

    pub(crate) fn workspace(&self) -> PathBuf {
        let moved = self.goal.workspace.as_ref().or(self.journal.ledger.moved_to.as_ref());
        moved.unwrap_or(&self.task.workspace).clone()
    }

    /// The rig, built on first use. `guarded` is off when the task is already stopping and only tidies up.
    pub(crate) async fn rig(&mut self, guarded: bool) -> Result<Rig, Halt> {
        if let Some(rig) = &self.rig {
            return Ok(rig.clone());
        }
        if guarded {
            self.join_conversation().await?;
        }
        let site = self.site().await?;
        let (workspace, provisioning) =
            (site.workspace.clone(), self.waiter.engine.provisioner.provision(site));
        let rig =
            if guarded { self.signals.guard(provisioning).await?? } else { provisioning.await? };
        self.rig = Some(rig.clone());
        if workspace != *self.journal.ledger.moved_to.as_ref().unwrap_or(&self.task.workspace) {
            self.journal.append(Record::Moved { workspace })?;
        }
        if let (None, Some(configuration)) = (&self.journal.ledger.pinned, &rig.pin) {
            self.journal.append(Record::Pinned { configuration: configuration.clone() })?;
        }
        self.journal.note(&rig.notices)?;
        Ok(rig)
    }

    async fn site(&self) -> Result<Site, EngineError> {
        let host = Host {
            waiter: self.waiter.clone(),
            task: self.task.id,
            options: self.task.options.clone(),
            workspace: self.workspace(),
            pauses: self.signals.child_pause_sender.clone(),
        };
        let pinned = match (&self.journal.ledger.pinned, self.task.parent) {
            // Else an agent could rewrite its guards and have a child act for it.
            (None, Some(parent)) => self.pinned_by_parent(parent).await?,
            (pinned, _) => pinned.clone(),
        };
        Ok(Site {
            engine: self.waiter.engine.clone(),
            task: self.task.clone(),
            workspace: self.workspace(),
            host: Arc::new(host),
            pinned,
            snapshots: self.journal.ledger.snapshots.clone(),
        })
    }

    async fn pinned_by_parent(
        &self,
        parent: TaskId,
    ) -> Result<Option<serde_json::Value>, EngineError> {
        let engine = &self.waiter.engine;
        let parent = match engine.task(parent).await {
            Err(EngineError::Store(StoreError::NotFound(_))) => return Ok(None),
            parent => parent?,
        };
        let ledger = engine.ledger(parent.id).await?;
        let same_folder = [Some(&parent.workspace), ledger.moved_to.as_ref()]
            .contains(&Some(&self.task.workspace));
        Ok(ledger.pinned.filter(|_| same_folder))
    }

    /// Waits for the earlier tasks of the conversation and puts what was said in them before this task's part.
    async fn join_conversation(&mut self) -> Result<(), Halt> {
        let engine = &self.waiter.engine;
        let earlier = engine.predecessors(self.task).await?;
        if earlier.is_empty() {
            return Ok(());
        }
        let mut history = History::new();
        for &id in earlier.iter().rev() {
            if engine.store.terminal(id).await?.is_none() {
                let outcome = self
                    .signals
                    .guard(self.waiter.wait_in(id, self.goal.workspace.clone()))
                    .await??;
                require_settled(id, outcome)?;
            }
            engine.follower(id).drain(|entry| extend_history(&mut history, entry.record)).await?;
            history.abandon_reply();
        }
        self.journal.history.events().iter().for_each(|event| history.push(event.clone()));
        self.journal.history = history;
        Ok(())
    }

    /// Children first, the terminal record last.
    async fn settle(&mut self, completion: Settlement) -> Result<(), Halt> {
        let engine = &self.waiter.engine;
        self.journal.attachment.close_inbox(None).await?;
        self.signals.mailbox.refresh(&*engine.store).await?;
        let children = engine.children(self.task, &self.signals.mailbox).await?;
        if !children.is_empty() {
            self.journal.commit().await?;
        }
        if completion.state != Ending::Succeeded || self.signals.mailbox.cancelled {
            for &child in &children {
                engine.cancel_tree(child).await?;
            }
        }
        for child in children {
            let outcome = tokio::select! {
                biased;
                () = self.signals.lost.clone() => return Err(Halt::Lost),
                outcome = self.waiter.wait_in(child, None) => outcome,
            };
            match outcome {
                Err(EngineError::Store(StoreError::NotFound(_))) => {}
                outcome => require_settled(child, outcome?)?,
            }
        }
        Ok(self.journal.attachment.settle(&encode(&completion)?).await?)
    }
}

fn require_settled(relative: TaskId, outcome: Outcome) -> Result<(), Halt> {
    match outcome {
        Outcome::Settled(_) => Ok(()),
        Outcome::Paused(pause) => {
            Err(Pause::new(pause.code, format!("task {relative} is paused: {pause}")).into())
        }
        Outcome::Unfinished(_) => Err(Halt::Detach),
    }
}
