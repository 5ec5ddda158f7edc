#![allow(clippy::unwrap_used, missing_docs)]

mod lifetime;
mod output;
mod proxy;
#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod sandbox;

use moorline_process::Command;

fn bash(script: &str) -> Command {
    Command::new("bash").args(["-c", script, "bash"]).env("PATH", std::env::var("PATH").unwrap())
}
