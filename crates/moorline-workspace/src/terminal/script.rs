//! The shell code around a model's commands.

use moorline_process::Command;

/// Bash where there is one, reading its script from stdin.
pub(super) fn interpreter() -> Command {
    let choose =
        "exec 2>&1; command -v bash >/dev/null && exec bash --noprofile --norc; exec /bin/sh";
    Command::new("/bin/sh").args(["-c", choose])
}

/// Sets up a persistent shell. After each command, and on exit, it writes to descriptor 7:
/// the marker, the status, a newline, a script that restores its state, and the marker again.
///
/// The marker is kept in halves, so that it never appears in `set` or `declare -f`.
pub(super) fn prelude(state: &[u8], marker: &str) -> Vec<u8> {
    let (first, second) = marker.split_at(marker.len() / 2);
    // Unlike `compgen`, these expansions list the variables without forking.
    let names: String = ('a'..='z').chain('A'..='Z').map(|c| format!(r#" "${{!{c}@}}""#)).collect();
    let setup = format!(
        r#"exec 7>&1
if [ -n "${{BASH_VERSION-}}" ]; then eval '__moorline_state() {{
  local __name
  for __name in{names}; do
    case $__name in
      BASH*|COMP_*|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID) ;;
      *) builtin declare -p "$__name" ;;
    esac
  done
  builtin declare -f
  builtin printf "builtin cd -- %q\n" "$PWD"
}}'
else __moorline_state() {{ export __moorline_folder="$PWD"; export -p; echo 'cd "$__moorline_folder"'; }}
fi
__moorline_report() {{
  set +euvx
  command printf '%s%s%s\n' {first} {second} "$1"
  __moorline_state
  command printf '%s%s' {first} {second}
}}
trap '{{ __moorline_report exit; }} >&7 2>/dev/null' EXIT
"#
    );
    [&restore(state), setup.as_bytes()].concat()
}

/// The redirections also undo any `exec >file` when the command ends.
pub(super) fn foreground(command: &str) -> Vec<u8> {
    let after = b" </dev/null >&7 2>&7 7>&1; { __moorline_report $?; } >&7 2>/dev/null\n";
    [&eval(command.as_bytes()), &after[..]].concat()
}

/// The task lasts as long as any job that the command put in the background.
pub(super) fn background(state: &[u8], command: &str) -> Vec<u8> {
    let after = b" </dev/null; __moorline_status=$?; wait; exit $__moorline_status\n";
    [&restore(state), &eval(command.as_bytes()), &after[..]].concat()
}

fn restore(state: &[u8]) -> Vec<u8> {
    [&eval(state), &b" </dev/null >/dev/null 2>&1\n"[..]].concat()
}

/// Quoted, so that an unclosed quote or here-document cannot swallow what follows.
fn eval(code: &[u8]) -> Vec<u8> {
    let pieces: Vec<_> = code.split(|&byte| byte == b'\'').collect();
    [b"eval ' ", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}
