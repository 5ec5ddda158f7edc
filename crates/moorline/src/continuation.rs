//! Tells a task of the rewinds of the tasks whose conversation it continues.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
    time::UNIX_EPOCH,
};

use moorline_backend::{
    BoundaryError, CallActivity, TurnBoundary, TurnEnd, TurnOpening, TurnReport, TurnStart,
    async_trait,
};
use moorline_checkpoint::{Checkpoints, RewindNote, Timeline};
use moorline_engine::{Engine, EngineError};
use moorline_store::TaskId;

use crate::{Error, blocking::blocking};

/// Holds the time of the latest rewind of any task, in milliseconds since 1970. While that lies before a conversation's
/// last task, there is no need to look through the earlier ones.
fn marker(data_dir: &Path) -> PathBuf {
    data_dir.join("checkpoints/last-rewind")
}

/// Writes the present time into the marker. Blocks.
pub(crate) fn note_rewind(data_dir: &Path) {
    let now_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().to_string();
    // Written over in place: ext4 flushes a file that was emptied as soon as it is closed.
    let file = fs::File::options().write(true).create(true).truncate(false).open(marker(data_dir));
    let written = file.and_then(|mut file| {
        file.write_all(now_ms.as_bytes())?;
        file.set_len(now_ms.len() as u64)
    });
    if let Err(error) = written {
        tracing::warn!(%error, "only tasks that continue this one directly will hear of the rewind");
    }
}

/// `None` if nothing was ever rewound. An unreadable time counts as the latest possible. Blocks.
fn last_rewind_ms(data_dir: &Path) -> Option<u64> {
    Some(fs::read_to_string(marker(data_dir)).ok()?.parse().unwrap_or(u64::MAX))
}

/// Wraps a workspace session's turn boundary, to collect the earlier tasks' rewind notes before the first turn.
pub(crate) struct Continuation {
    pub(crate) inner: Arc<dyn TurnBoundary>,
    pub(crate) timeline: Timeline,
    pub(crate) previous: TaskId,
    pub(crate) engine: Engine,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) data_dir: PathBuf,
}

impl Continuation {
    /// Copies the notes that no model has heard into this task's timeline, where they stay until one of its turns
    /// has reached the model.
    async fn inherit_notes(&self) -> Result<(), Error> {
        let data_dir = self.data_dir.clone();
        let last_rewind_ms = blocking(move || Ok::<_, Error>(last_rewind_ms(&data_dir))).await?;
        let mut notes = self.untold(vec![self.previous]).await?;
        if let Some(last_rewind_ms) = last_rewind_ms {
            notes.extend(self.earlier_notes(last_rewind_ms).await?);
        }
        if notes.is_empty() {
            return Ok(());
        }
        notes.sort_by_key(|note| note.at_ms);
        let timeline = self.timeline.clone();
        blocking(move || timeline.inherit_rewind_notes(notes)).await
    }

    /// The untold notes of the tasks before the previous one, but for those that a later task has inherited already.
    async fn earlier_notes(&self, last_rewind_ms: u64) -> Result<Vec<RewindNote>, Error> {
        let (mut notes, mut next) = (Vec::new(), Some(self.previous));
        while let Some(id) = next {
            let Some(view) = unless_gone(self.engine.inspect(id).await)? else { break };
            notes.extend(self.untold(vec![id]).await?);
            // A task inherits as its first turn begins.
            if view.turns > 0 {
                let began_ms = view.task.created_ms;
                if last_rewind_ms >= began_ms {
                    let earlier = self.untold(self.engine.predecessors(&view.task).await?).await?;
                    notes.extend(earlier.into_iter().filter(|note| note.at_ms >= began_ms));
                }
                break;
            }
            next = view.task.continues;
        }
        Ok(notes)
    }

    async fn untold(&self, tasks: Vec<TaskId>) -> Result<Vec<RewindNote>, Error> {
        let checkpoints = self.checkpoints.clone();
        let of = move |id: &TaskId| checkpoints.timeline(&id.to_string(), "").untold_rewind_notes();
        Ok(blocking(move || tasks.iter().map(of).collect::<Result<Vec<_>, _>>()).await?.concat())
    }
}

/// The rewinds of a task that is gone are gone too.
fn unless_gone<T>(found: Result<T, EngineError>) -> Result<Option<T>, EngineError> {
    match found {
        Err(error) if error.is_about_one_task() || error.is_not_found() => Ok(None),
        found => found.map(Some),
    }
}

#[async_trait]
impl TurnBoundary for Continuation {
    async fn before_turn(&self, turn: &TurnStart) -> Result<TurnOpening, BoundaryError> {
        if turn.number == 1 && !turn.resumed {
            self.inherit_notes()
                .await
                .map_err(|error| BoundaryError::Storage(error.to_string()))?;
        }
        self.inner.before_turn(turn).await
    }

    async fn after_turn(&self, turn: &TurnEnd) -> Result<TurnReport, BoundaryError> {
        self.inner.after_turn(turn).await
    }

    async fn accepts_answer(&self) -> bool {
        self.inner.accepts_answer().await
    }

    fn follows_calls(&self) -> bool {
        self.inner.follows_calls()
    }

    async fn on_call(&self, activity: &CallActivity) -> Result<(), BoundaryError> {
        self.inner.on_call(activity).await
    }

    fn wants_to_stop(&self) -> Option<String> {
        self.inner.wants_to_stop()
    }
}
