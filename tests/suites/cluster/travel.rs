//! Files follow a task to another machine.

use std::process::Command;

use moorline_e2e::{
    cluster::Postgres,
    scene::{Json, Scene, steps},
    tripwire::Tripwire,
};
use moorline_fake_provider::{Reply, Script, ToolCall, When};
use rustix::process::Signal;
use serde_json::json;

use crate::{
    attribution::{files, kill},
    cli::{call, shell},
};

fn append(line: &str) -> Reply {
    call(shell(format!("echo {line} >> lines")))
}

fn shared(script: Script) -> (Postgres, Scene) {
    let (postgres, mut scene) = (Postgres::start(), Scene::new(script));
    postgres.hold_tasks_of(&mut scene, "3s");
    scene.write("lines", "zero\n");
    (postgres, scene)
}

/// `moorline` on another machine, in that machine's folder `MACHINE/work`.
fn on(scene: &Scene, machine: &str, arguments: &[&str]) -> Command {
    let mut command = scene.moorline(arguments);
    command
        .env("MOORLINE_DATA_DIR", scene.path(machine).join("data"))
        .args(["-C", &format!("../{machine}/work")]);
    command
}

#[test]
fn another_machine_restores_the_files_goes_on_and_can_rewind() {
    let wire = Tripwire::default();
    let cut_off = call(shell(format!("echo lost >> lines; {}", wire.hold())));
    let (_postgres, scene) = shared(steps([
        append("one"),
        cut_off,
        call(shell("cat built >> lines")),
        Reply::text("done"),
    ]));
    scene.write(".gitignore", "built\n");
    let task = scene.record("go", &["--setup", "echo rebuilt > built"]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    let _tool = wire.caught();
    driver.kill();

    scene.write("../busy/work/mine", "other work");
    scene
        .finish(&mut on(&scene, "busy", &["wait", &task, "--json"]))
        .object(1)
        .has(json!({"state": "paused", "code": "workspace"}));
    assert_eq!(
        [scene.read("../busy/work/mine"), scene.read("../busy/work/lines")],
        ["other work", ""]
    );

    scene.finish(&mut on(&scene, "second", &["wait", &task])).exited(0);
    assert_eq!(scene.read("../second/work/lines"), "zero\none\nrebuilt\n");

    scene.finish(&mut on(&scene, "third", &["wait", &task])).exited(0);
    assert!(
        scene
            .finish(scene.moorline(&["diff", &task]).env("MOORLINE_DATA_DIR", scene.path("fresh")))
            .exited(0)
            .stdout
            .contains("+one\n+rebuilt\n")
    );
    scene.finish(&mut on(&scene, "third", &["rewind", &task])).exited(0);
    assert_eq!(scene.read("../third/work/lines"), "zero\n");
    scene.finish(&mut on(&scene, "fourth", &["wait", &task])).exited(0);
    assert_eq!(scene.read("../fourth/work/lines"), "zero\n");
}

#[test]
fn a_frozen_driver_that_wakes_writes_nothing_and_becomes_a_waiter() {
    let (postgres, scene) =
        shared(steps([append("one"), append("two").gated("frozen"), Reply::text("done")]));
    let task = scene.record("go", &[]);
    let frozen = scene.start(&mut scene.moorline(&["wait", &task, "--json"]));
    scene.fake.gate("frozen").reached(1).blocking();
    frozen.signal(Signal::STOP);
    // Its reply, which asks for a call, now waits in its socket.
    scene.fake.gate("frozen").open();
    let settled = scene.finish(&mut on(&scene, "second", &["wait", &task, "--json"])).object(0);
    let stored = || {
        postgres.sql("SELECT count(*), (SELECT count(*) FROM moorline_blobs) FROM moorline_journal")
    };
    let before = stored();

    frozen.signal(Signal::CONT);
    assert_eq!(frozen.finish().object(0), settled);
    assert_eq!(
        [scene.read("lines"), scene.read("../second/work/lines"), stored()],
        ["zero\none\n", "zero\none\ntwo\n", &before]
    );
}

#[test]
fn a_driver_that_loses_its_lease_stops_its_tool() {
    let wire = Tripwire::default();
    let (mut postgres, scene) =
        shared(steps([call(shell(wire.hold())), append("after"), Reply::text("done")]));
    let driver = scene.start(&mut scene.spawn("go", &[]));
    let tool = wire.caught();
    postgres.crash();
    tool.gone();
    postgres.resume();
    driver.finish().exited(0);
    assert_eq!(scene.read("lines"), "zero\nafter\n");
}

#[test]
fn a_childs_committed_work_travels_with_its_parent() {
    let script = Script::new()
        .rule(
            When::new().user_contains("delegate").step(1),
            Reply::tool_calls([
                ToolCall::new("spawn", json!({"prompt": "help"})),
                shell("echo parent >> lines"),
            ]),
        )
        .rule(When::new().user_contains("help").step(1), append("child"))
        .rule(When::new().user_contains("help"), Reply::text("helped").gated("child"));
    let (_postgres, scene) = shared(script.default_reply(Reply::text("done")));
    let task = scene.record("delegate", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    scene.fake.gate("child").reached(1).blocking();
    driver.kill();
    scene.fake.gate("child").open();

    scene.finish(&mut on(&scene, "second", &["wait", &task])).exited(0);
    assert_eq!(scene.read("../second/work/lines"), "zero\nchild\nparent\n");
}

#[test]
fn tools_see_neither_the_stores_password_nor_a_providers_headers() {
    let look = call(shell("env"));
    let (_postgres, mut scene) = shared(steps([look, Reply::text("done")]));
    scene.set_env("PGPASSWORD", "s3cret");
    scene.set_env("OPENAI_CUSTOM_HEADERS", "X-Key: s3cret");
    scene.finish(&mut scene.spawn("go", &["--sandbox", "off"])).exited(0);
    let told = crate::cli::tool_results(&scene).concat();
    assert!(
        told.contains("HOME=") && !told.contains("s3cret") && !told.contains("redacted"),
        "{told}"
    );
}

#[test]
fn a_resume_in_the_users_own_folder_reverts_nothing() {
    let wire = Tripwire::default();
    let cut_off = call(shell(format!("echo cut > cut; {}", wire.hold())));
    let (_postgres, scene) =
        shared(steps([append("one"), cut_off, append("two"), Reply::text("done")]));
    scene.write("notes", "old\n");
    let task = scene.record("go", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    let _tool = wire.caught();
    kill(&scene, driver);
    scene.write("notes", "mine\n");
    scene.write("added", "mine\n");

    scene.run(&["wait", &task]).exited(0);
    assert_eq!(files(&scene), "added=mine cut=cut lines=zero,one,two notes=mine");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "added=mine lines=zero notes=mine");
}

#[test]
fn work_done_elsewhere_joins_a_folder_unless_the_same_file_changed_there() {
    let (_postgres, scene) = shared(steps([append("one"), Reply::text("done")]));
    let task = scene.record("go", &[]);
    scene.finish(&mut on(&scene, "second", &["wait", &task])).exited(0);
    scene.write("added", "mine\n");
    scene.write("lines", "mine\n");
    scene.run(&["wait", &task, "-C", "."]).complained(1, "changed here (lines)");
    assert_eq!(files(&scene), "added=mine lines=mine");

    scene.write("lines", "zero\n");
    scene.run(&["wait", &task, "-C", "."]).exited(0);
    assert_eq!(files(&scene), "added=mine lines=zero,one");
    scene.run(&["rewind", &task]).complained(0, "second/work, where the task last ran");
    assert_eq!(
        [scene.read("../second/work/lines"), scene.read("lines")],
        ["zero\n", "zero\none\n"]
    );
    scene.run(&["rewind", &task, "-C", "."]).exited(0);
    assert_eq!(files(&scene), "added=mine lines=zero");
}
