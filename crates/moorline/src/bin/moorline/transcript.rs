//! Journal records as text for a person.

use std::{
    collections::HashMap,
    time::{Duration, UNIX_EPOCH},
};

use anstyle::Style;
use moorline_backend::{Action, Approval, CallId, EventKind, ToolCall, ToolOutput, Usage};
use moorline_engine::{Ending, Pause, Record, State};
use moorline_store::TaskId;
use serde_json::Value;

use crate::output::{ACCENT, BAD, FAINT, GOOD, STRONG, WARN, excerpt, safe, styled};

const OUTPUT_LINES: usize = 6;
const WIDTH: usize = 110;

/// The calls that have been asked for and have no result yet.
#[derive(Default)]
pub(crate) struct Calls(HashMap<(TaskId, CallId), ToolCall>);

impl Calls {
    pub(crate) fn learn(&mut self, task: TaskId, record: &Record) {
        match record {
            Record::Agent(EventKind::ToolUse { call }) => {
                self.0.insert((task, call.id.clone()), call.clone())
            }
            Record::Agent(EventKind::ToolResult { call_id, .. }) => {
                self.0.remove(&(task, call_id.clone()))
            }
            _ => None,
        };
    }

    pub(crate) fn get(&self, task: TaskId, call: &CallId) -> Option<&ToolCall> {
        self.0.get(&(task, call.clone()))
    }
}

/// The tool's name and the gist of its arguments, on one line.
pub(crate) fn describe_call(call: &ToolCall) -> String {
    let text = |value: &Value, key: &str| value[key].as_str().map(str::to_owned);
    let operations = call.arguments["operations"].as_array().map(|operations| {
        let describe =
            |operation| Some(format!("{} {}", text(operation, "op")?, text(operation, "path")?));
        operations.iter().filter_map(describe).collect::<Vec<_>>().join(", ")
    });
    let keys = ["command", "cmd", "query", "pattern", "path", "file_path", "prompt", "key"];
    let of_action = match &call.action {
        Action::Run { command, folder: Some(folder), .. } => {
            Some(format!("(in {folder}) {command}"))
        }
        Action::Run { command, .. } => Some(command.clone()),
        Action::Edit { paths, .. } | Action::Read { paths, .. } if !paths.is_empty() => {
            Some(paths.join(", "))
        }
        Action::Ask { questions, .. } => questions.first().map(|first| first.text.clone()),
        _ => None,
    };
    let gist =
        operations.or(of_action).or_else(|| keys.iter().find_map(|key| text(&call.arguments, key)));
    let gist = gist.unwrap_or_else(|| call.arguments.to_string());
    format!("{} {}", excerpt(&call.name, 80), styled(FAINT, excerpt(&gist, WIDTH)))
}

/// A call's questions in full, a line each. `None` for a call that is no question.
pub(crate) fn describe_questions(call: &ToolCall) -> Option<String> {
    let Action::Ask { questions, .. } = &call.action else { return None };
    let lines = questions
        .iter()
        .map(|question| format!("{} {}", styled(WARN, "asks:"), safe(&question.to_string())));
    Some(lines.collect::<Vec<_>>().join("\n"))
}

pub(crate) fn describe_usage(usage: Usage, cost_usd: Option<f64>) -> String {
    let cached = usage.cache_read_tokens.saturating_add(usage.cache_write_tokens);
    let cached = if cached > 0 { format!(", {cached} cached") } else { String::new() };
    let cost = cost_usd.map(|cost| format!(", ${cost:.4}")).unwrap_or_default();
    format!("{} tokens in, {} out{cached}{cost}", usage.input_tokens, usage.output_tokens)
}

/// With the end of a failure's output, where a test's verdict is.
pub(crate) fn describe_check(attempt: u32, passed: bool, output: &str) -> String {
    if passed {
        return styled(GOOD, "the check passed");
    }
    let mut lines = Vec::from_iter(
        output
            .lines()
            .rev()
            .take(OUTPUT_LINES)
            .map(|line| styled(FAINT, format_args!("  {}", excerpt(line, 2 * WIDTH)))),
    );
    lines.push(styled(WARN, format_args!("the check failed (attempt {attempt}):")));
    lines.reverse();
    lines.join("\n")
}

pub(crate) fn describe_wait(until_ms: u64, because: &Pause) -> String {
    labelled(WARN, &format!("waiting until {}", describe_time(until_ms)), &because.error)
}

pub(crate) fn describe_time(unix_ms: u64) -> String {
    /// The end of the year 9999, past which no date can be written.
    const LAST_MS: u64 = 253_402_300_799_000;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_MS)))
        .to_string()
}

pub(crate) fn state_style(state: State) -> Style {
    match state {
        State::Settled(Ending::Succeeded) => GOOD,
        State::Settled(Ending::Failed) => BAD,
        State::Running => ACCENT,
        _ => WARN,
    }
}

/// Renders one task's records, in order.
pub(crate) struct Transcript {
    task: TaskId,
    calls: Calls,
    /// Whether the reply's text has been shown as deltas.
    streamed: bool,
    mid_line: bool,
    /// The call on the line above, whose result needs no heading.
    announced: Option<CallId>,
}

impl Transcript {
    pub(crate) fn new(task: TaskId) -> Self {
        Self { task, calls: Calls::default(), streamed: false, mid_line: false, announced: None }
    }

    pub(crate) fn render(&mut self, record: &Record) -> String {
        let text = match record {
            Record::Agent(EventKind::TextDelta { text }) => {
                self.streamed = true;
                self.mid_line = text.chars().next_back().map_or(self.mid_line, |last| last != '\n');
                return safe(text).into_owned();
            }
            Record::Agent(event) => self.event(event),
            record => self.record(record),
        };
        self.calls.learn(self.task, record);
        text.map_or_else(String::new, |text| self.end_line() + &text + "\n")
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
            Record::Approval { call_id, approval: Approval::Allow, .. } => {
                labelled(GOOD, "approved", call_id.as_str())
            }
            Record::Moved { workspace, .. } => {
                labelled(FAINT, "moved to", &workspace.to_string_lossy())
            }
            Record::Isolated { folder, .. } => {
                labelled(FAINT, "works in", &folder.to_string_lossy())
            }
            Record::Checked { attempt, passed, output, .. } => {
                describe_check(*attempt, *passed, output)
            }
            Record::Waiting { until_ms, because, .. } => describe_wait(*until_ms, because),
            Record::AgentChosen { options, .. } => {
                labelled(FAINT, "agent", options.agent.as_deref().unwrap_or("the first"))
            }
            Record::StepStarted(start) => {
                let task = start.task.map(|task| format!(" (task {task})")).unwrap_or_default();
                let does = styled(FAINT, format_args!("{}{task}", excerpt(&start.does, WIDTH)));
                format!("{} {} {does}", styled(ACCENT, "→"), safe(&start.step))
            }
            Record::StepEnded(end) => match &end.error {
                Some(error) => labelled(BAD, &format!("{} failed", safe(&end.step)), error),
                None => labelled(GOOD, "done", &end.step),
            },
            Record::Notice { text, .. } => labelled(WARN, "notice", text),
            Record::Paused(pause) => {
                labelled(WARN, &format!("paused ({})", pause.code), &pause.error)
            }
            Record::Completed(settlement) => {
                let state = styled(state_style(State::Settled(settlement.state)), settlement.state);
                let error = settlement
                    .error
                    .as_ref()
                    .map(|error| format!(": {}", safe(error)))
                    .unwrap_or_default();
                format!(
                    "\n{state}{error} {}",
                    styled(
                        FAINT,
                        format_args!("({})", describe_usage(settlement.usage, settlement.cost_usd))
                    )
                )
            }
            _ => return None,
        })
    }

    fn event(&mut self, event: &EventKind) -> Option<String> {
        Some(match event {
            EventKind::UserMessage { message, .. } => labelled(STRONG, "steer", &message.text),
            EventKind::Text { text } if !self.streamed => safe(text.trim_end()).into_owned(),
            EventKind::Reasoning { text } if !self.mid_line => {
                styled(FAINT, format_args!("thinking: {}", excerpt(text, WIDTH)))
            }
            EventKind::ReplyComplete(_) => {
                self.streamed = false;
                return std::mem::take(&mut self.mid_line).then(String::new);
            }
            EventKind::ApprovalRequest { call, .. }
                if let Some(questions) = describe_questions(call) =>
            {
                format!("{questions} (call {})", safe(call.id.as_str()))
            }
            EventKind::ApprovalRequest { call, .. } => {
                format!(
                    "{} {} (call {})",
                    styled(WARN, "needs approval:"),
                    describe_call(call),
                    safe(call.id.as_str())
                )
            }
            EventKind::ToolStarted { call_id, .. } => {
                self.announced = Some(call_id.clone());
                self.heading(call_id)
            }
            EventKind::ToolResult { call_id, output }
                if self.announced.take().as_ref() == Some(call_id) =>
            {
                tool_output(output)
            }
            EventKind::ToolResult { call_id, output } => {
                format!("{}\n{}", self.heading(call_id), tool_output(output))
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

    fn heading(&self, call: &CallId) -> String {
        let call = self
            .calls
            .get(self.task, call)
            .map_or_else(|| safe(call.as_str()).into_owned(), describe_call);
        format!("{} {call}", styled(ACCENT, "→"))
    }
}

fn labelled(style: Style, label: &str, text: &str) -> String {
    format!("{} {}", styled(style, format_args!("{label}:")), safe(text.trim_end()))
}

fn tool_output(output: &ToolOutput) -> String {
    let style = if output.is_error { WARN } else { FAINT };
    let cut = |line: &str| {
        if line.chars().count() > 2 * WIDTH {
            excerpt(line, 2 * WIDTH)
        } else {
            safe(line).into_owned()
        }
    };
    let mut lines: Vec<_> = output.text.lines().take(OUTPUT_LINES).map(cut).collect();
    match output.text.lines().count() {
        0 => lines.push("(no output)".into()),
        count if count > OUTPUT_LINES => {
            lines.push(format!("… {} more lines", count - OUTPUT_LINES))
        }
        _ => {}
    }
    lines.iter().map(|line| styled(style, format_args!("  {line}"))).collect::<Vec<_>>().join("\n")
}
