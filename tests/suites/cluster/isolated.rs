//! Private folders that follow their tasks from one machine to another.

use moorline_e2e::{
    cluster::Postgres,
    scene::{Json, Scene},
    served::{Served, say},
};
use serde_json::json;

use crate::{
    isolation::{
        children::{family, isolating},
        isolated, last_output,
    },
    rewind::{REPO, obedient, sh, task},
};

const LARGE: &str = "head -c 1000000 /dev/urandom > large";

fn move_to(scene: &mut Scene, machine: &str) {
    scene.set_env("MOORLINE_DATA_DIR", scene.path(machine));
}

fn megabytes_stored(postgres: &Postgres) -> String {
    postgres.sql("select sum(length(bytes)) / 1000000 from moorline_blobs").trim().to_owned()
}

#[test]
fn a_contexts_files_follow_it_between_replicas_and_land_from_a_third_machine() {
    let (postgres, mut scene) =
        (Postgres::start(), obedient(&format!("{REPO}; {LARGE}; mkdir ../other")));
    postgres.hold_tasks_of(&mut scene, "15s");
    let first = Served::start(&scene, &["--isolate"]);
    move_to(&mut scene, "second");
    let second = Served::start(&scene, &["--isolate", "-C", "../other"]);
    let mut last = String::new();
    for (number, server) in [&first, &second, &first, &second].into_iter().enumerate() {
        last = server
            .result("message/send", say("c", &format!("$echo {number} >> log; cat a log")))
            .text("id");
    }
    assert_eq!(last_output(&scene).trim(), "one\n0\n1\n2\n3");
    assert_eq!(
        (megabytes_stored(&postgres), sh(&scene, "ls . ../other | xargs")),
        ("1".into(), ".: a large ../other:\n".into())
    );

    move_to(&mut scene, "third");
    scene.write("a", "the user's\n");
    scene
        .json(&["land", &last, "-C", "."], 0)
        .has(json!({"paths": [{"path": "log", "change": "created"}]}));
    assert_eq!(sh(&scene, "cat a log"), "the user's\n0\n1\n2\n3\n");
}

#[test]
fn a_fork_uploads_only_what_is_new_and_lands_where_it_never_ran() {
    let (postgres, mut scene) = (Postgres::start(), obedient(&format!("{REPO}; {LARGE}")));
    postgres.hold_tasks_of(&mut scene, "15s");
    let first = isolated(&scene, "echo 1 > log", &[]);
    let fork = scene.record("$echo 2 >> log", &["--isolate", "--continue", &first]);
    move_to(&mut scene, "second");
    scene.json(&["wait", &fork], 0);
    let last = task(&scene, "$echo 3 >> log; wc -c < large", &["--continue", &fork]);
    assert_eq!((last_output(&scene).trim(), &*megabytes_stored(&postgres)), ("1000000", "1"));
    move_to(&mut scene, "data");
    scene.json(&["land", &last], 0);
    assert_eq!(scene.read("log"), "1\n2\n3\n");
}

#[test]
fn a_child_uploads_only_what_its_parent_lacks_and_lands_on_the_next_machine() {
    let (postgres, mut scene) = (Postgres::start(), family(vec![isolating("echo x >> x")]));
    sh(&scene, LARGE);
    postgres.hold_tasks_of(&mut scene, "2s");
    let parent = scene.record("split the work", &["--isolate"]);
    let running = scene.start(&mut scene.moorline(&["wait", &parent]));
    scene.fake.gate("answer").reached(1).blocking();
    running.kill();
    scene.fake.gate("answer").open();
    move_to(&mut scene, "second");
    scene.json(&["wait", &parent], 0);
    scene.json(&["land", &parent], 0).has(json!({"paths": [{"path": "x", "change": "created"}]}));
    assert_eq!((scene.read("x"), megabytes_stored(&postgres)), ("x\n".into(), "1".into()));
}

#[test]
fn what_a_set_up_made_on_one_machine_does_not_land_from_another() {
    let (postgres, mut scene) = (Postgres::start(), obedient(REPO));
    postgres.hold_tasks_of(&mut scene, "15s");
    let task = scene.record("$echo b > b", &["--isolate", "--setup", "echo x > lock"]);
    move_to(&mut scene, "second");
    scene.json(&["wait", &task], 0);
    for machine in ["data", "third"] {
        move_to(&mut scene, machine);
        let landed = scene.json(&["land", &task, "--dry-run"], 0);
        assert_eq!(landed["paths"], json!([{"path": "b", "change": "created"}]), "{machine}");
    }
}

#[test]
fn a_copied_secret_neither_travels_nor_lands_once_gitignore_drops_it() {
    let setup = "echo .env | tee .gitignore > .worktreeinclude; git add .; git commit -qm two";
    let (postgres, mut scene) =
        (Postgres::start(), obedient(&format!("{REPO}; {setup}; {LARGE}; mv large .env")));
    postgres.hold_tasks_of(&mut scene, "15s");
    for (rule, stored) in [("out", "0"), ("!.env", "1")] {
        move_to(&mut scene, "data");
        let task = isolated(&scene, &format!("echo '{rule}' > .gitignore"), &[]);
        assert_eq!(megabytes_stored(&postgres), stored);
        for machine in ["data", "second"] {
            move_to(&mut scene, machine);
            let landed = scene.json(&["land", &task, "--branch", "new", "--dry-run"], 0);
            assert_eq!(landed["paths"], json!([{"path": ".gitignore", "change": "modified"}]));
        }
    }
}
