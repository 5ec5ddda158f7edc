#![allow(clippy::unwrap_used, missing_docs)]

mod git;
mod hunks;
mod losses;
mod property;
mod store;
mod travel;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{ffi::OsStringExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use moorline_checkpoint::{
    CheckpointError, CheckpointOptions, Checkpoints, RewindOptions, RewindReport, Timeline,
    TurnRecord,
};

/// A folder and a store, as on one machine.
struct Machine {
    top: tempfile::TempDir,
    folder: PathBuf,
    timeline: Timeline,
}

type Picture = BTreeMap<PathBuf, (u32, Vec<u8>)>;

impl Machine {
    /// Runs `setup` in the folder.
    fn new(setup: &str) -> Self {
        Self::with(setup, |options| options)
    }

    fn with(setup: &str, options: impl FnOnce(CheckpointOptions) -> CheckpointOptions) -> Self {
        let top = tempfile::tempdir().unwrap();
        let folder = top.path().join("work");
        fs::create_dir(&folder).unwrap();
        let store = Checkpoints::new(options(CheckpointOptions::new(top.path().join("store"))));
        let machine = Self { timeline: store.timeline("s", &folder), top, folder };
        machine.sh(setup);
        machine
    }

    /// The store, as another process would open it.
    fn store(&self) -> Checkpoints {
        Checkpoints::new(CheckpointOptions::new(self.top.path().join("store")))
    }

    fn restart(&mut self) {
        self.timeline = self.store().timeline("s", &self.folder);
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(&self.folder)
            .env_clear()
            .envs([
                ("PATH", env!("PATH")),
                ("GIT_CONFIG_NOSYSTEM", "1"),
                // Else a commit leaves a process behind that makes and removes a lock file in the repository.
                ("GIT_CONFIG_COUNT", "1"),
                ("GIT_CONFIG_KEY_0", "maintenance.auto"),
                ("GIT_CONFIG_VALUE_0", "false"),
                ("EMAIL", "test@example.com"),
            ])
            .envs([("GIT_AUTHOR_NAME", "Test"), ("GIT_COMMITTER_NAME", "Test")])
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into()
    }

    fn turn(&self, number: u32, script: &str) -> TurnRecord {
        self.timeline.begin_turn(number).unwrap();
        self.timeline.before_effects().unwrap();
        self.sh(script);
        self.timeline.end_turn(true).unwrap()
    }

    fn rewind(&self, to_turn: u32) -> RewindReport {
        self.timeline.rewind(to_turn, RewindOptions::new()).unwrap()
    }

    fn force(&self) -> RewindReport {
        self.timeline.rewind(1, RewindOptions::new().force(true)).unwrap()
    }

    fn undo(&self) -> RewindReport {
        self.timeline.undo(RewindOptions::new()).unwrap()
    }

    /// A rewind must refuse and change nothing.
    fn conflicts(&self) -> Vec<String> {
        let before = self.picture();
        let result = self.timeline.rewind(1, RewindOptions::new());
        assert_eq!(self.picture(), before);
        let Err(CheckpointError::Conflicts(conflicts)) = result else { panic!("{result:?}") };
        conflicts.iter().map(ToString::to_string).collect()
    }

    /// A turn that runs `script` must be rewound and undone exactly.
    fn round_trip(&self, script: &str) {
        let before = self.picture();
        self.turn(1, script);
        let after = self.picture();
        assert_ne!(before, after);
        self.rewind(1);
        assert_eq!(self.picture(), before);
        self.undo();
        assert_eq!(self.picture(), after);
    }

    fn picture(&self) -> Picture {
        picture(&self.folder)
    }
}

/// Everything below `top` but `.git`, read with no help from the crate.
fn picture(top: &Path) -> Picture {
    let (mut found, mut pending) = (Picture::new(), vec![top.to_owned()]);
    while let Some(folder) = pending.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = path.symlink_metadata().unwrap();
            let content = if path.ends_with(".git") {
                continue;
            } else if metadata.is_symlink() {
                fs::read_link(&path).unwrap().into_os_string().into_vec()
            } else if metadata.is_file() {
                fs::read(&path).unwrap()
            } else {
                pending.extend(metadata.is_dir().then(|| path.clone()));
                Vec::new()
            };
            found.insert(
                path.strip_prefix(top).unwrap().into(),
                (metadata.permissions().mode(), content),
            );
        }
    }
    found
}

/// Returns once the stat cache would believe everything written so far.
fn let_stamps_settle() {
    std::thread::sleep(std::time::Duration::from_millis(60));
}

const REPO: &str = "git init -qb main; echo one > a; git add .; git commit -qm one";
