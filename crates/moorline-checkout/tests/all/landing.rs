//! Landing, in files and on branches.

use super::*;

fn on(branch: &str) -> LandOptions {
    LandOptions::new().branch(branch).message("landed")
}

#[test]
fn changes_land_once_beside_the_users_and_can_be_undone() {
    let machine = Machine::new(&format!(
        "{REPO}; mkdir empty old; echo o > old/o; git add old; git commit -qm two"
    ));
    let checkout = machine
        .task("t", "sed -i 1s/$/t/ a; rm -r old; mkdir -m 700 new; echo n | tee new/n empty/e");
    machine.sh("sed -i 20s/$/u/ a");
    let state = || machine.sh(&format!("{TREE}; cksum .git/index .git/HEAD; git for-each-ref"));
    let before = state();
    assert_eq!(land(&checkout, LandOptions::new().dry_run(true)).unwrap().paths.len(), 4);
    assert_eq!(state(), before);

    land(&checkout, LandOptions::new()).unwrap();
    assert_eq!(machine.sh("grep '[tu]' a; ls; stat -c %a new"), "1t\n20u\na\nb\nempty\nnew\n700\n");
    assert!(!checkout.top().exists() && !checkout.has_unlanded("t").unwrap());
    machine.sh("sed -i 1s/t/mine/ a");
    assert_eq!(land(&checkout, LandOptions::new()).unwrap().paths, []);
    assert_eq!(conflicts(checkout.undo("t", false)), ["a"]);

    machine.sh("sed -i 1s/mine/t/ a");
    checkout.undo("t", false).unwrap();
    assert_eq!(state(), before);
    refused(checkout.undo("t", false), "no landing to undo");
    assert_eq!(land(&checkout, LandOptions::new()).unwrap().paths.len(), 4);
}

#[test]
fn a_later_task_lands_only_what_is_new_and_an_earlier_one_reverts_nothing() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "echo one > b");
    land(&checkout, LandOptions::new()).unwrap();
    checkout.join("later").unwrap();
    machine.inside(&checkout, "echo two > b");
    let fork = machine.task_from(
        Origin::new(machine.project()).fork(&checkout, "t"),
        "fork",
        "grep one b; echo f > f",
    );
    checkout.land("later", &LandOptions::new()).unwrap();
    land(&checkout, LandOptions::new()).unwrap();
    land(&fork, LandOptions::new()).unwrap();
    assert_eq!(machine.sh("cat b f"), "two\nf\n");
    refused(checkout.undo("t", false), "task later has landed since");
}

#[test]
fn an_ignored_file_of_the_users_is_never_overwritten() {
    let machine = Machine::new(&format!(
        "{REPO}; printf '.env\nout/\n' > .gitignore; echo secret > .env; mkdir out; echo u > out/u"
    ));
    let checkout =
        machine.task("t", "echo mine > .env; mkdir out; echo t > out/t; git add -f .env out");
    assert_eq!(conflicts(land(&checkout, LandOptions::new())), [".env"]);
    land(&checkout, LandOptions::new().paths(["out"])).unwrap();
    assert_eq!(machine.sh("cat .env out/*"), "secret\nt\nu\n");
    refused(land(&checkout, LandOptions::new().paths(["typo"])), "has no typo");
}

#[test]
fn a_commit_has_none_of_the_users_uncommitted_work_and_runs_no_hook() {
    let machine = Machine::new(&format!(
        "{REPO}; sed -i 20s/$/u/ a; echo u > untracked
        for hook in pre-commit post-commit reference-transaction; do
            printf '#!/bin/sh\ntouch ../ran' > .git/hooks/$hook; chmod +x .git/hooks/$hook; done"
    ));
    let checkout = machine.task("t", "sed -i 1s/$/t/ a; rm b; mkdir b; echo x > b/x");
    let files = machine.sh(TREE);
    let commit = land(&checkout, on("x/y")).unwrap().commit.unwrap();
    assert_eq!(
        machine.sh("git show x/y:a | grep '[tu]'; git ls-tree -r --name-only x/y; git fsck --no-dangling; ls .."),
        "1t\na\nb/x\nfolders\nproject\nstore\n"
    );
    assert_eq!(
        machine.sh("git log --format='%H %an %s' main..x/y"),
        format!("{commit} T landed\n")
    );
    assert_eq!(
        (machine.sh(TREE), land(&checkout, on("x/y")).unwrap().commit),
        (files, Some(commit))
    );
    checkout.undo("t", false).unwrap();
    assert_eq!(machine.sh("git branch"), "* main\n");

    let other = machine.task("other", "echo t >> untracked");
    assert_eq!(kept_off_a_branch(&other, LandOptions::new()), ["untracked"]);
    refused(land(&other, on("a..b")), "cannot be the name");
    refused(land(&other, on("main/x")), "beside refs/heads/main");
}

#[test]
fn a_branch_that_is_checked_out_moves_with_its_files_and_index_or_not_at_all() {
    for place in [".", "../linked"] {
        let machine = Machine::new(&format!("{REPO}; git worktree add -qb side ../linked"));
        let branch = if place == "." { "main" } else { "side" };
        let there = |script: &str| machine.sh(&format!("cd {place}; {script}"));
        let checkout = machine.task("t", "sed -i 1s/$/t/ a; echo n > n");
        there("sed -i 10s/$/staged/ a; git add a; sed -i 1s/$/clash/ a");
        let state = || there(&format!("{TREE}; git ls-files -s; git for-each-ref"));
        assert_eq!(conflicts(land(&checkout, on(branch))), ["a"]);

        there("sed -i '1s/clash//; 20s/$/loose/' a; touch $(git rev-parse --git-path index.lock)");
        let before = state();
        refused(land(&checkout, on(branch)), "is git running?");
        assert_eq!(state(), before);
        there("rm $(git rev-parse --git-path index.lock)");

        land(&checkout, on(branch)).unwrap();
        let added = "git status --porcelain; for d in HEAD~..HEAD --cached ''; do git diff $d | grep '^+[0-9n]' | xargs; done";
        assert_eq!(there(added), "MM a\n+1t +n\n+10staged\n+20loose\n");
        checkout.undo("t", false).unwrap();
        assert_eq!(state(), before);
    }
}

#[test]
fn a_branch_that_moves_after_the_plan_is_not_overwritten() {
    let machine = Machine::new(&format!("{REPO}; git branch x"));
    let checkout = machine.task("t", "echo t > t");
    let plan = checkout.plan("t", &on("x")).unwrap();
    machine.sh("git commit -qm theirs --allow-empty; git branch -f x");
    assert!(matches!(plan.commit(), Err(CheckoutError::Stale)));
    land(&checkout, on("x")).unwrap();
    assert_eq!(machine.sh("git log --format=%s x"), "landed\ntheirs\none\n");
    machine.sh("git branch -f x $(git commit-tree -p x -m more x^{tree})");
    refused(checkout.undo("t", false), "git revert");
}

#[test]
fn a_trial_holds_exactly_what_would_be_committed() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "echo t >> a");
    machine
        .sh("echo c > c; git add c; git commit -qm c; git branch x; echo dirty >> b; echo u > u");
    let plan = checkout.plan("t", &on("x")).unwrap();
    let trial = plan.trial().unwrap();
    let (folder, checked) = (
        trial.stay().folder().to_owned(),
        machine.sh_in(trial.stay().folder(), "git add -A; git write-tree; touch litter"),
    );
    drop(trial);
    plan.commit().unwrap();
    assert_eq!(machine.sh("git rev-parse x^{tree}"), checked);
    assert!(!folder.exists());
}

#[test]
fn line_endings_that_git_converts_are_no_conflict_and_stay_as_the_user_has_them() {
    let machine =
        Machine::new(&format!("{REPO}; git config core.autocrlf true; rm a; git checkout -q a"));
    let checkout = machine.task("t", r"sed -i 's/\r//; 1s/$/t/' a");
    machine.sh(r"sed -i '20s/\r/u\r/' a");
    land(&checkout, on("x")).unwrap();
    land(&checkout, LandOptions::new()).unwrap();
    assert_eq!(
        machine.sh("git diff --numstat main x; grep -c '\r' a; grep '[tu]' a"),
        "1\t1\ta\n20\n1t\r\n20u\r\n"
    );
}

#[test]
fn conflicts_are_handed_back_and_land_only_once_they_are_resolved() {
    for options in [LandOptions::new(), on("main")] {
        let machine =
            Machine::new(&format!(r"{REPO}; printf '\0' > bin; git add .; git commit -qm bin"));
        let checkout = machine.task("t", r"sed -i 1s/$/t/ a; printf '\0t' > bin; rm b");
        machine.sh(r"sed -i 1s/$/u/ a; printf '\0u' > bin; echo u >> b; echo u > u; git add .; git commit -qm user");
        let handed = checkout.plan("t", &options).unwrap().hand_back("resolver").unwrap();
        assert_eq!(handed, ["a", "b", "bin"].map(PathBuf::from));
        let seen =
            machine.inside(&checkout, r"head -5 a; cat u bin .moorline-conflicts/bin | tr -d '\0'");
        assert_eq!(seen, "<<<<<<< destination\n1u\n=======\n1t\n>>>>>>> task\nu\nut");
        machine.inside(&checkout, "sed -i '/^[<=>]/d' a");
        assert_eq!(conflicts(land(&checkout, options.clone())), ["b", "bin"]);
        machine.inside(&checkout, "mv .moorline-conflicts/bin bin; rm -r .moorline-conflicts");
        assert_eq!(land(&checkout, options).unwrap().paths.len(), 2);
        assert_eq!(machine.sh("head -2 a; ls -A"), "1u\n1t\n.git\na\nb\nbin\nu\n");
    }
}

#[test]
fn many_landers_at_once_land_each_task_once() {
    let machine = Machine::new(REPO);
    let tasks: Vec<_> = (1..=6)
        .map(|n| machine.task(&n.to_string(), &format!("sed -i {}s/$/t/ a", n * 3)))
        .collect();
    std::thread::scope(|scope| {
        for checkout in tasks.iter().chain(&tasks) {
            scope.spawn(|| land(checkout, on("main")).unwrap());
        }
    });
    assert_eq!(
        machine.sh("git status --porcelain; git rev-list --count main; grep -c t a"),
        "7\n6\n"
    );
}

#[test]
fn a_link_in_the_place_of_a_file_does_not_follow_its_rename() {
    let (rename, replace) = ("mv a moved", "rm a; ln -s b a");
    for (users, tasks) in [(rename, replace), (replace, rename)] {
        let machine = Machine::new(REPO);
        let checkout = machine.task("t", tasks);
        machine.sh(users);
        assert_eq!(conflicts(land(&checkout, LandOptions::new())).len(), 1, "{users}");
    }
}
