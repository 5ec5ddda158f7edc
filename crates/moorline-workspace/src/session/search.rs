//! A session's searches, for a program to call directly.

#[cfg(any(feature = "symbols", feature = "lsp"))]
use std::path::Path;

use moorline_search::{FindOptions, Scope, SearchId, SearchOwner};

use super::Session;
use crate::WorkspaceError;

impl Session {
    /// What it may search: its root, less all that is hidden from tools. Pass this to
    /// [`find`](moorline_search::find) or a [`ContentSearch`](moorline_search::ContentSearch).
    ///
    /// # Errors
    /// [`WorkspaceError::UnknownSession`] once the session has ended, and [`WorkspaceError::Search`] if its root is
    /// gone or has become a link.
    pub fn search_scope(&self) -> Result<Scope, WorkspaceError> {
        self.state.tool_context.finder.scope()
    }

    /// Opens a live search of its root for one of its clients. Work it through
    /// [`WorkspaceHandle::file_searches`](crate::WorkspaceHandle::file_searches). It closes when
    /// the session ends.
    ///
    /// # Errors
    /// As [`search_scope`](Self::search_scope) and [`FileSearches::open`](moorline_search::FileSearches::open).
    pub fn open_file_search(
        &self,
        client: impl Into<String>,
        options: FindOptions,
    ) -> Result<SearchId, WorkspaceError> {
        let owner = SearchOwner::new(self.id().as_str(), client);
        Ok(self.state.shared.navigation.files.open(self.search_scope()?, options, owner)?)
    }

    /// Brings its root's code index up to date, then [looks a name up](moorline_search::CodeIndex::lookup).
    /// What had changed goes on the bus as [`FilesChanged`](crate::WorkspaceEventKind::FilesChanged) and
    /// [`HeadMoved`](crate::WorkspaceEventKind::HeadMoved).
    ///
    /// # Errors
    /// As [`search_scope`](Self::search_scope) and [`CodeIndex::refresh`](moorline_search::CodeIndex::refresh).
    #[cfg(feature = "symbols")]
    pub async fn symbols(
        &self,
        name: Option<&str>,
        role: moorline_search::Role,
        under: &Path,
        limit: usize,
    ) -> Result<moorline_search::Occurrences, WorkspaceError> {
        let (finder, name, under) =
            (self.state.tool_context.finder.clone(), name.map(str::to_owned), under.to_owned());
        crate::navigation::cancellable(move |cancel| {
            finder.look_up(name.as_deref(), role, &under, limit, |_| true, cancel)
        })
        .await
    }

    /// The language server for a file, which starts now if need be, in a sandbox like the shell's.
    /// Sessions with one root share it. A relative path starts at the root.
    ///
    /// # Errors
    /// As [`search_scope`](Self::search_scope) and
    /// [`LanguageServers::for_file`](moorline_search::LanguageServers::for_file).
    #[cfg(feature = "lsp")]
    pub async fn language_server(
        &self,
        path: &Path,
    ) -> Result<std::sync::Arc<moorline_search::LanguageServer>, WorkspaceError> {
        self.state.tool_context.finder.language_server(path).await
    }
}
