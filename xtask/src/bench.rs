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
    cargo("build --release --workspace --bins --example grep").run()?;
    // Else the build's own writes are still going to disk during the first measurements.
    Step::new("sync").run()?;
    Step::new(target_dir()?.join("release/moorline-bench")).args(names).run()
}
