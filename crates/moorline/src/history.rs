//! What tasks did to their folders: diffs and rewinds.

use std::{
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use moorline_checkpoint::{
    Checkpoints, DiffOptions, DiffReport, FileDiff, RewindOptions, RewindReport, Timeline,
};
use moorline_engine::TaskView;
use moorline_store::{Attachment, TaskId};

use crate::{
    Error, Moorline, blocking::blocking, continuation, stack::existing_folder,
    stored_files::StoredFiles,
};

/// How far to rewind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RewindTarget {
    /// To just before this turn, counted from 1.
    BeforeTurn(u32),
    /// To just before the last rewind.
    Undo,
    /// To just before the last undo.
    Redo,
}

impl Moorline {
    /// This machine's checkpoints. A task's session in them is its handle.
    pub fn checkpoints(&self) -> &Checkpoints {
        self.workspaces.checkpoints()
    }

    /// The task's timeline in `folder`, after fetching what other machines have added to it, and its stored files.
    async fn timeline(
        &self,
        view: &TaskView,
        folder: &Path,
    ) -> Result<(Timeline, StoredFiles), Error> {
        if view.task.flow.is_some() {
            return Err(moorline_engine::EngineError::IsFlow(view.task.id).into());
        }
        let stored_files = StoredFiles::of(self.engine(), self.checkpoints(), view, folder).await?;
        stored_files.fetch().await?;
        Ok((self.checkpoints().timeline(&view.task.id.to_string(), folder), stored_files))
    }

    /// What a task's agent has changed so far, less what was rewound.
    ///
    /// # Errors
    /// If the task is a flow, or it or its checkpoints cannot be read.
    pub async fn diff(&self, task: TaskId) -> Result<Vec<FileDiff>, Error> {
        Ok(self.diff_with(task, DiffOptions::new()).await?.files)
    }

    /// As [`diff`](Self::diff), and says what that leaves out.
    ///
    /// # Errors
    /// As [`diff`](Self::diff), and if one of the paths is unknown.
    pub async fn diff_with(&self, task: TaskId, options: DiffOptions) -> Result<DiffReport, Error> {
        let view = self.engine().inspect(task).await?;
        let (timeline, _) =
            self.timeline(&view, view.folder.as_ref().unwrap_or(&view.workspace)).await?;
        let mut report = blocking(move || timeline.diff_with(&options)).await?;
        report.notes.extend(self.changes_above_folder(&view.task).await?);
        Ok(report)
    }

    /// Makes paths that a person typed in the folder `here` relative to a task's folder, or to `folder`. They start at
    /// `here` if that lies within it, as with git, and else at its top.
    ///
    /// # Errors
    /// If a path lies outside the task's folder, or the task cannot be read.
    pub async fn paths_in_task(
        &self,
        task: TaskId,
        folder: Option<&Path>,
        here: &Path,
        paths: &[PathBuf],
    ) -> Result<Vec<PathBuf>, Error> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let (top, private) = match folder {
            Some(folder) => (folder.to_owned(), None),
            None => self.engine().inspect(task).await.map(|view| (view.workspace, view.folder))?,
        };
        let (here, paths) = (here.to_owned(), paths.to_vec());
        blocking(move || {
            // A path in the workspace stands for the same in a private copy.
            let is_meant = |private: &PathBuf| {
                paths.iter().any(|path| path.starts_with(private))
                    || here.canonicalize().is_ok_and(|here| here.starts_with(private))
            };
            let top = private.filter(is_meant).unwrap_or(top);
            let top = top.canonicalize().unwrap_or(top);
            let start = here.canonicalize().ok().filter(|here| here.starts_with(&top));
            paths
                .iter()
                .map(|path| within(&top, start.as_ref().unwrap_or(&top), path))
                .collect::<Result<_, _>>()
        })
        .await
    }

    /// Rewinds a task's folder, or `folder`. Nobody can drive the task meanwhile.
    ///
    /// # Errors
    /// [`Error::Running`] while someone drives the task, and
    /// [`CheckpointError::Conflicts`](moorline_checkpoint::CheckpointError::Conflicts) if someone has changed the same
    /// files since; nothing is touched then. Also if there is no such turn, or the task is a flow or cannot be read.
    pub async fn rewind(
        &self,
        task: TaskId,
        folder: Option<&Path>,
        target: RewindTarget,
        options: RewindOptions,
    ) -> Result<RewindReport, Error> {
        self.rewind_paths(task, folder, target, &[], options).await
    }

    /// As [`rewind`](Self::rewind), for these paths in that folder and all below them, unless there are none.
    ///
    /// # Errors
    /// As [`rewind`](Self::rewind), and if a path is unknown, or paths are given for an undo or a redo.
    pub async fn rewind_paths(
        &self,
        task: TaskId,
        folder: Option<&Path>,
        target: RewindTarget,
        paths: &[PathBuf],
        options: RewindOptions,
    ) -> Result<RewindReport, Error> {
        if !paths.is_empty() && !matches!(target, RewindTarget::BeforeTurn(_)) {
            return Err(Error::Invalid(
                "an undo or a redo is of a whole rewind, and takes no paths".into(),
            ));
        }
        let lock = self.engine().store().try_hold(task).await?.ok_or(Error::Running(task))?;
        // Shared with the work, so that the lock outlasts a rewind whose future is dropped.
        let lock = Arc::new(lock);
        let report = self
            .rewind_held(task, folder, target, paths.to_vec(), options, Arc::clone(&lock))
            .await;
        if let Some(lock) = Arc::into_inner(lock) {
            lock.detach().await;
        }
        report
    }

    async fn rewind_held(
        &self,
        task: TaskId,
        folder: Option<&Path>,
        target: RewindTarget,
        paths: Vec<PathBuf>,
        options: RewindOptions,
        lock: Arc<Box<dyn Attachment>>,
    ) -> Result<RewindReport, Error> {
        let view = self.engine().inspect(task).await?;
        if let RewindTarget::BeforeTurn(turn) = target
            && !(1..=view.turns.max(1)).contains(&turn)
        {
            let turns = view.turns;
            return Err(Error::Invalid(format!(
                "there is no turn {turn}; the task has had {turns}"
            )));
        }
        let private_folder = match folder {
            None => {
                self.require_no_other_at_work(&view.task).await?;
                self.provisioner.enter(self.engine(), &view.task, &view.workspace).await?
            }
            Some(_) => None,
        };
        let private_folder = private_folder.map(|(private_folder, _)| private_folder);
        let private = private_folder.as_ref().map(|private_folder| private_folder.stay.folder());
        let folder = folder.or(private).unwrap_or(&view.workspace).to_owned();
        let folder = blocking(move || existing_folder(&folder)).await?;
        let (timeline, stored_files) = self.timeline(&view, &folder).await?;
        if !stored_files.is_empty() && view.settlement.is_none() {
            return Err(Error::Unsettled(task));
        }
        let data_dir = self.data_dir().to_owned();
        let must_store = !stored_files.is_empty() && !options.is_dry_run();
        let checkout = private_folder.as_ref().filter(|_| !options.is_dry_run());
        let checkout = checkout.map(|private_folder| private_folder.stay.checkout().clone());
        let rewind = move || {
            let _lock = lock;
            moorline_workspace::recover_edits(&data_dir, &task.to_string().into())?;
            if !options.is_dry_run() {
                continuation::note_rewind(&data_dir);
            }
            Ok::<_, Error>(match target {
                RewindTarget::BeforeTurn(turn) => timeline.rewind_paths(turn, &paths, options)?,
                RewindTarget::Undo => timeline.undo(options)?,
                RewindTarget::Redo => timeline.redo(options)?,
            })
        };
        let mut report = blocking(move || match checkout {
            Some(checkout) => checkout.around_rewind(&task.to_string(), rewind)?,
            None => rewind(),
        })
        .await?;
        if let Some(private_folder) = private_folder {
            report.notes.push("this is in the task's private folder; `moorline land --undo` takes back what has landed".into());
            private_folder.save_for_latest_task().await;
        }
        if must_store {
            stored_files.save_after_settling().await?;
        }
        Ok(report)
    }
}

/// `given`, which starts at `start`, as a path from `top`. Its last name is never followed, and need not exist.
fn within(top: &Path, start: &Path, given: &Path) -> Result<PathBuf, Error> {
    let mut path = PathBuf::new();
    for component in start.join(given).components() {
        path = path.canonicalize().unwrap_or(path);
        match component {
            Component::ParentDir => drop(path.pop()),
            name => path.push(name),
        }
    }
    let outside = || {
        Error::Invalid(format!(
            "{} is not in the task's folder, {}",
            given.display(),
            top.display()
        ))
    };
    match path.strip_prefix(top) {
        Ok(inside) if !inside.as_os_str().is_empty() => Ok(inside.into()),
        _ if path == top || path.canonicalize().is_ok_and(|real| real == top) => Ok(".".into()),
        _ => Err(outside()),
    }
}
