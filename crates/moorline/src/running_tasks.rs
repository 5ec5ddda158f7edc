//! Which tasks are at work in a folder on this machine, whichever process drives them.
//!
//! Each has a link in the data folder, named after it, that points to its folder. The store says whether it still runs.

use std::{
    fs, io,
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
};

use moorline_engine::Engine;
use moorline_store::TaskId;

use crate::{Error, Moorline, blocking::blocking};

/// The most tasks whose state one spawn asks the store for.
const MAX_CHECKED: usize = 32;
const MAX_NAMED: usize = 3;

fn links_folder(data_dir: &Path) -> PathBuf {
    data_dir.join("running")
}

fn link(data_dir: &Path, task: TaskId) -> PathBuf {
    links_folder(data_dir).join(task.to_string().replace('/', "-"))
}

/// Says that a task is at work, until it is dropped.
pub(crate) struct RunningMark(PathBuf);

impl RunningMark {
    /// Makes the task's link. A failure only costs others a notice, so it is logged. Blocks.
    pub(crate) fn new(data_dir: &Path, task: TaskId, folder: &Path) -> Self {
        let link = link(data_dir, task);
        let made = symlink(folder, &link).or_else(|_| {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(links_folder(data_dir))?;
            remove(&link);
            symlink(folder, &link)
        });
        if let Err(error) = made {
            tracing::debug!(%error, "a spawn into this folder will not hear of this task");
        }
        Self(link)
    }
}

impl Drop for RunningMark {
    fn drop(&mut self) {
        remove(&self.0);
    }
}

fn remove(link: &Path) {
    if let Err(error) = fs::remove_file(link) {
        tracing::trace!(%error, "a task's link is gone already");
    }
}

/// The tasks whose links point to `folder`, or above or below it. Blocks.
fn listed(data_dir: &Path, folder: &Path) -> io::Result<Vec<TaskId>> {
    let is_here = |entry: &fs::DirEntry| {
        fs::read_link(entry.path())
            .is_ok_and(|other| other.starts_with(folder) || folder.starts_with(other))
    };
    let entries = fs::read_dir(links_folder(data_dir))?.flatten().filter(is_here);
    Ok(entries
        .filter_map(|entry| entry.file_name().to_str()?.replacen('-', "/", 1).parse().ok())
        .take(MAX_CHECKED)
        .collect())
}

async fn running_in(engine: &Engine, data_dir: &Path, folder: &Path) -> Result<Vec<TaskId>, Error> {
    let (data, folder) = (data_dir.to_owned(), folder.to_owned());
    let listed =
        blocking(move || Ok::<_, Error>(listed(&data, &folder).unwrap_or_default())).await?;
    let (mut running, mut stale) = (Vec::new(), Vec::new());
    for task in listed {
        match engine.store().is_attached(task).await {
            Ok(true) => running.push(task),
            Ok(false) => stale.push(link(data_dir, task)),
            Err(error) => tracing::debug!(%error, %task, "cannot tell whether a task runs"),
        }
    }
    if !stale.is_empty() {
        // Their drivers were killed.
        let clear = move || {
            stale.iter().for_each(|link| remove(link));
            Ok::<_, Error>(())
        };
        blocking(clear).await?;
    }
    running.sort_by_key(ToString::to_string);
    Ok(running)
}

impl Moorline {
    /// What to tell someone who spawns into `folder` while other tasks run there, or above or below it. The task that
    /// this process [acts as](crate::Environment::caller) does not count.
    ///
    /// # Errors
    /// If `MOORLINE_TASK_ID` is malformed.
    pub async fn shared_folder_notice(&self, folder: &Path) -> Result<Option<String>, Error> {
        let mut others = running_in(self.engine(), self.data_dir(), folder).await?;
        let caller = self.environment().caller()?;
        others.retain(|&task| Some(task) != caller);
        let names: Vec<_> = others.iter().take(MAX_NAMED).map(ToString::to_string).collect();
        let who = match others.len() {
            0 => return Ok(None),
            1 => "another task is",
            _ => "other tasks are",
        };
        let more = if others.len() > MAX_NAMED { " and more" } else { "" };
        Ok(Some(format!(
            "{who} running in this folder ({}{more}); what changes while the commands of two tasks overlap is rewound only with --force",
            names.join(", ")
        )))
    }
}
