//! Fuzzing the parsers that are written here, from recordings of real runs.

use std::fs;

use anyhow::Result;

use crate::cargo::{Step, root, target_dir};

const TARGETS: [(&str, &str); 3] = [
    ("streams", "xtask/fuzz/seeds/streams"),
    ("dialects", "crates/moorline-backend-subprocess/tests/fixtures"),
    ("journal", "xtask/fuzz/seeds/journal"),
];

pub(crate) fn run(seconds: u32) -> Result<()> {
    let work = target_dir()?.join("fuzz");
    for (target, seeds) in TARGETS {
        let corpus = work.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        // None of this code is `unsafe`, so a sanitizer would only slow it down.
        Step::new("cargo")
            .args([
                "+nightly",
                "fuzz",
                "run",
                "--sanitizer=none",
                "--debug-assertions",
                "--fuzz-dir=xtask/fuzz",
                target,
            ])
            .args(["--target-dir".into(), work.clone(), corpus, root().join(seeds)])
            .args([
                "--".to_owned(),
                "-max_len=16384".to_owned(),
                "-verbosity=0".to_owned(),
                "-print_final_stats=1".to_owned(),
            ])
            .args([format!("-max_total_time={seconds}")])
            .run()?;
    }
    Ok(())
}
