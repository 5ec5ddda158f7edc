//! Adds Moorline's workflow and activities to a worker.

use std::{fmt, fs, path::PathBuf};

use moorline::Moorline;
use moorline_engine::Pause;
use moorline_store::TaskId;
use temporalio_sdk::WorkerOptions;

use crate::{
    Error,
    error::require_shared_store,
    workflow::{Attacher, MoorlineTask},
};

/// Lets a Temporal worker drive Moorline tasks beside its own workflows and activities.
#[must_use]
pub struct TaskHost(Attacher);

impl TaskHost {
    /// Each task gets a folder under `root`. No person should work there, since a task's folder is reset to its stored files.
    pub fn new(moorline: Moorline, root: impl Into<PathBuf>) -> Self {
        Self(Attacher { moorline, root: root.into(), keeps_folders: false, on_pause: None })
    }

    /// Whether a task's folder stays after it settles. By default it is removed.
    pub fn keep_folders(mut self, keep: bool) -> Self {
        self.0.keeps_folders = keep;
        self
    }

    /// Tells `observer` why a task has paused, each time before Temporal tries it again. It should be quick.
    pub fn on_pause(mut self, observer: impl Fn(TaskId, &Pause) + Send + Sync + 'static) -> Self {
        self.0.on_pause = Some(Box::new(observer));
        self
    }

    /// Creates the root, and adds the workflow `MoorlineTask` and the activities `Attacher::drive` and `Attacher::cancel`.
    /// No other option changes. Blocks.
    ///
    /// # Errors
    /// [`Error::StoreNotShared`] with the file store, [`Error::Folder`] if the root cannot be made, [`Error::Moorline`]
    /// if the `Moorline` has another root, and [`Error::Register`] if the worker has that workflow already.
    pub fn register(self, options: &mut WorkerOptions) -> Result<(), Error> {
        let Self(mut attacher) = self;
        require_shared_store(&attacher.moorline)?;
        let path = attacher.root;
        let real = fs::create_dir_all(&path).and_then(|()| path.canonicalize());
        attacher.root = real.map_err(|cause| Error::Folder { path, cause })?;
        attacher.moorline.own_folders_below(&attacher.root)?;
        options.register_workflow::<MoorlineTask>()?.register_activities(attacher);
        Ok(())
    }
}

impl fmt::Debug for TaskHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskHost").field("root", &self.0.root).finish_non_exhaustive()
    }
}
