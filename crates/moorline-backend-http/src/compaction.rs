//! Choosing what to drop from a conversation that no longer fits, and wording its summary.

use moorline_backend::UserMessage;

use crate::clip::clip;
use crate::transcript::{Entry, Transcript, result_weight};

/// No excerpt or result is cut shorter than this, however small the conversation.
pub(crate) const MIN_EXCERPT_BYTES: usize = 2000;
const MIN_LINE_BYTES: usize = 200;

pub(crate) const INSTRUCTIONS: &str = "Summarize the record of a coding agent's work that follows, so \
    that the agent can carry on from the summary alone. Keep what the user asked for, what was decided, \
    which files were changed, what commands showed, and what is left to do. Reply with the summary only.";

/// Whether the request is known not to fit, or only expected not to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    Overflowed,
    Precaution,
}

/// How a conversation is to be made smaller.
pub(crate) enum CompactionPlan {
    /// The latest results are most of the conversation. In a summary the model would not see them,
    /// and would make the same calls again, so each is cut to this weight instead.
    ShortenResults(usize),
    Summarize(Dropped),
}

/// What a summary is to stand for.
pub(crate) struct Dropped {
    pub(crate) keep: usize,
    pub(crate) weight: usize,
    lines: Vec<Line>,
}

struct Line {
    text: String,
    /// Whether it is from an earlier turn that failed before the provider had taken it.
    unanswered: bool,
}

impl CompactionPlan {
    /// `weights` has one for each entry, and `room` is the weight that the conversation may have,
    /// where that is known. `None` if nothing can be dropped but an earlier summary.
    pub(crate) fn new(
        transcript: &Transcript,
        weights: &[usize],
        room: Option<usize>,
        urgency: Urgency,
    ) -> Option<Self> {
        let (entries, total) = (transcript.entries(), weights.iter().sum::<usize>());
        // A request that overflowed within its room has shown that figure to be wrong.
        let room = room.filter(|room| *room < total);
        // The latest results, which the model has not seen yet.
        let unseen = transcript.latest_step().and_then(|at| match &entries[at] {
            Entry::Step(_, outputs) if !outputs.is_empty() => Some((at, outputs)),
            _ => None,
        });
        if let Some((_, outputs)) = unseen {
            let results: usize = outputs.iter().map(result_weight).sum();
            let (too_large, share) = match room {
                Some(room) => (results > room / 3 * 2, room / 2),
                None => (results > total / 2, results / 4),
            };
            let limit = (share / outputs.len()).max(MIN_EXCERPT_BYTES);
            let worth_cutting = (limit + limit / 4).max(2 * MIN_EXCERPT_BYTES);
            if too_large && outputs.iter().any(|output| result_weight(output) > worth_cutting) {
                return Some(Self::ShortenResults(limit));
            }
        }

        // The latest entries stay, as many as fit in a quarter of the room.
        let mut left = room.unwrap_or(total) / 4;
        let mut cut = entries.len();
        for &weight in weights.iter().rev() {
            if weight > left {
                break;
            }
            left -= weight;
            cut -= 1;
        }
        let sparing_unseen = unseen.map_or(cut, |(at, _)| cut.min(at));
        let mut dropped = Dropped::before(sparing_unseen, transcript, weights);
        if dropped.is_none() && urgency == Urgency::Overflowed {
            dropped = Dropped::before(cut, transcript, weights);
        }
        dropped.map(Self::Summarize)
    }
}

impl Dropped {
    fn before(cut: usize, transcript: &Transcript, weights: &[usize]) -> Option<Self> {
        let entries = transcript.entries();
        let dropped = || (0..entries.len()).filter(|at| !transcript.survives(*at, cut));
        dropped().find(|at| !matches!(entries[*at], Entry::Summary(_)))?;
        let unanswered = transcript.unanswered_before_this_turn();
        let lines = (0..cut).flat_map(|at| narrate(&entries[at], unanswered.contains(&at)));
        Some(Self {
            keep: entries.len() - cut,
            weight: dropped().map(|at| weights[at]).sum(),
            lines: lines.collect(),
        })
    }

    /// Leaves out what may be the reason why the provider refused to summarize.
    pub(crate) fn forget_unanswered(&mut self) {
        self.lines.retain(|line| !line.unanswered);
    }

    /// As plain text of about `budget` bytes, never empty. Long lines are shortened first.
    pub(crate) fn excerpt(&self, budget: usize) -> String {
        if self.lines.is_empty() {
            return "Nothing was done yet.".into();
        }
        let budget = budget.max(MIN_EXCERPT_BYTES);
        let texts = || self.lines.iter().map(|line| line.text.as_str());
        let size = |cap: usize| texts().map(|text| text.len().min(cap)).sum::<usize>();
        let mut cap = budget;
        while cap > MIN_LINE_BYTES && size(cap) > budget {
            cap = cap * 3 / 4;
        }
        let lines: Vec<_> = texts().map(|text| clip(text, cap)).collect();
        clip(&lines.join("\n"), budget).into_owned()
    }
}

fn narrate(entry: &Entry, unanswered: bool) -> Vec<Line> {
    let own = |text| Line { text, unanswered: false };
    match entry {
        Entry::User(message) => vec![Line { text: format!("User: {}", message.text), unanswered }],
        Entry::Summary(summary) => vec![own(format!("Earlier: {summary}"))],
        Entry::Step(reply, outputs) => {
            let text = Some(reply.text()).filter(|text| !text.is_empty() && reply.goes_back());
            let calls = reply.calls().zip(outputs).flat_map(|(call, output)| {
                let outcome = if output.is_error { "Error" } else { "Result" };
                [
                    own(format!("Call: {} {}", call.name, call.arguments)),
                    Line { text: format!("{outcome}: {}", output.text), unanswered },
                ]
            });
            text.map(|text| own(format!("Agent: {text}"))).into_iter().chain(calls).collect()
        }
    }
}

/// The message that gives the model a summary.
pub(crate) fn as_message(summary: &str) -> UserMessage {
    UserMessage::new(format!(
        "The conversation was shortened to fit. This summary stands for what was dropped, which may \
         include work already done on the request that follows. Do not repeat that work.\n\n{summary}"
    ))
}
