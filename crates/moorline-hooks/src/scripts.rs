//! Tells whether a private copy of a project has the same scripts for a hook as the project has.
//!
//! It may not: a script can be ignored by git, newer than the copy, or put back by the agent's `git checkout`.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

const SCRIPT_ENDINGS: [&str; 9] = ["bash", "cjs", "js", "mjs", "pl", "py", "rb", "sh", "ts"];
/// Of a command's words, and of the files beside a script, how many are looked at.
const MAX_NAMES: usize = 256;
/// A larger file is a built program, and is compared by its size.
const MAX_COMPARED_BYTES: u64 = 1 << 20;

/// Whether `copy` lacks a script that `command` names in `original`, or has another version of it. Blocks.
pub(crate) fn differ(command: &[String], original: &Path, copy: &Path) -> bool {
    scripts_named_by(command, original)
        .iter()
        .any(|name| !is_same(&original.join(name), &copy.join(name)))
}

/// Every script of `project` that a command names, in whatever role. One too many is harmless, and one too few would
/// leave a guard out of date.
fn scripts_named_by(command: &[String], project: &Path) -> Vec<PathBuf> {
    let names =
        Vec::from_iter(command.iter().flat_map(|argument| names_in(argument)).take(MAX_NAMES));
    // For `cd scripts && ./guard`.
    let folders = names.iter().map(Path::new).filter(|name| project.join(name).is_dir());
    let mut scripts = Vec::new();
    for folder in folders.chain([Path::new("")]) {
        scripts.extend(
            names
                .iter()
                .map(|name| folder.join(name))
                .filter(|name| is_script(&project.join(name))),
        );
    }
    // A folder of hooks also holds what they load.
    let mut of_hooks =
        Vec::from_iter(scripts.iter().filter_map(|script| script.parent()).map(Path::to_owned));
    of_hooks.retain(|folder| folder.ends_with("hooks"));
    of_hooks.dedup();
    for folder in of_hooks {
        let beside =
            fs::read_dir(project.join(&folder)).into_iter().flatten().flatten().take(MAX_NAMES);
        scripts.extend(
            beside.filter(|file| is_script(&file.path())).map(|file| folder.join(file.file_name())),
        );
    }
    scripts
}

/// The relative paths that one argument may hold. It may be a whole line for a shell.
fn names_in(argument: &str) -> Vec<String> {
    let spaced = argument.replace([';', '&', '|', '<'], " ");
    let mut names = Vec::new();
    for word in shlex::split(&spaced).unwrap_or_default().into_iter().chain([argument.into()]) {
        // Whatever stands for the project, such as `$CLAUDE_PROJECT_DIR` or `$(git rev-parse --show-toplevel)`.
        let name = match word.rfind(['$', ')', '}', '`']) {
            Some(expansion) => word[expansion..].split_once('/').map_or("", |(_, below)| below),
            None => &word,
        };
        if !name.is_empty() {
            // The second is for `python -m scripts.guard`.
            names.extend([name.to_owned(), name.replace('.', "/") + ".py"]);
        }
    }
    names.retain(|name| Path::new(name).is_relative());
    names
}

fn is_script(path: &Path) -> bool {
    let has_ending =
        path.extension().is_some_and(|it| SCRIPT_ENDINGS.iter().any(|ending| it == *ending));
    path.metadata()
        .is_ok_and(|file| file.is_file() && (has_ending || file.permissions().mode() & 0o100 != 0))
}

fn is_same(one: &Path, other: &Path) -> bool {
    let size =
        |path: &Path| path.metadata().ok().filter(fs::Metadata::is_file).map(|file| file.len());
    match (size(one), size(other)) {
        (Some(size), Some(other_size)) if size == other_size => {
            size > MAX_COMPARED_BYTES || fs::read(one).ok() == fs::read(other).ok()
        }
        _ => false,
    }
}

#[test]
fn a_script_is_found_however_a_command_names_it() {
    let [original, copy] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for (top, text) in [(&original, "new"), (&copy, "old")] {
        for folder in ["scripts", "hooks"] {
            fs::create_dir(top.path().join(folder)).unwrap();
        }
        for name in
            ["scripts/guard.sh", "scripts/my guard.sh", "scripts/g.py", "hooks/lib.sh", "notes.txt"]
        {
            fs::write(top.path().join(name), text).unwrap();
        }
        for name in ["scripts/same.sh", "hooks/same.sh"] {
            fs::write(top.path().join(name), "same").unwrap();
        }
    }
    let differs = |line: &&str| differ(&[line.to_string()], original.path(), copy.path());
    let stale = [
        "./scripts/guard.sh",
        "scripts/my guard.sh",
        r#"sh "scripts/my guard.sh""#,
        r#""$CLAUDE_PROJECT_DIR"/scripts/guard.sh --strict"#,
        "${CLAUDE_PROJECT_DIR:-.}/scripts/guard.sh",
        r#""$(git rev-parse --show-toplevel)"/scripts/guard.sh"#,
        "$(git rev-parse --show-toplevel)/scripts/guard.sh",
        "cd scripts&&./guard.sh",
        "python3 -m scripts.g",
        "sh hooks/same.sh",
    ];
    assert_eq!(Vec::from_iter(stale.into_iter().filter(|line| !differs(line))), [""; 0]);
    assert!(!["sh scripts/same.sh notes.txt", "/bin/true"].iter().any(differs));
}
