//! Turns the paths of a private copy into those of its original for a hook, and back for the agent.

use std::path::Path;

use moorline_policy::CopiedProject;
use serde_json::{Map, Value};

use crate::{Decision, HookOutcome};

pub(crate) fn input_for_original(input: &Value, copy: &CopiedProject) -> Value {
    let mut input = input.clone();
    move_in_value(&mut input, copy.copy(), copy.original());
    input
}

/// Whether each mention of the original in a rewrite of this input is sure to be found, and can simply be replaced. Not if the
/// agent itself has named the original, or either path has a character that a command must escape.
pub(crate) fn can_move_back(input: &Value, copy: &CopiedProject) -> bool {
    let is_plain = |path: &Path| {
        path.to_string_lossy().chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
    };
    is_plain(copy.original())
        && is_plain(copy.copy())
        && !input["tool_input"].to_string().contains(&*copy.original().to_string_lossy())
}

/// Keeps a rewritten call in the copy, and what the model is told about the copy. The first `earlier_context` texts of
/// the outcome's context are other hooks', and stay as they are.
pub(crate) fn move_answer_to_copy(
    outcome: &mut HookOutcome,
    earlier_context: usize,
    rewritten: Option<&mut Map<String, Value>>,
    copy: &CopiedProject,
) {
    let (from, to) = (copy.original(), copy.copy());
    rewritten
        .into_iter()
        .flat_map(Map::values_mut)
        .for_each(|value| move_in_value(value, from, to));
    outcome.context.iter_mut().skip(earlier_context).for_each(|text| move_in_text(text, from, to));
    if let Decision::Ask(reason) | Decision::Deny(reason) = &mut outcome.decision {
        move_in_text(reason, from, to);
    }
}

fn move_in_value(value: &mut Value, from: &Path, to: &Path) {
    match value {
        Value::String(text) => move_in_text(text, from, to),
        Value::Array(items) => items.iter_mut().for_each(|item| move_in_value(item, from, to)),
        Value::Object(members) => {
            members.values_mut().for_each(|item| move_in_value(item, from, to))
        }
        _ => {}
    }
}

/// Leaves alone the longer paths that merely hold the same letters.
fn move_in_text(text: &mut String, from: &Path, to: &Path) {
    let from = from.to_string_lossy();
    let is_of_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let (mut moved, mut done) = (String::new(), 0);
    for (at, _) in text.match_indices(&*from) {
        let (before, after) = (&text[..at], &text[at + from.len()..]);
        if !before.ends_with(is_of_name) && !after.trim_start_matches('.').starts_with(is_of_name) {
            moved.extend([&text[done..at], &to.to_string_lossy()]);
            done = at + from.len();
        }
    }
    text.replace_range(..done, &moved);
}

#[test]
fn only_the_folder_itself_is_moved() {
    let mut text = "cd /app; cp '/app/a' /app2 /app.old /app-b /srv/app; see /app.".to_owned();
    move_in_text(&mut text, "/app".as_ref(), "/copy".as_ref());
    assert_eq!(text, "cd /copy; cp '/copy/a' /app2 /app.old /app-b /srv/app; see /copy.");
}

#[test]
fn what_an_earlier_hook_said_of_the_original_is_not_moved() {
    let context = vec!["land it in /app".to_owned(), "see /app/notes".to_owned()];
    let mut outcome = HookOutcome { context, ..HookOutcome::default() };
    move_answer_to_copy(&mut outcome, 1, None, &CopiedProject::new("/app", "/copy"));
    assert_eq!(outcome.context, ["land it in /app", "see /copy/notes"]);
}

#[test]
fn a_rewrite_is_not_moved_from_or_to_a_path_that_needs_quotes() {
    let can_move =
        |original, copy| can_move_back(&Value::Null, &CopiedProject::new(original, copy));
    assert!(can_move("/app", "/data/copy"));
    assert!(!can_move("/my app", "/data/copy"));
    assert!(!can_move("/app", "/my data/copy"));
}
