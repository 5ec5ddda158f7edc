//! Keeps a code index for each root, and reports the changes that it finds as events.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_search::{Cancel, CodeIndex, IndexChanges, Occurrences, Role};
use parking_lot::Mutex;

use super::SessionSearch;
use crate::{WorkspaceError, WorkspaceEventKind};

const PATHS_IN_EVENT: usize = 100;

/// One for each root.
pub(super) type Indexes = Mutex<BTreeMap<PathBuf, Arc<Mutex<CodeIndex>>>>;

impl SessionSearch {
    /// Brings the root's index up to date first. Blocks.
    pub(crate) fn look_up(
        &self,
        name: Option<&str>,
        role: Role,
        under: &Path,
        limit: usize,
        may_tell: impl Fn(&Path) -> bool,
        cancel: &Cancel,
    ) -> Result<Occurrences, WorkspaceError> {
        let scope = self.scope()?;
        let index = {
            let mut indexes = self.navigation.indexes.lock();
            let slot = indexes.entry(scope.root().into());
            Arc::clone(slot.or_insert_with(|| Arc::new(Mutex::new(CodeIndex::new(scope)))))
        };
        let mut index = index.lock();
        self.announce(&index.refresh(cancel)?);
        Ok(index.lookup_where(name, role, under, limit, may_tell))
    }

    fn announce(&self, IndexChanges { files, head_moved, .. }: &IndexChanges) {
        if *head_moved {
            self.recorder.record(WorkspaceEventKind::HeadMoved);
        }
        if !files.is_empty() {
            let paths = files.iter().take(PATHS_IN_EVENT).map(|path| path.to_string_lossy().into());
            let (paths, count) = (paths.collect(), files.len());
            self.recorder.record(WorkspaceEventKind::FilesChanged { paths, count });
        }
    }
}
