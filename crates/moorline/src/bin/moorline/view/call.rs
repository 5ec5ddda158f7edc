//! One call: what it does, how it ended, and what its approver has to see.

use anstyle::Style;
use moorline::{FileEdit, edits_of};
use moorline_backend::{Action, Outcome, ToolCall, ToolOutput};
use serde_json::Value;

use super::edit::Diff;
use crate::output::{BAD, FAINT, GOOD, STRONG, WARN, clip, count, excerpt, safe, styled};

/// Why a call waits if no guard has said.
pub(crate) const USUAL_REASON: &str =
    "this task runs with `--approve prompt`, and no rule allows the call";
const LINES_OF_A_SUCCESS: usize = 5;
const LINES_OF_A_FAILURE: usize = 12;
const LINES_OF_A_DIFF: usize = 12;
/// Agents leave out the middle of a longer output, so its lines cannot be counted.
const MAX_UNCUT_BYTES: usize = 8000;
/// Before each line that a model or a tool wrote, so that none can pass for ours, or for a command to a CI runner.
const MARGIN: &str = "  │ ";
const MARGIN_COLUMNS: usize = 4;
/// The arguments of a command that its action, or nothing, says enough about.
const PLAIN_ARGUMENTS: [&str; 11] = [
    "command",
    "cmd",
    "description",
    "title",
    "content",
    "cwd",
    "workdir",
    "dir_path",
    "timeout",
    "timeout_s",
    "yield_time_ms",
];

/// The tool's name and what it does, on one line of at most twice `width`.
pub(crate) fn title(call: &ToolCall, width: usize) -> String {
    let argument = |keys: &[&str]| keys.iter().find_map(|key| call.arguments[key].as_str());
    let gist = match &call.action {
        Action::Run { command, folder, .. } => {
            let folder = folder.iter().map(|folder| format!("(in {folder}) "));
            String::from_iter(folder) + &command.trim().replace('\n', " ⏎ ")
        }
        Action::Edit { paths, .. } | Action::Read { paths, .. } if !paths.is_empty() => {
            paths.join(", ")
        }
        Action::Search { paths, .. } => {
            match (argument(&["query", "pattern", "name"]), paths.join(", ")) {
                (Some(query), place) if !place.is_empty() && place != "." => {
                    format!("{query} in {place}")
                }
                (Some(query), _) => query.into(),
                (None, place) => place,
            }
        }
        Action::Ask { questions, .. } => {
            Vec::from_iter(questions.iter().map(|it| &*it.text)).join(" ")
        }
        Action::Mcp { .. } => call.arguments.to_string(),
        _ => argument(&["url", "query", "prompt", "message", "key", "task_id", "name"])
            .map_or_else(|| call.arguments.to_string(), Into::into),
    };
    let name = excerpt(&call.name, width);
    let gist = excerpt(&gist, 2 * width - name.chars().count() - 6);
    format!("{} {gist}", styled(STRONG, name))
}

/// The lines below its title: the end of its output or a small diff, and then how it ended.
pub(super) fn ending(
    call: &ToolCall,
    output: &ToolOutput,
    shows_diff: bool,
    width: usize,
) -> Vec<String> {
    let is_command = matches!(call.action, Action::Run { .. });
    let text =
        output.text.trim_start_matches("<tool_use_error>").trim_end_matches("</tool_use_error>");
    let text = if is_command { without_status(text) } else { text.into() };
    let bad = |verdict: &str| styled(BAD, format_args!("  ✗ {verdict}"));
    let (mut lines, verdict) = match output.outcome() {
        Outcome::Done if is_command && goes_on(call, output) => {
            (Vec::new(), styled(GOOD, "  ✓ runs in the background"))
        }
        // ACP has no place for an exit code, and Gemini CLI calls every command there a success.
        Outcome::Done if is_command && call.name == "execute" => (
            end_of_output(&text, false, width),
            styled(FAINT, "  · ended, with no failure reported"),
        ),
        Outcome::Done => succeeded(call, &text, shows_diff, width),
        Outcome::Denied => {
            (Vec::new(), format!("{} {}", bad("denied:"), excerpt(&text, 3 * width)))
        }
        Outcome::Interrupted => {
            (Vec::new(), styled(WARN, "  ✗ interrupted; it may have taken effect"))
        }
        Outcome::Failed(Some(code)) => {
            (end_of_output(&text, true, width), bad(&format!("exit {code}")))
        }
        _ if text.trim().lines().count() == 1 => {
            (Vec::new(), format!("{} {}", bad("failed:"), excerpt(&text, 3 * width)))
        }
        _ => (end_of_output(&text, true, width), bad("failed")),
    };
    lines.push(verdict);
    lines
}

fn goes_on(call: &ToolCall, output: &ToolOutput) -> bool {
    let was_asked_to = |key: &&str| call.arguments[key] == true;
    output.in_background
        || ["background", "run_in_background", "is_background"].iter().any(was_asked_to)
}

fn succeeded(call: &ToolCall, text: &str, shows_diff: bool, width: usize) -> (Vec<String>, String) {
    let (lines, verdict) = match &call.action {
        Action::Run { .. } => (end_of_output(text, false, width), "exit 0".into()),
        Action::Edit { .. } => {
            let edits = edits_of(call);
            let Diff { lines, added, removed } = Diff::of(&edits, 1);
            let shown =
                lines.iter().take(LINES_OF_A_DIFF).map(|(style, line)| quoted(*style, line, width));
            let more = lines.len().saturating_sub(LINES_OF_A_DIFF);
            let more = (more > 0).then(|| left_out(more, "more line"));
            let verdict = match added + removed {
                0 => "done".into(),
                // The call does not say what such a file held before.
                _ if edits.iter().all(|edit| edit.old.is_none()) => {
                    format!("wrote {}", count(added, "line"))
                }
                _ => format!("+{added} -{removed}"),
            };
            (shown.chain(more).filter(|_| shows_diff).collect(), verdict)
        }
        Action::Read { .. } | Action::Search { .. } | Action::Fetch { .. } => {
            (Vec::new(), "done".into())
        }
        Action::Ask { .. } => (end_of_output(text, false, width), "answered".into()),
        _ => (end_of_output(text, false, width), "done".into()),
    };
    (lines, styled(GOOD, format_args!("  ✓ {verdict}")))
}

/// A command's output without the words in which each agent tells its model how it ended.
fn without_status(text: &str) -> String {
    let is_status = |line: &str| {
        let line = line.trim_matches(['[', ']']).to_ascii_lowercase();
        let number = ["exit code: ", "exit code ", "process group pgid: "]
            .iter()
            .find_map(|start| line.strip_prefix(start));
        number.is_some_and(|number| number.parse::<i64>().is_ok())
            || ["no output", "(no output)", "(empty)", "(bash completed with no output)"]
                .contains(&&*line)
    };
    let mut lines = Vec::from_iter(text.trim_end().lines());
    // An ACP agent may write it for an editor, as Markdown.
    if let [first, .., "```"] = lines[..]
        && ["```", "```console"].contains(&first)
    {
        lines = lines[1..lines.len() - 1].into();
    }
    while lines.pop_if(|line| is_status(line)).is_some() {}
    // Our own shell may add notes in brackets after the status.
    let notes = lines.iter().rev().take_while(|line| line.starts_with('[')).count();
    let notes = lines.split_off(lines.len() - notes);
    lines.extend(notes.into_iter().filter(|line| !is_status(line)));
    let first = usize::from(lines.first().is_some_and(|line| is_status(line)));
    lines[first..].join("\n")
}

/// The last lines, where a test's verdict is.
pub(super) fn end_of_output(text: &str, has_failed: bool, width: usize) -> Vec<String> {
    let (style, most, width) = match has_failed {
        true => (Style::new(), LINES_OF_A_FAILURE, 3 * width),
        false => (FAINT, LINES_OF_A_SUCCESS, width),
    };
    // Claude Code gives only the start of a long output, after a line that says where all of it is.
    if let Some(preview) = text.strip_prefix("<persisted-output>") {
        return Vec::from_iter(
            preview.trim().lines().take(1).map(|line| quoted(style, line, 3 * width)),
        );
    }
    let lines = text.trim_end().trim_start_matches('\n').lines();
    let earlier = lines.clone().count().saturating_sub(most);
    let shown = lines.skip(earlier).map(|line| {
        // A progress bar draws over itself, and a program's colours are not ours to show.
        let last_drawn = line.rsplit('\r').next().unwrap_or_default();
        quoted(style, anstream::adapter::strip_str(last_drawn).to_string().trim_end(), width)
    });
    let gap = match earlier {
        0 => None,
        _ if text.contains("characters truncated]") => {
            Some(styled(FAINT, "  … the agent has cut this output, perhaps at its end too"))
        }
        _ if text.len() > MAX_UNCUT_BYTES => Some(styled(FAINT, "  … many earlier lines")),
        _ => Some(left_out(earlier, "earlier line")),
    };
    gap.into_iter().chain(shown).collect()
}

fn quoted(style: Style, line: &str, width: usize) -> String {
    styled(FAINT, MARGIN) + &styled(style, clip(line, width - MARGIN_COLUMNS))
}

fn left_out(lines: usize, kind: &str) -> String {
    styled(FAINT, format_args!("  … {}", count(lines, kind)))
}

/// A call that waits for a person, with nothing left out. `edits` are its own, perhaps with more known of the files.
pub(crate) fn request(
    call: &ToolCall,
    edits: &[FileEdit],
    reason: Option<&str>,
    width: usize,
) -> String {
    let whole = |style: Style, text: &str| {
        Vec::from_iter(text.lines().map(|line| styled(FAINT, MARGIN) + &styled(style, safe(line))))
    };
    let name = styled(STRONG, excerpt(&call.name, width));
    let others = |known: &[&str]| {
        let says_more = |(key, value): &(&String, &Value)| {
            !known.contains(&key.as_str()) && !value.is_null() && **value != false
        };
        let others = call.arguments.as_object().into_iter().flatten().filter(says_more);
        Vec::from_iter(others.map(|(key, value)| {
            format!("  with {}: {}", excerpt(key, width), safe(&value.to_string()))
        }))
    };
    let (heading, body) = match &call.action {
        Action::Ask { questions, .. } => {
            let asks = questions.iter().map(|question| {
                format!("{} {}", styled(WARN, "asks:"), safe(&question.to_string()))
            });
            return Vec::from_iter(asks).join("\n");
        }
        Action::Run { command, folder, .. } => {
            let folder = folder
                .iter()
                .map(|folder| format!("  in the folder {}", crate::output::path(folder.as_ref())));
            (
                name,
                [whole(Style::new(), command), folder.collect(), others(&PLAIN_ARGUMENTS)].concat(),
            )
        }
        Action::Edit { .. } if !edits.is_empty() => {
            let diff =
                Diff::of(edits, 3).lines.into_iter().flat_map(|(style, line)| whole(style, &line));
            let everywhere = edits.iter().any(|edit| edit.is_everywhere);
            (
                title(call, width),
                diff.chain(everywhere.then(|| "  wherever that text occurs".into())).collect(),
            )
        }
        _ => (
            name,
            whole(Style::new(), &serde_json::to_string_pretty(&call.arguments).unwrap_or_default()),
        ),
    };
    let reason = reason.unwrap_or(USUAL_REASON);
    let why = format!("  because {}", excerpt(reason, 8 * width));
    [vec![format!("{} {heading}", styled(WARN, "needs approval:"))], body, vec![why]]
        .concat()
        .join("\n")
}

#[test]
fn a_status_is_dropped_before_a_note_too() {
    assert_eq!(without_status("denied\n[exit code 1]\n[the sandbox]"), "denied\n[the sandbox]");
    assert_eq!(without_status("a\n[exit code 1]\nb"), "a\n[exit code 1]\nb");
}
