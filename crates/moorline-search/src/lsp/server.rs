//! The questions that a running language server can be asked.

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use lsp_types::{
    DocumentDiagnosticParams, GotoDefinitionParams, HoverParams, ReferenceContext, ReferenceParams,
    TextDocumentPositionParams,
    request::{DocumentDiagnosticRequest, GotoDefinition, HoverRequest, References, Request},
};
use moorline_process::Command;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    Diagnostic, LanguageServerConfig, Locations, answers,
    connection::{Connection, DocumentDiagnostics},
    convert,
    documents::Documents,
    handshake::{self, DiagnosticsMode},
};
use crate::{Cancel, Position, Scope, SearchError};

/// How long earlier diagnostics are held back, for a server that does not repeat unchanged ones.
const REPEAT_WAIT: Duration = Duration::from_secs(10);
/// Some servers publish in stages, syntax first. This much silence means that they are through.
const QUIET: Duration = Duration::from_millis(250);

/// A running language server. Each question first tells it what has changed on disk.
///
/// A relative path starts at the root. The futures may be dropped at any point.
pub struct LanguageServer {
    pub(super) connection: Connection,
    scope: Scope,
    documents: Arc<Mutex<Documents>>,
    diagnostics_mode: DiagnosticsMode,
}

impl LanguageServer {
    pub(super) async fn start(
        config: &LanguageServerConfig,
        scope: &Scope,
        command: Command,
    ) -> Result<Self, SearchError> {
        let connection = Connection::start(config.clone(), &command)
            .map_err(|error| config.error(format!("did not start: {error}")))?;
        let channel = &connection.channel;
        let diagnostics_mode = handshake::perform(channel, convert::uri(scope.root())?).await?;
        Ok(Self {
            documents: Arc::new(Mutex::new(Documents::new(scope.clone(), channel))),
            diagnostics_mode,
            scope: scope.clone(),
            connection,
        })
    }

    /// Where the thing at a position is defined.
    ///
    /// # Errors
    /// [`SearchError::OutOfScope`] or [`SearchError::Io`] if the file may not or cannot be read, and
    /// [`SearchError::NoSuchLine`] if the position lies past its end. [`SearchError::Server`] if the server refuses,
    /// stops or runs out of time.
    pub async fn definition(&self, path: &Path, at: Position) -> Result<Locations, SearchError> {
        let params = GotoDefinitionParams {
            text_document_position_params: self.position_params(path, at).await?,
            work_done_progress_params: Default::default(),
            partial_result_params: Default::default(),
        };
        self.locate::<GotoDefinition>(params).await
    }

    /// Where the thing at a position is used, with its definition.
    ///
    /// # Errors
    /// As [`definition`](Self::definition).
    pub async fn references(&self, path: &Path, at: Position) -> Result<Locations, SearchError> {
        let params = ReferenceParams {
            text_document_position: self.position_params(path, at).await?,
            context: ReferenceContext { include_declaration: true },
            work_done_progress_params: Default::default(),
            partial_result_params: Default::default(),
        };
        self.locate::<References>(params).await
    }

    /// The type and documentation of the thing at a position, often as Markdown. It may be empty.
    ///
    /// # Errors
    /// As [`definition`](Self::definition).
    pub async fn hover(&self, path: &Path, at: Position) -> Result<String, SearchError> {
        let params = HoverParams {
            text_document_position_params: self.position_params(path, at).await?,
            work_done_progress_params: Default::default(),
        };
        let answer = self.connection.channel.request::<HoverRequest>(params).await?;
        Ok(answers::read::<answers::Hover>(answer).into_text())
    }

    /// A file's problems, the gravest first.
    ///
    /// # Errors
    /// As [`definition`](Self::definition), apart from the position.
    pub async fn diagnostics(&self, path: &Path) -> Result<Vec<Diagnostic>, SearchError> {
        let (channel, (path, source)) = (&self.connection.channel, self.sync(path).await?);
        let items = match self.diagnostics_mode {
            DiagnosticsMode::Pull => {
                let params = DocumentDiagnosticParams {
                    text_document: convert::document(&path)?,
                    identifier: None,
                    previous_result_id: None,
                    work_done_progress_params: Default::default(),
                    partial_result_params: Default::default(),
                };
                let answer = channel.request::<DocumentDiagnosticRequest>(params).await?;
                answers::read::<answers::DiagnosticReport>(answer).items
            }
            DiagnosticsMode::Push => {
                let items = channel.bounded(self.published(&path)).await?;
                items.ok_or_else(|| channel.error("lost sight of the file; ask again"))?
            }
        };
        Ok(convert::diagnostics(self.scope.relative(&path), &source, items))
    }

    /// Waits for the diagnostics that the server sends by itself. `None` if the file has been closed meanwhile.
    async fn published(&self, path: &Path) -> Option<Vec<answers::Diagnostic>> {
        type All = HashMap<PathBuf, DocumentDiagnostics>;
        let is_fresh = |all: &All| all.get(path).is_none_or(|one| one.is_fresh);
        let is_known = |all: &All| all.get(path).is_none_or(|one| one.items.is_some());
        let mut published = self.connection.channel.published.subscribe();
        if !is_fresh(&published.borrow()) {
            if timeout(REPEAT_WAIT, published.wait_for(is_fresh)).await.is_err() {
                tracing::debug!(?path, "the server did not repeat its diagnostics");
            }
            published.wait_for(is_known).await.ok()?;
            while let Ok(Ok(())) = timeout(QUIET, published.changed()).await {}
        }
        published.borrow().get(path)?.items.clone()
    }

    async fn locate<R: Request>(&self, params: R::Params) -> Result<Locations, SearchError> {
        let answer = self.connection.channel.request::<R>(params).await?;
        let scope = self.scope.clone();
        blocking(move |_| Ok(convert::locations(&scope, &answers::read_list(answer)))).await
    }

    async fn position_params(
        &self,
        path: &Path,
        at: Position,
    ) -> Result<TextDocumentPositionParams, SearchError> {
        let (real, source) = self.sync(path).await?;
        let position = convert::position(&source, at).ok_or_else(|| SearchError::NoSuchLine {
            path: self.scope.relative(&real).into(),
            line: at.line,
        })?;
        Ok(TextDocumentPositionParams::new(convert::document(&real)?, position))
    }

    async fn sync(&self, path: &Path) -> Result<(PathBuf, String), SearchError> {
        let (scope, path) = (self.scope.clone(), path.to_owned());
        let (channel, documents) =
            (Arc::clone(&self.connection.channel), Arc::clone(&self.documents));
        blocking(move |cancel| {
            let path = scope.resolve(&path)?;
            documents.lock().sync(&channel, &path, cancel).map(|text| (path, text))
        })
        .await
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce(&Cancel) -> Result<T, SearchError> + Send + 'static,
) -> Result<T, SearchError> {
    let cancel = Cancel::new();
    let _guard = cancel.on_drop();
    let span = tracing::Span::current();
    let done = tokio::task::spawn_blocking(move || span.in_scope(|| work(&cancel))).await;
    done.map_err(|error| SearchError::Thread(error.into()))?
}

impl fmt::Debug for LanguageServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LanguageServer").field(&self.connection.channel.config.name).finish()
    }
}
