//! What a task's own git commands must not take from the user, and what of the user's must not reach a commit.

use super::*;

const DIRTY: &str = "sed -i '3a unsaved' a; echo draft > notes; rm b";

fn files() -> LandOptions {
    LandOptions::new()
}

#[test]
fn uncommitted_work_that_the_task_cleans_away_stays() {
    for cleaning in
        ["git stash -uq", "git checkout -q .; git clean -fdq", "git reset -q --hard; rm notes"]
    {
        for options in [files(), files().branch("main")] {
            let machine = Machine::new(&format!("{REPO}; {DIRTY}"));
            let checkout = machine.task("t", &format!("{cleaning}; sed -i 20s/$/t/ a"));
            let landed = land(&checkout, options).unwrap();
            assert!(landed.warnings[0].ends_with("stays: a, b, notes"), "{landed:?}");
            assert_eq!(
                machine.sh("grep '[tu]' a; cat notes; ls"),
                "unsaved\n20t\ndraft\na\nnotes\n"
            );
            assert_eq!(machine.sh("git show main:a | grep -c unsaved || true"), "0\n");
        }
    }
}

#[test]
fn uncommitted_work_can_be_edited_moved_and_by_name_deleted() {
    let machine = Machine::new(&format!("{REPO}; {DIRTY}; echo x > scrap"));
    let checkout = machine.task("t", "sed -i s/unsaved/better/ a; mv notes moved; rm scrap");
    land(&checkout, files().paths(["scrap"])).unwrap();
    let warnings = land(&checkout, files()).unwrap().warnings;
    assert!(
        warnings.len() == 1 && warnings[0].ends_with("not been committed in: a"),
        "{warnings:?}"
    );
    assert_eq!(machine.sh("grep '[a-z]' a moved; ls"), "a:better\nmoved:draft\na\nmoved\n");
}

#[test]
fn a_resolver_that_resets_its_folder_reverts_no_commit_of_the_users() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "sed -i 1s/$/t/ a");
    machine.sh("sed -i 1s/$/u/ a; echo later >> b; echo c > c; git add .; git commit -qm two");
    checkout.plan("t", &files()).unwrap().hand_back("resolver").unwrap();
    machine.inside(&checkout, "git checkout -q .; git clean -fdq; sed -i 1s/$/tu/ a");
    land(&checkout, files()).unwrap();
    assert_eq!(machine.sh("head -1 a; cat b c"), "1tu\nb\nlater\nc\n");
}

#[test]
fn a_conflict_that_holds_uncommitted_work_is_not_for_an_agent_to_commit() {
    let machine = Machine::new(&format!("{REPO}; sed -i '3a unsaved' a"));
    let checkout = machine.task("t", "sed -i 5s/$/t/ a");
    assert_eq!(kept_off_a_branch(&checkout, files()), ["a"]);
    machine.sh("git commit -qam two");
    land(&checkout, files().branch("main")).unwrap();
}

#[test]
fn a_fork_of_an_unresolved_merge_lands_no_marker_and_no_version_set_aside() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "sed -i 1s/$/t/ a; printf 't\\0' > b");
    machine.sh("sed -i 1s/$/u/ a; printf 'u\\0' > b");
    checkout.plan("t", &files()).unwrap().hand_back("resolver").unwrap();
    let origin = |task| Origin::new(machine.project()).fork(&checkout, task);
    refused(machine.checkouts.create("early", origin("t")), "fork task resolver");
    let fork = machine.task_from(origin("resolver"), "fork", "true");
    assert_eq!(conflicts(land(&fork, files())), ["a", "b"]);
    machine.inside(&fork, "echo both > a; cd .moorline-conflicts; mv b b.old");
    land(&fork, files()).unwrap();
    assert_eq!(machine.sh("cat a; ls -A"), "both\n.git\na\nb\n");
}

#[test]
fn a_copied_secret_is_not_committed_once_nothing_ignores_it() {
    let machine = Machine::new(&format!(
        r"{REPO}; printf '.env\nkeys/\n' > .gitignore; printf ' ./.env\rkeys\\one\r' > .worktreeinclude
        git add .; git commit -qm two; mkdir keys; echo secret | tee .env keys/one"
    ));
    let checkout = machine.task(
        "t",
        "cat .env keys/one; echo '!.env' > .gitignore; ! git status --porcelain | grep keys",
    );
    land(&checkout, files().branch("new")).unwrap();
    assert_eq!(machine.sh("git diff --name-only main new"), ".gitignore\n");
    assert_eq!(machine.inside(&checkout, "cat .env keys/one"), "secret\nsecret\n");
}

#[test]
fn work_on_another_branch_or_in_the_stash_counts_as_unlanded() {
    let machine = Machine::new(&format!(
        "{REPO}; git checkout -qb mine; git commit -qm m --allow-empty; git checkout -q main"
    ));
    let script = "git checkout -qb side; echo s > s; git add s; git commit -qm s; git checkout -q main; echo t > b";
    let checkout = machine.task("t", script);
    assert!(land(&checkout, files()).unwrap().warnings[0].contains("in: side."));
    assert!(checkout.has_unlanded("t").unwrap() && !checkout.top().exists());
    machine.inside(&checkout, "git merge -q side");
    land(&checkout, files()).unwrap();
    assert!(!checkout.has_unlanded("t").unwrap());
    machine.inside(&checkout, "echo more >> s; git stash -q -- s");
    assert!(checkout.has_unlanded("t").unwrap());
}

#[test]
fn what_a_later_set_up_makes_anew_does_not_land() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "true");
    for run in ["1", "2"] {
        let stay = checkout.enter().unwrap();
        machine.sh_in(stay.folder(), &format!("echo {run} > stamp"));
        stay.mark_set_up().unwrap();
        machine.sh_in(stay.folder(), &format!("echo {run} > b"));
        drop(stay);
        assert_eq!(land(&checkout, files()).unwrap().paths.len(), 1);
    }
}

#[test]
fn a_folders_mode_does_not_land_and_an_edit_during_the_check_is_told() {
    let machine = Machine::new(&format!("{REPO}; mkdir -m 755 d; echo d > d/d"));
    let plan = machine.task("t", "chmod 700 d; echo t > b").plan("t", &files()).unwrap();
    drop(plan.trial().unwrap());
    machine.sh("echo typed >> a");
    assert!(plan.commit().unwrap().warnings[0].ends_with("did not see that: a"));
    assert_eq!(machine.sh("stat -c %a d"), "755\n");
}

#[test]
fn a_repository_with_a_sparse_index_takes_a_landing() {
    let machine = Machine::new(&format!(
        "{REPO}; mkdir in out; echo i > in/i; echo o > out/o; git add .; git commit -qm two
        git sparse-checkout set --sparse-index in"
    ));
    let checkout = machine.task("t", "sed -i 1s/$/t/ a; echo t > in/i");
    machine.sh("sed -i 20s/$/u/ a");
    land(&checkout, files()).unwrap();
    assert_eq!(machine.sh("grep '[tu]' a; cat in/i"), "1t\n20u\nt\n");
}

#[test]
fn an_edit_in_the_place_of_dropped_work_is_a_conflict() {
    for (users, tasks) in [
        ("seq 500 540 >> a", "git checkout -q .; echo task >> a"),
        ("echo mine >> a", "git stash -q; echo task >> a"),
        ("sed -i 10s/$/u/ a", "git checkout -q .; sed -i 11s/$/t/ a"),
        ("echo mine > n", "git stash -uq; echo task > n"),
    ] {
        let machine = Machine::new(&format!("{REPO}; {users}"));
        assert_eq!(conflicts(land(&machine.task("t", tasks), files())).len(), 1, "{users}");
    }
}

#[test]
fn an_uncommitted_rename_or_mode_outlasts_the_tasks_reset() {
    let machine =
        Machine::new(&format!("{REPO}; git mv a moved; sed -i 1s/$/u/ moved; chmod +x b"));
    land(&machine.task("t", "git reset -q --hard; sed -i 20s/$/t/ a"), files()).unwrap();
    assert_eq!(machine.sh("ls; grep '[tu]' moved; test -x b"), "b\nmoved\n1u\n20t\n");
}

#[test]
fn a_later_tasks_stash_takes_back_nothing_that_has_landed() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "echo t > b; echo n > n");
    land(&checkout, files()).unwrap();
    checkout.join("later").unwrap();
    machine.inside(&checkout, "git stash -uq; echo l > l");
    checkout.land("later", &files()).unwrap();
    assert_eq!(machine.sh("cat b n l"), "t\nn\nl\n");
}

#[test]
fn an_untracked_file_that_the_task_renamed_is_not_for_an_agent_to_commit() {
    let machine = Machine::new(&format!("{REPO}; echo mine > notes"));
    assert_eq!(kept_off_a_branch(&machine.task("t", "mv notes moved"), files()), ["moved"]);
}

#[test]
fn after_a_cleaning_even_one_line_written_in_the_place_of_the_users_is_a_conflict() {
    for (users, tasks) in [
        ("echo mine >> a", "git checkout -q .; echo task >> a"),
        ("echo mine > n", "git clean -fdq; echo task > n"),
        (r"printf 'mine\0' > n", r"git clean -fdq; printf 'task\0' > n"),
        (r"printf 'mine\0' > b", r"git restore b; printf 'task\0' > b"),
    ] {
        let machine = Machine::new(&format!("{REPO}; {users}"));
        let landed = land(&machine.task("t", tasks), files().after_cleaning(true));
        assert_eq!(conflicts(landed).len(), 1, "{users}");
    }
}

#[test]
fn a_commit_left_on_no_branch_counts_as_unlanded() {
    let machine = Machine::new(REPO);
    let leave =
        "git checkout -q --detach; echo s > s; git add s; git commit -qm s; git checkout -q main";
    let checkout =
        machine.task("t", &format!("git checkout -q --detach; git checkout -q main; {leave}"));
    let warnings = land(&checkout, files()).unwrap().warnings;
    assert!(checkout.has_unlanded("t").unwrap());
    let left =
        machine.inside(&checkout, "git rev-parse --short=12 HEAD@{1}; git merge -q HEAD@{1}");
    assert!(warnings[0].contains(&format!("in: commit {}.", left.trim())), "{warnings:?}");
    land(&checkout, files()).unwrap();
    assert!(!checkout.has_unlanded("t").unwrap());
}

#[test]
fn unstaged_work_outlasts_a_restore_to_what_was_staged() {
    for options in [files(), files().branch("main")] {
        let machine =
            Machine::new(&format!("{REPO}; sed -i 3s/$/u/ a; git add a; sed -i 7s/$/u/ a"));
        land(&machine.task("t", "git restore a; sed -i 20s/$/t/ a"), options).unwrap();
        assert_eq!(machine.sh("grep '[tu]' a"), "3u\n7u\n20t\n");
        assert_eq!(machine.sh("git show main:a | grep -c u || true"), "0\n");
    }
    let machine = Machine::new(&format!("{REPO}; seq 9 > n; git add n; echo later >> n"));
    let checkout = machine.task("t", "git restore n");
    assert_eq!(conflicts(land(&checkout, files().after_cleaning(true))), ["n"]);
    assert_eq!(kept_off_a_branch(&checkout, files().after_cleaning(true)), ["n"]);
}

#[test]
fn a_cleaning_takes_nothing_from_a_project_with_no_commit_and_a_deletion_does() {
    for start in ["true", "git init -q"] {
        let machine = Machine::new(&format!("{start}; echo a > a; echo b > b"));
        let checkout = machine.task("t", "git clean -fdq; echo n > n");
        land(&checkout, files().after_cleaning(true)).unwrap();
        assert_eq!(machine.sh("cat a b n"), "a\nb\nn\n");
        machine.task("u", "rm a").land("u", &files()).unwrap();
        assert_eq!(machine.sh("ls"), "b\nn\n");
    }
}

#[test]
fn an_edit_of_the_users_line_is_one_after_a_cleaning_too_and_is_not_committed() {
    let machine = Machine::new(&format!("{REPO}; sed -i '5s/$/ = the secret tipo/' a"));
    let checkout = machine.task("t", "git checkout -q b; sed -i s/tipo/typo/ a");
    assert_eq!(kept_off_a_branch(&checkout, files().after_cleaning(true)), ["a"]);
    land(&checkout, files().after_cleaning(true)).unwrap();
    assert_eq!(machine.sh("grep secret a"), "5 = the secret typo\n");
}

#[test]
fn uncommitted_work_that_was_moved_or_copied_is_committed_only_by_name() {
    let machine = Machine::new(&format!("{REPO}; seq 31 33 >> a; echo mine > notes"));
    let checkout =
        machine.task("t", "git checkout -q a; seq 31 33 >> b; cp notes copy; cp a tracked-copy");
    assert_eq!(kept_off_a_branch(&checkout, files()), ["b", "copy"]);
    land(&checkout, files().branch("new").paths(["copy", "tracked-copy"])).unwrap();
    assert_eq!(machine.sh("git show new:copy"), "mine\n");
}

#[test]
fn a_deletion_that_was_held_back_can_be_landed_by_name_and_a_dirty_files_is_a_conflict() {
    let machine = Machine::new(&format!("{REPO}; echo mine > notes"));
    let checkout = machine.task("t", "rm notes; echo t > b");
    land(&checkout, files()).unwrap();
    assert_eq!(machine.sh("ls"), "a\nb\nnotes\n");
    land(&checkout, files().paths(["notes"])).unwrap();
    assert_eq!(machine.sh("ls"), "a\nb\n");
    assert_eq!(conflicts(machine.task("u", "rm b").land("u", &files())), ["b"]);
}

#[test]
fn a_commit_that_only_a_tag_keeps_counts_as_unlanded() {
    let machine = Machine::new(&format!("{REPO}; git tag -a users -m users"));
    let script =
        "echo t > b; git commit -qam t; git tag -a keep -m keep; git reset -q --hard HEAD~1";
    assert!(land(&machine.task("t", script), files()).unwrap().warnings[0].contains("in: keep."));
}

#[test]
fn a_task_can_read_the_contents_that_git_lfs_has() {
    let object = ".git/lfs/objects/ab/cd/abcd";
    let machine =
        Machine::new(&format!("{REPO}; mkdir -p $(dirname {object}); echo large > {object}"));
    assert_eq!(machine.inside(&machine.task("t", "true"), &format!("cat {object}")), "large\n");
}

#[test]
fn only_a_file_of_git_lfss_that_is_as_committed_can_be_deleted() {
    let machine = Machine::new(&format!(
        r"{REPO}; echo '*.psd filter=lfs' > .gitattributes
        printf 'oid sha256:%s\n' $(printf 'art\0' | sha256sum | cut -c-64) | tee clean.psd edited.psd
        git add .; git commit -qm two; printf 'art\0' > clean.psd; printf 'more\0' | tee edited.psd; printf 'new\0' > new.psd"
    ));
    assert_eq!(conflicts(land(&machine.task("t", "rm edited.psd"), files())), ["edited.psd"]);
    machine.task("u", "rm clean.psd new.psd").land("u", &files()).unwrap();
    assert_eq!(machine.sh("ls *.psd"), "edited.psd\nnew.psd\n");
}

#[test]
fn uncommitted_work_is_not_committed_by_a_move_within_its_file_or_with_an_edit() {
    let work = "seq -f 'the fee of order %g is due' 4";
    for (users, tasks, holder) in [
        (
            format!("{work} >> a"),
            format!("git checkout -q a; {work} | cat - a > new; mv new a"),
            "a",
        ),
        (format!("{work} > fees"), "sed s/fee/charge/ fees > charges; rm fees".into(), "charges"),
    ] {
        let machine = Machine::new(&format!("{REPO}; {users}"));
        assert_eq!(kept_off_a_branch(&machine.task("t", &tasks), files()), [holder]);
    }
}

#[test]
fn a_resolver_that_cleans_can_still_resolve() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "sed -i 1s/.*/task/ a");
    machine.sh("sed -i 1s/.*/user/ a; git commit -qam two");
    checkout.plan("t", &files()).unwrap().hand_back("resolver").unwrap();
    machine.inside(&checkout, "git checkout -q a; sed -i 1s/.*/both/ a");
    land(&checkout, files().after_cleaning(true)).unwrap();
    assert_eq!(machine.sh("head -1 a"), "both\n");
}

#[test]
fn a_landing_says_whose_side_a_resolver_has_left_out() {
    let only = |line: &str| format!("sed -i '/^<<<<<<</,/^>>>>>>>/c {line}' a");
    let users_lines =
        "resolving the merge has changed or left out lines that had not been committed in: a";
    let tasks_changes = "resolving the merge has taken out all of the task's own changes to: a";
    let most_elsewhere = "sed -i '1s/.*/user/; 15a one\\ntwo\\nthree' a";
    for (users, resolving, told) in [
        ("sed -i 1s/.*/user/ a", only(r"task\nuser "), None),
        ("sed -i 1s/.*/user/ a", only(r"task\n  user"), Some(users_lines)),
        ("sed -i 1s/.*/user/ a", only("task and user"), Some(users_lines)),
        // The same words, a line that the file has elsewhere too, and one with no words.
        ("sed -i '1s/.*/a - b/' a", only(r"task\nb - a"), Some(users_lines)),
        ("sed -i 1s/.*/9/ a", only("task"), Some(users_lines)),
        ("sed -i '1s/.*/});/' a", only("task"), Some(users_lines)),
        ("sed -i 1s/.*/user/ a", only(r"user\n# resolved"), Some(tasks_changes)),
        ("sed -i 1s/.*/user/ a", only("task"), Some(users_lines)),
        (most_elsewhere, only("task"), Some(users_lines)),
        (
            "sed -i 1s/.*/user/ a",
            "git checkout -q .; sed -i 1s/.*/task/ a".into(),
            Some(users_lines),
        ),
        ("sed -i 1s/.*/user/ a; git commit -qam two", only("task"), None),
        ("sed -i 1s/.*/user/ a", only("user"), Some(tasks_changes)),
        ("sed -i 1s/.*/user/ a", "git checkout -q .".into(), Some(tasks_changes)),
    ] {
        let machine = Machine::new(REPO);
        let checkout = machine.task("t", "sed -i 1s/.*/task/ a");
        machine.sh(users);
        checkout.plan("t", &files()).unwrap().hand_back("resolver").unwrap();
        machine.inside(&checkout, &resolving);
        let warnings = land(&checkout, files()).unwrap().warnings;
        assert_eq!(warnings.last().map(String::as_str), told, "{users}; {resolving}");
    }
}
