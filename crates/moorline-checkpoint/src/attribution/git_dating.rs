//! Says whether the changes to git's state fell within a call.
//!
//! A file's time tells only of its last change. A branch may have been moved before that, and `git status` writes the
//! index without changing it. So the reflog and the births of git's objects are asked too.

use std::path::Path;

use super::dating::{Span, When};
use crate::{
    git::{self, GitChange, Repo},
    objects::Batch,
};

/// One answer for each of `changes`.
pub(super) fn date(
    span: &Span,
    folder: &Path,
    batch: &Batch<'_>,
    changes: &[GitChange],
) -> Vec<When> {
    if span.is_whole() {
        return vec![When::During; changes.len()];
    }
    let Some(repo) = Repo::around(folder) else { return vec![When::Unclear; changes.len()] };
    let dater = Dater { span, repo, batch };
    let mut times: Vec<_> = changes.iter().map(|change| dater.of_moves(change)).collect();
    let of_references = changes.iter().zip(&times).filter(|(change, _)| change.is_reference());
    let of_references = of_references.map(|(_, &when)| when);
    let others_move = of_references.reduce(When::agreed).filter(|when| when.is_outside());
    for (change, when) in changes.iter().zip(&mut times) {
        if change.item == git::INDEX && *when != When::Before {
            *when = dater.of_staging(change, *when, others_move);
        }
    }
    times
}

struct Dater<'a> {
    span: &'a Span,
    repo: Repo,
    batch: &'a Batch<'a>,
}

impl Dater<'_> {
    /// When the item was last written, unless it was first moved on the other side of the call's beginning or end.
    fn of_moves(&self, change: &GitChange) -> When {
        let files = self.repo.files_of(&change.item);
        let last = files.iter().find_map(|file| self.span.of_file(file)).unwrap_or(When::Unclear);
        if last == When::Before || !change.is_between_commits() {
            return last;
        }
        let first = match self.repo.first_move(change) {
            // Packing the references writes them too.
            Some(first) if first.is_the_only && files[0].exists() => last,
            Some(first) => self
                .span
                .of_birth(&self.repo.loose_object(first.to))
                .unwrap_or_else(|| self.span.of_second(first.second)),
            None => When::Unclear,
        };
        match (first, last) {
            // The reflog's seconds are too coarse to doubt every move early in a call.
            (When::Unclear, When::During) => When::During,
            (first, last) => first.agreed(last),
        }
    }

    /// `others_move` is when someone else moved HEAD, if nobody else did.
    fn of_staging(&self, change: &GitChange, written: When, others_move: Option<When>) -> When {
        let Some(paths) = git::restaged(self.batch, change) else { return When::Unclear };
        let is_committed = self.repo.committed();
        let of_path = |(path, blob): &(Vec<u8>, _)| {
            let born =
                Option::and_then(*blob, |blob| self.span.of_birth(&self.repo.loose_object(blob)));
            others_move
                .filter(|_| is_committed(path, *blob))
                .or(born.filter(|when| when.is_outside()))
                .unwrap_or(if written == When::During { written } else { When::Unclear })
        };
        paths.iter().map(of_path).reduce(When::agreed).unwrap_or(written)
    }
}
