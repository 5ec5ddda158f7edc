//! Strikes at the writes to the user's folder: rewinds, their undoing, and the `files` tool.

use moorline_e2e::scene::{Scene, steps};
use moorline_fake_provider::{Reply, ToolCall};
use serde_json::json;

use super::faults::{self, Fault};
use crate::{
    cli::call,
    rewind::{REPO, TREE, obedient, sh, task},
};

/// Runs `moorline` with a fault at its Nth point. False if it has fewer.
pub(super) fn strike(scene: &Scene, fault: Fault, point: usize, arguments: &[&str]) -> bool {
    let mut command = scene.moorline(arguments);
    fault.arm(scene, &mut command, point);
    scene.finish(&mut command);
    faults::has_struck(scene)
}

/// Strikes a rewind and its undo at each point. `aftermath` follows every run, with the folder as it was before in `../copy`.
fn sweep_rewinds(name: &str, fault: Fault, aftermath: fn(&Scene)) {
    let scene = obedient(&format!("{REPO}; echo f > f; mkdir d; echo x > d/x"));
    let state =
        || sh(&scene, &format!("{TREE}; git for-each-ref; git ls-files -s; ls .git/index*"));
    let before = state();
    let change = "$ echo two > a; rm -r f d; mkdir f; echo y > f/y; ln -s a d; git add .; git commit -qm two";
    let task = task(&scene, change, &[]);
    let after = state();
    let mut strikes = 0;
    for point in 1.. {
        let strikes_before = strikes;
        for (arguments, expected) in
            [(&["rewind", &task][..], &before), (&["rewind", &task, "--undo"], &after)]
        {
            sh(&scene, "rm -rf ../copy; cp -a . ../copy");
            let struck = strike(&scene, fault, point, arguments);
            aftermath(&scene);
            if struck {
                strikes += 1;
                scene.run(arguments).exited(0);
            }
            assert_eq!(state(), *expected, "{name} at point {point} of {arguments:?}");
        }
        if strikes == strikes_before {
            break;
        }
    }
    assert!(strikes > 20, "was moorline built with `--features failpoints`?");
    println!("{name}, rewind: {strikes} points");
}

#[test]
fn a_killed_rewind_is_completed_by_the_next_call() {
    sweep_rewinds("Kill", Fault::Kill, |_| ());
}

#[test]
fn a_rewind_on_a_full_disk_is_completed_by_the_next_call() {
    sweep_rewinds("DiskFull", Fault::DiskFull, |_| ());
}

#[test]
fn a_power_loss_that_keeps_the_files_leaves_the_plan_to_finish_them() {
    sweep_rewinds("PowerLoss in the store", Fault::PowerLoss, faults::drop_unsynced);
}

#[test]
fn a_power_loss_that_takes_the_files_leaves_no_record_that_they_are_done() {
    sweep_rewinds("PowerLoss in the folder", Fault::PowerLoss, |scene| {
        if std::fs::remove_file(scene.path("data/checkpoints/v1/folder.threatened")).is_ok() {
            sh(scene, "find . -mindepth 1 -delete; cp -a ../copy/. .");
        }
    });
}

#[test]
fn a_files_call_killed_at_any_write_is_all_or_none_and_can_be_rewound() {
    let operations = json!([
        {"op": "write", "path": "a", "content": "A"},
        {"op": "delete", "path": "b"},
        {"op": "create", "path": "c", "content": "C"},
        {"op": "move", "path": "d", "to": "e"},
    ]);
    let mut half_done = 0;
    for point in 1.. {
        let edit = call(ToolCall::new("files", json!({"operations": operations})));
        let scene = Scene::new(steps([edit, Reply::text("done")]));
        let state = || sh(&scene, "ls -A | xargs; cat *");
        sh(&scene, "printf a > a; printf b > b; printf d > d");
        let (none, all) = ("a b d\nabd", "a c e\nACd");
        let task = scene.record("edit", &[]);
        if !strike(&scene, Fault::Kill, point, &["wait", &task]) {
            break;
        }
        half_done += usize::from(![none, all].contains(&&*state()));
        scene.run(&["wait", &task]).exited(0);
        assert!([none, all].contains(&&*state()), "point {point}: {}", state());
        assert_eq!(sh(&scene, "find ../data -path '*/edits/*'"), "", "point {point}");
        scene.run(&["rewind", &task]).exited(0);
        assert_eq!(state(), none, "point {point}");
    }
    assert!(half_done >= 4, "was moorline built with `--features failpoints`?");
}
