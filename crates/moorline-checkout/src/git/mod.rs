//! Reads a repository, and lands commits in it. No hook, filter or other program is ever run.

mod branch;
mod convert;
mod index;
mod lfs;
mod objects;
mod private;
mod side_work;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
};

pub(crate) use convert::{to_crlf, to_lf};
use git2::{Oid, Repository, RepositoryOpenFlags};
pub(crate) use index::{IndexSwap, refresh_index};
use moorline_checkpoint::trees::{Draft, Entry, Id, RelPath, Trees};
pub(crate) use private::{borrow_from, create_empty, exclude};
pub(crate) use side_work::{STASH, side_work};

use crate::{
    CheckoutError,
    error::{InGit, Result, refused},
    merge::Files,
};

const FILE: u32 = 0o100_644;
const PROGRAM: u32 = 0o100_755;
const LINK: u32 = 0o120_000;
const FOLDER: u32 = 0o040_000;
const SUBMODULE: u32 = 0o160_000;
/// Marks a submodule among files, whose own modes have no such bit.
const SUBMODULE_MODE: u16 = 0x8000;

/// Git's configuration, as names and values. Of two with one name, the later wins.
pub(crate) struct Settings(Vec<(String, String)>);

impl Settings {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    fn flag(&self, name: &str) -> Option<bool> {
        git2::Config::parse_bool(self.get(name)?).ok()
    }

    /// The user's name and address, or Moorline's if git has been told none.
    fn identity(&self) -> (&str, &str) {
        let get = |name| self.get(name).filter(|value| !value.trim().is_empty());
        (get("user.name").unwrap_or("Moorline"), get("user.email").unwrap_or("moorline@localhost"))
    }
}

pub(crate) struct Repo {
    git: Repository,
    pub(crate) top: PathBuf,
    settings: Settings,
}

pub(crate) fn id_of(oid: Oid) -> Id {
    Id::from_bytes(oid.as_bytes()).unwrap_or_default()
}

pub(crate) fn oid_of(id: Id) -> Result<Oid> {
    Oid::from_bytes(id.as_bytes()).in_git()
}

pub(crate) fn parse(commit: Option<&String>) -> Result<Option<Oid>> {
    commit.map(|hex| Oid::from_str(hex)).transpose().in_git()
}

fn entry_of(mode: u32, id: Id) -> Entry {
    match mode {
        LINK => Entry::link(id),
        SUBMODULE | FOLDER => Entry::file(id, SUBMODULE_MODE),
        _ => Entry::file(id, if mode & 0o100 == 0 { 0o644 } else { 0o755 }),
    }
}

fn mode_of(entry: Entry) -> u32 {
    match entry {
        _ if entry == Entry::link(entry.id) => LINK,
        _ if is_submodule(entry) => SUBMODULE,
        _ if entry.mode & 0o100 != 0 => PROGRAM,
        _ => FILE,
    }
}

pub(crate) fn is_submodule(entry: Entry) -> bool {
    entry.mode == SUBMODULE_MODE
}

impl Repo {
    /// The one whose working tree starts at `top`, if there is one that can be read.
    pub(crate) fn open(trees: &Trees, top: &Path) -> Option<Self> {
        let settings = Settings(trees.git_settings(Some(top))?);
        let git = Repository::open_ext(top, RepositoryOpenFlags::NO_SEARCH, [] as [&OsStr; 0]);
        let git =
            git.inspect_err(|error| tracing::debug!(%error, "cannot open a repository")).ok()?;
        Some(Self { git, top: top.into(), settings })
    }

    pub(crate) fn require(trees: &Trees, top: &Path) -> Result<Self> {
        match Self::open(trees, top) {
            Some(repo) => Ok(repo),
            None => refused(format_args!(
                "{} is not in a git repository that can be read",
                top.display()
            )),
        }
    }

    pub(crate) fn commit_named(&self, revision: &str) -> Result<Oid> {
        let commit = self.git.revparse_single(revision).and_then(|found| found.peel_to_commit());
        commit.map(|commit| commit.id()).map_err(|error| {
            CheckoutError::Invalid(format!("`{revision}` names no commit: {}", error.message()))
        })
    }

    /// A commit's files, links and submodules, in git's form.
    pub(crate) fn files_of(&self, commit: Option<Oid>) -> Result<Files> {
        let Some(commit) = commit else { return Ok(Files::new()) };
        let tree = self.git.find_commit(commit).in_git()?.tree_id();
        let (mut pending, mut files) = (vec![(RelPath::default(), tree)], Vec::new());
        while let Some((folder, tree)) = pending.pop() {
            for entry in &self.git.find_tree(tree).in_git()? {
                let path = folder.join(entry.name_bytes());
                match entry.filemode() as u32 {
                    FOLDER => pending.push((path, entry.id())),
                    mode => files.push((path, entry_of(mode, id_of(entry.id())))),
                }
            }
        }
        Ok(files.into_iter().collect())
    }

    /// What a checkout of `commit` would put at `path`, which may be nothing. `None` if that is not known here: the commit
    /// is missing, a filter makes the file, or it lies in a submodule.
    pub(crate) fn plain_file_in(
        &self,
        draft: &Draft<'_>,
        commit: Oid,
        path: &RelPath,
    ) -> Result<Option<Option<Entry>>> {
        let Some(commit) = self.git.find_commit(commit).if_known()? else { return Ok(None) };
        let tree = commit.tree().in_git()?;
        let at = |path: &RelPath| {
            tree.get_path(path.as_path()).ok().map(|it| (it.filemode() as u32, id_of(it.id())))
        };
        let mut paths = path.ancestors().chain([path.clone()]);
        if paths.any(|it| at(&it).is_some_and(|(mode, _)| mode == SUBMODULE))
            || self.filter_of(path)?.is_some()
        {
            return Ok(None);
        }
        let file = at(path).filter(|(mode, _)| *mode != FOLDER);
        let file = file.map(|(mode, id)| self.to_working_form(draft, path, entry_of(mode, id)));
        file.transpose().map(Some)
    }

    /// As [`plain_file_in`](Self::plain_file_in), and for a file of Git LFS's too. That is `found` if it has the content
    /// that was committed, and else the pointer.
    pub(crate) fn file_in(
        &self,
        draft: &Draft<'_>,
        commit: Oid,
        path: &RelPath,
        found: Option<Entry>,
    ) -> Result<Option<Option<Entry>>> {
        if self.filter_of(path)?.as_deref() != Some(lfs::FILTER) {
            return self.plain_file_in(draft, commit, path);
        }
        let Some(commit) = self.git.find_commit(commit).if_known()? else { return Ok(None) };
        let stored = commit.tree().in_git()?.get_path(path.as_path()).ok();
        let Some(stored) = stored.filter(|it| it.kind() == Some(git2::ObjectType::Blob)) else {
            return Ok(Some(None));
        };
        let pointer = entry_of(stored.filemode() as u32, id_of(stored.id()));
        let content = found.map(|it| draft.read(it.id)).transpose()?.flatten().unwrap_or_default();
        let is_as_committed = lfs::points_to(&self.blob(pointer.id)?, &content);
        Ok(Some(if is_as_committed { found } else { Some(pointer) }))
    }

    pub(crate) fn blob(&self, id: Id) -> Result<Vec<u8>> {
        match self.git.find_blob(oid_of(id)?).if_known()? {
            Some(blob) => Ok(blob.content().into()),
            None => crate::error::refused(format_args!(
                "the repository lacks the content {id}; if it is a partial clone, fetch that first"
            )),
        }
    }

    /// The tree that a checkout of `files` would give. `now` is the working tree's, and lends what only a filter or
    /// another repository could make. `notices` is told of what it cannot lend.
    pub(crate) fn working_tree(
        &self,
        trees: &Trees,
        draft: &Draft<'_>,
        now: Id,
        files: &Files,
        notices: &mut Vec<String>,
    ) -> Result<Id> {
        let (present, staged) = (trees.entries(now)?, self.staged_files()?);
        let is_staged = |path: &RelPath, entry| staged.get(path) == Some(entry);
        let is_lent = |path: &RelPath| {
            let mut paths = path.ancestors().chain([path.clone()]);
            paths.any(|path| {
                files.get(&path).is_some_and(|it| is_submodule(*it) && is_staged(&path, it))
            })
        };
        // A folder is removed only if nothing is left in it.
        let gone = present.iter().filter(|(path, _)| !files.contains_key(path) && !is_lent(path));
        let mut edits: BTreeMap<_, _> = gone.map(|(path, _)| (path.clone(), None)).collect();
        let (present, mut lacking) = (BTreeMap::from_iter(present), Vec::new());
        for (path, entry) in files {
            let found = present.get(path).copied();
            if found.is_some_and(|found| found.id == entry.id && mode_of(found) == mode_of(*entry))
            {
                continue;
            }
            if is_submodule(*entry) || self.filter_of(path)?.is_some() {
                if is_staged(path, entry) && (found.is_some() || self.top.join(path).exists()) {
                    continue;
                }
                lacking.push(path);
            }
            if !is_submodule(*entry) {
                edits.insert(path.clone(), Some(self.to_working_form(draft, path, *entry)?));
            }
        }
        if !lacking.is_empty() {
            notices.push(format!(
                "these submodules and filtered files, such as Git LFS's, differ from what is checked out, so they are missing or only pointers: {}",
                crate::error::list(&lacking)
            ));
        }
        Ok(draft.edit(now, &edits)?)
    }
}
