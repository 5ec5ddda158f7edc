//! The Agent Client Protocol, version 1, on standard input and output.
//!
//! Requests are read with the official crate's types. What is sent is plain JSON, which keeps that crate's serialisers
//! out of the executable; the tests check every message against the official schema.

mod agent;
mod asking;
mod calls;
mod commands;
mod content;
mod editor;
mod errors;
mod incoming;
mod prompt;
mod replay;
mod servers;
mod session;
mod view;

use std::{io, sync::Arc};

use moorline::{Moorline, Settings};
use tokio::{io::BufReader, task::JoinSet};
use tokio_util::sync::CancellationToken;

use self::{agent::AcpAgent, editor::Editor, incoming::Incoming};
use crate::watchdog::STOP_GRACE;

const MAX_OPEN_REQUESTS: usize = 256;

/// Returns once the editor has left or `stop` is cancelled, and every session's processes are gone.
pub(crate) async fn serve(
    moorline: &Moorline,
    flags: Settings,
    stop: &CancellationToken,
) -> io::Result<()> {
    let (editor, writer) = Editor::new();
    let agent = Arc::new(AcpAgent::new(moorline.clone(), flags, editor.clone(), stop.clone()));
    let answering = async {
        let mut requests = JoinSet::new();
        let read = stop.run_until_cancelled(read(&agent, &editor, &mut requests)).await;
        stop.cancel();
        let closing = async {
            while requests.join_next().await.is_some() {}
            agent.close_sessions().await;
        };
        if tokio::time::timeout(STOP_GRACE, closing).await.is_err() {
            tracing::warn!("the sessions did not stop in time");
        }
        editor.hang_up().await;
        read.unwrap_or(Ok(()))
    };
    let (read, written) = tokio::join!(answering, writer.run(tokio::io::stdout(), stop));
    read.and(written)
}

async fn read(
    agent: &Arc<AcpAgent>,
    editor: &Editor,
    requests: &mut JoinSet<()>,
) -> io::Result<()> {
    let mut messages = incoming::Messages::new(BufReader::new(tokio::io::stdin()));
    while let Some(message) = messages.next().await? {
        while requests.try_join_next().is_some() {}
        match message {
            Incoming::Request { id, .. } if requests.len() >= MAX_OPEN_REQUESTS => {
                let why = format!("{MAX_OPEN_REQUESTS} requests are open already");
                editor.respond(id, Err(errors::invalid_request(why))).await;
            }
            Incoming::Request { id, method, params } => match agent.begin(&method, params) {
                Ok(work) => drop(requests.spawn(agent::respond(editor.clone(), id, work))),
                Err(error) => editor.respond(id, Err(error)).await,
            },
            Incoming::Notification { method, params } => {
                agent.handle_notification(&method, &params)
            }
            Incoming::Response { id, answer } => editor.take_answer(&id, answer),
            Incoming::Bad { id, error } => editor.respond(id, Err(error)).await,
        }
    }
    Ok(())
}
