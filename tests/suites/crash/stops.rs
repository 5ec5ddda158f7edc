//! A crash, and then something that makes the task end in another way than by succeeding.

use std::{fs, panic::AssertUnwindSafe, process::Command};

use moorline_e2e::scene::Json;
use serde_json::{Value, json};

use super::{
    Sample,
    checks::{check, check_rewind},
    faults::{self, Fault},
    scenarios::{self, Act, Play},
};
use crate::cli::of_type;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Cancel,
    Deadline,
}

#[derive(Clone, Copy, PartialEq)]
enum Workspace {
    There,
    Gone,
}

/// Runs `moorline … --json` outside the workspace, which may be gone.
fn command(play: &Play, words: &[&str]) -> Command {
    let mut command = play.scene.moorline(words);
    command.current_dir(play.scene.path("home")).arg("--json");
    command
}

fn run(play: &Play, words: &[&str]) -> Value {
    serde_json::from_str(&play.scene.finish(&mut command(play, words)).stdout).unwrap()
}

/// The task and the children that have registered with it.
fn family(play: &Play) -> Vec<String> {
    let children = run(play, &["show", play.task()])["children"].take();
    let children = children.as_array().unwrap().iter().map(|child| child.as_str().unwrap());
    children.chain([play.task()]).map(str::to_owned).collect()
}

fn pass_the_deadline(play: &Play) {
    for task in family(play) {
        let path = play.scene.task_folder(&task).join("meta.json");
        let mut meta: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        meta["deadline_at_ms"] = 1.into();
        fs::write(path, meta.to_string()).unwrap();
    }
}

fn has_record(play: &Play, kind: &str) -> bool {
    !of_type(&play.scene.journal(play.task()), kind).is_empty()
}

/// Kills a wait at each point in turn, and lets `aftermath` finish the task.
fn sweep(name: &str, aftermath: impl Fn(&mut Play, usize)) {
    let mut strikes = 0;
    let mut sample = Sample::new();
    for scenario in [&scenarios::TOOLS, &scenarios::CHILDREN] {
        for point in sample.numbers(19) {
            let mut play = Play::new(scenario);
            play.perform(Act::Spawn);
            if !play.strike(Act::Wait, Fault::Kill, point) {
                break;
            }
            let case = std::panic::catch_unwind(AssertUnwindSafe(|| aftermath(&mut play, point)));
            assert!(case.is_ok(), "{name} after a kill at point {point} of {}", scenario.name);
            strikes += 1;
        }
    }
    assert!(strikes >= 3, "was moorline built with `--features failpoints`?");
    println!("Kill, then {name}: {strikes} points");
}

/// The stop must end the task with no further effect, unless it has its answer, and though the wait is killed again.
fn stop(play: &Play, point: usize, stop: Stop, workspace: Workspace) {
    let (scene, task, log) = (&play.scene, play.task(), play.scene.read("log"));
    // A turn that has its result needs only the folder to end.
    let is_too_late =
        has_record(play, if workspace == Workspace::Gone { "turn_ended" } else { "result" });
    if workspace == Workspace::Gone {
        fs::rename(scene.workspace(), scene.path("gone")).unwrap();
    }
    let expected = match stop {
        Stop::Cancel => {
            scene.finish(&mut command(play, &["cancel", task])).exited(0);
            json!({"state": "cancelled"})
        }
        Stop::Deadline => {
            pass_the_deadline(play);
            json!({"state": "failed", "stopped_by": "deadline"})
        }
    };
    let mut killed_again = command(play, &["wait", task]);
    Fault::Kill.arm(scene, &mut killed_again, 1 + point % 11);
    scene.finish(&mut killed_again);
    faults::has_struck(scene);

    let end = run(play, &["wait", task, "--timeout", "2m"]);
    end.has(if is_too_late { json!({"state": "succeeded"}) } else { expected });
    for task in family(play) {
        assert_eq!(of_type(&scene.journal(&task), "completed").len(), 1);
        assert!(scene.task_folder(&task).join("terminal.json").exists());
    }
    if workspace == Workspace::Gone {
        fs::rename(scene.path("gone"), scene.workspace()).unwrap();
    }
    assert_eq!(scene.read("log"), log, "an effect came after the stop");
    if workspace == Workspace::There {
        check_rewind(play).unwrap();
    }
}

#[test]
fn a_kill_and_then_a_cancel() {
    sweep("a cancel", |play, point| stop(play, point, Stop::Cancel, Workspace::There));
}

#[test]
fn a_kill_and_then_the_deadline() {
    sweep("the deadline", |play, point| stop(play, point, Stop::Deadline, Workspace::There));
}

#[test]
fn a_kill_a_missing_workspace_and_then_a_cancel_or_the_deadline() {
    for how in [Stop::Cancel, Stop::Deadline] {
        let name = format!("a missing workspace and {how:?}");
        sweep(&name, |play, point| stop(play, point, how, Workspace::Gone));
    }
}

#[test]
fn a_kill_and_a_workspace_that_is_missing_for_a_while() {
    sweep("a missing workspace that comes back", |play, _| {
        let needs_it = !has_record(play, "turn_ended");
        fs::rename(play.scene.workspace(), play.scene.path("gone")).unwrap();
        let end = run(play, &["wait", play.task()]);
        end.has(if needs_it {
            json!({"state": "paused", "code": "workspace"})
        } else {
            json!({"state": "succeeded"})
        });
        fs::rename(play.scene.path("gone"), play.scene.workspace()).unwrap();
        play.perform(Act::Wait);
        check(play, &[]).and_then(|()| check_rewind(play)).unwrap();
    });
}
