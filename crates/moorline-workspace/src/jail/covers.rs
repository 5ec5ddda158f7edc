//! Notices when a sandbox no longer hides or protects a path.
//!
//! Inside a writable folder, that is done by *covering* the path with a mount. The kernel drops the mount when someone
//! outside replaces the path, as an editor does when it saves.

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use moorline_checkpoint::GitStatus;

use super::Jail;
use crate::{blocking::blocking, error::Optional, facts};

/// An inode's number is soon used again, so its birth is compared too.
type Identity = (u64, Option<SystemTime>);

/// Which file each covered path named at one moment.
#[derive(Clone)]
pub(super) struct Covers(BTreeMap<PathBuf, Identity>);

impl Covers {
    fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let identify = |path: PathBuf| {
            let metadata = path.metadata().ok()?;
            Some((path, (metadata.ino(), metadata.created().ok())))
        };
        Self(paths.into_iter().filter_map(identify).collect())
    }

    /// The paths that a sandbox made at `earlier` no longer covers, or never did.
    fn lost_since(&self, earlier: &Self) -> Vec<PathBuf> {
        let lost = self.0.iter().filter(|&(path, now)| earlier.0.get(path) != Some(now));
        lost.map(|(path, _)| path.clone()).collect()
    }
}

impl Jail {
    /// Which file each hidden or protected path names now. Blocks.
    pub(super) fn covers_now(&self) -> Covers {
        let hidden = self.setup.options.hidden_if_present.iter().chain(&self.setup.credentials);
        let is_writable = |path: &Path| {
            self.setup
                .options
                .writable
                .iter()
                .chain([&self.place.root])
                .any(|it| path.starts_with(it))
        };
        let protected = self.protected();
        let mut covers = Covers::of(hidden.chain(&protected).cloned());
        // Elsewhere Landlock hides a path by its name, whatever is put there.
        for (path, identity) in &mut covers.0 {
            if !is_writable(path) && !protected.contains(path) {
                *identity = Identity::default();
            }
        }
        covers
    }

    /// Warns of hidden files that git tracks. Blocks.
    pub(super) fn report_hidden_but_tracked(&self) {
        let hidden = self.setup.options.hidden_if_present.iter();
        for path in
            hidden.filter(|path| path.starts_with(&self.place.root) && GitStatus::tracks(path))
        {
            self.notice(format!(
                "git tracks {}, which is hidden, so the agent's `git add -A` or `git commit -a` will fail or take it for deleted",
                path.display()
            ));
        }
    }

    /// The hidden and protected paths that have been made or replaced, and so uncovered, since this was last asked.
    pub(crate) async fn lost_covers(self: &Arc<Self>) -> Vec<PathBuf> {
        if self.covers.lock().is_none() {
            return Vec::new();
        }
        let jail = Arc::clone(self);
        let lost = blocking(move || {
            let now = jail.covers_now();
            let earlier = jail.covers.lock().replace(now.clone());
            earlier.map(|earlier| now.lost_since(&earlier)).unwrap_or_default()
        });
        lost.await.or_log("look at the covered paths", &self.place.root).unwrap_or_default()
    }

    /// Tells the user that `process`, which cannot be started again, can now reach `paths`.
    pub(crate) fn report_lost_covers(&self, paths: &[PathBuf], process: &str) {
        if !paths.is_empty() {
            self.notice(format!(
                "these were made or replaced while {process} ran, so the sandbox no longer kept them from it: {}",
                facts::list(paths.iter().map(|path| path.display().to_string())),
            ));
        }
    }
}
