//! Tells a server of the files that are opened, and of what changes on disk.

use std::path::{Path, PathBuf};

use lsp_types::{
    DidChangeTextDocumentParams, DidChangeWatchedFilesParams, DidCloseTextDocumentParams,
    DidOpenTextDocumentParams, DidSaveTextDocumentParams, FileChangeType, FileEvent,
    TextDocumentContentChangeEvent, TextDocumentItem, VersionedTextDocumentIdentifier,
    notification::{
        DidChangeTextDocument, DidChangeWatchedFiles, DidCloseTextDocument, DidOpenTextDocument,
        DidSaveTextDocument,
    },
};

use super::{
    connection::Channel,
    convert::{document, uri},
};
use crate::{
    Cancel, Scope, SearchError,
    location::read_source,
    tracker::{Change, Tracker},
};

const MAX_OPEN: usize = 32;

pub(super) struct Documents {
    tracker: Tracker,
    is_listed: bool,
    /// Each with the text that the server has, the one longest unused first.
    open: Vec<(PathBuf, String)>,
    last_version: i32,
}

impl Documents {
    pub(super) fn new(scope: Scope, channel: &Channel) -> Self {
        let tracker = Tracker::new(scope, channel.config.extensions().map(Into::into).collect());
        Self { tracker, is_listed: false, open: Vec::new(), last_version: 0 }
    }

    /// Tells the server of every change, opens `path` and returns its text. Blocks.
    pub(super) fn sync(
        &mut self,
        channel: &Channel,
        path: &Path,
        cancel: &Cancel,
    ) -> Result<String, SearchError> {
        let source = read_source(path).map_err(SearchError::io(path))?;
        self.report_files(channel, cancel)?;
        self.update_open(channel)?;
        if let Some(at) = self.open.iter().position(|(open, _)| open == path) {
            self.open[at..].rotate_left(1);
            return Ok(source);
        }
        if self.open.len() >= MAX_OPEN {
            self.close(channel, 0)?;
        }
        let text_document = TextDocumentItem {
            uri: uri(path)?,
            language_id: channel.config.language_of(path).unwrap_or_default().into(),
            version: self.next_version(channel, path),
            text: source.clone(),
        };
        channel.notify::<DidOpenTextDocument>(DidOpenTextDocumentParams { text_document })?;
        self.open.push((path.into(), source.clone()));
        Ok(source)
    }

    fn report_files(&mut self, channel: &Channel, cancel: &Cancel) -> Result<(), SearchError> {
        let files = self.tracker.changes(cancel)?.files;
        if !std::mem::replace(&mut self.is_listed, true) || files.is_empty() {
            return Ok(());
        }
        channel.published.send_modify(|all| all.values_mut().for_each(|one| one.is_fresh = false));
        let mut changes = Vec::new();
        for (path, change) in files {
            let kind = match change {
                Change::Created => FileChangeType::CREATED,
                Change::Modified => FileChangeType::CHANGED,
                Change::Deleted => FileChangeType::DELETED,
            };
            changes.push(FileEvent::new(uri(&path)?, kind));
        }
        channel.notify::<DidChangeWatchedFiles>(DidChangeWatchedFilesParams { changes })
    }

    fn update_open(&mut self, channel: &Channel) -> Result<(), SearchError> {
        for at in (0..self.open.len()).rev() {
            let path = self.open[at].0.clone();
            match read_source(&path) {
                Ok(text) if text == self.open[at].1 => {}
                Ok(text) => {
                    self.report_text(channel, &path, text.clone())?;
                    self.open[at].1 = text;
                }
                Err(error) => {
                    tracing::debug!(?path, %error, "closing a document that cannot be read");
                    self.close(channel, at)?;
                }
            }
        }
        Ok(())
    }

    /// Sends the whole new text of an open file, and says that it is saved.
    fn report_text(
        &mut self,
        channel: &Channel,
        path: &Path,
        text: String,
    ) -> Result<(), SearchError> {
        let version = self.next_version(channel, path);
        channel.notify::<DidChangeTextDocument>(DidChangeTextDocumentParams {
            text_document: VersionedTextDocumentIdentifier::new(uri(path)?, version),
            content_changes: vec![TextDocumentContentChangeEvent {
                range: None,
                range_length: None,
                text,
            }],
        })?;
        channel.notify::<DidSaveTextDocument>(DidSaveTextDocumentParams {
            text_document: document(path)?,
            text: None,
        })
    }

    /// Numbers a file's next text, and marks its diagnostics as out of date.
    fn next_version(&mut self, channel: &Channel, path: &Path) -> i32 {
        self.last_version += 1;
        channel.published.send_modify(|all| {
            let document = all.entry(path.into()).or_default();
            (document.version, document.is_fresh) = (self.last_version, false);
            // Problems in the old text are dropped. An empty list is kept, since some servers do not send one twice.
            document.items.take_if(|items| !items.is_empty());
        });
        self.last_version
    }

    fn close(&mut self, channel: &Channel, at: usize) -> Result<(), SearchError> {
        let (path, _) = self.open.remove(at);
        channel.published.send_modify(|all| drop(all.remove(&path)));
        channel.notify::<DidCloseTextDocument>(DidCloseTextDocumentParams {
            text_document: document(&path)?,
        })
    }
}
