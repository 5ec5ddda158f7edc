//! The fold from one prompt's journals to a session's updates, for a replay and a running turn alike.

use std::{collections::HashMap, path::PathBuf};

use moorline_backend::{CallId, EventKind, ToolCall, ToolOutput, Usage, UserMessage};
use moorline_engine::{Ending, Record, Settlement, Spend, Task, TaskOptions, Update};
use moorline_store::TaskId;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    calls::Call,
    content::{self, end_of},
};

const MAX_CHECK_BYTES: usize = 2 << 10;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Severity {
    Info,
    Warning,
}

pub(super) enum Shown {
    Update(Value),
    Notice(Severity, String),
}

/// A call that has no result yet.
pub(super) struct OpenCall {
    pub(super) call: Call,
    pub(super) stage: Stage,
}

#[derive(PartialEq)]
pub(super) enum Stage {
    /// Its reply is not whole yet, and may be abandoned.
    Proposed,
    Queued,
    /// For a person, with the guard's reason.
    Waiting(Option<String>),
    Started,
}

pub(super) struct View {
    pub(super) task: TaskId,
    /// Nobody gets a response in a replay, so how the prompt ended has to be said.
    is_replay: bool,
    workspace: PathBuf,
    /// Of the tasks that have gone to work elsewhere.
    folders: HashMap<TaskId, PathBuf>,
    calls: Vec<OpenCall>,
    /// Names the reply that is being shown, by the number of its first record.
    reply: Option<u64>,
    is_streaming: bool,
    /// Whether the agent has said anything since its last call.
    has_spoken: bool,
    /// Whether a guard kept the prompt from the model.
    pub(super) is_blocked: bool,
    earlier_notices: Vec<String>,
    pub(super) notices: Vec<String>,
    earlier_cost: Option<f64>,
    pub(super) total: Spend,
    context_used: u64,
    context_size: u64,
    shown: Vec<Shown>,
}

impl View {
    pub(super) fn new(task: &Task, earlier_cost: Option<f64>, notices: Vec<String>) -> Self {
        Self {
            task: task.id,
            is_replay: false,
            workspace: task.workspace.clone(),
            folders: HashMap::new(),
            calls: Vec::new(),
            reply: None,
            is_streaming: false,
            has_spoken: false,
            is_blocked: false,
            earlier_notices: notices,
            notices: Vec::new(),
            earlier_cost,
            total: Spend::default(),
            context_used: 0,
            context_size: context_size(&task.options),
            shown: Vec::new(),
        }
    }

    /// Begins with the prompt, which is in the request even if no turn ever started.
    pub(super) fn for_replay(mut self, task: &Task) -> Self {
        self.user_said(&task.first_message(), 0);
        Self { is_replay: true, ..self }
    }

    /// What the whole conversation has cost.
    pub(super) fn cost(&self) -> Option<f64> {
        add_costs(self.earlier_cost, self.total.cost_usd)
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = &OpenCall> {
        self.calls.iter().filter(|open| matches!(open.stage, Stage::Waiting(_)))
    }

    /// What there is to show since this was last asked.
    pub(super) fn take(&mut self) -> Vec<Shown> {
        std::mem::take(&mut self.shown)
    }

    /// For a prompt that is left unfinished, so that no call seems to run for ever.
    pub(super) fn cut_off(&mut self) {
        self.give_up_calls(|_| true);
    }

    pub(super) fn apply(&mut self, update: &Update) {
        let (task, record) = (update.task, &update.entry.record);
        self.follow_calls(task, record);
        if task == self.task {
            self.follow_messages(record, update.entry.seq());
            self.follow_status(record);
        }
        match record {
            Record::Notice { text, .. } => self.notice_once(text),
            Record::Completed(end) => end.notices.iter().for_each(|text| self.notice_once(text)),
            _ => {}
        }
        if std::mem::replace(&mut self.total, update.total) != update.total {
            let cost = self.cost().map(|amount| json!({"amount": amount, "currency": "USD"}));
            let usage = json!({"used": self.context_used, "size": self.context_size, "cost": cost});
            self.update("usage_update", usage);
        }
    }

    fn follow_calls(&mut self, task: TaskId, record: &Record) {
        match record {
            Record::Isolated { folder, .. } | Record::Moved { workspace: folder, .. } => {
                self.folders.insert(task, folder.clone());
            }
            Record::Agent(EventKind::ToolUse { call }) => self.open(task, call, Stage::Proposed),
            Record::Agent(EventKind::ApprovalRequest { call, reason, .. }) => {
                self.open(task, call, Stage::Waiting(reason.clone()));
            }
            Record::Agent(EventKind::ReplyComplete(_)) => {
                let proposed = self.calls.iter_mut().filter(|open| open.is_proposed_by(task));
                proposed.for_each(|open| open.stage = Stage::Queued);
            }
            Record::Approval { call_id, .. } => {
                if let Some(place) = self.index_of(task, call_id) {
                    self.calls[place].stage = Stage::Queued;
                }
            }
            Record::Agent(EventKind::ToolStarted { call_id, .. }) => {
                if let Some(place) = self.index_of(task, call_id) {
                    self.calls[place].stage = Stage::Started;
                    self.update("tool_call_update", self.calls[place].call.started());
                }
            }
            Record::Agent(EventKind::ToolResult { call_id, output }) => {
                if let Some(place) = self.index_of(task, call_id) {
                    let ended = self.calls.remove(place).call.ended(output);
                    self.update("tool_call_update", ended);
                }
            }
            Record::ReplyAbandoned => self.give_up_calls(|open| open.is_proposed_by(task)),
            Record::TurnEnded { .. } | Record::Completed(_) => {
                self.give_up_calls(|open| open.call.task == task);
            }
            _ => {}
        }
    }

    /// A sub-agent's words are left out, since its answer comes as the result of its call.
    fn follow_messages(&mut self, record: &Record, seq: u64) {
        match record {
            // A later turn with no id is a check's or a hook's doing, and not the user's.
            Record::TurnStarted { message, .. }
            | Record::Agent(EventKind::UserMessage { message, .. }) => {
                self.has_spoken = false;
                if message.id.is_some() {
                    self.user_said(message, seq);
                }
            }
            Record::Agent(EventKind::TextDelta { text }) => {
                self.is_streaming = true;
                self.agent_said(text, seq);
            }
            Record::Agent(EventKind::Text { text }) if !self.is_streaming => {
                self.agent_said(text, seq);
            }
            Record::Agent(EventKind::Reasoning { text }) if !text.is_empty() => {
                self.chunk("agent_thought_chunk", content::text(text), format!("{seq}-thought"));
            }
            Record::Agent(EventKind::ToolResult { .. }) => self.has_spoken = false,
            Record::Agent(EventKind::ReplyComplete(reply)) => {
                (self.reply, self.is_streaming) = (None, false);
                self.note_request(reply.usage);
            }
            Record::Agent(EventKind::Spent { usage, .. }) => self.note_request(*usage),
            Record::Agent(EventKind::Result(result)) => {
                // An answer that was given through a tool, as a structured one is, has had no text.
                if !self.has_spoken && !result.is_error {
                    self.agent_said(&result.text, seq);
                }
                (self.reply, self.is_streaming) = (None, false);
            }
            Record::ReplyAbandoned => {
                (self.is_streaming, self.has_spoken) = (false, false);
                if self.reply.take().is_some() {
                    self.notice(Severity::Info, "the reply broke off, and does not count");
                }
            }
            _ => {}
        }
    }

    fn follow_status(&mut self, record: &Record) {
        use Severity::{Info, Warning};
        match record {
            Record::TurnStarted { blocked, .. } => self.is_blocked = blocked.is_some(),
            Record::Agent(EventKind::Retry { delay_ms, reason, .. }) => {
                let seconds = *delay_ms as f64 / 1000.0;
                self.notice(Warning, format!("retrying in {seconds:.1}s: {reason}"));
            }
            Record::Agent(EventKind::Compaction { .. }) => {
                self.notice(Info, "the conversation was shortened to fit");
            }
            Record::Checked { passed: true, .. } => self.notice(Info, "the check passed"),
            Record::Checked { attempt, output, .. } => {
                let output = end_of(output, MAX_CHECK_BYTES);
                self.notice(Warning, format!("the check failed (attempt {attempt})\n{output}"));
            }
            Record::Waiting { because, .. } => {
                self.notice(Warning, format!("waiting for a limit to end: {because}"));
            }
            Record::AgentChosen { options, .. } => self.context_size = context_size(options),
            Record::Paused(pause) if self.is_replay => {
                self.notice(Warning, format!("paused ({}): {pause}", pause.code));
            }
            Record::Completed(end) => self.note_end(end),
            _ => {}
        }
    }

    fn note_end(&mut self, end: &Settlement) {
        if !end.denied_egress.is_empty() {
            let hosts = end.denied_egress.join(", ");
            self.notice(
                Severity::Warning,
                format!("refused connections to {hosts}; see --allow-host"),
            );
        }
        if let Some(folder) = end.folder.as_ref().filter(|_| !self.is_replay) {
            let (folder, task) = (folder.display(), self.task);
            let news =
                format!("the changes are in {folder}; `moorline land {task}` brings them here");
            self.notice(Severity::Info, news);
        }
        // A stop reason has no room for the words.
        let needs_words = self.is_replay || self.is_blocked || end.stopped_by.is_some();
        match (end.state, &end.error) {
            (Ending::Cancelled, _) if self.is_replay => {
                self.notice(Severity::Info, "this prompt was stopped before it finished");
            }
            (Ending::Failed, Some(error)) if needs_words => self.notice(Severity::Warning, error),
            _ => {}
        }
    }

    /// The latest request held the whole context.
    fn note_request(&mut self, usage: Usage) {
        if usage.total() > 0 {
            self.context_used = usage.total();
        }
    }

    fn index_of(&self, task: TaskId, call: &CallId) -> Option<usize> {
        self.calls.iter().position(|open| open.call.task == task && open.call.call.id == *call)
    }

    /// A call comes again when it waits for approval, perhaps as a hook has rewritten it.
    fn open(&mut self, task: TaskId, call: &ToolCall, stage: Stage) {
        let folder = self.folders.get(&task).or(self.folders.get(&self.task));
        let (folder, is_of_subagent) =
            (folder.unwrap_or(&self.workspace).clone(), task != self.task);
        let place = self.index_of(task, &call.id);
        let call = Call { task, call: call.clone(), folder, is_of_subagent };
        self.update(
            if place.is_some() { "tool_call_update" } else { "tool_call" },
            call.describe(),
        );
        match place {
            Some(place) => self.calls[place] = OpenCall { call, stage },
            None => self.calls.push(OpenCall { call, stage }),
        }
    }

    fn give_up_calls(&mut self, is_over: impl Fn(&OpenCall) -> bool) {
        for open in Vec::from_iter(self.calls.extract_if(.., |open| is_over(open))) {
            let output = match open.stage {
                Stage::Started => ToolOutput::interrupted(),
                _ => ToolOutput::error("This call did not run."),
            };
            self.update("tool_call_update", open.call.ended(&output));
        }
    }

    fn user_said(&mut self, message: &UserMessage, seq: u64) {
        let text = (!message.text.is_empty()).then(|| content::text(&message.text));
        for block in text.into_iter().chain(message.images.iter().map(content::image)) {
            self.chunk("user_message_chunk", block, seq.to_string());
        }
    }

    fn agent_said(&mut self, text: &str, seq: u64) {
        if !text.is_empty() {
            self.has_spoken = true;
            let reply = *self.reply.get_or_insert(seq);
            self.chunk("agent_message_chunk", content::text(text), reply.to_string());
        }
    }

    fn chunk(&mut self, kind: &str, block: Value, message: String) {
        self.update(
            kind,
            json!({"content": block, "messageId": format!("{}/{message}", self.task)}),
        );
    }

    fn update(&mut self, kind: &str, mut fields: Value) {
        fields["sessionUpdate"] = kind.into();
        self.shown.push(Shown::Update(fields));
    }

    fn notice_once(&mut self, text: &String) {
        if !self.notices.contains(text) {
            self.notices.push(text.clone());
            if !self.earlier_notices.contains(text) {
                self.notice(Severity::Warning, text);
            }
        }
    }

    fn notice(&mut self, severity: Severity, text: impl Into<String>) {
        self.shown.push(Shown::Notice(severity, text.into()));
    }
}

impl OpenCall {
    fn is_proposed_by(&self, task: TaskId) -> bool {
        self.call.task == task && self.stage == Stage::Proposed
    }
}

pub(super) fn add_costs(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

/// 0 unless the user has given it. The protocol needs a number, and a guess could warn of a limit that is not there.
fn context_size(options: &TaskOptions) -> u64 {
    options.provisioner.get("context_window").and_then(Value::as_u64).unwrap_or(0)
}
