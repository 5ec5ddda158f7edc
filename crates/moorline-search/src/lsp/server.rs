use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use moorline_process::Command;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    Diagnostic, LanguageServerConfig, Locations,
    connection::{Connection, Published},
    convert,
    documents::Documents,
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
    answers_diagnostics: bool,
}

impl LanguageServer {
    pub(super) async fn start(
        config: &LanguageServerConfig,
        scope: &Scope,
        command: Command,
    ) -> Result<Self, SearchError> {
        let connection = Connection::start(config.clone(), &command)
            .map_err(|error| config.error(format!("did not start: {error}")))?;
        let (link, root) = (&connection.link, convert::uri(scope.root()));
        let greeting = json!({
            "processId": null,
            "clientInfo": {"name": "moorline"},
            "rootUri": root,
            "workspaceFolders": [{"uri": root, "name": "root"}],
            "initializationOptions": config.initialization_options,
            "capabilities": {
                "workspace": {
                    "configuration": true,
                    "didChangeWatchedFiles": {"dynamicRegistration": true},
                },
                "textDocument": {
                    "synchronization": {"didSave": true},
                    "definition": {"linkSupport": true},
                    "references": {},
                    "hover": {"contentFormat": ["markdown", "plaintext"]},
                    "publishDiagnostics": {"versionSupport": true},
                    "diagnostic": {},
                },
            },
        });
        let reply = link.request("initialize", greeting).await?;
        link.notify("initialized", json!({}))?;
        let settings = Some(&config.settings).filter(|settings| !settings.is_null());
        let settings = json!({"settings": settings.unwrap_or(&json!({}))});
        link.notify("workspace/didChangeConfiguration", settings)?;
        Ok(Self {
            documents: Arc::new(Mutex::new(Documents::new(scope.clone(), link))),
            answers_diagnostics: reply["capabilities"]["diagnosticProvider"].is_object(),
            scope: scope.clone(),
            connection,
        })
    }

    /// Where the thing at a position is defined.
    pub async fn definition(&self, path: &Path, at: Position) -> Result<Locations, SearchError> {
        self.locate("textDocument/definition", self.point(path, at).await?).await
    }

    /// Where the thing at a position is used, with its definition.
    pub async fn references(&self, path: &Path, at: Position) -> Result<Locations, SearchError> {
        let mut params = self.point(path, at).await?;
        params["context"] = json!({"includeDeclaration": true});
        self.locate("textDocument/references", params).await
    }

    /// The type and documentation of the thing at a position, often as Markdown. It may be empty.
    pub async fn hover(&self, path: &Path, at: Position) -> Result<String, SearchError> {
        let params = self.point(path, at).await?;
        Ok(convert::hover(&self.connection.link.request("textDocument/hover", params).await?))
    }

    /// A file's problems, the gravest first.
    pub async fn diagnostics(&self, path: &Path) -> Result<Vec<Diagnostic>, SearchError> {
        let (link, (path, source)) = (&self.connection.link, self.sync(path).await?);
        let items = if self.answers_diagnostics {
            let params = json!({"textDocument": {"uri": convert::uri(&path)}});
            link.request("textDocument/diagnostic", params).await?["items"].clone()
        } else {
            let items = link.bounded(self.published(&path)).await?;
            items.ok_or_else(|| link.error("lost sight of the file; ask again"))?
        };
        Ok(convert::diagnostics(self.scope.relative(&path), &source, &items))
    }

    async fn published(&self, path: &Path) -> Option<Value> {
        type All = HashMap<PathBuf, Published>;
        let is_fresh = |all: &All| all.get(path).is_none_or(|one| one.is_fresh);
        let is_known = |all: &All| all.get(path).is_none_or(|one| one.items.is_some());
        let mut published = self.connection.link.published.subscribe();
        if !is_fresh(&published.borrow()) {
            if timeout(REPEAT_WAIT, published.wait_for(is_fresh)).await.is_err() {
                tracing::debug!(?path, "the server did not repeat its diagnostics");
            }
            published.wait_for(is_known).await.ok()?;
            while let Ok(Ok(())) = timeout(QUIET, published.changed()).await {}
        }
        published.borrow().get(path)?.items.clone()
    }

    async fn locate(&self, method: &str, params: Value) -> Result<Locations, SearchError> {
        let (answer, scope) =
            (self.connection.link.request(method, params).await?, self.scope.clone());
        blocking(move |_| Ok(convert::locations(&scope, &answer))).await
    }

    async fn point(&self, path: &Path, at: Position) -> Result<Value, SearchError> {
        let (real, source) = self.sync(path).await?;
        let position = convert::position(&source, at).ok_or_else(|| SearchError::NoSuchLine {
            path: self.scope.relative(&real).into(),
            line: at.line,
        })?;
        Ok(json!({"textDocument": {"uri": convert::uri(&real)}, "position": position}))
    }

    async fn sync(&self, path: &Path) -> Result<(PathBuf, String), SearchError> {
        let (scope, path) = (self.scope.clone(), path.to_owned());
        let (link, documents) = (Arc::clone(&self.connection.link), Arc::clone(&self.documents));
        blocking(move |cancel| {
            let path = scope.resolve(&path)?;
            documents.lock().sync(&link, &path, cancel).map(|text| (path, text))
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
        f.debug_tuple("LanguageServer").field(&self.connection.link.config.name).finish()
    }
}
