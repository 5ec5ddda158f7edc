//! Waits for the answers to the questions and approvals that an agent CLI had open when it was stopped.
//!
//! Such an agent cannot be handed a call, and its model might not ask again in the same words. So it is started only
//! once all are answered. An answer or a denial then is the call's result already, and the backend tells the model of
//! it.

use moorline_backend::{Approval, EventKind, ToolCall, ToolOutput};

use crate::{Record, driver::Driver, signals::Halt};

impl Driver<'_> {
    /// Returns once each has its answer.
    pub(crate) async fn await_answers(&mut self) -> Result<(), Halt> {
        self.record_answers()?;
        let unanswered = self.unanswered_calls();
        if unanswered.is_empty() {
            return Ok(());
        }
        // The requests are journalled again, so that whoever watches this attach sees them, such as a person at its
        // terminal.
        for call in unanswered {
            let turn = self.journal.ledger.open_turn.as_ref();
            let reason = turn.and_then(|turn| turn.reasons.get(&call.id).cloned());
            self.journal.append(Record::Agent(EventKind::approval_request_for(call, reason)))?;
        }
        self.journal.commit().await?;
        self.waiter.leave_place();
        while !self.unanswered_calls().is_empty() {
            self.journal.flush().await?;
            self.signals.next().await?;
            self.signals.read_inbox().await?;
            self.record_answers()?;
        }
        self.signals.unless_halted(self.waiter.take_place()).await
    }

    fn waiting_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.journal.ledger.open_turn.iter().flat_map(|turn| &turn.awaiting_approval)
    }

    fn unanswered_calls(&self) -> Vec<ToolCall> {
        let is_open = |call: &&ToolCall| self.signals.inbox.answer_to(call).is_none();
        self.waiting_calls().filter(is_open).cloned().collect()
    }

    fn record_answers(&mut self) -> Result<(), Halt> {
        for call in Vec::from_iter(self.waiting_calls().cloned()) {
            let Some(approval) = self.signals.inbox.answer_to(&call).cloned() else { continue };
            let output = match &approval {
                _ if call.action.is_question() => ToolOutput::of_answer(&approval),
                Approval::Deny { reason } => ToolOutput::denied(reason),
                // Only the agent can run it.
                _ => continue,
            };
            let call_id = call.id;
            self.journal.append(Record::Approval { call_id: call_id.clone(), approval })?;
            self.journal.append(Record::Agent(EventKind::ToolResult { call_id, output }))?;
        }
        Ok(())
    }
}
