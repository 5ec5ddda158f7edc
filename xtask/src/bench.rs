//! Benchmarks. They measure release builds and gate nothing.

use anyhow::Result;

use crate::{
    cargo::{Step, cargo, target_dir},
    suites::{HOW_TO_CLUSTER, cluster_is_possible},
};

pub(crate) fn run(names: &[String]) -> Result<()> {
    let wants_cluster = names.is_empty() || names.iter().any(|name| name == "cluster");
    anyhow::ensure!(
        !wants_cluster || cluster_is_possible()?,
        "{HOW_TO_CLUSTER} Or name the benchmarks to run."
    );
    // Apart from the worker, whose dependencies would add their features to the command that users get.
    let packages =
        ["moorline", "moorline-e2e", "moorline-fake-provider", "moorline-flow", "moorline-search"];
    cargo("build --release --bins --example grep --example steps")
        .args(packages.map(|name| format!("-p{name}")))
        .run()?;
    if wants_cluster {
        cargo("build --release -pmoorline-temporal").run()?;
    }
    // Else the build's own writes are still going to disk during the first measurements.
    Step::new("sync").run()?;
    Step::new(target_dir()?.join("release/moorline-bench")).args(names).run()
}
