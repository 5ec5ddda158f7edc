//! A tool call as an editor shows it.

use std::path::{Path, PathBuf};

use moorline::{FileEdit, edits_of};
use moorline_backend::{Action, Outcome, ToolCall, ToolOutput, without_dots};
use moorline_store::TaskId;
use serde_json::{Value, json};

use super::content::{self, end_of, fenced};
use crate::output::excerpt;

const MAX_TITLE_CHARS: usize = 200;
const MAX_OUTPUT_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(super) struct Call {
    pub(super) task: TaskId,
    pub(super) call: ToolCall,
    /// Where its paths start.
    pub(super) folder: PathBuf,
    pub(super) is_of_subagent: bool,
}

impl Call {
    /// With the task, since a sub-agent's ids may be the same as its parent's.
    pub(super) fn id(&self) -> String {
        format!("{}/{}", self.task, self.call.id)
    }

    /// All that is known before it runs.
    pub(super) fn describe(&self) -> Value {
        let edits = edits_of(&self.call);
        let locations =
            self.call.action.paths().iter().map(|path| json!({"path": self.path(path)}));
        let by = if self.is_of_subagent { "Sub-agent: " } else { "" };
        json!({
            "toolCallId": self.id(),
            "name": self.call.name,
            "title": format!("{by}{}", excerpt(&self.title(), MAX_TITLE_CHARS)),
            "kind": self.kind(&edits),
            "status": "pending",
            "locations": Vec::from_iter(locations),
            "content": self.diffs(&edits),
            "rawInput": self.call.arguments,
        })
    }

    pub(super) fn started(&self) -> Value {
        json!({"toolCallId": self.id(), "status": "in_progress"})
    }

    pub(super) fn ended(&self, output: &ToolOutput) -> Value {
        let (outcome, remark) = match output.outcome() {
            Outcome::Done => ("done", None),
            Outcome::Denied => ("denied", Some("Denied.".into())),
            Outcome::Interrupted => ("interrupted", Some("Interrupted.".into())),
            _ => ("failed", output.exit_code.map(|code| format!("Exit code {code}."))),
        };
        // A diff would make an edit that failed look like one that was made.
        let edits = if output.is_error { Vec::new() } else { edits_of(&self.call) };
        let mut shown = self.diffs(&edits);
        // With no old text an editor shows a new file, and the journal does not say whether it was one.
        if edits.iter().any(|edit| edit.old.is_none() && edit.new.is_some()) {
            shown.push(words("Written whole; `/diff` shows what it replaced, if anything.".into()));
        }
        shown.extend(remark.map(words));
        if !output.text.trim().is_empty() {
            shown.push(words(fenced("", &end_of(&output.text, MAX_OUTPUT_BYTES))));
        }
        shown.extend(output.images.iter().map(|image| block(content::image(image))));
        json!({
            "toolCallId": self.id(),
            "status": if output.is_error { "failed" } else { "completed" },
            "content": shown,
            "rawOutput": {"outcome": outcome, "exitCode": output.exit_code},
        })
    }

    pub(super) fn diffs(&self, edits: &[FileEdit]) -> Vec<Value> {
        let mut shown = Vec::new();
        for FileEdit { path, old, new, moved_to, .. } in edits {
            match (new, moved_to) {
                (Some(new), _) => shown.push(
                    json!({"type": "diff", "path": self.path(path), "oldText": old, "newText": new}),
                ),
                (None, None) => shown.push(words(format!("Deletes `{path}`."))),
                (None, Some(_)) => {}
            }
            shown.extend(moved_to.iter().map(|to| words(format!("Moves `{path}` to `{to}`."))));
        }
        shown
    }

    pub(super) fn path(&self, path: impl AsRef<Path>) -> String {
        without_dots(&self.folder.join(path)).to_string_lossy().into()
    }

    fn kind(&self, edits: &[FileEdit]) -> &'static str {
        let are_all = |is_moved: bool| {
            let is_such = |it: &FileEdit| it.new.is_none() && it.moved_to.is_some() == is_moved;
            !edits.is_empty() && edits.iter().all(is_such)
        };
        match self.call.action {
            Action::Run { .. } => "execute",
            Action::Edit { .. } if are_all(false) => "delete",
            Action::Edit { .. } if are_all(true) => "move",
            Action::Edit { .. } => "edit",
            Action::Read { .. } => "read",
            Action::Search { .. } => "search",
            Action::Fetch { .. } => "fetch",
            _ => "other",
        }
    }

    fn title(&self) -> String {
        let ToolCall { name, arguments, action, .. } = &self.call;
        let with = |verb: &str, keys: &[&str]| {
            let about = keys.iter().find_map(|key| arguments[key].as_str());
            format!("{verb} {}", about.map_or_else(|| action.paths().join(", "), Into::into))
        };
        match action {
            Action::Run { command, .. } => command.clone(),
            Action::Edit { .. } => with("Edit", &[]),
            Action::Read { .. } => with("Read", &[]),
            Action::Search { .. } => with("Search", &["pattern", "query"]),
            Action::Fetch { url: Some(url), .. } => format!("Fetch {url}"),
            Action::Fetch { .. } => with("Search the web", &["query"]),
            Action::Mcp { server, tool, .. } => format!("{server}: {tool}"),
            Action::Spawn => with("Delegate", &["description", "prompt"]),
            Action::Ask { questions, .. } if !questions.is_empty() => questions[0].text.clone(),
            _ => name.clone(),
        }
    }
}

pub(super) fn words(markdown: String) -> Value {
    block(content::text(markdown))
}

fn block(content: Value) -> Value {
    json!({"type": "content", "content": content})
}
