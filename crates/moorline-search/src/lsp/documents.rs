//! Keeps a server's picture of the files the same as the disk.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{connection::Link, convert::uri};
use crate::{Cancel, Scope, SearchError, location::read_source, tracker::Tracker};

const MAX_OPEN: usize = 32;

pub(super) struct Documents {
    tracker: Tracker,
    is_listed: bool,
    /// Each with the text that the server has, the one longest unused first.
    open: Vec<(PathBuf, String)>,
    last_version: i64,
}

impl Documents {
    pub(super) fn new(scope: Scope, link: &Link) -> Self {
        let tracker = Tracker::new(scope, link.config.extensions().map(Into::into).collect());
        Self { tracker, is_listed: false, open: Vec::new(), last_version: 0 }
    }

    /// Tells the server of every change, opens `path` and returns its text. Blocks.
    pub(super) fn sync(
        &mut self,
        link: &Link,
        path: &Path,
        cancel: &Cancel,
    ) -> Result<String, SearchError> {
        let source = read_source(path).map_err(SearchError::io(path))?;
        self.report_files(link, cancel)?;
        self.update_open(link)?;
        if let Some(at) = self.open.iter().position(|(open, _)| open == path) {
            self.open[at..].rotate_left(1);
            return Ok(source);
        }
        if self.open.len() >= MAX_OPEN {
            self.close(link, 0)?;
        }
        let mut document = self.next_version(link, path);
        document["languageId"] = link.config.language_of(path).into();
        document["text"] = source.as_str().into();
        link.notify("textDocument/didOpen", json!({"textDocument": document}))?;
        self.open.push((path.into(), source.clone()));
        Ok(source)
    }

    fn report_files(&mut self, link: &Link, cancel: &Cancel) -> Result<(), SearchError> {
        let files = self.tracker.changes(cancel)?.files;
        if !std::mem::replace(&mut self.is_listed, true) || files.is_empty() {
            return Ok(());
        }
        link.published.send_modify(|all| all.values_mut().for_each(|one| one.is_fresh = false));
        let changes = files.iter().map(|(path, how)| json!({"uri": uri(path), "type": *how as u8}));
        link.notify(
            "workspace/didChangeWatchedFiles",
            json!({"changes": Value::from_iter(changes)}),
        )
    }

    fn update_open(&mut self, link: &Link) -> Result<(), SearchError> {
        for at in (0..self.open.len()).rev() {
            let path = self.open[at].0.clone();
            match read_source(&path) {
                Ok(text) if text == self.open[at].1 => {}
                Ok(text) => {
                    let document = self.next_version(link, &path);
                    let change =
                        json!({"textDocument": document, "contentChanges": [{"text": text}]});
                    link.notify("textDocument/didChange", change)?;
                    link.notify(
                        "textDocument/didSave",
                        json!({"textDocument": {"uri": uri(&path)}}),
                    )?;
                    self.open[at].1 = text;
                }
                Err(error) => {
                    tracing::debug!(?path, %error, "closing a document that cannot be read");
                    self.close(link, at)?;
                }
            }
        }
        Ok(())
    }

    fn next_version(&mut self, link: &Link, path: &Path) -> Value {
        self.last_version += 1;
        link.published.send_modify(|all| {
            let document = all.entry(path.into()).or_default();
            (document.version, document.is_fresh) = (self.last_version, false);
            // What was said of other text is no answer, unless it was that all is well: some servers
            // do not repeat that.
            document.items.take_if(|items| *items != json!([]));
        });
        json!({"uri": uri(path), "version": self.last_version})
    }

    fn close(&mut self, link: &Link, at: usize) -> Result<(), SearchError> {
        let (path, _) = self.open.remove(at);
        link.published.send_modify(|all| drop(all.remove(&path)));
        link.notify("textDocument/didClose", json!({"textDocument": {"uri": uri(&path)}}))
    }
}
