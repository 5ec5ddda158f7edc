//! A program that was written against the release must still compile.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::{Step, cargo, root, target_dir},
    floors::{Package, published_packages, published_packages_in},
    packages::WORKER,
};

/// The commit that counts as released.
const RELEASE: &str = "74a3945";
const INSTALL: &str = "cargo install --locked cargo-semver-checks@0.51.0";

pub(crate) fn check() -> Result<()> {
    cargo("semver-checks --version").run().with_context(|| format!("run `{INSTALL}` first"))?;
    let work = target_dir()?.join("compat");
    let source = check_out_release(&work)?;
    let mut released = published_packages_in(&source)?;
    // The worker is only a binary.
    released.retain(|package| package.name != WORKER);

    // One run of rustdoc for each side. Left to itself the tool would build every crate's dependencies anew.
    let before = describe(&source, &released, &work.join("released"))?;
    let now = describe(&root(), &released, &work.join("current"))?;
    let (current, mut failures) = (published_packages()?, Vec::new());
    for package in &released {
        let file = format!("{}.json", package.name.replace('-', "_"));
        let comparison = cargo("semver-checks --release-type minor --baseline-rustdoc").args([
            before.join(&file),
            "--current-rustdoc".into(),
            now.join(&file),
        ]);
        if comparison.run().is_err() {
            failures.push(format!("{} breaks its released API", package.name));
        }
        failures.extend(lost_features(package, &current));
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    println!("compat: {} libraries keep the API of {RELEASE}", released.len());
    Ok(())
}

fn check_out_release(work: &Path) -> Result<PathBuf> {
    let (source, archive) = (work.join(RELEASE), work.join("release.tar"));
    fs::create_dir_all(&source)?;
    Step::new("git")
        .args(["archive".as_ref(), RELEASE.as_ref(), "--output".as_ref(), archive.as_path()])
        .run()
        .context("the clone must have the release's commit")?;
    Step::new("tar").args(["-xf".as_ref(), archive.as_path(), "-C".as_ref(), &source]).run()?;
    Ok(source)
}

/// Writes rustdoc's JSON for each package, and gives the folder that it is in.
fn describe(workspace: &Path, packages: &[Package], target: &Path) -> Result<PathBuf> {
    let flags = "-Z unstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow";
    cargo("doc --quiet --locked --lib --no-deps --all-features --manifest-path")
        .args([&workspace.join("Cargo.toml"), Path::new("--target-dir"), target])
        .args(packages.iter().map(|package| format!("--package={}", package.name)))
        // JSON output is unstable, and this is how cargo-semver-checks itself gets it from a stable compiler.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", flags)
        .run()?;
    Ok(target.join("doc"))
}

/// Features are not in rustdoc's output.
fn lost_features(released: &Package, current: &[Package]) -> Vec<String> {
    let now = current.iter().find(|package| package.name == released.name);
    let is_lost = |feature: &&String| !now.is_some_and(|now| now.features.contains_key(*feature));
    let lost = released.features.keys().filter(is_lost);
    lost.map(|feature| format!("{} has lost its feature {feature}", released.name)).collect()
}
