//! Records edits of known paths. They are the agent's whatever else goes on in the folder, and cost no sync.

use std::{collections::BTreeMap, path::Path, time::SystemTime};

use super::{Timeline, TimelineState};
use crate::{
    change::Change,
    entry::Entry,
    error::Result,
    file_time,
    ledger::{Cause, LedgerRecord},
    log::Survives,
    neighbours::NeighbourNote,
    objects::Id,
    path::RelPath,
    store::StoreAccess,
    tree,
};

impl Timeline {
    /// Saves these paths ahead of an edit, even if they are ignored; those outside the folder are passed over. The edit
    /// lasts until [`after_edits`](Self::after_edits), or else until the turn's end. Outside a turn it does nothing.
    ///
    /// # Errors
    /// [`TooLarge`](crate::CheckpointError::TooLarge) comes once a turn, which may then go on unrecorded. After any
    /// other error the paths have not been saved, so do not edit them.
    pub fn before_edits<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
        self.touch(paths.into_iter().map(|path| (path, None)))
    }

    /// As [`before_edits`](Self::before_edits), with the bytes that each path is to hold. Give none for a path that is
    /// removed, or that another of them is moved to. After a crash, any other content found there is unsure.
    ///
    /// # Errors
    /// As [`before_edits`](Self::before_edits).
    pub fn before_writes<'a>(
        &self,
        writes: impl IntoIterator<Item = (&'a Path, &'a [u8])>,
    ) -> Result<()> {
        self.touch(writes.into_iter().map(|(path, bytes)| (path, Some(Id::of(bytes)))))
    }

    fn touch<'a>(&self, given: impl Iterator<Item = (&'a Path, Option<Id>)>) -> Result<()> {
        let mut state = self.state()?;
        if state.turn.as_ref().is_none_or(|turn| turn.missed) {
            return Ok(());
        }
        let mut paths = BTreeMap::new();
        for (path, intended) in given {
            let Some(path) = RelPath::inside(&self.folder, path) else { continue };
            let is_missing = |above: &RelPath| !self.folder.join(above.as_path()).is_dir();
            paths.extend(path.ancestors().filter(is_missing).map(|above| (above, None)));
            paths.insert(path, intended);
        }
        if paths.is_empty() {
            return Ok(());
        }
        let access = self.store.access()?;
        self.open_for_edits(&access, &mut state)?;
        let TimelineState { ledger, turn, .. } = &mut *state;
        let Some(live) = turn.as_mut().and_then(|turn| turn.stretch.as_mut()) else {
            return Ok(());
        };
        paths.retain(|path, _| !live.under_way.contains_key(path));

        let (worktree, batch) = (self.worktree()?, self.store.objects.batch()?);
        let (mut records, mut olds, mut survives) = (Vec::new(), Vec::new(), Survives::Kill);
        for (path, intended) in paths {
            let known = match live.edited.get(&path) {
                Some(&edited) => edited,
                None => tree::lookup(&self.store.objects, live.tree, &path)?.map(Entry::shallow),
            };
            let old = worktree.save(&batch, &path, known)?;
            // Someone else's bytes are about to be overwritten, and this record is the only way to them.
            if old != known {
                survives = Survives::PowerLoss;
            }
            records.push(LedgerRecord::Touched { path: path.clone(), old, intended });
            olds.push((path, old));
        }
        batch.commit()?;
        ledger.append(records, survives)?;
        let neighbours = self.neighbours(&worktree);
        let editing =
            |(path, _): &(RelPath, _)| NeighbourNote::Editing { path: neighbours.absolute(path) };
        let told = neighbours.tell(|| olds.iter().map(editing).collect());
        live.under_way.extend(olds);
        told
    }

    /// Records what the paths of [`before_edits`](Self::before_edits) hold now, whether or not the edit worked. What
    /// changes them later is no longer the agent's.
    ///
    /// # Errors
    /// If the folder is gone, or the session's history is damaged or cannot be added to.
    pub fn after_edits(&self) -> Result<()> {
        self.record_edits(None)
    }

    /// As [`after_edits`](Self::after_edits), for an edit that `ended` a moment ago. A path that has changed again since
    /// is unsure.
    ///
    /// # Errors
    /// If the folder is gone, or the session's history is damaged or cannot be added to.
    pub fn after_edits_since(&self, ended: SystemTime) -> Result<()> {
        self.record_edits(Some(file_time::nanos(ended)))
    }

    /// Puts all that finished edits have written into packs and closed stretches, where another machine can use it.
    pub(crate) fn close_edits(
        &self,
        access: &StoreAccess,
        state: &mut TimelineState,
    ) -> Result<()> {
        match state.turn.as_ref().and_then(|turn| turn.stretch.as_ref()) {
            Some(live)
                if live.cause == Cause::Edits && !live.is_widened && live.under_way.is_empty() =>
            {
                self.close(access, state, None).map(drop)
            }
            _ => self.spool().flush(&self.store.objects),
        }
    }

    fn record_edits(&self, ended_ns: Option<i64>) -> Result<()> {
        let mut state = self.state()?;
        state.notice_lost_checkpoint();
        let TimelineState { ledger, turn, .. } = &mut *state;
        let live = turn.as_mut().and_then(|turn| turn.stretch.as_mut());
        let Some(live) = live.filter(|live| !live.under_way.is_empty()) else { return Ok(()) };
        let (_access, worktree, spool) = (self.store.access()?, self.worktree()?, self.spool());
        let (mut records, mut changes) = (Vec::new(), Vec::new());
        for (path, &old) in &live.under_way {
            let (new, bytes) = worktree.read(path)?;
            let content = new.and_then(Entry::content);
            if let Some(id) = content.filter(|_| content != old.and_then(Entry::content)) {
                spool.add(&self.store.objects, id, &bytes)?;
            }
            let is_later = |ended| {
                worktree
                    .full(path)
                    .symlink_metadata()
                    .is_ok_and(|file| file_time::ctime(&file) > ended)
            };
            let unsure = content.is_some() && new != old && ended_ns.is_some_and(is_later);
            records.push(LedgerRecord::Edited { path: path.clone(), new, unsure });
            changes.push(Change { path: path.clone(), old, new });
        }
        ledger.append(records, Survives::Kill)?;
        live.under_way.clear();
        live.edited.extend(changes.iter().map(|change| (change.path.clone(), change.new)));
        self.neighbours(&worktree).tell_edited(&changes)
    }
}
