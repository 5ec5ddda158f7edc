//! Saves and restores a merge, rebase, cherry-pick or revert that is in progress. Git keeps one as files in its own
//! folder.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use crate::{
    disk::{self, Reader, put_field},
    error::{At, CheckpointError, Result},
    path::RelPath,
};

/// While one of these exists, something is in progress.
pub(super) const MARKERS: [&str; 7] = [
    "CHERRY_PICK_HEAD",
    "MERGE_HEAD",
    "REVERT_HEAD",
    "SQUASH_MSG",
    "rebase-apply",
    "rebase-merge",
    "sequencer",
];
/// The other files of an operation. Git leaves some of them behind when it is over.
const COMPANIONS: [&str; 6] =
    ["AUTO_MERGE", "MERGE_AUTOSTASH", "MERGE_MODE", "MERGE_MSG", "MERGE_RR", "REBASE_HEAD"];
const MAX_BYTES: u64 = 256 << 20;
/// What a file costs against that limit, so that it also bounds their number.
const FILE_COST: u64 = 4096;

/// The files by their paths in git's folder.
#[derive(Default, PartialEq)]
pub(super) struct Operation(BTreeMap<RelPath, Vec<u8>>);

impl Operation {
    /// Empty if nothing is in progress.
    pub(super) fn read(git_folder: &Path) -> Result<Self> {
        let is_in_progress =
            MARKERS.iter().any(|name| git_folder.join(name).symlink_metadata().is_ok());
        if is_in_progress { Self::read_files(git_folder) } else { Ok(Self::default()) }
    }

    fn read_files(git_folder: &Path) -> Result<Self> {
        let names = MARKERS.iter().chain(&COMPANIONS);
        let mut pending: Vec<PathBuf> = names.map(|name| git_folder.join(name)).collect();
        let (mut files, mut bytes_left) = (BTreeMap::new(), MAX_BYTES);
        while let Some(path) = pending.pop() {
            let Some(found) = path.symlink_metadata().if_present(&path)? else { continue };
            bytes_left =
                bytes_left.checked_sub(found.len().saturating_add(FILE_COST)).ok_or_else(|| {
                    CheckpointError::Git("the operation in progress is too large to save".into())
                })?;
            if found.is_dir() {
                pending.extend(disk::list(&path)?);
            } else if found.is_file()
                && let Some(bytes) = fs::read(&path).if_present(&path)?
            {
                files.insert(path.strip_prefix(git_folder).unwrap_or(&path).into(), bytes);
            }
        }
        Ok(Self(files))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (path, content) in &self.0 {
            put_field(&mut bytes, &path.0);
            put_field(&mut bytes, content);
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Self {
        let mut reader = Reader(bytes);
        let files = std::iter::from_fn(|| {
            Some((RelPath(reader.field()?.into()), reader.field()?.to_vec()))
        });
        let is_known = |path: &RelPath| {
            path.is_safe()
                && MARKERS.iter().chain(&COMPANIONS).any(|name| path.as_path().starts_with(name))
        };
        Self(files.filter(|(path, _)| is_known(path)).collect())
    }

    /// Whether it is `old`, `new`, or what an interrupted [`write`](Self::write) leaves between them.
    pub(super) fn lies_between(&self, old: &Self, new: &Self) -> bool {
        self.0.iter().all(|(path, content)| {
            let is_from = |side: &Self| side.0.get(path) == Some(content);
            let is_leftover = COMPANIONS.iter().any(|name| path.as_path() == Path::new(name));
            is_from(old) || is_from(new) || is_leftover
        })
    }

    /// Makes this the operation in progress, durably.
    pub(super) fn write(&self, git_folder: &Path) -> Result<()> {
        for name in MARKERS.iter().chain(&COMPANIONS) {
            let path = git_folder.join(name);
            disk::fail_point().at(&path)?;
            match path.symlink_metadata().if_present(&path)? {
                Some(found) if found.is_dir() => fs::remove_dir_all(&path).at(&path)?,
                Some(_) => fs::remove_file(&path).at(&path)?,
                None => {}
            }
        }
        let draft = git_folder.join("operation.moorline");
        for (name, content) in &self.0 {
            let path = git_folder.join(name.as_path());
            let write = || {
                fs::create_dir_all(disk::parent(&path))?;
                let mut file = fs::File::create(&draft)?;
                file.write_all(content).and_then(|()| disk::sync(&file))?;
                fs::rename(&draft, &path)
            };
            write().at(&path)?;
            disk::sync_path(disk::parent(&path))?;
        }
        disk::sync_path(git_folder)
    }
}
