//! Has the linker put the functions that a short run needs next to each other, in a release build of the command.
//!
//! The kernel maps code in blocks of 64 KiB. Those functions are an eighth of the executable, but left in the
//! compiler's order they lie in most of its blocks. `hot-functions.txt` lists them, and `cargo xtask layout` writes it.
//! A list that is out of date costs only memory and time.

use std::{env, error::Error, fs, path::Path, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=hot-functions.txt");
    if env::var("PROFILE")? != "release" || env::var_os("CARGO_FEATURE_COMMAND").is_none() {
        return Ok(());
    }
    let folder = env::var("OUT_DIR")?;
    let mut script = String::from("SECTIONS { .text.hot : {\n");
    for name in fs::read_to_string("hot-functions.txt")?.lines() {
        script += &format!("*(.text.{name} .text.unlikely.{name})\n");
    }
    fs::write(Path::new(&folder).join("layout.ld"), script + "} } INSERT BEFORE .text;\n")?;

    let argument = format!("-T{folder}/layout.ld");
    if linker_takes(&argument, Path::new(&folder))? {
        println!("cargo::rustc-link-arg-bin=moorline={argument}");
    }
    Ok(())
}

/// Tries the argument on an empty program. lld and GNU ld take such a script; mold, gold and Apple's linker do not.
fn linker_takes(argument: &str, folder: &Path) -> Result<bool, Box<dyn Error>> {
    let source = folder.join("empty.rs");
    fs::write(&source, "fn main() {}\n")?;
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS")?;
    let trial = Command::new(env::var("RUSTC")?)
        .arg(source)
        .arg("--out-dir")
        .arg(folder)
        .args(["--target", &env::var("TARGET")?, &format!("-Clink-arg={argument}")])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(flags.split('\x1f').filter(|flag| !flag.is_empty()))
        .output()?;
    Ok(trial.status.success())
}
