//! Durable agents from the command line.

use std::{
    io::Read,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, Barrier},
    time::{Duration, Instant},
};

use moorline_e2e::{
    binary, peers,
    scene::{Json, Scene},
};
use serde_json::json;

use crate::{
    endpoint::Endpoint,
    measure::{alone, in_turns, median, memory_of, ms, row, size_of, time},
};

const BASIS: &str = "basis-cli@0.23.0";
const STEPS: usize = 200;

pub(crate) fn peer_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("bench/peers").join(name)
}

/// `moorline` and `basis` take the same verbs and flags.
fn programs() -> [PathBuf; 2] {
    let installed = peers::install("basis", &[BASIS], |folder| {
        peers::run(
            Command::new("cargo").args(["install", "--locked", BASIS, "--root"]).arg(folder),
        );
    });
    [binary("moorline"), installed.join("bin/basis")]
}

pub(crate) fn stage() -> Scene {
    let mut scene = Scene::new([]);
    scene.set_env("BASIS_DATA_DIR", scene.path("data"));
    scene.set_env("BASIS_CONFIG_DIR", scene.path("config"));
    scene.set_env("BASIS_API_KEY", "dummy");
    scene
}

/// With `--await`, since basis otherwise runs a prompt without making a durable task of it.
pub(crate) fn spawn(scene: &Scene, program: &Path, endpoint: &Endpoint) -> Command {
    spawn_with(scene, program, endpoint, "--await")
}

pub(crate) fn spawn_with(
    scene: &Scene,
    program: &Path,
    endpoint: &Endpoint,
    mode: &str,
) -> Command {
    let mut command = scene.command(program);
    command.args([
        "spawn",
        "do the work",
        mode,
        "--base-url",
        &endpoint.url,
        "--model",
        "m",
        "--approve",
        "always",
        "--json",
    ]);
    command
}

pub(crate) fn one_turn() {
    let endpoint = Endpoint::start(|_| None);
    let [ours, basis] = programs().map(|program| (stage(), program));
    let turn = |(scene, program): &(Scene, PathBuf)| spawn(scene, program, &endpoint);
    let [a, b] = in_turns(41, [&mut || time(&mut turn(&ours)), &mut || time(&mut turn(&basis))]);
    row("one turn, whole process", "ms", a, "basis", b);
    let [a, b] =
        in_turns(5, [&mut || memory_of(&mut turn(&ours)), &mut || memory_of(&mut turn(&basis))]);
    row("its peak memory", "MiB", a, "basis", b);
}

/// A model that writes a new file of 1 KiB at each step.
pub(crate) fn writer(steps: usize) -> Endpoint {
    Endpoint::start(move |step| {
        let operation =
            json!({"op": "create", "path": format!("f{step}.txt"), "content": "x".repeat(1024)});
        (step < steps).then(|| ("files", json!({"operations": [operation]})))
    })
}

/// The same in basis's own tool.
fn basis_writer(steps: usize) -> Endpoint {
    Endpoint::start(move |step| {
        (step < steps).then(|| {
            ("write", json!({"path": format!("f{step}.txt"), "content": "x".repeat(1024)}))
        })
    })
}

type Start<'a> = &'a dyn Fn(&Scene, &Endpoint) -> Command;

/// A loop that writes files, and the scenes of its runs so far.
struct WriteLoop<'a> {
    stored_in: &'a str,
    model: fn(usize) -> Endpoint,
    command: Start<'a>,
    /// Kept, since on ext4 files that were just deleted slow down the making of new ones.
    scenes: Vec<Scene>,
}

impl WriteLoop<'_> {
    /// The cost of a step.
    fn run(&mut self) -> f64 {
        let (scene, endpoint) = (stage(), (self.model)(STEPS));
        // What the contender before left unsynced is not this one's to pay for.
        rustix::fs::sync();
        time(&mut (self.command)(&scene, &endpoint));
        assert_eq!(scene.read(&format!("f{}.txt", STEPS - 1)).len(), 1024);
        self.scenes.push(scene);
        endpoint.step(STEPS)
    }

    fn disk(&self) -> f64 {
        size_of(&self.scenes[0].path(self.stored_in))
    }
}

pub(crate) fn steps() {
    let [moorline, basis] = programs();
    let python = peers::pip(
        "durable",
        &["dbos==3.9.0", "langgraph==1.3.6", "langgraph-checkpoint-sqlite==3.1.2"],
    );
    let in_python = |library: &str, scene: &Scene, endpoint: &Endpoint| {
        let mut command = scene.command(&python);
        command
            .arg(peer_file("write_loop.py"))
            .args([library, &endpoint.url])
            .arg(scene.path("data/state.sqlite"));
        command
    };
    let commands: [Start; 4] = [
        &|scene, endpoint| spawn(scene, &moorline, endpoint),
        &|scene, endpoint| spawn(scene, &basis, endpoint),
        &|scene, endpoint| in_python("dbos", scene, endpoint),
        &|scene, endpoint| in_python("langgraph", scene, endpoint),
    ];
    let mut loops = commands.map(|command| WriteLoop {
        stored_in: "data",
        model: writer,
        command,
        scenes: Vec::new(),
    });
    loops[0].stored_in = "data/workspaces";
    loops[1].model = basis_writer;
    let [a, b, c, d] = &mut loops;
    let [step, steps @ .., syncs] = in_turns(
        7,
        [&mut || a.run(), &mut || b.run(), &mut || c.run(), &mut || d.run(), &mut three_syncs],
    );
    let peers = ["basis", "DBOS", "LangGraph"];
    for (peer, theirs) in peers.into_iter().zip(steps) {
        row("a step of a 200-step loop that writes 1 KiB each", "ms", step, peer, theirs);
    }
    alone("three synced appends, the disk's share of such a step", "ms", syncs);
    for (peer, theirs) in peers.into_iter().zip(&loops[1..]) {
        row("disk after that loop, checkpoints apart", "MB", loops[0].disk(), peer, theirs.disk());
    }
}

fn three_syncs() -> f64 {
    let mut file = tempfile::tempfile().unwrap();
    let started = Instant::now();
    for _ in 0..3 * STEPS {
        std::io::Write::write_all(&mut file, &[b'x'; 1024])
            .and_then(|()| file.sync_data())
            .unwrap();
    }
    ms(started.elapsed()) / STEPS as f64
}

/// From the model's last reply until the waiter prints, and until it has exited.
fn waiter_delay(program: &Path, round: u32) -> [f64; 2] {
    let (scene, gate) = (stage(), Arc::new(Barrier::new(2)));
    let model_side = Arc::clone(&gate);
    let endpoint = Endpoint::start(move |_| {
        model_side.wait();
        model_side.wait();
        None
    });
    let task = scene
        .finish(&mut spawn_with(&scene, program, &endpoint, "--resumable"))
        .object(0)
        .text("task");
    let wait = || {
        scene
            .command(program)
            .args(["wait", &task, "--json"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut driver = wait();
    gate.wait();
    let mut waiter = wait();
    // Lets the waiter settle in, and varies the phase against one that polls.
    std::thread::sleep(Duration::from_millis(300) + Duration::from_millis(13) * round);
    gate.wait();
    waiter.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let printed = Instant::now();
    assert!(waiter.wait().unwrap().success());
    let exited = Instant::now();
    assert!(driver.wait().unwrap().success());
    [printed, exited].map(|at| ms(at - endpoint.exchanges()[0].answered))
}

pub(crate) fn second_waiter() {
    let [ours, basis] = programs()
        .map(|program| (0..15).map(|round| waiter_delay(&program, round)).collect::<Vec<_>>());
    for (index, work) in
        ["a second waiter prints the result", "and has exited"].into_iter().enumerate()
    {
        let [a, b] = [&ours, &basis].map(|delays| median(delays.iter().map(|delay| delay[index])));
        row(work, "ms", a, "basis", b);
    }
}

/// The flow's crate has the program, since this one links no engine.
pub(crate) fn flow_steps() {
    let folder = tempfile::tempdir().unwrap();
    let mut steps = std::process::Command::new(moorline_e2e::binary("examples/steps"));
    assert!(steps.arg(folder.path()).status().unwrap().success());
}
