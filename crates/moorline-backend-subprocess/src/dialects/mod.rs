//! The agents that come with the crate, and what their dialects share.

#[cfg(feature = "acp")]
mod acp;
mod claude;
mod codex;
mod gemini;

use serde_json::Value;

#[cfg(feature = "acp")]
pub use self::acp::Acp;
pub use self::{claude::Claude, codex::Codex, gemini::Gemini};
use crate::dialect::{Effect, Launch, Verdict};

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn protocols() -> Vec<Box<dyn crate::dialect::Protocol>> {
    vec![
        Box::<claude::StreamJson>::default(),
        Box::<codex::AppServer>::default(),
        Box::<gemini::Headless>::default(),
        #[cfg(feature = "acp")]
        Box::<acp::Client>::default(),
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

fn denies(launch: &Launch<'_>, effect: Effect) -> bool {
    matches!(launch.verdict(effect), Verdict::Deny(_))
}
