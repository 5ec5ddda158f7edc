//! An agent's private folder. One whose owner was killed is removed when the next is made beside it.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use rustix::fs::{Mode, OFlags};
use tempfile::{NamedTempFile, TempDir};
use tracing::debug;

const PREFIX: &str = "moorline-agent-";
/// Locked for as long as the owner lives. A folder without it may be in the making, or an older release's, and is left alone.
const LOCK: &str = "owner.lock";

pub(crate) struct Scratch {
    folder: TempDir,
    _lock: Option<File>,
}

impl Scratch {
    /// Makes a folder in `parent`, and removes the abandoned ones there. It blocks on file I/O.
    pub(crate) fn new_in(parent: &Path) -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        let lock = lock(folder.path())
            .inspect_err(|error| debug!(%error, "a scratch folder cannot be locked"));
        if let Err(error) = remove_abandoned(parent, folder.path()) {
            debug!(?parent, %error, "cannot look for abandoned scratch folders");
        }
        Ok(Self { folder, _lock: lock.ok() })
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn remove(self) -> io::Result<()> {
        self.folder.close()
    }
}

/// The file gets its name only once it is locked, so that nobody finds it free.
fn lock(folder: &Path) -> io::Result<File> {
    let file = NamedTempFile::new_in(folder)?;
    file.as_file().try_lock()?;
    Ok(file.persist(folder.join(LOCK))?)
}

fn remove_abandoned(parent: &Path, ours: &Path) -> io::Result<()> {
    let user = fs::metadata(ours)?.uid();
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        // An entry's metadata is that of a link itself.
        let is_scratch = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && Some(&*entry.file_name()) != ours.file_name()
            && entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == user);
        if is_scratch && let Err(error) = remove_if_abandoned(&entry.path()) {
            debug!(folder = ?entry.path(), %error, "a scratch folder is left as it is");
        }
    }
    Ok(())
}

fn remove_if_abandoned(folder: &Path) -> io::Result<()> {
    // The agent could write there, so this may be a link or a pipe by now.
    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let lock = File::from(rustix::fs::open(folder.join(LOCK), flags, Mode::empty())?);
    lock.try_lock()?;
    fs::remove_dir_all(folder)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_the_folder_of_a_dead_owner_is_removed() {
        let parent = tempfile::tempdir().unwrap();
        let live = Scratch::new_in(parent.path()).unwrap();
        let names = ["moorline-agent-dead", "moorline-agent-old", "other", "moorline-agent-link"];
        let [dead, old, other, link] = names.map(|name| parent.path().join(name));
        for folder in [&dead, &old, &other] {
            fs::create_dir(folder).unwrap();
        }
        for folder in [&dead, &other] {
            fs::write(folder.join(LOCK), "").unwrap();
        }
        symlink(&other, &link).unwrap();
        symlink(&other, dead.join("home")).unwrap();

        let next = Scratch::new_in(parent.path()).unwrap();
        assert!(!dead.exists());
        for kept in [live.path(), next.path(), &old, &link, &other.join(LOCK)] {
            assert!(kept.exists(), "{kept:?}");
        }
    }
}
