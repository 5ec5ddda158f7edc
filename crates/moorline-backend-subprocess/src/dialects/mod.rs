//! The agents that come with the crate, and what their dialects share.

#[cfg(feature = "acp")]
mod acp;
mod claude;
mod codex;
mod gemini;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use moorline_backend::Approval;
use serde_json::{Value, json};

#[cfg(feature = "acp")]
pub use self::acp::Acp;
pub use self::{claude::Claude, codex::Codex, gemini::Gemini};
use crate::dialect::{Effect, Launch, Outbox, Report, Verdict};

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn protocols() -> Vec<Box<dyn crate::dialect::Protocol>> {
    vec![
        Box::<claude::StreamJson>::default(),
        Box::<codex::AppServer>::default(),
        Box::<gemini::Headless>::default(),
        #[cfg(feature = "acp")]
        Box::<acp::AcpClient>::default(),
    ]
}

/// Lenient reads: agents add, drop and retype fields between releases, and a turn should survive that.
trait Fields {
    fn text(&self) -> &str;
    fn owned(&self) -> Option<String>;
    fn count(&self) -> u64;
    fn items(&self) -> &[Value];
}

impl Fields for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn owned(&self) -> Option<String> {
        self.as_str().map(str::to_owned)
    }

    fn count(&self) -> u64 {
        self.as_u64().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }
}

/// From milliseconds since 1970, or from RFC 3339.
fn time_of(stamp: &Value) -> Option<SystemTime> {
    match stamp.as_u64() {
        Some(ms) => UNIX_EPOCH.checked_add(Duration::from_millis(ms)),
        None => humantime::parse_rfc3339(stamp.as_str()?).ok(),
    }
}

/// Passes on the agent's own time for a line, which is cut to whole milliseconds.
fn report_time(stamp: &Value, out: &mut Outbox) {
    if let Some((time, until)) =
        time_of(stamp).and_then(|time| Some((time, time.checked_add(Duration::from_millis(1))?)))
    {
        out.report(Report::At(time..=until));
    }
}

/// A string, or the text of a list of content blocks.
fn text_of(content: &Value) -> String {
    let blocks = content.items().iter().filter_map(|block| block["text"].as_str());
    content.as_str().into_iter().chain(blocks).collect::<Vec<_>>().join("\n")
}

/// Keeps a message that begins with `/` from running as one of the agent's own commands.
fn not_a_command(text: &str) -> String {
    let zero_width_space = if text.trim_start().starts_with('/') { "\u{200b}" } else { "" };
    format!("{zero_width_space}{text}")
}

/// What the model is told of a call that may not run.
fn denial(approval: &Approval) -> Option<&str> {
    match approval {
        Approval::Allow => None,
        Approval::Deny { reason } if !reason.trim().is_empty() => Some(reason),
        _ => Some("The call was denied."),
    }
}

/// What a hook that follows a call prints, in the form that all three vendors take.
fn context_for_model(event: &Value, text: &str) -> Value {
    match text {
        "" => json!({}),
        _ => json!({"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}),
    }
}

/// The texts under those of the `keys` that an object has.
fn texts_at<'a>(object: &'a Value, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
    keys.iter().filter_map(|key| object[key].as_str())
}

/// The number that `text` starts with.
fn leading_number(text: &str) -> Option<i32> {
    text.split_whitespace().next()?.parse().ok()
}

fn denies(launch: &Launch<'_>, effect: Effect) -> bool {
    matches!(launch.verdict(effect), Verdict::Deny(_))
}

/// Tells of a usage limit that ends at so many seconds since 1970.
fn report_limit(seconds: &Value, out: &mut Outbox) {
    let since_1970 = seconds.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    if let Some(end) = since_1970.and_then(|since| UNIX_EPOCH.checked_add(since)) {
        out.report(Report::LimitedUntil(end));
    }
}
