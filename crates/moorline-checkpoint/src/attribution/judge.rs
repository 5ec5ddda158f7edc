//! Sorts the differences that a stretch shows into the agent's, someone else's and unsure.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{
    Ending,
    dating::{Span, When},
    edits::{Edits, PathEdits},
    git_dating,
};
use crate::{
    apply::is_scratch,
    change::{Change, List, join},
    entry::{Entry, SkipReason},
    error::Result,
    git::GitChanges,
    ledger::{Cause, Open, Stretch},
    neighbours::Heard,
    objects::Batch,
    path::{self, RelPath},
    spool::Spool,
    worktree::Worktree,
};

const MAX_SKIPS_LISTED: usize = 400;

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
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
pub(crate) struct Late {
    /// Those that may be the call's own, and those that are not.
    pub(crate) unclear: Vec<Change>,
    pub(crate) after: Vec<Change>,
    /// Here `unsure` marks the first kind.
    pub(crate) git: GitChanges,
}

pub(super) struct Judge<'a> {
    worktree: &'a Worktree,
    cause: &'a Cause,
    /// Everything counts as the agent's, as the caller asked and as format 1 had it.
    takes_all: bool,
    ending: Ending,
    span: Span,
    heard: Heard,
    agents: Vec<Change>,
    unsure: Vec<Change>,
    late: Late,
    /// Someone else's, going by their times.
    left_alone: Vec<RelPath>,
}

impl<'a> Judge<'a> {
    pub(super) fn new(
        worktree: &'a Worktree,
        open: &Open<'a>,
        ending: Ending,
        span: Span,
        heard: Heard,
    ) -> Self {
        let takes_all = open.opening.setting.is_none() || open.is_widened();
        let (agents, unsure, late, left_alone) = Default::default();
        let cause = open.opening.cause();
        Self { worktree, cause, takes_all, ending, span, heard, agents, unsure, late, left_alone }
    }

    /// `is_shared` says that another session may have had a hand in it.
    fn verdict(&self, when: When, is_shared: bool) -> Verdict {
        let is_call = matches!(self.cause, Cause::Command | Cause::Tool);
        match (when, self.ending) {
            _ if self.takes_all => Verdict::Agent,
            (When::After, Ending::Told(_)) if !is_shared => Verdict::Late { unsure: false },
            (When::Unclear, Ending::Told(_)) if !is_shared => Verdict::Late { unsure: true },
            (When::Before | When::After, _) => Verdict::Other,
            (When::Unclear, _) | (_, Ending::Unknown) => Verdict::Unsure,
            (When::During, _) if is_call && !is_shared => Verdict::Agent,
            (When::During, _) => Verdict::Unsure,
        }
    }

    pub(super) fn git(&mut self, batch: &Batch<'_>, found: GitChanges) -> GitChanges {
        let mut kept = GitChanges { repository: found.repository.clone(), ..GitChanges::default() };
        self.late.git = kept.clone();
        let times = git_dating::date(&self.span, &self.worktree.path, batch, &found.items);
        for (mut change, when) in found.items.into_iter().zip(times) {
            let (list, unsure) = match self.verdict(when, self.heard.git) {
                Verdict::Agent => (&mut kept, false),
                Verdict::Unsure => (&mut kept, true),
                Verdict::Late { unsure } => (&mut self.late.git, unsure),
                Verdict::Other => continue,
            };
            change.unsure = unsure;
            list.items.push(change);
        }
        kept
    }

    /// `found` is how the whole folder differs, if it was compared.
    pub(super) fn files(
        &mut self,
        batch: &Batch<'_>,
        found: Option<Vec<Change>>,
        mut edits: Edits,
        attended: bool,
    ) -> Result<()> {
        let is_wide = found.is_some();
        let mut found: BTreeMap<_, _> =
            found.into_iter().flatten().map(|change| (change.path.clone(), change)).collect();
        for (path, PathEdits { mut done, under_way, mut unsure }) in
            std::mem::take(&mut edits.by_path)
        {
            let whole = found.remove(&path);
            let known = under_way.or(done.last().map(|edit| edit.new)).flatten();
            let needs_look = is_wide || under_way.is_some();
            let now = if needs_look { self.worktree.save(batch, &path, None)? } else { known };
            if let Some(old) = under_way.filter(|&old| old != now) {
                let change = Change { path: path.clone(), old, new: now };
                unsure |=
                    !attended && !self.takes_all && !self.is_from_cut_off_edit(&edits, &change);
                done.push(change);
            }
            if is_wide {
                let first = done.first().map_or(now, |edit| edit.old);
                let first =
                    whole.map(|whole| whole.old).filter(|old| is_saved(*old)).unwrap_or(first);
                (done, unsure) = self.with_gaps(&path, [first, now], done, unsure);
            }
            if unsure { &mut self.unsure } else { &mut self.agents }.extend(join(done));
        }
        let found: Vec<_> = found.into_values().collect();
        let times = self.span.of_changes(&self.worktree.path, &found);
        for (change, when) in found.into_iter().zip(times) {
            match self.verdict_at(&change, when) {
                Verdict::Agent => self.agents.push(change),
                Verdict::Unsure => self.unsure.push(change),
                Verdict::Late { unsure: true } => self.late.unclear.push(change),
                Verdict::Late { unsure: false } => self.late.after.push(change),
                Verdict::Other if self.heard.explains(&change) => {}
                Verdict::Other => self.left_alone.push(change.path),
            }
        }
        Ok(())
    }

    fn verdict_on(&self, change: &Change) -> Verdict {
        self.verdict_at(change, self.span.of_change(&self.worktree.path, change))
    }

    fn verdict_at(&self, change: &Change, when: When) -> Verdict {
        if !self.takes_all && self.heard.explains(change) {
            return Verdict::Other;
        }
        self.verdict(when, self.heard.may_share(change))
    }

    /// Whether an edit that a crash cut short is all that has changed the path.
    fn is_from_cut_off_edit(&self, edits: &Edits, change: &Change) -> bool {
        let by_its_time = || {
            self.ending != Ending::Unknown
                && self.span.of_change(&self.worktree.path, change) == When::During
        };
        edits.expects(change.new).unwrap_or_else(by_its_time)
    }

    /// Adds to a path's edits what else changed it from `first` to `now`, unless that is someone else's.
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
            let verdict = match &edit {
                _ if gap.old == gap.new => Verdict::Other,
                None => self.verdict_on(&gap),
                // The file's time is that of the edit that followed.
                Some(_) if !self.takes_all && self.heard.explains(&gap) => Verdict::Other,
                Some(_) => self.verdict(When::During, self.heard.may_share(&gap)),
            };
            if matches!(verdict, Verdict::Agent | Verdict::Unsure | Verdict::Late { unsure: true })
            {
                unsure |= verdict != Verdict::Agent;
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

    /// `was_cut_off` says that the stretch is being closed after a crash.
    pub(super) fn finish(self, stretch: &mut Stretch, was_cut_off: bool) -> Late {
        let turn = stretch.turn;
        if was_cut_off && self.takes_all {
            let note =
                "was cut off, so all that changed until it was next opened counts as its work";
            stretch.notes.push(format!("turn {turn} {note}"));
        }
        if matches!(self.ending, Ending::Killed(_)) && !self.left_alone.is_empty() {
            // Only a file's last change has a time.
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
    ) -> Result<Option<List>> {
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
        (!kept.is_empty()).then(|| List::new(batch, kept)).transpose()
    }

    /// Where times decide, a person should see what they decided.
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
