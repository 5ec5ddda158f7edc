//! Finds the work that a task has left in its repository and not in its files, such as other branches and the stash.

use std::{ffi::OsStr, path::Path};

use git2::{Odb, Oid, Repository, RepositoryOpenFlags as Flags};

pub(crate) const STASH: &str = "stash";
/// How HEAD's log begins an entry for `git checkout` and `git switch`. A branch follows, or a commit if there was none.
const LEFT: &str = "checkout: moving from ";

/// Names what holds commits of the task's which its HEAD lacks: branches, tags, the stash, and commits that it has left on no
/// branch. `borrowed` has all the user's commits.
pub(crate) fn side_work(git_folder: &Path, borrowed: Option<&Path>) -> Vec<String> {
    let look = || {
        let flags = Flags::NO_SEARCH | Flags::BARE | Flags::NO_DOTGIT;
        let (repo, users) =
            (Repository::open_ext(git_folder, flags, [] as [&OsStr; 0])?, Odb::new()?);
        if let Some(objects) = borrowed.and_then(Path::to_str) {
            users.add_disk_alternate(objects)?;
        }
        let mut tips = Vec::from_iter(repo.head().ok().and_then(|head| head.target()));
        let is_lacking = |tips: &[Oid], commit| {
            let leads_to =
                |&tip| tip == commit || repo.graph_descendant_of(tip, commit) == Ok(true);
            !users.exists(commit) && !tips.iter().any(leads_to)
        };
        let (mut names, head) = (Vec::new(), tips.clone());
        for reference in repo.references()?.flatten() {
            if let Ok(name) = reference.shorthand()
                && (reference.is_branch() || reference.is_tag() || name == STASH)
                // The user's own refs are many, and are passed over here without reading their commits.
                && reference.target().is_some_and(|target| !users.exists(target))
                && let Ok(commit) = reference.peel_to_commit().map(|commit| commit.id())
                && is_lacking(&head, commit)
            {
                names.push(name.to_owned());
                tips.push(commit);
            }
        }
        for commit in left_behind(&repo)? {
            if is_lacking(&tips, commit) {
                names.push(format!("commit {commit:.12}"));
                tips.push(commit);
            }
        }
        Ok::<_, git2::Error>(names)
    };
    // The task may have done anything to its repository.
    look().inspect_err(|error| tracing::debug!(%error, "no branches are read")).unwrap_or_default()
}

/// The commits at which a detached HEAD stood when something else was checked out, the latest first.
fn left_behind(repo: &Repository) -> Result<Vec<Oid>, git2::Error> {
    let log = repo.reflog("HEAD")?;
    let detached = log.iter().filter_map(|entry| {
        let from = entry.message_bytes()?.strip_prefix(LEFT.as_bytes())?;
        from.starts_with(entry.id_old().to_string().as_bytes()).then(|| entry.id_old())
    });
    Ok(detached.filter(|commit| repo.find_commit(*commit).is_ok()).collect())
}
