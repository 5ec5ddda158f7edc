//! Writes the changes of a `files` call to disk, all or none.
//!
//! New content is first staged beside its target and synced. Only renames remain after that, and what they replace is
//! kept until the last one has worked.

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::fs::fchown,
    path::Path,
};

use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use moorline_disk::crash_sweep::fail_point;

use super::{
    Change, Content, EditNote,
    intent::{Identity, Intent, PlannedStep},
};
use crate::error::Optional;

pub(super) fn commit<'a>(
    root: &Path,
    note: &EditNote,
    changes: impl Iterator<Item = &'a Change>,
) -> Result<(), String> {
    if !root.is_dir() {
        return Err(format!("the workspace {} is gone", root.display()));
    }
    let mut changes: Vec<_> =
        changes.filter(|change| change.found.is_some() || change.content.is_some()).collect();
    // Removals first: where case is ignored, `a` and `A` are one name.
    changes.sort_by_key(|change| change.content.is_some());
    let plan = changes.iter().map(|change| PlannedStep {
        target: change.path.real().into(),
        staged: change.content.as_ref().map(|_| scratch_name()),
        backup: scratch_name(),
        existed: change.found.is_some(),
    });
    let plan: Vec<_> = plan.collect();
    let mut intent = Intent::begin(note, &plan).map_err(|error| {
        format!("cannot write {}: {error}; nothing was changed", note.path().display())
    })?;
    let mut transaction = Transaction::default();
    let Err((change, error)) = transaction.run(&changes, &plan, &mut intent) else { return Ok(()) };
    let outcome = match transaction.roll_back() {
        Ok(()) => "nothing was changed".into(),
        Err(error) => format!("undoing the rest failed too ({error}); check the files"),
    };
    Err(format!("cannot change {}: {error}; {outcome}", change.path))
}

#[derive(Default)]
struct Transaction<'a> {
    steps: Vec<Step<'a>>,
    new_folders: Vec<(Dir, OsString)>,
}

struct Step<'a> {
    change: &'a Change,
    folder: Dir,
    staged: Option<String>,
    backup: Option<String>,
    placed: bool,
}

impl<'a> Transaction<'a> {
    fn run(
        &mut self,
        changes: &[&'a Change],
        plan: &[PlannedStep],
        intent: &mut Intent,
    ) -> Result<(), (&'a Change, io::Error)> {
        for (&change, planned) in changes.iter().zip(plan) {
            self.stage(change, planned).map_err(|error| (change, error))?;
        }
        // A single rename is all or none by itself, so only several need this line of the note.
        if let [first, _, ..] = changes {
            intent.staged(plan).map_err(|error| (*first, error))?;
        }
        // Checked again, since staging took a sync for each file and a person's editor honours no lock.
        for step in &self.steps {
            step.check_unchanged().map_err(|error| (step.change, error))?;
        }
        let last = self.steps.len().saturating_sub(1);
        for (index, step) in self.steps.iter_mut().enumerate() {
            step.place(index < last, &plan[index].backup).map_err(|error| (step.change, error))?;
        }
        Ok(())
    }

    fn stage(&mut self, change: &'a Change, planned: &PlannedStep) -> io::Result<()> {
        let folder = change.path.open_parent_with(|parent, name| {
            parent.create_dir(name)?;
            self.new_folders.push((parent.try_clone()?, name.into()));
            Ok(())
        })?;
        let step =
            Step { change, folder, staged: planned.staged.clone(), backup: None, placed: false };
        match change.content.as_ref().zip(planned.staged.as_ref()) {
            Some((Content::Bytes(bytes, like), name)) => {
                write_new(&step.folder, name, like.as_ref(), |file| file.write_all(bytes))?;
            }
            Some((Content::Existing(source, found), name)) => {
                let from = source.open_parent()?;
                if from.hard_link(source.name(), &step.folder, name).or_log("link", name).is_none()
                {
                    let mut source = source.open_file()?;
                    write_new(&step.folder, name, Some(found), |file| {
                        io::copy(&mut source, file).map(drop)
                    })?;
                }
            }
            None => {}
        }
        self.steps.push(step);
        Ok(())
    }

    fn roll_back(mut self) -> io::Result<()> {
        let results: Vec<_> = self.steps.drain(..).rev().map(Step::undo).collect();
        for (parent, name) in self.new_folders.iter().rev() {
            parent.remove_dir(name).or_log("remove a new folder", name);
        }
        results.into_iter().collect()
    }
}

impl Step<'_> {
    fn check_unchanged(&self) -> io::Result<()> {
        let now = match self.folder.symlink_metadata(self.change.path.name()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(identity(&found?)),
        };
        match now == self.change.found {
            true => Ok(()),
            false => Err(io::Error::other("someone else changed it just now, so `read` it again")),
        }
    }

    fn place(&mut self, keep_old: bool, backup: &str) -> io::Result<()> {
        let (folder, name) = (&self.folder, self.change.path.name());
        fail_point()?;
        if self.change.found.is_some() && (keep_old || self.staged.is_none()) {
            // A link leaves the file in place until the rename that replaces it.
            if self.staged.is_none()
                || folder.hard_link(name, folder, backup).or_log("link", name).is_none()
            {
                folder.rename(name, folder, backup)?;
            }
            self.backup = Some(backup.into());
        }
        if let Some(staged) = &self.staged {
            folder.rename(staged, folder, name)?;
            self.placed = true;
        }
        Ok(())
    }

    fn undo(mut self) -> io::Result<()> {
        let name = self.change.path.name();
        // Taken, so that a backup which cannot be put back is not deleted.
        match self.backup.take() {
            Some(backup) => {
                self.folder.rename(&backup, &self.folder, name)?;
                self.backup = Some(backup);
                Ok(())
            }
            None if self.placed => self.folder.remove_file(name),
            None => Ok(()),
        }
    }
}

impl Drop for Step<'_> {
    /// Renaming one link of a file onto another leaves both, so even a placed name is removed.
    fn drop(&mut self) {
        for name in self.staged.iter().chain(&self.backup) {
            self.folder.remove_file(name).or_log("remove a scratch file", name);
        }
    }
}

pub(super) fn identity(file: &Metadata) -> Identity {
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

/// Checkpoints know a scratch file by this shape of name.
fn scratch_name() -> String {
    format!(".moorline-{:016x}.tmp", fastrand::u64(..))
}

fn write_new(
    folder: &Dir,
    name: &str,
    like: Option<&Metadata>,
    fill: impl FnOnce(&mut cap_std::fs::File) -> io::Result<()>,
) -> io::Result<()> {
    let mode = if like.is_some() { 0o600 } else { 0o666 };
    let mut file =
        folder.open_with(name, OpenOptions::new().write(true).create_new(true).mode(mode))?;
    fill(&mut file)?;
    if let Some(like) = like {
        // Only root can give a file away, and others need not.
        fchown(&file, Some(like.uid()), Some(like.gid())).or_log("keep the owner", name);
        file.set_permissions(like.permissions())?;
    }
    file.sync_data()
}
