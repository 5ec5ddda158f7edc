//! The settings of a store of checkpoints.

use std::{ffi::OsString, path::PathBuf};

use crate::{
    git::UserConfig,
    metrics::{CheckpointMetrics, Meter},
};

const MAX_FILE_SIZE: u64 = 1 << 30;

/// Where checkpoints are kept, and their limits.
#[derive(Clone, Debug)]
#[must_use]
pub struct CheckpointOptions {
    pub(crate) folder: PathBuf,
    pub(crate) max_file_size: u64,
    pub(crate) max_entries: usize,
    pub(crate) max_new_bytes: u64,
    pub(crate) watch_from: usize,
    pub(crate) excluded: Vec<PathBuf>,
    pub(crate) git_user: UserConfig,
    pub(crate) meter: Meter,
}

impl CheckpointOptions {
    /// A store in `folder`, which is created when first needed. Processes may share one.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            max_file_size: 64 << 20,
            max_entries: 200_000,
            max_new_bytes: 2 << 30,
            watch_from: 2_000,
            excluded: Vec::new(),
            git_user: UserConfig::default(),
            meter: Meter::default(),
        }
    }

    /// A larger file is skipped. 64 MiB by default, and at most 1 GiB.
    pub fn max_file_size(mut self, bytes: u64) -> Self {
        self.max_file_size = bytes.min(MAX_FILE_SIZE);
        self
    }

    /// A folder with more files and folders, not counting ignored ones, is too large. 200,000 by default.
    pub fn max_entries(mut self, entries: usize) -> Self {
        self.max_entries = entries;
        self
    }

    /// A folder of which one snapshot would have to read more is too large. 2 GiB by default.
    pub fn max_new_bytes(mut self, bytes: u64) -> Self {
        self.max_new_bytes = bytes;
        self
    }

    /// A folder with this many entries is walked once and then watched, on Linux and a local disk.
    /// 2,000 by default; `usize::MAX` never watches.
    pub fn watch_from(mut self, entries: usize) -> Self {
        self.watch_from = entries;
        self
    }

    /// Leaves a file or folder out of every snapshot. The store's own folder always is.
    pub fn exclude(mut self, path: impl Into<PathBuf>) -> Self {
        self.excluded.push(path.into());
        self
    }

    /// Finds the user's git configuration, and so the global ignore file, as git would with these variables: `HOME`,
    /// `XDG_CONFIG_HOME` and `GIT_CONFIG_*`. Without this, only a repository's own rules apply.
    pub fn git_environment(mut self, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        self.git_user = UserConfig::new(variable);
        self
    }

    /// Where to count what happens.
    pub fn metrics(mut self, metrics: CheckpointMetrics) -> Self {
        self.meter = Meter(Some(metrics));
        self
    }
}
