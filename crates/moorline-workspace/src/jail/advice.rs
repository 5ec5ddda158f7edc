//! Guesses from a command's output that the sandbox stopped it. The kernel does not say.

use std::path::Path;

use crate::confine::Confinement;

/// The last line that has one of `signs`. In a command that worked, the sign must end the line as
/// it does in an error message, so that merely printing such words is not enough.
fn line_with<'a>(output: &'a str, failed: bool, signs: &[&str]) -> Option<&'a str> {
    output.lines().rev().map(str::trim).find(|line| {
        let line = line.to_lowercase();
        signs.iter().any(|sign| {
            if failed { line.contains(sign) } else { line.ends_with(&format!(": {sign}")) }
        })
    })
}

const DENIED: [&str; 2] = ["permission denied", "eacces"];

pub(super) fn on_network(output: &str, failed: bool, names_flags: bool) -> Option<String> {
    let signs = [
        "could not resolve",
        "name resolution",
        "eai_again",
        "failed to connect",
        "couldn't connect",
        "tunnel",
        "not an allowed host",
    ];
    let about_socket = |line: &&str| {
        ["connect", "socket", "listen", "bind", "/dev/tcp", "urlopen"]
            .iter()
            .any(|word| line.contains(word))
    };
    line_with(output, failed, &signs).or(line_with(output, failed, &DENIED).filter(about_socket))?;
    let remedy = if names_flags {
        "; the user can allow a host with `--allow-host HOST[:PORT]`"
    } else {
        ""
    };
    Some(format!("the sandbox limits the network, which may be what stopped a command{remedy}"))
}

pub(super) fn on_git(output: &str, names_flags: bool) -> Option<String> {
    let signs = ["read-only file system", "device or resource busy"];
    // Git may go on after such an error, so the sign counts wherever it stands in its line.
    let failed = true;
    line_with(output, failed, &signs)
        .filter(|line| line.contains("config") || line.contains("hooks"))?;
    let sandbox = if names_flags { "`--sandbox strict`" } else { "the sandbox" };
    Some(format!(
        "{sandbox} keeps git's hooks and configuration read-only; `git -c NAME=VALUE` sets a value for one command"
    ))
}

/// The line in which a command says that it was denied a file.
pub(super) fn denial(output: &str, failed: bool) -> Option<&str> {
    line_with(output, failed, &DENIED).filter(|line| !line.contains("(publickey"))
}

/// Blocks.
pub(super) fn on_files(line: &str, place: &Confinement, names_flags: bool) -> Option<String> {
    let words = line.split(|c: char| c.is_whitespace() || "'\"`‘’:,()".contains(c));
    let resolve = |word: &str| crate::confine::real_path(&place.folder.join(word));
    let hidden_above = |path: &Path| place.hidden.iter().any(|hidden| path.starts_with(hidden));
    // A word with no slash, such as `.env`, counts as a path only if it names something hidden.
    let is_path = |word: &&str| word.contains('/') || place.hidden.contains(&resolve(word));
    let path = words.filter(is_path).map(resolve).next_back();
    let shown = path.as_deref().map(|path| format!(" ({})", path.display())).unwrap_or_default();
    let hidden_beside =
        |path: &Path| place.hidden.iter().any(|h| path.parent().is_some_and(|p| h.starts_with(p)));
    let remedy = match names_flags {
        true => {
            "; the user can allow another folder with `--allow-write DIR`, or use `--sandbox off`"
        }
        false => "",
    };
    match path.as_deref() {
        Some(path) if hidden_above(path) => Some(format!(
            "the sandbox hides Moorline's own data, and what the user keeps private{shown}"
        )),
        Some(path) if path.starts_with(&place.root) && !hidden_beside(path) => None,
        _ => Some(format!(
            "the sandbox may have stopped a command{shown}: it allows writes in the workspace and in $TMPDIR{remedy}"
        )),
    }
}

#[test]
fn a_hidden_file_is_known_by_its_bare_name() {
    let place = Confinement {
        root: "/project".into(),
        folder: "/project".into(),
        confined: true,
        hidden: ["/project/.env".into()].into(),
        protected: [].into(),
        scratch: None,
    };
    let advice = |line| on_files(line, &place, true).unwrap();
    assert!(advice("cat: .env: Permission denied").ends_with("keeps private (/project/.env)"));
    assert!(advice("touch: other: Permission denied").contains("--allow-write"));
}
