//! Whose change is it: an agent beside a person and other tasks, through the real binary.

mod git;
mod people;
mod property;
mod tasks;
mod verbs;

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::Path,
};

use moorline_e2e::scene::{Running, Scene};
use serde_json::Value;

/// Starts to drive a task.
fn drive(scene: &Scene, task: &str) -> Running {
    scene.start(&mut scene.moorline(&["wait", task, "--json"]))
}

/// Kills a driver, and returns once a change can no longer be taken for one of its processes'.
pub(crate) fn kill(scene: &Scene, driver: Running) {
    let supervisors = children_of(driver.id());
    driver.kill();
    // A supervisor is no child of ours, so there is nothing to wait on.
    let is_alive = |pid: &String| {
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    };
    while supervisors.iter().any(is_alive) {
        std::thread::yield_now();
    }
    let_the_file_clock_tick(&scene.path("clock"));
}

fn children_of(parent: u32) -> Vec<String> {
    let is_child = |pid: &String| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{parent}\n"))
    };
    let names = fs::read_dir("/proc").unwrap().flatten();
    names.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_child).collect()
}

/// Returns once a new file gets a later time than all files so far.
fn let_the_file_clock_tick(probe: &Path) {
    let stamp = || {
        fs::write(probe, "x").unwrap();
        let found = fs::metadata(probe).unwrap();
        (found.ctime(), found.ctime_nsec())
    };
    let first = stamp();
    while stamp() == first {}
}

/// Every file of the workspace outside `.git`, as `name=content`, on one line.
pub(crate) fn files(scene: &Scene) -> String {
    let list = "find . -name .git -prune -o -type f -printf '%P\\n' | sort | while read -r f; do echo \"$f=$(paste -sd, \"$f\")\"; done | xargs";
    crate::rewind::sh(scene, list).trim().to_owned()
}

/// Waits for a record of a task's journal.
pub(crate) fn until_recorded(
    scene: &Scene,
    task: &str,
    mut is_wanted: impl FnMut(&Value) -> bool,
) -> Value {
    let (_watch, output) =
        scene.start_piped(&mut scene.moorline(&["watch", task, "--json", "--timeout", "3m"]));
    let mut records =
        BufReader::new(output).lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap());
    records.find(|record| is_wanted(record)).expect("the task has no such record")
}
