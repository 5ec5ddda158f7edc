//! What a person sees while this process drives a task: the answer on stdout, all else on stderr.

use std::io::{self, IsTerminal};

use moorline_backend::EventKind;
use moorline_engine::Record;
use moorline_store::TaskId;

use crate::{
    output::{self, ACCENT, FAINT, WARN, excerpt, safe, styled},
    spinner::Spinner,
    transcript::{Calls, describe_call, describe_check, describe_wait},
};

pub(crate) struct Progress {
    task: TaskId,
    /// Whether text goes to stdout as it comes.
    streams: bool,
    on_terminal: bool,
    calls: Calls,
    model: Option<String>,
    notices: Vec<String>,
    /// The text of the latest reply that is on the screen.
    streamed: String,
    reply_is_over: bool,
    mid_line: bool,
    spinner: Option<Spinner>,
}

impl Progress {
    pub(crate) fn new(task: TaskId) -> Self {
        let mut progress = Self {
            task,
            streams: io::stdout().is_terminal(),
            on_terminal: io::stderr().is_terminal(),
            calls: Calls::default(),
            model: None,
            notices: Vec::new(),
            streamed: String::new(),
            reply_is_over: false,
            mid_line: false,
            spinner: None,
        };
        progress.spin("waiting");
        progress
    }

    /// Learns the calls that an earlier attach asked for, which this one may run.
    pub(crate) fn recall(&mut self, record: &Record) {
        self.calls.learn(self.task, record);
    }

    pub(crate) fn show(&mut self, task: TaskId, record: &Record) {
        self.calls.learn(task, record);
        let own = task == self.task;
        let indent = if own { "" } else { "  " };
        match record {
            Record::Notice { text, .. } => self.notice(text),
            Record::Agent(EventKind::Init { model, .. }) => {
                if let Some(name) = model.as_ref().filter(|_| own && *model != self.model) {
                    self.note(styled(FAINT, format_args!("model {}", safe(name))));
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
                // A log gets the name alone, since arguments may hold anything.
                let call = self.calls.get(task, call_id).map_or_else(
                    || call_id.to_string(),
                    |call| {
                        if self.on_terminal { describe_call(call) } else { excerpt(&call.name, 80) }
                    },
                );
                self.note(format!("{indent}{} {call}", styled(ACCENT, "→")));
                self.spin("running");
            }
            Record::Agent(EventKind::ToolResult { output, .. }) => {
                if output.denied || output.interrupted {
                    let what = if output.denied { "denied" } else { "interrupted" };
                    self.note(format!(
                        "{indent}  {} {}",
                        styled(WARN, format_args!("{what}:")),
                        excerpt(&output.text, 200)
                    ));
                }
                self.spin("thinking");
            }
            Record::Agent(EventKind::Retry { delay_ms, reason, .. }) => {
                let retry =
                    styled(WARN, format_args!("retrying in {:.1}s:", *delay_ms as f64 / 1000.0));
                self.note(format!("{indent}{retry} {}", excerpt(reason, 200)));
                self.spin("waiting");
            }
            Record::Checked { attempt, passed, output, .. } => {
                self.note(format!("{indent}{}", describe_check(*attempt, *passed, output)));
                self.spin("thinking");
            }
            Record::Waiting { until_ms, because, .. } => {
                self.note(format!("{indent}{}", describe_wait(*until_ms, because)));
                self.spin("waiting");
            }
            Record::Agent(EventKind::Compaction { .. }) => {
                self.note(styled(FAINT, "shortened the conversation to fit"))
            }
            Record::Agent(EventKind::ApprovalRequest { .. }) => self.make_room(),
            _ => {}
        }
    }

    pub(crate) fn notice(&mut self, text: &String) {
        if !self.notices.contains(text) {
            self.make_room();
            output::notice(text);
            self.notices.push(text.clone());
        }
    }

    /// Prints the answer and one newline, unless it is already on the screen.
    pub(crate) fn answer(&mut self, answer: &str) {
        self.make_room();
        if !self.streams {
            output::raw([answer.strip_suffix('\n').unwrap_or(answer), "\n"].concat());
        } else if self.streamed.trim() != answer.trim() {
            output::line(safe(answer.trim_end()));
        }
    }

    /// Clears the spinner and ends a streamed line.
    pub(crate) fn make_room(&mut self) {
        self.spinner = None;
        if std::mem::take(&mut self.mid_line) {
            output::raw("\n");
        }
    }

    fn note(&mut self, line: String) {
        self.make_room();
        output::note(line);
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
        output::raw(safe(text).as_bytes());
        self.streamed.push_str(text);
        self.mid_line = !text.ends_with('\n');
    }

    fn spin(&mut self, doing: &'static str) {
        if self.on_terminal {
            self.make_room();
            self.spinner = Spinner::start(doing);
        }
    }
}
