//! What the end-to-end suites share. Like the tests that call it, it panics when something is wrong.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::missing_errors_doc)]

pub mod cluster;
pub mod peers;
pub mod scene;
pub mod served;
pub mod terminal;
pub mod tripwire;

use std::path::PathBuf;

/// Whether this is the code that systems other than Linux get. It has no sandbox, and kills only a process group.
pub const IS_PORTABLE: bool = cfg!(any(not(target_os = "linux"), moorline_portable));
/// Put before a command, takes it as far from its parent as a kill can follow.
pub const DETACH: &str = if IS_PORTABLE { "" } else { "setsid" };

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

/// Compiles the Rust examples of the README and the manual. Each page has an item, so that a failure names the page.
/// `scaling.md` needs Temporal's crates, so `moorline-temporal` compiles it.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/architecture.md")]
    struct Architecture;
    #[doc = include_str!("../../docs/backends.md")]
    struct Backends;
    #[doc = include_str!("../../docs/benchmarks.md")]
    struct Benchmarks;
    #[doc = include_str!("../../docs/command.md")]
    struct Command;
    #[doc = include_str!("../../docs/durability.md")]
    struct Durability;
    #[doc = include_str!("../../docs/editors.md")]
    struct Editors;
    #[doc = include_str!("../../docs/engine.md")]
    struct Engine;
    #[doc = include_str!("../../docs/flows.md")]
    struct Flows;
    #[doc = include_str!("../../docs/guards.md")]
    struct Guards;
    #[doc = include_str!("../../docs/isolation.md")]
    struct Isolation;
    #[doc = include_str!("../../docs/providers.md")]
    struct Providers;
    #[doc = include_str!("../../docs/rewind.md")]
    struct Rewind;
    #[doc = include_str!("../../docs/search.md")]
    struct Search;
    #[doc = include_str!("../../docs/serving.md")]
    struct Serving;
    #[doc = include_str!("../../docs/terminal.md")]
    struct Terminal;
    #[doc = include_str!("../../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../../docs/traces.md")]
    struct Traces;
    #[doc = include_str!("../../docs/unattended.md")]
    struct Unattended;
    #[doc = include_str!("../../docs/workspace.md")]
    struct Workspace;
}
