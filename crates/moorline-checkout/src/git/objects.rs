//! Lends a repository's objects to private ones.
//!
//! They are hard-linked into a folder of ours, so a `git gc` in the repository takes none away. A link is the same file
//! as the user's, which is why they lie where no task can write.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::Repo;
use crate::{
    disk,
    error::{At, Result, refused},
};

/// As far as git follows one repository's alternates to another's.
const MAX_ALTERNATES: usize = 6;
const ATTEMPTS: usize = 5;

fn name(path: &Path) -> &Path {
    Path::new(path.file_name().unwrap_or_default())
}

impl Repo {
    /// Returns a folder below `place` that holds them all. Checkouts share it until the repository's packs change.
    pub(crate) fn lend_objects(&self, place: &Path) -> Result<PathBuf> {
        let (sources, place) =
            (self.object_folders(), place.join(disk::hashed_path(self.git.commondir())));
        for _ in 0..ATTEMPTS {
            let packs = packs_in(&sources)?;
            let names: PathBuf = packs.iter().map(|pack| name(pack)).collect();
            let (earlier, to) = (disk::list(&place)?, place.join(disk::hashed_path(&names)));
            let mut lent = ObjectLinks { to: &to, earlier: &earlier, grown: Vec::new() };
            disk::create_folder(&to.join("pack"))?;
            for index in &packs {
                // A pack counts as present once its index is, so that comes second.
                lent.add(&index.with_extension("pack"), "pack".as_ref())?;
                lent.add(index, "pack".as_ref())?;
            }
            for source in &sources {
                for folder in
                    disk::list(source)?.iter().filter(|path| name(path).as_os_str().len() == 2)
                {
                    for object in
                        disk::list(folder)?.iter().filter(|path| name(path).as_os_str().len() == 38)
                    {
                        lent.add(object, name(folder))?;
                    }
                }
            }
            lent.sync()?;
            // If the packs differ now, git has repacked, and may have deleted some objects before they were linked.
            if packs == packs_in(&sources)? {
                return Ok(to);
            }
        }
        refused("git keeps repacking the repository; try again when it has finished")
    }

    /// Its own, and those that it borrows from.
    fn object_folders(&self) -> Vec<PathBuf> {
        let (mut folders, mut next) = (vec![self.git.commondir().join("objects")], 0);
        while let Some(folder) = folders.get(next).filter(|_| next < MAX_ALTERNATES).cloned() {
            let text = crate::disk::short_text(&folder.join("info/alternates"));
            let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
            folders.extend(lines.take(MAX_ALTERNATES).map(|line| folder.join(line)));
            next += 1;
        }
        folders
    }
}

/// The index files of the packs in these object folders.
fn packs_in(sources: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut packs = Vec::new();
    for source in sources {
        let files = disk::list(&source.join("pack"))?.into_iter();
        packs.extend(files.filter(|file| file.extension().is_some_and(|it| it == "idx")));
    }
    Ok(packs)
}

struct ObjectLinks<'a> {
    to: &'a Path,
    /// The folders for the repository's earlier packs.
    earlier: &'a [PathBuf],
    /// The folders that have gained a file.
    grown: Vec<PathBuf>,
}

impl ObjectLinks<'_> {
    fn add(&mut self, file: &Path, folder: &Path) -> Result<()> {
        let (below, is_plain) = (folder.join(name(file)), |it: fs::Metadata| it.is_file());
        let target = self.to.join(&below);
        if disk::exists(&target) || !file.symlink_metadata().is_ok_and(is_plain) {
            return Ok(());
        }
        let folder = self.to.join(folder);
        if self.grown.last() != Some(&folder) {
            disk::create_folder(&folder)?;
            self.grown.push(folder);
        }
        // From another disk it has to be copied, but only once.
        let mut sources =
            [file.to_owned()].into_iter().chain(self.earlier.iter().map(|it| it.join(&below)));
        if sources.any(|source| fs::hard_link(source, &target).is_ok()) || disk::exists(&target) {
            return Ok(());
        }
        let draft = target.with_added_extension(format!(
            "{}.{:?}",
            std::process::id(),
            std::thread::current().id()
        ));
        if fs::copy(file, &draft).if_present(file)?.is_some() {
            disk::sync(&draft)?;
            disk::rename(&draft, &target)?;
        }
        Ok(())
    }

    fn sync(self) -> Result<()> {
        if self.grown.is_empty() {
            return Ok(());
        }
        let above = self.to.ancestors().take(4);
        self.grown.iter().map(PathBuf::as_path).chain(above).try_for_each(disk::sync)
    }
}
