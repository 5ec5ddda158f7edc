//! Random trees and random changes: a rewind gives the earlier tree, and an undo the later one.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

use crate::Machine;

#[derive(Clone, Debug)]
enum Action {
    Write(Vec<u8>, u32),
    Link(PathBuf),
    Folder(u32),
    Remove,
    MoveTo(PathBuf),
}

/// Few names, so that changes collide.
fn path() -> impl Strategy<Value = PathBuf> {
    const NAMES: &[&[u8]] = &[b"a", b"a.b", b"a b\n", b"\xff"];
    vec(select(NAMES), 1..4).prop_map(|names| names.into_iter().map(OsStr::from_bytes).collect())
}

fn actions() -> impl Strategy<Value = Vec<(PathBuf, Action)>> {
    let bytes = vec(select(&b"a\r\n\0"[..]), 0..4);
    let action = prop_oneof![
        3 => (bytes, 0..0o1000u32).prop_map(|(bytes, mode)| Action::Write(bytes, mode | 0o400)),
        1 => path().prop_map(Action::Link),
        1 => (0..0o1000u32).prop_map(|mode| Action::Folder(mode | 0o700)),
        1 => Just(Action::Remove),
        1 => path().prop_map(Action::MoveTo),
    ];
    vec((path(), action), 0..12)
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

fn make_folders(top: &Path, path: &Path) {
    let mut folder = top.to_owned();
    for name in path {
        folder.push(name);
        if !folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            remove(&folder);
            fs::create_dir(&folder).unwrap();
        }
    }
}

fn act(top: &Path, actions: &[(PathBuf, Action)]) {
    for (path, action) in actions {
        make_folders(top, path.parent().unwrap());
        let full = top.join(path);
        match action {
            Action::Write(bytes, mode) => {
                remove(&full);
                fs::write(&full, bytes).unwrap();
                fs::set_permissions(&full, Permissions::from_mode(*mode)).unwrap();
            }
            Action::Link(target) => {
                remove(&full);
                symlink(target, &full).unwrap();
            }
            Action::Folder(mode) => {
                make_folders(top, path);
                fs::set_permissions(&full, Permissions::from_mode(*mode)).unwrap();
            }
            Action::Remove => remove(&full),
            Action::MoveTo(to) => drop(fs::rename(&full, top.join(to))),
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn rewind_gives_the_earlier_tree_and_undo_the_later(
        start in actions(),
        turns in vec(actions(), 1..5),
        watch: bool,
    ) {
        let machine = Machine::with("", |options| options.watch_from(if watch { 0 } else { usize::MAX }));
        act(&machine.folder, &start);
        let mut pictures = Vec::new();
        for (actions, number) in turns.iter().zip(1..) {
            pictures.push(machine.picture());
            machine.timeline.begin_turn(number).unwrap();
            machine.timeline.before_effects().unwrap();
            act(&machine.folder, actions);
            machine.timeline.end_turn(true).unwrap();
        }
        let last = machine.picture();
        for (picture, number) in pictures.iter().zip(1..) {
            let report = machine.rewind(number);
            prop_assert_eq!(&machine.picture(), picture);
            if !report.paths.is_empty() {
                machine.undo();
            }
            prop_assert_eq!(&machine.picture(), &last);
        }
    }
}
