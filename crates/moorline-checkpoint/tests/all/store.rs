use std::path::Path;

use moorline_checkpoint::{
    CheckpointError, CheckpointMetrics, CheckpointOptions, Checkpoints, DiffOptions, RewindOptions,
};
use prometheus::{Registry, TextEncoder};

use crate::{Machine, REPO, let_stamps_settle};

const MANY: &str = "for d in $(seq 20); do mkdir d$d; (cd d$d; seq 60 | xargs touch); done";

#[test]
fn a_turn_with_no_effects_touches_no_disk() {
    let machine = Machine::new("echo 1 > a");
    machine.timeline.begin_turn(1).unwrap();
    assert!(!machine.timeline.has_open_checkpoint());
    assert_eq!(machine.timeline.end_turn(true).unwrap().checkpoint, None);
    assert_eq!(machine.sh("ls .."), "work\n");
}

#[test]
fn the_stat_cache_outlives_the_process_and_is_only_added_to() {
    let machine = Machine::new(MANY);
    let snapshot = || machine.store().snapshot(&machine.folder).unwrap();
    let_stamps_settle();
    assert_eq!(snapshot().hashed, 1200);
    let inode = machine.sh("stat -c %i ../store/v1/caches/*.stat; echo 1 > d3/7");
    let edited = snapshot();
    assert_eq!(edited.hashed, 1);
    assert_eq!(machine.sh("stat -c %i ../store/v1/caches/*.stat"), inode);
    machine.sh("truncate -s 9000 ../store/v1/caches/*.stat");
    assert_eq!(snapshot().name, edited.name);
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
#[test]
fn a_watching_store_looks_only_where_something_happened() {
    let machine = Machine::new(MANY);
    let store =
        Checkpoints::new(CheckpointOptions::new(machine.top.path().join("watching")).watch_from(0));
    (0..3).for_each(|_| drop(store.snapshot(&machine.folder).unwrap()));
    machine.sh("echo 1 > d3/7");
    assert_eq!(store.snapshot(&machine.folder).unwrap().examined, 20 + 60);
    for script in [
        "mv d1 d2/moved",
        "echo 2 > d2/moved/5",
        "mv d4 ../out; mv d5 d4; mv ../out d5",
        "echo 3 > d5/1",
        "echo 7 > .gitignore",
        "ln d6/1 d7/twin",
        "echo 4 > d7/twin",
        "rm .gitignore",
    ] {
        machine.sh(script);
        let walked = machine.store().snapshot(&machine.folder).unwrap();
        assert_eq!(store.snapshot(&machine.folder).unwrap().name, walked.name, "{script}");
    }
}

#[test]
fn a_folder_over_a_limit_is_refused_once_and_the_turn_goes_on() {
    let limits: [fn(CheckpointOptions) -> CheckpointOptions; 2] =
        [|o| o.max_entries(2), |o| o.max_new_bytes(5)];
    for limit in limits {
        let machine = Machine::with("echo 1 | tee a b c", limit);
        machine.timeline.begin_turn(1).unwrap();
        assert!(matches!(machine.timeline.before_effects(), Err(CheckpointError::TooLarge { .. })));
        machine.timeline.before_edits([Path::new("a")]).unwrap();
        machine.timeline.end_turn(true).unwrap();
        assert!(machine.rewind(1).notes[0].contains("too large"));
    }
}

#[test]
fn a_store_inside_the_folder_is_left_out() {
    let mut machine = Machine::new("echo 0 > a");
    machine.timeline = Checkpoints::new(CheckpointOptions::new(machine.folder.join("data")))
        .timeline("s", &machine.folder);
    assert_eq!(machine.turn(1, "echo 1 > a").changed, [Path::new("a")]);
}

#[test]
fn collecting_frees_only_what_is_forgotten_even_under_a_live_cache() {
    let machine = Machine::new("echo 0 > a; seq 9999 > b");
    let_stamps_settle();
    machine.turn(1, "echo 1 > a");
    let gone = machine.store().timeline("gone", &machine.folder);
    gone.begin_turn(1).unwrap();
    gone.before_effects().unwrap();
    machine.store().collect().unwrap();
    machine.store().forget("gone").unwrap();
    assert!(machine.store().collect().unwrap().bytes > 10_000);
    machine.turn(2, "rm b");
    machine.rewind(1);
    assert_eq!(machine.sh("cat a; wc -l < b"), "0\n9999\n");
}

#[test]
fn stores_that_share_a_folder_merge_packs_and_lose_nothing() {
    let machine = Machine::new("");
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let machine = &machine;
            scope.spawn(move || {
                let timeline = machine.store().timeline(name, &machine.folder);
                for turn in 1..=30 {
                    timeline.begin_turn(turn).unwrap();
                    timeline.before_edits([Path::new(name)]).unwrap();
                    std::fs::write(machine.folder.join(name), format!("{name}{turn} ")).unwrap();
                    timeline.end_turn(true).unwrap();
                }
                timeline.rewind(2, RewindOptions::new()).unwrap();
            });
        }
    });
    assert_eq!(machine.sh("cat a b c"), "a1 b1 c1 ");
    assert!(machine.sh("ls ../store/v1/packs").lines().count() < 50);
}

#[test]
fn damage_is_found_before_anything_is_touched() {
    let mut machine = Machine::new("echo 0 | tee a b");
    machine.turn(1, "echo 1 | tee a b");
    machine.sh("rm $(ls -tr ../store/v1/packs/* | head -n1)");
    machine.restart();
    assert!(matches!(
        machine.timeline.rewind(1, RewindOptions::new()),
        Err(CheckpointError::Corrupt(_))
    ));
    assert_eq!(machine.sh("cat a b"), "1\n1\n");
}

#[test]
fn metrics_count_by_domain_and_outcome() {
    let registry = Registry::new();
    let machine =
        Machine::with(REPO, |o| o.metrics(CheckpointMetrics::register(&registry).unwrap()));
    machine.turn(1, "echo 2 > a");
    machine.timeline.begin_turn(2).unwrap();
    machine.timeline.end_turn(false).unwrap();
    machine.sh("echo 3 > a");
    machine.conflicts();
    machine.force();
    let text = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
    for line in [
        r#"captures_total{domain="files",outcome="ok"} 2"#,
        r#"captures_total{domain="git",outcome="ok"} 2"#,
        r#"captures_total{domain="hunks",outcome="failed"} 0"#,
        r#"capture_seconds_count{domain="hunks"} 1"#,
        r#"finalizes_total{outcome="recorded",turn="completed"} 1"#,
        r#"finalizes_total{outcome="unchanged",turn="incomplete"} 1"#,
        r#"restores_total{domain="files",result="conflict"} 1"#,
        r#"restores_total{domain="files",result="restored"} 1"#,
        r#"restores_total{domain="git",result="unchanged"} 2"#,
    ] {
        assert!(text.contains(line), "{line} is not in {text}");
    }
}

#[test]
fn a_store_that_is_deleted_under_a_process_starts_again() {
    for deleted in ["store", "store/v1/packs", "store/v1/caches", "store/v1/sessions"] {
        let machine = Machine::new("mkdir d; echo old > d/a; echo old > b");
        let_stamps_settle();
        machine.turn(1, "echo first > b");
        machine.sh(&format!("rm -r ../{deleted}"));
        let before = machine.picture();
        machine.turn(2, "echo new > d/a");
        machine.rewind(2);
        assert_eq!(machine.picture(), before, "{deleted}");
    }
}

#[test]
fn a_turn_goes_on_from_a_new_checkpoint_if_its_store_is_deleted() {
    let machine = Machine::new("echo old > a");
    machine.timeline.begin_turn(1).unwrap();
    machine.timeline.before_effects().unwrap();
    machine.sh("rm -r ../store");
    machine.timeline.before_edits([Path::new("a")]).unwrap();
    machine.sh("echo new > a");
    machine.timeline.end_turn(true).unwrap();
    machine.rewind(1);
    assert_eq!(machine.sh("cat a"), "old\n");
}

#[test]
fn a_turn_that_outgrows_the_limit_gives_back_what_it_can_and_says_so() {
    let machine = Machine::with("echo 0 | tee a b", |options| options.max_entries(10));
    machine.turn(1, "echo 1 > a; rm b; touch $(seq 20)");
    let diff = machine.timeline.diff_with(&DiffOptions::new()).unwrap();
    assert_eq!((diff.files.len(), diff.gaps.len()), (2, 1));
    assert!(machine.rewind(1).incomplete);
    assert_eq!(machine.sh("cat a b; ls | wc -l"), "0\n0\n22\n");
}

#[test]
fn collecting_keeps_the_versions_of_a_large_file_as_differences() {
    let mut machine = Machine::new("seq 60000 | shuf > log");
    let megabytes = || {
        let bytes = machine.sh("du -sb ../store/v1/packs | cut -f1");
        bytes.trim().parse::<f64>().unwrap() / 1e6
    };
    for turn in 1..=20 {
        machine.turn(turn, &format!("echo turn {turn} >> log"));
        // Later versions must find the base that an earlier collection chose.
        if turn == 10 {
            assert!(megabytes() > 3.0);
            machine.store().collect().unwrap();
        }
    }
    machine.store().collect().unwrap();
    assert!(megabytes() < 0.4, "{}", megabytes());

    machine.restart();
    machine.rewind(13);
    assert_eq!(machine.sh("tail -n1 log; wc -l < log"), "turn 12\n60012\n");
    machine.store().forget("s").unwrap();
    machine.store().collect().unwrap();
    assert_eq!(machine.sh("ls ../store/v1/packs"), "");
}
