//! Lists, accepts and rejects hunks: the runs of lines in which a file differs from its baseline, each with its author.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    path::{Path, PathBuf},
};

use git2::{DiffOptions, Patch};

use crate::{
    apply::apply,
    change::{Change, ChangeKind},
    conflict::Conflict,
    entry::{Entry, Kind},
    error::{CheckpointError, Result, git_error},
    file_plan::FilePlan,
    ledger::{self, Attributed, LedgerRecord},
    log::Survives,
    objects::Id,
    path::RelPath,
    store::StoreAccess,
    timeline::{Timeline, TimelineState},
};

/// Who made a hunk. Where edits overlap or adjoin, it is whoever came last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Author {
    /// This session's agent.
    Agent {
        /// In this turn.
        turn: u32,
    },
    /// The user, another session or another program, or it is not known who.
    SomeoneElse,
}

/// A run of changed lines. A file that is new, gone or not text is one hunk.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hunk {
    /// Stays the same while other hunks are accepted or rejected, unless they have the same text in the same file.
    pub id: String,
    /// Relative to the folder.
    pub path: PathBuf,
    /// What happened to the file.
    pub kind: ChangeKind,
    /// Who made it.
    pub author: Author,
    /// Where it starts in the file as it is now, from 1.
    pub line: usize,
    /// What the baseline has.
    pub old: Vec<u8>,
    /// What the file has.
    pub new: Vec<u8>,
}

/// One session's hunks. Cheap to clone, and every clone sees the same.
///
/// It follows the files that the session's turns changed, and those named to [`track`](Self::track).
#[derive(Clone, Debug)]
pub struct HunkTracker {
    timeline: Timeline,
}

/// A file's past as this session knows it.
struct FileHistory {
    baseline: Option<Entry>,
    first: Option<Entry>,
    /// Oldest first.
    versions: Vec<Version>,
}

struct Version {
    entry: Option<Entry>,
    author: Author,
}

/// A hunk, and what it takes to accept or reject it.
struct LocatedHunk {
    hunk: Hunk,
    path: RelPath,
    baseline: Option<Entry>,
    now: Option<Entry>,
    /// `None` for the whole file.
    lines: Option<Edit>,
}

/// The lines that a hunk replaces and those that it puts there, counted from 0.
struct Edit {
    old: Range<usize>,
    new: Range<usize>,
}

impl Timeline {
    /// The session's hunks.
    pub fn hunk_tracker(&self) -> HunkTracker {
        HunkTracker { timeline: self.clone() }
    }
}

impl HunkTracker {
    /// The history that it reads.
    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    /// Follows one more file, from how it is now.
    ///
    /// # Errors
    /// [`OutsideFolder`](CheckpointError::OutsideFolder) if the path leaves the folder or names `.git`, and
    /// [`Io`](CheckpointError::Io) if the store cannot be written.
    pub fn track(&self, path: &Path) -> Result<()> {
        let outside = || CheckpointError::OutsideFolder(path.into());
        let path = RelPath::inside(&self.timeline.folder, path).ok_or_else(outside)?;
        let mut state = self.timeline.state()?;
        let access = self.timeline.store.access()?;
        if self.histories(&access, &state)?.contains_key(&path) {
            return Ok(());
        }
        let batch = self.timeline.store.objects.batch()?;
        let baseline = self.timeline.worktree()?.save(&batch, &path, None)?;
        batch.commit()?;
        state.ledger.append(vec![LedgerRecord::Accepted { path, baseline }], Survives::PowerLoss)
    }

    /// The hunks that are neither accepted nor rejected, by path and line.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if the history or a saved content is damaged, and
    /// [`Io`](CheckpointError::Io) if the folder is gone.
    pub fn hunks(&self) -> Result<Vec<Hunk>> {
        let state = self.timeline.state()?;
        if state.ledger.records.is_empty() {
            return Ok(Vec::new());
        }
        let found = self.find(&self.timeline.store.access()?, &state)?;
        Ok(found.into_iter().map(|found| found.hunk).collect())
    }

    /// Makes a hunk part of the baseline. The file does not change, and a rewind still reverses it.
    ///
    /// # Errors
    /// [`UnknownHunk`](CheckpointError::UnknownHunk) if no hunk has this id now. Otherwise as [`hunks`](Self::hunks).
    pub fn accept(&self, id: &str) -> Result<()> {
        let mut state = self.timeline.state()?;
        let access = self.timeline.store.access()?;
        let LocatedHunk { hunk, path, baseline, now, lines } = self.named(&access, &state, id)?;
        let baseline = match lines {
            Some(edit) => self.splice(baseline, edit.old, &hunk.new)?,
            None => now,
        };
        state.ledger.append(vec![LedgerRecord::Accepted { path, baseline }], Survives::PowerLoss)
    }

    /// Takes a hunk out of the file. Not while a turn is running.
    ///
    /// # Errors
    /// [`TurnRunning`](CheckpointError::TurnRunning) during a turn, [`UnknownHunk`](CheckpointError::UnknownHunk) if no
    /// hunk has this id now, and [`Conflicts`](CheckpointError::Conflicts) if the file changes meanwhile or something
    /// else is in its way.
    pub fn reject(&self, id: &str) -> Result<()> {
        let mut state = self.timeline.idle_state()?;
        let access = self.timeline.store.access()?;
        self.timeline.close(&access, &mut state, None)?;
        let _lock = self.timeline.lock_folder();
        let LocatedHunk { hunk, path, baseline, now, lines } = self.named(&access, &state, id)?;
        let new = match lines {
            Some(edit) => self.splice(now, edit.new, &hunk.old)?,
            None => baseline,
        };
        let (objects, worktree) = (&self.timeline.store.objects, self.timeline.worktree()?);
        let mut plan = FilePlan::default();
        let (old, _) = worktree.read(&path)?;
        plan.changes.insert(path.clone(), Change { path: path.clone(), old, new });
        plan.provide_parents(&worktree, &objects.batch()?)?;
        if old != now || !plan.conflicts.is_empty() {
            return Err(CheckpointError::Conflicts(vec![Conflict::Path(hunk.path)]));
        }
        self.timeline.neighbours(&worktree).tell_edited(plan.changes.values())?;
        apply(&worktree, &self.timeline.store, &plan.changes.into_values().collect::<Vec<_>>())?;
        state.ledger.append(vec![LedgerRecord::Rejected { path, old, new }], Survives::PowerLoss)
    }

    fn named(&self, access: &StoreAccess, state: &TimelineState, id: &str) -> Result<LocatedHunk> {
        let found = self.find(access, state)?.into_iter().find(|found| found.hunk.id == id);
        found.ok_or_else(|| CheckpointError::UnknownHunk(id.into()))
    }

    /// Stores a copy of `file` in which `text` takes the place of the lines in `range`.
    fn splice(
        &self,
        file: Option<Entry>,
        range: Range<usize>,
        text: &[u8],
    ) -> Result<Option<Entry>> {
        let bytes = self.timeline.content(file)?;
        let mut lines = lines(&bytes);
        lines.splice(range, [text]);
        let batch = self.timeline.store.objects.batch()?;
        let id = batch.put(&lines.concat())?;
        batch.commit()?;
        Ok(file.map(|file| Entry { id, ..file }))
    }

    fn histories(
        &self,
        access: &StoreAccess,
        state: &TimelineState,
    ) -> Result<BTreeMap<RelPath, FileHistory>> {
        let mut histories = BTreeMap::new();
        let start = |first| FileHistory { baseline: first, first, versions: Vec::new() };
        let add = |histories: &mut BTreeMap<_, FileHistory>, Change { path, old, new }, author| {
            let history = histories.entry(path).or_insert_with(|| start(old));
            // If `old` differs from the last version, someone else has changed the file in between.
            history.versions.push(Version { entry: old, author: Author::SomeoneElse });
            history.versions.push(Version { entry: new, author });
        };
        for in_force in ledger::in_force(&self.timeline.records_so_far(access, state)?) {
            match in_force.record.clone() {
                LedgerRecord::Closed(ledger::Stretch { turn, .. }) => {
                    for Attributed { change, unsure } in
                        in_force.changes(&self.timeline.store.objects)?
                    {
                        add(
                            &mut histories,
                            change,
                            if unsure { Author::SomeoneElse } else { Author::Agent { turn } },
                        );
                    }
                }
                LedgerRecord::Rejected { path, old, new } => {
                    add(&mut histories, Change { path, old, new }, Author::SomeoneElse);
                }
                LedgerRecord::Accepted { path, baseline } => {
                    histories.entry(path).or_insert_with(|| start(baseline)).baseline = baseline;
                }
                _ => {}
            }
        }
        Ok(histories)
    }

    fn find(&self, access: &StoreAccess, state: &TimelineState) -> Result<Vec<LocatedHunk>> {
        let mut histories = self.histories(access, state)?;
        let (worktree, batch) = (self.timeline.worktree()?, self.timeline.store.objects.batch()?);
        for (path, history) in &mut histories {
            let known = history.versions.last().map_or(history.first, |version| version.entry);
            let entry = worktree.save(&batch, path, known)?;
            history.versions.push(Version { entry, author: Author::SomeoneElse });
        }
        batch.commit()?;
        let mut found = Vec::new();
        for (path, history) in histories {
            found.extend(self.find_in(&path, &history)?);
        }
        Ok(found)
    }

    fn find_in(&self, path: &RelPath, history: &FileHistory) -> Result<Vec<LocatedHunk>> {
        let now = history.versions.last().and_then(|version| version.entry);
        let [baseline, now] =
            [history.baseline, now].map(|side| side.filter(|entry| !entry.is_folder()));
        if baseline == now || [baseline, now].iter().flatten().any(|e| e.content().is_none()) {
            return Ok(Vec::new());
        }
        let (old, new) = (self.timeline.content(baseline)?, self.timeline.content(now)?);
        let mut twins = HashMap::<Id, usize>::new();
        let mut found = |author, old: Vec<u8>, new: Vec<u8>, lines: Option<Edit>| {
            let text = Id::of(&[&path.0[..], &Id::of(&old).0, &Id::of(&new).0].concat());
            let twin = twins.entry(text).and_modify(|count| *count += 1).or_default();
            let id = format!("{:016x}-{twin}", text.short());
            let line = lines.as_ref().map_or(0, |edit| edit.new.start) + 1;
            let kind = ChangeKind::of(baseline, now);
            let hunk = Hunk { id, path: path.to_path_buf(), kind, author, line, old, new };
            LocatedHunk { hunk, path: path.clone(), baseline, now, lines }
        };
        let is_file = |side: Option<Entry>| side.is_some_and(|entry| entry.kind == Kind::File);
        if !is_file(baseline) || !is_file(now) || old == new || old.contains(&0) || new.contains(&0)
        {
            let earliest =
                history.versions.iter().rev().take_while(|version| version.entry == now).last();
            let author = earliest.map_or(Author::SomeoneElse, |version| version.author);
            return Ok(vec![found(author, old, new, None)]);
        }
        let blame = self.blame(history)?;
        let (old_lines, new_lines) = (lines(&old), lines(&new));
        let hunks = edits(&old, &new)?.into_iter().map(|edit| {
            let Range { start, end } = edit.new;
            let slots =
                if start == end { 2 * start..2 * start + 1 } else { 2 * start + 1..2 * end };
            let latest = blame[slots].iter().flatten().max();
            let author =
                latest.map_or(Author::SomeoneElse, |&version| history.versions[version].author);
            found(
                author,
                old_lines[edit.old.clone()].concat(),
                new_lines[start..end].concat(),
                Some(edit),
            )
        });
        Ok(hunks.collect())
    }

    /// For the last version, which version wrote each line (odd slots) or deleted between two (even slots).
    fn blame(&self, history: &FileHistory) -> Result<Vec<Option<usize>>> {
        let mut text = self.timeline.content(history.first)?;
        let mut blame = vec![None; 2 * lines(&text).len() + 1];
        for (version, Version { entry, .. }) in history.versions.iter().enumerate() {
            let next = self.timeline.content(*entry)?;
            for Edit { old, new } in edits(&text, &next)?.into_iter().rev() {
                blame.splice(2 * old.start..=2 * old.end, vec![Some(version); 2 * new.len() + 1]);
            }
            text = next;
        }
        Ok(blame)
    }
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}

fn edits(old: &[u8], new: &[u8]) -> Result<Vec<Edit>> {
    let mut options = DiffOptions::new();
    options.context_lines(0).interhunk_lines(0).force_text(true);
    let patch = Patch::from_buffers(old, None, new, None, Some(&mut options)).map_err(git_error)?;
    // An empty side is numbered by the line before it.
    let range = |start: u32, count: u32| {
        let start = start.saturating_sub(count.min(1)) as usize;
        start..start + count as usize
    };
    let edit = |index| {
        let (hunk, _) = patch.hunk(index).map_err(git_error)?;
        let old = range(hunk.old_start(), hunk.old_lines());
        Ok(Edit { old, new: range(hunk.new_start(), hunk.new_lines()) })
    };
    (0..patch.num_hunks()).map(edit).collect()
}
