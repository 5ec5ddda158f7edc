//! Running tests.

use std::{env, num::NonZero, path::Path, thread};

use anyhow::{Result, ensure};

use crate::cargo::{Step, cargo, root};

/// Every test build has the fail points, which do nothing until the crash sweep arms them.
pub(crate) const FAIL_POINTS: &str = "--features=moorline/failpoints";
const SEED: &str = "MOORLINE_SWEEP_SEED";
const THREADS: &str = "RUST_TEST_THREADS";

/// A `cargo test` command. Tests also wait for timers, installs and the disk, so a few more run than there are cores.
pub(crate) fn cargo_test(arguments: &str) -> Step {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let threads = env::var_os(THREADS).unwrap_or_else(|| (cores + 2).to_string().into());
    cargo(&format!("test {arguments}")).env(THREADS, threads)
}

pub(crate) fn all_tests() -> Result<()> {
    let can_cluster = cluster_is_possible()?;
    let tests =
        cargo_test("--workspace --no-fail-fast").args([FAIL_POINTS]).env(SEED, sweep_seed(None));
    // `cargo test` builds a package's binaries only for its own integration tests, and the suites need them all.
    cargo("build --workspace --bins --tests --examples")
        .args([FAIL_POINTS])
        .args((!can_cluster).then_some("--exclude=moorline-temporal"))
        .run()?;
    if can_cluster {
        return tests.run();
    }
    tests.args(["--exclude", "moorline-temporal", "--", "--skip", "cluster::"]).run()?;
    println!(
        "\nSKIPPED the cluster suite, the PostgreSQL store's tests and moorline-temporal. {HOW_TO_CLUSTER}"
    );
    Ok(())
}

pub(crate) fn end_to_end(suite: Option<&str>) -> Result<()> {
    let seed = [(SEED, sweep_seed(None))];
    let Some(suite) = suite else {
        if cluster_is_possible()? {
            return run_suites(&[], &seed);
        }
        run_suites(&["--skip", "cluster::"], &seed)?;
        println!("\nSKIPPED the cluster suite. {HOW_TO_CLUSTER}");
        return Ok(());
    };
    let module = root().join("tests/suites").join(suite);
    ensure!(
        module.is_dir() || module.with_extension("rs").is_file(),
        "there is no suite `{suite}` in tests/suites"
    );
    ensure!(suite != "cluster" || cluster_is_possible()?, "{HOW_TO_CLUSTER}");
    run_suites(&[&format!("{suite}::")], &seed)
}

pub(crate) fn crash_sweep(seed: Option<u64>) -> Result<()> {
    let variables = [("MOORLINE_SWEEP_ALL", "1".to_owned()), (SEED, sweep_seed(seed))];
    run_suites(&["crash::", "attribution::property", "--nocapture"], &variables)?;
    let landing = cargo("test -pmoorline-checkout --test all -- property --nocapture");
    variables.iter().fold(landing, |step, (name, value)| step.env(name, value)).run()
}

/// Each commit samples other points of the crash sweep, and the same ones every time.
fn sweep_seed(chosen: Option<u64>) -> String {
    let of_commit = || {
        let commit = Step::new("git").args(["rev-parse", "HEAD"]).output().ok()?;
        u64::from_str_radix(commit.get(..12)?, 16).ok()
    };
    let seed = chosen.or_else(|| env::var(SEED).ok()?.parse().ok()).or_else(of_commit).unwrap_or(1);
    println!("The crash sweep's seed is {seed}; set {SEED}={seed} to repeat it.");
    seed.to_string()
}

fn run_suites(filter: &[&str], variables: &[(&str, String)]) -> Result<()> {
    // The same packages and features as `all_tests`, so that the two share one build.
    let mut packages = vec!["--workspace", FAIL_POINTS];
    if !cluster_is_possible()? {
        packages.push("--exclude=moorline-temporal");
    }
    cargo("build --bins --example struck-flow --test suites").args(packages.clone()).run()?;
    let tests = cargo_test("--test suites").args(packages).args(["--"]).args(filter);
    variables.iter().fold(tests, |tests, (name, value)| tests.env(name, value)).run()
}

pub(crate) const HOW_TO_CLUSTER: &str = "The cluster suite needs PostgreSQL's `initdb` and Temporal's `temporal` on PATH. Get them with \
    `apt-get install postgresql` (or conda-forge's `postgresql`) and conda-forge's `temporalio-cli`.";

/// In CI, a suite that cannot run is a failure.
pub(crate) fn cluster_is_possible() -> Result<bool> {
    let on_path = |program| {
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(program).is_file())
    };
    let mut debians = Path::new("/usr/lib/postgresql").read_dir().into_iter().flatten().flatten();
    let is_possible = on_path("temporal")
        && (on_path("initdb")
            || debians.any(|version| version.path().join("bin/initdb").is_file()));
    ensure!(is_possible || env::var_os("CI").is_none(), "{HOW_TO_CLUSTER}");
    Ok(is_possible)
}
