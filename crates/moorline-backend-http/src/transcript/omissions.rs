//! Taking out of a conversation what a provider will not have, so that it cannot fail every later turn.

use moorline_backend::{Image, ToolOutput, UserMessage};

use super::{Entry, Transcript};
use crate::reply::Omissions;

const IMAGE_NOTE: &str = "[A picture was left out here: the request that held it failed.]";
const MESSAGE_NOTE: &str = "[A message was left out here: the provider refused it.]";
const RESULT_NOTE: &str = "[This call's result was left out: the provider refused it.]";

impl Transcript {
    /// The omissions that would change something.
    pub(crate) fn possible_omissions(&self) -> Omissions {
        let mut possible = Omissions::default();
        let unanswered = self.unanswered_before_this_turn();
        for (at, entry) in self.entries.iter().enumerate() {
            match entry {
                Entry::User(message) => {
                    possible.images |= at < self.turn_start && !message.images.is_empty();
                    possible.unanswered |= unanswered.contains(&at);
                }
                Entry::Step(reply, outputs) => {
                    possible.seals |= reply.has_seals();
                    possible.images |= outputs.iter().any(|output| !output.images.is_empty());
                    possible.unanswered |= unanswered.contains(&at) && !outputs.is_empty();
                }
                Entry::Summary(_) => {}
            }
        }
        possible
    }

    pub(crate) fn omit(&mut self, omissions: Omissions) {
        if omissions.is_empty() {
            return;
        }
        let unanswered = self.unanswered_before_this_turn();
        for (at, entry) in self.entries.iter_mut().enumerate() {
            if omissions.images && (at < self.turn_start || matches!(entry, Entry::Step(..))) {
                entry.remove_images();
            }
            if omissions.unanswered && unanswered.contains(&at) {
                entry.withdraw();
            }
            if omissions.seals
                && let Entry::Step(reply, _) = entry
            {
                reply.remove_seals();
            }
        }
        self.totals.reasoning_content &= !omissions.seals;
        self.totals.gauge.note_rewrite();
        self.revision += 1;
    }

    /// Called when a turn has failed. Pictures that the model never answered are removed at once, since they are by far
    /// the likeliest thing to have been refused. The text stays, since the user may only have named the wrong model.
    pub(super) fn remove_unanswered_images(&mut self) {
        let first = self.latest_step().unwrap_or(0);
        self.entries[first..].iter_mut().for_each(Entry::remove_images);
        self.revision += 1;
    }

    pub(crate) fn unanswered_before_this_turn(&self) -> std::ops::Range<usize> {
        self.latest_step().unwrap_or(0)..self.turn_start
    }
}

impl Entry {
    fn remove_images(&mut self) {
        let remove = |text: &mut String, images: &mut Vec<Image>| {
            if !std::mem::take(images).is_empty() {
                text.extend(["\n\n", IMAGE_NOTE]);
            }
        };
        match self {
            Self::User(message) => remove(&mut message.text, &mut message.images),
            Self::Step(_, outputs) => {
                for output in outputs {
                    remove(&mut output.text, &mut output.images);
                }
            }
            Self::Summary(_) => {}
        }
    }

    /// A step keeps its calls, since the model must know that they were made.
    fn withdraw(&mut self) {
        match self {
            Self::User(message) => *message = UserMessage::new(MESSAGE_NOTE),
            Self::Step(_, outputs) => outputs.fill(ToolOutput::error(RESULT_NOTE)),
            Self::Summary(_) => {}
        }
    }
}
