//! Puts questions and approval requests to the person at the terminal, or tells how to answer them from elsewhere.

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
};

use moorline::{FileEdit, edits_of};
use moorline_backend::{Approval, EventKind, ToolCall};
use moorline_engine::{Engine, EngineError, Entry, Record};
use moorline_store::TaskId;
use rustix::termios::{QueueSelector, tcflush};
use tokio::sync::mpsc;

use crate::{
    next, output,
    view::{call, width_for},
};

pub(crate) const ANSWERED_ELSEWHERE: &str = "(it no longer waits for you)";
/// Past this size, a file that is to be overwritten is not compared with what replaces it.
const MAX_COMPARED_BYTES: u64 = 1 << 20;

pub(crate) struct Request {
    task: TaskId,
    /// Of the request's record.
    seq: u64,
    call: ToolCall,
    reason: Option<String>,
}

/// What a person has said to a request.
#[derive(Debug, PartialEq)]
pub(crate) struct Reply {
    approval: Approval,
    always: bool,
}

pub(crate) fn denial(reason: Option<String>) -> Approval {
    let reason = reason.filter(|reason| !reason.trim().is_empty());
    let reason = reason.map_or("The user denied this call.".into(), |why| {
        format!("The user denied this call: {why}")
    });
    Approval::Deny { reason }
}

impl Request {
    pub(crate) fn of(task: TaskId, entry: &Entry) -> Option<Self> {
        let Record::Agent(EventKind::ApprovalRequest { call, reason, .. }) = &entry.record else {
            return None;
        };
        Some(Self { task, seq: entry.seq(), call: call.clone(), reason: reason.clone() })
    }

    /// Prints it, unless it has been answered already.
    pub(crate) async fn show_if_open(&self, engine: &Engine) -> bool {
        self.show(engine)
            .await
            .inspect_err(|error| output::notice(&error.to_string()))
            .unwrap_or(false)
    }

    async fn show(&self, engine: &Engine) -> Result<bool, EngineError> {
        // The driver shows a request before it is stored, and only a stored one can be answered.
        let mut follower = engine.follower(self.task);
        while follower.next().await?.is_some_and(|entry| entry.seq() < self.seq) {}
        let view = engine.inspect(self.task).await?;
        if ![view.pending_approvals, view.pending_questions].concat().contains(&self.call) {
            return Ok(false);
        }
        // A log must not be given a file that the agent may never have read.
        let edits = match io::stderr().is_terminal() {
            true => {
                edits_against(&self.call, view.folder.as_ref().unwrap_or(&view.workspace)).await
            }
            false => edits_of(&self.call),
        };
        output::note(call::request(
            &self.call,
            &edits,
            self.reason.as_deref(),
            width_for(io::stderr()),
        ));
        Ok(true)
    }

    /// What to type.
    pub(crate) fn prompt(&self) -> &'static str {
        match self.call.action.is_question() {
            true => "answer: ",
            false => "allow? (a: always; other words refuse it and go to the agent) [y/N] ",
        }
    }

    pub(crate) fn explain(&self) {
        output::note(next::how_to_answer(self.task, &self.call));
    }

    /// `None` if the line says nothing. Only a bare word allows a call, since "yes, but…" means that it should not run yet.
    pub(crate) fn read_reply(&self, line: &str) -> Option<Reply> {
        let text = line.trim().to_owned();
        let (approval, always) = match &*text.to_lowercase() {
            "" if self.call.action.is_question() => return None,
            _ if self.call.action.is_question() => (Approval::Answer { text }, false),
            "y" | "yes" => (Approval::Allow, false),
            "a" | "always" => (Approval::Allow, true),
            "n" | "no" => (denial(None), false),
            "never" => (denial(None), true),
            _ => (denial(Some(text)), false),
        };
        Some(Reply { approval, always })
    }

    pub(crate) async fn answer(&self, engine: &Engine, Reply { approval, always }: Reply) {
        let answered = match always {
            true => engine.approve_always(self.task, &self.call.id, approval).await,
            false => engine.approve(self.task, &self.call.id, approval).await,
        };
        if let Err(error) = answered {
            output::notice(&error.to_string());
        }
    }

    /// Returns once another process has answered, or the agent has stopped waiting.
    pub(crate) async fn answered_elsewhere(&self, engine: &Engine) {
        let mut follower = engine.follower(self.task);
        while let Ok(entry) = follower.next().await {
            let Some(entry) = entry else { return };
            if let Record::Approval { call_id, .. }
            | Record::Agent(EventKind::ToolResult { call_id, .. }) = &entry.record
                && entry.seq() > self.seq
                && *call_id == self.call.id
            {
                return;
            }
        }
        std::future::pending().await
    }
}

/// A call's edits, each with what it would overwrite in `folder`. Else such a file would look like a new one.
pub(crate) async fn edits_against(call: &ToolCall, folder: &Path) -> Vec<FileEdit> {
    let is_small_file =
        |found: std::fs::Metadata| found.is_file() && found.len() <= MAX_COMPARED_BYTES;
    let mut edits = edits_of(call);
    for edit in edits.iter_mut().filter(|edit| edit.old.is_none() && edit.new.is_some()) {
        let path = folder.join(&edit.path);
        if tokio::fs::metadata(&path).await.is_ok_and(is_small_file) {
            edit.old = tokio::fs::read(path)
                .await
                .ok()
                .map(|bytes| String::from_utf8_lossy(&bytes).into());
        }
    }
    edits
}

/// Runs until it is dropped.
pub(crate) async fn serve(engine: &Engine, mut requests: mpsc::Receiver<Request>) {
    let mut keyboard = None;
    while let Some(request) = requests.recv().await {
        if !request.show_if_open(engine).await {
            continue;
        }
        if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            request.explain();
            continue;
        }
        tokio::select! {
            reply = ask(&mut keyboard, &request) => match reply {
                Some(reply) => request.answer(engine, reply).await,
                None => request.explain(),
            },
            () = request.answered_elsewhere(engine) => output::note(ANSWERED_ELSEWHERE),
        }
    }
}

async fn ask(keyboard: &mut Option<mpsc::Receiver<String>>, request: &Request) -> Option<Reply> {
    // What was typed earlier was not an answer to this question.
    let _ = tcflush(io::stdin(), QueueSelector::IFlush);
    // Not before the flush, or its thread could take such a line and pass it on too late to be dropped.
    let keyboard = keyboard.get_or_insert_with(read_lines);
    while keyboard.try_recv().is_ok() {}
    loop {
        let _ = write!(io::stderr(), "{}", request.prompt());
        if let Some(reply) = request.read_reply(&keyboard.recv().await?) {
            return Some(reply);
        }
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
