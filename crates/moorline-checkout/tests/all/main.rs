//! Checkouts of real repositories, with `git` itself as the judge.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

mod folders;
mod landing;
mod property;
mod users_work;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use moorline_checkout::{Checkout, CheckoutError, Checkouts, LandOptions, Landed, Origin};
use moorline_checkpoint::{CheckpointOptions, Checkpoints};
use tempfile::TempDir;

const REPO: &str = "git init -qb main; git config user.name T; git config user.email t@example.com
    git config maintenance.auto false; seq 20 > a; echo b > b; git add .; git commit -qm one";
const TREE: &str = "find . -name .git -prune -o ! -name . -printf '%p %y %m %l\\n' -type f -exec cksum {} + | sort";

struct Machine {
    root: TempDir,
    checkouts: Checkouts,
    checkpoints: Checkpoints,
}

impl Machine {
    fn new(setup: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let checkpoints = Checkpoints::new(
            CheckpointOptions::new(root.path().join("store")).max_file_size(1 << 20),
        );
        let checkouts = Checkouts::new(root.path().join("folders"), checkpoints.clone());
        let machine = Self { root, checkouts, checkpoints };
        std::fs::create_dir(machine.project()).unwrap();
        machine.sh(setup);
        machine
    }

    fn project(&self) -> PathBuf {
        self.root.path().canonicalize().unwrap().join("project")
    }

    /// `None` if it fails.
    fn try_in(&self, folder: &Path, script: &str) -> Result<String, String> {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(folder).env_clear();
        let ran =
            command.env("PATH", "/usr/bin:/bin").env("HOME", self.root.path()).output().unwrap();
        let [out, err] =
            [ran.stdout, ran.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        if ran.status.success() { Ok(out) } else { Err(format!("{script}: {out}{err}")) }
    }

    #[track_caller]
    fn sh_in(&self, folder: &Path, script: &str) -> String {
        self.try_in(folder, script).unwrap()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.sh_in(&self.project(), script)
    }

    /// A checkout with one task of the same name, which has run `script`.
    #[track_caller]
    fn task(&self, name: &str, script: &str) -> Checkout {
        self.task_from(Origin::new(self.project()), name, script)
    }

    #[track_caller]
    fn task_from(&self, origin: Origin, name: &str, script: &str) -> Checkout {
        let checkout = self.checkouts.create_for(name, origin, Some(name)).unwrap();
        self.inside(&checkout, script);
        checkout
    }

    #[track_caller]
    fn inside(&self, checkout: &Checkout, script: &str) -> String {
        self.sh_in(checkout.enter().unwrap().folder(), script)
    }
}

fn land(checkout: &Checkout, options: LandOptions) -> Result<Landed, CheckoutError> {
    checkout.land(checkout.name(), &options)
}

#[track_caller]
fn conflicts(outcome: Result<Landed, CheckoutError>) -> Vec<String> {
    match outcome {
        Err(CheckoutError::Conflicts(paths)) => {
            paths.iter().map(|it| it.display().to_string()).collect()
        }
        other => panic!("no conflict: {other:?}"),
    }
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, CheckoutError>, words: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

/// The files for which not even a plan is made, so that no agent can be asked to resolve them.
#[track_caller]
fn kept_off_a_branch(checkout: &Checkout, options: LandOptions) -> Vec<String> {
    match checkout.plan(&checkout.tasks().unwrap()[0], &options.branch("new")) {
        Err(CheckoutError::Uncommitted(paths)) => {
            paths.iter().map(|path| path.display().to_string()).collect()
        }
        other => panic!("{other:?}"),
    }
}
