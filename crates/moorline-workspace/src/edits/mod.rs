//! Carries out the operations of a `files` call. They are first played out in memory, and only then written.

mod commit;
mod encoding;
pub(crate) mod intent;
mod note;
mod text;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use cap_std::fs::Metadata;
pub use intent::recover_edits;
pub(crate) use note::{EditNote, EditNoteFolder};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use self::intent::Identity;
use crate::{
    carryover::{Carryover, CarryoverLine},
    checkpointer::Checkpointer,
    confine::{ConfinedPath, LastLink},
    error::Optional,
    paths::Paths,
    tools::ToolError,
};

const MAX_EDITED: u64 = 64 << 20;
/// A larger file is a log or data, which the model does not write whole.
const MAX_SHOWN_BY_COMMAND: u64 = 1 << 20;

/// One call at a time in a workspace, so that none undoes another's edit.
pub(crate) type EditLock = Arc<Mutex<()>>;

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(crate) enum Operation {
    Create {
        path: PathBuf,
        content: String,
    },
    Write {
        path: PathBuf,
        content: String,
    },
    Replace {
        path: PathBuf,
        old: String,
        new: String,
        #[serde(default)]
        replace_all: bool,
    },
    Delete {
        path: PathBuf,
    },
    Move {
        path: PathBuf,
        to: PathBuf,
    },
}

/// Tells whether a file's content has changed: its length and checksum.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint(u64, u32);

impl Fingerprint {
    /// Matches no file.
    const OUT_OF_DATE: Self = Self(u64::MAX, 0);

    fn of(bytes: &[u8]) -> Self {
        Self(bytes.len() as u64, crc32fast::hash(bytes))
    }

    /// Of a file that is too large to edit, only the length counts. Leaves its position alone.
    pub(crate) fn of_file(file: &File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        if size >= MAX_EDITED {
            return Ok(Self(size, 0));
        }
        let (mut length, mut checksum, mut buffer) =
            (0, crc32fast::Hasher::new(), vec![0; 64 << 10]);
        while length < MAX_EDITED
            && let read @ 1.. = file.read_at(&mut buffer, length)?
        {
            checksum.update(&buffer[..read]);
            length += read as u64;
        }
        Ok(Self(length, checksum.finalize()))
    }
}

/// Edits one session's files. Its methods block.
pub(crate) struct Editor {
    pub(crate) paths: Arc<Paths>,
    pub(crate) checkpointer: Arc<Checkpointer>,
    pub(crate) carryover: Arc<Carryover>,
    pub(crate) lock: EditLock,
    /// Where it notes a change that is under way.
    pub(crate) note: EditNote,
    /// Whether to refuse a relative path that a model may have meant from the shell's folder.
    pub(crate) for_model: bool,
    pub(crate) ending: CancellationToken,
}

impl Editor {
    /// Remembers what the model takes a file to hold.
    fn mark_seen(&self, path: &Path, content: Fingerprint) {
        self.carryover.record(CarryoverLine::Seen { path: path.to_string_lossy().into(), content });
    }

    /// Notes that the model is being shown a file. A change to it counts as seen only when all of the file is shown, and
    /// only from the model's next reply on.
    pub(crate) fn mark_read(&self, path: &Path, content: Fingerprint, is_whole: bool) {
        let has_changed =
            self.carryover.known().last_seen(path).is_some_and(|seen| seen != content);
        if has_changed && !is_whole {
            return;
        }
        if has_changed && let Some(paths) = &mut *self.carryover.reread_in_reply.lock() {
            paths.insert(path.to_owned());
        }
        self.mark_seen(path, content);
    }

    /// Notes that a command such as `cat` has shown the model these files, or parts of them.
    pub(crate) fn mark_shown_by_command(&self, paths: &[PathBuf]) {
        for path in paths.iter().filter(|path| path.is_file()) {
            let Ok(path) = self.paths.place.resolve(path) else { continue };
            if self.carryover.known().last_seen(path.real()).is_some() {
                continue;
            }
            let fingerprint = path.open_file().and_then(|file| {
                let is_small = file.metadata()?.len() <= MAX_SHOWN_BY_COMMAND;
                is_small.then(|| Fingerprint::of_file(&file)).transpose()
            });
            if let Some(Some(content)) = fingerprint.or_log("read", path.real()) {
                self.mark_seen(path.real(), content);
            }
        }
    }

    /// Applies all of the operations or none, and returns a line for each.
    pub(crate) fn apply(&self, operations: Vec<Operation>) -> Result<Vec<String>, ToolError> {
        let editing = self.checkpointer.edit(&self.lock);
        if self.ending.is_cancelled() {
            return Err("the session has ended; nothing was changed".to_owned().into());
        }
        let mut plan = Plan { editor: self, changes: BTreeMap::new() };
        let mut done = Vec::new();
        for (operation, number) in operations.into_iter().zip(1..) {
            done.push(plan.apply(operation).map_err(|error| error.in_operation(number))?);
        }
        let writes = plan.changes.iter().map(|(path, change)| match &change.content {
            Some(Content::Bytes(bytes, _)) => (path.as_path(), &bytes[..]),
            _ => (path.as_path(), &[][..]),
        });
        editing.record(writes, || {
            commit::commit(&self.paths.place.root, &self.note, plan.changes.values())
        })?;
        for (path, change) in &plan.changes {
            let content = match &change.content {
                Some(Content::Bytes(bytes, _)) => Some(Fingerprint::of(bytes)),
                Some(Content::Existing(source, _)) => {
                    self.carryover.known().last_seen(source.real())
                }
                None => None,
            };
            match (content, change.view) {
                (Some(content), ModelView::Current) => self.mark_seen(path, content),
                // So that a moved file is as stale under its new name.
                (Some(_), ModelView::Stale) => self.mark_seen(path, Fingerprint::OUT_OF_DATE),
                _ => {}
            }
        }
        Ok(done)
    }
}

/// What the model knows of a file's content.
#[derive(Clone, Copy, PartialEq)]
enum ModelView {
    Unseen,
    Current,
    /// The file has changed since the model read or wrote it.
    Stale,
}

/// What a path will hold.
#[derive(Clone)]
enum Content {
    /// The file or link that is at this path on disk now.
    Existing(ConfinedPath, Metadata),
    /// New bytes, with the mode and owner of the file that they replace.
    Bytes(Vec<u8>, Option<Metadata>),
}

struct Change {
    path: ConfinedPath,
    /// What was there when the plan first looked.
    found: Option<Identity>,
    view: ModelView,
    /// None to remove it.
    content: Option<Content>,
}

struct Plan<'a> {
    editor: &'a Editor,
    changes: BTreeMap<PathBuf, Change>,
}

impl Plan<'_> {
    fn apply(&mut self, operation: Operation) -> Result<String, ToolError> {
        match operation {
            Operation::Create { path, content } => {
                let change = self.vacant(&path)?;
                (change.content, change.view) =
                    (Some(Content::Bytes(content.into(), None)), ModelView::Current);
                Ok(format!("created {}", path.display()))
            }
            Operation::Write { path, content } => {
                let (change, mut is_unchanged) = (self.expendable(&path, LastLink::Follow)?, false);
                change.content =
                    Some(match change.content.take().map(Content::load).transpose()? {
                        Some((old, like)) => {
                            let bytes = encoding::write(&old, &content).map_err(about(&path))?;
                            is_unchanged = bytes == old && old != content.as_bytes();
                            Content::Bytes(bytes, like)
                        }
                        None => Content::Bytes(content.into(), None),
                    });
                change.view = ModelView::Current;
                Ok(match is_unchanged {
                    true => format!(
                        "{} is unchanged: `write` keeps a file's encoding and line ends; {}",
                        path.display(),
                        text::HOW_TO_CONVERT
                    ),
                    false => format!("wrote {}", path.display()),
                })
            }
            Operation::Replace { path, old, new, replace_all } => {
                let change = self.change(&path, LastLink::Follow)?;
                let (bytes, like) = change.content.take().ok_or_else(|| missing(&path))?.load()?;
                let (edited, count) =
                    encoding::replace(&bytes, &old, &new, replace_all).map_err(about(&path))?;
                let is_unchanged = edited == bytes;
                change.content = Some(Content::Bytes(edited, like));
                if is_unchanged {
                    return Ok(format!(
                        "{} is unchanged: it already had `new` there",
                        path.display()
                    ));
                }
                let places = if count > 1 { format!(" in {count} places") } else { String::new() };
                Ok(format!("edited {}{places}", path.display()))
            }
            Operation::Delete { path } => {
                self.expendable(&path, LastLink::Keep)?
                    .content
                    .take()
                    .ok_or_else(|| missing(&path))?;
                Ok(format!("deleted {}", path.display()))
            }
            Operation::Move { path, to } => {
                let source = self.change(&path, LastLink::Keep)?;
                let moved =
                    (Some(source.content.take().ok_or_else(|| missing(&path))?), source.view);
                let target = self.vacant(&to)?;
                (target.content, target.view) = moved;
                Ok(format!("moved {} to {}", path.display(), to.display()))
            }
        }
    }

    /// A path that holds nothing, for a new or a moved file.
    fn vacant(&mut self, given: &Path) -> Result<&mut Change, ToolError> {
        let paths = &self.editor.paths;
        if paths.place.folder.join(given).is_symlink()
            && self.change(given, LastLink::Keep)?.content.is_some()
        {
            // If the link leads out of the workspace, the model should hear that rather than "already exists".
            paths.resolve(given)?;
        }
        match self.change(given, LastLink::Keep)? {
            Change { content: Some(_), .. } => {
                Err(format!("{} already exists", given.display()).into())
            }
            change => Ok(change),
        }
    }

    /// A path whose content the model may throw away, because it knows which content that is.
    fn expendable(&mut self, given: &Path, last_link: LastLink) -> Result<&mut Change, ToolError> {
        let doubt = self.editor.paths.doubt_about(given);
        let change = self.change(given, last_link)?;
        match (change.view, doubt) {
            _ if change.content.is_none() => Ok(change),
            (ModelView::Stale, _) => Err(format!(
                "{} has changed since you last saw it, perhaps by the user's hand; `read` it again first, all of it and in an earlier reply, or use `replace`",
                given.display()
            ).into()),
            (ModelView::Unseen, Some(doubt)) => {
                Err(format!("{doubt}. You have not read that file; send the whole path of the one that you mean").into())
            }
            _ => Ok(change),
        }
    }

    /// What the path holds at this point in the plan.
    fn change(&mut self, given: &Path, last_link: LastLink) -> Result<&mut Change, ToolError> {
        use std::collections::btree_map::Entry;

        let path = self.editor.paths.resolve_for_write(given, last_link)?;
        if self.editor.for_model {
            self.editor.paths.refuse_if_ambiguous(given)?;
        }
        let entry = match self.changes.entry(path.real().to_owned()) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let content =
            match path.open_parent().and_then(|folder| folder.symlink_metadata(path.name())) {
                Ok(found) if found.is_file() || found.is_symlink() => {
                    Some(Content::Existing(path.clone(), found))
                }
                Ok(_) => {
                    return Err(format!(
                        "{path} is a folder or a device; this tool works on files"
                    )
                    .into());
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                Err(error) => return Err(format!("{path}: {error}").into()),
            };
        if given.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(format!("{path} ends in a slash; this tool works on files").into());
        }
        let seen = self.editor.carryover.known().last_seen(path.real());
        let now =
            || path.open_file().and_then(|file| Fingerprint::of_file(&file)).or_log("read", given);
        let view = match seen.and_then(|seen| Some(seen == now()?)) {
            Some(true) if !self.editor.carryover.is_reread_in_reply(path.real()) => {
                ModelView::Current
            }
            Some(_) => ModelView::Stale,
            None => ModelView::Unseen,
        };
        let found = match &content {
            Some(Content::Existing(_, found)) => Some(commit::identity(found)),
            _ => None,
        };
        Ok(entry.insert(Change { path, found, view, content }))
    }
}

impl Content {
    fn load(self) -> Result<(Vec<u8>, Option<Metadata>), String> {
        match self {
            Self::Bytes(bytes, like) => Ok((bytes, like)),
            Self::Existing(path, found) if found.len() > MAX_EDITED => {
                Err(format!("{path} is over 64 MiB"))
            }
            Self::Existing(path, found) => {
                let mut bytes = Vec::new();
                let read = path.open_file().and_then(|mut file| file.read_to_end(&mut bytes));
                read.map(|_| (bytes, Some(found))).map_err(|error| format!("{path}: {error}"))
            }
        }
    }
}

fn missing(path: &Path) -> String {
    format!("{} does not exist", path.display())
}

fn about(path: &Path) -> impl FnOnce(String) -> String {
    move |why| format!("{}: {why}", path.display())
}
