use moorline_checkpoint::RewindOptions;

use crate::{Machine, REPO, picture};

const STATE: &str = "cat $(git rev-parse --git-dir)/HEAD; git for-each-ref; git ls-files -s; git status --porcelain";

fn round_trip(machine: &Machine, script: &str) {
    let before = machine.sh(STATE);
    machine.turn(1, script);
    let after = machine.sh(STATE);
    assert_ne!(before, after);
    machine.rewind(1);
    assert_eq!(machine.sh(STATE), before);
    machine.undo();
    assert_eq!(machine.sh(STATE), after);
}

#[test]
fn head_the_branch_and_the_index_go_back_and_forth() {
    for script in [
        "echo two > a; git commit -qam two",
        "git checkout -qb feature; echo two > a; git commit -qam two",
        "git checkout -q --detach; git commit -qm two",
        "git reset -q --hard",
        "git branch -m renamed",
    ] {
        round_trip(
            &Machine::new(&format!("{REPO}; echo staged > b; git add b; echo more >> b")),
            script,
        );
    }
    round_trip(&Machine::new("git init -q"), "echo 1 > a; git add a; git commit -qm first");
}

#[test]
fn it_works_in_a_linked_worktree_and_in_a_subfolder() {
    let script = "echo two > a; git add a; git commit -qm two";
    let linked =
        Machine::new(&format!("mkdir ../main; cd ../main; {REPO}; git worktree add -q ../work"));
    round_trip(&linked, script);
    for inside in ["true", "mkdir .git"] {
        let setup = format!("{inside}; cd ..; echo store > .gitignore; {REPO}");
        round_trip(&Machine::new(&setup), script);
    }
}

#[test]
fn undo_brings_back_commits_that_git_has_pruned() {
    let machine = Machine::new(REPO);
    machine.turn(1, "echo two > a; git commit -qam two");
    machine.rewind(1);
    machine.sh(PRUNE);
    machine.undo();
    assert_eq!(
        machine.sh("git fsck 2>&1; git log --format=%s; git status --porcelain"),
        "two\none\n"
    );
}

const PRUNE: &str = "git reflog expire --expire=now --all; git gc -q --prune=now";

#[test]
fn what_was_only_staged_comes_back_after_git_has_pruned_it() {
    let machine = Machine::new(REPO);
    machine.turn(1, "echo agent > a; git add a");
    machine.sh("echo mine > a; git add a; echo agent > a");
    machine.force();
    machine.sh(PRUNE);
    machine.undo();
    assert_eq!(machine.sh("git show :a; cat a"), "mine\nagent\n");

    let machine = Machine::new(&format!("{REPO}; echo mine > a; git add a"));
    machine.turn(1, &format!("echo agent > a; git add a; {PRUNE}"));
    assert!(!machine.rewind(1).incomplete);
    assert_eq!(machine.sh("git show :a"), "mine\n");
}

#[test]
fn a_redo_brings_back_the_commits_that_a_forced_undo_dropped() {
    let machine = Machine::new(REPO);
    machine.turn(1, "echo two > a; git commit -qam two");
    machine.rewind(1);
    machine.sh("git commit -q --allow-empty -m mine");
    machine.timeline.undo(RewindOptions::new().force(true)).unwrap();
    machine.sh(PRUNE);
    machine.timeline.redo(RewindOptions::new()).unwrap();
    assert_eq!(machine.sh("git log --format=%s"), "mine\none\n");
}

#[test]
fn a_rewind_to_what_git_has_pruned_is_incomplete_and_breaks_nothing() {
    for (setup, script) in [
        ("true", "git commit -q --amend -m amended"),
        ("echo staged > a; git add a; echo more >> a", "git add a"),
    ] {
        let machine = Machine::new(&format!("{REPO}; {setup}"));
        machine.turn(1, &format!("{script}; {PRUNE}"));
        let (before, report) = (machine.sh(STATE), machine.rewind(1));
        assert!(report.incomplete && report.notes[0].contains("pruned"), "{report:?}");
        assert_eq!(machine.sh(STATE), before);
    }
}

#[test]
fn a_branch_that_someone_moved_is_a_conflict_but_a_refreshed_index_is_not() {
    let machine = Machine::new(REPO);
    machine.turn(1, "echo two > a; git commit -qam two");
    machine.sh("touch a; git status; git commit -q --allow-empty -m mine");
    assert_eq!(machine.conflicts(), ["git refs/heads/main"]);
    machine.force();
    machine.undo();
    assert_eq!(machine.sh("git log --format=%s"), "mine\ntwo\none\n");
}

#[test]
fn a_commit_by_the_user_stays_when_the_agent_made_none() {
    let machine = Machine::new(REPO);
    machine.turn(1, "echo two > a; git status");
    machine.sh("git commit -qam mine");
    assert_eq!(machine.rewind(1).git, [""; 0]);
    assert_eq!(machine.sh("git log --format=%s; cat a"), "mine\none\none\n");
}

#[test]
fn a_checkpoint_writes_nothing_to_the_repository() {
    let machine = Machine::new(&format!("{REPO}; git gc -q"));
    let before = picture(&machine.folder.join(".git"));
    machine.round_trip("echo two > a; echo new > b");
    assert_eq!(picture(&machine.folder.join(".git")), before);
}

#[test]
fn a_first_snapshot_borrows_packs_that_outlive_git() {
    let machine = Machine::new(
        "git init -q; for n in $(seq 50); do echo $n > f$n; done; sleep 0.03; git add .; git commit -qm one; git gc -q; echo x > f1",
    );
    assert_eq!(machine.store().snapshot(&machine.folder).unwrap().hashed, 1);
    let before = machine.picture();
    let record = machine.turn(1, "rm -rf .git f*");
    assert!(record.notes[0].contains("repository was gone"), "{record:?}");
    machine.rewind(1);
    assert_eq!(machine.picture(), before);
    machine.undo();
    machine.store().collect().unwrap();
    machine.rewind(1);
    assert_eq!(machine.picture(), before);
}

#[test]
fn a_repository_that_cannot_be_read_is_reported_and_the_files_still_come_back() {
    let machine = Machine::new(&format!("{REPO}; echo '[broken' >> .git/config"));
    machine.round_trip("echo two > a");
    assert!(machine.rewind(1).notes[0].contains("cannot be read"));
}

#[test]
fn the_status_names_the_branch_and_what_is_not_committed() {
    let status = |setup: &str| {
        let machine = Machine::new(setup);
        let status = moorline_checkpoint::GitStatus::of(&machine.folder.canonicalize().unwrap())?;
        Some((status.branch, status.commit.is_some(), status.changed.unwrap()))
    };
    let main = || Some("main".to_owned());
    assert_eq!(status("git init -qb main"), Some((main(), false, vec![])));
    let touched = format!("{REPO}; touch -d 2001-01-01 a; git checkout -q --detach");
    assert_eq!(status(&touched), Some((None, true, vec![])));
    let edited = format!("{REPO}; echo staged > b; git add b; echo two > a; touch -d 2001-01-01 a");
    assert_eq!(status(&edited), Some((main(), true, vec!["a".into(), "b".into()])));
}

#[test]
fn a_lock_of_gits_stops_a_rewind_before_it_touches_anything() {
    for lock in ["index.lock", "refs/heads/main.lock"] {
        let machine = Machine::new(REPO);
        machine.turn(1, "echo two > a; git commit -qam two");
        let before = machine.sh(&format!("touch .git/{lock}; {STATE}; cat a"));
        let error = machine.timeline.rewind(1, RewindOptions::new()).unwrap_err();
        assert!(error.to_string().contains(lock), "{error}");
        assert_eq!(machine.sh(&format!("rm .git/{lock}; {STATE}; cat a")), before);
        machine.rewind(1);
        assert_eq!(machine.sh("git status --porcelain; cat a"), "one\n");
    }
}

#[test]
fn the_last_ignore_file_that_gits_configuration_names_counts() {
    let (include, own) = (
        "git config includeIf.gitdir:work/.path ../../included",
        "git config core.excludesFile ../own",
    );
    // Git adds a setting to the section that has its name, so the repository starts with none.
    for (first, second, kept) in [(include, own, "own\n"), (own, include, "included\n")] {
        let machine = Machine::new(&format!(
            "git init -q; : > .git/config; echo own > ../own; echo included > ../list
            git config -f ../included core.excludesFile ../list; {first}; {second}"
        ));
        machine.turn(1, "touch own included");
        assert_eq!(machine.sh("git check-ignore own included"), kept);
        machine.rewind(1);
        assert_eq!(machine.sh("ls"), kept);
    }
}

#[test]
fn a_rewind_leaves_exactly_the_new_files_that_git_ignores() {
    let names = r"r r[ r1 rb R1 a.o a.c 'a.{o,c}' 'a b' 'a ' '#x' '!x' '$x' x ']' '\' d/r1 d/x d/e/x \
        $(printf 'caf\351 caf\303\251')";
    let texts: &[&[u8]] = &[
        b"r[",
        b"r[\n*.o",
        b"r[[:digit:]]",
        b"r[[:nothing:]]",
        b"r[!1]",
        b"r[^1]",
        b"r[a-c]",
        b"[]]",
        b"a.{o,c}",
        b"a.{o",
        b"a\\ ",
        b"x \t",
        b"x  ",
        b"x\\",
        b"\\\\",
        b"\\#x\n\\!x\n$x",
        b"\xef\xbb\xbfx\r\nr\r\n",
        b"caf\xe9",
        b"caf?",
        b"d/**",
        b"d/**/x",
        b"d**x",
        b"**/e/",
        b"/x\nd/*\n!d/x",
        b"*\n!*/\n!x\n!.gitignore",
    ];
    for (text, ignores_case) in texts.iter().flat_map(|text| [(text, false), (text, true)]) {
        let machine =
            Machine::new(&format!("git init -q; git config core.ignoreCase {ignores_case}"));
        std::fs::write(machine.folder.join(".gitignore"), text).unwrap();
        machine.turn(1, &format!("mkdir -p d/e; touch {names}"));
        let ignored = machine.sh("git ls-files --others --ignored --exclude-standard");
        machine.rewind(1);
        let left = machine.sh("git ls-files --others --exclude=/.gitignore");
        assert_eq!(left, ignored, "{} {ignores_case}", text.escape_ascii());
    }
}

#[test]
fn a_rewind_of_paths_tells_of_a_merge_that_it_leaves_open() {
    for (ending, is_told) in [("true", true), ("git commit -qm merged", false)] {
        let machine = Machine::new(&format!(
            "{REPO}; git checkout -qb topic; echo two > a; git commit -qam two; git checkout -q main"
        ));
        machine.turn(1, "git merge -q --no-ff --no-commit topic 2>&1");
        machine.turn(2, ending);
        let report = machine.timeline.rewind_paths(1, &["a"], RewindOptions::new()).unwrap();
        assert_eq!(report.notes.iter().any(|note| note.contains("in progress")), is_told);
    }
}
