//! Journal records as text for a person.

use moorline::edits_of;
use moorline_backend::{Approval, EventKind, ToolCall};
use moorline_engine::{Engine, EngineError, Record, State, TaskView};
use moorline_store::TaskId;

use super::{
    call::{request, title},
    open_calls::{OpenCall, OpenCalls},
    width_for,
    words::{describe_check, describe_pause, describe_usage, describe_wait, labelled, state_style},
};
use crate::output::{self, ACCENT, BAD, FAINT, GOOD, STRONG, WARN, excerpt, safe, styled};

/// Renders one task's records, in order.
pub(crate) struct Transcript {
    task: TaskId,
    /// Whether a call is shown as it starts. Otherwise it is shown once, with its result.
    is_live: bool,
    width: usize,
    calls: OpenCalls,
    /// Whether the reply's text has been shown as deltas.
    streamed: bool,
    mid_line: bool,
}

impl Transcript {
    /// For a journal that is being followed.
    pub(crate) fn live(task: TaskId) -> Self {
        let (width, calls) = (width_for(std::io::stdout()), OpenCalls::default());
        Self { task, is_live: true, width, calls, streamed: false, mid_line: false }
    }

    /// Prints a journal as it stands, and last the calls that have not ended.
    pub(crate) async fn print_so_far(engine: &Engine, view: &TaskView) -> Result<(), EngineError> {
        let waiting = [&view.pending_approvals[..], &view.pending_questions].concat();
        let mut transcript =
            Self::print_records(engine, view, |transcript, record| transcript.render(record))
                .await?;
        output::text(transcript.finish(&waiting, view.state == State::Running));
        Ok(())
    }

    /// Prints one call of a task that waits for a person, with the reason that its journal gives.
    pub(crate) async fn print_waiting(
        engine: &Engine,
        task: TaskId,
        call: &ToolCall,
    ) -> Result<(), EngineError> {
        let (mut journal, mut why) = (engine.follower(task), None);
        while let Some(entry) = journal.try_next().await? {
            if let Record::Agent(EventKind::ApprovalRequest { call: asked, reason, .. }) =
                entry.record
                && asked == *call
            {
                why = reason;
            }
        }
        output::text(Self::live(task).waiting(call, why.as_deref()));
        Ok(())
    }

    /// Prints what was said and done, as a chat showed it. Whoever goes on with the task shows the calls that have not ended.
    pub(crate) async fn recall(engine: &Engine, view: &TaskView) -> Result<(), EngineError> {
        let said = |text: &str| format!("{} {}\n", styled(STRONG, ">"), excerpt(text, 1000));
        let render = |transcript: &mut Self, record: &Record| match record {
            Record::TurnStarted { message, .. } => transcript.end_line() + &said(&message.text),
            Record::Notice { .. } | Record::Paused(_) | Record::Agent(EventKind::Result(_)) => {
                String::new()
            }
            Record::Completed(end) if end.error.is_none() => String::new(),
            record => transcript.render(record),
        };
        if view.turns == 0 {
            output::text(said(&view.task.prompt));
        }
        output::text(Self::print_records(engine, view, render).await?.end_line());
        Ok(())
    }

    async fn print_records(
        engine: &Engine,
        view: &TaskView,
        render: impl Fn(&mut Self, &Record) -> String,
    ) -> Result<Self, EngineError> {
        let mut transcript = Self { is_live: false, ..Self::live(view.task.id) };
        let mut follower = engine.follower(view.task.id);
        while let Some(entry) = follower.try_next().await? {
            output::text(render(&mut transcript, &entry.record));
        }
        Ok(transcript)
    }

    pub(crate) fn render(&mut self, record: &Record) -> String {
        let (task, width) = (self.task, self.width);
        if let Some(open) = self.calls.learn(task, record) {
            open.is_shown_whole = open.was_asked && self.is_live;
        }
        let lines = match record {
            Record::Agent(EventKind::TextDelta { text }) => {
                self.calls.interrupt();
                self.streamed = true;
                self.mid_line = text.chars().next_back().map_or(self.mid_line, |last| last != '\n');
                return safe(text).into_owned();
            }
            Record::Agent(EventKind::ReplyComplete(_)) => {
                self.streamed = false;
                return self.end_line();
            }
            Record::Agent(EventKind::ToolStarted { call_id, .. }) if self.is_live => {
                Vec::from_iter(self.calls.announce(task, call_id, width))
            }
            Record::Agent(EventKind::ToolResult { call_id, output }) => {
                self.calls.end(task, call_id, output, width)
            }
            record => {
                let is_over = matches!(record, Record::Completed(_));
                let mut lines = if is_over { self.calls.end_all(width) } else { Vec::new() };
                let text = match record {
                    Record::Agent(event) => self.event(event),
                    record => self.record(record),
                };
                lines.extend(text.inspect(|_| self.calls.interrupt()));
                lines
            }
        };
        if lines.is_empty() { String::new() } else { self.end_line() + &lines.join("\n") + "\n" }
    }

    /// The calls that have no result, and how to answer those that are `waiting`.
    fn finish(&mut self, waiting: &[ToolCall], is_running: bool) -> String {
        let mut text = self.end_line();
        for OpenCall { call, reason, has_started, .. } in self.calls.take_begun() {
            text += &if waiting.contains(&call) {
                self.waiting(&call, reason.as_deref())
            } else {
                let state = match (has_started, is_running) {
                    (false, _) => "not run",
                    (true, true) => "running",
                    (true, false) => "cut off; it may have taken effect",
                };
                format!(
                    "{} {}\n  {}\n",
                    styled(ACCENT, "→"),
                    title(&call, self.width),
                    styled(WARN, state)
                )
            };
        }
        text
    }

    /// A call that waits for a person, and how to answer it.
    fn waiting(&self, call: &ToolCall, reason: Option<&str>) -> String {
        let request = request(call, &edits_of(call), reason, self.width);
        format!("{request}\n{}\n", crate::next::how_to_answer(self.task, call))
    }

    pub(crate) fn is_mid_line(&self) -> bool {
        self.mid_line
    }

    pub(crate) fn end_line(&mut self) -> String {
        if std::mem::take(&mut self.mid_line) { "\n".into() } else { String::new() }
    }

    fn record(&mut self, record: &Record) -> Option<String> {
        Some(match record {
            Record::TurnStarted { turn, message, blocked, .. } => {
                let gap = if *turn > 1 { "\n" } else { "" };
                let blocked = blocked
                    .as_ref()
                    .map(|reason| format!("\n{}", labelled(BAD, "blocked", reason)));
                format!(
                    "{gap}{}{}",
                    labelled(STRONG, &format!("turn {turn}"), &message.text),
                    blocked.unwrap_or_default()
                )
            }
            Record::ReplyAbandoned => {
                self.streamed = false;
                styled(FAINT, "(that reply was cut off and abandoned)")
            }
            Record::Approval { call_id, approval: Approval::Allow, .. } if self.is_live => {
                labelled(GOOD, "approved", call_id.as_str())
            }
            Record::Moved { workspace, .. } => {
                labelled(FAINT, "moved to", &workspace.to_string_lossy())
            }
            Record::Isolated { folder, .. } => {
                labelled(FAINT, "works in", &folder.to_string_lossy())
            }
            Record::Checked { attempt, passed, output, .. } => {
                describe_check(*attempt, *passed, output, self.width)
            }
            Record::Waiting { until_ms, because, .. } => describe_wait(*until_ms, because),
            Record::AgentChosen { options, .. } => {
                labelled(FAINT, "agent", options.agent.as_deref().unwrap_or("the first"))
            }
            Record::StepStarted(start) => {
                let task = start.task.map(|task| format!(" (task {task})")).unwrap_or_default();
                let does =
                    styled(FAINT, format_args!("{}{task}", excerpt(&start.does, self.width)));
                format!("{} {} {does}", styled(ACCENT, "→"), safe(&start.step))
            }
            Record::StepEnded(end) => match &end.error {
                Some(error) => labelled(BAD, &format!("{} failed", safe(&end.step)), error),
                None => labelled(GOOD, "done", &end.step),
            },
            Record::Notice { text, .. } => labelled(WARN, "notice", text),
            Record::Paused(pause) => describe_pause(pause),
            Record::Completed(settlement) => {
                let state = styled(state_style(State::Settled(settlement.state)), settlement.state);
                let error = settlement
                    .error
                    .as_ref()
                    .map(|error| format!(": {}", safe(error)))
                    .unwrap_or_default();
                // A flow asks no model itself. What its agents spent is not in this record, and zero would mislead.
                if settlement.usage.total() == 0 && settlement.cost_usd.is_none() {
                    format!("\n{state}{error}")
                } else {
                    let spent = describe_usage(settlement.usage, settlement.cost_usd);
                    format!("\n{state}{error} {}", styled(FAINT, format_args!("({spent})")))
                }
            }
            _ => return None,
        })
    }

    fn event(&mut self, event: &EventKind) -> Option<String> {
        Some(match event {
            EventKind::UserMessage { message, .. } => labelled(STRONG, "steer", &message.text),
            EventKind::Text { text } if !self.streamed => safe(text.trim_end()).into_owned(),
            EventKind::Reasoning { text } if !self.mid_line => {
                styled(FAINT, excerpt(&format!("thinking: {text}"), self.width))
            }
            EventKind::ApprovalRequest { call, reason, .. } if self.is_live => {
                let request = request(call, &edits_of(call), reason.as_deref(), self.width);
                format!("{request} (call {})", excerpt(call.id.as_str(), self.width))
            }
            EventKind::Retry { attempt, reason, .. } => {
                labelled(WARN, &format!("retry {attempt}"), reason)
            }
            EventKind::Compaction { .. } => {
                styled(FAINT, "(the conversation was shortened to fit)")
            }
            EventKind::Result(result) if result.is_error && result.trouble.is_none() => {
                labelled(BAD, "error", &result.text)
            }
            _ => return None,
        })
    }
}
