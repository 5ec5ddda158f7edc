//! Reads the evidence that a repository keeps of when its state changed: its files, loose objects and reflog.

use std::path::PathBuf;

use git2::Oid;

use super::{GitChange, HEAD, INDEX, OPERATION, Repo, Value, operation};
use crate::{error::Optional, path::RelPath};

/// The step that took a reference away from its old commit.
pub(crate) struct Move {
    pub(crate) to: Oid,
    /// Since 1970.
    pub(crate) second: i64,
    pub(crate) is_the_only: bool,
}

impl Repo {
    /// The files whose times tell when an item last changed. The first that exists counts.
    pub(crate) fn files_of(&self, item: &str) -> Vec<PathBuf> {
        let git = &self.git;
        match item {
            HEAD | INDEX => vec![git.path().join(item)],
            // Whatever ends an operation writes the index.
            OPERATION => operation::MARKERS
                .iter()
                .chain(&[INDEX])
                .map(|name| git.path().join(name))
                .collect(),
            branch => vec![git.commondir().join(branch), git.commondir().join("packed-refs")],
        }
    }

    /// Where git puts an object that it has just made.
    pub(crate) fn loose_object(&self, id: Oid) -> PathBuf {
        let name = id.to_string();
        self.git.commondir().join("objects").join(&name[..2]).join(&name[2..])
    }

    /// `None` if the reflog does not have it.
    pub(crate) fn first_move(&self, change: &GitChange) -> Option<Move> {
        let from = change.old.as_ref().and_then(Value::commit);
        let log = self.git.reflog(&change.item).or_log("read a reflog")?;
        let mut newest_first = log.iter().enumerate();
        let (later, entry) = newest_first.find(|(_, entry)| match from {
            Some(from) => entry.id_old() == from,
            None => entry.id_old().is_zero(),
        })?;
        let second = entry.committer().when().seconds();
        Some(Move { to: entry.id_new(), second, is_the_only: later == 0 })
    }

    /// Tells whether HEAD's commit has this object at a path, or nothing for `None`.
    pub(crate) fn committed(&self) -> impl Fn(&[u8], Option<Oid>) -> bool {
        let tree = self.git.head().and_then(|head| head.peel_to_tree()).or_log("read HEAD's tree");
        move |path, id| {
            let entry = tree.as_ref().map(|tree| tree.get_path(RelPath(path.into()).as_path()));
            entry.is_some_and(|entry| entry.ok().map(|entry| entry.id()) == id)
        }
    }
}
