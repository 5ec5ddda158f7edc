//! Times snapshots and rewinds of a large tree, and prints medians in milliseconds as JSON.
//!
//! - `bench` makes a repository of 50,000 files of 2 KB and compares with a tuned shadow repository.
//! - `bench watch DIR` times only a long-lived, watching store on an existing tree. It appends to
//!   three files there, and puts them back.
#![allow(clippy::print_stdout)]

use std::{
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use moorline_checkpoint::{CheckpointOptions, Checkpoints, RewindOptions};
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: u32 = 15;

fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let report = match &arguments[..] {
        [] => compare(scratch.path())?,
        [mode, tree] if mode == "watch" => {
            json!({"watching_snapshot_ms": watching(&scratch.path().join("store"), &Tree::open(tree.as_ref())?)?})
        }
        _ => return Err("usage: bench [watch DIR]".into()),
    };
    println!("{report}");
    Ok(())
}

/// A folder, and the three files in it that are edited.
struct Tree {
    top: PathBuf,
    edited: Vec<(PathBuf, Vec<u8>)>,
}

impl Tree {
    fn create(top: &Path) -> Result<Self> {
        for number in 0..50_000u64 {
            let folder = top.join(format!("d{}/e{}", number / 2000, number / 100 % 20));
            fs::create_dir_all(&folder)?;
            let line = |line: u64| {
                format!("{:031x}\n", (number << 8 | line).wrapping_mul(0x9e37_79b9_7f4a_7c15))
            };
            fs::write(
                folder.join(format!("f{number}.txt")),
                (0..64).map(line).collect::<String>(),
            )?;
        }
        // Git distrusts a file that is as new as its index.
        sleep(Duration::from_millis(1100));
        shell(top, "git init -q; git -c core.bigFileThreshold=1 add .; git commit -qm tree; sync")?;
        Self::open(top)
    }

    fn open(top: &Path) -> Result<Self> {
        let walk = ignore::WalkBuilder::new(top).sort_by_file_name(Ord::cmp).build().flatten();
        let files: Vec<_> =
            walk.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file())).collect();
        let edited = files.iter().step_by(files.len().div_ceil(3).max(1));
        let edited = edited.map(|file| Ok((file.path().into(), fs::read(file.path())?)));
        Ok(Self { top: top.into(), edited: edited.collect::<Result<_>>()? })
    }

    fn edit(&self) -> Result<()> {
        let line = format!("{:?}\n", Instant::now());
        self.edited
            .iter()
            .try_for_each(|(path, old)| Ok(fs::write(path, [old, line.as_bytes()].concat())?))
    }

    fn put_back(&self) -> Result<()> {
        self.edited.iter().try_for_each(|(path, old)| Ok(fs::write(path, old)?))
    }
}

fn shell(folder: &Path, script: &str) -> Result<()> {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder).env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.envs([
        ("GIT_AUTHOR_NAME", "bench"),
        ("GIT_COMMITTER_NAME", "bench"),
        ("EMAIL", "bench@example.com"),
    ]);
    let output = command.output()?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

fn timed<T, E: Into<Box<dyn Error>>>(
    work: impl FnOnce() -> std::result::Result<T, E>,
) -> Result<f64> {
    let started = Instant::now();
    work().map_err(Into::into)?;
    Ok((started.elapsed().as_secs_f64() * 1e5).round() / 100.0)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn watching(store: &Path, tree: &Tree) -> Result<f64> {
    let store = Checkpoints::new(CheckpointOptions::new(store));
    (0..3).try_for_each(|_| store.snapshot(&tree.top).map(drop))?;
    let times = (0..ROUNDS).map(|_| tree.edit().and_then(|()| timed(|| store.snapshot(&tree.top))));
    let times = times.collect::<Result<_>>();
    tree.put_back()?;
    times.map(median)
}

fn compare(scratch: &Path) -> Result<serde_json::Value> {
    let (tree, store) = (Tree::create(&scratch.join("tree"))?, scratch.join("store"));
    // Opened anew each time, as by a new process.
    let open = || Checkpoints::new(CheckpointOptions::new(&store));
    let mut hashed = 0;
    let first = timed(|| open().snapshot(&tree.top).map(|stats| hashed = stats.hashed))?;
    shell(
        scratch,
        "git init -q --bare shadow; git -C shadow config feature.manyFiles true; git -C shadow config core.bare false
        echo \"$PWD/tree/.git/objects\" > shadow/objects/info/alternates; cp tree/.git/index shadow/",
    )?;
    let shadow =
        |script| shell(&tree.top, &format!("export GIT_DIR=../shadow GIT_WORK_TREE=.; {script}"));
    shadow("git add -A; git write-tree > ../first")?;

    let mut times: [Vec<f64>; 6] = Default::default();
    for round in 0..ROUNDS {
        let timeline = || open().timeline(&round.to_string(), &tree.top);
        let turn = |by_name: bool| -> Result<()> {
            let timeline = timeline();
            timeline.begin_turn(1)?;
            match by_name {
                true => timeline.before_edits(tree.edited.iter().map(|file| &*file.0))?,
                false => timeline.before_effects()?,
            }
            tree.edit()?;
            Ok(timeline.end_turn(true).map(drop)?)
        };
        times[0].push(timed(|| turn(false))?);
        times[1].push(timed(|| timeline().rewind(1, RewindOptions::new()))?);
        times[2].push(timed(|| turn(true))?);
        tree.edit()?;
        times[3].push(timed(|| open().snapshot(&tree.top))?);
        times[4].push(timed(|| shadow("git add -A; git write-tree"))?);
        times[5].push(timed(|| shadow("git add -A; git read-tree --reset -u $(cat ../first)"))?);
    }
    let [shell_turn, rewind, edit_turn, snapshot, shadow_snapshot, shadow_restore] =
        times.map(median);
    Ok(json!({
        "first_snapshot_ms": first,
        "first_snapshot_hashed": hashed,
        "snapshot_ms": snapshot,
        "shell_turn_ms": shell_turn,
        "edit_turn_ms": edit_turn,
        "rewind_ms": rewind,
        "watching_snapshot_ms": watching(&store, &tree)?,
        "shadow_snapshot_ms": shadow_snapshot,
        "shadow_restore_ms": shadow_restore,
    }))
}
