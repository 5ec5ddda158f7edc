use std::path::Path;

use moorline_checkpoint::{Author, CheckpointError, HunkTracker};

use crate::Machine;

fn list(tracker: &HunkTracker) -> Vec<String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    let hunks = tracker.hunks().unwrap().into_iter().map(|hunk| {
        let who = match hunk.author {
            Author::Agent { turn } => format!("turn {turn}"),
            Author::SomeoneElse => "other".into(),
            unknown => panic!("{unknown:?}"),
        };
        format!(
            "{}:{} {}>{} {who}",
            hunk.path.display(),
            hunk.line,
            text(&hunk.old),
            text(&hunk.new)
        )
    });
    hunks.collect()
}

#[test]
fn hunks_name_their_authors_and_can_be_accepted_or_rejected() {
    let machine = Machine::new("seq 9 > a");
    let tracker = machine.timeline.hunk_tracker();
    machine.turn(1, "sed -i s/2/two/ a; echo new > b");
    machine.sh("sed -i s/5/five/ a");
    machine.turn(2, "sed -i /8/d a");
    assert_eq!(
        list(&tracker),
        ["a:2 2>two turn 1", "a:5 5>five other", "a:8 8> turn 2", "b:1 >new turn 1"]
    );
    let hunks = tracker.hunks().unwrap();
    tracker.accept(&hunks[0].id).unwrap();
    tracker.reject(&hunks[2].id).unwrap();
    tracker.reject(&hunks[3].id).unwrap();
    assert_eq!(list(&tracker), ["a:5 5>five other"]);
    assert_eq!(machine.sh("cat * | xargs"), "1 two 3 4 five 6 7 8 9\n");
    assert!(matches!(tracker.accept(&hunks[0].id), Err(CheckpointError::UnknownHunk(_))));
}

#[test]
fn hunks_are_restored_with_the_files() {
    let machine = Machine::new("seq 9 > a");
    let tracker = machine.timeline.hunk_tracker();
    machine.turn(1, "sed -i s/2/two/ a");
    machine.turn(2, "sed -i 's/5/five/; s/8/eight/' a");
    let hunks = tracker.hunks().unwrap();
    tracker.accept(&hunks[1].id).unwrap();
    tracker.reject(&hunks[2].id).unwrap();
    tracker.accept(&hunks[0].id).unwrap();
    machine.rewind(2);
    assert_eq!(list(&tracker), ["a:2 2>two turn 1"]);
    machine.undo();
    assert_eq!(list(&tracker), [""; 0]);
}

#[test]
fn sessions_do_not_see_each_others_hunks() {
    let machine = Machine::new("echo 0 | tee a b");
    let other = machine.store().timeline("other", &machine.folder).hunk_tracker();
    other.track(Path::new("b")).unwrap();
    assert!(matches!(other.track(Path::new("../x")), Err(CheckpointError::OutsideFolder(_))));
    machine.turn(1, "echo 1 | tee a b");
    assert_eq!(list(&other), ["b:1 0>1 other"]);
    other.accept(&other.hunks().unwrap()[0].id).unwrap();
    assert_eq!(list(&machine.timeline.hunk_tracker()), ["a:1 0>1 turn 1", "b:1 0>1 turn 1"]);
}

#[test]
fn git_apply_takes_the_diff() {
    let machine = Machine::new(
        r#"umask 22; seq 9 > text; printf 'a\r\n' > crlf; printf 'a\0b' > bin; echo 1 | tee gone mode kind dir 'a b' 'é "q"'
        touch empty; ln -s text link; cp -a . ../copy"#,
    );
    machine.turn(
        1,
        r#"umask 22; printf end >> text; printf 'b\r\n' >> crlf; printf 'c\0d' | tee bin newbin; rm gone empty kind dir; chmod +x mode
        ln -s text kind; ln -sf crlf link; touch 'new empty'; mkdir dir; echo 2 | tee dir/f 'a b' 'é "q"'"#,
    );
    let patch: Vec<u8> =
        machine.timeline.diff().unwrap().into_iter().flat_map(|file| file.patch).collect();
    std::fs::write(machine.top.path().join("patch"), patch).unwrap();
    machine.sh("umask 22; cd ../copy; git apply ../patch");
    assert_eq!(crate::picture(&machine.top.path().join("copy")), machine.picture());
}
