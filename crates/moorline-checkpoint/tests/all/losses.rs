//! One test for each way in which an undo can lose work.

use std::path::Path;

use moorline_checkpoint::{CheckpointError, RewindOptions, RewindReport, SkipReason};

use crate::{Machine, REPO, let_stamps_settle};

fn skipped(report: &RewindReport) -> Vec<(&str, SkipReason)> {
    report.skipped.iter().map(|skipped| (skipped.path.to_str().unwrap(), skipped.reason)).collect()
}

#[test]
fn line_endings_and_filters_are_not_applied() {
    let machine = Machine::new(
        r"git init -q; git config filter.rot.clean 'tr a-z n-za-m'
        printf '* text=auto\nrot filter=rot\nid ident\n' > .gitattributes
        printf 'a\r\nb\r\n' > crlf; echo secret > rot; echo '$Id: 1 $' > id
        sleep 0.03; git add . 2>&1; git commit -qm one; git gc -q",
    );
    machine.round_trip("echo x > crlf; echo x > rot; echo x > id");
}

#[test]
fn blobs_packed_as_deltas_are_borrowed_only_if_they_hold_the_files_bytes() {
    let machine = Machine::new(
        r"git init -q
        for n in $(seq 20); do seq $((500 + n)) > lf$n; seq $((600 + n)) | sed 's/$/\r/' > crlf$n; done
        touch -d 2020-01-01 *; sleep 0.03
        git -c core.autocrlf=input add . 2>&1; git commit -qm one; git gc -q",
    );
    assert!(machine.sh("git verify-pack -v .git/objects/pack/*.idx").contains("chain length = 2"));
    assert_eq!(machine.store().snapshot(&machine.folder).unwrap().hashed, 20);
    machine.round_trip("rm ./*");
}

#[test]
fn permission_bits_come_back() {
    Machine::new("echo k > key; chmod 600 key; echo x > run; chmod 4751 run; mkdir -m 2750 d ro; echo r > ro/f; chmod 555 ro")
        .round_trip("rm key; chmod 644 run; chmod 700 d; chmod u+w ro; echo w > ro/new; rm ro/f; chmod u-w ro");
}

#[test]
fn links_empty_folders_and_odd_names_come_back() {
    Machine::new(
        r#"ln -s nowhere dangling; ln -s .. up; mkdir -p empty/inner
        for name in 'a b' -rf '"q"' 'a\b' 'é' "$(printf 'new\nline')" "$(printf '\377')"; do echo 1 > "./$name"; done"#,
    )
    .round_trip("rm -r ./*; ln -s elsewhere dangling; mkdir up other");
}

#[test]
fn a_file_that_became_a_folder_and_the_reverse() {
    Machine::new("echo 1 > f; mkdir -p d/e; echo 2 > d/e/g; mkdir l ../outside; echo 3 > l/x")
        .round_trip(
            "rm -r f d l; mkdir -p f/sub; echo 4 > f/sub/x; echo 5 > d; ln -s ../outside l",
        );
}

#[test]
fn a_nested_repository_keeps_its_git_and_gets_its_files_back() {
    let machine =
        Machine::new(&format!("{REPO}; echo a > .gitignore; mkdir inner; cd inner; {REPO}"));
    machine.round_trip("echo two > inner/a; echo new > inner/b");
    machine.rewind(1);
    assert_eq!(machine.sh("cd inner; git fsck 2>&1; git status --porcelain"), "");
}

#[test]
fn a_change_with_the_same_size_and_mtime_is_seen() {
    let machine = Machine::new("echo one > a; touch -d 2020-01-01 a");
    let_stamps_settle();
    machine.round_trip("echo two > a; touch -d 2020-01-01 a");
}

#[test]
fn other_paths_are_not_touched_and_later_work_stays() {
    let machine = Machine::new("echo 1 > a; echo 1 > b; echo 1 > c");
    machine.turn(1, "echo 2 > a; mkdir d; echo 2 > d/agent");
    let stat = "stat -c '%i %y %z' b c d/user";
    let before = machine.sh(&format!("echo mine > c; echo mine > d/user; {stat}"));
    let report = machine.rewind(1);
    assert_eq!(machine.sh(stat), before);
    assert_eq!(machine.sh("cat a c; ls d"), "1\nmine\nuser\n");
    assert_eq!(report.notes, ["d stays, since it holds other files"]);
}

#[test]
fn a_later_edit_is_a_conflict_and_force_can_be_undone() {
    let machine = Machine::new("echo 1 > a; echo 1 > b; echo 1 > f");
    machine.turn(1, "echo 2 > a; echo 2 > b; rm f; mkdir f");
    machine.sh("echo mine > a; echo mine > f/inside");
    let edited = machine.picture();
    assert_eq!(machine.conflicts(), ["a", "f/inside"]);
    assert_eq!(machine.force().forced.len(), 2);
    assert_eq!(machine.sh("cat a b f"), "1\n1\n1\n");
    machine.undo();
    assert_eq!(machine.picture(), edited);
}

#[test]
fn a_folder_swapped_for_a_link_is_not_followed() {
    let machine = Machine::new("mkdir d ../outside; echo 1 > d/f");
    machine.turn(1, "rm d/f");
    machine.sh("rmdir d; ln -s ../outside d");
    assert_eq!(machine.conflicts(), ["d"]);
    machine.force();
    assert_eq!(machine.sh("ls ../outside; cat d/f"), "1\n");
}

#[test]
fn edits_between_turns_or_during_a_pause_are_not_the_agents() {
    let machine = Machine::new("echo 0 > a; echo 0 > b");
    machine.turn(1, "echo 1 > a");
    machine.sh("echo mine >> a; echo mine > b");
    machine.turn(1, "echo 1 > c");
    machine.turn(2, "echo 2 >> a");
    assert_eq!(machine.conflicts(), ["a"]);
    machine.rewind(2);
    assert_eq!(machine.sh("cat a b c"), "1\nmine\nmine\n1\n");
    machine.force();
    assert_eq!(machine.sh("cat *"), "0\nmine\n");
    machine.undo();
    machine.undo();
    assert_eq!(machine.sh("cat a"), "1\nmine\n2\n");
    assert!(matches!(
        machine.timeline.undo(RewindOptions::new()),
        Err(CheckpointError::NothingToUndo)
    ));
}

#[test]
fn an_ignored_file_is_never_deleted_even_once_its_rule_is_gone() {
    let machine = Machine::new(
        r"printf '.env\ndata/\n' > .gitignore; echo k > .env; mkdir data; echo d > data/x",
    );
    let before = machine.picture();
    machine.turn(1, "rm .gitignore");
    let report = machine.rewind(1);
    assert_eq!(machine.picture(), before);
    assert_eq!(skipped(&report), [(".env", SkipReason::Ignored), ("data", SkipReason::Ignored)]);
}

#[test]
fn ignoring_a_file_does_not_hide_its_change() {
    Machine::new("echo 1 > a; mkdir d; echo 1 > d/x; echo 1 > d/y")
        .round_trip(r"printf 'a\nd\n' > .gitignore; echo 2 > a; echo 2 > d/x; rm d/y");
}

#[test]
fn a_tracked_file_is_saved_whatever_the_rules_say() {
    let machine = Machine::new(
        "git init -q; echo out > .gitignore; mkdir out; echo 1 > out/kept; echo 1 > out/junk; git add -f out/kept",
    );
    machine.turn(1, "echo 2 > out/kept; echo 2 > out/junk");
    assert_eq!(skipped(&machine.rewind(1)), [("out/junk", SkipReason::Ignored)]);
    assert_eq!(machine.sh("cat out/kept out/junk"), "1\n2\n");
}

#[test]
fn an_ignored_file_edited_by_name_comes_back_even_after_a_crash() {
    for wide in [false, true] {
        let mut machine = Machine::new(r"printf '.env\nout\n' > .gitignore; echo old > .env");
        let before = machine.picture();
        machine.timeline.begin_turn(1).unwrap();
        if wide {
            machine.timeline.before_effects().unwrap();
        }
        machine.timeline.before_edits([".env", "out/deep/new"].map(Path::new)).unwrap();
        machine.sh("echo new > .env; mkdir -p out/deep; echo new > out/deep/new");
        machine.restart();
        machine.rewind(1);
        assert_eq!(machine.picture(), before);
    }
}

#[test]
fn a_turn_of_edits_by_name_is_charged_with_nothing_else() {
    let machine = Machine::new("echo 0 > a; echo 0 > b");
    machine.timeline.begin_turn(1).unwrap();
    machine.timeline.before_edits([Path::new("a")]).unwrap();
    machine.sh("echo agent > a; echo user > b; echo user > c");
    machine.timeline.before_edits([Path::new("b")]).unwrap();
    machine.sh("echo agent >> b");
    assert_eq!(machine.timeline.end_turn(true).unwrap().changed, ["a", "b"].map(Path::new));
    machine.rewind(1);
    assert_eq!(machine.sh("cat a b c"), "0\nuser\nuser\n");
}

#[test]
fn large_and_special_files_are_reported_and_left() {
    let machine =
        Machine::with("seq 99 > big; mkfifo pipe; echo 1 > grows", |o| o.max_file_size(100));
    machine.turn(1, "seq 98 > big; touch pipe; seq 99 > grows");
    assert_eq!(machine.conflicts(), ["grows"]);
    assert_eq!(
        skipped(&machine.force()),
        [("big", SkipReason::TooLarge), ("pipe", SkipReason::Special)]
    );
    assert_eq!(machine.sh("tail -n1 big; cat grows"), "98\n1\n");
}

#[test]
fn a_turn_repeated_after_a_crash_keeps_its_first_checkpoint() {
    let mut machine = Machine::new("echo 0 > a");
    let before = machine.picture();
    machine.timeline.begin_turn(1).unwrap();
    machine.timeline.before_effects().unwrap();
    machine.sh("echo 1 > a");
    let running = machine.timeline.rewind(1, RewindOptions::new());
    assert!(matches!(running, Err(CheckpointError::TurnRunning)));
    machine.restart();
    machine.turn(1, "echo 2 > b");
    machine.restart();
    assert_eq!(machine.timeline.end_turn(true).unwrap().checkpoint, None);
    let planned = machine.timeline.rewind(1, RewindOptions::new().dry_run(true)).unwrap();
    assert_eq!(machine.sh("cat a b"), "1\n2\n");
    assert_eq!(machine.rewind(1), planned);
    assert_eq!(machine.picture(), before);
}

#[test]
fn an_interrupted_rewind_is_completed_and_spares_what_changed_since() {
    let mut machine = Machine::new("echo 0 | tee a b c");
    machine.turn(1, "echo 1 | tee a b c");
    machine.rewind(1);
    // As if killed after the first file, in the middle of a record.
    machine.sh("echo 1 > b; echo mine > c; truncate -s -3 ../store/v1/sessions/*.ledger");
    machine.restart();
    let report = machine.rewind(1);
    assert_eq!(machine.sh("cat a b c"), "0\n0\nmine\n");
    assert_eq!(report.notes[1], "c changed meanwhile and was left alone");
}

#[test]
fn the_only_copy_of_a_file_that_was_moved_in_stays() {
    let machine = Machine::new(
        "echo .env > .gitignore; for f in .env ../outside ../copied renamed twin; do echo in $f > $f; done",
    );
    let_stamps_settle();
    machine.turn(
        1,
        "mv .env .env.bak; mkdir d; mv ../outside d; cp -p ../copied .; mv renamed new; sed -i.bak '' twin",
    );
    let report = machine.rewind(1);
    assert_eq!(machine.sh("echo .env* * d/*"), ".env.bak d renamed twin d/outside\n");
    assert!(report.notes.iter().any(|note| note.ends_with(": .env.bak, d/outside")), "{report:?}");
    machine.undo();
    machine.force();
    assert_eq!(machine.sh("ls -A"), ".gitignore\nrenamed\ntwin\n");
}

#[test]
fn a_file_that_was_moved_in_stays_although_the_agent_then_changed_it() {
    let machine = Machine::new(
        "echo '.env*' > .gitignore; for f in .env1 .env2 .env3 a; do echo $f > $f; done",
    );
    let_stamps_settle();
    machine.turn(1, "mv .env1 appended; echo more >> appended; echo mine > ../made");
    let_stamps_settle();
    machine.turn(2, "mv .env2 replaced; mv .env3 remade; mv ../made .");
    machine.turn(3, "sed -i s/env/x/ replaced; rm remade; mv a renamed; echo all new > renamed");
    machine.turn(4, "echo mine > remade");
    let report = machine.rewind(1);
    assert_eq!(machine.sh("ls"), "a\nappended\nreplaced\n");
    assert!(report.notes.iter().any(|note| note.ends_with(": appended, replaced")), "{report:?}");
}

#[test]
fn a_file_that_was_moved_in_is_followed_through_renames_and_never_lost_in_silence() {
    let machine = Machine::new("echo a > a; echo b > b; for f in 1 2 3; do echo $f > ../$f; done");
    let_stamps_settle();
    machine.turn(1, "mv ../1 first; mv ../2 a; mv ../3 third");
    machine.turn(2, "echo more >> first; echo more >> b");
    machine.turn(3, "mv first renamed");
    machine.turn(4, "mv third changed; echo more >> changed");
    let notes = machine.rewind(1).notes;
    assert_eq!(machine.sh("ls; cat a renamed"), "a\nb\nrenamed\na\n1\nmore\n");
    let named: Vec<_> = notes.iter().map(|note| note.rsplit_once(": ").unwrap().1).collect();
    assert_eq!(named, ["renamed", "a", "third"], "{notes:?}");
}
