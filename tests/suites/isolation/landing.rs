//! The `land` verb.

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::{FakeProvider, Reply};
use serde_json::json;

use super::isolated;
use crate::{
    cli::{call, shell},
    rewind::{REPO, TREE, obedient, sh, task},
};

/// As [`obedient`], and it answers a conflict and a failed check with these commands.
fn resolving(on_conflict: &'static str, on_check: &'static str) -> Scene {
    let fake = FakeProvider::builder().handler(move |request| {
        let conversation = request.conversation();
        let text = conversation.user_text();
        match text.strip_prefix('$') {
            _ if conversation.step() > 1 => Reply::text("done"),
            Some(command) => call(shell(command)),
            None => call(shell(if text.contains("These files conflict") {
                on_conflict
            } else {
                on_check
            })),
        }
    });
    let scene = Scene::with(fake.expect_no_refusals().start().unwrap());
    sh(&scene, REPO);
    scene
}

#[test]
fn changes_that_were_all_taken_out_land_again() {
    let scene = obedient(REPO);
    let task = isolated(&scene, "echo 1 > a; echo 2 > new", &[]);
    scene.json(&["land", &task], 0);
    let landed = sh(&scene, TREE);
    sh(&scene, "git restore .");
    let again = scene.json(&["land", &task], 0);
    assert!(again.has(json!({"paths": []})).to_string().contains("as they were before: a."));
    sh(&scene, "rm new");
    scene.json(&["land", &task], 0);
    assert_eq!(sh(&scene, TREE), landed);

    sh(&scene, "git update-ref refs/remotes/origin/main HEAD");
    scene.run(&["land", &task, "--branch", "origin/main"]).complained(1, "a remote's branch");
}

#[test]
fn a_change_that_went_with_the_undoing_of_a_forks_landing_is_told_of_and_lands_by_name() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "mkdir d; echo x > d/x", &[]);
    let second = task(&scene, "$echo y > y", &["--continue", &first]);
    let fork = isolated(&scene, "echo z > z", &["--continue", &first]);
    for verb in [&["land", &fork][..], &["land", &second], &["land", &fork, "--undo"]] {
        scene.json(verb, 0);
    }
    for task in [&first, &second] {
        let again = scene.json(&["land", task], 0).to_string();
        assert!(again.contains("as they were before: d/x."), "{again}");
    }
    scene.run(&["land", &second, "--", "d/x"]).exited(0);
    assert_eq!(sh(&scene, "ls; cat d/x"), "a\nd\ny\nx\n");
    assert!(!scene.json(&["land", &second], 0).to_string().contains("as they were before"));
}

#[test]
fn a_refused_rewind_changes_no_landing_and_a_removal_leaves_a_rewind_in_place() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > b; echo 1 > c", &[]);
    let second = task(&scene, "$echo 2 > b; echo 2 > d", &["--continue", &first]);
    scene.run(&["rewind", &first]).exited(1);
    scene.json(&["land", &first, "--dry-run"], 0);

    scene.run(&["rewind", &first, "--", "c"]).exited(0);
    scene.run(&["remove", &second, "--force"]).exited(0);
    scene.json(&["land", &first], 0);
    assert_eq!(sh(&scene, "ls; cat b"), "a\nb\n1\n");
}

#[test]
fn going_back_to_an_earlier_task_tells_of_the_later_ones_work() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > a", &[]);
    let abandoned = task(&scene, "$echo bad > bad", &["--continue", &first]);
    let retry = task(&scene, "$echo good > good", &["--continue", &first]);
    let tells =
        |verb: &[&str]| scene.json(verb, 0).to_string().contains(&format!("rewind {abandoned}"));
    assert!(!tells(&["wait", &abandoned]));
    assert!(tells(&["wait", &retry]) && tells(&["land", &retry, "--dry-run"]));
    scene.run(&["rewind", &abandoned]).exited(0);
    assert!(!tells(&["land", &retry]));
    assert_eq!(sh(&scene, "ls"), "a\ngood\n");
}

#[test]
fn a_task_that_was_rewound_behind_a_later_one_does_not_land_as_it_was() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > b", &[]);
    let second = task(&scene, "$echo 2 > c", &["--continue", &first]);
    let third = task(&scene, "$echo 3 > d", &["--continue", &second]);
    let is_refused = || scene.run(&["land", &second]).complained(1, &format!("land task {third}"));
    scene.run(&["rewind", &second]).exited(0);
    is_refused();
    scene.json(&["land", &first], 0);
    scene.json(&["land", &third], 0);
    assert_eq!(sh(&scene, "ls"), "a\nb\nd\n");

    scene.run(&["rewind", &second, "--undo"]).exited(0);
    is_refused();
    scene.json(&["land", &third], 0);
    assert_eq!(sh(&scene, "ls"), "a\nb\nc\nd\n");
}

#[test]
fn a_removed_tasks_changes_leave_the_folder_unless_they_have_landed() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > b", &[]);
    let work = "$mkdir -p d/e; echo 2 > d/e/bad; echo 2 > d/kept; echo 2 > b; rm a";
    let abandoned = task(&scene, work, &["--continue", &first]);
    scene.run(&["land", &abandoned, "--", "d/kept"]).exited(0);
    scene.run(&["remove", &abandoned, "--force"]).exited(0);
    let retry = task(&scene, "$echo 3 > good", &["--continue", &first]);
    assert!(!scene.json(&["land", &retry], 0).to_string().contains("other tasks"));
    assert_eq!(sh(&scene, "ls . d; cat b"), ".:\na\nb\nd\ngood\n\nd:\nkept\n1\n");
}

#[test]
fn removing_a_task_takes_nothing_that_an_earlier_one_did_after_it_joined() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > b", &[]);
    let slow = scene.record("$echo 2 > c", &["--continue", &first]);
    let never_run = scene.record("$echo 3 > d", &["--continue", &first]);
    scene.json(&["wait", &slow], 0);
    scene.run(&["remove", &never_run, "--force"]).exited(0);
    scene.json(&["land", &slow], 0);
    assert_eq!(sh(&scene, "ls"), "a\nb\nc\n");
}

#[test]
fn the_work_of_a_task_that_was_removed_from_between_two_others_lands_with_a_notice() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > b", &[]);
    let abandoned = task(&scene, "$echo bad > bad", &["--continue", &first]);
    let retry = task(&scene, "$echo good > good", &["--continue", &first]);
    scene.run(&["remove", &abandoned, "--force"]).exited(0);
    let report = scene.json(&["land", &retry, "--dry-run"], 0).to_string();
    assert!(report.contains("Some have been removed"), "{report}");
}

#[test]
fn it_says_what_landed_and_a_refusal_changes_nothing() {
    let scene = obedient(REPO);
    let [first, second] =
        ["1", "2"].map(|n| isolated(&scene, &format!("echo {n} > a; echo {n} > f{n}"), &[]));
    let shown = scene.run(&["land", &first]).exited(0).stdout;
    assert!(
        shown.starts_with("modified  a\ncreated   f1\n") && shown.contains("--undo"),
        "{shown}"
    );
    scene.json(&["land", &first], 0).has(json!({"task": first, "state": "landed", "paths": []}));

    let before = sh(&scene, TREE);
    scene.json(&["land", &second], 1).has(json!({"code": "conflict", "conflicts": ["a"]}));
    let check = ["land", &second, "--check", "cat a f1 f2; touch litter; exit 3", "--", "f2"];
    let refused = scene
        .finish(&mut scene.moorline(&[&check[..1], &["--json"], &check[1..]].concat()))
        .object(1);
    assert!(
        refused.has(json!({"code": "check"})).text("output").starts_with("1\n1\n2\n"),
        "{refused}"
    );
    assert_eq!(sh(&scene, TREE), before);

    scene.json(&["land", &first, "--undo"], 0).has(json!({"state": "undone"}));
    let landed = scene.json(
        &["land", &second, "--branch", "main", "--message", "-$(it)", "--check", "test -f f2"],
        0,
    );
    assert_eq!(
        sh(&scene, "git status --porcelain; git log -1 --format='%H %s'"),
        format!("{} -$(it)\n", landed.text("commit"))
    );
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_check_cannot_write_to_the_project() {
    let scene = obedient(REPO);
    let task = isolated(&scene, "echo x > x", &[]);
    let check = format!("echo x > {}/a", scene.workspace().display());
    scene.json(&["land", &task, "--check", &check], 1).has(json!({"code": "check"}));
    assert_eq!(scene.read("a"), "one\n");
}

#[test]
fn only_an_isolated_task_that_has_settled_lands() {
    let scene = obedient(REPO);
    scene.run(&["land", &task(&scene, "$true", &[])]).complained(1, "was not isolated");
    scene.run(&["land", &scene.record("$true", &["--isolate"])]).complained(1, "has not settled");
    let task = isolated(&scene, "echo x > x", &[]);
    scene.run(&["land", &task, "--", "typo"]).complained(2, "has no typo");
    scene.run(&["land", &task, "--message", "m"]).complained(2, "--branch");
    scene.run(&["land", &task, "--undo"]).complained(1, "no landing to undo");
}

#[test]
fn the_agent_resolves_a_conflict_and_then_a_failed_check() {
    for flags in [&[][..], &["--branch", "main"]] {
        let scene = resolving("sed -i '/^[<=>]/d' a", "touch mended");
        let task = isolated(&scene, "echo task > a", &[]);
        sh(&scene, "echo user > a; git commit -qam user");
        let landed = scene
            .json(&[&["land", &task, "--resolve", "--check", "test -f mended"], flags].concat(), 0);
        assert_eq!(sh(&scene, "cat a; ls"), "user\ntask\na\nmended\n");
        assert_eq!(scene.json(&["list"], 0)["tasks"][0]["task"], landed["resolved_by"]);
        scene.json(&[&["land", &task], flags].concat(), 0).has(json!({"paths": []}));
        scene.json(&["land", &task, "--undo"], 0);
        assert_eq!(sh(&scene, "cat a; ls; git status --porcelain"), "user\na\n");
    }
}

#[test]
fn markers_that_the_agent_leaves_never_land() {
    let scene = resolving("true", "true");
    let task = isolated(&scene, "echo task > a", &[]);
    scene.write("a", "user\n");
    for flags in [&["--resolve"][..], &[]] {
        scene
            .json(&[&["land", &task], flags].concat(), 1)
            .has(json!({"code": "conflict", "conflicts": ["a"]}));
    }
    assert_eq!(
        (scene.read("a"), scene.json(&["list"], 0)["tasks"].as_array().unwrap().len()),
        ("user\n".into(), 4)
    );
}

#[test]
fn many_processes_land_at_once_and_each_task_once() {
    let scene = obedient(&format!("{REPO}; seq 20 > a; git commit -qam lines"));
    let tasks: Vec<_> =
        (1..=4).map(|n| isolated(&scene, &format!("sed -i {}s/$/t/ a", n * 4), &[])).collect();
    let land =
        |task: &String| scene.start(&mut scene.moorline(&["land", task, "--branch", "main"]));
    let landers: Vec<_> = tasks.iter().chain(&tasks).map(land).collect();
    landers.into_iter().for_each(|lander| drop(lander.finish().exited(0)));
    assert_eq!(
        sh(&scene, "git status --porcelain; git rev-list --count main; grep -c t a"),
        "6\n4\n"
    );
}

#[test]
fn a_line_written_where_the_task_cleaned_away_the_users_is_a_conflict_that_it_can_resolve() {
    let scene = resolving("echo both > a", "false");
    sh(&scene, "echo mine > a");
    let edits = isolated(&scene, "sed -i s/mine/edited/ a", &[]);
    scene.json(&["land", &edits, "--dry-run"], 0);
    let cleans = isolated(&scene, "git checkout -q .", &[]);
    let writes = task(&scene, "$echo task > a", &["--continue", &cleans]);
    scene.json(&["land", &writes], 1).has(json!({"code": "conflict", "conflicts": ["a"]}));
    assert_eq!(scene.read("a"), "mine\n");
    scene.json(&["land", &writes, "--resolve"], 0);
    assert_eq!(scene.read("a"), "both\n");
}

#[test]
fn a_named_file_lands_again_however_its_change_was_taken_out() {
    let scene = obedient(&format!("{REPO}; seq 20 | tee a > b; git add .; git commit -qm long"));
    let task = isolated(&scene, "sed -i 's/^2$/new/' a b", &[]);
    scene.json(&["land", &task], 0);
    for take_out in [
        "git restore a",
        "git restore a",
        "git restore a b",
        "git restore a; echo mine >> a",
        "echo more >> a",
    ] {
        sh(&scene, take_out);
        let told = scene.json(&["land", &task, "--dry-run"], 0).to_string();
        assert!(told.contains("name them") || told.contains(r#""path":"a""#), "{take_out}: {told}");
        scene.run(&["land", &task, "--", "a", "b"]).exited(0);
        assert_eq!(sh(&scene, "grep -c new a b"), "a:1\nb:1\n", "{take_out}");
    }
    assert_eq!(sh(&scene, "tail -n 2 a"), "mine\nmore\n");
    sh(&scene, "sed -i 's/^new$/newer/' a");
    scene.run(&["land", &task]).exited(0);
    scene.run(&["land", &task, "--", "a"]).exited(1);
    assert_eq!(sh(&scene, "sed -n 2p a"), "newer\n");
}

#[test]
fn removed_tasks_take_their_own_changes_along_and_tell_of_what_stays() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > first", &[]);
    let second = task(&scene, "$mkdir d; echo 2 | tee d/second > a", &["--continue", &first]);
    let third = task(&scene, "$mkdir e; echo 3 | tee both > e/third", &["--continue", &second]);
    let folder = super::folder(&scene, &third);
    sh(&scene, &format!("cd {folder}; echo mine | tee -a both d/mine > e/mine"));
    let before = scene.read("a");

    let told = scene.json(&["remove", &second], 0).to_string();
    assert!(told.contains(&format!("land with task {third}: a, d/second")), "{told}");
    let told = scene.json(&["remove", &third, "--force"], 0).to_string();
    assert!(told.contains(&format!("land with task {first}: both, d/mine, e/mine")), "{told}");
    sh(&scene, &format!("cd {folder}; test ! -e e/third; echo mine > later"));
    scene.json(&["land", &first], 0);
    assert_eq!(sh(&scene, "git ls-files -o"), "both\nd/mine\ne/mine\nfirst\nlater\n");
    assert_eq!(scene.read("a"), before);
}

#[test]
fn the_landing_of_a_removed_task_is_undone_through_the_one_before() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > first", &[]);
    let second = task(&scene, "$echo 2 > second", &["--continue", &first]);
    for verb in [["land", &first], ["land", &second], ["remove", &second]] {
        scene.json(&verb, 0);
    }
    for left in ["first\n", ""] {
        scene.json(&["land", &first, "--undo"], 0);
        assert_eq!(sh(&scene, "git ls-files -o"), left);
    }
}

#[test]
fn what_a_removed_task_leaves_lands_even_if_the_folder_was_put_away() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > first", &[]);
    let second = task(&scene, "$true", &["--continue", &first]);
    sh(&scene, &format!("echo mine > {}/mine", super::folder(&scene, &second)));
    scene.json(&["land", &second], 0);
    scene.json(&["land", &second, "--undo"], 0);
    scene.json(&["remove", &second, "--force"], 0);
    scene.json(&["land", &first], 0);
    assert_eq!(sh(&scene, "git ls-files -o"), "first\nmine\n");
    scene.json(&["remove", &first], 0);
}

#[test]
fn a_task_lands_after_a_removed_one_has_landed_in_part() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 | tee first > both", &[]);
    let second = task(&scene, "$echo 2 | tee second both > dropped", &["--continue", &first]);
    scene.run(&["land", &second, "--", "second", "both"]).exited(0);
    let third = task(&scene, "$echo 3 > both", &["--continue", &second]);
    for removed in [&second, &third] {
        scene.json(&["remove", removed, "--force"], 0);
    }
    scene.json(&["land", &first], 0);
    assert_eq!(sh(&scene, "git ls-files -o; cat both"), "both\nfirst\nsecond\n2\n");
    let told = scene.json(&["land", &first, "--dry-run"], 0).to_string();
    assert!(told.contains("landed already"), "{told}");
    let told = scene.run(&["land", &first, "--json", "--", "a"]).object(0).to_string();
    assert!(told.contains("changed nothing there"), "{told}");
}

#[test]
fn removing_a_task_says_nothing_of_a_change_that_has_landed_under_a_later_one() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 >> a", &[]);
    let second = task(&scene, "$echo 2 >> a", &["--continue", &first]);
    scene.json(&["land", &second], 0);
    assert_eq!(scene.json(&["remove", &first], 0).get("notices"), None);
}

#[test]
fn uncommitted_work_is_still_guarded_once_the_task_that_discarded_it_is_removed() {
    for flags in [&[][..], &["--isolate"]] {
        let scene =
            obedient(&format!("{REPO}; seq 20 > a; git commit -qam long; sed -i '2s/$/ mine/' a"));
        let first = isolated(&scene, "git restore a; sed -i '2s/$/ agent/' a", &[]);
        let second = task(&scene, "$echo 2 > second", &[&["--continue", &*first], flags].concat());
        scene.json(&["remove", &first, "--force"], 0);
        scene.json(&["land", &second], 1).has(json!({"code": "conflict", "conflicts": ["a"]}));
        assert_eq!(sh(&scene, "sed -n 2p a"), "2 mine\n");
    }
}

#[test]
fn a_landing_names_the_changes_that_a_removed_task_has_left() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > first", &[]);
    let second = task(&scene, "$echo 2 > second", &["--continue", &first]);
    scene.json(&["land", &second, "--branch", "x"], 0);
    scene.json(&["remove", &second, "--force"], 0);
    let told = scene.json(&["land", &first], 0).to_string();
    assert!(told.contains("has been removed: second."), "{told}");
}

#[test]
fn a_task_lands_after_its_resolver_is_removed() {
    let scene = resolving("echo both > a", "false");
    let first = isolated(&scene, "echo task > a", &[]);
    sh(&scene, "echo mine > a; git commit -qam mine");
    let resolver = scene.json(&["land", &first, "--resolve"], 0).text("resolved_by");
    scene.json(&["remove", &resolver], 0);
    scene.json(&["land", &first, "--undo"], 0);
    assert_eq!(scene.read("a"), "mine\n");
    scene.json(&["land", &first], 0);
    assert_eq!(scene.read("a"), "both\n");
}

#[test]
fn a_resolver_cannot_throw_uncommitted_work_away_and_another_starts_once_it_is_removed() {
    let scene = resolving("git restore a; sed -i '2s/$/ agent/' a", "false");
    sh(&scene, "seq 20 > a; git commit -qam long");
    let first = isolated(&scene, "sed -i '2s/$/ agent/' a", &[]);
    sh(&scene, "sed -i '2s/$/ mine/; 10s/$/ mine/' a");
    let others = || {
        let listed = scene.json(&["list"], 0)["tasks"].as_array().unwrap().clone();
        Vec::from_iter(listed.iter().map(|row| row.text("task")).filter(|task| *task != first))
    };
    for _ in 0..2 {
        scene.json(&["land", &first, "--resolve"], 1).has(json!({"code": "conflict"}));
        assert_eq!(sh(&scene, "grep -c mine a"), "2\n");
        assert_eq!(others().len(), 3);
        for resolver in others() {
            scene.json(&["wait", &resolver], 0);
            scene.json(&["remove", &resolver, "--force"], 0);
        }
    }
}
