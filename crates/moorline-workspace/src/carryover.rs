//! What a model takes for granted, kept for the session that goes on with its conversation.
//!
//! It is a file of JSON lines in the home, never synced. Losing it costs a check or a warning, and
//! none of the user's work, so a failure here is only logged.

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
pub(crate) enum Entry {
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

#[derive(Default)]
pub(crate) struct Known {
    pub(crate) beginning: Option<Beginning>,
    pub(crate) terminal: TerminalState,
    /// Each file's content as the model last saw it, the oldest first.
    seen: VecDeque<(String, Fingerprint)>,
    /// How many lines the session's own file has, unless it must be written afresh.
    lines: Option<usize>,
}

/// All of its methods but the constructors block.
#[derive(Default)]
pub(crate) struct Carryover {
    /// `None` if it is kept in memory alone.
    file: Option<PathBuf>,
    previous: Option<PathBuf>,
    known: Mutex<Option<Known>>,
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

    pub(crate) fn known(&self) -> MappedMutexGuard<'_, Known> {
        MutexGuard::map(self.known.lock(), |known| known.get_or_insert_with(|| self.load()))
    }

    fn load(&self) -> Known {
        let read = |file: &Option<PathBuf>| {
            let file = file.as_ref()?;
            fs::read(file).or_log("read a session's carryover", file)
        };
        let own = read(&self.file);
        let inherited = if own.is_none() { read(&self.previous) } else { None };
        let bytes = own.as_deref().or(inherited.as_deref()).unwrap_or_default();
        let mut known = Known::default();
        for line in log::whole_lines(bytes) {
            match serde_json::from_slice(line) {
                Ok(entry) => known.apply(entry),
                Err(error) => tracing::debug!(%error, "a line of a carryover is damaged or newer"),
            }
        }
        if inherited.is_some() {
            // Now, since this session may add nothing and still be continued.
            self.save(&mut known, None);
        }
        known
    }

    pub(crate) fn record(&self, entry: Entry) {
        let mut known = self.known();
        if !known.has(&entry) {
            known.apply(entry.clone());
            self.save(&mut known, Some(entry));
        }
    }

    fn save(&self, known: &mut Known, latest: Option<Entry>) {
        let Some(file) = &self.file else { return };
        if let (Some(lines @ ..MAX_LINES), Some(entry)) = (known.lines, latest) {
            let opened = File::options().append(true).open(file);
            if opened
                .and_then(|mut file| write(&mut file, &[entry]))
                .or_log("append", file)
                .is_some()
            {
                known.lines = Some(lines + 1);
                return;
            }
        }
        let entries = known.entries();
        known.lines =
            replace(file, &entries).or_log("save a carryover", file).map(|()| entries.len());
    }
}

fn write(file: &mut impl Write, entries: &[Entry]) -> io::Result<()> {
    file.write_all(&log::json_lines(entries)?)
}

fn replace(path: &Path, entries: &[Entry]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    write(&mut file, entries)?;
    Ok(file.persist(path).map(drop)?)
}

impl Known {
    pub(crate) fn last_seen(&self, path: &Path) -> Option<Fingerprint> {
        let path = path.to_string_lossy();
        self.seen.iter().find(|(seen, _)| *seen == path).map(|(_, content)| *content)
    }

    fn has(&self, entry: &Entry) -> bool {
        match entry {
            Entry::Beginning(beginning) => self.beginning.as_ref() == Some(beginning),
            Entry::Seen { path, content } => self.last_seen(path.as_ref()) == Some(*content),
            Entry::Terminal(terminal) => self.terminal == *terminal,
        }
    }

    fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Beginning(beginning) => self.beginning = Some(beginning),
            Entry::Terminal(terminal) => self.terminal = terminal,
            Entry::Seen { path, content } => {
                self.seen.retain(|(seen, _)| *seen != path);
                if self.seen.len() == MAX_FILES_SEEN {
                    self.seen.pop_front();
                }
                self.seen.push_back((path, content));
            }
        }
    }

    fn entries(&self) -> Vec<Entry> {
        let seen = self.seen.iter().cloned().map(|(path, content)| Entry::Seen { path, content });
        let beginning = self.beginning.clone().map(Entry::Beginning);
        beginning.into_iter().chain([Entry::Terminal(self.terminal.clone())]).chain(seen).collect()
    }
}
