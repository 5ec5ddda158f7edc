//! Gives sessions the searches, code indexes and language servers that a workspace shares. Each starts when it is first
//! used.

#[cfg(feature = "symbols")]
mod index;
#[cfg(feature = "lsp")]
mod servers;

use std::{path::Path, sync::Arc};

use moorline_backend::SessionId;
use moorline_search::{FileSearches, Scope, SearchError};
use tokio_util::sync::CancellationToken;

use crate::{ConfigError, WorkspaceError, blocking::blocking, paths::Paths, recorder::Recorder};

/// The searches, indexes and servers of one workspace.
#[derive(Default)]
pub(crate) struct Navigation {
    pub(crate) files: FileSearches,
    /// The notice that a project's language servers are held back for want of trust.
    pub(crate) withheld: Option<String>,
    #[cfg(feature = "symbols")]
    indexes: index::Indexes,
    #[cfg(feature = "lsp")]
    servers: servers::Servers,
}

impl Navigation {
    /// Adds the language servers that a folder of configuration names.
    #[cfg_attr(not(feature = "lsp"), allow(unused_variables, clippy::ptr_arg))]
    pub(crate) fn load_servers(&mut self, folder: &Path, errors: &mut Vec<ConfigError>) {
        #[cfg(feature = "lsp")]
        self.servers.load(folder, errors);
    }

    pub(crate) fn has_language_servers(&self) -> bool {
        #[cfg(feature = "lsp")]
        if !self.servers.configs.is_empty() {
            return true;
        }
        false
    }

    pub(crate) async fn shutdown(&self) {
        self.files.close_where(|_| true);
        #[cfg(feature = "symbols")]
        self.indexes.lock().clear();
        #[cfg(feature = "lsp")]
        self.servers.shutdown().await;
    }
}

/// One session's access to the workspace's [`Navigation`], within its own root.
#[cfg_attr(
    not(any(feature = "symbols", feature = "lsp")),
    expect(dead_code, reason = "plain searches keep nothing between calls")
)]
pub(crate) struct SessionSearch {
    pub(crate) session: SessionId,
    pub(crate) navigation: Arc<Navigation>,
    pub(crate) paths: Arc<Paths>,
    pub(crate) rules: Arc<moorline_policy::Rules>,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) ending: CancellationToken,
}

impl SessionSearch {
    /// The root, less all that is hidden from tools. Blocks.
    pub(crate) fn scope(&self) -> Result<Scope, WorkspaceError> {
        if self.ending.is_cancelled() {
            return Err(WorkspaceError::UnknownSession(self.session.clone()));
        }
        let place = &self.paths.place;
        let scope = Scope::new(&place.root)?;
        if scope.root() != place.root {
            // A link has taken the root's place.
            return Err(SearchError::OutOfScope(place.root.clone()).into());
        }
        // A root that itself lies in a hidden folder is meant to be used.
        let hidden = place.hidden.iter().filter(|hidden| hidden.starts_with(&place.root));
        Ok(hidden.fold(scope.exclude("/proc"), Scope::exclude))
    }
}

/// Runs a search off the async threads, and stops it if the future is dropped.
pub(crate) async fn cancellable<T: Send + 'static, E: From<SearchError> + Send + 'static>(
    work: impl FnOnce(&moorline_search::Cancel) -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    let cancel = moorline_search::Cancel::new();
    let _guard = cancel.on_drop();
    blocking(move || work(&cancel)).await.map_err(SearchError::Thread)?
}
