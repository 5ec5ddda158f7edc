use moorline_checkpoint::{Bundle, CheckpointError, Restored};

use crate::{Machine, REPO};

/// The bundles that a shared store has committed.
#[derive(Default)]
struct Shared(Vec<Bundle>);

impl Shared {
    fn last(&self) -> Option<&str> {
        self.0.last().map(|bundle| &*bundle.name)
    }

    /// Returns the bundle's size.
    fn push(&mut self, from: &Machine) -> Option<usize> {
        self.0.push(from.timeline.export(self.last()).unwrap()?);
        self.0.last().map(|bundle| bundle.bytes.len())
    }

    fn pull(&self, to: &Machine) -> Result<Restored, CheckpointError> {
        to.timeline.import(self.0.iter().map(|bundle| &bundle.bytes))?;
        to.timeline.restore(self.last().unwrap())
    }
}

#[test]
fn a_turn_goes_on_elsewhere_and_can_be_rewound_there() {
    let first = Machine::new(&format!(
        "{REPO}; seq 30000 > big; chmod 600 big; mkdir empty; echo kept > .gitignore; echo k > kept; git add -f kept"
    ));
    let (before, mut shared) = (first.picture(), Shared::default());
    assert!(shared.push(&first).unwrap() > 50_000);
    assert_eq!(shared.push(&first), None);
    first.timeline.begin_turn(1).unwrap();
    first.timeline.before_effects().unwrap();
    first.sh("echo two > a");
    assert!(shared.push(&first).unwrap() < 3000);

    let second = Machine::new("rmdir ../work");
    shared.pull(&second).unwrap();
    assert_eq!(second.picture(), first.picture());
    assert!(!second.folder.join(".git").exists());
    second.turn(1, "echo new > b; echo k2 > kept");
    assert!(shared.push(&second).unwrap() < 3000);

    let third = Machine::new("");
    shared.pull(&third).unwrap();
    third.store().collect().unwrap();
    assert_eq!(third.picture(), second.picture());
    assert_eq!(third.timeline.diff().unwrap().len(), 3);
    third.rewind(1);
    assert_eq!(third.picture(), before);
}

#[test]
fn an_abandoned_or_earlier_state_is_brought_up_to_date() {
    let (mut first, second, mut shared) =
        (Machine::new("echo 0 > a"), Machine::new(""), Shared::default());
    shared.push(&first);
    first.timeline.begin_turn(1).unwrap();
    first.timeline.before_effects().unwrap();
    first.sh("echo lost >> a");
    first.timeline.export(shared.last()).unwrap().unwrap();
    first.sh("echo lost > b");
    first.restart();

    shared.pull(&second).unwrap();
    second.turn(1, "echo 1 >> a");
    shared.push(&second);
    let displaced = shared.pull(&first).unwrap().displaced.unwrap();
    assert_eq!(std::fs::read(displaced.join("b")).unwrap(), b"lost\n");
    assert_eq!(first.sh("cat *"), "0\n1\n");
    first.turn(2, "echo 2 >> a");
    shared.push(&first);
    assert_eq!(shared.pull(&second).unwrap().changed, 1);
    second.rewind(2);
    assert_eq!(second.sh("cat *"), "0\n1\n");
}

#[test]
fn other_work_is_never_overwritten() {
    let (first, second, mut shared) =
        (Machine::new("echo 0 > a"), Machine::new(""), Shared::default());
    shared.push(&first);
    shared.pull(&second).unwrap();
    second.sh("echo mine > a");
    assert!(shared.pull(&second).unwrap().kept_edits);
    first.turn(1, "echo 1 > a");
    shared.push(&first);
    for machine in [second, Machine::new("echo mine > other"), Machine::new("git init -q")] {
        let before = machine.picture();
        assert!(matches!(shared.pull(&machine), Err(CheckpointError::Occupied(_))));
        assert_eq!(machine.picture(), before);
    }
}

#[test]
fn a_bundle_that_is_damaged_early_or_foreign_is_refused() {
    let (first, second, mut shared) =
        (Machine::new("echo 0 > a"), Machine::new(""), Shared::default());
    shared.push(&first);
    first.turn(1, "echo 1 > a");
    shared.push(&first);
    let [one, two] = &shared.0[..] else { panic!() };
    assert!(matches!(second.timeline.import([&two.bytes]), Err(CheckpointError::UnknownBundle(_))));
    assert!(matches!(second.timeline.import([&one.bytes[1..]]), Err(CheckpointError::Corrupt(_))));
    assert!(second.store().timeline("other", &second.folder).import([&one.bytes]).is_err());
    assert!(!second.timeline.has_bundle(&one.name).unwrap());
    second.timeline.import([&one.bytes]).unwrap();
    assert!(second.timeline.has_bundle(&one.name).unwrap());
}

#[test]
fn an_interrupted_restore_goes_on() {
    let first = Machine::new("mkdir -m 755 d e; echo 0 | tee a d/b e/c");
    let (mut second, mut shared) = (Machine::new(""), Shared::default());
    shared.push(&first);
    shared.pull(&second).unwrap();
    // As if killed while writing `d/b`.
    second.sh("truncate -s -3 ../store/v1/sessions/*.trail; chmod 700 d; rm -r e; mv d/b d/.moorline-0.restoring");
    second.restart();
    assert_eq!(shared.pull(&second).unwrap().displaced, None);
    assert_eq!(second.picture(), first.picture());
}
