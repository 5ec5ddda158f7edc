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

pub(crate) fn run() {
    let step_at = |steps| {
        let endpoint = writer(steps);
        time(&mut spawn(&stage(), &binary("moorline"), &endpoint));
        endpoint.late_step_without_sending()
    };
    let [long, short] = in_turns(3, [&mut || step_at(2000), &mut || step_at(200)]);
    row("a step at 2,000 steps, apart from sending the history", "ms", long, "at 200", short);

    let endpoint = Endpoint::start(|_| None);
    let [full, small] = [100_000, 100].map(|tasks| store_of(tasks, &endpoint));
    let record = |scene: &Scene| spawn_with(scene, &binary("moorline"), &endpoint, "--resumable");
    type Timed<'a> = &'a dyn Fn(&Scene) -> f64;
    let verbs: [(&str, Timed); 3] = [
        ("the first page of `list`", &|scene| time(&mut scene.moorline(&["list"]))),
        ("`spawn --resumable`", &|scene| time(&mut record(scene))),
        ("`wait`", &|scene| {
            time(
                &mut scene
                    .moorline(&["wait", &scene.finish(&mut record(scene)).object(0).text("task")]),
            )
        }),
    ];
    for (verb, measure) in verbs {
        let [a, b] = in_turns(21, [&mut || measure(&full), &mut || measure(&small)]);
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
