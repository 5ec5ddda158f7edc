//! Builds the conversation from events, in no provider's format.
//!
//! Stored history and live events go through the same code, so a resumed session sends exactly the bytes that the
//! interrupted one would have sent.

mod compacted;
mod omissions;
mod shorten;
mod tally;

use std::collections::HashSet;

use moorline_backend::{CallId, EventKind, History, ToolCall, ToolOutput, UserMessage};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::gauge::ContextGauge;
use crate::reply::{Block, ModelReply, Part, Stop};
use crate::wire::uses_reasoning_content;

pub(crate) use compacted::{Compacted, result_weight};
pub(crate) use shorten::shorten;
pub(crate) use tally::TurnTally;

const MAX_CALL_ID_BYTES: usize = 64;

/// One item of the conversation.
#[derive(Clone)]
pub(crate) enum Entry {
    User(UserMessage),
    /// What a compaction left of earlier entries.
    Summary(String),
    /// A reply, and the result of each of its calls.
    Step(ModelReply, Vec<ToolOutput>),
}

/// How far a call has come.
#[derive(Clone)]
pub(crate) enum CallProgress {
    Requested,
    Started { repeatable: bool },
    Done(ToolOutput),
}

/// A reply whose calls are not all done, with the progress of each.
#[derive(Clone)]
struct OpenStep {
    reply: ModelReply,
    progress: Vec<(CallId, CallProgress)>,
}

/// All that the fold knows beyond its entries, which a shortened history must carry along.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Totals {
    pub(crate) turn: TurnTally,
    pub(crate) gauge: ContextGauge,
    /// The model that the gauge is true of.
    model: Option<String>,
    /// Whether the provider has used `reasoning_content`, and so wants it on every reply.
    pub(crate) reasoning_content: bool,
}

/// The conversation as the model is to see it.
#[derive(Clone, Default)]
pub(crate) struct Transcript {
    entries: Vec<Entry>,
    /// Rises whenever an entry is changed or dropped, and not when one is added.
    revision: u64,
    turn_start: usize,
    uncommitted: Vec<Block>,
    open_step: Option<OpenStep>,
    call_ids: HashSet<CallId>,
    pub(crate) totals: Totals,
}

impl Transcript {
    pub(crate) fn of(history: &History) -> Self {
        let mut transcript = Self::default();
        transcript.call_ids.extend(history.dropped_calls().cloned());
        for event in history.events() {
            transcript.apply(event);
        }
        transcript
    }

    pub(crate) fn apply(&mut self, event: &EventKind) {
        match event {
            EventKind::Init { model, .. } if *model != self.totals.model => {
                (self.totals.model, self.totals.gauge) = (model.clone(), ContextGauge::default());
            }
            EventKind::UserMessage { message, steer, .. } => {
                self.close_step();
                if !steer {
                    (self.turn_start, self.totals.turn) =
                        (self.entries.len(), TurnTally::default());
                }
                self.totals.turn.note_message();
                self.totals.gauge.note_message();
                if !message.images.is_empty() {
                    self.totals.gauge.note_pictures();
                }
                self.entries.push(Entry::User(message.clone()));
            }
            EventKind::Text { text } => self.uncommitted.push(Part::Text(text.clone()).plain()),
            EventKind::Reasoning { text } => {
                self.uncommitted.push(Part::Reasoning(text.clone()).plain());
            }
            EventKind::ToolUse { call } => {
                self.call_ids.insert(call.id.clone());
                self.uncommitted.push(Part::Call(call.clone()).plain());
            }
            EventKind::ReplyComplete(reply) => {
                self.totals.turn.spend(reply.usage, reply.cost_usd);
                self.totals.turn.replies += 1;
                self.commit(reply.provider_state.as_ref());
            }
            EventKind::ToolStarted { call_id, repeatable, .. } => {
                self.advance(call_id, CallProgress::Started { repeatable: *repeatable });
            }
            EventKind::ToolResult { call_id, output } => {
                self.advance(call_id, CallProgress::Done(output.clone()));
            }
            EventKind::ApprovalRequest { .. } => self.commit_leftovers(),
            EventKind::Result(result) => {
                self.commit_leftovers();
                if result.is_error && result.trouble.is_none() {
                    self.remove_unanswered_images();
                }
            }
            EventKind::Compaction { summary, state, .. } => {
                // Another backend's compaction concerns that agent's transcript, not this one.
                if let Some(compacted) = state.as_ref().and_then(Compacted::read) {
                    self.compact(summary, compacted);
                }
            }
            _ => {}
        }
    }

    fn commit(&mut self, state: Option<&Value>) {
        let (mut reply, request) = ModelReply::rejoin(std::mem::take(&mut self.uncommitted), state);
        self.omit(request.omitted);
        self.totals.gauge.note_reply(request.size, reply.has_reasoning());
        if reply.correction.is_some() {
            self.totals.gauge.note_message();
        }
        self.totals.reasoning_content |= uses_reasoning_content(&reply);

        let mut progress = Vec::new();
        let calls: Vec<_> = reply.calls().map(|call| call.id.clone()).collect();
        // Agents that run their own tools may say more while a call is open.
        if let Some(mut open) = self.open_step.take() {
            open.reply.blocks.append(&mut reply.blocks);
            (reply.blocks, progress) = (open.reply.blocks, open.progress);
        }
        progress.extend(calls.into_iter().map(|call| (call, CallProgress::Requested)));
        self.open_step = Some(OpenStep { reply, progress });
        self.close_step_if_done();
    }

    /// Agents that run their own tools may start a call without having closed their reply.
    fn commit_leftovers(&mut self) {
        if !self.uncommitted.is_empty() {
            self.commit(None);
        }
    }

    fn advance(&mut self, call: &CallId, to: CallProgress) {
        self.commit_leftovers();
        let mut calls = self.open_step.iter_mut().flat_map(|open_step| &mut open_step.progress);
        let open = calls.find(|(id, at)| id == call && !matches!(at, CallProgress::Done(_)));
        if let Some((_, progress)) = open {
            *progress = to;
        }
        self.close_step_if_done();
    }

    fn close_step_if_done(&mut self) {
        let mut calls = self.open_step.iter().flat_map(|open_step| &open_step.progress);
        if calls.all(|(_, progress)| matches!(progress, CallProgress::Done(_))) {
            self.close_step();
        }
    }

    /// Providers refuse a call without a result, so each gets one that says how far it came.
    fn close_step(&mut self) {
        let Some(OpenStep { reply, progress }) = self.open_step.take() else { return };
        let outputs = progress.into_iter().map(|(_, progress)| match progress {
            CallProgress::Done(output) => output,
            CallProgress::Started { .. } => ToolOutput::interrupted(),
            CallProgress::Requested => {
                ToolOutput::error("This call was not run: its turn ended first.")
            }
        });
        let outputs: Vec<_> = outputs.collect();
        self.totals.turn.note_step(&reply, &outputs);
        if outputs.iter().any(|output| !output.images.is_empty()) {
            self.totals.gauge.note_pictures();
        }
        self.entries.push(Entry::Step(reply, outputs));
    }

    fn compact(&mut self, summary: &str, compacted: Compacted) {
        let cut = self.entries.len().saturating_sub(compacted.keep);
        let kept: Vec<_> = (0..self.entries.len()).map(|at| self.survives(at, cut)).collect();
        self.turn_start = kept[..self.turn_start].iter().filter(|kept| **kept).count();
        let mut kept = kept.into_iter();
        self.entries.retain(|_| kept.next() == Some(true));
        if !summary.is_empty() {
            self.entries.insert(0, Entry::Summary(summary.to_owned()));
            self.turn_start += 1;
        }
        if let (Some(limit), Some(at)) = (compacted.result_limit, self.latest_step())
            && let Entry::Step(_, outputs) = &mut self.entries[at]
        {
            for output in outputs {
                compacted::shorten_result(output, limit);
            }
        }
        self.revision += 1;
        self.totals.gauge.note_rewrite();
        self.totals.turn.spend(compacted.usage, compacted.cost_usd);
        if let Some(totals) = compacted.totals {
            self.totals = totals;
        }
    }

    /// Whether an entry outlives a compaction up to `cut`. What the user said in this turn always does.
    pub(crate) fn survives(&self, at: usize, cut: usize) -> bool {
        at >= cut || (at >= self.turn_start && matches!(self.entries[at], Entry::User(_)))
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    /// The position of the latest reply that was not a refusal. The provider has taken all that
    /// came before it, and nothing from its results on.
    pub(crate) fn latest_step(&self) -> Option<usize> {
        self.entries.iter().rposition(
            |entry| matches!(entry, Entry::Step(reply, _) if reply.stop != Stop::Refused),
        )
    }

    /// The reply whose calls are not all done.
    pub(crate) fn open_reply(&self) -> Option<&ModelReply> {
        self.open_step.as_ref().map(|open_step| &open_step.reply)
    }

    /// The calls of the latest reply that have no result yet.
    pub(crate) fn open_calls(&self) -> Vec<(ToolCall, CallProgress)> {
        let calls = self
            .open_step
            .iter()
            .flat_map(|open_step| open_step.reply.calls().zip(&open_step.progress));
        let open = calls.filter(|(_, (_, progress))| !matches!(progress, CallProgress::Done(_)));
        open.map(|(call, (_, progress))| (call.clone(), progress.clone())).collect()
    }

    /// The last entry, if it is a reply that leaves the model nothing more to be told.
    pub(crate) fn final_reply(&self) -> Option<&ModelReply> {
        let Entry::Step(reply, outputs) = self.entries.last()? else { return None };
        let is_final = outputs.is_empty() || reply.stop == Stop::Refused;
        (is_final && reply.correction.is_none()).then_some(reply)
    }

    /// Gives a new id to each call whose own is missing, odd or already taken.
    pub(crate) fn claim_call_ids(&mut self, reply: &mut ModelReply) {
        for block in &mut reply.blocks {
            let Part::Call(call) = &mut block.part else { continue };
            let id = call.id.as_str();
            let mut usable = (1..=MAX_CALL_ID_BYTES).contains(&id.len())
                && id.bytes().all(|byte| byte.is_ascii_graphic());
            let mut number = self.call_ids.len();
            while !(usable && self.call_ids.insert(call.id.clone())) {
                number += 1;
                // Nine letters and digits, which is the strictest form that a provider asks for.
                (call.id, usable) = (format!("call{number:05}").into(), true);
            }
        }
    }
}
