use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_search::{CodeIndex, IndexChanges, Occurrences, Role};
use parking_lot::Mutex;

use super::cancellable;
use crate::{Session, WorkspaceError, WorkspaceEventKind};

const PATHS_IN_EVENT: usize = 100;

/// One for each root.
pub(super) type Indexes = Mutex<BTreeMap<PathBuf, Arc<Mutex<CodeIndex>>>>;

impl Session {
    /// Brings its root's code index up to date, then [looks a name up](CodeIndex::lookup). What had
    /// changed goes on the bus as [`WorkspaceEventKind::FilesChanged`] and [`WorkspaceEventKind::HeadMoved`].
    pub async fn symbols(
        &self,
        name: Option<&str>,
        role: Role,
        under: &Path,
        limit: usize,
    ) -> Result<Occurrences, WorkspaceError> {
        let scope = self.search_scope()?;
        let index = {
            let mut indexes = self.0.shared.navigation.indexes.lock();
            let slot = indexes.entry(scope.root().into());
            Arc::clone(slot.or_insert_with(|| Arc::new(Mutex::new(CodeIndex::new(scope)))))
        };
        let (session, name, under) = (self.clone(), name.map(str::to_owned), under.to_owned());
        let found = cancellable(move |cancel| {
            let mut index = index.lock();
            session.announce(&index.refresh(cancel)?);
            Ok(index.lookup(name.as_deref(), role, &under, limit))
        });
        Ok(found.await?)
    }

    fn announce(&self, IndexChanges { files, head_moved, .. }: &IndexChanges) {
        if *head_moved {
            self.0.recorder.record(WorkspaceEventKind::HeadMoved);
        }
        if !files.is_empty() {
            let paths = files.iter().take(PATHS_IN_EVENT).map(|path| path.to_string_lossy().into());
            let (paths, count) = (paths.collect(), files.len());
            self.0.recorder.record(WorkspaceEventKind::FilesChanged { paths, count });
        }
    }
}
