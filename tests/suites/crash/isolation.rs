//! Strikes at making a private folder, landing from it, undoing that, and removing it.

use moorline_e2e::scene::{Json, Scene};
use serde_json::json;

use super::{
    Sample,
    faults::{self, Fault},
    rewinds::strike,
};
use crate::{
    isolation::{
        children::{family, isolating},
        isolated,
    },
    rewind::{REPO, TREE, obedient, sh},
};

const FAULTS: [Fault; 3] = [Fault::Kill, Fault::PowerLoss, Fault::DiskFull];
const CHANGE: &str = "sed -i 1s/$/t/ lines; rm -r f d; mkdir f; echo y > f/y; ln -s a d; echo o > out.o; git commit -qam mine";

fn project() -> Scene {
    obedient(&format!(
        "{REPO}; seq 9 > lines; echo f > f; mkdir d; echo x > d/x; echo '*.o' > .gitignore; git add .; git commit -qm two
        sed -i 9s/$/u/ lines"
    ))
}

/// Calls `round` with points that are further and further on, until it says that there was no such point.
fn sweep(name: &str, stride: usize, round: impl Fn(Fault, usize) -> bool) {
    for fault in FAULTS {
        let strikes =
            Sample::new().numbers(stride).take_while(|&point| round(fault, point)).count();
        assert!(strikes >= 2, "was moorline built with `--features failpoints`?");
        println!("{fault:?}, {name}: {strikes} points");
    }
}

/// False if it has no such point.
fn struck(scene: &Scene, fault: Fault, point: usize, arguments: &[&str]) -> bool {
    let has_struck = strike(scene, fault, point, arguments);
    if has_struck && fault == Fault::PowerLoss {
        faults::drop_unsynced(scene);
    }
    has_struck
}

#[test]
fn a_folder_that_is_struck_as_it_is_made_or_reused_starts_whole() {
    for is_reused in [false, true] {
        sweep(if is_reused { "reusing" } else { "creating" }, 20, |fault, point| {
            let scene = project();
            if is_reused {
                scene.json(&["land", &isolated(&scene, CHANGE, &[]), "--branch", "earlier"], 0);
            }
            let (state, url) =
                (format!("{TREE}; git status --porcelain; git log --format=%s"), scene.fake.url());
            let has_struck = struck(
                &scene,
                fault,
                point,
                &["spawn", "say done", "--isolate", "--base-url", &url],
            );
            for task in scene.json(&["list"], 0)["tasks"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["prompt"] == "say done")
            {
                let folder = scene.json(&["wait", &task.text("task")], 0).text("folder");
                assert_eq!(
                    sh(&scene, &format!("cd {folder}; {state}")),
                    sh(&scene, &state),
                    "{fault:?} at {point}"
                );
            }
            has_struck
        });
    }
}

fn sweep_landing(name: &str, flags: &[&str]) {
    let state = |scene: &Scene| {
        let git = "git for-each-ref --format='%(refname) %(tree)'; git rev-list --all --count; git ls-files -s";
        sh(
            scene,
            &format!(
                "{TREE}; {git}; git fsck --no-dangling; find .git -name '*.lock' -o -name 'index.*'"
            ),
        )
    };
    let expected = project();
    let before = state(&expected);
    expected.json(&[&["land", &isolated(&expected, CHANGE, &[])], flags].concat(), 0);
    let after = state(&expected);
    assert_ne!(before, after);
    sweep(name, 12, |fault, point| {
        let (scene, at) = (project(), format!("{fault:?} at {point}"));
        let task = isolated(&scene, CHANGE, &[]);
        let (land, undo) = ([&["land", &task], flags].concat(), ["land", &task, "--undo"]);
        let struck_landing = struck(&scene, fault, point, &land);
        scene.run(&land).exited(0);
        assert_eq!(state(&scene), after, "landing, {at}");
        if struck(&scene, fault, point, &undo) {
            let again = scene.run(&undo);
            // The blow may have come after its last write.
            assert!(
                again.code == Some(0) || again.stderr.contains("no landing to undo"),
                "{again:?}"
            );
        }
        assert_eq!(state(&scene), before, "undoing, {at}");

        // The folder was being put away, with its commit and its ignored file.
        let look = "$git log -1 --format=%s > seen; cat out.o f/y >> seen";
        let folder = scene
            .finish(&mut scene.spawn(look, &["--continue", &task, "--json"]))
            .object(0)
            .text("folder");
        assert_eq!(scene.read(&format!("{folder}/seen")), "mine\no\ny\n", "{at}");
        struck_landing
    });
}

#[test]
fn a_landing_in_the_files_and_its_undo_happen_once() {
    sweep_landing("landing in files", &[]);
}

#[test]
fn a_landing_on_the_branch_that_is_checked_out_and_its_undo_happen_once() {
    sweep_landing("landing on a checked-out branch", &["--branch", "main"]);
}

#[test]
fn a_checked_landing_on_a_new_branch_and_its_undo_happen_once() {
    sweep_landing("landing on a new branch", &["--branch", "new", "--check", "test -f f/y"]);
}

#[test]
fn the_next_lander_completes_what_a_killed_one_left() {
    sweep("landing after another", 12, |fault, point| {
        let scene = project();
        let [first, second] =
            [CHANGE, "sed -i 5s/$/s/ lines"].map(|command| isolated(&scene, command, &[]));
        let has_struck = struck(&scene, fault, point, &["land", &first, "--branch", "main"]);
        scene.json(&["land", &second, "--branch", "main"], 0);
        assert_eq!(
            sh(&scene, "git status --porcelain; git diff --numstat"),
            " M lines\n1\t1\tlines\n",
            "{fault:?} at {point}"
        );
        has_struck
    });
}

#[test]
fn a_commit_made_while_the_index_is_behind_does_not_cost_the_landing() {
    sweep("landing before a commit", 12, |fault, point| {
        let scene = project();
        let task = isolated(&scene, "sed -i 1s/$/t/ lines", &[]);
        let landing = ["land", &task, "--branch", "main"];
        let has_struck = struck(&scene, fault, point, &landing);
        sh(&scene, "find .git -name '*.lock' -delete; git commit -q --allow-empty -m mine");
        scene.json(&landing, 0);
        assert_eq!(
            sh(
                &scene,
                "git show main:lines | grep '[tu]'; git status --porcelain; grep '[tu]' lines"
            ),
            "1t\n M lines\n1t\n9u\n",
            "{fault:?} at {point}"
        );
        has_struck
    });
}

#[test]
fn a_collection_that_is_struck_loses_no_work_and_leaves_nothing() {
    sweep("removing", 12, |fault, point| {
        let scene = project();
        let [landed, kept] = ["echo x > x", CHANGE].map(|command| isolated(&scene, command, &[]));
        scene.json(&["land", &landed], 0);
        let gc = ["gc", "--older-than", "0s"];
        let has_struck = struck(&scene, fault, point, &gc);
        scene.json(&gc, 0).has(json!({"unlanded": [kept]}));
        scene.json(&["land", &kept], 0);
        assert_eq!(
            sh(&scene, "cat f/y x; grep '[tu]' lines"),
            "y\nx\n1t\n9u\n",
            "{fault:?} at {point}"
        );
        scene.json(&gc, 0);
        assert_eq!(
            sh(
                &scene,
                "cd ../data/folders; find . -type f ! -path './ports/*' ! -path './landing/*'"
            ),
            "./lock\n"
        );
        has_struck
    });
}

#[test]
fn an_isolated_child_lands_once() {
    sweep("a child", 30, |fault, point| {
        let scene = family(vec![isolating("echo x >> a")]);
        scene.fake.gate("answer").open();
        let task = scene.record("split the work", &[]);
        let has_struck = struck(&scene, fault, point, &["wait", &task]);
        scene.json(&["wait", &task], 0);
        // Its command may have been cut off before it ran.
        assert!(["one\n", "one\nx\n"].contains(&&*scene.read("a")), "{fault:?} at {point}");
        let child = scene.json(&["show", &task], 0)["children"][0].as_str().unwrap().to_owned();
        scene.json(&["land", &child, "--dry-run"], 0).has(json!({"paths": []}));
        has_struck
    });
}
