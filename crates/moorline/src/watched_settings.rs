//! Finds what has changed in a `config.toml` since this process read it.
//!
//! Settings are read once: the user's when Moorline opens, and a served project's when its server is made. But a server,
//! a chat or an editor's agent runs for days, and a rule that the user adds meanwhile must not be skipped.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::{Error, Settings};

#[derive(Default)]
pub(crate) struct WatchedSettings(Mutex<Vec<WatchedFile>>);

#[derive(Clone)]
struct WatchedFile {
    path: PathBuf,
    /// It is for the tasks in this folder or below it.
    folder: PathBuf,
    as_read: Settings,
}

#[derive(Default)]
pub(crate) struct SettingsChanges {
    /// Holds only ask and deny rules, which can be added to any task.
    pub(crate) new_rules: Settings,
    /// Name the files that have changed in other ways.
    pub(crate) notices: Vec<String>,
}

impl WatchedSettings {
    /// Reads a file of settings for the tasks in `folder`, and watches it from now on. It need not exist. Blocks.
    pub(crate) fn watch(&self, path: PathBuf, folder: PathBuf) -> Result<Settings, Error> {
        let as_read = read(&path)?;
        self.0.lock().push(WatchedFile { path, folder, as_read: as_read.clone() });
        Ok(as_read)
    }

    /// What has changed for a task in `workspace`. Fails if a file has since been broken. Blocks.
    pub(crate) fn changes(&self, workspace: &Path) -> Result<SettingsChanges, Error> {
        let (mut changes, files) = (SettingsChanges::default(), self.0.lock().clone());
        for WatchedFile { path, folder, as_read } in files {
            if !workspace.starts_with(folder) {
                continue;
            }
            let mut now = read(&path)?;
            let rules = &mut changes.new_rules;
            rules.ask.extend(now.ask.extract_if(.., |rule| !as_read.ask.contains(rule)));
            rules.deny.extend(now.deny.extract_if(.., |rule| !as_read.deny.contains(rule)));
            if now != as_read {
                changes.notices.push(format!(
                    "{} has changed since this program started. New ask and deny rules in it hold, but its other changes need a restart",
                    path.display()
                ));
            }
        }
        Ok(changes)
    }
}

fn read(path: &Path) -> Result<Settings, Error> {
    Ok(moorline_config::read_toml(path)?.unwrap_or_default())
}
