//! What a person sees while this process drives a task: the answer on stdout, all else on stderr.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
};

use moorline_backend::EventKind;
use moorline_engine::{Ending, Engine, Entry, Record, Settlement, WaitOptions};
use moorline_store::TaskId;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    open_calls::OpenCalls,
    width_for,
    words::{describe_check, describe_wait, labelled},
};
use crate::{
    approver::Request,
    output::{self, BAD, FAINT, WARN, excerpt, safe, styled},
    spinner::Spinner,
};

const MAX_QUEUED_APPROVALS: usize = 256;
/// Before the lines of a child task.
const INDENT: &str = "    ";

pub(crate) struct Progress {
    task: TaskId,
    /// Whether text goes to stdout as it comes.
    streams: bool,
    calls: OpenCalls,
    model: Option<String>,
    notices: Vec<String>,
    /// The notices of a conversation's previous task, which need not be shown again.
    earlier_notices: Vec<String>,
    /// The text of the latest reply that is on the screen.
    streamed: String,
    reply_is_over: bool,
    mid_line: bool,
    spinner: Option<Spinner>,
}

/// Has a wait show its progress, and gives the requests for approval that it makes.
pub(crate) async fn observing(
    engine: &Engine,
    task: TaskId,
    options: WaitOptions,
    progress: &Arc<Mutex<Progress>>,
) -> (WaitOptions, mpsc::Receiver<Request>) {
    if let Ok(None) = engine.settlement(task).await {
        let mut earlier = engine.follower(task);
        // The wait itself reports a journal that cannot be read.
        while let Ok(Some(entry)) = earlier.try_next().await {
            progress.lock().recall(&entry.record);
        }
    }
    let ((ask, requests), progress) = (mpsc::channel(MAX_QUEUED_APPROVALS), Arc::clone(progress));
    let observe = move |task, entry: &Entry| {
        progress.lock().show(task, &entry.record);
        // One that does not fit can still be answered with `moorline approve`.
        if let Some(request) = Request::of(task, entry) {
            let _ = ask.try_send(request);
        }
    };
    (options.observe(observe), requests)
}

impl Progress {
    pub(crate) fn new(task: TaskId) -> Self {
        Self {
            task,
            streams: io::stdout().is_terminal(),
            calls: OpenCalls::default(),
            model: None,
            notices: Vec::new(),
            earlier_notices: Vec::new(),
            streamed: String::new(),
            reply_is_over: false,
            mid_line: false,
            spinner: Spinner::start("waiting"),
        }
    }

    /// Goes on with the next task of a conversation.
    pub(crate) fn turn_to(&mut self, task: TaskId) {
        self.make_room();
        let (model, earlier_notices) = (self.model.take(), std::mem::take(&mut self.notices));
        *self = Self { model, earlier_notices, ..Self::new(task) };
    }

    /// Learns the calls that an earlier attach asked for, which this one may run.
    fn recall(&mut self, record: &Record) {
        self.calls.learn(self.task, record);
        if let Record::Agent(EventKind::ToolResult { call_id, .. }) = record {
            self.calls.forget(self.task, call_id);
        }
    }

    fn show(&mut self, task: TaskId, record: &Record) {
        if let Some(open) = self.calls.learn(task, record) {
            open.is_shown_whole |=
                matches!(record, Record::Agent(EventKind::ApprovalRequest { .. }));
        }
        let own = task == self.task;
        let indent = if own { "" } else { INDENT };
        let width = width_for(io::stderr()) - indent.len();
        match record {
            Record::Notice { text, .. } => self.notice(text),
            Record::Agent(EventKind::Init { model, .. }) => {
                if let Some(name) = model.as_ref().filter(|_| own && *model != self.model) {
                    self.note("", styled(FAINT, format_args!("model {}", excerpt(name, width))));
                    self.model.clone_from(model);
                }
                self.spin("thinking");
            }
            Record::Agent(EventKind::TextDelta { text }) if own => self.stream(text),
            Record::Agent(EventKind::Text { text })
                if own && (self.reply_is_over || self.streamed.is_empty()) =>
            {
                self.stream(text);
            }
            Record::Agent(EventKind::ReplyComplete(_) | EventKind::Result(_))
            | Record::ReplyAbandoned
                if own =>
            {
                self.reply_is_over = true;
            }
            Record::Agent(EventKind::ToolStarted { call_id, .. }) => {
                let line = self.calls.announce(task, call_id, width);
                self.print(indent, line);
                self.spin("running");
            }
            Record::Agent(EventKind::ToolResult { call_id, output }) => {
                let lines = self.calls.end(task, call_id, output, width);
                self.print(indent, lines);
                self.spin("thinking");
            }
            Record::TurnStarted { message, .. }
            | Record::Agent(EventKind::UserMessage { message, .. })
                if message.id.is_some() =>
            {
                self.note(
                    indent,
                    styled(FAINT, excerpt(&format!("delivered: {}", message.text), width)),
                );
                self.spin("thinking");
            }
            Record::Agent(EventKind::Retry { delay_ms, reason, .. }) => {
                let retry =
                    styled(WARN, format_args!("retrying in {:.1}s:", *delay_ms as f64 / 1000.0));
                self.note(indent, format!("{retry} {}", excerpt(reason, 200)));
                self.spin("waiting");
            }
            Record::Checked { attempt, passed, output, .. } => {
                self.note(indent, describe_check(*attempt, *passed, output, width));
                self.spin("thinking");
            }
            Record::Waiting { until_ms, because, .. } => {
                self.note(indent, describe_wait(*until_ms, because));
                self.spin("waiting");
            }
            Record::Agent(EventKind::Compaction { .. }) => {
                self.note(indent, styled(FAINT, "shortened the conversation to fit"))
            }
            Record::Agent(EventKind::ApprovalRequest { .. }) => {
                self.calls.interrupt();
                self.make_room();
            }
            Record::Completed(_) if own => {
                let lines = self.calls.end_all(width);
                self.print(indent, lines);
            }
            _ => {}
        }
    }

    fn notice(&mut self, text: &String) {
        if !self.notices.contains(text) {
            if !self.earlier_notices.contains(text) {
                self.make_room();
                self.calls.interrupt();
                output::notice(text);
            }
            self.notices.push(text.clone());
        }
    }

    /// Prints the answer and one newline, unless it is already on the screen.
    fn answer(&mut self, answer: &str) {
        self.make_room();
        if !self.streams {
            output::raw([answer.strip_suffix('\n').unwrap_or(answer), "\n"].concat());
        } else if self.streamed.trim() != answer.trim() {
            output::line(safe(answer.trim_end()));
        }
    }

    /// The answer, the notices, and why the task did not succeed.
    pub(crate) fn settle(&mut self, settlement: &Settlement) {
        if let Some(answer) = &settlement.result {
            self.answer(answer);
        }
        self.make_room();
        settlement.notices.iter().for_each(|notice| self.notice(notice));
        if !settlement.denied_egress.is_empty() {
            output::notice(&format!(
                "refused connections to {}; see --allow-host",
                settlement.denied_egress.join(", ")
            ));
        }
        if settlement.state != Ending::Succeeded {
            let error = settlement.error.as_deref().unwrap_or("no reason was recorded");
            output::note(labelled(BAD, &settlement.state.to_string(), error));
        }
    }

    /// Clears the spinner and ends a streamed line.
    pub(crate) fn make_room(&mut self) {
        self.spinner = None;
        if std::mem::take(&mut self.mid_line) {
            output::text("\n");
        }
    }

    fn note(&mut self, indent: &str, text: String) {
        self.calls.interrupt();
        self.print(indent, text.lines().map(Into::into));
    }

    fn print(&mut self, indent: &str, lines: impl IntoIterator<Item = String>) {
        let lines = Vec::from_iter(lines.into_iter().map(|line| format!("{indent}{line}")));
        if !lines.is_empty() {
            self.make_room();
            output::note(lines.join("\n"));
        }
    }

    fn stream(&mut self, text: &str) {
        if !self.streams || text.is_empty() {
            return;
        }
        if std::mem::take(&mut self.reply_is_over) {
            self.make_room();
            self.streamed.clear();
        }
        self.spinner = None;
        self.calls.interrupt();
        output::text(safe(text));
        self.streamed.push_str(text);
        self.mid_line = !text.ends_with('\n');
    }

    fn spin(&mut self, doing: &'static str) {
        if io::stderr().is_terminal() {
            self.make_room();
            self.spinner = Spinner::start(doing);
        }
    }
}
