//! Says whether the changes to git's state fell within a call.
//!
//! A file's time tells only of its last change. A branch may have been moved before that, and `git status` writes the
//! index without changing it. So the reflog and the births of git's objects are asked too.

use std::path::Path;

use super::dating::{CallSpan, Timing};
use crate::{
    git::{self, GitChange, Repo},
    objects::Batch,
};

/// One answer for each of `changes`.
pub(super) fn date(
    span: &CallSpan,
    folder: &Path,
    batch: &Batch<'_>,
    changes: &[GitChange],
) -> Vec<Timing> {
    if span.is_whole() {
        return vec![Timing::During; changes.len()];
    }
    let Some(repo) = Repo::around(folder) else { return vec![Timing::Unclear; changes.len()] };
    let dater = Dater { span, repo, batch };
    let mut times: Vec<_> = changes.iter().map(|change| dater.of_moves(change)).collect();
    let of_references = changes.iter().zip(&times).filter(|(change, _)| change.is_reference());
    let of_references = of_references.map(|(_, &when)| when);
    let others_move = of_references.reduce(Timing::agreed).filter(|when| when.is_outside());
    for (change, when) in changes.iter().zip(&mut times) {
        if change.item == git::INDEX && *when != Timing::Before {
            *when = dater.of_staging(change, *when, others_move);
        }
    }
    times
}

struct Dater<'a> {
    span: &'a CallSpan,
    repo: Repo,
    batch: &'a Batch<'a>,
}

impl Dater<'_> {
    /// When the item was last written, unless it was first moved on the other side of the call's beginning or end.
    fn of_moves(&self, change: &GitChange) -> Timing {
        let files = self.repo.files_of(&change.item);
        let last = files.iter().find_map(|file| self.span.of_file(file)).unwrap_or(Timing::Unclear);
        if last == Timing::Before || !change.is_between_commits() {
            return last;
        }
        let first = match self.repo.first_move(change) {
            // Packing the references writes them too.
            Some(first) if first.is_the_only && files[0].exists() => last,
            Some(first) => self
                .span
                .of_birth(&self.repo.loose_object(first.to))
                .unwrap_or_else(|| self.span.of_second(first.second)),
            None => Timing::Unclear,
        };
        match (first, last) {
            // The reflog's seconds are too coarse to doubt every move early in a call.
            (Timing::Unclear, Timing::During) => Timing::During,
            (first, last) => first.agreed(last),
        }
    }

    /// When the index was changed. `written` is the time of its file. `others_move` is when HEAD and the branches
    /// moved, if all of them moved outside the call.
    fn of_staging(
        &self,
        change: &GitChange,
        written: Timing,
        others_move: Option<Timing>,
    ) -> Timing {
        let Some(paths) = git::restaged(self.batch, change) else { return Timing::Unclear };
        let is_committed = self.repo.committed();
        let of_path = |(path, blob): &(Vec<u8>, Option<git2::Oid>)| {
            let born = blob.and_then(|blob| self.span.of_birth(&self.repo.loose_object(blob)));
            others_move
                .filter(|_| is_committed(path, *blob))
                .or(born.filter(|when| when.is_outside()))
                .unwrap_or(if written == Timing::During { written } else { Timing::Unclear })
        };
        paths.iter().map(of_path).reduce(Timing::agreed).unwrap_or(written)
    }
}
