//! Sorts the differences that a stretch shows into three kinds: the agent's, someone else's and unsure.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{
    WorkEnd,
    dating::{CallSpan, Timing},
    edits::{Edits, PathEdits},
    git_dating,
};
use crate::{
    apply::is_scratch,
    change::{Change, ChangeList, join},
    entry::{Entry, SkipReason},
    error::Result,
    git::GitChanges,
    ledger::{Cause, OpenStretch, Stretch},
    neighbours::OthersChanges,
    objects::Batch,
    path::{self, RelPath},
    spool::Spool,
    worktree::Worktree,
};

const MAX_SKIPS_LISTED: usize = 400;

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Agent,
    Unsure,
    /// It is someone else's.
    Other,
    /// It came about when the call ended, or after. An agent that does not wait may have been in its next call by then.
    Late {
        unsure: bool,
    },
}

/// Changes that a call's closing checkpoint shows, but that may have come after it.
#[derive(Default)]
pub(crate) struct LateChanges {
    /// Those that may be the call's own, and those that are not.
    pub(crate) unclear: Vec<Change>,
    pub(crate) after: Vec<Change>,
    /// Here `unsure` marks the first kind.
    pub(crate) git: GitChanges,
}

/// Sorts the changes of one stretch.
pub(super) struct ChangeSorter<'a> {
    worktree: &'a Worktree,
    cause: &'a Cause,
    /// Everything counts as the agent's, as the caller asked and as format 1 had it.
    takes_all: bool,
    ending: WorkEnd,
    span: CallSpan,
    heard: OthersChanges,
    agents: Vec<Change>,
    unsure: Vec<Change>,
    late: LateChanges,
    /// Someone else's, going by their times.
    left_alone: Vec<RelPath>,
}

impl<'a> ChangeSorter<'a> {
    pub(super) fn new(
        worktree: &'a Worktree,
        open: &OpenStretch<'a>,
        ending: WorkEnd,
        span: CallSpan,
        heard: OthersChanges,
    ) -> Self {
        let takes_all = open.opening.setting.is_none() || open.is_widened();
        let (agents, unsure, late, left_alone) = Default::default();
        let cause = open.opening.cause();
        Self { worktree, cause, takes_all, ending, span, heard, agents, unsure, late, left_alone }
    }

    /// `is_shared` says that another session may have had a hand in it.
    fn owner(&self, when: Timing, is_shared: bool) -> Owner {
        let is_call = matches!(self.cause, Cause::Command | Cause::Tool);
        match (when, self.ending) {
            _ if self.takes_all => Owner::Agent,
            (Timing::After, WorkEnd::Told(_)) if !is_shared => Owner::Late { unsure: false },
            (Timing::Unclear, WorkEnd::Told(_)) if !is_shared => Owner::Late { unsure: true },
            (Timing::Before | Timing::After, _) => Owner::Other,
            (Timing::Unclear, _) | (_, WorkEnd::Unknown) => Owner::Unsure,
            (Timing::During, _) if is_call && !is_shared => Owner::Agent,
            (Timing::During, _) => Owner::Unsure,
        }
    }

    /// Returns the changes to git's state that belong to the stretch.
    pub(super) fn git(&mut self, batch: &Batch<'_>, found: GitChanges) -> GitChanges {
        let mut kept = GitChanges { repository: found.repository.clone(), ..GitChanges::default() };
        self.late.git = kept.clone();
        let times = git_dating::date(&self.span, &self.worktree.path, batch, &found.items);
        for (mut change, when) in found.items.into_iter().zip(times) {
            let (list, unsure) = match self.owner(when, self.heard.git) {
                Owner::Agent => (&mut kept, false),
                Owner::Unsure => (&mut kept, true),
                Owner::Late { unsure } => (&mut self.late.git, unsure),
                Owner::Other => continue,
            };
            change.unsure = unsure;
            list.items.push(change);
        }
        kept
    }

    /// Sorts the changes to files: first the paths that were edited by name, then the rest. `found` is how the whole
    /// folder differs, if it was compared.
    pub(super) fn files(
        &mut self,
        batch: &Batch<'_>,
        found: Option<Vec<Change>>,
        mut edits: Edits,
        is_opened_here: bool,
    ) -> Result<()> {
        let compares_whole_folder = found.is_some();
        let mut found: BTreeMap<_, _> =
            found.into_iter().flatten().map(|change| (change.path.clone(), change)).collect();
        for (path, PathEdits { mut done, under_way, mut unsure }) in
            std::mem::take(&mut edits.by_path)
        {
            let whole = found.remove(&path);
            let known = under_way.or(done.last().map(|edit| edit.new)).flatten();
            let needs_look = compares_whole_folder || under_way.is_some();
            let now = if needs_look { self.worktree.save(batch, &path, None)? } else { known };
            if let Some(old) = under_way.filter(|&old| old != now) {
                let change = Change { path: path.clone(), old, new: now };
                unsure |= !is_opened_here
                    && !self.takes_all
                    && !self.is_from_cut_off_edit(&edits, &change);
                done.push(change);
            }
            if compares_whole_folder {
                let first = done.first().map_or(now, |edit| edit.old);
                let first =
                    whole.map(|whole| whole.old).filter(|old| is_saved(*old)).unwrap_or(first);
                (done, unsure) = self.with_gaps(&path, [first, now], done, unsure);
            }
            let list = if unsure { &mut self.unsure } else { &mut self.agents };
            list.extend(join(done));
        }
        let found: Vec<_> = found.into_values().collect();
        let times = self.span.of_changes(&self.worktree.path, &found);
        for (change, when) in found.into_iter().zip(times) {
            match self.owner_at(&change, when) {
                Owner::Agent => self.agents.push(change),
                Owner::Unsure => self.unsure.push(change),
                Owner::Late { unsure: true } => self.late.unclear.push(change),
                Owner::Late { unsure: false } => self.late.after.push(change),
                Owner::Other if self.heard.explains(&change) => {}
                Owner::Other => self.left_alone.push(change.path),
            }
        }
        Ok(())
    }

    fn owner_of(&self, change: &Change) -> Owner {
        self.owner_at(change, self.span.of_change(&self.worktree.path, change))
    }

    fn owner_at(&self, change: &Change, when: Timing) -> Owner {
        if !self.takes_all && self.heard.explains(change) {
            return Owner::Other;
        }
        // Their edit made a new file during the call, so the file's birth says nothing of the call.
        let is_theirs_and_changed_later = || {
            matches!(self.ending, WorkEnd::Killed(_))
                && self.heard.edited_first(change)
                && self.span.of_file(&self.worktree.full(&change.path)) == Some(Timing::After)
        };
        let when = if when == Timing::Unclear && is_theirs_and_changed_later() {
            Timing::After
        } else {
            when
        };
        self.owner(when, self.heard.may_share(change))
    }

    /// Whether an edit that a crash cut short is all that has changed the path.
    fn is_from_cut_off_edit(&self, edits: &Edits, change: &Change) -> bool {
        let by_its_time = || {
            self.ending != WorkEnd::Unknown
                && self.span.of_change(&self.worktree.path, change) == Timing::During
        };
        edits.expects(change.new).unwrap_or_else(by_its_time)
    }

    /// Fills the gaps between a path's edits. A gap is a change that no edit explains, on the way from `first` to
    /// `now`. It is left out if it is someone else's. Also returns whether the path is now unsure.
    fn with_gaps(
        &self,
        path: &RelPath,
        [first, now]: [Option<Entry>; 2],
        edits: Vec<Change>,
        mut unsure: bool,
    ) -> (Vec<Change>, bool) {
        let (mut all, mut state) = (Vec::new(), first);
        for edit in edits.into_iter().map(Some).chain([None]) {
            let gap = Change {
                path: path.clone(),
                old: state,
                new: edit.as_ref().map_or(now, |edit| edit.old),
            };
            let owner = match &edit {
                _ if gap.old == gap.new => Owner::Other,
                None => self.owner_of(&gap),
                // The file's time is that of the edit that followed.
                Some(_) if !self.takes_all && self.heard.explains(&gap) => Owner::Other,
                Some(_) => self.owner(Timing::During, self.heard.may_share(&gap)),
            };
            if matches!(owner, Owner::Agent | Owner::Unsure | Owner::Late { unsure: true }) {
                unsure |= owner != Owner::Agent;
                all.push(gap);
            }
            state = edit.as_ref().map_or(now, |edit| edit.new);
            all.extend(edit);
        }
        (all, unsure)
    }

    /// Puts the changes, and the contents that only the spool has, in `batch`, and names them in `stretch`.
    pub(super) fn store(
        &mut self,
        batch: &Batch<'_>,
        spool: &Spool,
        stretch: &mut Stretch,
    ) -> Result<()> {
        let changes = self.agents.iter().chain(&self.unsure);
        let wanted: HashSet<_> =
            changes.flat_map(|c| [c.old, c.new]).filter_map(|e| e?.content()).collect();
        spool.copy_to(batch, |id| wanted.contains(&id))?;
        stretch.changes = stretch.store(batch, std::mem::take(&mut self.agents))?;
        stretch.unsure = stretch.store(batch, std::mem::take(&mut self.unsure))?;
        Ok(())
    }

    /// Adds the remarks for the user to `stretch`. `was_cut_off` says that it is being closed after a crash.
    pub(super) fn finish(self, stretch: &mut Stretch, was_cut_off: bool) -> LateChanges {
        let turn = stretch.turn;
        if was_cut_off && self.takes_all {
            let note =
                "was cut off, so all that changed until it was next opened counts as its work";
            stretch.notes.push(format!("turn {turn} {note}"));
        }
        if matches!(self.ending, WorkEnd::Killed(_)) && !self.left_alone.is_empty() {
            // A file's time tells only of its last change, so an earlier one by the killed call cannot be seen.
            let paths = path::list(self.left_alone.iter());
            let remark =
                "was killed, and so left alone whole, even if its last call had changed them too";
            stretch.remarks.push(format!("changed after turn {turn} {remark}: {paths}"));
        } else {
            stretch.note_left_alone(self.left_alone.iter());
        }
        self.late
    }
}

fn is_saved(entry: Option<Entry>) -> bool {
    entry.and_then(Entry::skip_reason).is_none()
}

impl Stretch {
    /// Stores a list of changes, without the paths whose old state was never saved and new ones that are ignored.
    pub(crate) fn store(
        &mut self,
        batch: &Batch<'_>,
        mut changes: Vec<Change>,
    ) -> Result<Option<ChangeList>> {
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        let mut kept = Vec::new();
        for change in changes {
            match change.old.or(change.new).and_then(Entry::skip_reason) {
                Some(reason) => {
                    let is_listed =
                        change.path.ancestors().any(|above| self.skipped.contains_key(&above));
                    if !is_listed
                        && reason != SkipReason::Excluded
                        && self.skipped.len() < MAX_SKIPS_LISTED
                    {
                        self.skipped.insert(change.path, reason);
                    }
                }
                None if change.old == change.new || is_scratch(&change.path) => {}
                None => {
                    self.skipped.remove(&change.path);
                    kept.push(change);
                }
            }
        }
        (!kept.is_empty()).then(|| ChangeList::new(batch, kept)).transpose()
    }

    /// Tells the user which changes were put down to someone else only because of their times.
    pub(crate) fn note_left_alone<'a>(&mut self, paths: impl Iterator<Item = &'a RelPath>) {
        let paths: BTreeSet<_> = paths.filter(|path| !is_scratch(path)).collect();
        if !paths.is_empty() {
            let (turn, paths) = (self.turn, path::list(paths.into_iter()));
            self.remarks.push(format!(
                "changed in turn {turn} while none of its calls ran, and so not counted as its work: {paths}"
            ));
        }
    }
}
