//! Tells whether a private copy of a project has the same scripts for a hook as the project has.
//!
//! It may not: a script can be ignored by git, newer than the copy, or put back by the agent's `git checkout`.

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
};

const SCRIPT_ENDINGS: [&str; 9] = ["bash", "cjs", "js", "mjs", "pl", "py", "rb", "sh", "ts"];
/// Of a command's words, and of the files beside a script, how many are looked at.
const MAX_NAMES: usize = 256;
/// How many scripts are searched for the names of other files: the command's, those that they name, and so on.
const MAX_SCANNED_SCRIPTS: usize = 32;
/// A larger file is a built program, and is compared by its size.
const MAX_COMPARED_BYTES: u64 = 1 << 20;
/// How much of a script is searched for the names of other files.
const MAX_SCANNED_BYTES: u64 = 32 << 10;

/// A guard mostly names `.env` to forbid it. These are the ways in which one reads it.
const READS_OF_ENV: [&str; 8] =
    ["source .env", ". .env", "./.env", "-f .env", "DIR/.env", "DIR}/.env", "DIR\"/.env", "dotenv"];

/// The ways to read a repository's settings that pass over those which git is given in its environment.
const READS_OF_GIT_SETTINGS: [&str; 3] = [".git/config", "--local", "get-url"];

/// What a hook's command needs of a project, and how a copy stands to that. All paths are relative.
pub(crate) struct Scripts {
    /// The scripts that the command itself names, other than by their whole path.
    pub(crate) named: Vec<PathBuf>,
    /// Those of them that the copy lacks.
    pub(crate) missing: Vec<PathBuf>,
    /// A script that the hook may load and that differs in the copy, or another file that it may read and the copy lacks.
    pub(crate) stale: Option<PathBuf>,
    /// Whether it reads the repository's own file of settings, which is not the project's in a copy.
    pub(crate) needs_git_settings: bool,
}

impl Scripts {
    /// One file too many costs a second run of the hook, and one too few would leave a guard out of date. Blocks.
    pub(crate) fn compare(
        command: &[String],
        original: &Path,
        copy: &Path,
        home: Option<&Path>,
    ) -> Self {
        let names = names_in_command(command);
        let mut files = files_named_by(&names, original);
        let mut named = files.clone();
        named.retain(|name| is_script(&original.join(name)));
        let mut by_whole_path = files_by_whole_path(&names, home);
        files.extend(
            by_whole_path
                .iter()
                .filter_map(|file| file.strip_prefix(original).ok())
                .map(Into::into),
        );
        by_whole_path.retain(|file| is_script(file));
        let reads_git_settings =
            |text: &str| READS_OF_GIT_SETTINGS.iter().any(|read| text.contains(read));
        let mut needs_git_settings = reads_git_settings(&command.join(" "));
        let mut to_scan =
            VecDeque::from_iter(named.iter().map(|name| original.join(name)).chain(by_whole_path));
        let mut scanned = BTreeSet::new();
        while scanned.len() < MAX_SCANNED_SCRIPTS
            && let Some(script) = to_scan.pop_front()
        {
            if !scanned.insert(script.clone()) {
                continue;
            }
            let text = start_of(&script);
            needs_git_settings |= reads_git_settings(&text);
            let loaded = files_named_in(&text, &script, original, home);
            to_scan
                .extend(loaded.iter().map(|name| original.join(name)).filter(|it| is_script(it)));
            files.extend(loaded);
            let Ok(script) = script.strip_prefix(original) else { continue };
            // A folder of hooks also holds what they load.
            if let Some(folder) = script.parent().filter(|folder| folder.ends_with("hooks")) {
                files.extend(files_in(folder, original).filter(|it| is_script(&original.join(it))));
            }
        }
        let is_stale = |name: &PathBuf| match is_script(&original.join(name)) {
            true => !is_same(&original.join(name), &copy.join(name)),
            false => !copy.join(name).exists(),
        };
        let missing = named.iter().filter(|name| !copy.join(name).exists()).cloned().collect();
        Self { named, missing, stale: files.into_iter().find(is_stale), needs_git_settings }
    }
}

/// Whether `copy` has each script of `original` that a command names. It reads none of them. Blocks.
pub(crate) fn copy_has_scripts(command: &[String], original: &Path, copy: &Path) -> bool {
    let files = files_named_by(&names_in_command(command), original);
    files.iter().all(|name| !is_script(&original.join(name)) || copy.join(name).exists())
}

fn names_in_command(command: &[String]) -> Vec<String> {
    command.iter().flat_map(|argument| names_in(argument)).take(MAX_NAMES).collect()
}

/// The files of `project` that a command's names stand for, in whatever role.
fn files_named_by(names: &[String], project: &Path) -> Vec<PathBuf> {
    // For `cd scripts && ./guard`.
    let folders = names.iter().map(Path::new).filter(|name| project.join(name).is_dir());
    let in_folder = |folder: &Path| Vec::from_iter(names.iter().map(|name| folder.join(name)));
    files_among(folders.chain([Path::new("")]).flat_map(in_folder), project)
}

/// The files that a command names from the root or from the home folder, wherever they are.
fn files_by_whole_path(names: &[String], home: Option<&Path>) -> Vec<PathBuf> {
    let paths =
        names.iter().map(|name| home.unwrap_or("/".as_ref()).join(name.trim_start_matches("~/")));
    paths.filter(|path| path.is_file()).collect()
}

fn start_of(script: &Path) -> String {
    let mut text = Vec::new();
    let read =
        fs::File::open(script).and_then(|file| file.take(MAX_SCANNED_BYTES).read_to_end(&mut text));
    if let Err(error) = read {
        tracing::debug!(%error, "cannot read a hook's script");
    }
    String::from_utf8_lossy(&text).into_owned()
}

/// The files of `project` that a script's text names: from the project's top, the script's own folder or the home folder.
fn files_named_in(text: &str, script: &Path, project: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    // The project's path may have a space, at which its words would be split.
    let text = text.replace(&*project.to_string_lossy(), "");
    let words = text.split(|c: char| !c.is_alphanumeric() && !"_-./*".contains(c));
    // It names a log to write it, and a pattern such as `*.pem` to forbid it.
    let is_unread =
        |word: &str| word.contains(".env") || word.ends_with(".log") || word.starts_with('*');
    let words = words.filter(|word| word.contains(['.', '/']) && !is_unread(word)).take(MAX_NAMES);
    let words = words.chain(READS_OF_ENV.iter().any(|read| text.contains(read)).then_some(".env"));
    let modules = Vec::from_iter(text.lines().filter_map(python_module_in).take(MAX_NAMES));
    let words = words.chain(modules.iter().map(String::as_str));
    // What stands before the first slash may be a variable's name.
    let names = words.flat_map(|word| [word, word.split_once('/').map_or("", |(_, below)| below)]);
    let starts = [Some(project), script.parent(), home];
    files_among(
        names
            .flat_map(|name| starts.into_iter().flatten().map(move |start| start.join(name)))
            .filter_map(|path| Some(path.strip_prefix(project).ok()?.into())),
        project,
    )
}

/// The file of the module that a line of Python imports first.
fn python_module_in(line: &str) -> Option<String> {
    let mut words = line.split([' ', '\t', ',']).filter(|word| !word.is_empty());
    words.next().filter(|word| matches!(*word, "import" | "from"))?;
    Some(words.next()?.trim_start_matches('.').replace('.', "/") + ".py")
}

/// Those of these relative paths that are files, each once. One with a `*` in its last part stands for the files that fit it.
fn files_among(names: impl Iterator<Item = PathBuf>, project: &Path) -> Vec<PathBuf> {
    let mut files = BTreeSet::new();
    for name in names.filter(|name| name.is_relative()) {
        let name = PathBuf::from_iter(name.components().filter(|part| *part != Component::CurDir));
        if project.join(&name).is_file() {
            files.insert(name);
        } else if let Some((before, after)) = name.file_name().and_then(|it| it.to_str()?.split_once('*'))
            // On its own, a star is seldom about files.
            && name != Path::new("*")
        {
            let fits = |file: &PathBuf| {
                let file = file.file_name().unwrap_or_default().to_string_lossy();
                file.starts_with(before) && file.ends_with(after)
            };
            files.extend(files_in(name.parent().unwrap_or(&name), project).filter(fits));
        }
    }
    Vec::from_iter(files)
}

fn files_in(folder: &Path, project: &Path) -> impl Iterator<Item = PathBuf> {
    let entries =
        fs::read_dir(project.join(folder)).into_iter().flatten().flatten().take(MAX_NAMES);
    entries.filter(|file| file.path().is_file()).map(|file| folder.join(file.file_name()))
}

/// The paths that one argument may hold. It may be a whole line for a shell.
fn names_in(argument: &str) -> Vec<String> {
    let spaced = argument.replace([';', '&', '|', '<'], " ");
    let mut names = Vec::new();
    for word in shlex::split(&spaced).unwrap_or_default().into_iter().chain([argument.into()]) {
        // Whatever stands for the project, such as `$CLAUDE_PROJECT_DIR` or `$(git rev-parse --show-toplevel)`.
        let name = match word.rfind(['$', ')', '}', '`']) {
            Some(expansion) => word[expansion..].split_once('/').map_or("", |(_, below)| below),
            None => &word,
        };
        // For `--list=words`.
        names.extend(name.split_once('=').map(|(_, value)| value.to_owned()));
        if !name.is_empty() {
            // The others are for `python -m scripts.guard` and `node scripts/guard`.
            names.extend([name.to_owned(), name.replace('.', "/") + ".py", format!("{name}.js")]);
        }
    }
    names
}

fn is_script(path: &Path) -> bool {
    let has_ending =
        path.extension().is_some_and(|it| SCRIPT_ENDINGS.iter().any(|ending| it == *ending));
    path.metadata()
        .is_ok_and(|file| file.is_file() && (has_ending || file.permissions().mode() & 0o100 != 0))
}

fn is_same(one: &Path, other: &Path) -> bool {
    let facts = |path: &Path| {
        let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((file.len(), file.permissions().mode() & 0o100))
    };
    match (facts(one), facts(other)) {
        (Some(facts @ (size, _)), Some(other_facts)) if facts == other_facts => {
            size > MAX_COMPARED_BYTES || fs::read(one).ok() == fs::read(other).ok()
        }
        _ => false,
    }
}

#[test]
fn a_script_is_found_however_a_command_names_it() {
    let [original, copy] = [(); 2].map(|()| tempfile::TempDir::with_prefix("my project").unwrap());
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
    for top in [&original, &copy] {
        fs::write(top.path().join("scripts/loads.sh"), r#". "$(dirname "$0")/guard.sh""#).unwrap();
        fs::write(top.path().join("scripts/reads.sh"), "grep -qf $PWD/.deny").unwrap();
        fs::write(top.path().join("scripts/nests.sh"), ". scripts/reads.sh").unwrap();
        fs::write(top.path().join("scripts/imports.py"), "from g import check").unwrap();
    }
    for ignored in [".deny", ".env", "words.local"] {
        fs::write(original.path().join(ignored), "ignored").unwrap();
    }
    let home = tempfile::tempdir().unwrap();
    let project = original.path().to_string_lossy();
    fs::write(home.path().join("mine.sh"), format!("grep -qf '{project}/.deny'")).unwrap();
    fs::write(home.path().join("globs.sh"), format!("cat '{project}'/*.local")).unwrap();
    fs::write(home.path().join("sources.sh"), r#". "$CLAUDE_PROJECT_DIR/.env""#).unwrap();
    fs::write(
        home.path().join("forbids.sh"),
        "case $path in */.env | .env | *.local) exit 2;; esac",
    )
    .unwrap();
    let differs = |line: &&str| {
        let command = [line.replace('@', &project)];
        Scripts::compare(&command, original.path(), copy.path(), Some(home.path())).stale.is_some()
    };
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
        "sh scripts/loads.sh",
        "sh scripts/reads.sh",
        "grep -qf .deny",
        "sh scripts/nests.sh",
        "python3 scripts/imports.py",
        "sh scripts/same.sh --list='@/.deny'",
        "sh ~/globs.sh",
        "test -e '@/.deny' && exit 2",
        "sh '@/scripts/guard.sh'",
        "sh ~/mine.sh",
        "sh $HOME/sources.sh",
        "for guard in scripts/*.sh; do sh $guard; done",
    ];
    assert_eq!(Vec::from_iter(stale.into_iter().filter(|line| !differs(line))), [""; 0]);
    assert!(
        !["sh scripts/same.sh notes.txt", "/bin/true", "sh '@/scripts/same.sh'", "sh ~/forbids.sh"]
            .iter()
            .any(differs)
    );
}
