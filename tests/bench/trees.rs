//! Checkpoints, private folders and search on a large tree.

use std::path::PathBuf;

use moorline_checkout::{Checkouts, Origin};
use moorline_e2e::{
    binary, peers,
    scene::{Json, Scene},
};
use serde_json::json;

use crate::{
    agents::{spawn, stage},
    endpoint::Endpoint,
    measure::{alone, in_turns, median, row, time},
};

const FILES: usize = 50_000;
const EDITED: [usize; 3] = [7, 20_007, 40_007];

fn name(file: usize) -> String {
    format!("d{}/e{}/f{file}.txt", file / 1000, file / 100)
}

fn large_tree() -> Scene {
    let scene = stage();
    for file in 0..FILES {
        let lines = (0..64).map(|line| format!("file {file:08} line {line:04} of text\n"));
        scene.write(&name(file), lines.collect::<String>());
    }
    scene
}

fn sh(scene: &Scene, script: &str) -> f64 {
    time(scene.command("sh").args(["-ec", script]))
}

fn large_repository() -> Scene {
    let scene = large_tree();
    sh(
        &scene,
        "git init -q; git add -A; git -c user.name=b -c user.email=b@example.com -c gc.auto=0 commit -qm all; git repack -qad
         sync; sleep 2",
    );
    scene
}

/// A model that has the shell edit three files, and then answers.
fn editor() -> (String, Endpoint) {
    let edit = EDITED.map(|file| format!("echo more >> {};", name(file))).concat();
    let command = json!({"command": edit});
    (edit, Endpoint::start(move |request| (request % 2 == 0).then(|| ("shell", command.clone()))))
}

pub(crate) fn isolate() {
    const ROUNDS: usize = 7;
    let (scene, (_, endpoint)) = (large_repository(), editor());
    // Nothing is deleted between rounds, since ext4 is slow to reuse the inodes of files that have just gone.
    let worktree = |name: String| {
        sh(&scene, "sync");
        sh(&scene, &format!("git worktree add -q --detach ../{name}"))
    };
    let task = |data: &str| {
        let data = scene.path(data);
        let moorline = |arguments: &[&str]| {
            let mut command = scene.moorline(arguments);
            command.env("MOORLINE_DATA_DIR", &data);
            command
        };
        sh(&scene, "sync");
        let took = time(
            spawn(&scene, &binary("moorline"), &endpoint)
                .arg("--isolate")
                .env("MOORLINE_DATA_DIR", &data),
        );
        let task =
            scene.finish(&mut moorline(&["list", "--json"])).object(0)["tasks"][0].text("task");
        assert!(!scene.read(&name(EDITED[0])).contains("more"));
        let landing = time(&mut moorline(&["land", &task]));
        assert!(scene.read(&name(EDITED[0])).contains("more"));
        time(&mut moorline(&["land", &task, "--undo"]));
        (took, landing)
    };
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|round| {
            let data = format!("data{round}");
            let (first, _) = task(&data);
            let git = worktree(format!("worktree{round}"));
            let (reused, landing) = task(&data);
            [first_folder(&scene, round), first, git, reused, landing]
        })
        .collect();
    let [folder, first, git, reused, landing] =
        std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])));
    row(
        "a first folder, with the project's first checkpoint",
        "ms",
        folder,
        "`git worktree add`",
        git,
    );
    row(
        "a whole isolated one-command task, in a first folder",
        "ms",
        first,
        "`git worktree add`",
        git,
    );
    row("the same in a folder that was given back", "ms", reused, "`git worktree add`", git);
    alone("`moorline land` of it, which gives the folder back", "ms", landing);
}

/// From nothing stored until the folder is whole and on disk.
fn first_folder(scene: &Scene, round: usize) -> f64 {
    let root = scene.path(&format!("alone{round}"));
    let options = moorline_checkpoint::CheckpointOptions::new(root.join("checkpoints"));
    let checkouts =
        Checkouts::new(root.join("folders"), moorline_checkpoint::Checkpoints::new(options));
    sh(scene, "sync");
    let started = std::time::Instant::now();
    let checkout = checkouts.create_for("task", Origin::new(scene.workspace()), Some("task"));
    let stay = checkout.unwrap().enter().unwrap();
    let took = crate::measure::ms(started.elapsed());
    assert!(stay.folder().join(name(FILES - 1)).is_file());
    took
}

pub(crate) fn rewind() {
    let scene = large_repository();
    // A shadow repository at its best: it borrows the real one's objects and starts from its index.
    let start_afresh = || {
        sh(
            &scene,
            "rm -rf ../data ../shadow; git init -q --bare ../shadow; cp .git/index ../shadow/
             echo \"$PWD/.git/objects\" > ../shadow/objects/info/alternates
             git --git-dir=../shadow config feature.manyFiles true; sync",
        )
    };
    let shadow =
        |command: &str| sh(&scene, &format!("export GIT_DIR=../shadow GIT_WORK_TREE=.; {command}"));
    let (edit, endpoint) = editor();

    let round = || {
        let turn = time(&mut spawn(&scene, &binary("moorline"), &endpoint));
        let task = scene.json(&["list"], 0)["tasks"][0].text("task");
        let rewind = time(&mut scene.moorline(&["rewind", &task]));
        assert!(!scene.read(&name(EDITED[0])).contains("more"));

        let before = shadow("git add -A; git write-tree > ../before");
        sh(&scene, &edit);
        let after = shadow("git add -A; git write-tree");
        let restore = shadow("git add -A; git read-tree --reset -u $(cat ../before)");
        assert!(!scene.read(&name(EDITED[0])).contains("more"));
        [turn, before + after, rewind, restore, after]
    };
    let medians = |rounds: [[f64; 5]; 11]| -> [f64; 5] {
        std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])))
    };
    let [first_turn, first_snapshots, ..] = medians(std::array::from_fn(|_| {
        start_afresh();
        round()
    }));
    let [turn, snapshots, rewind, restore, snapshot] = medians(std::array::from_fn(|_| round()));
    row(
        "a whole turn whose shell edits 3 of 50,000 files",
        "ms",
        turn,
        "two shadow-git snapshots",
        snapshots,
    );
    row(
        "the first such turn in a clean repository",
        "ms",
        first_turn,
        "two shadow-git snapshots",
        first_snapshots,
    );
    row("`moorline rewind` of that turn", "ms", rewind, "a shadow-git restore", restore);
    row(
        "a snapshot in a handle that watches the tree",
        "ms",
        watched_snapshot(&scene),
        "a shadow-git snapshot",
        snapshot,
    );
    let empty = stage();
    let [large, empty] =
        in_turns(5, [&mut || later_shell_call(&scene), &mut || later_shell_call(&empty)]);
    row(
        "a shell call that appends to a file, after a turn's first, among 50,000 files",
        "ms",
        large,
        "in an empty folder",
        empty,
    );
}

/// The median time from the reply that asks for it to the next request, over a turn's later calls.
fn later_shell_call(scene: &Scene) -> f64 {
    const CALLS: usize = 41;
    let command = json!({"command": format!("mkdir -p d0/e0; echo more >> {}", name(EDITED[0]))});
    let endpoint =
        Endpoint::start(move |request| (request < CALLS).then(|| ("shell", command.clone())));
    time(&mut spawn(scene, &binary("moorline"), &endpoint));
    median(endpoint.pauses().split_off(1))
}

fn watched_snapshot(scene: &Scene) -> f64 {
    let options = moorline_checkpoint::CheckpointOptions::new(scene.path("watched"));
    let checkpoints = moorline_checkpoint::Checkpoints::new(options);
    let rounds = (0..25).map(|round| {
        EDITED.iter().for_each(|&file| scene.write(&name(file), round.to_string()));
        let started = std::time::Instant::now();
        let snapshot = checkpoints.snapshot(&scene.workspace()).unwrap();
        assert!(snapshot.hashed >= EDITED.len());
        crate::measure::ms(started.elapsed())
    });
    // The first reads the whole tree.
    median(rounds.collect::<Vec<_>>().split_off(4))
}

fn ripgrep() -> PathBuf {
    let pin = "ripgrep=15";
    let installed = peers::install("ripgrep", &[pin], |folder| {
        let mut create = std::process::Command::new("micromamba");
        peers::run(
            create
                .args(["create", "--yes", "--quiet", "--channel=conda-forge", pin, "--prefix"])
                .arg(folder.join("env")),
        );
    });
    installed.join("env/bin/rg")
}

pub(crate) fn search() {
    let (scene, pattern, rg) = (large_tree(), r"file \d+77 line 0033", ripgrep());
    let ours = || {
        let mut command = scene.command(binary("examples/grep"));
        command.args([pattern, "."]);
        command
    };
    let theirs = || {
        let mut command = scene.command(&rg);
        command.args(["--line-number", pattern, "."]);
        command
    };
    assert_eq!(
        peers::run(&mut ours()).trim(),
        peers::run(&mut theirs()).lines().count().to_string()
    );
    let [a, b] = in_turns(11, [&mut || time(&mut ours()), &mut || time(&mut theirs())]);
    row("content search of 50,000 files", "ms", a, "rg", b);
}
