//! Ends a turn: closes its open calls, and corrects the result that the agent gave by what is known to have happened.

use moorline_backend::{EventKind, ToolOutput, Trouble, TurnResult};
use moorline_gateway::Shortfall;
use serde_json::{Value, json};

use super::{DriverAction, MAX_UNREADABLE_REPLIES, Sequencer};
use crate::{resume, schema};

impl Sequencer {
    pub(super) fn conclude(&mut self, mut result: TurnResult) -> Option<DriverAction> {
        let (mut turn, events) = (self.turn.take()?, &mut self.events);
        let claims_success = !result.is_error;
        self.left_jobs = turn.activities.jobs().into();
        // Codex leaves the call of a background job open.
        for job in self.left_jobs.iter().filter(|_| self.keeps_jobs && claims_success) {
            let output = ToolOutput::ok("It goes on in the background.").with_background(true);
            if let Some(place) = turn.find(job) {
                turn.finish(place, output, events);
            }
        }
        self.has_left_calls = !turn.calls.is_empty();
        if let Some(why) = turn.left_undone().filter(|_| claims_success) {
            (result.is_error, result.text, result.structured) = (true, why, None);
        }
        turn.finish_all(events);
        // Gemini CLI takes whatever text has come for the answer, and a blocked prompt for a broken stream.
        let is_misread = |shortfall: &Shortfall| {
            claims_success
                || (*shortfall == Shortfall::Refused && result.trouble == Some(Trouble::Provider))
        };
        result = match turn.shortfall.filter(is_misread) {
            _ if turn.unreadable >= MAX_UNREADABLE_REPLIES => {
                TurnResult::troubled(Trouble::Provider, "the provider's replies cannot be read")
            }
            Some(Shortfall::Cut) => {
                TurnResult::troubled(Trouble::Provider, "the model's reply was cut off")
            }
            Some(Shortfall::OutOfTokens) => {
                TurnResult::error("the model's reply reached the output limit")
            }
            Some(Shortfall::Refused) => {
                TurnResult::error("the provider refused the prompt or the model's reply")
            }
            Some(Shortfall::MalformedCall) => {
                TurnResult::error("the model's last tool call was malformed")
            }
            Some(_) => TurnResult::error("the provider stopped the model's reply before its end"),
            None => result,
        };
        if result.trouble.is_some() {
            result = result.with_reset(turn.limited_until);
        }
        if result.is_error && result.trouble.is_none() && turn.has_unseen_picture {
            result.provider_state = Some(resume::picture_refused());
        }
        if !result.is_error {
            turn.reply.flush(events);
            if !turn.reply.text.is_empty() {
                turn.commit(events);
            }
            if result.text.is_empty() {
                result.text = turn.last_text;
            }
            if result.text.trim().is_empty() && result.structured.is_none() {
                (result.is_error, result.text) = (true, "the model's reply was empty".into());
            } else if let Some(schema) = &self.schema {
                schema::enforce(schema, &mut result);
            }
        } else if result.text.trim().is_empty() {
            result.text = format!("{} failed and gave no reason", self.dialect);
        }
        turn.spending.settle(&mut result, &self.pricing);
        if let Some(name) = self.kept_as.as_deref().filter(|_| !result.is_error)
            && let Value::Object(state) = result.provider_state.get_or_insert(json!({}))
        {
            state.insert(resume::KEPT.into(), name.into());
            if !self.left_jobs.is_empty() {
                state.insert(resume::LEFT_JOBS.into(), true.into());
            }
        }
        result.num_turns = turn.replies;
        result.notices.append(&mut turn.notices);
        self.last_turn_failed = result.is_error;
        events.push_back(EventKind::Result(result).into());
        Some(DriverAction::EndTurn { untaken: turn.steers })
    }
}
