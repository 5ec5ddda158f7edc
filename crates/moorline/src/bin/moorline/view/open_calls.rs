//! Matches results to their calls, which may end in another order than they began.

use std::collections::HashMap;

use moorline_backend::{CallId, EventKind, ToolCall, ToolOutput};
use moorline_engine::Record;
use moorline_store::TaskId;

use super::call::{ending, title};
use crate::output::{ACCENT, styled};

type Key = (TaskId, CallId);

/// The calls that have been asked for and have no result yet.
#[derive(Default)]
pub(super) struct OpenCalls {
    calls: HashMap<Key, OpenCall>,
    /// The call whose title is the last line so far, so that its result needs none.
    last_line: Option<Key>,
    calls_seen: usize,
}

pub(super) struct OpenCall {
    pub(super) call: ToolCall,
    /// Why it waited for a person, if it did and a guard said.
    pub(super) reason: Option<String>,
    pub(super) was_asked: bool,
    pub(super) has_started: bool,
    /// Whether its approver has been shown all of it, just above.
    pub(super) is_shown_whole: bool,
    has_title: bool,
    order: usize,
}

impl OpenCalls {
    /// Takes any record but a result, which is for [`end`](Self::end).
    pub(super) fn learn(&mut self, task: TaskId, record: &Record) -> Option<&mut OpenCall> {
        let Record::Agent(event) = record else { return None };
        match event {
            EventKind::ToolUse { call } => Some(self.open(task, call)),
            EventKind::ApprovalRequest { call, reason, .. } => {
                let open = self.open(task, call);
                (open.was_asked, open.reason) = (true, reason.clone());
                Some(open)
            }
            EventKind::ToolStarted { call_id, .. } => {
                let open = self.calls.get_mut(&(task, call_id.clone()))?;
                open.has_started = true;
                Some(open)
            }
            _ => None,
        }
    }

    fn open(&mut self, task: TaskId, call: &ToolCall) -> &mut OpenCall {
        self.calls_seen += 1;
        let open = OpenCall {
            call: call.clone(),
            reason: None,
            was_asked: false,
            has_started: false,
            is_shown_whole: false,
            has_title: false,
            order: self.calls_seen,
        };
        self.calls.entry((task, call.id.clone())).insert_entry(open).into_mut()
    }

    /// The line for a call that starts.
    pub(super) fn announce(&mut self, task: TaskId, call: &CallId, width: usize) -> Option<String> {
        let open = self.calls.get_mut(&(task, call.clone()))?;
        (open.has_title, self.last_line) = (true, Some((task, call.clone())));
        Some(format!("{} {}", styled(ACCENT, "→"), title(&open.call, width)))
    }

    /// Says that something else has been printed.
    pub(super) fn interrupt(&mut self) {
        self.last_line = None;
    }

    pub(super) fn forget(&mut self, task: TaskId, call: &CallId) -> Option<OpenCall> {
        self.calls.remove(&(task, call.clone()))
    }

    /// The lines for a call that has ended.
    pub(super) fn end(
        &mut self,
        task: TaskId,
        call: &CallId,
        output: &ToolOutput,
        width: usize,
    ) -> Vec<String> {
        let Some(open) = self.forget(task, call) else { return Vec::new() };
        let is_right_above = self.last_line.take() == Some((task, call.clone()));
        let arrow = styled(ACCENT, if open.has_title { "←" } else { "→" });
        let heading = (!is_right_above).then(|| format!("{arrow} {}", title(&open.call, width)));
        heading.into_iter().chain(ending(&open.call, output, !open.is_shown_whole, width)).collect()
    }

    /// The lines for the calls that are running when their task is stopped, and so never get a result.
    pub(super) fn end_all(&mut self, width: usize) -> Vec<String> {
        let mut running = Vec::from_iter(
            self.calls
                .iter()
                .filter(|(_, open)| open.has_started)
                .map(|(key, open)| (open.order, key.clone())),
        );
        running.sort_by_key(|(order, _)| *order);
        running
            .iter()
            .flat_map(|(_, (task, call))| self.end(*task, call, &ToolOutput::interrupted(), width))
            .collect()
    }

    /// Those that have started or have waited for a person, in order.
    pub(super) fn take_begun(&mut self) -> Vec<OpenCall> {
        let begun = self
            .calls
            .drain()
            .map(|(_, open)| open)
            .filter(|open| open.has_started || open.was_asked);
        let mut begun = Vec::from_iter(begun);
        begun.sort_by_key(|open| open.order);
        begun
    }
}
