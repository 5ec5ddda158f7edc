//! Checks that the crates work as users get them: alone, packaged and installed.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use crate::{
    cargo::{Step, cargo, root, target_dir},
    floors::published_packages,
};

pub(crate) const WORKER: &str = "moorline-temporal";
/// The target folder of `cargo package`, in the scratch folder.
const PACKAGED: &str = "packaged";

/// Checks each library by itself, and with each of its features alone. Cargo merges the features of crates that are
/// built together, and so hides one that a crate forgot to ask for.
fn each_alone() -> Result<()> {
    let mut failures = Vec::new();
    for package in published_packages()? {
        let mut choices = vec![String::new()];
        if package.features.contains_key("default") {
            choices.push(" --no-default-features".into());
        }
        let features = package.features.keys().filter(|name| *name != "default");
        choices.extend(features.map(|name| format!(" --no-default-features --features={name}")));
        for choice in choices {
            let lint = format!("clippy --quiet --package {}{choice} -- -D warnings", package.name);
            failures.extend(cargo(&lint).run().err().map(|error| error.to_string()));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.concat());
    Ok(())
}

pub(crate) fn check() -> Result<()> {
    each_alone()?;
    // The README's first command.
    cargo("demo").run()?;
    let published = published_packages()?.into_iter().map(|package| format!("-p{}", package.name));
    // Cargo takes a packaged version for unchangeable, so in a folder that it has used it would check older code.
    let scratch = tempfile::tempdir()?;
    cargo("package --target-dir").args([scratch.path().join(PACKAGED)]).args(published).run()?;

    install_and_demo(
        scratch.path(),
        "from-git",
        [
            "--locked".into(),
            "--git".into(),
            format!("file://{}", root().display()),
            "moorline".into(),
        ],
    )?;
    install_and_demo(scratch.path(), "from-packages", unpack(scratch.path())?)
}

/// Unpacks the `.crate` files, and gives the arguments that install the command from them alone.
fn unpack(scratch: &Path) -> Result<Vec<String>> {
    let version = env!("CARGO_PKG_VERSION");
    let mut arguments =
        vec!["--path".to_owned(), format!("{}/moorline-{version}", scratch.display())];
    for name in published_packages()?.into_iter().map(|package| package.name) {
        let archive = scratch.join(format!("{PACKAGED}/package/{name}-{version}.crate"));
        Step::new("tar")
            .args(["-xzf".as_ref(), archive.as_path(), "-C".as_ref(), scratch])
            .run()?;
        if !matches!(&*name, "moorline" | WORKER) {
            arguments.push(format!(
                "--config=patch.crates-io.{name}.path='{}/{name}-{version}'",
                scratch.display()
            ));
        }
    }
    Ok(arguments)
}

fn install_and_demo(
    scratch: &Path,
    name: &str,
    source: impl IntoIterator<Item = String>,
) -> Result<()> {
    let prefix = scratch.join(name);
    fs::create_dir(&prefix)?;
    // A debug build shows the same in a fraction of the time.
    cargo("install --debug --root")
        .args([&prefix])
        .args(["--target-dir".into(), target_dir()?.join("installs")])
        .args(source)
        .run()?;
    let demo = Step::new("sh")
        .args(["-c", "cd \"$0\" && exec bin/moorline demo --json"])
        .args([&prefix])
        .output()?;
    ensure!(demo.contains(r#""check_passed":true"#), "the demo of the install {name} gave {demo}");
    println!("the install {name} ran the demo");
    Ok(())
}
