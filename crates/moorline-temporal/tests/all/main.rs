//! The library, and what the command does with no server. The `cluster` end-to-end suite runs the command's workers.
#![allow(clippy::unwrap_used)]

mod flow;
mod hosting;
mod own_worker;

use std::process::Command;

#[test]
fn without_a_shared_store_it_says_what_to_set() {
    let home = env!("CARGO_TARGET_TMPDIR");
    let mut submit = Command::new(env!("CARGO_BIN_EXE_moorline-temporal"));
    let output = submit.args(["submit", "do it"]).env_clear().env("HOME", home).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("set MOORLINE_STORE"), "{output:?}");
}
