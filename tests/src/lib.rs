//! What the end-to-end suites share. Like the tests that call it, it panics when something is wrong.
#![allow(clippy::unwrap_used, clippy::expect_used)]

pub mod cluster;
pub mod peers;
pub mod scene;
pub mod served;
pub mod terminal;
pub mod tripwire;

use std::path::PathBuf;

/// The folder that cargo builds into, such as `target/debug`.
fn profile_dir() -> PathBuf {
    let mut folder = std::env::current_exe().unwrap();
    folder.pop();
    if folder.ends_with("deps") {
        folder.pop();
    }
    folder
}

/// One of this workspace's binaries.
pub fn binary(name: &str) -> PathBuf {
    let path = profile_dir().join(name);
    assert!(
        path.is_file(),
        "{} is not built; run these tests with `cargo xtask e2e`",
        path.display()
    );
    path
}

/// Compiles the README's example.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

/// Compiles the examples of these pages of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/engine.md")]
#[doc = include_str!("../../docs/flows.md")]
struct Manual;
