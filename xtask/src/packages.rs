//! Checks that the crates work as users get them: alone, packaged and installed.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use crate::{
    cargo::{Step, cargo, root, target_dir},
    floors::published_packages,
};

pub(crate) fn check() -> Result<()> {
    for package in published_packages()? {
        // One at a time, since cargo would merge the features of crates that are built together.
        for features in [None, Some("--no-default-features")] {
            cargo("check --quiet --package").args([&package.name]).args(features).run()?;
        }
    }
    cargo("package --workspace").run()?;

    let scratch = tempfile::tempdir()?;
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
        let archive = target_dir()?.join(format!("package/{name}-{version}.crate"));
        Step::new("tar")
            .args(["-xzf".as_ref(), archive.as_path(), "-C".as_ref(), scratch])
            .run()?;
        if !matches!(&*name, "moorline" | "moorline-temporal") {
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
