//! Running tests.

use anyhow::{Result, ensure};

use crate::cargo::{cargo, root};

pub(crate) fn all_tests() -> Result<()> {
    cargo("test --workspace --no-fail-fast").run()
}

pub(crate) fn end_to_end(suite: Option<&str>) -> Result<()> {
    if let Some(suite) = suite {
        let module = root().join("tests/suites").join(suite);
        ensure!(
            module.is_dir() || module.with_extension("rs").is_file(),
            "there is no suite `{suite}` in tests/suites"
        );
    }
    cargo("build --bins").run()?;
    cargo("test --package moorline-e2e --test suites --")
        .args(suite.map(|suite| format!("{suite}::")))
        .run()
}
