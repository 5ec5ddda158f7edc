//! The shell code that is wrapped around a model's commands.

use moorline_process::Command;

/// Bash where there is one, reading its script from stdin. All output goes to the stdout pipe, and
/// the stderr pipe becomes descriptor 6.
pub(super) fn interpreter() -> Command {
    let choose =
        "exec 6>&2 2>&1; command -v bash >/dev/null && exec bash --noprofile --norc; exec /bin/sh";
    Command::new("/bin/sh").args(["-c", choose])
}

/// Sets up a persistent shell. After each command, and on exit, it ends the output (descriptor 7)
/// with the marker, and reports on descriptor 6: the status, its folder and its running jobs, each
/// followed by a NUL, then a script that restores its state, and the marker. The report has its own
/// pipe so that no job's output can get into it.
///
/// Options and `IFS` go back to what they were, since a model sets them for one command, as at the
/// top of a script.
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
__moorline_options=$(set +o; shopt -p 2>/dev/null) __moorline_ifs=$IFS
__moorline_usual="$- ${{SHELLOPTS-}} ${{BASHOPTS-}}"
__moorline_report() {{
  set +euvx
  IFS=$__moorline_ifs
  [ "$- ${{SHELLOPTS-}} ${{BASHOPTS-}}" = "$__moorline_usual" ] || eval "$__moorline_options" >/dev/null
  command printf '%s%s' {first} {second} >&7
  command printf '%s\0' "$1"
  command pwd -P; command printf '\0'
  command jobs -rl; command printf '\0'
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
    let after = " </dev/null >&7 2>&7 7>&6 6>&7 7>&1; \
        { __moorline_status=$?; [ -z \"${BASH_VERSION-}\" ] || trap - ERR DEBUG RETURN; } >/dev/null 2>&1; \
        { __moorline_report $__moorline_status; } >&6 2>/dev/null\n";
    [&eval(command.as_bytes()), after.as_bytes()].concat()
}

/// The task lasts as long as any job that the command put in the background.
pub(super) fn background(state: &[u8], command: &str) -> Vec<u8> {
    let after = b" </dev/null; __moorline_status=$?; wait; exit $__moorline_status\n";
    [&restore(state), &eval(command.as_bytes()), &after[..]].concat()
}

fn restore(state: &[u8]) -> Vec<u8> {
    [&eval(state), &b" </dev/null >/dev/null 2>&1\n"[..]].concat()
}

/// The state of a shell that has only changed its folder.
pub(super) fn enter(folder: &str) -> Vec<u8> {
    [b"cd -- ", &quote(folder.as_bytes())[..], b"\n"].concat()
}

/// Quoted, so that an unclosed quote or here-document cannot swallow what follows.
fn eval(code: &[u8]) -> Vec<u8> {
    [b"eval ' '", &quote(code)[..]].concat()
}

fn quote(text: &[u8]) -> Vec<u8> {
    let pieces: Vec<_> = text.split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}
