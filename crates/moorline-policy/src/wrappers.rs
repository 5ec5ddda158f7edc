//! Looks through the programs that run another command, such as `sudo`, `timeout` and `bash -c`.

/// How many wrappers in a row are looked through.
const MAX_WRAPPERS: usize = 16;
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ksh", "ash"];

/// Each name, its options that take a value, and how many operands come before the command.
#[rustfmt::skip]
const WRAPPERS: &[(&str, &[&str], usize)] = &[
    ("builtin", &[], 0),
    ("command", &[], 0),
    ("doas", &["-u", "-C"], 0),
    ("env", &["-u", "--unset", "-C", "--chdir"], 0),
    ("exec", &["-a"], 0),
    ("flock", &["-w", "--timeout", "-E"], 1),
    ("ionice", &["-c", "-n"], 0),
    ("nice", &["-n", "--adjustment"], 0),
    ("nohup", &[], 0),
    ("setsid", &[], 0),
    ("stdbuf", &["-i", "-o", "-e"], 0),
    ("sudo", &["-u", "--user", "-g", "--group", "-C", "-D", "-h", "-p", "-R", "-T"], 0),
    ("time", &["-f", "-o"], 0),
    ("timeout", &["-k", "--kill-after", "-s", "--signal"], 1),
    ("xargs", &["-a", "-d", "-E", "-I", "-L", "-n", "-P", "-s"], 0),
];

/// What the innermost command has a shell run.
pub(crate) enum InnerScript {
    Nothing,
    Script(String),
    /// Whatever comes on its standard input.
    Input,
    /// It lies behind too many wrappers to tell.
    OutOfReach,
}

/// The command's words, then those of each command that it wraps.
pub(crate) fn unwrap(words: Vec<String>) -> (Vec<Vec<String>>, InnerScript) {
    let layers: Vec<_> =
        std::iter::successors(Some(words), |words| wrapped(words)).take(MAX_WRAPPERS + 1).collect();
    let inner = match layers.last() {
        Some(words) if wrapped(words).is_some() => InnerScript::OutOfReach,
        Some(words) => script_of(words),
        None => InnerScript::Nothing,
    };
    (layers, inner)
}

/// The program's name, without its folder.
pub(crate) fn program(words: &[String]) -> &str {
    words.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
}

/// Whether a word sets a variable that decides which code a command runs.
pub(crate) fn changes_programs(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| {
        ["PATH", "BASH_ENV", "ENV", "NODE_OPTIONS", "PAGER", "EDITOR"].contains(&name)
            || ["LD_", "DYLD_", "GIT_"].iter().any(|start| name.starts_with(start))
    })
}

/// The words after the options, of which those in `with_value` take the next word along.
pub(crate) fn after_options<'a>(mut words: &'a [String], with_value: &[&str]) -> &'a [String] {
    while let [option, rest @ ..] = words
        && option.starts_with('-')
    {
        words =
            if with_value.contains(&&**option) { rest.get(1..).unwrap_or_default() } else { rest };
    }
    words
}

fn wrapped(words: &[String]) -> Option<Vec<String>> {
    let (name, arguments) = (program(words), words.get(1..)?);
    // This only asks where a program is.
    if name == "command" && arguments.first().is_some_and(|it| it.eq_ignore_ascii_case("-v")) {
        return None;
    }
    let (_, with_value, operands) = WRAPPERS.iter().find(|(wrapper, ..)| *wrapper == name)?;
    let command = after_options(arguments, with_value).get(*operands..)?;
    let command: Vec<_> = command.iter().skip_while(|word| word.contains('=')).cloned().collect();
    (!command.is_empty()).then_some(command)
}

fn script_of(words: &[String]) -> InnerScript {
    let arguments = words.get(1..).unwrap_or_default();
    let is_dash_c =
        |word: &String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    match program(words) {
        "eval" => InnerScript::Script(arguments.join(" ")),
        "watch" => InnerScript::Script(after_options(arguments, &["-n", "--interval"]).join(" ")),
        shell if SHELLS.contains(&shell) => {
            let operands = after_options(arguments, &["-o", "-eo", "-euo", "-O"]);
            let options = &arguments[..arguments.len() - operands.len()];
            match operands.first() {
                Some(script) if options.iter().any(is_dash_c) => {
                    InnerScript::Script(script.clone())
                }
                Some(_) => InnerScript::Nothing,
                None => InnerScript::Input,
            }
        }
        _ => InnerScript::Nothing,
    }
}

/// The commands that `find` runs for what it finds.
pub(crate) fn run_by_find(words: &[String]) -> impl Iterator<Item = &[String]> {
    let starts = words.split(|word| ["-exec", "-execdir", "-ok", "-okdir"].contains(&&**word));
    let starts = starts.skip(1).filter(|_| program(words) == "find");
    starts.filter_map(|rest| rest.split(|word| word == ";" || word == "+").next())
}
