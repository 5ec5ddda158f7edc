//! Works out a task's state by applying its journal's records in order. A driver always reads them all, so
//! what it works from cannot disagree with the journal.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use moorline_backend::{CallId, EventKind, ToolCall, TurnReport, TurnResult};
use serde_json::Value;

use crate::{
    CheckResult, Entry, MessageId, Pause, Record, Settlement, Spend, denials::Denials,
    failover::AgentHistory, inbox::InboxState, recap::Recap,
};

/// A turn that has begun and has not ended.
#[derive(Debug, Default)]
pub(crate) struct OpenTurn {
    /// The messages that this turn answers.
    pub(crate) messages: Vec<MessageId>,
    pub(crate) result: Option<TurnResult>,
    /// Whether there is output that no whole reply has committed.
    pub(crate) partial_reply: bool,
    /// Whether the last thing committed is a reply with no calls, so that finishing costs nothing more.
    pub(crate) answered: bool,
    /// The tool of each call that has no result.
    pub(crate) open_calls: HashMap<CallId, String>,
    pub(crate) awaiting_approval: Vec<ToolCall>,
    /// Why those wait, where a guard has said.
    pub(crate) reasons: HashMap<CallId, String>,
    uncommitted_calls: Vec<CallId>,
    spend: Spend,
}

#[derive(Debug)]
pub(crate) struct LastCheck {
    pub(crate) turn: u32,
    pub(crate) result: CheckResult,
    pub(crate) output: String,
}

/// The state of a task, as far as its journal has been read.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// How many turns have begun.
    pub(crate) turns: u32,
    pub(crate) open_turn: Option<OpenTurn>,
    pub(crate) last_turn: Option<Settlement>,
    /// The messages that `last_turn` answered.
    pub(crate) last_answered: Vec<MessageId>,
    /// The prompt of the next turn, if a guard was not content with the last, and the messages that it is to answer.
    pub(crate) go_on: Option<(String, Vec<MessageId>)>,
    /// Each message that the agent has taken. Their replies are not kept, since they would grow with the journal.
    pub(crate) taken: HashSet<MessageId>,
    pub(crate) started_calls: HashSet<CallId>,
    pub(crate) model: Option<String>,
    pub(crate) pinned: Option<Value>,
    pub(crate) moved_to: Option<PathBuf>,
    pub(crate) folder: Option<PathBuf>,
    pub(crate) snapshots: Vec<String>,
    pub(crate) snapshots_before_turns: usize,
    pub(crate) notices: Vec<String>,
    pub(crate) denied_egress: Vec<String>,
    /// Set while the last record is a pause.
    pub(crate) pause: Option<Pause>,
    pub(crate) completion: Option<Settlement>,
    pub(crate) agents: AgentHistory,
    /// The latest run of the check, unless it passed and another turn has begun.
    pub(crate) check: Option<LastCheck>,
    /// Whether a request had no price, so that the cost is too low.
    pub(crate) has_unpriced: bool,
    pub(crate) denials: Denials,
    ended_turns: Spend,
}

impl Ledger {
    pub(crate) fn spend(&self) -> Spend {
        let mut spend = self.ended_turns;
        if let Some(turn) = &self.open_turn {
            spend.add(turn.spend.usage, turn.spend.cost_usd);
        }
        spend
    }

    /// `None` while the task waits for something, which a recap has no room for.
    pub(crate) fn recap(&self, backend: Option<String>) -> Option<Recap> {
        let turn = self.open_turn.as_ref();
        let is_waiting = turn.is_some_and(|turn| !turn.awaiting_approval.is_empty())
            || self.agents.wakes_at_ms.is_some()
            || self.pause.is_some();
        (!is_waiting && self.completion.is_none()).then(|| Recap {
            backend,
            ended_turns_usd: self.ended_turns.cost_usd,
            has_open_turn: turn.is_some(),
            open_turn_usd: turn.and_then(|turn| turn.spend.cost_usd),
        })
    }

    /// A ledger that knows only what `recap` says.
    pub(crate) fn after(recap: &Recap) -> Self {
        let costing = |cost_usd| Spend { cost_usd, ..Spend::default() };
        let turn = OpenTurn { spend: costing(recap.open_turn_usd), ..OpenTurn::default() };
        Self {
            ended_turns: costing(recap.ended_turns_usd),
            open_turn: recap.has_open_turn.then_some(turn),
            ..Self::default()
        }
    }

    /// The calls that wait for a person, and for which `inbox` has no answer.
    pub(crate) fn unanswered_calls(&self, inbox: &InboxState) -> impl Iterator<Item = &ToolCall> {
        let turn = self.open_turn.iter().filter(|_| self.completion.is_none());
        turn.flat_map(|turn| &turn.awaiting_approval).filter(|call| inbox.answer_to(call).is_none())
    }

    /// Adds what the whole task spent and reported to how it ended.
    pub(crate) fn sum_up(&self, ending: Settlement, ended_ms: u64) -> Settlement {
        let Spend { usage, cost_usd } = self.spend();
        let (denied_egress, notices) = (self.denied_egress.clone(), self.notices.clone());
        let folder = self.folder.clone();
        let check = self.check.as_ref().map(|last| last.result);
        let denials = self.denials.of_task.clone();
        Settlement {
            usage,
            cost_usd,
            denials,
            denied_egress,
            notices,
            folder,
            check,
            ended_ms,
            ..ending
        }
    }

    pub(crate) fn has_answered(&self, message: &MessageId) -> bool {
        let open = self.open_turn.as_ref().map(|turn| &turn.messages);
        let open = open.or(self.go_on.as_ref().map(|(_, messages)| messages));
        self.taken.contains(message) && !open.is_some_and(|open| open.contains(message))
    }

    /// As `apply`. If the entry ends a turn, gives the messages that it answers and their reply.
    pub(crate) fn apply_for_reply(&mut self, entry: &Entry) -> Option<(&[MessageId], &Settlement)> {
        self.apply(entry);
        let reply = self.last_turn.as_ref();
        let reply = reply.filter(|_| matches!(entry.record, Record::TurnEnded { .. }))?;
        Some((&self.last_answered, reply))
    }

    pub(crate) fn apply(&mut self, entry: &Entry) {
        let pause = self.pause.take();
        self.agents.apply(entry);
        self.denials.apply(&entry.record);
        match &entry.record {
            Record::Unknown { .. } => self.pause = pause,
            Record::Pinned { configuration } => self.pinned = Some(configuration.clone()),
            Record::Moved { workspace } => self.moved_to = Some(workspace.clone()),
            Record::Isolated { folder } => self.folder = Some(folder.clone()),
            Record::TurnStarted { turn, message, blocked, .. } => {
                self.turns = *turn;
                self.check.take_if(|last| last.result.passed);
                self.open_turn = Some(OpenTurn {
                    result: blocked.as_ref().map(TurnResult::error),
                    messages: self.go_on.take().map(|(_, messages)| messages).unwrap_or_default(),
                    ..OpenTurn::default()
                });
                self.take_message(message.id.as_deref());
            }
            Record::ReplyAbandoned => {
                if let Some(turn) = &mut self.open_turn {
                    turn.abandon_reply();
                }
            }
            Record::Approval { call_id, .. } => {
                if let Some(turn) = &mut self.open_turn {
                    turn.stop_asking(call_id);
                }
            }
            Record::Snapshot { name } => {
                self.snapshots.push(name.clone());
                self.snapshots_before_turns += usize::from(self.turns == 0);
            }
            Record::TurnEnded { report, .. } => {
                self.note_report(report);
                self.end_turn(report, entry.at_ms);
            }
            Record::TurnStopped { report, .. } => self.note_report(report),
            Record::Checked { turn, attempt, passed, output } => {
                let result = CheckResult { passed: *passed, attempts: *attempt };
                self.check = Some(LastCheck { turn: *turn, result, output: output.clone() });
            }
            Record::AgentChosen { .. }
            | Record::Waiting { .. }
            | Record::StepStarted(_)
            | Record::StepEnded(_) => {}
            Record::Notice { text } => add_new(&mut self.notices, [text]),
            Record::Paused(pause) => self.pause = Some(pause.clone()),
            Record::Completed(settlement) => self.completion = Some(settlement.clone()),
            Record::Agent(event) => self.apply_event(event),
        }
    }

    fn apply_event(&mut self, event: &EventKind) {
        match event {
            EventKind::Init { model: Some(model), .. } => self.model = Some(model.clone()),
            EventKind::UserMessage { message, .. } => self.take_message(message.id.as_deref()),
            EventKind::ToolStarted { call_id, .. } => {
                self.started_calls.insert(call_id.clone());
            }
            EventKind::Spent { cost_usd: None, usage, .. } => {
                self.has_unpriced |= usage.total() > 0
            }
            EventKind::Result(result) => add_new(&mut self.notices, &result.notices),
            _ => {}
        }
        if let Some(turn) = &mut self.open_turn {
            turn.apply(event);
        }
    }

    fn take_message(&mut self, id: Option<&str>) {
        if let (Some(id), Some(turn)) = (id.map(MessageId::from), &mut self.open_turn) {
            self.taken.insert(id.clone());
            turn.messages.push(id);
        }
    }

    fn note_report(&mut self, report: &TurnReport) {
        add_new(&mut self.notices, &report.notices);
        add_new(&mut self.denied_egress, &report.denied_egress);
    }

    fn end_turn(&mut self, report: &TurnReport, ended_ms: u64) {
        let Some(OpenTurn { messages, result, spend, .. }) = self.open_turn.take() else { return };
        self.ended_turns.add(spend.usage, spend.cost_usd);
        let result = result.unwrap_or_else(|| TurnResult::error("the turn ended with no result"));
        let reply = Settlement {
            usage: spend.usage,
            cost_usd: spend.cost_usd,
            denials: self.denials.of_turn.clone(),
            denied_egress: report.denied_egress.clone(),
            notices: [&result.notices[..], &report.notices].concat(),
            check: self.check.as_ref().map(|last| last.result),
            ended_ms,
            ..Settlement::of_turn(&result)
        };
        (self.go_on, self.last_answered) = match report.go_on.clone() {
            Some(prompt) => (Some((prompt, messages)), Vec::new()),
            None => (None, messages),
        };
        self.last_turn = Some(reply);
    }
}

impl OpenTurn {
    fn apply(&mut self, event: &EventKind) {
        match event {
            // A new session asks again for whatever it still needs.
            EventKind::Init { .. } => self.awaiting_approval.clear(),
            EventKind::UserMessage { .. } => self.answered = false,
            EventKind::TextDelta { .. } | EventKind::Text { .. } | EventKind::Reasoning { .. } => {
                self.partial_reply = true
            }
            EventKind::ToolUse { call } => {
                self.partial_reply = true;
                self.answered = false;
                self.uncommitted_calls.push(call.id.clone());
                self.open_calls.insert(call.id.clone(), call.name.clone());
            }
            EventKind::ReplyComplete(reply) => {
                self.commit_reply();
                self.answered = self.open_calls.is_empty();
                self.spend.add(reply.usage, reply.cost_usd);
            }
            EventKind::Spent { usage, cost_usd, .. } => self.spend.add(*usage, *cost_usd),
            EventKind::ApprovalRequest { call, reason, .. } => {
                self.commit_reply();
                self.stop_asking(&call.id);
                self.awaiting_approval.push(call.clone());
                self.reasons.extend(reason.clone().map(|reason| (call.id.clone(), reason)));
            }
            EventKind::ToolStarted { call_id, .. } => {
                self.commit_reply();
                self.stop_asking(call_id);
            }
            EventKind::ToolResult { call_id, .. } => {
                self.commit_reply();
                self.open_calls.remove(call_id);
                self.stop_asking(call_id);
            }
            EventKind::Result(result) => {
                // Some agents tell usage only here; a resumed one may have forgotten its earlier replies.
                if result.usage.total() > self.spend.usage.total() {
                    self.spend.usage = result.usage;
                }
                if result.cost_usd > self.spend.cost_usd {
                    self.spend.cost_usd = result.cost_usd;
                }
                self.awaiting_approval.clear();
                if result.trouble.is_none() {
                    self.commit_reply();
                    self.result = Some(result.clone());
                }
            }
            _ => {}
        }
    }

    fn abandon_reply(&mut self) {
        self.partial_reply = false;
        for call in self.uncommitted_calls.drain(..) {
            self.open_calls.remove(&call);
        }
    }

    fn commit_reply(&mut self) {
        self.partial_reply = false;
        self.uncommitted_calls.clear();
    }

    fn stop_asking(&mut self, call_id: &CallId) {
        self.awaiting_approval.retain(|call| call.id != *call_id);
        self.reasons.remove(call_id);
    }
}

fn add_new<'a>(list: &mut Vec<String>, items: impl IntoIterator<Item = &'a String>) {
    for item in items {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}

#[cfg(test)]
mod tests;
