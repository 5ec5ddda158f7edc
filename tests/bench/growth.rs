//! Long tasks and full stores, beside our own small case.

use std::fs;

use moorline_e2e::{
    binary,
    scene::{Json, Scene},
};

use crate::{
    agents::{spawn, spawn_with, stage, writer},
    endpoint::Endpoint,
    measure::{in_turns, row, time},
};

type Timed<'a> = &'a dyn Fn(&Scene) -> f64;

pub(crate) fn run() {
    long_task();
    full_store();
}

/// Runs a task of that many steps, and gives the cost of its late ones.
fn late_step(scene: &Scene, steps: usize) -> f64 {
    let (endpoint, folder) = (writer(steps), tempfile::tempdir_in(scene.path("")).unwrap().keep());
    // The writer only creates, so each run needs the workspace empty.
    fs::rename(scene.workspace(), folder).and_then(|()| fs::create_dir(scene.workspace())).unwrap();
    time(&mut spawn(scene, &binary("moorline"), &endpoint));
    endpoint.late_step_without_sending()
}

fn newest(scene: &Scene) -> String {
    scene.json(&["list", "--limit", "1"], 0)["tasks"][0].text("task")
}

fn long_task() {
    let [long, short] = [stage(), stage()];
    let [a, b] = in_turns(3, [&mut || late_step(&long, 2000), &mut || late_step(&short, 200)]);
    row("a step at 2,000 steps, apart from sending the history", "ms", a, "at 200", b);

    let compare = |work: &str, measure: Timed| {
        let [a, b] = in_turns(21, [&mut || measure(&long), &mut || measure(&short)]);
        row(&format!("{work} of 2,000 steps"), "ms", a, "of 200", b);
    };
    compare("`wait` for a settled task", &|scene| {
        time(&mut scene.moorline(&["wait", &newest(scene)]))
    });
    for scene in [&long, &short] {
        fs::remove_file(scene.task_folder(&newest(scene)).join("terminal.json")).unwrap();
    }
    compare("`list` with an unsettled task", &|scene| time(&mut scene.moorline(&["list"])));
}

fn full_store() {
    let endpoint = Endpoint::start(|_| None);
    let [full, small] = [100_000, 100].map(|tasks| store_of(tasks, &endpoint));
    let record = |scene: &Scene| spawn_with(scene, &binary("moorline"), &endpoint, "--resumable");
    let verbs: [(&str, usize, Timed); 4] = [
        ("the first page of `list`", 21, &|scene| time(&mut scene.moorline(&["list"]))),
        ("`spawn --resumable`", 21, &|scene| time(&mut record(scene))),
        ("`wait`", 21, &|scene| {
            time(
                &mut scene
                    .moorline(&["wait", &scene.finish(&mut record(scene)).object(0).text("task")]),
            )
        }),
        ("a step", 5, &|scene| late_step(scene, 200)),
    ];
    for (verb, rounds, measure) in verbs {
        let [a, b] = in_turns(rounds, [&mut || measure(&full), &mut || measure(&small)]);
        row(&format!("{verb} with 100,000 tasks"), "ms", a, "with 100", b);
    }
}

/// Copies of one settled task, which the store has then indexed.
fn store_of(tasks: usize, endpoint: &Endpoint) -> Scene {
    let scene = stage();
    let original = scene.task_folder(
        &scene.finish(&mut spawn(&scene, &binary("moorline"), endpoint)).object(0).text("task"),
    );
    let files =
        ["meta.json", "terminal.json"].map(|name| (name, fs::read(original.join(name)).unwrap()));
    for number in 1..tasks {
        let copy = original.with_file_name(format!("{number:032x}"));
        fs::create_dir(&copy).unwrap();
        files.iter().for_each(|(name, content)| fs::write(copy.join(name), content).unwrap());
    }
    time(&mut scene.moorline(&["list"]));
    time(&mut scene.command("sync"));
    scene
}
