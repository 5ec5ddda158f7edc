//! Tasks of which something cannot be read: finding them, and settling one that is cancelled.
//!
//! Such a task cannot run, since what it has already done is unknown. Cancelling it gives up on the damaged part: it gets
//! a terminal record that names the damage, its other files stay as they are, and readers stop at the damage from then on.

use moorline_store::{Attachment, Interest, Store, TaskId};

use crate::{
    Engine, EngineError, Settlement,
    error::{decode, encode, if_found},
    inbox::InboxState,
    ledger::Ledger,
    signals::Halt,
    wait::Waiter,
};

/// A blob that stands for a request to cancel that the inbox could not take, or will not give back.
const CANCEL_NOTE: &str = "cancel requested";

pub(crate) async fn note_cancel(store: &dyn Store, task: TaskId) -> Result<(), EngineError> {
    Ok(store.put_blob(task, CANCEL_NOTE, Vec::new()).await?)
}

/// Passes a reader's `error` on, unless it is damage in a task that has been given up, where reading simply ends.
pub(crate) async fn unless_given_up(
    store: &dyn Store,
    task: TaskId,
    error: EngineError,
) -> Result<(), EngineError> {
    if error.is_damage()
        && let Some(terminal) = store.terminal(task).await?
        && decode::<Settlement>(task, "the terminal record", &terminal)?.damage.is_some()
    {
        tracing::debug!(%error, "reading up to the damage");
        return Ok(());
    }
    Err(error)
}

fn note_damage(settlement: &mut Settlement, damage: String) {
    settlement.notices.push(format!(
        "{damage}; what the task did from there on is not in its transcript, and may not be in its usage"
    ));
    settlement.damage = Some(damage);
}

/// All that can be read of a task.
struct ReadableParts {
    ledger: Ledger,
    inbox: InboxState,
    damage: Option<String>,
}

impl Engine {
    /// Reads all of a task, and says what is wrong with it if something is damaged.
    ///
    /// # Errors
    /// If the task does not exist, is of a later release, or the store fails. Damage is no error.
    pub async fn damage(&self, id: TaskId) -> Result<Option<String>, EngineError> {
        match self.settlement(id).await {
            Ok(Some(Settlement { damage: Some(damage), .. })) => Ok(Some(damage)),
            Err(error) if error.is_damage() => Ok(Some(error.to_string())),
            Err(error) => Err(error),
            Ok(_) => Ok(self.readable_parts(id).await?.damage),
        }
    }

    /// Every task in the store that this version cannot read whole, and why. This reads everything.
    ///
    /// # Errors
    /// If the store cannot be listed or read.
    pub async fn damaged_tasks(&self) -> Result<Vec<(TaskId, String)>, EngineError> {
        let mut damaged = Vec::new();
        for id in self.all_tasks().await? {
            let problem = match if_found(self.damage(id).await) {
                Err(error) if error.is_about_one_task() => Some(error.to_string()),
                damage => damage?.flatten(),
            };
            damaged.extend(problem.map(|problem| (id, problem)));
        }
        Ok(damaged)
    }

    /// Notes any damage in the settlement of a cancelled task. Its driver read the task when it attached, and would
    /// miss damage that has come since.
    pub(crate) async fn record_any_damage(&self, id: TaskId, settlement: &mut Settlement) {
        match self.readable_parts(id).await {
            Ok(ReadableParts { damage: Some(damage), .. }) => note_damage(settlement, damage),
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "cannot check a cancelled task for damage"),
        }
    }

    async fn readable_parts(&self, id: TaskId) -> Result<ReadableParts, EngineError> {
        let (mut ledger, mut inbox, mut damage) = (Ledger::default(), InboxState::new(id), None);
        let reads = [
            self.task(id).await.map(drop),
            self.follower(id).drain(|entry| ledger.apply(&entry)).await,
            inbox.refresh(&*self.store).await,
        ];
        for read in reads {
            match read {
                Err(error) if error.is_damage() => damage = damage.or(Some(error.to_string())),
                read => read?,
            }
        }
        Ok(ReadableParts { ledger, inbox, damage })
    }
}

impl Waiter {
    /// Settles a task as cancelled if it is damaged and someone has asked for that. Says whether it has now settled.
    pub(crate) async fn give_up_if_cancelled(&self, id: TaskId) -> Result<bool, Halt> {
        let store = &self.engine.store;
        let ReadableParts { inbox, damage: Some(damage), .. } =
            self.engine.readable_parts(id).await?
        else {
            return Ok(false);
        };
        if !inbox.cancelled && store.blob(id, CANCEL_NOTE).await?.is_none() {
            return Ok(false);
        }
        let mut changes = store.subscribe(id, Interest::Progress);
        while store.terminal(id).await?.is_none() {
            if let Some(mut held) = store.try_hold(id).await? {
                let settled = self.give_up(id, &mut *held, damage).await;
                held.detach().await;
                return settled.map(|()| true);
            }
            tokio::select! {
                () = changes.changed() => {}
                () = self.stop.clone() => return Err(Halt::Detach),
            }
        }
        Ok(true)
    }

    async fn give_up(
        &self,
        id: TaskId,
        held: &mut dyn Attachment,
        damage: String,
    ) -> Result<(), Halt> {
        if self.engine.store.terminal(id).await?.is_some() {
            return Ok(());
        }
        held.close_inbox(None).await?;
        // Read again, now that no child can register.
        let ReadableParts { ledger, inbox, .. } = self.engine.readable_parts(id).await?;
        // The inbox may be what is damaged, and then it does not tell of them all.
        let unlisted = self.engine.store.scan_for_children(id).await?;
        let mut children = [inbox.children, unlisted].concat();
        children.retain(|&child| child != id);
        self.cancel_children(&children).await?;
        self.settle_children(&children).await?;
        let mut settlement = ledger.sum_up(Settlement::cancelled(), self.engine.now_ms());
        if let Ok(task) = self.engine.task(id).await {
            settlement.backend = self.engine.backend_name(&task, ledger.agents.current());
        }
        note_damage(&mut settlement, damage);
        self.engine.add_up_totals(&mut settlement, &children, &inbox.removed_children).await?;
        Ok(held.settle(&encode(&settlement)?).await?)
    }
}
