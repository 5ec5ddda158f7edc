//! One item of a [`Progress`](super::Progress), and its line for a person.

use moorline_backend::{Action, EventKind, ToolCall};
use moorline_store::TaskId;

use crate::{Entry, Record, Spend};

const MAX_LINE_CHARS: usize = 160;

/// A record of one of the tasks that are followed, with what the records before it add.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    /// The task.
    pub task: TaskId,
    /// The step of a flow that this task, or one above it, works for.
    pub step: Option<String>,
    /// The record.
    pub entry: Entry,
    /// The call that the record is about. Its action says what it does, in the same terms on every backend.
    pub call: Option<ToolCall>,
    /// What the task itself has spent, up to this record.
    pub spend: Spend,
    /// What all the tasks have spent, up to this record.
    pub total: Spend,
}

impl Update {
    /// One line for a log or a terminal, such as `[$0.03] fix: run cargo test`, with no control characters. `None` for
    /// records that say little by themselves, such as streamed text.
    pub fn line(&self) -> Option<String> {
        let (step, news) = match &self.entry.record {
            Record::StepStarted(start) if start.task.is_none() => {
                (Some(&start.step), start.does.clone())
            }
            Record::StepEnded(end) => (Some(&end.step), end.error.clone().unwrap_or("done".into())),
            _ => (self.step.as_ref(), self.news()?),
        };
        let who = step.cloned().unwrap_or_else(|| self.task.to_string());
        let cost = self.total.cost_usd.map(|usd| format!("[${usd:.2}] ")).unwrap_or_default();
        Some(format!("{cost}{}: {}", printable(&who), printable(&news)))
    }

    fn news(&self) -> Option<String> {
        let call = || self.call.as_ref().map(describe);
        Some(match &self.entry.record {
            Record::TurnStarted { turn: 1, .. } => "started".into(),
            Record::Agent(EventKind::ToolStarted { .. }) => call()?,
            Record::Agent(EventKind::ApprovalRequest { .. }) => {
                format!("waits for you: {}", call()?)
            }
            Record::Agent(EventKind::ToolResult { output, .. }) if output.denied => {
                format!("denied: {}", call()?)
            }
            Record::Agent(EventKind::ToolResult { output, .. }) if output.is_error => {
                format!("failed: {}", call()?)
            }
            Record::Checked { passed: true, .. } => "the check passed".into(),
            Record::Checked { attempt, .. } => format!("the check failed, attempt {attempt}"),
            Record::Waiting { because, .. } => format!("waits for a limit to end: {because}"),
            Record::Notice { text } => text.clone(),
            Record::Paused(pause) => format!("paused ({}): {pause}", pause.code),
            // A step's end says it for the step's own task.
            Record::Completed(end) if self.step.is_none() => match &end.error {
                Some(error) => format!("{}: {error}", end.state),
                None => end.state.to_string(),
            },
            _ => return None,
        })
    }
}

fn describe(call: &ToolCall) -> String {
    match &call.action {
        Action::Run { command, .. } => format!("run {command}"),
        Action::Edit { paths, .. } => format!("edit {}", paths.join(", ")),
        Action::Read { paths, .. } => format!("read {}", paths.join(", ")),
        Action::Ask { questions, .. } => {
            Vec::from_iter(questions.iter().map(ToString::to_string)).join(" ")
        }
        _ => call.name.clone(),
    }
}

fn printable(text: &str) -> String {
    let plain = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let is_cut = plain.clone().nth(MAX_LINE_CHARS).is_some();
    plain.take(MAX_LINE_CHARS).chain(is_cut.then_some('…')).collect()
}
