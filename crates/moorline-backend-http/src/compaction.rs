//! Choosing what to drop from a conversation that no longer fits, and wording its summary.

use std::borrow::Cow;

use moorline_backend::{Usage, UserMessage};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::transcript::{Entry, Transcript};

const FORMAT: u32 = 1;
/// No excerpt is cut shorter than this, however small the conversation.
pub(crate) const MIN_EXCERPT_BYTES: usize = 2000;
const MIN_LINE_BYTES: usize = 200;

pub(crate) const INSTRUCTIONS: &str = "Summarize the record of a coding agent's work that follows, so \
    that the agent can carry on from the summary alone. Keep what the user asked for, what was decided, \
    which files were changed, what commands showed, and what is left to do. Reply with the summary only.";

/// The stored state of a compaction event.
#[derive(Deserialize, Serialize)]
pub(crate) struct Compacted {
    format: u32,
    /// How many of the latest entries stay as they are.
    pub(crate) keep: usize,
    /// What writing the summary took.
    pub(crate) usage: Usage,
    pub(crate) cost_usd: Option<f64>,
}

impl Compacted {
    pub(crate) fn state(keep: usize, usage: Usage, cost_usd: Option<f64>) -> Value {
        json!(Self { format: FORMAT, keep, usage, cost_usd })
    }

    pub(crate) fn read(state: &Value) -> Option<Self> {
        Self::deserialize(state).ok().filter(|compacted| compacted.format == FORMAT)
    }
}

pub(crate) struct Plan {
    pub(crate) keep: usize,
    /// The encoded size of what is dropped.
    pub(crate) dropped_bytes: usize,
    lines: Vec<String>,
}

impl Plan {
    /// Keeps the latest entries that fit in a quarter of the conversation's size. `None` if that
    /// would drop nothing but an earlier summary.
    pub(crate) fn new(transcript: &Transcript) -> Option<Self> {
        let (entries, sizes) = (transcript.entries(), transcript.sizes());
        let mut room = transcript.encoded().len() / 4;
        let fits = |size: &&usize| room.checked_sub(**size).map(|left| room = left).is_some();
        let keep = sizes.iter().rev().take_while(fits).count();
        let dropped =
            || (0..entries.len()).filter(|at| !transcript.survives(*at, entries.len() - keep));
        dropped().find(|at| !matches!(entries[*at], Entry::Summary(_)))?;
        let lines = entries[..entries.len() - keep].iter().flat_map(narrate).collect();
        Some(Self { keep, dropped_bytes: dropped().map(|at| sizes[at]).sum(), lines })
    }

    /// What is dropped, as plain text of about `budget` bytes. Long lines are shortened first.
    pub(crate) fn excerpt(&self, budget: usize) -> String {
        let budget = budget.max(MIN_EXCERPT_BYTES);
        let size = |cap: usize| self.lines.iter().map(|line| line.len().min(cap)).sum::<usize>();
        let mut cap = budget;
        while cap > MIN_LINE_BYTES && size(cap) > budget {
            cap = cap * 3 / 4;
        }
        let lines: Vec<_> = self.lines.iter().map(|line| clip(line, cap)).collect();
        clip(&lines.join("\n"), budget).into_owned()
    }
}

fn narrate(entry: &Entry) -> Vec<String> {
    match entry {
        Entry::User(message) => vec![format!("User: {}", message.text)],
        Entry::Summary(summary) => vec![format!("Earlier: {summary}")],
        Entry::Step(said, outputs) => {
            let text = Some(said.text()).filter(|text| !text.is_empty());
            let calls = said.calls().zip(outputs).flat_map(|(call, output)| {
                let outcome = if output.is_error { "Error" } else { "Result" };
                [
                    format!("Call: {} {}", call.name, call.arguments),
                    format!("{outcome}: {}", output.text),
                ]
            });
            text.map(|text| format!("Agent: {text}")).into_iter().chain(calls).collect()
        }
    }
}

pub(crate) fn as_message(summary: &str) -> UserMessage {
    UserMessage::new(format!(
        "The conversation was shortened to fit. This summary stands for what was dropped, which may \
         include work already done on the request that follows. Do not repeat that work.\n\n{summary}"
    ))
}

/// Text of about `limit` bytes at most, with its middle left out.
pub(crate) fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let head = &text[..text.floor_char_boundary(limit / 2)];
    let tail = &text[text.ceil_char_boundary(text.len() - limit / 2)..];
    format!("{head} [...] {tail}").into()
}
