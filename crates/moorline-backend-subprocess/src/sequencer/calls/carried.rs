//! Handles *carried* calls: those that waited for a person when an earlier session ended.
//!
//! No agent can be handed a call, so its model must make such a one again. Until it has, its other calls with effects
//! are held back and its turn does not end. If it will not, the turn fails.

use std::collections::VecDeque;

use moorline_backend::{Action, Approval, Event, ToolCall, ToolOutput};

use super::{ApprovalWait, OpenCall, Turn};
use crate::{
    dialect::Effect,
    resume::{Reminder, as_parked, folder_of},
};

const MAX_REMINDERS: u32 = 2;
const MAX_HELD: u32 = 8;
const HELD: &str = "This call has not run. First make again the call that was waiting for the user, as you were told, and then this one.";

/// What has been done in a turn to have its model make the carried calls again.
#[derive(Default)]
pub(in crate::sequencer) struct CarriedCallCounts {
    reminders: u32,
    held: u32,
}

/// Whether the call is a bare `cd`, which is let through: an agent that is started again has a new shell, and may have
/// to go back to where the carried call was made.
fn only_changes_folder(call: &ToolCall) -> bool {
    matches!(&call.action, Action::Run { command, .. }
        if command.starts_with("cd ") && !command.contains(|it| ";&|<>$`\n".contains(it)))
}

impl OpenCall {
    pub(super) fn is_carried(&self) -> bool {
        self.agents_id.is_none()
    }

    /// The result of a carried call that need not be made again.
    fn answered(&self) -> Option<ToolOutput> {
        match self.request.as_ref().filter(|_| self.is_carried())?.answer.as_ref()? {
            answer if self.call.action.is_question() => Some(ToolOutput::of_answer(answer)),
            Approval::Deny { reason } => Some(ToolOutput::denied(reason)),
            _ => None,
        }
    }

    fn is_due(&self) -> bool {
        self.is_carried() && self.answered().is_none()
    }

    /// Whether `call` repeats this carried call. Commands and questions are compared by their action, since a model
    /// that repeats one may describe it in other words.
    pub(super) fn is_made_again_by(&self, call: &ToolCall) -> bool {
        let is_same = match call.action {
            // Its folder may not be known until it asks.
            Action::Run { ref command, .. } if self.call.action != Action::Other => {
                matches!(&self.call.action, Action::Run { command: old, .. } if old == command)
            }
            Action::Ask { .. } if self.call.action != Action::Other => {
                self.call.action == call.action
            }
            _ => self.call.arguments == call.arguments,
        };
        self.is_carried() && self.call.name == call.name && is_same
    }

    /// Whether `call` is this one in another form: the command with more around it, such as a `cd`, or an edit of the
    /// same files.
    fn is_varied_by(&self, call: &ToolCall) -> bool {
        match (&self.call.action, &call.action) {
            (Action::Run { command: old, .. }, Action::Run { command: new, .. }) => {
                new.contains(old.as_str())
            }
            (old @ Action::Edit { .. }, new) => old == new,
            _ => false,
        }
    }
}

impl Turn {
    /// Takes over a call that waited for approval as `shown`.
    pub(in crate::sequencer) fn carry(&mut self, call: ToolCall, shown: ToolCall) {
        let call = as_parked(&call, &shown);
        let request = Some(ApprovalWait { shown, ticket: None, answer: None });
        self.calls.push(OpenCall { request, ..OpenCall::new(call) });
    }

    /// Why the agent must not make this call, if it is a carried command in another folder than the user was shown. It is
    /// then carried again.
    pub(super) fn turn_back_if_moved(&mut self, place: usize) -> Option<String> {
        let open = &mut self.calls[place];
        let parked = as_parked(&open.call, &open.request.as_ref()?.shown);
        if open.call.action == parked.action {
            return None;
        }
        let reason = format!("This call has not run. It is to run {}.", folder_of(&parked));
        (open.call, open.has_asked) = (parked, false);
        self.activities.finish(&open.agents_id.take()?);
        self.carried_counts.held += 1;
        Some(reason)
    }

    /// The denial for a new call that must wait for a carried one. A variant takes that one's place instead, and does
    /// not get its approval.
    pub(super) fn hold_for_carried(
        &mut self,
        place: usize,
        events: &mut VecDeque<Event>,
    ) -> Option<Approval> {
        let new = &self.calls[place];
        if new.effect == Effect::Read || new.request.is_some() || only_changes_folder(&new.call) {
            return None;
        }
        if let Some(varied) =
            self.calls.iter().position(|old| old.is_due() && old.is_varied_by(&new.call))
        {
            let (ToolCall { id, name, .. }, new) = (&self.calls[varied].call, &new.call.id);
            self.notices.push(format!(
                "call {id} ({name}) never ran: the model made it again in another form, as call {new}, which was judged anew"
            ));
            self.finish(
                varied,
                ToolOutput::error("This call was made again in another form."),
                events,
            );
            return None;
        }
        self.calls.iter().find(|open| open.is_due())?;
        self.carried_counts.held += 1;
        Some(Approval::Deny { reason: HELD.into() })
    }

    /// What to tell a model that has stopped with carried calls left, unless it has been told often enough.
    pub(in crate::sequencer) fn remind(
        &mut self,
        events: &mut VecDeque<Event>,
    ) -> Option<Reminder> {
        if self.carried_counts.reminders == MAX_REMINDERS
            || !self.calls.iter().any(OpenCall::is_carried)
        {
            return None;
        }
        self.carried_counts.reminders += 1;
        let mut finished = Vec::new();
        while let Some((place, output)) =
            self.calls.iter().enumerate().find_map(|(place, open)| Some((place, open.answered()?)))
        {
            let ended = self.finish(place, output, events);
            finished.push((ended.call, ended.output));
        }
        let due = self.calls.iter().filter(|open| open.is_due()).map(|open| open.call.clone());
        Some(Reminder { finished, due: due.collect() })
    }

    pub(in crate::sequencer) fn was_reminded(&self) -> bool {
        self.carried_counts.reminders > 0
    }

    pub(in crate::sequencer) fn has_held_too_many(&self) -> bool {
        self.carried_counts.held > MAX_HELD
    }

    /// Why the turn cannot count as a success, if a carried call is still to be made.
    pub(in crate::sequencer) fn left_undone(&self) -> Option<String> {
        let ToolCall { id, name, .. } = &self.calls.iter().find(|open| open.is_due())?.call;
        Some(format!(
            "call {id} ({name}) never ran: it waited for the user when the agent was stopped, and the model would not make it again"
        ))
    }

    /// The result of a carried call at the end of its turn.
    pub(super) fn give_up(&mut self, place: usize) -> ToolOutput {
        let open = &self.calls[place];
        let ToolCall { id, name, .. } = &open.call;
        let (notice, output) = match open.answered() {
            Some(output) => {
                (format!("the model did not hear the answer to call {id} ({name})"), output)
            }
            None => (
                format!("call {id} ({name}) never ran"),
                ToolOutput::error("This call was not run, because it was not made again."),
            ),
        };
        self.notices.push(notice);
        output
    }
}
