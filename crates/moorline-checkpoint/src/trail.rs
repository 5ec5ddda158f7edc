//! The trail: this machine's log of a session's bundles, and of the state that the session left each folder in.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    bundle::Manifest,
    error::{At, CheckpointError, Result},
    ledger::LedgerRecord,
    log::{Log, Survives},
    objects::{Id, Objects},
    tree,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TrailRecord {
    Bundle { name: Id, manifest: Manifest },
    Mark(FolderMark),
}

/// The state that the session left a folder in.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct FolderMark {
    pub(crate) folder: Id,
    /// The last bundle exported from the folder or restored into it.
    pub(crate) bundle: Option<Id>,
    /// `None` while a turn or a restore is changing it.
    pub(crate) tree: Option<Id>,
}

/// A bundle with all of its ancestors.
#[derive(Default)]
pub(crate) struct Chain {
    pub(crate) tip: Option<Id>,
    pub(crate) tree: Option<Id>,
    pub(crate) ledger: Vec<LedgerRecord>,
    pub(crate) objects: HashSet<Id>,
    uncounted_base: Option<Id>,
}

pub(crate) struct Trail {
    pub(crate) log: Log<TrailRecord>,
    /// The last one asked for, which the next usually extends by one.
    chain: Chain,
}

impl Trail {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { log: Log::new(path), chain: Chain::default() }
    }

    fn bundles(&self) -> impl DoubleEndedIterator<Item = (Id, &Manifest)> {
        self.log.records.iter().filter_map(|step| match step {
            TrailRecord::Bundle { name, manifest } => Some((*name, manifest)),
            TrailRecord::Mark(_) => None,
        })
    }

    pub(crate) fn has(&self, bundle: Id) -> bool {
        self.bundles().rev().any(|(name, _)| name == bundle)
    }

    pub(crate) fn tree_of(&self, bundle: Id) -> Option<Id> {
        self.bundles().rev().find(|(name, _)| *name == bundle).map(|(_, manifest)| manifest.tree)
    }

    /// As [`chain`](Self::chain), with the objects of its base among its own.
    pub(crate) fn whole_chain(&mut self, objects: &Objects, tip: Option<Id>) -> Result<&Chain> {
        self.chain(tip)?;
        if let Some(base) = self.chain.uncounted_base {
            tree::add_reachable(objects, base, &HashSet::new(), &mut self.chain.objects)?;
            self.chain.uncounted_base = None;
        }
        Ok(&self.chain)
    }

    /// What a bundle and its ancestors hold together.
    pub(crate) fn chain(&mut self, tip: Option<Id>) -> Result<&Chain> {
        if tip != self.chain.tip {
            let mut chain = std::mem::take(&mut self.chain);
            let manifests: HashMap<_, _> = self.bundles().collect();
            let (mut missing, mut next) = (Vec::new(), tip);
            while let Some(name) = next.filter(|_| next != chain.tip) {
                let unknown = || CheckpointError::UnknownBundle(name.to_string());
                let manifest = *manifests.get(&name).ok_or_else(unknown)?;
                missing.push(manifest);
                next = manifest.parent;
            }
            if next.is_none() {
                chain = Chain::default();
            }
            for manifest in missing.into_iter().rev() {
                chain.tree = Some(manifest.tree);
                chain.uncounted_base = chain.uncounted_base.or(manifest.base);
                chain.ledger.truncate(manifest.keep);
                chain.ledger.extend(manifest.records.iter().cloned());
                chain.objects.extend(&manifest.objects);
            }
            self.chain = Chain { tip, ..chain };
        }
        Ok(&self.chain)
    }

    /// The latest bundle that both are, or descend from.
    pub(crate) fn common_ancestor(&self, one: Option<Id>, other: Id) -> Option<Id> {
        let parents: HashMap<_, _> =
            self.bundles().map(|(name, manifest)| (name, manifest.parent)).collect();
        let lineage = |tip| std::iter::successors(tip, |name| *parents.get(name)?);
        let of_other: HashSet<_> = lineage(Some(other)).collect();
        lineage(one).find(|name| of_other.contains(name))
    }

    pub(crate) fn last_mark(&self, folder: Id) -> Option<FolderMark> {
        self.log.records.iter().rev().find_map(|step| match step {
            TrailRecord::Mark(mark) if mark.folder == folder => Some(*mark),
            _ => None,
        })
    }

    pub(crate) fn mark(&mut self, mark: FolderMark, survives: Survives) -> Result<()> {
        if self.last_mark(mark.folder) == Some(mark) {
            return Ok(());
        }
        self.log.append(vec![TrailRecord::Mark(mark)], survives)
    }

    /// The last mark on a folder. `None` also for a session that has never been exported or imported.
    pub(crate) fn current_mark(&mut self, folder: &Path) -> Result<Option<FolderMark>> {
        self.log.refresh()?;
        if self.log.records.is_empty() { Ok(None) } else { Ok(self.last_mark(identity(folder)?)) }
    }

    /// Notes that a turn is changing the folder, so that a restore after a crash knows the changes for the session's.
    pub(crate) fn mark_busy(&mut self, folder: &Path) -> Result<()> {
        let mark = self.current_mark(folder)?;
        mark.map_or(Ok(()), |mark| {
            self.mark(FolderMark { tree: None, ..mark }, Survives::PowerLoss)
        })
    }

    /// Adds the objects that the trail needs to `found`.
    pub(crate) fn add_reachable(
        mut self,
        objects: &Objects,
        found: &mut HashSet<Id>,
    ) -> Result<()> {
        self.log.refresh()?;
        let (mut trees, mut bases) = (HashMap::new(), Vec::new());
        for step in &self.log.records {
            match step {
                TrailRecord::Bundle { manifest, .. } => {
                    found.extend(&manifest.objects);
                    bases.extend(manifest.base);
                }
                TrailRecord::Mark(mark) => drop(trees.insert(mark.folder, mark.tree)),
            }
        }
        let mut trees = trees.into_values().flatten().chain(bases);
        trees.try_for_each(|root| tree::add_reachable(objects, root, &HashSet::new(), found))
    }
}

/// Tells a folder from another that later takes its name.
pub(crate) fn identity(folder: &Path) -> Result<Id> {
    let (real, found) = (folder.canonicalize().at(folder)?, fs::metadata(folder).at(folder)?);
    let born =
        found.created().ok().and_then(|born| born.duration_since(std::time::UNIX_EPOCH).ok());
    let numbers = format!("{} {} ", found.ino(), born.unwrap_or_default().as_nanos());
    Ok(Id::of(&[numbers.as_bytes(), real.as_os_str().as_encoded_bytes()].concat()))
}
