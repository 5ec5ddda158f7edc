//! Installs pinned copies of other people's programs under `target/peers/`, once.

use std::{
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

/// The agent CLIs that are tested and measured.
const AGENTS: [&str; 3] =
    ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3", "@google/gemini-cli@0.72.0"];

/// Installs the agent CLIs, and returns a `PATH` of them, then Node, then the system's tools.
pub fn path_with_agents() -> OsString {
    let node = run(Command::new("node").args(["-p", "path.dirname(process.execPath)"]));
    let folders = [npm("agents", &AGENTS), node.trim().into(), "/usr/bin".into(), "/bin".into()];
    std::env::join_paths::<_, PathBuf>(folders).unwrap()
}

/// Installs npm packages, each as `NAME@VERSION`, and returns the folder that holds their programs.
pub fn npm(name: &str, packages: &[&str]) -> PathBuf {
    let folder = install(name, packages, |folder| {
        run(Command::new("npm")
            .args(["install", "--no-audit", "--no-fund", "--prefix"])
            .arg(folder)
            .args(packages));
    });
    folder.join("node_modules/.bin")
}

/// Installs npm packages that need a newer Node. Returns their `node_modules`, and the folder that holds that Node.
pub fn npm_on_node_22(name: &str, packages: &[&str]) -> (PathBuf, PathBuf) {
    let pin = "nodejs=22";
    let node = install("node-22", &[pin], |folder| {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]);
        run(create.args([pin, "--prefix"]).arg(folder.join("env")));
    });
    let node = node.join("env/bin");
    let folder = install(name, packages, |folder| {
        let path = format!("{}:{}", node.display(), std::env::var("PATH").unwrap());
        let install = ["install", "--no-audit", "--no-fund", "--prefix"];
        run(Command::new("npm").env("PATH", path).args(install).arg(folder).args(packages));
    });
    (folder.join("node_modules"), node)
}

/// Installs Python packages, each as `NAME==VERSION`, in a virtual environment and returns its interpreter.
pub fn pip(name: &str, packages: &[&str]) -> PathBuf {
    let folder = install(name, packages, |folder| {
        run(Command::new("python3").args(["-m", "venv"]).arg(folder));
        run(Command::new(folder.join("bin/python"))
            .args(["-m", "pip", "install", "--quiet"])
            .args(packages));
    });
    folder.join("bin/python")
}

/// Fills `target/peers/NAME` unless it already holds these `pins`. Tests that race here take turns.
pub fn install(name: &str, pins: &[&str], fill: impl FnOnce(&Path)) -> PathBuf {
    let peers = crate::profile_dir().with_file_name("peers");
    let (folder, stamp) = (peers.join(name), peers.join(format!("{name}.pins")));
    fs::create_dir_all(&peers).unwrap();
    let turn = File::create(peers.join(format!("{name}.lock"))).unwrap();
    turn.lock().unwrap();
    if fs::read_to_string(&stamp).ok() != Some(pins.join("\n")) {
        let _ = fs::remove_file(&stamp);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).unwrap();
        fill(&folder);
        fs::write(&stamp, pins.join("\n")).unwrap();
    }
    folder
}

/// Runs a command that must succeed, and returns its standard output.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} ended with {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}
