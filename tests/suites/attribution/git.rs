//! All of git's working state.

use moorline_e2e::scene::{Json, Scene};
use serde_json::json;

use super::files;
use crate::rewind::{REPO, obedient, sh, task};

/// `main` and `topic` have changed `a` in different ways.
fn diverged(then: &str) -> Scene {
    obedient(&format!(
        "{REPO}; git switch -qc topic; echo topic > a; echo t > t; git add .; git commit -qm topic
         git switch -q main; echo main > a; git commit -qam main; echo last > a; git commit -qam last; {then}"
    ))
}

const OPERATIONS: [&str; 5] =
    ["merge topic", "rebase topic", "rebase --apply topic", "cherry-pick topic", "revert HEAD~"];

fn state(scene: &Scene) -> String {
    files(scene)
        + &sh(scene, "git status; git for-each-ref; git rev-parse HEAD; git ls-files --stage")
}

#[test]
fn an_operation_that_the_agent_left_in_conflict_goes_and_comes_back() {
    for operation in OPERATIONS {
        let scene = diverged("");
        let before = state(&scene);
        let task = task(&scene, &format!("$ git {operation}"), &[]);
        let after = state(&scene);
        assert!(after.contains("nmerged"), "{after}");
        scene.run(&["rewind", &task]).exited(0);
        assert_eq!(state(&scene), before, "{operation}");
        scene.run(&["rewind", &task, "--undo"]).exited(0);
        assert_eq!(state(&scene), after, "{operation}");
        sh(&scene, &format!("git {} --abort", operation.split(' ').next().unwrap()));
        assert_eq!(state(&scene), before, "{operation}");
    }
}

#[test]
fn an_operation_that_the_agent_finished_is_in_progress_again() {
    for operation in OPERATIONS {
        let scene = diverged(&format!("! git {operation}"));
        let (before, verb) = (state(&scene), operation.split(' ').next().unwrap());
        let task = task(&scene, &format!("$ echo both > a; git add a; git {verb} --continue"), &[]);
        assert_ne!(state(&scene), before);
        scene.run(&["rewind", &task]).exited(0);
        assert_eq!(state(&scene), before, "{operation}");
    }
}

#[test]
fn what_a_person_has_staged_since_stays_staged() {
    let scene = obedient(REPO);
    let task = task(&scene, "$ echo b > b; git add b", &[]);
    sh(&scene, "echo mine > mine; git add mine");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(sh(&scene, "git status --porcelain"), "A  mine\n");
}

#[test]
fn the_global_ignore_file_applies_as_in_git() {
    let ways = [
        "mkdir -p ~/.config/git; echo .idea/ > ~/.config/git/ignore",
        "echo .idea/ > ~/ignored; git config --global core.excludesFile '~/ignored'",
    ];
    for way in ways {
        let scene = obedient(&format!("{REPO}; {way}"));
        let task = task(&scene, "$ mkdir .idea; echo x > .idea/x; echo b > b", &[]);
        scene
            .json(&["rewind", &task], 0)
            .has(json!({"skipped": [{"path": ".idea", "reason": "ignored"}]}));
        assert_eq!(files(&scene), ".idea/x=x a=one");
    }
}

#[test]
fn a_sparse_or_split_index_that_git_has_only_refreshed_is_no_conflict() {
    for kind in ["git update-index --split-index", "git sparse-checkout set --sparse-index in"] {
        let scene = obedient(&format!(
            "{REPO}; mkdir in out; echo 1 | tee in/f out/f; git add .; git commit -qm two; {kind}"
        ));
        let task = task(&scene, "$ echo 2 > in/f; git commit -qam three", &[]);
        sh(&scene, "touch a; git status");
        scene.run(&["rewind", &task]).exited(0);
        assert_eq!(
            sh(&scene, "cat in/f; git status --porcelain; git log --format=%s; git ls-files"),
            "1\ntwo\none\na\nin/f\nout/f\n"
        );
    }
}

#[test]
fn a_repository_of_another_owner_gets_a_notice_that_names_the_setting() {
    let scene = obedient(REPO);
    let give_away = "[ \"$(id -u)\" != 0 ] || chown -R 65534 .; id -u";
    if sh(&scene, give_away).trim() != "0" {
        return println!("skipped: only root can give a folder to another owner");
    }
    let ended = scene.finish(&mut scene.spawn("$ echo two > a", &["--json"])).object(0);
    assert!(ended["notices"].to_string().contains("safe.directory"), "{ended}");
    sh(&scene, "git config --global safe.directory \"$PWD\"");
    let task = task(&scene, "$ git commit -qam two", &[]);
    scene.json(&["rewind", &task], 0).has(json!({"git": ["refs/heads/main", "index"]}));
}
