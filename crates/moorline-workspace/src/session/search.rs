//! A session's searches, for a program.

#[cfg(any(feature = "symbols", feature = "lsp"))]
use std::path::Path;

use moorline_search::{FindOptions, Scope, SearchId, SearchOwner};

use super::Session;
use crate::WorkspaceError;

impl Session {
    /// What it may search: its root, less all that is hidden from tools. Pass this to
    /// [`find`](moorline_search::find) or a [`ContentSearch`](moorline_search::ContentSearch).
    pub fn search_scope(&self) -> Result<Scope, WorkspaceError> {
        self.0.kit.finder.scope()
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

    /// Brings its root's code index up to date, then [looks a name up](moorline_search::CodeIndex::lookup).
    /// What had changed goes on the bus as [`FilesChanged`](crate::WorkspaceEventKind::FilesChanged) and
    /// [`HeadMoved`](crate::WorkspaceEventKind::HeadMoved).
    #[cfg(feature = "symbols")]
    pub async fn symbols(
        &self,
        name: Option<&str>,
        role: moorline_search::Role,
        under: &Path,
        limit: usize,
    ) -> Result<moorline_search::Occurrences, WorkspaceError> {
        let (finder, name, under) =
            (self.0.kit.finder.clone(), name.map(str::to_owned), under.to_owned());
        crate::navigation::cancellable(move |cancel| {
            finder.look_up(name.as_deref(), role, &under, limit, cancel)
        })
        .await
    }

    /// The language server for a file, which starts now if need be, in a sandbox like the shell's.
    /// Sessions with one root share it. A relative path starts at the root.
    #[cfg(feature = "lsp")]
    pub async fn language_server(
        &self,
        path: &Path,
    ) -> Result<std::sync::Arc<moorline_search::LanguageServer>, WorkspaceError> {
        self.0.kit.finder.language_server(path).await
    }
}
