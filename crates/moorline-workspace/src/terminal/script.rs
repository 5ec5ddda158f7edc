//! The shell code around a model's commands.

use moorline_process::Command;

/// Bash where there is one, reading its script from stdin. All output goes to the stdout pipe, and
/// the stderr pipe becomes descriptor 6.
pub(super) fn interpreter() -> Command {
    let choose =
        "exec 6>&2 2>&1; command -v bash >/dev/null && exec bash --noprofile --norc; exec /bin/sh";
    Command::new("/bin/sh").args(["-c", choose])
}

/// Sets up a persistent shell. After each command, and on exit, it ends the output (descriptor 7)
/// with the marker, and reports on descriptor 6: the status, a newline, a script that restores its
/// state, and the marker. The report has its own pipe so that no job's output can get into it.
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
  command printf '%s%s' {first} {second} >&7
  command printf '%s\n' "$1"
  __moorline_state
  command printf '%s%s' {first} {second}
}}
trap '{{ __moorline_report exit; }} >&6 2>/dev/null' EXIT
"#
    );
    [&restore(state), setup.as_bytes()].concat()
}

/// Naming each of our descriptors makes the shell put it back, whatever `exec` did to it.
pub(super) fn foreground(command: &str) -> Vec<u8> {
    let after = b" </dev/null >&7 2>&7 7>&6 6>&7 7>&1; { __moorline_report $?; } >&6 2>/dev/null\n";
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
