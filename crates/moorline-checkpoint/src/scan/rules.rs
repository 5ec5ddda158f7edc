//! Ignore rules. They are parsed only when a name has to be judged, which an unchanged folder never needs.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use crate::{
    git::{IgnoreSettings, Patterns},
    objects::Id,
    stamp::mix,
};

#[derive(Clone, Default)]
pub(crate) struct Rules {
    innermost: Option<Arc<Layer>>,
    /// Inside an ignored folder that was entered for the sake of its tracked files.
    everything: bool,
    ignores_case: bool,
    /// A hash of all the rules.
    pub(super) hash: u64,
}

struct Layer {
    outer: Option<Arc<Layer>>,
    folder: PathBuf,
    text: Vec<u8>,
    patterns: OnceLock<Patterns>,
}

/// What the rules of every repository in a folder start from.
#[derive(Clone)]
pub(super) struct BaseRules {
    /// Goes into every hash of rules, so that what was cached under other base rules is judged again.
    salt: u64,
    user: IgnoreSettings,
}

impl BaseRules {
    pub(super) fn new(salt: u64, user: IgnoreSettings) -> Self {
        // The watcher does not see the user's ignore file, so a change to that must change the salt.
        let salt =
            if user.patterns.is_empty() { salt } else { mix(salt, Id::of(&user.patterns).short()) };
        Self { salt: if user.ignores_case { mix(salt, 2) } else { salt }, user }
    }

    pub(super) fn outside_repository(&self) -> Rules {
        Rules { hash: self.salt, ..Rules::default() }
    }

    pub(super) fn in_repository(&self, top: &Path, exclude_file: &Path) -> Rules {
        let rules = Rules { ignores_case: self.user.ignores_case, ..self.outside_repository() };
        let patterns = self.user.patterns.clone();
        let rules = if patterns.is_empty() { rules } else { rules.with(top, patterns) };
        rules.with_file(top, exclude_file)
    }
}

impl Rules {
    /// Adds the lines of an ignore file that applies from `folder` down.
    pub(super) fn with(self, folder: &Path, text: Vec<u8>) -> Self {
        let place = folder.as_os_str().len() as u64;
        let hash = mix(mix(self.hash, place), Id::of(&text).short());
        let outer = self.innermost;
        let layer = Layer { outer, folder: folder.into(), text, patterns: OnceLock::new() };
        Self { innermost: Some(Arc::new(layer)), hash, ..self }
    }

    pub(super) fn with_file(self, folder: &Path, file: &Path) -> Self {
        match crate::git::read_ignore_file(file) {
            Some(text) => self.with(folder, text),
            None => self,
        }
    }

    pub(super) fn ignoring_everything(&self) -> Self {
        Self {
            innermost: None,
            everything: true,
            ignores_case: self.ignores_case,
            hash: mix(self.hash, 1),
        }
    }

    /// The innermost first.
    fn layers(&self) -> impl Iterator<Item = (&Layer, &Patterns)> {
        let layers =
            std::iter::successors(self.innermost.as_deref(), |layer| layer.outer.as_deref());
        layers.map(|layer| (layer, layer.patterns.get_or_init(|| Patterns::parse(&layer.text))))
    }

    /// Whether they ignore nothing.
    pub(super) fn is_empty(&self) -> bool {
        !self.everything && self.layers().all(|(_, patterns)| patterns.is_empty())
    }

    pub(super) fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        let mut verdicts = self.layers().filter_map(|(layer, patterns)| {
            if patterns.is_empty() {
                return None;
            }
            let below = path.strip_prefix(&layer.folder).ok()?;
            patterns.ignores(below, is_folder, self.ignores_case)
        });
        self.everything || verdicts.next().unwrap_or(false)
    }
}
