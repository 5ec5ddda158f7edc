//! Exports a session's files and history as bundles, and imports them on another machine.

mod restore;

use std::collections::HashSet;

pub use restore::Restored;

use crate::{
    bundle::{Bundle, BundleReader, BundleWriter, Manifest},
    error::{CheckpointError, Result},
    ledger::{self, LedgerRecord},
    log::{Log, Survives},
    objects::Id,
    timeline::{Timeline, TimelineState},
    trail::{FolderMark, TrailRecord, identity},
    tree,
};

/// A bundle is built in memory, and must fit in one value of a database.
const MAX_BUNDLE: usize = 900 << 20;

fn parse(name: &str) -> Result<Id> {
    Id::parse(name).ok_or_else(|| CheckpointError::UnknownBundle(name.into()))
}

impl Timeline {
    /// Takes a snapshot, and packs what the bundle `after` and its ancestors lack: objects and
    /// history. `None` if they lack nothing. `.git` and ignored files never travel.
    ///
    /// `after` is the last bundle that the caller has stored for good, so one that was exported and
    /// then lost does no harm.
    ///
    /// # Errors
    /// [`UnknownBundle`](CheckpointError::UnknownBundle) if this store does not know `after`, and
    /// [`TooLarge`](CheckpointError::TooLarge) if the folder is over a limit or the bundle would be over 900 MiB.
    pub fn export(&self, after: Option<&str>) -> Result<Option<Bundle>> {
        self.export_bundle(after.map(parse).transpose()?, None)
    }

    /// As [`export`](Self::export) for a session's first bundle, but it leaves out what `base` holds, as do the later
    /// ones. That is [the tree](Self::tree_of) of another session's bundle, which must be imported before this one.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) if the store lacks `base`. Otherwise as [`export`](Self::export).
    pub fn export_beyond(&self, base: Id) -> Result<Option<Bundle>> {
        self.export_bundle(None, Some(base))
    }

    /// The files of a bundle that this store has exported or imported.
    ///
    /// # Errors
    /// [`UnknownBundle`](CheckpointError::UnknownBundle) if it has done neither.
    pub fn tree_of(&self, name: &str) -> Result<Id> {
        let mut state = self.state()?;
        state.trail.log.refresh()?;
        state.trail.tree_of(parse(name)?).ok_or_else(|| CheckpointError::UnknownBundle(name.into()))
    }

    fn export_bundle(&self, parent: Option<Id>, base: Option<Id>) -> Result<Option<Bundle>> {
        let mut state = self.state()?;
        let (access, objects) = (self.store.access()?, &self.store.objects);
        self.close_edits(&access, &mut state)?;
        let TimelineState { ledger, trail, turn } = &mut *state;
        trail.log.refresh()?;
        let chain = trail.whole_chain(objects, parent)?;
        let tree = self.store.snapshot(&access, &self.folder)?.tree;
        let is_idle = turn.is_none() && ledger::open(&ledger.records).is_none();
        let mark = FolderMark {
            folder: identity(&self.folder)?,
            bundle: parent,
            tree: is_idle.then_some(tree),
        };
        if chain.tree == Some(tree) && chain.ledger == ledger.records {
            return trail.mark(mark, Survives::Kill).map(|()| None);
        }
        let (mut in_base, mut new) = (HashSet::new(), HashSet::new());
        if let Some(base) = base {
            tree::add_reachable(objects, base, &HashSet::new(), &mut in_base)?;
        }
        let known = if base.is_some() { &in_base } else { &chain.objects };
        tree::add_reachable(objects, tree, known, &mut new)?;
        ledger::add_reachable(objects, &ledger.records, known, &mut new)?;
        let keep = chain.ledger.iter().zip(&ledger.records).take_while(|(a, b)| a == b).count();
        let (session, records) = (self.session.to_string(), ledger.records[keep..].to_vec());
        let mut manifest =
            Manifest { session, parent, tree, base, keep, records, objects: Vec::from_iter(new) };
        manifest.objects.sort_unstable();
        let mut writer = BundleWriter::new(&manifest)?;
        for &id in &manifest.objects {
            if writer.add(&objects.read(id)?) > MAX_BUNDLE {
                let limit = format!("it has over {} MiB to send", MAX_BUNDLE >> 20);
                return Err(CheckpointError::TooLarge { folder: self.folder.to_path_buf(), limit });
            }
        }
        let (name, bundle) = writer.finish();
        // If this is lost, the bundle can be imported again.
        let steps = vec![
            TrailRecord::Bundle { name, manifest },
            TrailRecord::Mark(FolderMark { bundle: Some(name), ..mark }),
        ];
        trail.log.append(steps, Survives::Kill)?;
        Ok(Some(bundle))
    }

    /// Whether this store has exported or imported the bundle, and so has all before it too.
    ///
    /// # Errors
    /// If the session's history or its list of bundles is unreadable or damaged.
    pub fn has_bundle(&self, name: &str) -> Result<bool> {
        let mut state = self.state()?;
        state.trail.log.refresh()?;
        Ok(Id::parse(name).is_some_and(|name| state.trail.has(name)))
    }

    /// Takes this session's bundles, oldest first, into the store; the folder is not touched. Known
    /// ones are passed over. If any is new, the session's history becomes that of the last new one.
    ///
    /// # Errors
    /// [`Corrupt`](CheckpointError::Corrupt) for a bundle that is damaged or another session's,
    /// [`UnknownBundle`](CheckpointError::UnknownBundle) or [`MissingBase`](CheckpointError::MissingBase) for one whose
    /// parent or base has not been imported, and [`TurnRunning`](CheckpointError::TurnRunning) during a turn. None of
    /// the bundles is then taken.
    pub fn import(&self, bundles: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
        let mut state = self.idle_state()?;
        let _access = self.store.access()?;
        let TimelineState { ledger, trail, .. } = &mut *state;
        trail.log.refresh()?;
        let batch = self.store.objects.batch()?;
        let (mut steps, mut names, mut last) = (Vec::new(), HashSet::new(), None);
        for bytes in bundles {
            let mut bundle = BundleReader::new(bytes.as_ref())?;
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
                if let Some(base) = bundle.manifest.base
                    && batch.try_read(base)?.is_none()
                {
                    return Err(CheckpointError::MissingBase);
                }
                bundle.unpack(&batch)?;
                names.insert(bundle.name);
                last = Some(bundle.name);
                steps.push(TrailRecord::Bundle { name: bundle.name, manifest: bundle.manifest });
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
}

fn adopt(ledger: &mut Log<LedgerRecord>, records: &[LedgerRecord]) -> Result<()> {
    if ledger.records == records { Ok(()) } else { ledger.replace(records) }
}
