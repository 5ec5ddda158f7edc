//! The code that systems other than Linux get: tested on Linux through a build switch, and type-checked for macOS.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::Result;

use crate::{
    cargo::{Step, cargo, root, target_dir},
    packages::WORKER,
    suites::{FAIL_POINTS, cargo_test},
};

const MACOS: &str = "aarch64-apple-darwin";
/// conda-forge has the standard library for macOS only beside a compiler of the same version.
const TOOLCHAIN: [&str; 2] = ["rust=1.96.0", "rust-std-aarch64-apple-darwin=1.96.0"];
/// Some dependencies compile C, and Zig has a compiler with the headers of macOS.
const ZIG: &str = "ziglang==0.15.2";

/// The modules of tests that are left out: those of the sandbox, and the slow ones with agent CLIs, SDKs, a cluster or
/// the crash sweep. A single test that needs the sandbox is marked as ignored instead.
const SKIPPED_SUITES: [&str; 6] =
    ["sandbox::", "agents::", "acp::backends::", "sdk::", "cluster::", "crash::"];

/// Runs the libraries' tests and the command's on the portable code.
pub(crate) fn test() -> Result<()> {
    let portable = |command: Step| {
        // The same packages and features as `cargo xtask test`, so that its dependencies are not built again.
        command
            .args(["--workspace", FAIL_POINTS])
            .env("RUSTC_WORKSPACE_WRAPPER", root().join("xtask/portable-rustc.sh"))
    };
    portable(cargo("build --bins --tests")).run()?;
    println!("SKIPPED on the portable code: {}", SKIPPED_SUITES.join(" "));
    let skips = SKIPPED_SUITES.map(|suite| format!("--skip={suite}"));
    portable(cargo_test("--tests --no-fail-fast")).args(["--"]).args(skips).run()
}

/// Type-checks every published crate but the Temporal worker, and their tests. Nothing is linked or run.
pub(crate) fn check_for_macos() -> Result<()> {
    let tools = target_dir()?.join("darwin");
    let compiler = tools.join("cc");
    if !compiler.exists() {
        install_tools(&tools, &compiler)?;
    }
    let bin = tools.join("rust/bin");
    Step::new(bin.join("cargo"))
        .args(["check", "--locked", "--workspace", "--all-targets", "--target", MACOS])
        .args([WORKER, "moorline-e2e", "moorline-fuzz"].map(|name| format!("--exclude={name}")))
        .args(["--target-dir".into(), tools.join("target")])
        .env("RUSTC", bin.join("rustc"))
        .env("CARGO_BUILD_RUSTFLAGS", "-Dwarnings")
        .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc")
        .env("CC_aarch64_apple_darwin", &compiler)
        // The `cc` crate's own flags are for Apple's compiler.
        .env("CRATE_CC_NO_DEFAULTS", "1")
        .run()
}

/// Writes `compiler` last, so that an install which was cut off is done again.
fn install_tools(tools: &Path, compiler: &Path) -> Result<()> {
    Step::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"])
        .args(["--prefix".into(), tools.join("rust")])
        .args(TOOLCHAIN)
        .run()?;
    Step::new("python3").args(["-m", "venv"]).args([tools.join("zig")]).run()?;
    Step::new(tools.join("zig/bin/pip")).args(["install", "--quiet", ZIG]).run()?;
    let script =
        r#"exec "$(dirname "$0")/zig/bin/python" -m ziglang cc -target aarch64-macos "$@""#;
    fs::write(compiler, format!("#!/bin/sh\n{script}\n"))?;
    Ok(fs::set_permissions(compiler, fs::Permissions::from_mode(0o755))?)
}
