//! Hunks: how the files that a session has touched differ from their baselines, and who made each difference.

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
    ledger::{self, Attributed, Record},
    log::Survives,
    objects::Id,
    path::RelPath,
    store::Access,
    timeline::{State, Timeline},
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
    /// Stays the same while other hunks are accepted or rejected, unless they are its twins.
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
pub struct HunkTracker(pub(crate) Timeline);

/// A file's past as this session knows it.
struct Past {
    baseline: Option<Entry>,
    first: Option<Entry>,
    versions: Vec<(Option<Entry>, Author)>,
}

/// A hunk, and what it takes to accept or reject it.
struct Found {
    hunk: Hunk,
    path: RelPath,
    baseline: Option<Entry>,
    now: Option<Entry>,
    /// `None` for the whole file.
    lines: Option<Edit>,
}

/// Line numbers from 0.
struct Edit {
    old: Range<usize>,
    new: Range<usize>,
}

impl Timeline {
    /// The session's hunks.
    pub fn hunk_tracker(&self) -> HunkTracker {
        HunkTracker(self.clone())
    }
}

impl HunkTracker {
    /// The history that it reads.
    pub fn timeline(&self) -> &Timeline {
        &self.0
    }

    /// Follows one more file, from how it is now.
    pub fn track(&self, path: &Path) -> Result<()> {
        let outside = || CheckpointError::OutsideFolder(path.into());
        let path = RelPath::inside(&self.0.folder, path).ok_or_else(outside)?;
        let mut state = self.0.state()?;
        let access = self.0.store.access()?;
        if self.pasts(&access, &state)?.contains_key(&path) {
            return Ok(());
        }
        let batch = self.0.store.objects.batch()?;
        let baseline = self.0.worktree()?.save(&batch, &path, None)?;
        batch.commit()?;
        state.ledger.append(vec![Record::Accepted { path, baseline }], Survives::PowerLoss)
    }

    /// The hunks that are neither accepted nor rejected, by path and line.
    pub fn hunks(&self) -> Result<Vec<Hunk>> {
        let state = self.0.state()?;
        if state.ledger.records.is_empty() {
            return Ok(Vec::new());
        }
        let found = self.find(&self.0.store.access()?, &state)?;
        Ok(found.into_iter().map(|found| found.hunk).collect())
    }

    /// Makes a hunk part of the baseline. The file does not change, and a rewind still reverses it.
    pub fn accept(&self, id: &str) -> Result<()> {
        let mut state = self.0.state()?;
        let access = self.0.store.access()?;
        let Found { hunk, path, baseline, now, lines } = self.named(&access, &state, id)?;
        let baseline = match lines {
            Some(edit) => self.splice(baseline, edit.old, &hunk.new)?,
            None => now,
        };
        state.ledger.append(vec![Record::Accepted { path, baseline }], Survives::PowerLoss)
    }

    /// Takes a hunk out of the file. Not while a turn is running.
    pub fn reject(&self, id: &str) -> Result<()> {
        let mut state = self.0.idle_state()?;
        let access = self.0.store.access()?;
        self.0.close(&access, &mut state, None)?;
        let _lock = self.0.lock_folder();
        let Found { hunk, path, baseline, now, lines } = self.named(&access, &state, id)?;
        let new = match lines {
            Some(edit) => self.splice(now, edit.new, &hunk.old)?,
            None => baseline,
        };
        let (objects, worktree) = (&self.0.store.objects, self.0.worktree()?);
        let mut plan = FilePlan::default();
        let (old, _) = worktree.read(&path)?;
        plan.changes.insert(path.clone(), Change { path: path.clone(), old, new });
        plan.provide_parents(&worktree, &objects.batch()?)?;
        if old != now || !plan.conflicts.is_empty() {
            return Err(CheckpointError::Conflicts(vec![Conflict::Path(hunk.path)]));
        }
        self.0.neighbours(&worktree).tell_edited(plan.changes.values())?;
        apply(&worktree, &self.0.store, &plan.changes.into_values().collect::<Vec<_>>())?;
        state.ledger.append(vec![Record::Rejected { path, old, new }], Survives::PowerLoss)
    }

    fn named(&self, access: &Access, state: &State, id: &str) -> Result<Found> {
        let found = self.find(access, state)?.into_iter().find(|found| found.hunk.id == id);
        found.ok_or_else(|| CheckpointError::UnknownHunk(id.into()))
    }

    fn splice(
        &self,
        file: Option<Entry>,
        range: Range<usize>,
        text: &[u8],
    ) -> Result<Option<Entry>> {
        let bytes = self.0.content(file)?;
        let mut lines = lines(&bytes);
        lines.splice(range, [text]);
        let batch = self.0.store.objects.batch()?;
        let id = batch.put(&lines.concat())?;
        batch.commit()?;
        Ok(file.map(|file| Entry { id, ..file }))
    }

    fn pasts(&self, access: &Access, state: &State) -> Result<BTreeMap<RelPath, Past>> {
        let mut pasts = BTreeMap::new();
        let start = |first| Past { baseline: first, first, versions: Vec::new() };
        let add = |pasts: &mut BTreeMap<_, Past>, Change { path, old, new }, author| {
            let past = pasts.entry(path).or_insert_with(|| start(old));
            past.versions.extend([(old, Author::SomeoneElse), (new, author)]);
        };
        for in_force in ledger::in_force(&self.0.records_so_far(access, state)?) {
            match in_force.record.clone() {
                Record::Closed(ledger::Stretch { turn, .. }) => {
                    for Attributed { change, unsure } in in_force.changes(&self.0.store.objects)? {
                        add(
                            &mut pasts,
                            change,
                            if unsure { Author::SomeoneElse } else { Author::Agent { turn } },
                        );
                    }
                }
                Record::Rejected { path, old, new } => {
                    add(&mut pasts, Change { path, old, new }, Author::SomeoneElse);
                }
                Record::Accepted { path, baseline } => {
                    pasts.entry(path).or_insert_with(|| start(baseline)).baseline = baseline;
                }
                _ => {}
            }
        }
        Ok(pasts)
    }

    fn find(&self, access: &Access, state: &State) -> Result<Vec<Found>> {
        let mut pasts = self.pasts(access, state)?;
        let (worktree, batch) = (self.0.worktree()?, self.0.store.objects.batch()?);
        for (path, past) in &mut pasts {
            let known = past.versions.last().map_or(past.first, |version| version.0);
            past.versions.push((worktree.save(&batch, path, known)?, Author::SomeoneElse));
        }
        batch.commit()?;
        let mut found = Vec::new();
        for (path, past) in pasts {
            found.extend(self.find_in(&path, &past)?);
        }
        Ok(found)
    }

    fn find_in(&self, path: &RelPath, past: &Past) -> Result<Vec<Found>> {
        let now = past.versions.last().and_then(|version| version.0);
        let [baseline, now] =
            [past.baseline, now].map(|side| side.filter(|entry| !entry.is_folder()));
        if baseline == now || [baseline, now].iter().flatten().any(|e| e.content().is_none()) {
            return Ok(Vec::new());
        }
        let (old, new) = (self.0.content(baseline)?, self.0.content(now)?);
        let mut twins = HashMap::<Id, usize>::new();
        let mut found = |author, old: Vec<u8>, new: Vec<u8>, lines: Option<Edit>| {
            let text = Id::of(&[&path.0[..], &Id::of(&old).0, &Id::of(&new).0].concat());
            let twin = twins.entry(text).and_modify(|count| *count += 1).or_default();
            let id = format!("{:016x}-{twin}", text.short());
            let line = lines.as_ref().map_or(0, |edit| edit.new.start) + 1;
            let kind = ChangeKind::of(baseline, now);
            let hunk = Hunk { id, path: path.to_path_buf(), kind, author, line, old, new };
            Found { hunk, path: path.clone(), baseline, now, lines }
        };
        let is_file = |side: Option<Entry>| side.is_some_and(|entry| entry.kind == Kind::File);
        if !is_file(baseline) || !is_file(now) || old == new || old.contains(&0) || new.contains(&0)
        {
            let earliest = past.versions.iter().rev().take_while(|version| version.0 == now).last();
            let author = earliest.map_or(Author::SomeoneElse, |version| version.1);
            return Ok(vec![found(author, old, new, None)]);
        }
        let blame = self.blame(past)?;
        let (old_lines, new_lines) = (lines(&old), lines(&new));
        let hunks = edits(&old, &new)?.into_iter().map(|edit| {
            let Range { start, end } = edit.new;
            let slots =
                if start == end { 2 * start..2 * start + 1 } else { 2 * start + 1..2 * end };
            let latest = blame[slots].iter().flatten().max();
            let author = latest.map_or(Author::SomeoneElse, |&version| past.versions[version].1);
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
    fn blame(&self, past: &Past) -> Result<Vec<Option<usize>>> {
        let mut text = self.0.content(past.first)?;
        let mut blame = vec![None; 2 * lines(&text).len() + 1];
        for (version, (entry, _)) in past.versions.iter().enumerate() {
            let next = self.0.content(*entry)?;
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
