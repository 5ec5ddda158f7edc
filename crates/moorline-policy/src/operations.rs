//! Breaks a call into the operations that rules are about: commands run, files read and files edited.

use std::path::{Path, PathBuf};

use moorline_backend::{Action, ToolCall, without_dots};

use crate::{
    Place,
    file_words::files_of,
    shell::{Script, Step},
    wrappers::{self, InnerScript, program},
};

/// Git's options that come before its command and take a value.
const GIT_OPTIONS: [&str; 5] = ["-C", "-c", "--git-dir", "--work-tree", "--namespace"];

const MAX_OPERATIONS: usize = 50_000;
/// How many folders deep a script's `cd` is followed.
const MAX_FOLDER_DEPTH: usize = 256;
/// No file can be opened by a longer name.
pub(crate) const MAX_PATH_BYTES: usize = 4096;

pub(crate) enum Operation<'a> {
    /// The ways to write one command. A rule that matches any of them matches it.
    Run(Vec<String>),
    /// An absolute path, and where its links lead.
    Read([PathBuf; 2]),
    Edit([PathBuf; 2]),
    /// The call as a whole.
    Call(&'a ToolCall),
}

/// All that a call does. Working it out blocks, since it follows links.
#[derive(Default)]
pub(crate) struct Operations<'a> {
    /// Allow rules must cover each of these.
    pub(crate) main: Vec<Operation<'a>>,
    /// Only ask and deny rules look at these.
    pub(crate) incidental: Vec<Operation<'a>>,
    /// Not all that it does is known.
    pub(crate) is_partly_unknown: bool,
    /// It is a command line that is past a limit, and so was not followed to its end.
    pub(crate) is_too_intricate: bool,
}

impl<'a> Operations<'a> {
    pub(crate) fn of(call: &'a ToolCall, place: &Place) -> Self {
        let mut operations = Self::default();
        let locate = |path: &String| with_target(&place.folder.join(path));
        match &call.action {
            Action::Run { command, folder, .. } => {
                let start =
                    folder.as_ref().map_or(place.shell_folder.clone(), |it| place.folder.join(it));
                operations.add_script(
                    command,
                    ShellFolder { place, folder: start.clone(), start, outer: Vec::new() },
                );
            }
            Action::Edit { paths, .. } => {
                operations.main.extend(paths.iter().map(locate).map(Operation::Edit))
            }
            Action::Read { paths, .. } | Action::Search { paths, .. } => {
                operations.main.extend(paths.iter().map(locate).map(Operation::Read));
            }
            _ => {}
        }
        operations.is_partly_unknown |= operations.is_too_intricate;
        if operations.main.is_empty() {
            operations.main.push(Operation::Call(call));
        } else {
            operations.incidental.push(Operation::Call(call));
        }
        operations
    }

    fn add_script(&mut self, line: &str, mut shell: ShellFolder<'_>) {
        let Script { steps, is_partly_unknown, is_too_intricate } = Script::parse(line);
        (self.is_partly_unknown, self.is_too_intricate) = (is_partly_unknown, is_too_intricate);
        // For a rule that spans commands, such as `curl * | sh`.
        self.incidental.push(Operation::Run(vec![line.trim().into()]));
        for step in steps {
            self.is_too_intricate |= shell.folder.iter().count() > MAX_FOLDER_DEPTH;
            if self.is_too_intricate {
                return;
            }
            match step {
                Step::ReadsFrom(file) => {
                    self.incidental.extend(shell.locate(&file).map(Operation::Read))
                }
                Step::WritesTo(file) => {
                    self.is_partly_unknown |= file.contains(['$', '`']);
                    let mut places = shell.locate(&file).map(Operation::Edit);
                    self.main.extend(places.next());
                    self.incidental.extend(places);
                }
                Step::SubshellBegins => shell.outer.push(shell.folder.clone()),
                Step::SubshellEnds => shell.folder = shell.outer.pop().unwrap_or(shell.folder),
                Step::Interpreter(layers) => {
                    self.incidental.push(Operation::Run(spellings(&layers)))
                }
                Step::Command(layers) => self.add_command(&layers, &mut shell),
            }
            self.is_too_intricate |= self.incidental.len() >= MAX_OPERATIONS;
        }
    }

    fn add_command(&mut self, layers: &[Vec<String>], shell: &mut ShellFolder<'_>) {
        self.main.push(Operation::Run(layers.iter().map(|words| words.join(" ")).collect()));
        self.incidental.push(Operation::Run(spellings(layers)));
        let Some(words) = layers.last() else { return };
        for command in wrappers::run_by_find(words) {
            let (layers, inner) = wrappers::unwrap(command.to_vec());
            self.is_too_intricate |= matches!(inner, InnerScript::OutOfReach);
            self.main.push(Operation::Run(spellings(&layers)));
        }
        let (read, changed) = files_of(words);
        let reads = read.iter().flat_map(|file| shell.locate(file)).map(Operation::Read);
        let edits = changed.iter().flat_map(|file| shell.locate(file)).map(Operation::Edit);
        let room = MAX_OPERATIONS.saturating_sub(self.incidental.len());
        self.incidental.extend(reads.chain(edits).take(room));
        if let ("cd" | "pushd", Some(folder)) = (program(words), words.get(1)) {
            shell.folder = without_dots(&shell.folder.join(shell.expand(folder)));
        }
    }
}

/// The arguments of each git command in a command line, wherever it stands, without git's own options.
///
/// It misses commands past the limits that rules have, such as nine `eval` deep. A deny [rule](crate::Rules) refuses
/// such a line, so forbid a command with one of those.
///
/// ```
/// let found = moorline_policy::git_commands("make && env A=1 git -C src clean -fd");
/// assert_eq!(found, [["clean", "-fd"]]);
/// ```
pub fn git_commands(line: &str) -> Vec<Vec<String>> {
    let of_git = |step| {
        let Step::Command(mut layers) = step else { return None };
        let words = layers.pop().filter(|words| program(words) == "git")?;
        Some(wrappers::after_options(words.get(1..)?, &GIT_OPTIONS).to_vec())
    };
    Script::parse(line).steps.into_iter().filter_map(of_git).collect()
}

/// Each layer as it is written, without its program's folder, and without git's own options.
fn spellings(layers: &[Vec<String>]) -> Vec<String> {
    let mut spellings = Vec::new();
    for words in layers {
        let (name, arguments) = (program(words), words.get(1..).unwrap_or_default());
        let bare = if name == "git" {
            wrappers::after_options(arguments, &GIT_OPTIONS)
        } else {
            arguments
        };
        spellings.push(words.join(" "));
        spellings.extend(
            [arguments, bare].map(|rest| format!("{name} {}", rest.join(" ")).trim_end().into()),
        );
    }
    spellings
}

/// Follows a script's `cd`.
struct ShellFolder<'a> {
    place: &'a Place,
    start: PathBuf,
    folder: PathBuf,
    /// The folders to go back to when subshells end.
    outer: Vec<PathBuf>,
}

impl ShellFolder<'_> {
    fn expand(&self, word: &str) -> PathBuf {
        let below = |starts: &[&str]| {
            starts.iter().find_map(|start| Path::new(word).strip_prefix(start).ok())
        };
        match (below(&["~", "$HOME", "${HOME}"]), &self.place.home, below(&["$PWD", "${PWD}"])) {
            (Some(rest), Some(home), _) => home.join(rest),
            (.., Some(rest)) => self.folder.join(rest),
            _ => word.into(),
        }
    }

    /// What a word may name, the likeliest first. A `cd` may have failed, and an agent's shell may be in a
    /// subfolder that we do not know of.
    fn locate(&self, word: &str) -> impl Iterator<Item = [PathBuf; 2]> + use<> {
        let path = self.expand(word);
        let mut paths = vec![self.folder.join(&path), self.start.join(&path)];
        paths.extend(
            word.starts_with("../").then(|| self.place.folder.join(word.trim_start_matches("../"))),
        );
        paths.dedup();
        paths.retain(|_| word.len() <= MAX_PATH_BYTES);
        let matched: Vec<_> = paths.iter().flat_map(|path| glob_matches(path)).collect();
        paths.into_iter().chain(matched).map(|path| with_target(&path))
    }
}

/// The files that a glob in the last name stands for.
fn glob_matches(path: &Path) -> Vec<PathBuf> {
    const MAX_ENTRIES: usize = 10_000;
    let name =
        path.file_name().and_then(|name| name.to_str()).filter(|name| name.contains(['*', '?']));
    let (Some(name), Some(folder)) = (name, path.parent()) else { return Vec::new() };
    let glob = wildmatch::WildMatch::new(name);
    let is_meant =
        |found: &str| glob.matches(found) && found.starts_with('.') == name.starts_with('.');
    let entries = folder.read_dir().into_iter().flatten().flatten().take(MAX_ENTRIES);
    entries
        .filter(|entry| is_meant(&entry.file_name().to_string_lossy()))
        .map(|entry| entry.path())
        .collect()
}

/// A path as it is written, and with its links followed.
fn with_target(path: &Path) -> [PathBuf; 2] {
    [without_dots(path), real(path)]
}

/// Follows the links in as much of a path as exists.
pub(crate) fn real(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    without_dots(
        &path
            .ancestors()
            .filter(|start| start.exists())
            .find_map(resolve)
            .unwrap_or_else(|| path.into()),
    )
}
