//! Puts questions and approval requests to the person at the terminal, or tells how to answer them from elsewhere.

use std::io::{self, IsTerminal, Write};

use moorline_backend::{Action, Approval, EventKind, ToolCall};
use moorline_engine::{Engine, EngineError, Record};
use moorline_store::TaskId;
use rustix::termios::{QueueSelector, tcflush};
use tokio::sync::mpsc;

use crate::{
    output::{self, STRONG, WARN, safe, styled},
    transcript::describe_questions,
};

pub(crate) struct Request {
    pub(crate) task: TaskId,
    /// Of the request's record.
    pub(crate) seq: u64,
    pub(crate) call: ToolCall,
    pub(crate) reason: Option<String>,
}

pub(crate) fn denial(reason: Option<String>) -> Approval {
    let reason = reason.filter(|reason| !reason.trim().is_empty());
    let reason = reason.map_or("The user denied this call.".into(), |why| {
        format!("The user denied this call: {why}")
    });
    Approval::Deny { reason }
}

/// Runs until it is dropped.
pub(crate) async fn serve(engine: &Engine, mut requests: mpsc::Receiver<Request>) {
    let mut keyboard = None;
    while let Some(request) = requests.recv().await {
        let is_open = is_unanswered(engine, &request).await;
        if is_open.inspect_err(|error| output::notice(&error.to_string())).unwrap_or(false) {
            show(&request);
            if io::stdin().is_terminal() && io::stderr().is_terminal() {
                tokio::select! {
                    answer = ask(&mut keyboard, &request.call) => answer_with(engine, &request, answer).await,
                    () = answered_elsewhere(engine, &request) => output::note(""),
                }
            } else {
                explain(&request);
            }
        }
    }
}

/// Returns once another process has answered, or the agent has stopped waiting.
async fn answered_elsewhere(engine: &Engine, request: &Request) {
    let mut follower = engine.follower(request.task);
    while let Ok(Some(entry)) = follower.next().await {
        if let Record::Approval { call_id, .. }
        | Record::Agent(EventKind::ToolResult { call_id, .. }) = &entry.record
            && entry.seq() > request.seq
            && *call_id == request.call.id
        {
            return;
        }
    }
    std::future::pending().await
}

/// The driver shows a request before it is stored, and only a stored one can be answered.
async fn is_unanswered(engine: &Engine, request: &Request) -> Result<bool, EngineError> {
    let mut follower = engine.follower(request.task);
    while follower.next().await?.is_some_and(|entry| entry.seq() < request.seq) {}
    let view = engine.inspect(request.task).await?;
    Ok([view.pending_approvals, view.pending_questions].concat().contains(&request.call))
}

/// The whole of the arguments, since that is what is approved.
fn show(Request { call, reason, .. }: &Request) {
    if let Some(questions) = describe_questions(call) {
        return output::note(questions);
    }
    let arguments = serde_json::to_string_pretty(&call.arguments).unwrap_or_default();
    output::note(format_args!(
        "{} {} {}",
        styled(WARN, "needs approval:"),
        styled(STRONG, safe(&call.name)),
        safe(&arguments)
    ));
    if let Action::Run { folder: Some(folder), .. } = &call.action {
        output::note(format_args!("in the folder {}", safe(folder)));
    }
    reason.iter().for_each(|reason| output::note(format_args!("because {}", safe(reason))));
}

fn explain(request: &Request) {
    if request.call.action.is_question() {
        return output::note(format_args!("answer with `moorline answer {} TEXT`", request.task));
    }
    let call = shlex::try_quote(request.call.id.as_str()).unwrap_or_default();
    output::note(format_args!(
        "answer with `moorline approve {} {}`, adding --deny to refuse",
        request.task,
        safe(&call)
    ));
}

async fn ask(keyboard: &mut Option<mpsc::Receiver<String>>, call: &ToolCall) -> Option<Approval> {
    // What was typed earlier was not an answer to this question.
    let _ = tcflush(io::stdin(), QueueSelector::IFlush);
    // Not before the flush, or its thread could take such a line and pass it on too late to be dropped.
    let keyboard = keyboard.get_or_insert_with(read_lines);
    while keyboard.try_recv().is_ok() {}
    while call.action.is_question() {
        let _ = write!(io::stderr(), "answer: ");
        let text = keyboard.recv().await?.trim().to_owned();
        if !text.is_empty() {
            return Some(Approval::Answer { text });
        }
    }
    let _ = write!(io::stderr(), "allow? [y/N] ");
    let answer = keyboard.recv().await?;
    Some(if matches!(&*answer.trim().to_lowercase(), "y" | "yes") {
        Approval::Allow
    } else {
        denial(None)
    })
}

async fn answer_with(engine: &Engine, request: &Request, answer: Option<Approval>) {
    match answer {
        Some(approval) => {
            if let Err(error) = engine.approve(request.task, &request.call.id, approval).await {
                output::notice(&error.to_string());
            }
        }
        None => explain(request),
    }
}

/// On a thread of its own, which ends with the process: a read of stdin cannot be cancelled.
fn read_lines() -> mpsc::Receiver<String> {
    let (lines, keyboard) = mpsc::channel(16);
    std::thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| lines.blocking_send(line))
    });
    keyboard
}
