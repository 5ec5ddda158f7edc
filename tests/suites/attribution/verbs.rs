//! Paths, taking back what was forced, large files, and what the model hears.

use std::fs;

use moorline_e2e::scene::Json;
use serde_json::json;

use super::files;
use crate::rewind::{REPO, last_prompt, obedient, sh, task};

#[test]
fn diff_and_rewind_take_paths() {
    let scene = obedient(&format!("{REPO}; mkdir d; echo gone > gone"));
    let task =
        task(&scene, "$ echo two > a; rm gone; echo x | tee d/x d/y dx; git commit -qam two", &[]);
    let listed = |folder: &str, paths: &[&str]| {
        let mut diff = scene.moorline(&["diff", &task, "--json", "--"]);
        let diff = scene.finish(diff.args(paths).current_dir(scene.path(folder))).object(0);
        Vec::from_iter(diff["files"].as_array().unwrap().iter().map(|file| file.text("path")))
            .join(" ")
    };
    assert_eq!(listed("work", &["d/", "./gone"]), "d/x d/y gone");
    assert_eq!(listed("work/d", &["x", "../a"]), "a d/x");
    assert_eq!(listed("work/d", &["."]), "d/x d/y");
    assert_eq!(listed("home", &["a", scene.path("work/dx").to_str().unwrap()]), "a dx");
    for (path, words) in [
        ("typo", "never changed"),
        ("../home", "not in the task's folder"),
        (".git/HEAD", "not a path"),
    ] {
        scene.run(&["diff", &task, "--", path]).complained(2, words);
        scene.run(&["rewind", &task, "--", "a", path]).complained(2, words);
    }

    scene.write("dx", "mine");
    scene.json(&["rewind", &task, "d", "gone"], 0).has(json!({"git": []}));
    assert_eq!([files(&scene), listed("work", &[])], ["a=two dx=mine gone=gone", "a dx"]);
    scene.run(&["rewind", &task, "--force"]).exited(0);
    assert_eq!([files(&scene), sh(&scene, "git log --format=%s")], ["a=one gone=gone", "one\n"]);
    (0..2).for_each(|_| drop(scene.run(&["rewind", &task, "--undo"]).exited(0)));
    assert_eq!(files(&scene), "a=two d/x=x d/y=x dx=mine");
}

#[test]
fn a_forced_undo_can_be_taken_back() {
    for way_back in ["--redo", "--undo"] {
        let scene = obedient("echo old > a");
        let task = task(&scene, "$ echo agent > a", &[]);
        scene.run(&["rewind", &task, "--redo"]).complained(1, "no undo");
        scene.run(&["rewind", &task]).exited(0);
        scene.write("a", "mine");
        scene.run(&["rewind", &task, "--undo"]).complained(1, "--redo then brings them back");
        assert!(
            scene.run(&["rewind", &task, "--undo", "--force"]).exited(0).stdout.contains("--redo")
        );
        assert_eq!(files(&scene), "a=agent");
        scene.json(&["rewind", &task, way_back], 0).has(json!({"redo": true}));
        assert_eq!(files(&scene), "a=mine");
    }
}

#[test]
fn a_forced_rewind_keeps_a_copy_of_a_file_that_is_too_large_for_an_undo() {
    let scene = obedient("echo old > a");
    let task = task(&scene, "$ echo agent > a", &[]);
    sh(&scene, "truncate -s 65M a");
    let rewound = scene.json(&["rewind", &task, "--force"], 0);
    let notice = rewound["notices"][0].as_str().unwrap();
    let copy = format!("{}/a", notice.split_once("copies are in ").unwrap().1);
    assert_eq!((fs::metadata(copy).unwrap().len(), files(&scene)), (65 << 20, "a=old".into()));
}

#[test]
fn diff_names_a_changed_file_that_is_too_large_to_show() {
    let scene = obedient("truncate -s 65M big");
    let task = task(&scene, "$ echo more >> big", &[]);
    scene.run(&["diff", &task]).complained(0, "big changed too, but is not shown");
}

#[test]
fn a_large_file_is_compared_in_little_memory() {
    let scene = obedient("seq 8400000 > big; cp big ../big");
    let task = task(&scene, "$ sed -i 's/^4000000$/changed/' big", &[]);
    let capped = format!(
        "ulimit -v 1048576; {} diff {task} > ../patch",
        moorline_e2e::binary("moorline").display()
    );
    sh(&scene, &capped);
    assert!(
        scene.read("../patch").contains("@@ -3999997,7 +3999997,7 @@"),
        "{}",
        scene.read("../patch")
    );
    sh(&scene, "cd ..; patch -sp1 --fuzz 0 < patch; cmp big work/big");
}

#[test]
fn the_model_hears_of_a_rewind_though_the_next_prompt_never_reached_it() {
    let scene = obedient("");
    let hook =
        json!([{"hooks": [{"type": "command", "command": "! grep -q forbidden || exit 2"}]}]);
    scene.write("../config/hooks.json", json!({"hooks": {"UserPromptSubmit": hook}}).to_string());
    let first = task(&scene, "$ echo 1 > made", &[]);
    scene.run(&["rewind", &first]).exited(0);
    // No file's time may decide it.
    sh(&scene, "find ../data -exec touch -d 2001-01-01 {} +");

    let denied = scene
        .finish(&mut scene.spawn("forbidden", &["--json", "--continue", &first]))
        .object(1)
        .text("task");
    let never_run = scene.record("go on", &["--continue", &denied]);
    scene.run(&["cancel", &never_run]).exited(0);
    scene.run(&["wait", &never_run]).exited(1);
    let heard = task(&scene, "go on", &["--continue", &never_run]);
    assert_eq!(
        last_prompt(&scene).matches(r#""made" (deleted)"#).count(),
        1,
        "{}",
        last_prompt(&scene)
    );
    task(&scene, "and on", &["--continue", &heard]);
    assert_eq!(last_prompt(&scene), "and on");
}
