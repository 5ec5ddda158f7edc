//! Collects an output of any length: its start and end for the model, and the whole in a file.

use std::{
    fs::File,
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
};

use moorline_process::Capture;
use parking_lot::Mutex;

use super::screen::Screen;
use crate::{blocking::blocking, scratch::Scratch};

const SHOWN_OF_A_COMMAND: usize = 48 * 1024;
const MAX_SAVED: usize = 32 << 20;
const WRITTEN_AT_ONCE: usize = 256 * 1024;

/// A command's output.
pub(super) struct Output {
    screen: Screen,
    text: LongText,
}

impl Output {
    pub(super) fn new(scratch: &Arc<Scratch>) -> Self {
        Self { screen: Screen::new(), text: LongText::new(scratch, SHOWN_OF_A_COMMAND) }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.text.push(&self.screen.push(bytes));
    }

    /// Call this between pushes, so that little waits in memory. Cancel-safe.
    pub(super) async fn keep_up(&self) {
        if self.text.whole.unsaved.lock().len() >= WRITTEN_AT_ONCE {
            // A failure is kept for the end.
            self.text.save().await.ok();
        }
    }

    pub(super) async fn finish(mut self) -> String {
        self.text.push(&self.screen.finish());
        self.text.finish().await
    }
}

pub(crate) struct LongText {
    shown: Capture,
    length: usize,
    whole: Arc<SavedOutput>,
}

struct SavedOutput {
    scratch: Arc<Scratch>,
    unsaved: Mutex<Vec<u8>>,
    /// Made once the text proves too long to show.
    file: Mutex<Option<io::Result<(File, PathBuf)>>>,
}

impl LongText {
    pub(crate) fn new(scratch: &Arc<Scratch>, shown: usize) -> Self {
        let whole = SavedOutput {
            scratch: Arc::clone(scratch),
            unsaved: Mutex::default(),
            file: Mutex::default(),
        };
        Self { shown: Capture::new(shown), length: 0, whole: Arc::new(whole) }
    }

    pub(crate) fn push(&mut self, text: &str) {
        let (bytes, room) = (text.as_bytes(), MAX_SAVED.saturating_sub(self.length));
        self.shown.push(bytes);
        self.whole.unsaved.lock().extend_from_slice(&bytes[..bytes.len().min(room)]);
        self.length = self.length.saturating_add(bytes.len());
    }

    async fn save(&self) -> Result<PathBuf, String> {
        let whole = Arc::clone(&self.whole);
        blocking(move || whole.save()).await.map_err(|error| error.to_string())?
    }

    /// The text, or its start and end around a line that says where the rest is.
    pub(crate) async fn finish(self) -> String {
        let (text, omitted) = (self.shown.text(), self.shown.omitted());
        if omitted == 0 {
            return text;
        }
        let part = if self.length > MAX_SAVED { "first 32 MiB of the" } else { "whole" };
        let rest = match self.save().await {
            Ok(path) => format!("`read` finds the {part} output in {}", path.display()),
            Err(why) => format!("they could not be saved: {why}"),
        };
        text.replacen(
            &format!("[{omitted} bytes omitted]"),
            &format!("[{omitted} bytes omitted; {rest}]"),
            1,
        )
    }
}

impl SavedOutput {
    fn save(&self) -> Result<PathBuf, String> {
        let mut slot = self.file.lock();
        let bytes = std::mem::take(&mut *self.unsaved.lock());
        let file = slot.take().unwrap_or_else(|| self.scratch.create_output());
        match slot
            .insert(file.and_then(|(mut file, path)| file.write_all(&bytes).map(|()| (file, path))))
        {
            Ok((_, path)) => Ok(path.clone()),
            Err(error) => {
                tracing::debug!(%error, "cannot save a long output");
                Err(error.to_string())
            }
        }
    }
}
