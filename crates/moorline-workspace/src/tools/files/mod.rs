//! The `files` tool. Its operations are first played out in memory, and only then written.

mod commit;
mod intent;
mod text;

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Path, PathBuf},
};

use cap_std::fs::Metadata;
pub use intent::recover_edits;
pub(crate) use intent::remove_empty_note;
use moorline_backend::{Capability, ToolCall, ToolEffect};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Builtin, Reply, ToolError, arguments, blocking, schema};
use crate::{
    Session,
    confine::{ConfinedPath, Confinement},
};

const MAX_EDITED: u64 = 64 << 20;
const MAX_OPERATIONS: usize = 256;

pub(super) const FILES: Builtin = Builtin {
    name: "files",
    description: "Change files. The operations apply in order, all or none. `create` (path, content) refuses an \
                  existing file; `write` (path, content) overwrites; `replace` (path, old, new) swaps text that \
                  occurs exactly once; `delete` (path); `move` (path, to). Missing folders are created.",
    parameters: || {
        let text = json!({"type": "string"});
        let op =
            json!({"type": "string", "enum": ["create", "write", "replace", "delete", "move"]});
        let fields =
            json!({"op": op, "path": text, "content": text, "old": text, "new": text, "to": text});
        schema(
            json!({"operations": {"type": "array", "items": schema(fields, &["op", "path"])}}),
            &["operations"],
        )
    },
    effect: ToolEffect::Mutating,
    capability: Capability::ReadWrite,
    available: |_, _| true,
    run: |session, call| Box::pin(files(session, call)),
};

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Operation {
    Create { path: PathBuf, content: String },
    Write { path: PathBuf, content: String },
    Replace { path: PathBuf, old: String, new: String },
    Delete { path: PathBuf },
    Move { path: PathBuf, to: PathBuf },
}

async fn files(session: &Session, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        operations: Vec<Value>,
    }
    let Arguments { operations } = arguments(call)?;
    if !(1..=MAX_OPERATIONS).contains(&operations.len()) {
        return Err(format!("`operations` must hold from 1 to {MAX_OPERATIONS} operations").into());
    }
    blocking(session, move |session| {
        let _editing = session.0.shared.editing.lock();
        let mut plan = Plan { place: &session.0.settings.place, changes: BTreeMap::new() };
        let mut done = Vec::new();
        for (operation, number) in operations.into_iter().zip(1..) {
            let explain =
                |text| format!("operation {number} failed, so nothing was changed: {text}");
            let operation =
                Operation::deserialize(operation).map_err(|e| explain(e.to_string()))?;
            done.push(plan.apply(operation).map_err(|error| match error {
                ToolError::Failed(text) => ToolError::Failed(explain(text)),
                ToolError::Denied(by, text) => ToolError::Denied(by, explain(text)),
            })?);
        }
        // By the name that the timeline knows the root by, which may go through a link.
        let paths = plan.changes.keys().filter_map(|path| path.strip_prefix(&plan.place.root).ok());
        session.checkpoint_edits(paths)?;
        let intent = intent::path(session.0.shared.home(), session.id());
        commit::commit(&plan.place.root, &intent, plan.changes.values())?;
        Ok(done.join("\n"))
    })
    .await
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
    existed: bool,
    /// None to remove it.
    content: Option<Content>,
}

struct Plan<'a> {
    place: &'a Confinement,
    changes: BTreeMap<PathBuf, Change>,
}

impl Plan<'_> {
    fn apply(&mut self, operation: Operation) -> Reply {
        match operation {
            Operation::Create { path, content } => {
                *self.vacant(&path)? = Some(Content::Bytes(content.into(), None));
                Ok(format!("created {}", path.display()))
            }
            Operation::Write { path, content } => {
                let slot = self.slot(&path, true)?;
                *slot = Some(match slot.take().map(Content::load).transpose()? {
                    Some((old, like)) => Content::Bytes(text::in_style_of(&old, &content), like),
                    None => Content::Bytes(content.into(), None),
                });
                Ok(format!("wrote {}", path.display()))
            }
            Operation::Replace { path, old, new } => {
                let slot = self.slot(&path, true)?;
                let (bytes, like) = slot.take().ok_or_else(|| missing(&path))?.load()?;
                let bytes = text::replace(&bytes, &old, &new)
                    .map_err(|why| format!("{}: {why}", path.display()))?;
                *slot = Some(Content::Bytes(bytes, like));
                Ok(format!("edited {}", path.display()))
            }
            Operation::Delete { path } => {
                self.slot(&path, false)?.take().ok_or_else(|| missing(&path))?;
                Ok(format!("deleted {}", path.display()))
            }
            Operation::Move { path, to } => {
                let content = self.slot(&path, false)?.take().ok_or_else(|| missing(&path))?;
                *self.vacant(&to)? = Some(content);
                Ok(format!("moved {} to {}", path.display(), to.display()))
            }
        }
    }

    fn vacant(&mut self, given: &Path) -> Result<&mut Option<Content>, ToolError> {
        if self.place.folder.join(given).is_symlink() && self.slot(given, false)?.is_some() {
            // Judged by where it leads, so that the model hears the real reason.
            self.place.resolve(given)?;
        }
        match self.slot(given, false)? {
            Some(_) => Err(format!("{} already exists", given.display()).into()),
            slot => Ok(slot),
        }
    }

    /// What the path holds at this point in the plan.
    fn slot(&mut self, given: &Path, follow: bool) -> Result<&mut Option<Content>, ToolError> {
        use std::collections::btree_map::Entry;

        let path = self.place.resolve_for_write(given, follow)?;
        let entry = match self.changes.entry(path.real().to_owned()) {
            Entry::Occupied(entry) => return Ok(&mut entry.into_mut().content),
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
        Ok(&mut entry.insert(Change { path, existed: content.is_some(), content }).content)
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
