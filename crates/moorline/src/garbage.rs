//! Clears out tasks, with their checkpoints and private folders.

use std::{collections::HashSet, time::Duration};

use moorline_checkout::{Checkout, CheckoutError};
use moorline_checkpoint::{CheckpointError, Collected, DiffOptions};
use moorline_engine::{Collection, EngineError};
use moorline_protocol::Removed;
use moorline_store::TaskId;
use parking_lot::Mutex;

use crate::{Error, Moorline, blocking::blocking, isolation::owns_its_changes};

/// Which tasks to delete.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GarbageOptions {
    age: Duration,
    force: bool,
    dry_run: bool,
}

impl GarbageOptions {
    /// The tasks that have [expired](moorline_engine::Engine::plan_collection) at this age, but for flows and those
    /// with changes that have not landed.
    pub fn older_than(age: Duration) -> Self {
        Self { age, force: false, dry_run: false }
    }

    /// Also deletes flows, and tasks with changes that have not landed.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Only lists them.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }
}

/// What [`Moorline::collect_garbage`] deleted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Garbage {
    /// The tasks.
    pub tasks: Vec<TaskId>,
    /// The tasks that were kept for their changes, which have not landed. Only their folders were put away.
    pub unlanded: Vec<TaskId>,
    /// What that freed among the checkpoints.
    pub checkpoints: Collected,
    /// Why tasks were left, such as that they cannot be read.
    pub notices: Vec<String>,
}

impl Moorline {
    /// Deletes the tasks that are [this old](GarbageOptions::older_than), the spare private folders, and every
    /// checkpoint object that no remaining task needs.
    ///
    /// # Errors
    /// If the store or the checkpoints cannot be read or written. One task that cannot be read is only a notice.
    pub async fn collect_garbage(&self, age: Duration) -> Result<Garbage, Error> {
        self.collect_garbage_with(GarbageOptions::older_than(age)).await
    }

    /// As [`collect_garbage`](Self::collect_garbage), with more choices.
    ///
    /// # Errors
    /// As [`collect_garbage`](Self::collect_garbage).
    pub async fn collect_garbage_with(&self, options: GarbageOptions) -> Result<Garbage, Error> {
        let (GarbageOptions { age, force, dry_run }, engine) = (options, self.engine());
        let (mut unlanded, mut kept, mut notices) = (Vec::new(), HashSet::new(), Vec::new());
        let expired = if force { Vec::new() } else { engine.expired(age).await? };
        let mut flows = 0;
        for task in expired {
            // Without its record, the program would do it all again.
            if engine.task(task).await.is_ok_and(|task| task.flow.is_some()) {
                flows += usize::from(kept.insert(task));
                continue;
            }
            match self.has_unlanded(task, !dry_run).await {
                Ok(false) => continue,
                Ok(true) => unlanded.push(task),
                Err(error) => notices.push(format!("task {task}: {error}")),
            }
            kept.insert(task);
        }
        if flows > 0 {
            notices.push(format!(
                "the record of each finished flow ({flows}) keeps it from running again"
            ));
        }
        let Collection { tasks, problems, .. } =
            match dry_run {
                true => engine.plan_collection_sparing(age, &kept).await?,
                false => {
                    engine
                        .collect_sparing(age, &kept, |task| async move {
                            self.forget(task).await.map(drop)
                        })
                        .await?
                }
            };
        notices.extend(problems.iter().map(|(_, error)| error.to_string()));
        let mut garbage = Garbage { tasks, unlanded, checkpoints: Collected::default(), notices };
        if !dry_run {
            let (checkouts, checkpoints) = (self.checkouts().clone(), self.checkpoints().clone());
            blocking(move || checkouts.tidy()).await?;
            garbage.checkpoints = blocking(move || checkpoints.collect()).await?;
        }
        Ok(garbage)
    }

    /// [Deletes](moorline_engine::Engine::remove) a task that nobody drives, a damaged one too. Its workspace stays as
    /// it is, and can no longer be rewound. The next [`collect_garbage`](Self::collect_garbage) frees its checkpoints'
    /// space.
    ///
    /// # Errors
    /// [`Error::Unlanded`] if its private folder has changes that would be lost.
    pub async fn remove(&self, task: TaskId) -> Result<Removed, Error> {
        if !self.engine().store().is_attached(task).await? && self.has_unlanded(task, false).await?
        {
            return Err(Error::Unlanded(task));
        }
        self.remove_by_force(task).await
    }

    /// As [`remove`](Self::remove), and changes that have not landed go too.
    ///
    /// # Errors
    /// [`Error::Running`] if someone drives the task. Also if it does not exist, or its files cannot be deleted.
    pub async fn remove_by_force(&self, task: TaskId) -> Result<Removed, Error> {
        let caller = self.environment().caller()?;
        let removed = &Mutex::new(Removed::new(task));
        let forget = |task| async move {
            let notice = self.forget(task).await?;
            removed.lock().notices.extend(notice);
            Ok::<_, Error>(())
        };
        match self.engine().remove(task, caller, forget).await {
            Err(EngineError::Attached(task)) => Err(Error::Running(task)),
            Err(error) => Err(error.into()),
            Ok(()) => Ok(removed.lock().clone()),
        }
    }

    async fn has_unlanded(&self, id: TaskId, puts_away: bool) -> Result<bool, Error> {
        let Some(checkout) = self.checkout_of(id).await? else {
            // Its folder may be on another machine, and only that one knows what has landed. Assume the worst.
            let task = self.engine().task(id).await;
            return Ok(self.shares_store() && task.is_ok_and(|task| owns_its_changes(&task)));
        };
        blocking(move || {
            let has_unlanded = checkout.has_unlanded(&id.to_string())?;
            if has_unlanded && puts_away {
                checkout.put_away()?;
            }
            Ok::<_, Error>(has_unlanded)
        })
        .await
    }

    /// The checkout that a task has joined. If its request cannot be read, they are all searched.
    async fn checkout_of(&self, id: TaskId) -> Result<Option<Checkout>, Error> {
        let checkouts = self.checkouts().clone();
        let candidates = match self.engine().task(id).await {
            Ok(task) => Vec::from_iter(self.provisioner.existing_checkout(&task).await?),
            Err(_) => blocking(move || checkouts.all()).await?,
        };
        if candidates.is_empty() {
            return Ok(None);
        }
        blocking(move || {
            for checkout in candidates {
                if checkout.tasks()?.contains(&id.to_string()) {
                    return Ok::<_, Error>(Some(checkout));
                }
            }
            Ok(None)
        })
        .await
    }

    /// Leaves the folder alone if another task there has not settled, since the changes may then be that one's.
    async fn take_back_unlanded(&self, checkout: &Checkout, task: TaskId) -> Result<(), Error> {
        let (same, checkout) = (checkout.clone(), checkout.clone());
        let members = blocking(move || same.tasks()).await?;
        if members.len() < 2 {
            return Ok(());
        }
        for other in members.iter().filter_map(|name| name.parse().ok()) {
            if other != task && self.engine().settlement(other).await?.is_none() {
                return Ok(());
            }
        }
        let diff = self.diff_with(task, DiffOptions::new().unsure(true)).await?;
        blocking(move || checkout.take_back(&task.to_string(), &diff.files)).await
    }

    /// Clears away what a task has outside the store. Gives a notice if it leaves changes to another task.
    async fn forget(&self, task: TaskId) -> Result<Option<String>, Error> {
        let (checkpoints, data_dir) = (self.checkpoints().clone(), self.data_dir().to_owned());
        let checkout = match self.checkout_of(task).await {
            // Without `--force` a damaged checkout was refused earlier, since nobody can say what has landed from it.
            Err(Error::Checkout(CheckoutError::Checkpoint(CheckpointError::Corrupt(why)))) => {
                tracing::warn!(why, "deleting a damaged checkout");
                let (checkouts, task) = (self.checkouts().clone(), self.engine().task(task).await?);
                blocking(move || {
                    task.private_folder.iter().try_for_each(|it| checkouts.delete(it))
                })
                .await?;
                None
            }
            checkout => checkout?,
        };
        if let Some(checkout) = &checkout
            && let Err(error) = self.take_back_unlanded(checkout, task).await
        {
            tracing::warn!(%error, "a removed task's changes stay in its folder");
        }
        blocking(move || {
            // An edit that a crash cut short must not stay half done for ever.
            moorline_workspace::recover_edits(&data_dir, &task.to_string().into())?;
            moorline_workspace::forget_session(&data_dir, &task.to_string().into())?;
            let mut notice = None;
            if let Some(checkout) = checkout {
                notice = checkout.notice_of_what_stays(&task.to_string()).unwrap_or_else(|error| {
                    Some(format!("some of its changes may stay in its folder: {error}"))
                });
                checkout.leave(&task.to_string())?;
            }
            checkpoints.forget(&task.to_string())?;
            Ok::<_, Error>(notice)
        })
        .await
    }
}
