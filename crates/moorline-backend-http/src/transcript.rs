//! The conversation, as a fold over events.
//!
//! Stored history and live events go through the same fold, so a resumed session sends the very
//! bytes that the dead one would have sent.

use std::collections::HashSet;

use moorline_backend::{CallId, EventKind, ToolCall, ToolOutput, Usage, UserMessage};

use crate::compaction::{self, Compacted};
use crate::said::{Block, Part, Said};
use crate::wire::{Items, Wire};

const MAX_CALL_ID_BYTES: usize = 64;

pub(crate) enum Entry {
    User(UserMessage),
    /// What a compaction left of earlier entries.
    Summary(String),
    /// A reply, and the result of each of its calls.
    Step(Said, Vec<ToolOutput>),
}

/// How far a call has come.
#[derive(Clone)]
pub(crate) enum Progress {
    Requested,
    Started { repeatable: bool },
    Done(ToolOutput),
}

/// What the current turn has spent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spent {
    pub(crate) usage: Usage,
    pub(crate) cost_usd: Option<f64>,
    pub(crate) replies: u32,
}

impl Spent {
    fn add(&mut self, usage: Usage, cost_usd: Option<f64>) {
        self.usage += usage;
        self.cost_usd = cost_usd.map(|cost| cost + self.cost_usd.unwrap_or(0.0)).or(self.cost_usd);
    }
}

pub(crate) struct Transcript {
    wire: Wire,
    entries: Vec<Entry>,
    /// The entries in the wire's JSON. Each is encoded once, when it is added.
    encoded: Items,
    /// The encoded size of each entry.
    sizes: Vec<usize>,
    turn_start: usize,
    uncommitted: Vec<Block>,
    /// The reply whose calls are not all done, with the progress of each.
    round: Option<(Said, Vec<(CallId, Progress)>)>,
    call_ids: HashSet<CallId>,
    pub(crate) spent: Spent,
}

impl Transcript {
    pub(crate) fn new(wire: Wire) -> Self {
        Self {
            wire,
            entries: Vec::new(),
            encoded: Items::default(),
            sizes: Vec::new(),
            turn_start: 0,
            uncommitted: Vec::new(),
            round: None,
            call_ids: HashSet::new(),
            spent: Spent::default(),
        }
    }

    pub(crate) fn apply(&mut self, event: &EventKind) {
        match event {
            EventKind::UserMessage { message, steer, .. } => {
                self.close_round();
                if !steer {
                    (self.turn_start, self.spent) = (self.entries.len(), Spent::default());
                }
                self.push(Entry::User(message.clone()));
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
                self.spent.add(reply.usage, reply.cost_usd);
                self.spent.replies += 1;
                self.commit(reply.provider_state.as_ref());
            }
            EventKind::ToolStarted { call_id, repeatable, .. } => {
                self.advance(call_id, Progress::Started { repeatable: *repeatable });
            }
            EventKind::ToolResult { call_id, output } => {
                self.advance(call_id, Progress::Done(output.clone()));
            }
            EventKind::ApprovalRequest { .. } | EventKind::Result(_) => self.commit_leftovers(),
            EventKind::Compaction { summary, state, .. } => {
                // Another backend's compaction concerns that agent's transcript, not this one.
                if let Some(compacted) = state.as_ref().and_then(Compacted::read) {
                    self.spent.add(compacted.usage, compacted.cost_usd);
                    self.compact(summary, self.entries.len().saturating_sub(compacted.keep));
                }
            }
            _ => {}
        }
    }

    fn commit(&mut self, state: Option<&serde_json::Value>) {
        let said = Said::rejoin(std::mem::take(&mut self.uncommitted), state, self.wire);
        let (round, progress) = self.round.get_or_insert_default();
        progress.extend(said.calls().map(|call| (call.id.clone(), Progress::Requested)));
        round.blocks.extend(said.blocks);
        round.stop = said.stop;
        self.close_round_if_done();
    }

    /// Agents that run their own tools may start a call without having closed their reply.
    fn commit_leftovers(&mut self) {
        if !self.uncommitted.is_empty() {
            self.commit(None);
        }
    }

    fn advance(&mut self, call: &CallId, to: Progress) {
        self.commit_leftovers();
        let mut calls = self.round.iter_mut().flat_map(|(_, progress)| progress);
        if let Some((_, progress)) = calls.find(|(id, _)| id == call) {
            *progress = to;
        }
        self.close_round_if_done();
    }

    fn close_round_if_done(&mut self) {
        let mut calls = self.round.iter().flat_map(|(_, progress)| progress);
        if calls.all(|(_, progress)| matches!(progress, Progress::Done(_))) {
            self.close_round();
        }
    }

    /// Providers refuse a call without a result, so each gets one that says how far it came.
    fn close_round(&mut self) {
        let Some((said, progress)) = self.round.take() else { return };
        let outputs = progress.into_iter().map(|(_, progress)| match progress {
            Progress::Done(output) => output,
            Progress::Started { .. } => ToolOutput::interrupted(),
            Progress::Requested => {
                ToolOutput::error("This call was not run: its turn ended first.")
            }
        });
        self.push(Entry::Step(said, outputs.collect()));
    }

    fn push(&mut self, entry: Entry) {
        let before = self.encoded.len();
        match &entry {
            Entry::User(message) => self.wire.encode_user(message, &mut self.encoded),
            Entry::Summary(summary) => {
                self.wire.encode_user(&compaction::as_message(summary), &mut self.encoded);
            }
            Entry::Step(said, outputs) => self.wire.encode_step(said, outputs, &mut self.encoded),
        }
        self.sizes.push(self.encoded.len() - before);
        self.entries.push(entry);
    }

    fn compact(&mut self, summary: &str, cut: usize) {
        let kept: Vec<_> = (0..self.entries.len()).map(|at| self.survives(at, cut)).collect();
        let entries = std::mem::take(&mut self.entries);
        self.turn_start = 1 + kept[..self.turn_start].iter().filter(|kept| **kept).count();
        (self.encoded, self.sizes) = Default::default();
        self.push(Entry::Summary(summary.to_owned()));
        for (entry, _) in entries.into_iter().zip(kept).filter(|(_, kept)| *kept) {
            self.push(entry);
        }
    }

    /// Whether an entry outlives a compaction up to `cut`. What the user said in this turn always does.
    pub(crate) fn survives(&self, at: usize, cut: usize) -> bool {
        at >= cut || (at >= self.turn_start && matches!(self.entries[at], Entry::User(_)))
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    pub(crate) fn encoded(&self) -> &Items {
        &self.encoded
    }

    /// The calls of the latest reply that have no result yet.
    pub(crate) fn open_calls(&self) -> Vec<(ToolCall, Progress)> {
        let calls = self.round.iter().flat_map(|(said, progress)| said.calls().zip(progress));
        let open = calls.filter(|(_, (_, progress))| !matches!(progress, Progress::Done(_)));
        open.map(|(call, (_, progress))| (call.clone(), progress.clone())).collect()
    }

    /// The last entry, if it is a reply with no calls.
    pub(crate) fn final_reply(&self) -> Option<&Said> {
        match self.entries.last()? {
            Entry::Step(said, outputs) if outputs.is_empty() => Some(said),
            _ => None,
        }
    }

    /// Gives a new id to each call whose own is missing, odd or already taken.
    pub(crate) fn claim_call_ids(&mut self, said: &mut Said) {
        for block in &mut said.blocks {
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
