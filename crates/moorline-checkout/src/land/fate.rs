//! Judges what a task has done with the uncommitted work that its folder began with.
//!
//! Only the files can say, so it compares their lines: which of the user's are still written somewhere, which have a
//! successor with most of the same words, and which are gone.

use std::collections::HashSet;

use moorline_checkpoint::trees::{Entry, Id, RelPath};

use crate::{
    error::Result,
    merge::{Contents, is_binary},
};

/// An edit may replace a line or two. If this many are all gone from a tracked file, the task has thrown them away.
pub(super) const LINES_OF_A_PASSAGE: usize = 3;
/// With more pairs of lines to compare, none is taken for an edit of another.
const MAX_PAIRS: usize = 4_000_000;

pub(super) type Lines = HashSet<Vec<u8>>;

/// A text's distinct lines, without the blank ones and lone brackets that any text has.
pub(super) fn lines_of(contents: &Contents<'_>, file: Option<Entry>) -> Result<Lines> {
    let bytes = file.map(|file| contents.read(file.id)).transpose()?.unwrap_or_default();
    let lines = bytes.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    Ok(match is_binary(&bytes) {
        true => Lines::new(),
        false => lines.filter(|line| words_of(line).next().is_some()).map(Vec::from).collect(),
    })
}

fn words_of(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|it| it.is_ascii() && !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
}

/// How many `old` lines have a successor among the `new`: one with most of their words, other than those of `older` lines.
pub(super) fn count_succeeded(old: &Lines, new: &Lines, older: &Lines) -> usize {
    if old.len() * new.len() > MAX_PAIRS {
        return old.intersection(new).count();
    }
    let new: Vec<HashSet<_>> = new.iter().map(|line| words_of(line).collect()).collect();
    let older: HashSet<_> = older.iter().flat_map(|line| words_of(line)).collect();
    let has_successor = |line: &&Vec<u8>| {
        let own: HashSet<_> = words_of(line).filter(|word| !older.contains(word)).collect();
        new.iter().any(|words| own.intersection(words).count() * 2 > own.len())
    };
    old.iter().filter(has_successor).count()
}

pub(super) fn same(
    contents: &Contents<'_>,
    path: &RelPath,
    sides: [Option<Entry>; 2],
) -> Result<bool> {
    match sides {
        [Some(one), Some(other)] => contents.same(path, one, other),
        [one, other] => Ok(one == other),
    }
}

/// A file that the task has changed, and that was not as committed. `None` is no file.
pub(super) struct DirtyFile {
    pub(super) path: RelPath,
    pub(super) committed: Option<Entry>,
    pub(super) users: Option<Entry>,
    pub(super) tasks: Option<Entry>,
    /// The uncommitted lines that the task's changes start from, and the committed ones that were gone by then.
    pub(super) added: Lines,
    pub(super) removed: Lines,
}

/// What has become of the uncommitted work in the files that a task changed.
#[derive(Default)]
pub(super) struct UncommittedWork {
    pub(super) dirty: Vec<DirtyFile>,
    /// The added lines that the task has written nowhere.
    pub(super) lost: Lines,
    /// The contents that it has written, other than a file's committed one.
    pub(super) written: HashSet<Id>,
}

pub(super) enum Fate {
    /// The work is still there, edited or moved.
    LivesOn,
    /// The task went on from this version of the file, which lacks all or part of the work.
    Dropped(Option<Entry>),
    /// Part of the work was dropped, and what the task went on from cannot be told.
    Tangled,
    /// It looks rewritten on purpose.
    Replaced,
}

impl DirtyFile {
    /// How many of the `lost` lines have no successor in the file.
    fn count_gone(&self, contents: &Contents<'_>, lost: &Lines) -> Result<usize> {
        let known = &lines_of(contents, self.committed)? | &lines_of(contents, self.users)?;
        let new = &lines_of(contents, self.tasks)? - &known;
        Ok(lost.len() - count_succeeded(lost, &new, &self.removed))
    }

    /// The user's version less those of its edits that the task has exactly taken back, if there are any.
    fn without_reverted(&self, contents: &Contents<'_>) -> Result<Option<Entry>> {
        let (Some(committed), Some(users), Some(tasks)) = (self.committed, self.users, self.tasks)
        else {
            return Ok(None);
        };
        match contents.merge_cleanly(&self.path, committed, users, tasks)? {
            Some(both) if !contents.same(&self.path, both, tasks)? => {
                contents.merge_cleanly(&self.path, both, users, tasks)
            }
            _ => Ok(None),
        }
    }
}

impl UncommittedWork {
    /// What became of one file's uncommitted work. If the task `has_cleaned`, as with `git stash`, work that is gone
    /// counts as dropped.
    pub(super) fn fate_of(
        &self,
        contents: &Contents<'_>,
        file: &DirtyFile,
        has_cleaned: bool,
    ) -> Result<Fate> {
        let DirtyFile { path, committed, users, tasks, added, removed } = file;
        let lost = added & &self.lost;
        let is_mostly_there = !added.is_empty() && lost.len() * 2 <= added.len();
        let has_moved = is_mostly_there && (lost.is_empty() || tasks.is_none());
        if has_moved || users.is_some_and(|users| self.written.contains(&users.id)) {
            return Ok(Fate::LivesOn);
        }
        if same(contents, path, [*committed, *tasks])? {
            return Ok(Fate::Dropped(*committed));
        }
        if let Some(start) = file.without_reverted(contents)? {
            return Ok(Fate::Dropped(Some(start)));
        }
        // No line can show that a binary file lives on.
        let is_opaque =
            users.map(|it| contents.read(it.id)).transpose()?.is_some_and(|it| is_binary(&it));
        let is_back =
            removed.intersection(&lines_of(contents, *tasks)?).count() * 2 > removed.len();
        if added.is_empty() && !is_opaque && !is_back {
            return Ok(Fate::LivesOn);
        }
        let gone = file.count_gone(contents, &lost)?;
        let is_all_gone = gone == added.len();
        let is_passage = is_all_gone && gone >= LINES_OF_A_PASSAGE && committed.is_some();
        let is_dropped = (has_cleaned && (gone > 0 || is_opaque))
            || (is_back && !is_mostly_there)
            || is_passage
            || tasks.is_none();
        Ok(match (is_dropped, is_all_gone) {
            (true, true) => Fate::Dropped(*committed),
            (true, false) => Fate::Tangled,
            (false, _) if is_mostly_there && !has_cleaned => Fate::LivesOn,
            (false, _) => Fate::Replaced,
        })
    }
}
