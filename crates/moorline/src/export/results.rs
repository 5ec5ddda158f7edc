//! A stored result as the model was told it.

use std::collections::BTreeSet;

use moorline_backend::{Action, ToolCall, ToolOutput};

use super::{ANY, calls::is_to_host, run::AgentKind};

/// Codex and Gemini CLI cut longer output for the model, at places of their own.
const MAX_WHOLE_BYTES: usize = 8000;
const KEPT_BYTES: usize = 1000;

/// What a replay's request must show for this call, as a pattern of the fake provider's.
pub(super) fn expected(
    agent: AgentKind,
    call: &ToolCall,
    output: Option<&ToolOutput>,
    notes: &mut BTreeSet<String>,
) -> String {
    let name = &call.name;
    let Some(output) = output.filter(|output| !output.interrupted) else {
        notes.insert(format!("a call of `{name}` was cut off, but a replay runs it to its end"));
        return ANY.into();
    };
    let mut text = output.text.clone();
    if matches!(agent, AgentKind::Codex | AgentKind::Gemini | AgentKind::Acp)
        && text.len() > MAX_WHOLE_BYTES
    {
        notes.insert(format!(
            "of a long result of `{name}`, only the start and the end are compared"
        ));
        let middle =
            text.floor_char_boundary(KEPT_BYTES)..text.floor_char_boundary(text.len() - KEPT_BYTES);
        text.replace_range(middle, ANY);
    }
    let is_command = matches!(call.action, Action::Run { .. });
    let code = output.exit_code;
    match agent {
        AgentKind::Http | AgentKind::Claude => text,
        // Codex drops the reason's full stop.
        _ if output.denied => lines_in_order(text.trim_end_matches('.')),
        _ if is_to_host(call) => lines_in_order(&text),
        AgentKind::Codex if is_command && (code.is_some() || !output.is_error) => {
            format!("Process exited with code {}\nOutput:\n{text}", code.unwrap_or(0))
        }
        AgentKind::Codex if name == "apply_patch" && !output.is_error => {
            format!("{ANY}Success. Updated the following files:{ANY}")
        }
        AgentKind::Gemini if is_command && (code.is_some() || !output.is_error) => {
            let text = if text.is_empty() { "(empty)" } else { &text };
            let code = code.map(|code| format!("\nExit Code: {code}")).unwrap_or_default();
            format!("Output: {text}{code}")
        }
        AgentKind::Acp if is_command => {
            notes.insert(
                "a command's output need only contain the recorded lines, and its exit code is not compared".into(),
            );
            lines_in_order(&text)
        }
        AgentKind::Mock if !is_command => lines_in_order(&text),
        _ => {
            notes.insert(format!(
                "results of `{name}` are not compared: the journal lacks what the model was told"
            ));
            ANY.into()
        }
    }
}

/// For an agent that puts words of its own around a result, or pads or fences it for display.
fn lines_in_order(text: &str) -> String {
    let lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("```"));
    lines.flat_map(|line| [ANY, line]).chain([ANY]).collect()
}
