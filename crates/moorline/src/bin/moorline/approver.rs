//! Puts approval requests to the person at the terminal, or tells how to answer them from elsewhere.

use std::io::{self, IsTerminal, Write};

use moorline_backend::{Approval, ToolCall};
use moorline_engine::{Engine, EngineError};
use moorline_store::TaskId;
use rustix::termios::{QueueSelector, tcflush};
use tokio::sync::mpsc;

use crate::output::{self, STRONG, WARN, safe, styled};

pub(crate) struct Request {
    pub(crate) task: TaskId,
    /// Of the request's record.
    pub(crate) seq: u64,
    pub(crate) call: ToolCall,
}

pub(crate) fn denial() -> Approval {
    Approval::Deny { reason: "The user denied this call.".into() }
}

/// Runs until it is dropped.
pub(crate) async fn serve(engine: &Engine, mut requests: mpsc::Receiver<Request>) {
    let mut keyboard = None;
    let mut next = requests.recv().await;
    while let Some(request) = next.take() {
        if is_unanswered(engine, &request).await.unwrap_or(false) {
            show(&request.call);
            if io::stdin().is_terminal() && io::stderr().is_terminal() {
                tokio::select! {
                    answer = ask(keyboard.get_or_insert_with(read_lines)) => answer_with(engine, &request, answer).await,
                    // Someone answered from another process, and the agent has gone on.
                    later = requests.recv() => next = later,
                }
            } else {
                explain(&request);
            }
        }
        if next.is_none() {
            next = requests.recv().await;
        }
    }
}

/// The driver shows a request before it is stored, and only a stored one can be answered.
async fn is_unanswered(engine: &Engine, request: &Request) -> Result<bool, EngineError> {
    let mut follower = engine.follower(request.task);
    while follower.next().await?.is_some_and(|entry| entry.seq() < request.seq) {}
    Ok(engine.inspect(request.task).await?.pending_approvals.contains(&request.call))
}

/// The whole of the arguments, since that is what is approved.
fn show(call: &ToolCall) {
    let arguments = serde_json::to_string_pretty(&call.arguments).unwrap_or_default();
    output::note(format_args!(
        "{} {} {}",
        styled(WARN, "needs approval:"),
        styled(STRONG, safe(&call.name)),
        safe(&arguments)
    ));
}

fn explain(request: &Request) {
    let call = shlex::try_quote(request.call.id.as_str()).unwrap_or_default();
    output::note(format_args!(
        "answer with `moorline approve {} {}`, adding --deny to refuse",
        request.task,
        safe(&call)
    ));
}

async fn ask(keyboard: &mut mpsc::Receiver<String>) -> Option<Approval> {
    // What was typed earlier was not an answer to this question.
    let _ = tcflush(io::stdin(), QueueSelector::IFlush);
    while keyboard.try_recv().is_ok() {}
    let _ = write!(io::stderr(), "allow? [y/N] ");
    let answer = keyboard.recv().await?;
    Some(if matches!(&*answer.trim().to_lowercase(), "y" | "yes") {
        Approval::Allow
    } else {
        denial()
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
