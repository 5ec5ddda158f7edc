//! The search crate's parts, placed behind the handle. Each starts when it is first used.

#[cfg(feature = "symbols")]
mod index;
#[cfg(feature = "lsp")]
mod servers;

use moorline_search::{FileSearches, FindOptions, Scope, SearchError, SearchId, SearchOwner};

use crate::{Session, WorkspaceError};

#[derive(Default)]
pub(crate) struct Navigation {
    pub(crate) files: FileSearches,
    #[cfg(feature = "symbols")]
    indexes: index::Indexes,
    #[cfg(feature = "lsp")]
    pub(crate) servers: servers::Servers,
}

impl Navigation {
    pub(crate) async fn shutdown(&self) {
        self.files.close_where(|_| true);
        #[cfg(feature = "symbols")]
        self.indexes.lock().clear();
        #[cfg(feature = "lsp")]
        self.servers.shutdown().await;
    }
}

impl Session {
    /// What it may search: its root, less all that is hidden from tools. Pass this to
    /// [`find`](moorline_search::find) or a [`ContentSearch`](moorline_search::ContentSearch).
    pub fn search_scope(&self) -> Result<Scope, WorkspaceError> {
        if self.has_ended() {
            return Err(WorkspaceError::UnknownSession(self.id().clone()));
        }
        let place = &self.0.settings.place;
        let scope = Scope::new(&place.root)?;
        if scope.root() != place.root {
            // A link has taken the root's place.
            return Err(SearchError::OutOfScope(place.root.clone()).into());
        }
        // A root that itself lies in a hidden folder is meant to be used.
        let hidden = place.hidden.iter().filter(|hidden| hidden.starts_with(&place.root));
        Ok(hidden.fold(scope.exclude("/proc"), Scope::exclude))
    }

    /// Opens a live search of its root for one of its clients. Work it through
    /// [`WorkspaceHandle::file_searches`](crate::WorkspaceHandle::file_searches). It closes when
    /// the session ends.
    pub fn open_file_search(
        &self,
        client: impl Into<String>,
        options: FindOptions,
    ) -> Result<SearchId, WorkspaceError> {
        let owner = SearchOwner::new(self.id().as_str(), client);
        Ok(self.0.shared.navigation.files.open(self.search_scope()?, options, owner)?)
    }
}

/// Runs a search off the async threads, and stops it if the future is dropped.
pub(crate) async fn cancellable<T: Send + 'static>(
    work: impl FnOnce(&moorline_search::Cancel) -> Result<T, SearchError> + Send + 'static,
) -> Result<T, SearchError> {
    let cancel = moorline_search::Cancel::new();
    let _guard = cancel.on_drop();
    let done = tokio::task::spawn_blocking(move || work(&cancel)).await;
    done.map_err(|error| SearchError::Thread(error.into()))?
}
