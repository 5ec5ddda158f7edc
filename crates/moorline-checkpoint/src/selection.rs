//! The paths that a diff or a rewind is limited to.

use std::path::Path;

use crate::{
    error::{CheckpointError, Result},
    ledger::{self, LedgerRecord},
    path::RelPath,
    timeline::Timeline,
};

/// Each path stands for all below it too. With none, everything is selected.
#[derive(Clone, Default)]
pub(crate) struct Selection(pub(crate) Vec<RelPath>);

impl Selection {
    pub(crate) fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, path: &RelPath) -> bool {
        self.is_everything() || self.0.iter().any(|selected| path.is_within(selected))
    }

    /// Whether it contains `path`, or something below it.
    pub(crate) fn overlaps(&self, path: &RelPath) -> bool {
        self.contains(path) || self.0.iter().any(|selected| selected.is_within(path))
    }
}

impl Timeline {
    /// Refuses a path that neither the folder nor `records` know, since it is most likely mistyped.
    pub(crate) fn select(
        &self,
        paths: &[impl AsRef<Path>],
        records: &[LedgerRecord],
    ) -> Result<Selection> {
        let (mut selected, mut unknown) = (Vec::new(), Vec::new());
        for given in paths.iter().map(AsRef::as_ref) {
            let is_folder_itself = given == &*self.folder || given == Path::new(".");
            let path = if is_folder_itself {
                Some(RelPath::default())
            } else {
                RelPath::inside(&self.folder, given)
            };
            let path = path.ok_or_else(|| CheckpointError::OutsideFolder(given.into()))?;
            if self.folder.join(&path).symlink_metadata().is_err() {
                unknown.push(path.clone());
            }
            selected.push(path);
        }
        for list in ledger::lists(records) {
            if unknown.is_empty() {
                break;
            }
            let changes = list.load(&self.store.objects)?;
            unknown.retain(|path| !changes.iter().any(|change| change.path.is_within(path)));
        }
        match unknown.first() {
            Some(path) => Err(CheckpointError::UnknownPath(path.to_path_buf())),
            None => Ok(Selection(selected)),
        }
    }
}
