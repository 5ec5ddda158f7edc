//! All the checkouts of one user, and where their parts lie.
//!
//! | Path | Holds |
//! |---|---|
//! | `NAME/PROJECT` | a checkout's folder, under the project's own name |
//! | `state/NAME/` | its locks, and in `kept` its repository and ignored files while the folder is away |
//! | `objects/` | links to the git objects of each source, where no task can write |
//! | `spares/` | for each project, folders that were given back |
//! | `landing/`, `ports/` | locks |

use std::{
    fmt,
    path::{Path, PathBuf},
};

use moorline_checkpoint::{Checkpoints, trees::Trees};

use crate::{
    Checkout, disk,
    error::{At, Result},
    journal::History,
};

/// Makes and finds checkouts. Cheap to clone, and any number of processes may share one place.
#[derive(Clone)]
pub struct Checkouts {
    root: PathBuf,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) home: Option<PathBuf>,
}

impl Checkouts {
    /// Checkouts in the folder `root`, which must lie outside every project. Touches no disk.
    pub fn new(root: impl Into<PathBuf>, checkpoints: Checkpoints) -> Self {
        Self { root: root.into(), checkpoints, home: None }
    }

    /// Names the user's home. A repository that starts there or above keeps dotfiles, and is no project.
    #[must_use]
    pub fn home(self, folder: impl Into<PathBuf>) -> Self {
        Self { home: Some(folder.into()), ..self }
    }

    /// The checkout of this name, or `None` if there is none.
    ///
    /// # Errors
    /// [`Checkpoint`](crate::CheckoutError::Checkpoint) if its journal is unreadable or damaged.
    pub fn open(&self, name: &str) -> Result<Option<Checkout>> {
        match self.root.exists() {
            true => self.open_by_key(&self.checkpoints.trees()?, &disk::hashed(name)),
            false => Ok(None),
        }
    }

    pub(crate) fn open_by_key(&self, trees: &Trees, key: &str) -> Result<Option<Checkout>> {
        let history = History::of(trees.notes(&owner(key))?);
        history.map(|history| Checkout::new(self, key, &history.start)).transpose()
    }

    /// Every checkout that can be read.
    ///
    /// # Errors
    /// If the folder of checkouts or the store of checkpoints cannot be opened. A damaged checkout is only logged.
    pub fn all(&self) -> Result<Vec<Checkout>> {
        let mut found = Vec::new();
        for key in self.keys()? {
            match self.open_by_key(&self.checkpoints.trees()?, &key) {
                Ok(checkout) => found.extend(checkout),
                Err(error) => tracing::warn!(key, %error, "a checkout cannot be read"),
            }
        }
        Ok(found)
    }

    /// Deletes the spare folders, what crashes have left half made, and the git objects that no checkout borrows. It
    /// does nothing while a checkout is being made.
    ///
    /// # Errors
    /// If any checkout's journal is damaged, or a file cannot be removed.
    pub fn tidy(&self) -> Result<()> {
        if !self.root.exists() {
            return Ok(());
        }
        let root = self.root()?;
        let Some(_alone) = disk::try_lock(&root.join("lock"))? else { return Ok(()) };
        let (trees, mut borrowed) = (self.checkpoints.trees()?, Vec::new());
        let mut knows_all_borrowers = true;
        for key in self.keys()? {
            match History::of(trees.notes(&owner(&key))?) {
                None if root.join(&key).exists() => {
                    tracing::warn!(key, "a folder whose checkpoints have been deleted is kept");
                    knows_all_borrowers = false;
                }
                None => self.erase(&key)?,
                Some(history) => {
                    let is_unused = history.latest().is_none();
                    if !(is_unused && Checkout::new(self, &key, &history.start)?.discard()?) {
                        borrowed.extend(history.start.objects.map(|path| root.join(path)));
                    }
                }
            }
        }
        if knows_all_borrowers {
            for source in disk::list(&root.join("objects"))? {
                for objects in disk::list(&source)?.iter().filter(|path| !borrowed.contains(path)) {
                    disk::remove(objects)?;
                }
            }
        }
        for spares in disk::list(&root.join("spares"))? {
            for spare in disk::list(&spares)? {
                // Renamed first, so that nobody takes a folder that is being deleted.
                let doomed = root.join("deleting");
                disk::remove(&doomed)?;
                if disk::rename(&spare, &doomed).is_ok() {
                    trees.folder_moved(&spare, None);
                    disk::remove(&doomed)?;
                }
            }
        }
        Ok(())
    }

    /// Deletes a checkout without looking at it, for one whose journal is damaged. Any work in it is lost.
    ///
    /// # Errors
    /// If one of its files cannot be removed.
    pub fn delete(&self, name: &str) -> Result<()> {
        self.erase(&disk::hashed(name))
    }

    /// Deletes all that there is of a checkout. Its state goes last, so that [`tidy`](Self::tidy) finds any rest.
    pub(crate) fn erase(&self, key: &str) -> Result<()> {
        let root = self.root()?;
        disk::fail_point(&root)?;
        disk::remove(&root.join(key))?;
        self.checkpoints.forget(&owner(key))?;
        disk::fail_point(&root)?;
        disk::remove(&root.join("state").join(key))
    }

    fn keys(&self) -> Result<Vec<String>> {
        let states = disk::list(&self.root.join("state"))?;
        Ok(states.iter().filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect())
    }

    /// The folder of checkouts, with no links in its path. It is made if it is missing.
    pub(crate) fn root(&self) -> Result<PathBuf> {
        disk::create_folder(&self.root)?;
        self.root.canonicalize().at(&self.root)
    }

    /// A shared lock that keeps [`tidy`](Self::tidy) from running.
    pub(crate) fn hold(&self) -> Result<moorline_disk::Locked> {
        disk::lock_shared(&self.root()?.join("lock"))
    }

    /// The top of the repository that `folder` is in, which must be free of links.
    pub(crate) fn repository_above<'a>(&self, folder: &'a Path) -> Option<&'a Path> {
        let home = self.home.as_ref().and_then(|home| home.canonicalize().ok());
        let mut folders = folder.ancestors().take_while(|above| Some(*above) != home.as_deref());
        // Git looks past an empty `.git`, such as Codex's sandbox makes.
        let is_empty = |path: &Path| path.read_dir().is_ok_and(|mut names| names.next().is_none());
        folders.find(|above| above.join(".git").exists() && !is_empty(&above.join(".git")))
    }
}

/// The name under which a checkout's journal is kept, as notes in the checkpoint store.
pub(crate) fn owner(key: &str) -> String {
    format!("checkout {key}")
}

impl fmt::Debug for Checkouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkouts").field("root", &self.root).finish_non_exhaustive()
    }
}
