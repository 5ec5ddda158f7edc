//! Fuzzing the parsers that are written here, from recordings of real runs.

use std::fs;

use anyhow::Result;

use crate::cargo::{Step, cargo, root, target_dir};

/// Each target, and the folders of its seeds.
const TARGETS: [(&str, &[&str]); 5] = [
    ("streams", &["xtask/fuzz/seeds/streams"]),
    ("dialects", &["crates/moorline-backend-subprocess/tests/fixtures"]),
    ("journal", &["xtask/fuzz/seeds/journal"]),
    ("rules", &["xtask/fuzz/seeds/rules"]),
    ("gateway", &["xtask/fuzz/seeds/gateway", "xtask/fuzz/seeds/streams"]),
];

/// The coverage that guides libFuzzer. None of this code is `unsafe`, so it needs no sanitizer, and so no nightly compiler.
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

/// Runs the targets with these names, or all.
pub(crate) fn run(names: &[String], seconds: u32) -> Result<()> {
    for name in names {
        anyhow::ensure!(TARGETS.iter().any(|(it, _)| it == name), "there is no target `{name}`");
    }
    // Naming the platform keeps the flags from build scripts, which could not be linked with them.
    let host = Step::new("rustc").args(["--print", "host-tuple"]).output()?;
    let host = host.trim();
    cargo("build -pmoorline-fuzz --profile=fuzz --features=targets,libfuzzer-sys/link_libfuzzer")
        .args(["--target", host])
        .env("RUSTFLAGS", COVERAGE)
        .run()?;

    let built = target_dir()?.join(host).join("fuzz");
    for (target, seeds) in TARGETS {
        if !names.is_empty() && !names.iter().any(|name| name == target) {
            continue;
        }
        let corpus = built.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        Step::new(built.join(target))
            .args(["-max_len=16384", "-timeout=10", "-verbosity=0", "-print_final_stats=1"])
            .args([format!("-max_total_time={seconds}")])
            .args([format!("-artifact_prefix={}/{target}-", built.display())])
            .args([corpus])
            .args(seeds.iter().map(|folder| root().join(folder)))
            .run()?;
    }
    Ok(())
}
