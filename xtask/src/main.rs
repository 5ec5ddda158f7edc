//! `cargo xtask`: the one entry point for building, testing and measuring.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod cargo;
mod circles;
mod compat;
mod floors;
mod fuzz;
mod packages;
mod portable;
mod suites;

use anyhow::Result;
use clap::Parser;

use crate::cargo::cargo;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run all tests, the end-to-end suites too.
    Test,
    /// Build the binaries, then run the end-to-end suites against them.
    E2e {
        /// Run one suite: the name of a module under tests/suites.
        #[arg(long)]
        suite: Option<String>,
    },
    /// Kill, cut and starve tasks at every point, and check that nothing is repeated or lost.
    Crash {
        /// Seeds the moments of the random kills; by default it comes from the commit.
        #[arg(long)]
        seed: Option<u64>,
    },
    /// Measure release builds beside their peers, which are installed under target/.
    Bench {
        /// Which to run; all if none is named.
        names: Vec<String>,
    },
    /// Run the tests of the libraries and the command on the code that systems other than Linux get.
    Portable,
    /// Type-check the libraries and the command for macOS. Needs micromamba and python3.
    Darwin,
    /// Run the fuzz targets. Needs a C++ compiler.
    Fuzz {
        /// Which to run; all if none is named.
        names: Vec<String>,
        /// How long each runs.
        #[arg(long, default_value_t = 180)]
        seconds: u32,
    },
    /// Check that each library builds alone, that all can be packaged, and that installs run the demo.
    Packages,
    /// Check that no library breaks a program written against the release. Needs cargo-semver-checks.
    Compat,
    /// Check that each crate depends only on crates of lower floors, and that the largest have no import circles.
    Floors,
    /// Everything that gates a change.
    Ci,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test => suites::all_tests(),
        Task::E2e { suite } => suites::end_to_end(suite.as_deref()),
        Task::Crash { seed } => suites::crash_sweep(seed),
        Task::Bench { names } => bench::run(&names),
        Task::Packages => packages::check(),
        Task::Portable => portable::test(),
        Task::Darwin => portable::check_for_macos(),
        Task::Fuzz { names, seconds } => fuzz::run(&names, seconds),
        Task::Compat => compat::check(),
        Task::Floors => floors::check().and_then(|()| circles::check()),
        Task::Ci => ci(),
    }
}

fn ci() -> Result<()> {
    cargo("fmt --all --check").run()?;
    cargo("clippy --locked --workspace --all-targets --all-features -- -D warnings").run()?;
    cargo("doc --workspace --lib --no-deps --all-features")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    floors::check()?;
    circles::check()?;
    cargo("deny check bans licenses sources").run()?;
    suites::all_tests()?;
    portable::test()
}
