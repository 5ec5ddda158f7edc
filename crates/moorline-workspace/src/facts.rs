//! Describes the workspace to a model: the system, the date, git's state and the sandbox.

use std::{env::consts, path::Path, time::SystemTime};

use moorline_checkpoint::GitStatus;

use crate::{
    SandboxMode,
    carryover::{Beginning, Carryover, CarryoverLine},
    confine::Confinement,
    jail::Enforcement,
    setup::Setup,
};

/// For one list, or one name, so that the whole stays under 2 KB.
const MAX_LIST_BYTES: usize = 200;

/// The same text for as long as the conversation stays in one folder under the same rules. Blocks.
pub(crate) fn describe(
    setup: &Setup,
    place: &Confinement,
    carryover: &Carryover,
    has_shell: bool,
) -> String {
    let folder = place.folder.to_string_lossy().into_owned();
    let known = carryover.known().beginning.clone().filter(|known| known.folder == folder);
    let beginning = known.unwrap_or_else(|| {
        let beginning = Beginning { folder, facts: as_it_is_now(&place.folder) };
        carryover.record(CarryoverLine::Beginning(beginning.clone()));
        beginning
    });
    let mut lines = vec![
        format!(
            "# Environment\n\n- Working folder: {}. Relative paths in the file tools always start there.",
            shown(&place.folder)
        ),
        beginning.facts,
    ];
    if place.confined {
        lines.push("- The file tools reach only the workspace and $TMPDIR.".into());
    }
    if has_shell {
        lines.push(sandbox(setup, &place.root));
    }
    lines.push("- Scratch files go in $TMPDIR, not in /tmp or the workspace. It does not outlive the task.".into());
    lines.join("\n")
}

fn as_it_is_now(folder: &Path) -> String {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let date = now.split('T').next().unwrap_or(&now);
    format!(
        "- System: {}.\n- Date: {date} (UTC), when this conversation began.\n- Git: {}",
        system(),
        git(folder)
    )
}

fn system() -> String {
    let release = moorline_config::read_text("/etc/os-release");
    let release = release.inspect_err(|error| tracing::debug!(%error, "cannot name the system"));
    let release = release.ok().flatten().unwrap_or_default();
    let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let name = name.map(|name| format!(", {:.60}", name.trim_matches('"'))).unwrap_or_default();
    format!("{} on {}{name}", consts::OS, consts::ARCH)
}

fn git(folder: &Path) -> String {
    let Some(GitStatus { top, branch, commit, unfinished, changed, .. }) = GitStatus::of(folder)
    else {
        return "no readable repository was here when this conversation began.".into();
    };
    let mut text = if top == folder {
        String::new()
    } else {
        format!("the repository starts at {}. ", shown(&top))
    };
    text += &match branch {
        Some(branch) => format!("when this conversation began, it was on branch {}", shown(branch)),
        None => "when this conversation began, HEAD was detached".into(),
    };
    text += &commit.map_or(", with no commits".into(), |commit| format!(" at {commit:.10}"));
    text.extend(unfinished.map(|what| format!(", in the middle of a {what}")));
    text += &match changed.as_deref() {
        None => ". Changes were not looked for".into(),
        Some([]) => ". No tracked file had changes".into(),
        Some(paths) => format!(". Changed and not committed: {}", list(paths.iter().map(shown))),
    };
    text + ". `git status` gives the present state, with untracked files."
}

fn sandbox(setup: &Setup, root: &Path) -> String {
    let options = &setup.options;
    let Enforcement::Sandboxed(lack) = &setup.enforcement else {
        return "- The shell has no sandbox: it can do whatever the user can.".into();
    };
    let more = match &options.writable[..] {
        [] => String::new(),
        folders => format!(", and in {}", list(folders.iter().map(shown))),
    };
    let network = match (lack, &options.hosts[..]) {
        (None, [_, ..]) => {
            "Its network reaches only the hosts that the user has allowed, through the proxy in $HTTPS_PROXY"
        }
        (None, []) if options.no_network => "It has no network, not even loopback",
        _ => "Its network is open",
    };
    let strict = match options.sandbox {
        SandboxMode::Strict => {
            " The user's credentials are hidden, and git's hooks and configuration are read-only."
        }
        _ => "",
    };
    format!(
        "- The shell runs in a sandbox. It can read nearly anything, and write only in {}, git's folder, $TMPDIR and \
         package caches{more}. {network}.{strict} Only the user can allow more, so tell them what you need.",
        shown(root)
    )
}

/// A name that is safe to put in a prompt. Names come from the repository, so none may start a line of its own.
fn shown(name: impl AsRef<Path>) -> String {
    let name = name.as_ref().to_string_lossy().replace(char::is_control, "?");
    match name.floor_char_boundary(MAX_LIST_BYTES) {
        end if end < name.len() => format!("{}…", &name[..end]),
        _ => name,
    }
}

/// As many of the names as fit, and how many more there are.
pub(crate) fn list(names: impl ExactSizeIterator<Item = String>) -> String {
    let (total, mut bytes) = (names.len(), 0);
    let fits = |name: &String| {
        let is_first = bytes == 0;
        bytes += name.len() + 2;
        is_first || bytes <= MAX_LIST_BYTES
    };
    let names: Vec<_> = names.take_while(fits).collect();
    match total - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}
