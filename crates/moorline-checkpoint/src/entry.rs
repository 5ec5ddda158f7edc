//! What a checkpoint knows of one path: its kind, mode and content, or why it was skipped.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{disk::Reader, objects::Id, path::RelPath};

/// The paths that were skipped, each with the reason.
pub(crate) type Skips = BTreeMap<RelPath, SkipReason>;

/// Why a path is not in a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// An ignore rule covers it, and git does not track it.
    Ignored,
    /// It is over the size limit.
    TooLarge,
    /// It could not be read.
    Unreadable,
    /// It is a socket, a pipe or a device.
    Special,
    /// It is a `.git`.
    Repository,
    /// It is the store's own folder, or was excluded by the caller.
    Excluded,
}

impl SkipReason {
    /// Whether the file would have been saved if that had been possible, as opposed to being left out on purpose.
    pub(crate) fn is_failure_to_save(self) -> bool {
        matches!(self, Self::TooLarge | Self::Unreadable)
    }
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ignored => "ignored",
            Self::TooLarge => "over the size limit",
            Self::Unreadable => "unreadable",
            Self::Special => "not a regular file",
            Self::Repository => "a git folder",
            Self::Excluded => "excluded",
        })
    }
}

/// A file or folder that is not in a checkpoint, and so is never restored or deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// Relative to the folder.
    pub path: PathBuf,
    /// Why.
    pub reason: SkipReason,
}

impl Skipped {
    pub(crate) fn new((path, reason): (&RelPath, &SkipReason)) -> Self {
        Self { path: path.to_path_buf(), reason: *reason }
    }
}

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A regular file.
    File,
    /// A symbolic link.
    Link,
    /// A folder.
    Folder,
    /// Something whose content is not saved.
    Skipped(SkipReason),
}

/// A kind is stored as its position here.
const KINDS: [Kind; 9] = [
    Kind::File,
    Kind::Link,
    Kind::Folder,
    Kind::Skipped(SkipReason::Ignored),
    Kind::Skipped(SkipReason::TooLarge),
    Kind::Skipped(SkipReason::Unreadable),
    Kind::Skipped(SkipReason::Special),
    Kind::Skipped(SkipReason::Repository),
    Kind::Skipped(SkipReason::Excluded),
];

/// The state of one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// What it is.
    pub kind: Kind,
    /// Its permission bits.
    pub mode: u16,
    /// A file's bytes, a link's target or, inside a tree, a folder's tree.
    pub id: Id,
}

impl Entry {
    pub(crate) const SIZE: usize = 23;

    /// A regular file.
    pub fn file(id: Id, mode: u16) -> Self {
        Self { kind: Kind::File, mode, id }
    }

    /// A symbolic link, which has no permissions of its own.
    pub fn link(target: Id) -> Self {
        Self { kind: Kind::Link, mode: 0o777, id: target }
    }

    pub(crate) fn folder(mode: u16) -> Self {
        Self { kind: Kind::Folder, mode, id: Id::default() }
    }

    pub(crate) fn skipped(reason: SkipReason) -> Self {
        Self { kind: Kind::Skipped(reason), mode: 0, id: Id::default() }
    }

    /// Whether it is a folder.
    pub fn is_folder(self) -> bool {
        self.kind == Kind::Folder
    }

    /// Why it is not saved, if it is not.
    pub fn skip_reason(self) -> Option<SkipReason> {
        if let Kind::Skipped(reason) = self.kind { Some(reason) } else { None }
    }

    /// The bytes of a file or link.
    pub fn content(self) -> Option<Id> {
        matches!(self.kind, Kind::File | Kind::Link).then_some(self.id)
    }

    pub(crate) fn subtree(self) -> Option<Id> {
        self.is_folder().then_some(self.id)
    }

    /// The path alone, without what lies below it.
    pub(crate) fn shallow(self) -> Self {
        if self.is_folder() { Self::folder(self.mode) } else { self }
    }

    pub(crate) fn encode(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes[0] = KINDS.iter().take_while(|&&kind| kind != self.kind).count() as u8;
        bytes[1..3].copy_from_slice(&self.mode.to_le_bytes());
        bytes[3..].copy_from_slice(&self.id.0);
        bytes
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let kind = *KINDS.get(usize::from(reader.array::<1>()?[0]))?;
        Some(Self { kind, mode: u16::from_le_bytes(reader.array()?), id: Id(reader.array()?) })
    }
}
