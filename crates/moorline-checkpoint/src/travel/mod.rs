//! Lets a session's files and history follow it to another machine.

mod bundle;
mod trail;

use std::{collections::HashSet, fs, path::PathBuf};

pub use bundle::Bundle;
pub(crate) use trail::Trail;

use self::{
    bundle::{Manifest, Opened, Writer},
    trail::{Mark, Step, identity},
};
use crate::{
    CheckpointError, Timeline,
    change::Change,
    disk,
    error::{At, Result},
    ledger::{self, Record},
    log::{Log, Survives},
    objects::Id,
    rewind::{
        apply::{apply, is_scratch},
        plan::FilePlan,
    },
    store::Access,
    timeline::State,
    tree::{self, Entry},
    worktree::Worktree,
};

/// A bundle is built in memory, and must fit in one value of a database.
const MAX_BUNDLE: usize = 900 << 20;

/// What [`Timeline::restore`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// How many files and folders it wrote or removed. Above zero, ignored outputs may need rebuilding.
    pub changed: usize,
    /// The folder already had that bundle, and someone has edited it since. It was left as it is.
    pub kept_edits: bool,
    /// Where copies of the files that an abandoned turn had changed were put.
    pub displaced: Option<PathBuf>,
}

fn parse(name: &str) -> Result<Id> {
    Id::parse(name).ok_or_else(|| CheckpointError::UnknownBundle(name.into()))
}

impl Timeline {
    /// Takes a snapshot, and packs what the bundle `after` and its ancestors lack: objects and
    /// history. `None` if they lack nothing. `.git` and ignored files never travel.
    ///
    /// `after` is the last bundle that the caller has stored for good, so one that was exported and
    /// then lost does no harm.
    pub fn export(&self, after: Option<&str>) -> Result<Option<Bundle>> {
        let parent = after.map(parse).transpose()?;
        let mut state = self.state()?;
        let (access, objects) = (self.store.access()?, &self.store.objects);
        let State { ledger, trail, .. } = &mut *state;
        trail.log.refresh()?;
        let chain = trail.chain(parent)?;
        let tree = self.store.snapshot(&access, &self.folder)?.tree;
        let is_idle = ledger::open(&ledger.records).is_none();
        let mark =
            Mark { folder: identity(&self.folder)?, bundle: parent, tree: is_idle.then_some(tree) };
        if chain.tree == Some(tree) && chain.ledger == ledger.records {
            return trail.mark(mark, Survives::Kill).map(|()| None);
        }
        let mut new = HashSet::new();
        tree::reach(objects, tree, &chain.objects, &mut new)?;
        ledger::reach(objects, &ledger.records, &chain.objects, &mut new)?;
        let keep = chain.ledger.iter().zip(&ledger.records).take_while(|(a, b)| a == b).count();
        let (session, records) = (self.session.to_string(), ledger.records[keep..].to_vec());
        let mut manifest =
            Manifest { session, parent, tree, keep, records, objects: Vec::from_iter(new) };
        manifest.objects.sort_unstable();
        let mut writer = Writer::new(&manifest)?;
        for &id in &manifest.objects {
            if writer.add(&objects.read(id)?) > MAX_BUNDLE {
                let limit = format!("it has over {} MiB to send", MAX_BUNDLE >> 20);
                return Err(CheckpointError::TooLarge { folder: self.folder.to_path_buf(), limit });
            }
        }
        let (name, bundle) = writer.finish();
        // If this is lost, the bundle can be imported again.
        let steps =
            vec![Step::Bundle { name, manifest }, Step::Mark(Mark { bundle: Some(name), ..mark })];
        trail.log.append(steps, Survives::Kill)?;
        Ok(Some(bundle))
    }

    /// Whether this store has exported or imported the bundle, and so has all before it too.
    pub fn has_bundle(&self, name: &str) -> Result<bool> {
        let mut state = self.state()?;
        state.trail.log.refresh()?;
        Ok(Id::parse(name).is_some_and(|name| state.trail.has(name)))
    }

    /// Takes this session's bundles, oldest first, into the store; the folder is not touched. Known
    /// ones are passed over. If any is new, the session's history becomes that of the last new one.
    pub fn import(&self, bundles: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
        let mut state = self.idle_state()?;
        let _access = self.store.access()?;
        let State { ledger, trail, .. } = &mut *state;
        trail.log.refresh()?;
        let batch = self.store.objects.batch()?;
        let (mut steps, mut names, mut last) = (Vec::new(), HashSet::new(), None);
        for bytes in bundles {
            let mut bundle = Opened::new(bytes.as_ref())?;
            let known = |name| names.contains(&name) || trail.has(name);
            if bundle.manifest.session != *self.session {
                let owner = &bundle.manifest.session;
                return Err(CheckpointError::corrupt(format_args!(
                    "a bundle is of session {owner}"
                )));
            }
            if let Some(parent) = bundle.manifest.parent.filter(|&parent| !known(parent)) {
                return Err(CheckpointError::UnknownBundle(parent.to_string()));
            }
            if !known(bundle.name) {
                bundle.unpack(&batch)?;
                names.insert(bundle.name);
                last = Some(bundle.name);
                steps.push(Step::Bundle { name: bundle.name, manifest: bundle.manifest });
            }
        }
        if last.is_none() {
            return Ok(());
        }
        batch.commit()?;
        // The history first, since a bundle that is on the trail is never imported again.
        let stored = trail.log.records.len();
        trail.log.records.extend(steps);
        let adopted = trail.chain(last).and_then(|chain| adopt(ledger, &chain.ledger));
        let steps = trail.log.records.split_off(stored);
        adopted.and_then(|()| trail.log.append(steps, Survives::PowerLoss))
    }

    /// Makes the folder hold the files of an imported bundle. Safe to repeat after a crash.
    ///
    /// The folder must be missing, empty, equal to the bundle, or as this session left it on this
    /// machine, even in the middle of a turn. One that had this very bundle and has been edited since
    /// is left as it is. Any other is [`Occupied`](CheckpointError::Occupied).
    pub fn restore(&self, name: &str) -> Result<Restored> {
        let bundle = Some(parse(name)?);
        let mut state = self.idle_state()?;
        let (access, objects) = (self.store.access()?, &self.store.objects);
        let State { ledger, trail, .. } = &mut *state;
        trail.log.refresh()?;
        let target = trail.chain(bundle)?.tree.unwrap_or_default();
        let occupied = || CheckpointError::Occupied(self.folder.to_path_buf());
        if self.folder.symlink_metadata().is_ok() && !self.folder.is_dir() {
            return Err(occupied());
        }
        fs::create_dir_all(&self.folder).at(&self.folder)?;
        let (folder, worktree) = (identity(&self.folder)?, self.worktree()?);
        let is_empty = disk::list(&self.folder)?.is_empty();
        let mark = trail.last_mark(folder).filter(|_| !is_empty);
        let now = match self.store.snapshot(&access, &self.folder) {
            Err(CheckpointError::TooLarge { .. }) => return Err(occupied()),
            now => now?.tree,
        };
        let changes = self.differences(&worktree, now, target)?;
        let is_ours = match mark {
            _ if is_empty || changes.is_empty() => true,
            Some(Mark { tree: Some(left), .. }) => {
                self.differences(&worktree, now, left)?.is_empty()
            }
            mark => mark.is_some(),
        };
        if !is_ours {
            let kept = Restored { kept_edits: true, ..Restored::default() };
            return mark.filter(|mark| mark.bundle == bundle).map(|_| kept).ok_or_else(occupied);
        }
        let mut restored = Restored { changed: changes.len(), ..Restored::default() };
        if !changes.is_empty() {
            if mark.is_some_and(|mark| mark.tree.is_none()) {
                restored.displaced = self.keep_copies(&worktree, &changes)?;
            }
            trail.mark(Mark { folder, bundle, tree: None }, Survives::PowerLoss)?;
            self.store.scanner(&self.folder)?.carry(target)?;
            let mut plan = FilePlan::default();
            plan.changes.extend(changes.into_iter().map(|change| (change.path.clone(), change)));
            plan.provide_parents(&worktree, &objects.batch()?)?;
            apply(&worktree, &self.store, &plan.changes.into_values().collect::<Vec<_>>())?;
        }
        adopt(ledger, &trail.chain(bundle)?.ledger)?;
        trail.mark(Mark { folder, bundle, tree: Some(target) }, Survives::PowerLoss)?;
        Ok(restored)
    }

    /// What would turn the folder, whose snapshot is `now`, into `target`. What `target` skipped is left alone.
    fn differences(&self, worktree: &Worktree, now: Id, target: Id) -> Result<Vec<Change>> {
        let is_skipped = |side: Option<Entry>| side.and_then(Entry::skip_reason).is_some();
        let mut changes = Vec::new();
        for mut change in tree::diff(&self.store.objects, now, target)? {
            if is_skipped(change.old) && change.new.is_some() && !is_skipped(change.new) {
                change.old = worktree.read(&change.path)?.0;
            }
            let stays = is_skipped(change.new) || (is_skipped(change.old) && change.new.is_none());
            if !stays && change.old != change.new {
                changes.push(change);
            }
        }
        Ok(changes)
    }

    /// Nothing can tell an abandoned turn's changes from a person's, so none is thrown away.
    fn keep_copies(&self, worktree: &Worktree, changes: &[Change]) -> Result<Option<PathBuf>> {
        let place =
            self.store.session_file(&self.session, "displaced").join(disk::now_ms().to_string());
        let mut copied = false;
        for Change { path, old, .. } in changes {
            if old.and_then(Entry::content).is_some() && !is_scratch(path) && path.is_safe() {
                let copy = place.join(path.as_path());
                disk::create_folder(disk::parent(&copy))?;
                fs::write(&copy, worktree.read(path)?.1).at(&copy)?;
                copied = true;
            }
        }
        Ok(copied.then_some(place))
    }

    /// Notes how a turn left the folder, so that a restore can tell that from other work.
    pub(crate) fn mark_idle(&self, access: &Access, state: &mut State) -> Result<()> {
        let Some(mark) = state.trail.standing(&self.folder)? else { return Ok(()) };
        match self.store.snapshot(access, &self.folder) {
            Err(CheckpointError::TooLarge { .. }) => Ok(()),
            left => state.trail.mark(Mark { tree: Some(left?.tree), ..mark }, Survives::PowerLoss),
        }
    }
}

fn adopt(ledger: &mut Log<Record>, records: &[Record]) -> Result<()> {
    if ledger.records == records { Ok(()) } else { ledger.replace(records) }
}
