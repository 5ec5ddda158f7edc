//! Keeps what a model believes about its workspace, for the session that goes on with its conversation.
//!
//! That is the facts that it was told, the files that it has seen, and the state of its shell. They are kept as JSON
//! lines in the home, and never synced. Losing them costs a check or a warning, and none of the user's work, so a
//! failure here is only logged.

use std::{
    collections::{HashSet, VecDeque},
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use moorline_backend::SessionId;
use moorline_disk::log;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::{WorkspaceError, config::sha256_hex, edits::Fingerprint, error::Optional};

const MAX_FILES_SEEN: usize = 1024;
/// At this length the file is written afresh, without the lines that later ones replace.
const MAX_LINES: usize = 2 * MAX_FILES_SEEN;

/// Deletes what a session [for a model](crate::SessionOptions::for_model) has left in the
/// [home](crate::WorkspaceOptions::home) for later ones. Blocks.
///
/// # Errors
/// [`WorkspaceError::Io`] if the file is there and cannot be removed.
pub fn forget_session(home: &Path, session: &SessionId) -> Result<(), WorkspaceError> {
    let path = file_of(home, session);
    match fs::remove_file(&path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(WorkspaceError::io(path)(error))
        }
        _ => Ok(()),
    }
}

fn file_of(home: &Path, session: &SessionId) -> PathBuf {
    home.join("carryover").join(format!("{}.jsonl", sha256_hex(session.as_str().as_bytes())))
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CarryoverLine {
    Beginning(Beginning),
    Seen { path: String, content: Fingerprint },
    Terminal(TerminalState),
}

/// What was true in a folder when the conversation began there.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Beginning {
    pub(crate) folder: String,
    pub(crate) facts: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TerminalState {
    /// Where the shell is, if it has left the session's folder.
    pub(crate) folder: Option<String>,
    /// What the model believes to be running.
    pub(crate) running: Vec<String>,
}

/// What the lines of a carryover add up to.
#[derive(Default)]
pub(crate) struct Beliefs {
    pub(crate) beginning: Option<Beginning>,
    pub(crate) terminal: TerminalState,
    /// Each file's content as the model last saw it, the oldest first.
    seen: VecDeque<(String, Fingerprint)>,
    /// How many lines the session's own file has, unless it must be written afresh.
    lines: Option<usize>,
}

/// One session's carryover, which is read when first needed. All of its methods but the constructors block.
#[derive(Default)]
pub(crate) struct Carryover {
    /// `None` if it is kept in memory alone.
    file: Option<PathBuf>,
    previous: Option<PathBuf>,
    known: Mutex<Option<Beliefs>>,
    /// The changed files that calls of the present reply have read, of which its other calls knew nothing. `None` if
    /// nobody says where replies begin.
    pub(crate) reread_in_reply: Mutex<Option<HashSet<PathBuf>>>,
}

impl Carryover {
    pub(crate) fn stored(home: &Path, session: &SessionId, previous: Option<&SessionId>) -> Self {
        let previous = previous.map(|previous| file_of(home, previous));
        Self { file: Some(file_of(home, session)), previous, ..Self::default() }
    }

    pub(crate) fn begin_reply(&self) {
        *self.reread_in_reply.lock() = Some(HashSet::new());
    }

    pub(crate) fn is_reread_in_reply(&self, path: &Path) -> bool {
        self.reread_in_reply.lock().as_ref().is_some_and(|paths| paths.contains(path))
    }

    pub(crate) fn known(&self) -> MappedMutexGuard<'_, Beliefs> {
        MutexGuard::map(self.known.lock(), |known| known.get_or_insert_with(|| self.load()))
    }

    fn load(&self) -> Beliefs {
        let read = |file: &Option<PathBuf>| {
            let file = file.as_ref()?;
            fs::read(file).or_log("read a session's carryover", file)
        };
        let own = read(&self.file);
        let inherited = if own.is_none() { read(&self.previous) } else { None };
        let bytes = own.as_deref().or(inherited.as_deref()).unwrap_or_default();
        let mut known = Beliefs::default();
        for line in log::whole_lines(bytes) {
            match serde_json::from_slice(line) {
                Ok(entry) => known.apply(entry),
                Err(error) => tracing::debug!(%error, "a line of a carryover is damaged or newer"),
            }
        }
        if inherited.is_some() {
            // Saved at once, since this session may add nothing and still be continued by another.
            self.save(&mut known, None);
        }
        known
    }

    pub(crate) fn record(&self, entry: CarryoverLine) {
        let mut known = self.known();
        if !known.has(&entry) {
            known.apply(entry.clone());
            self.save(&mut known, Some(entry));
        }
    }

    fn save(&self, known: &mut Beliefs, latest: Option<CarryoverLine>) {
        let Some(file) = &self.file else { return };
        if let Some(entry) = latest
            && let Some(lines) = known.lines
            && lines < MAX_LINES
        {
            let opened = File::options().append(true).open(file);
            let appended = opened.and_then(|mut file| write(&mut file, &[entry]));
            if appended.or_log("append", file).is_some() {
                known.lines = Some(lines + 1);
                return;
            }
        }
        let entries = known.entries();
        known.lines =
            replace(file, &entries).or_log("save a carryover", file).map(|()| entries.len());
    }
}

fn write(file: &mut impl Write, entries: &[CarryoverLine]) -> io::Result<()> {
    file.write_all(&log::json_lines(entries)?)
}

fn replace(path: &Path, entries: &[CarryoverLine]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    write(&mut file, entries)?;
    Ok(file.persist(path).map(drop)?)
}

impl Beliefs {
    pub(crate) fn last_seen(&self, path: &Path) -> Option<Fingerprint> {
        let path = path.to_string_lossy();
        self.seen.iter().find(|(seen, _)| *seen == path).map(|(_, content)| *content)
    }

    fn has(&self, entry: &CarryoverLine) -> bool {
        match entry {
            CarryoverLine::Beginning(beginning) => self.beginning.as_ref() == Some(beginning),
            CarryoverLine::Seen { path, content } => {
                self.last_seen(path.as_ref()) == Some(*content)
            }
            CarryoverLine::Terminal(terminal) => self.terminal == *terminal,
        }
    }

    fn apply(&mut self, entry: CarryoverLine) {
        match entry {
            CarryoverLine::Beginning(beginning) => self.beginning = Some(beginning),
            CarryoverLine::Terminal(terminal) => self.terminal = terminal,
            CarryoverLine::Seen { path, content } => {
                self.seen.retain(|(seen, _)| *seen != path);
                if self.seen.len() == MAX_FILES_SEEN {
                    self.seen.pop_front();
                }
                self.seen.push_back((path, content));
            }
        }
    }

    fn entries(&self) -> Vec<CarryoverLine> {
        let seen =
            self.seen.iter().cloned().map(|(path, content)| CarryoverLine::Seen { path, content });
        let beginning = self.beginning.clone().map(CarryoverLine::Beginning);
        beginning
            .into_iter()
            .chain([CarryoverLine::Terminal(self.terminal.clone())])
            .chain(seen)
            .collect()
    }
}
