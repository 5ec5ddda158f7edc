//! Lets a first snapshot use the repository's packs instead of reading every file.
//!
//! The packs are hard-linked or copied, not named as alternates, so they outlive `.git`.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use git2::{AttrCheckFlags, IndexTime, Odb, OdbLookupFlags};
use rustix::fs::Stat;

use super::{Repo, Staged};
use crate::{
    disk,
    error::{At, Result},
    objects::{Id, Objects},
    path::RelPath,
};

/// The attributes under which a blob can differ from its file and yet have the same size.
const CONVERSIONS: [&str; 2] = ["filter", "working-tree-encoding"];

pub(crate) struct Lender<'a> {
    repo: &'a Repo,
    staged: &'a Staged,
    odb: Odb<'static>,
    may_convert: bool,
}

impl<'a> Lender<'a> {
    /// `worth` is how many bytes would otherwise be read.
    pub(crate) fn new(
        repo: &'a Repo,
        staged: &'a Staged,
        objects: &Objects,
        worth: u64,
    ) -> Option<Self> {
        let (_, entries) = staged.read()?;
        let packs = repo.git.commondir().join("objects/pack");
        if !take_packs(&packs, &objects.borrowed.join("pack"), worth).ok()? {
            return None;
        }
        let attributes = entries.iter().filter(|entry| entry.path.ends_with(b".gitattributes"));
        let mut attributes = attributes
            .map(|entry| repo.top.join(RelPath(entry.path.clone()).as_path()))
            .chain([repo.top.join(".gitattributes"), repo.git.commondir().join("info/attributes")]);
        let converts = |file: PathBuf| {
            let text = if file.is_file() { fs::read(file).unwrap_or_default() } else { Vec::new() };
            CONVERSIONS.iter().any(|word| String::from_utf8_lossy(&text).contains(word))
        };
        let has_filters =
            repo.git.config().ok()?.entries(Some(r"^filter\.")).ok()?.next().is_some();
        let may_convert = has_filters || attributes.any(converts);
        Some(Self { repo, staged, odb: objects.open_borrowed().ok()?, may_convert })
    }

    /// The blob that holds exactly this file's bytes, if that is certain.
    #[allow(clippy::unnecessary_cast, reason = "the field types differ between platforms")]
    pub(crate) fn blob(&self, path: &RelPath, stat: &Stat) -> Option<Id> {
        let ((index, _), entry) = (self.staged.read()?, self.staged.get(path)?);
        let time = |time: IndexTime| (i64::from(time.seconds()), u64::from(time.nanoseconds()));
        let changed = (stat.st_ctime as i64, stat.st_ctime_nsec as u64);
        let untouched = time(entry.ctime) == changed
            && time(entry.mtime) == (stat.st_mtime as i64, stat.st_mtime_nsec as u64)
            && (entry.ino, entry.file_size) == (stat.st_ino as u32, stat.st_size as u32)
            && changed < (index.st_mtime as i64, index.st_mtime_nsec as u64);
        // Converting line endings or `$Id$` changes the size.
        let exact = untouched
            && self.odb.exists_ext(entry.id, OdbLookupFlags::NO_REFRESH)
            && self.odb.read_header(entry.id).ok()?.0 == stat.st_size as usize
            && !(self.may_convert && self.is_converted(path));
        exact.then_some(Id(entry.id.as_bytes().try_into().ok()?))
    }

    fn is_converted(&self, path: &RelPath) -> bool {
        let path = self.repo.prefix.join(&path.0);
        CONVERSIONS.iter().any(|name| {
            let flags = AttrCheckFlags::FILE_THEN_INDEX;
            !matches!(self.repo.git.get_attr_bytes(path.as_path(), name, flags), Ok(None))
        })
    }
}

/// Returns whether there are any.
fn take_packs(from: &Path, to: &Path, mut worth: u64) -> Result<bool> {
    let mut taken = false;
    for index in
        disk::list(from)?.iter().filter(|path| path.extension().is_some_and(|e| e == "idx"))
    {
        disk::create_folder(to)?;
        // A pack counts as present once its index is, so that comes second.
        let mut files = [index.with_extension("pack"), index.clone()].into_iter();
        taken |= files.all(|file| take(&file, to, &mut worth).unwrap_or(false));
    }
    if taken {
        to.ancestors().take(3).try_for_each(disk::sync_folder)?;
    }
    Ok(taken)
}

fn take(file: &Path, folder: &Path, worth: &mut u64) -> Result<bool> {
    let target = folder.join(file.file_name().unwrap_or_default());
    if target.exists() || fs::hard_link(file, &target).is_ok() {
        return Ok(true);
    }
    // On another disk, a long history would cost more to copy than the files cost to read.
    let mut source = File::open(file).at(file)?;
    let Some(left) = worth.checked_sub(source.metadata().at(file)?.len()) else { return Ok(false) };
    *worth = left;
    let mut copy = disk::scratch_file(folder)?;
    io::copy(&mut source, copy.as_file_mut()).at(&target)?;
    disk::publish(copy, &target).map(|()| true)
}
