//! Carries a landing out exactly once, despite crashes and other landings.
//!
//! Its record goes into the journal first. If it moves a branch, that swap decides: a landing that a crash stopped
//! before it is dropped, and one stopped after it is completed. The index and the files follow.

use std::{
    io::Read,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use moorline_checkpoint::trees::{Change, RelPath, Trees};
use moorline_disk::Locked;

use super::Landed;
use crate::{
    Checkout, CheckoutError, disk,
    error::{At, Result, list, refused},
    git::{self, Repo},
    journal::{BranchMove, CheckoutEvent, Landing},
};

/// The locks on one destination and one checkout that a landing holds.
pub(super) struct LandingLock {
    /// It names the checkout that landed there last, so that the next lander can complete what that left.
    destination: Locked,
    path: PathBuf,
    _checkout: Locked,
    /// The checkout's own landing, if it had to be completed.
    pub(super) completed: Option<Landed>,
    pub(super) completed_an_undo: bool,
}

enum Outcome {
    Abandoned,
    /// With the paths that someone else changed at the last moment.
    Done(Vec<RelPath>),
}

impl Checkout {
    /// Waits for the locks, and completes any landing that a crash left at that destination or in this checkout.
    pub(super) fn lock_for_landing(&self, top: &Path, dry_run: bool) -> Result<LandingLock> {
        let path = self.root.join("landing").join(disk::hashed_path(top));
        let (mut destination, mut last) = (disk::lock(&path)?, String::new());
        destination.0.read_to_string(&mut last).at(&path)?;
        if !dry_run
            && last != self.key
            && let Some(other) =
                self.checkouts.open_by_key(&self.checkouts.checkpoints.trees()?, &last)?
        {
            let _lock = disk::lock(&other.state().join("landing"))?;
            other.recover()?;
        }
        let _checkout = disk::lock(&self.state().join("landing"))?;
        if dry_run && self.open()?.history.pending.is_some() {
            return refused(
                "a landing of this task was interrupted; run it again, and it is completed first",
            );
        }
        let recovered = self.recover()?;
        let completed_an_undo = recovered.as_ref().is_some_and(|(landing, _)| landing.is_undo);
        let completed = recovered.map(|(landing, contested)| {
            let mut report = self.report_of(&landing);
            let what = if landing.is_undo { "undo" } else { "landing" };
            report.notices.push(format!("an interrupted {what} was completed"));
            if !contested.is_empty() {
                let paths = list(&self.all_shown(&contested));
                report.notices.push(format!("these had changed meanwhile: {paths}"));
            }
            report
        });
        Ok(LandingLock { destination, path, _checkout, completed, completed_an_undo })
    }

    pub(crate) fn finish_interrupted_landing(&self) -> Result<()> {
        let Some(landing) = self.open()?.history.pending else { return Ok(()) };
        let dry_run = false;
        self.lock_for_landing(landing.destination.top.as_path(), dry_run).map(drop)
    }

    pub(super) fn report_of(&self, landing: &Landing) -> Landed {
        Landed {
            paths: self.landed_paths(&landing.paths),
            branch: landing.destination.branch.clone(),
            commit: landing.branch.as_ref().and_then(|moved| moved.new.clone()),
            ..Landed::default()
        }
    }

    pub(super) fn carry_out(
        &self,
        trees: &Trees,
        landing_lock: &LandingLock,
        landing: Landing,
    ) -> Result<()> {
        let files = landing.files.as_ref();
        let _lock = files.map(|files| trees.lock_folder(files.top.as_path()));
        if let Some(files) = files
            && !trees.contested(files.top.as_path(), files.from, files.to)?.is_empty()
        {
            return Err(CheckoutError::Stale);
        }
        disk::fail_point(&landing_lock.path)?;
        landing_lock.destination.0.write_all_at(self.key.as_bytes(), 0).at(&landing_lock.path)?;
        landing_lock.path.ancestors().take(2).try_for_each(disk::sync)?;
        self.open()?.record(CheckoutEvent::Landing(Box::new(landing.clone())))?;

        let has_moved =
            match landing.branch.as_ref().map(|moved| move_branch(trees, &landing, moved)) {
                // Git's own lock was in the way.
                Some(Err(refusal @ CheckoutError::Refused(_))) => {
                    return self.end(Outcome::Abandoned).and(Err(refusal));
                }
                Some(has_moved) => has_moved?,
                None => true,
            };
        let outcome = if has_moved {
            Outcome::Done(write_files(trees, &landing)?)
        } else {
            Outcome::Abandoned
        };
        match self.end(outcome)? {
            Some(contested) if contested.is_empty() => Ok(()),
            Some(contested) if landing.is_undo => refused(format_args!(
                "the landing was undone but for these, which changed at that very moment: {}",
                list(&self.all_shown(&contested))
            )),
            // The next plan has only the rest to do.
            _ => Err(CheckoutError::Stale),
        }
    }

    /// Records how a landing ended. Returns the paths that it had to leave, or `None` if it was abandoned.
    fn end(&self, outcome: Outcome) -> Result<Option<Vec<RelPath>>> {
        let (event, contested) = match outcome {
            Outcome::Abandoned => (CheckoutEvent::Abandoned, None),
            Outcome::Done(contested) => {
                (CheckoutEvent::Landed { is_whole: contested.is_empty() }, Some(contested))
            }
        };
        self.open()?.record(event).map(|()| contested)
    }

    /// Gives the landing that it completed, if there was one, and the paths that it had to leave.
    fn recover(&self) -> Result<Option<(Landing, Vec<RelPath>)>> {
        let (trees, history) = self.open()?.close();
        let Some(landing) = history.pending else { return Ok(None) };
        let _lock = landing.files.as_ref().map(|files| trees.lock_folder(files.top.as_path()));
        let outcome = match &landing.branch {
            _ if !landing.destination.top.as_path().is_dir() => Outcome::Abandoned,
            Some(moved) => resume_branch(&trees, &landing, moved)?,
            None => Outcome::Done(write_files(&trees, &landing)?),
        };
        Ok(self.end(outcome)?.map(|contested| (landing, contested)))
    }
}

fn write_files(trees: &Trees, landing: &Landing) -> Result<Vec<RelPath>> {
    let Some(files) = &landing.files else { return Ok(Vec::new()) };
    Ok(trees.write(files.top.as_path(), &landing.session, files.from, files.to)?)
}

/// False, with nothing changed, if the branch or the index is no longer as planned.
fn move_branch(trees: &Trees, landing: &Landing, moved: &BranchMove) -> Result<bool> {
    let (repo, branch) =
        (Repo::require(trees, landing.destination.top.as_path())?, branch_of(landing));
    let mut index = None;
    if let Some((top, changes)) = &moved.index {
        let (swap, contested) = Repo::require(trees, top.as_path())?.prepare_index(changes)?;
        if !contested.is_empty() {
            return Ok(false);
        }
        index = Some(swap);
    }
    // A check can take long, and the user may have switched to the branch or away from it.
    if repo.worktree_of(branch)?.as_deref() != moved.index.as_ref().map(|(top, _)| top.as_path())
        || !repo.swap(branch, git::parse(moved.old.as_ref())?, git::parse(moved.new.as_ref())?)?
    {
        return Ok(false);
    }
    repo.sync_branch(branch)?;
    index.map_or(Ok(()), git::IndexSwap::commit).map(|()| true)
}

fn resume_branch(trees: &Trees, landing: &Landing, moved: &BranchMove) -> Result<Outcome> {
    let (repo, branch) =
        (Repo::require(trees, landing.destination.top.as_path())?, branch_of(landing));
    let worktree = moved
        .index
        .as_ref()
        .and_then(|(top, changes)| Some((Repo::open(trees, top.as_path())?, changes)));
    let new = git::parse(moved.new.as_ref())?;
    repo.clear_own_lock(branch, new)?;
    drop(worktree.as_ref().map(|(worktree, _)| worktree.index_swap()));
    let tip = repo.tip(branch)?;
    let has_moved = match new {
        Some(new) if !landing.is_undo => repo.leads_to(new, tip)?,
        new => new == tip,
    };
    if !has_moved {
        return Ok(Outcome::Abandoned);
    }
    repo.sync_branch(branch)?;
    // A commit made while the index was still behind has taken the landing back, and the next plan must make it again.
    let on_branch = (new != tip).then(|| repo.files_of(tip)).transpose()?;
    let is_taken_back = |change: &&Change| {
        on_branch.as_ref().is_some_and(|files| files.get(&change.path) == change.old.as_ref())
    };
    let taken_back = landing.paths.iter().filter(is_taken_back).map(|change| change.path.clone());
    match worktree {
        Some((worktree, changes)) if repo.worktree_of(branch)?.as_ref() == Some(&worktree.top) => {
            let (swap, mut contested) = worktree.prepare_index(changes)?;
            swap.commit()?;
            contested.extend(taken_back.chain(write_files(trees, landing)?));
            Ok(Outcome::Done(contested))
        }
        // Those files are another branch's now.
        _ => Ok(Outcome::Done(taken_back.collect())),
    }
}

fn branch_of(landing: &Landing) -> &str {
    landing.destination.branch.as_deref().unwrap_or_default()
}
