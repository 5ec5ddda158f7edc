//! A crate depends only on crates of lower floors.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::cargo::{cargo, root};

const FLOORS: [&[&str]; 7] = [
    &["backend", "config", "disk", "process", "fake-provider", "canary"],
    &["backend-http", "backend-mock", "checkpoint", "gateway", "store", "policy", "mcp", "search"],
    &["backend-subprocess", "checkout", "store-postgres", "hooks", "engine"],
    &["workspace", "protocol", "flow"],
    &["server"],
    &[""],
    &["temporal"],
];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
pub(crate) struct Package {
    pub(crate) name: String,
    #[serde(default)]
    pub(crate) features: BTreeMap<String, Vec<String>>,
    dependencies: Vec<Dependency>,
    /// An empty list for packages that are never published.
    publish: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    kind: Option<String>,
}

pub(crate) fn published_packages() -> Result<Vec<Package>> {
    published_packages_in(&root())
}

pub(crate) fn published_packages_in(workspace: &Path) -> Result<Vec<Package>> {
    let query = cargo("metadata --no-deps --format-version 1 --manifest-path");
    let metadata: Metadata =
        serde_json::from_str(&query.args([workspace.join("Cargo.toml")]).output()?)?;
    Ok(metadata.packages.into_iter().filter(|package| package.publish.is_none()).collect())
}

pub(crate) fn check() -> Result<()> {
    let problems: Vec<_> = published_packages()?.iter().flat_map(problems).collect();
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    println!("floors: ok");
    Ok(())
}

fn floor(name: &str) -> Option<usize> {
    let suffix = name.strip_prefix("moorline")?.trim_start_matches('-');
    FLOORS.iter().position(|crates| crates.contains(&suffix))
}

fn problems(package: &Package) -> Vec<String> {
    let Some(own) = floor(&package.name) else {
        return vec![format!("{} has no floor", package.name)];
    };
    let linked =
        package.dependencies.iter().filter(|dependency| dependency.kind.as_deref() != Some("dev"));
    linked
        .filter(|dependency| floor(&dependency.name).is_some_and(|theirs| theirs >= own))
        .map(|dependency| {
            format!("{} (floor {own}) may not depend on {}", package.name, dependency.name)
        })
        .collect()
}

#[test]
fn only_lower_floors_and_dev_dependencies_pass() {
    let package = serde_json::json!({"name": "moorline-engine", "dependencies": [
        {"name": "moorline-store"}, {"name": "tokio"}, {"name": "moorline-hooks"}, {"name": "moorline", "kind": "dev"},
    ]});
    assert_eq!(
        problems(&serde_json::from_value(package).unwrap()),
        ["moorline-engine (floor 2) may not depend on moorline-hooks"]
    );
}
