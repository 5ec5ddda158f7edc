//! What a task keeps in its repository and not in its files.

use std::{ffi::OsStr, path::Path};

use git2::{Odb, Repository, RepositoryOpenFlags as Flags};

pub(crate) const STASH: &str = "stash";

/// The branches and the stash that hold commits of the task's which its HEAD lacks. `borrowed` has all the user's commits.
pub(crate) fn side_work(git_folder: &Path, borrowed: Option<&Path>) -> Vec<String> {
    let look = || {
        let flags = Flags::NO_SEARCH | Flags::BARE | Flags::NO_DOTGIT;
        let (repo, users) =
            (Repository::open_ext(git_folder, flags, [] as [&OsStr; 0])?, Odb::new()?);
        if let Some(objects) = borrowed.and_then(Path::to_str) {
            users.add_disk_alternate(objects)?;
        }
        let (head, mut names) = (repo.head().ok().and_then(|head| head.target()), Vec::new());
        let is_in_head = |commit| {
            head.is_some_and(|it| it == commit || repo.graph_descendant_of(it, commit) == Ok(true))
        };
        for reference in repo.references()?.flatten() {
            if let (Ok(name), Some(commit)) = (reference.shorthand(), reference.target())
                && (reference.is_branch() || name == STASH)
                && !is_in_head(commit)
                && !users.exists(commit)
            {
                names.push(name.to_owned());
            }
        }
        Ok::<_, git2::Error>(names)
    };
    // The task may have done anything to its repository.
    look().inspect_err(|error| tracing::debug!(%error, "no branches are read")).unwrap_or_default()
}
