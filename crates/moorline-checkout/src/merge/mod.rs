//! A three-way merge of many files, like git's. *Ours* is the destination, and *theirs* is the task.

mod content;
mod renames;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use content::{Contents, has_markers, is_binary};
use moorline_checkpoint::trees::{Change, Entry, RelPath};

use self::{content::Outcome, renames::Side};
use crate::error::Result;

/// Files and links. Folders follow from their paths.
pub(crate) type Files = BTreeMap<RelPath, Entry>;

/// What the task's agent can be shown of a conflict.
#[derive(Clone, Copy)]
pub(crate) enum Conflict {
    /// A text with both sides in it, between markers.
    Marked(Entry),
    /// The task's version, or `None` if it took the file away.
    Theirs(Option<Entry>),
}

#[derive(Default)]
pub(crate) struct Merged {
    /// What is to change in ours.
    pub(crate) edits: BTreeMap<RelPath, Option<Entry>>,
    pub(crate) conflicts: BTreeMap<RelPath, Conflict>,
}

/// What lies in `folder`, at any depth.
pub(crate) fn below<'a, T>(
    paths: &'a BTreeMap<RelPath, T>,
    folder: &RelPath,
) -> impl Iterator<Item = (&'a RelPath, &'a T)> + use<'a, T> {
    let start = folder.join(b"");
    paths
        .range(start.clone()..)
        .take_while(move |(path, _)| path.as_bytes().starts_with(start.as_bytes()))
}

/// Makes the `changes` to `base` in `ours` too. Where they say what a path held, they are believed rather than `base`.
pub(crate) fn merge(
    contents: &Contents<'_>,
    mut base: Files,
    ours: &Files,
    changes: &[Change],
) -> Result<Merged> {
    let set = |files: &mut Files, side: fn(&Change) -> Option<Entry>| {
        for change in changes {
            match side(change) {
                Some(entry) => files.insert(change.path.clone(), entry),
                None => files.remove(&change.path),
            };
        }
    };
    set(&mut base, |change| change.old);
    let mut theirs = base.clone();
    set(&mut theirs, |change| change.new);
    let (ours, theirs) = Side::both(contents, &base, ours, &theirs)?;

    let mut merge =
        Merge { contents, ours, theirs, merged: Merged::default(), placed: BTreeSet::new() };
    for change in changes {
        if let Some(old) = change.old {
            merge.existing(&change.path, old)?;
        }
    }
    for change in changes {
        if let (None, Some(new)) = (change.old, change.new) {
            merge.added(&change.path, new)?;
        }
    }
    merge.note_moved_folders();
    merge.note_files_in_the_way();
    Ok(merge.merged)
}

struct Merge<'a> {
    contents: &'a Contents<'a>,
    ours: Side<'a>,
    theirs: Side<'a>,
    merged: Merged,
    /// The new paths of files that the task renamed, and that have been dealt with under their old ones.
    placed: BTreeSet<&'a RelPath>,
}

impl Merge<'_> {
    fn conflict(&mut self, path: &RelPath, theirs: Option<Entry>) {
        self.merged.edits.remove(path);
        self.merged.conflicts.insert(path.clone(), Conflict::Theirs(theirs));
    }

    fn settle(&mut self, path: &RelPath, outcome: Outcome) {
        match outcome {
            Outcome::Clean(entry) if self.ours.files.get(path) == Some(&entry) => {}
            Outcome::Clean(entry) => drop(self.merged.edits.insert(path.clone(), Some(entry))),
            Outcome::Conflict(conflict) => {
                self.merged.conflicts.insert(path.clone(), conflict);
            }
        }
    }

    /// For a file of the base that the task has changed, moved or deleted.
    fn existing(&mut self, path: &RelPath, base: Entry) -> Result<()> {
        let (ours, theirs) = (self.ours.find(path), self.theirs.find(path));
        self.placed.extend(theirs.map(|(at, _)| at));
        match (ours, theirs) {
            (None, None) => {}
            (Some((at, ours)), None) if at == path && self.contents.same(path, base, ours)? => {
                self.merged.edits.insert(path.clone(), None);
            }
            (Some((at, _)), None) => self.conflict(at, None),
            (None, Some((at, theirs))) => self.conflict(at, Some(theirs)),
            (Some((our_path, ours)), Some((their_path, theirs))) => {
                let is_moved_here = our_path == path && their_path != path;
                let moved_apart = our_path != path && their_path != path && our_path != their_path;
                // A link in the place of a file is no version of it, and does not follow it to a new name.
                let is_replaced = our_path != their_path && ours.kind != theirs.kind;
                if moved_apart
                    || is_replaced
                    || (is_moved_here && self.ours.files.contains_key(their_path))
                {
                    self.conflict(their_path, Some(theirs));
                    return Ok(());
                }
                let at = if is_moved_here { their_path } else { our_path };
                let outcome = self.contents.merge(at, Some(base), ours, theirs)?;
                self.settle(at, outcome);
                if is_moved_here {
                    self.merged.edits.insert(path.clone(), None);
                }
            }
        }
        Ok(())
    }

    fn added(&mut self, path: &RelPath, theirs: Entry) -> Result<()> {
        if !self.placed.contains(path) {
            let outcome = match self.ours.files.get(path) {
                Some(&ours) => self.contents.merge(path, None, ours, theirs)?,
                None => Outcome::Clean(theirs),
            };
            self.settle(path, outcome);
        }
        Ok(())
    }

    /// A file that one side adds to a folder which the other has moved may belong in either place.
    fn note_moved_folders(&mut self) {
        for path in self.theirs.added_where_moved(&self.ours) {
            self.conflict(path, self.theirs.files.get(path).copied());
        }
        for path in self.ours.added_where_moved(&self.theirs) {
            self.conflict(path, None);
        }
    }

    /// One side has a file where the other needs a folder.
    fn note_files_in_the_way(&mut self) {
        let Merged { edits, conflicts } = &self.merged;
        let stays = |path: &RelPath| edits.get(path) != Some(&None);
        let is_blocked = |path: &RelPath| {
            path.ancestors().any(|above| self.ours.files.contains_key(&above) && stays(&above))
                || below(self.ours.files, path).any(|(inner, _)| stays(inner))
        };
        let marked = conflicts.iter().filter_map(|(path, conflict)| match conflict {
            Conflict::Marked(entry) => Some((path, *entry)),
            Conflict::Theirs(_) => None,
        });
        let written =
            edits.iter().filter_map(|(path, entry)| Some((path, (*entry)?))).chain(marked);
        let blocked: Vec<_> = written
            .filter(|(path, _)| is_blocked(path))
            .map(|(path, entry)| (path.clone(), entry))
            .collect();
        for (path, entry) in blocked {
            self.conflict(&path, Some(entry));
        }
    }
}
