//! Links release builds of the command with `cold.ld`, if the linker takes it. Not all do.

use std::{env, fs, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=cold.ld");
    let is = |name, value: &str| env::var(name).is_ok_and(|found| found == value);
    if is("PROFILE", "release")
        && is("CARGO_CFG_TARGET_OS", "linux")
        && let Ok(folder) = env::var("CARGO_MANIFEST_DIR")
        && let argument = format!("-Wl,-T,{folder}/cold.ld")
        && links_with(&argument) == Some(true)
    {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}

/// Tries an empty program, with the flags and linker that the command will get.
fn links_with(argument: &str) -> Option<bool> {
    let source = PathBuf::from(env::var_os("OUT_DIR")?).join("empty.rs");
    fs::write(&source, "fn main() {}").ok()?;
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let linked = Command::new(env::var_os("RUSTC")?)
        .args(["--target", &env::var("TARGET").ok()?, &format!("-Clink-arg={argument}")])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(flags.split('\x1f').filter(|flag| !flag.is_empty()))
        .arg("-o")
        .args([&source.with_extension(""), &source])
        .output();
    Some(linked.ok()?.status.success())
}
