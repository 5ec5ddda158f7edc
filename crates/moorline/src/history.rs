//! What tasks did to their folders: diffs, rewinds, and clearing out old ones.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use moorline_backend::{
    BoundaryError, TurnBoundary, TurnEnd, TurnOpening, TurnReport, TurnStart, async_trait,
};
use moorline_checkpoint::{
    CheckpointError, Checkpoints, Collected, FileDiff, RewindOptions, RewindReport, Timeline,
};
use moorline_engine::{Engine, TaskView};
use moorline_store::TaskId;

use crate::{Error, Moorline, stack::existing_folder, travel::Luggage};

/// How far to rewind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RewindTarget {
    /// To just before this turn, counted from 1.
    BeforeTurn(u32),
    /// To just before the last rewind.
    Undo,
}

/// What [`Moorline::collect_garbage`] deleted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Garbage {
    /// The tasks.
    pub tasks: Vec<TaskId>,
    /// What that freed among the checkpoints.
    pub checkpoints: Collected,
}

impl Moorline {
    /// This machine's checkpoints. A task's session in them is its handle.
    pub fn checkpoints(&self) -> &Checkpoints {
        self.workspaces.checkpoints()
    }

    /// With the history that other machines made, and the means to store more of it.
    async fn timeline(&self, view: &TaskView, folder: &Path) -> Result<(Timeline, Luggage), Error> {
        let luggage = Luggage::of(self.engine(), self.checkpoints(), view, folder).await?;
        luggage.fetch().await?;
        Ok((self.checkpoints().timeline(&view.task.id.to_string(), folder), luggage))
    }

    /// What a task has changed so far, less what was rewound.
    pub async fn diff(&self, task: TaskId) -> Result<Vec<FileDiff>, Error> {
        let view = self.engine().inspect(task).await?;
        let (timeline, _) = self.timeline(&view, &view.workspace).await?;
        blocking(move || timeline.diff()).await
    }

    /// Rewinds a task's folder, or `folder`. Nobody can drive the task meanwhile.
    pub async fn rewind(
        &self,
        task: TaskId,
        folder: Option<&Path>,
        target: RewindTarget,
        options: RewindOptions,
    ) -> Result<RewindReport, Error> {
        let lock = self.engine().store().try_attach(task).await?.ok_or(Error::Running(task))?;
        let view = self.engine().inspect(task).await?;
        if let RewindTarget::BeforeTurn(turn) = target
            && !(1..=view.turns.max(1)).contains(&turn)
        {
            let turns = view.turns;
            return Err(Error::Invalid(format!(
                "there is no turn {turn}; the task has had {turns}"
            )));
        }
        let (timeline, luggage) =
            self.timeline(&view, &existing_folder(folder.unwrap_or(&view.workspace))?).await?;
        if !luggage.is_empty() && view.settlement.is_none() {
            return Err(Error::Unsettled(task));
        }
        let data_dir = self.data_dir().to_owned();
        moorline_workspace::recover_edits(&data_dir, &task.to_string().into())?;
        let must_store = !luggage.is_empty() && !options.is_dry_run();
        let (report, lock) = blocking(move || {
            // Without it, only tasks that continue this one directly hear of the rewind.
            let _ = fs::write(last_rewind(&data_dir), task.to_string());
            match target {
                RewindTarget::BeforeTurn(turn) => timeline.rewind(turn, options),
                RewindTarget::Undo => timeline.undo(options),
            }
            .map(|report| (report, lock))
        })
        .await?;
        if must_store {
            luggage.pack_after_settling().await?;
        }
        lock.detach().await;
        Ok(report)
    }

    /// Deletes the [expired](moorline_engine::Engine::expired) tasks, and every checkpoint object
    /// that no remaining task needs.
    pub async fn collect_garbage(&self, age: Duration) -> Result<Garbage, Error> {
        let (store, checkpoints) = (self.engine().store(), self.checkpoints().clone());
        let tasks = self.engine().expired(age).await?;
        for &task in &tasks {
            // In this order, a crash in between leaves a task that the next run finds.
            checkpoints.forget(&task.to_string())?;
            store.delete(task).await?;
        }
        Ok(Garbage { tasks, checkpoints: blocking(move || checkpoints.collect()).await? })
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, CheckpointError> + Send + 'static,
) -> Result<T, Error> {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => Ok(result?),
        Err(error) => Err(Error::Invalid(error.to_string())),
    }
}

/// Its age spares a long conversation from looking at every earlier task for rewinds.
fn last_rewind(data_dir: &Path) -> PathBuf {
    data_dir.join("checkpoints/last-rewind")
}

/// Tells a task's first turn of the rewinds of the tasks that it continues.
pub(crate) struct Continuation {
    pub(crate) inner: Arc<dyn TurnBoundary>,
    pub(crate) previous: TaskId,
    pub(crate) engine: Engine,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) data_dir: PathBuf,
}

impl Continuation {
    async fn notes(&self) -> Result<Vec<String>, CheckpointError> {
        let of = |id: TaskId| self.checkpoints.timeline(&id.to_string(), "").rewind_notes();
        let mut notes = of(self.previous)?;
        let marked = fs::metadata(last_rewind(&self.data_dir)).and_then(|file| file.modified());
        if let Ok(marked) = marked
            && let Ok(previous) = self.engine.task(self.previous).await
            // File times are coarser than the clock.
            && marked + Duration::from_secs(2) >= UNIX_EPOCH + Duration::from_millis(previous.created_ms)
        {
            // The previous task has itself heard of what happened before it began.
            let (mut next, mut seen) = (previous.continues, vec![self.previous]);
            while let Some(id) = next.filter(|id| !seen.contains(id)) {
                notes.extend(of(id)?.into_iter().filter(|note| note.at_ms >= previous.created_ms));
                seen.push(id);
                next = self.engine.task(id).await.ok().and_then(|task| task.continues);
            }
        }
        notes.sort_by_key(|note| note.at_ms);
        Ok(notes.into_iter().map(|note| note.text).collect())
    }
}

#[async_trait]
impl TurnBoundary for Continuation {
    async fn before_turn(&self, turn: &TurnStart) -> Result<TurnOpening, BoundaryError> {
        let notes =
            if turn.number == 1 && !turn.resumed { self.notes().await } else { Ok(Vec::new()) };
        let notes = notes.map_err(|error| BoundaryError::Storage(error.to_string()))?;
        let mut opening = self.inner.before_turn(turn).await?;
        opening.context.splice(0..0, notes);
        Ok(opening)
    }

    async fn after_turn(&self, turn: &TurnEnd) -> Result<TurnReport, BoundaryError> {
        self.inner.after_turn(turn).await
    }
}
