//! Shares a session's hooks with a Claude Code, which runs those in its settings files by itself.
//!
//! It reads only the user's file and those of the folder that it starts in, and reads them again when they change. So
//! the session runs each hook that those files lack, and takes the guards back once any of the files has changed.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use moorline_hooks::HookSet;
use moorline_policy::CopiedProject;

use crate::{config::SETTINGS, setup::Setup};

/// A file's inode and change time, or `None` if it is missing. Putting old content back does not restore these.
type Stamp = Option<(u64, i64, i64)>;

#[derive(Clone)]
pub(crate) struct ClaudeHooks {
    /// The session's hooks, with those that are left to Claude Code.
    pub(crate) all: HookSet,
    files: Vec<PathBuf>,
    stamps: Vec<Stamp>,
    folder: PathBuf,
    copy: Option<CopiedProject>,
}

impl ClaudeHooks {
    /// For a Claude Code that starts in `folder`. Blocks.
    pub(crate) fn new(all: HookSet, setup: &Setup, folder: &Path) -> Self {
        let options = &setup.options;
        let users = match options.environment.get("CLAUDE_CONFIG_DIR") {
            Some(config) => Some(Path::new(config).join("settings.json")),
            None => options.user_home.as_ref().map(|home| home.join(SETTINGS[0])),
        };
        let files = Vec::from_iter(users.into_iter().chain(SETTINGS.map(|name| folder.join(name))));
        Self {
            all,
            stamps: stamps_of(&files),
            files,
            folder: folder.into(),
            copy: options.copy.clone(),
        }
    }

    /// The hooks that Claude Code does not know of, or lacks the scripts for. Blocks.
    pub(crate) fn for_session(&self) -> HookSet {
        match &self.copy {
            Some(copy) => self.all.clone().without_hooks_in_copy(&self.files, copy, &self.folder),
            None => self.all.clone().without_hooks_in(&self.files),
        }
    }

    /// Whether Claude Code may have dropped some of its hooks. Blocks.
    pub(crate) fn files_have_changed(&self) -> bool {
        stamps_of(&self.files) != self.stamps
    }
}

fn stamps_of(files: &[PathBuf]) -> Vec<Stamp> {
    let stamp = |file: &PathBuf| {
        let found = file.metadata().ok()?;
        Some((found.ino(), found.ctime(), found.ctime_nsec()))
    };
    files.iter().map(stamp).collect()
}
