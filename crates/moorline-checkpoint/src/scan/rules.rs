//! Ignore rules. They are compiled only when a name has to be judged, which an unchanged folder never needs.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::cache::mix;
use crate::objects::Id;

#[derive(Clone, Default)]
pub(crate) struct Rules {
    innermost: Option<Arc<Layer>>,
    /// Inside an ignored folder that was entered for the sake of its tracked files.
    everything: bool,
    /// Equal for equal rules.
    pub(super) hash: u64,
}

struct Layer {
    outer: Option<Arc<Layer>>,
    folder: PathBuf,
    text: Vec<u8>,
    compiled: OnceLock<Gitignore>,
}

impl Rules {
    /// No rules. Decisions cached under another `salt` are not reused.
    pub(super) fn salted(salt: u64) -> Self {
        Self { hash: salt, ..Self::default() }
    }

    /// Adds the lines of an ignore file that applies from `folder` down.
    pub(super) fn with(self, folder: &Path, text: Vec<u8>) -> Self {
        let place = folder.as_os_str().len() as u64;
        let hash = mix(mix(self.hash, place), Id::of(&text).short());
        let layer =
            Layer { outer: self.innermost, folder: folder.into(), text, compiled: OnceLock::new() };
        Self { innermost: Some(Arc::new(layer)), hash, ..self }
    }

    pub(super) fn with_file(self, folder: &Path, file: &Path) -> Self {
        match file.is_file().then(|| fs::read(file)) {
            Some(Ok(text)) => self.with(folder, text),
            _ => self,
        }
    }

    pub(super) fn ignoring_everything(&self) -> Self {
        Self { innermost: None, everything: true, hash: mix(self.hash, 1) }
    }

    pub(super) fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        let layers =
            std::iter::successors(self.innermost.as_deref(), |layer| layer.outer.as_deref());
        let mut verdicts = layers.filter_map(|layer| {
            let below = path.strip_prefix(&layer.folder).ok()?;
            let verdict = layer.compiled.get_or_init(|| layer.compile()).matched(below, is_folder);
            (!verdict.is_none()).then(|| verdict.is_ignore())
        });
        self.everything || verdicts.next().unwrap_or(false)
    }
}

impl Layer {
    fn compile(&self) -> Gitignore {
        let mut builder = GitignoreBuilder::new(".");
        for line in String::from_utf8_lossy(&self.text).trim_start_matches('\u{feff}').lines() {
            // As in git, a pattern that makes no sense matches nothing.
            let _ = builder.add_line(None, line);
        }
        builder.build().unwrap_or_else(|_| Gitignore::empty())
    }
}
