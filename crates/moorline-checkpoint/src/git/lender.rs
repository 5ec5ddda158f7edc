//! Lets a first snapshot use the repository's packs instead of reading every file.
//!
//! The packs are hard-linked or copied, not named as alternates, so they outlive `.git`.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use git2::AttrCheckFlags;
use gix_index::{entry::stat::Time, hash::Kind};
use gix_pack::Bundle;
use rustix::fs::Stat;

use super::{Repo, Staged, pack_sizes::PackSizes};
use crate::{
    disk,
    error::{At, Optional, Result},
    objects::{Id, Objects},
    path::RelPath,
};

/// The attributes under which a blob can differ from its file and yet have the same size.
const CONVERSIONS: [&str; 2] = ["filter", "working-tree-encoding"];

pub(crate) struct BorrowedPacks<'a> {
    repo: &'a Repo,
    pub(crate) blobs: Blobs<'a>,
    may_convert: bool,
}

/// The part of a lender that threads can share.
pub(crate) struct Blobs<'a> {
    staged: &'a Staged,
    packs: Vec<Bundle>,
}

const BORROW: &str = "borrow the repository's objects";

impl<'a> BorrowedPacks<'a> {
    /// Links or copies the repository's packs into the store. `worth` is how many bytes would otherwise be read, and no
    /// more are copied. `None` if there is no pack to use.
    pub(crate) fn new(
        repo: &'a Repo,
        staged: &'a Staged,
        objects: &Objects,
        copy_budget: u64,
    ) -> Option<Self> {
        staged.read()?;
        let (from, to) = (repo.git.commondir().join("objects/pack"), objects.borrowed.join("pack"));
        let taken = take_packs(&from, &to, copy_budget).or_log(BORROW)?;
        let packs: Vec<_> =
            taken.iter().filter_map(|index| Bundle::at(index, Kind::Sha1).or_log(BORROW)).collect();
        if packs.is_empty() {
            return None;
        }
        let attributes = staged.paths().filter(|path| path.ends_with(b".gitattributes"));
        let mut attributes = attributes
            .map(|path| repo.top.join(RelPath(path.into()).as_path()))
            .chain([repo.top.join(".gitattributes"), repo.git.commondir().join("info/attributes")]);
        let converts = |file: PathBuf| {
            let text = if file.is_file() {
                fs::read(file).or_log("read git's attributes").unwrap_or_default()
            } else {
                Vec::new()
            };
            CONVERSIONS.iter().any(|word| String::from_utf8_lossy(&text).contains(word))
        };
        let has_filters = repo
            .git
            .config()
            .or_log(BORROW)?
            .entries(Some(r"^filter\."))
            .or_log(BORROW)?
            .next()
            .is_some();
        let may_convert = has_filters || attributes.any(converts);
        Some(Self { repo, blobs: Blobs { staged, packs }, may_convert })
    }

    /// Whether git's blob may differ from this file even though both have one size.
    pub(crate) fn is_converted(&self, path: &RelPath) -> bool {
        self.may_convert
            && CONVERSIONS.iter().any(|name| {
                let (path, flags) =
                    (self.repo.prefix.join(&path.0), AttrCheckFlags::FILE_THEN_INDEX);
                !matches!(self.repo.git.get_attr_bytes(path.as_path(), name, flags), Ok(None))
            })
    }
}

/// A blob, and where it is. These sort in the order of the packs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Packed {
    pack: usize,
    offset: u64,
    pub(crate) id: Id,
}

impl Blobs<'_> {
    /// Gives the packed blob that git has staged for a file, if the file is untouched since. It is quickest for paths
    /// in order.
    pub(crate) fn finder(&self) -> impl FnMut(&RelPath, &FileStat) -> Option<Packed> {
        let mut find_staged = self.staged.finder();
        let index = self.staged.read().map(|(index, _)| FileStat::of(index));
        move |path, stat| {
            let index = index.as_ref()?;
            let id = find_staged(path).filter(|staged| stat.is_as_staged(staged, index))?.id;
            self.packs.iter().enumerate().find_map(|(pack, Bundle { index, .. })| {
                let offset = index.pack_offset_at_index(index.lookup(id)?);
                Some(Packed { pack, offset, id: Id(id.as_bytes().try_into().ok()?) })
            })
        }
    }

    /// Gives a blob's size, which differs from its file's if git has converted line endings or `$Id$`. It is quickest
    /// for blobs in reverse order.
    pub(crate) fn sizer(&self) -> impl FnMut(Packed) -> Option<u64> {
        let mut sizes = HashMap::new();
        move |Packed { pack, offset, .. }| {
            sizes.entry(pack).or_insert_with(|| PackSizes::new(&self.packs[pack].pack)).at(offset)
        }
    }
}

/// What a snapshot keeps of a changed file's stat, in git's terms. A first snapshot holds one for every file.
pub(crate) struct FileStat {
    pub(crate) size: u64,
    pub(crate) has_other_names: bool,
    inode: u32,
    modified: Time,
    changed: Time,
}

impl FileStat {
    #[allow(clippy::unnecessary_cast, reason = "the field types differ between platforms")]
    pub(crate) fn of(stat: &Stat) -> Self {
        Self {
            size: stat.st_size as u64,
            has_other_names: stat.st_nlink > 1,
            inode: stat.st_ino as u32,
            modified: Time { secs: stat.st_mtime as u32, nsecs: stat.st_mtime_nsec as u32 },
            changed: Time { secs: stat.st_ctime as u32, nsecs: stat.st_ctime_nsec as u32 },
        }
    }

    /// Whether the file is as it was when it was staged in this index.
    fn is_as_staged(&self, staged: &gix_index::Entry, index: &Self) -> bool {
        let staged = staged.stat;
        (staged.ctime, staged.mtime) == (self.changed, self.modified)
            && (staged.ino, staged.size) == (self.inode, self.size as u32)
            && self.changed < index.modified
    }
}

/// Links or copies the packs in `from` to `to`, and returns their index files there.
fn take_packs(from: &Path, to: &Path, mut copy_budget: u64) -> Result<Vec<PathBuf>> {
    let mut taken = Vec::new();
    for index in
        disk::list(from)?.iter().filter(|path| path.extension().is_some_and(|e| e == "idx"))
    {
        disk::create_folder(to)?;
        // A pack counts as present once its index is, so that comes second.
        let mut files = [index.with_extension("pack"), index.clone()].into_iter();
        if files.all(|file| {
            file.is_file() && take(&file, to, &mut copy_budget).or_log(BORROW).unwrap_or(false)
        }) {
            taken.push(to.join(index.file_name().unwrap_or_default()));
        }
    }
    if !taken.is_empty() {
        to.ancestors().take(3).try_for_each(disk::sync_folder)?;
    }
    Ok(taken)
}

/// False if the file would have to be copied, and is larger than what is left of `worth`.
fn take(file: &Path, folder: &Path, copy_budget: &mut u64) -> Result<bool> {
    let target = folder.join(file.file_name().unwrap_or_default());
    if target.exists() || fs::hard_link(file, &target).is_ok() {
        return Ok(true);
    }
    // On another disk, a long history would cost more to copy than the files cost to read.
    let mut source = File::open(file).at(file)?;
    let Some(left) = copy_budget.checked_sub(source.metadata().at(file)?.len()) else {
        return Ok(false);
    };
    *copy_budget = left;
    let mut copy = disk::scratch_file(folder)?;
    io::copy(&mut source, copy.as_file_mut()).at(&target)?;
    disk::publish(copy, &target).map(|()| true)
}
