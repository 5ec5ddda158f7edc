//! A command that runs in the background, which the tools call a task.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{Mutex, SetOnce},
};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{
    ProcessEnd,
    output::Output,
    process::{Pipes, Process},
    state::quoted,
};
use crate::scratch::Scratch;

/// A command that runs in the background.
pub(crate) struct BackgroundTask {
    pub(crate) id: String,
    /// Its id and the start of its command.
    pub(super) name: String,
    stop: CancellationToken,
    scratch: Arc<Scratch>,
    /// What it has printed since the model last asked.
    output: Mutex<Output>,
    ending: SetOnce<ProcessEnd>,
    ending_is_told: AtomicBool,
}

impl BackgroundTask {
    pub(super) fn new(
        id: String,
        command: &str,
        process: &Process,
        scratch: &Arc<Scratch>,
    ) -> Self {
        Self {
            name: format!("task {id} ({})", quoted(command)),
            id,
            stop: process.stop.clone(),
            scratch: Arc::clone(scratch),
            output: Mutex::new(Output::new(scratch)),
            ending: SetOnce::new(),
            ending_is_told: AtomicBool::new(false),
        }
    }

    pub(super) async fn run(
        self: Arc<Self>,
        process: Process,
        (mut stdin, mut stdout, _): Pipes,
        script: Vec<u8>,
        timeout: Option<Duration>,
    ) {
        let feed = async move { stdin.write_all(&script).await };
        let drain = async {
            let mut buffer = vec![0; 16 * 1024];
            while let Some(read) = self.stop.run_until_cancelled(stdout.read(&mut buffer)).await {
                let read @ 1.. = read? else { break };
                let mut output = self.output.lock().await;
                output.push(&buffer[..read]);
                output.keep_up().await;
            }
            Ok(())
        };
        let run = async {
            let (fed, drained, ending) = tokio::join!(feed, drain, process.wait());
            if let Err(error) = fed.and(drained) {
                debug!(id = self.id, %error, "a background task's pipe broke");
            }
            ending
        };
        let ending = match tokio::time::timeout(timeout.unwrap_or(Duration::MAX), run).await {
            Ok(ending) => ending,
            Err(_) => process.time_out().await,
        };
        debug!(id = self.id, %ending, "a background task has ended");
        // Nothing else sets it.
        self.ending.set(ending).ok();
    }

    pub(super) fn is_running(&self) -> bool {
        self.ending.get().is_none()
    }

    /// Its ending, if it has one that the model has not been given.
    pub(super) fn take_untold_ending(&self) -> Option<ProcessEnd> {
        self.ending.get().copied().filter(|_| !self.ending_is_told.swap(true, Ordering::Relaxed))
    }

    pub(crate) async fn ended(&self) -> ProcessEnd {
        *self.ending.wait().await
    }

    pub(crate) async fn kill(&self) -> ProcessEnd {
        self.ending_is_told.store(true, Ordering::Relaxed);
        self.stop.cancel();
        self.ended().await
    }

    pub(crate) async fn take_output(&self) -> (String, Option<ProcessEnd>) {
        // Read first, so that an ended task's output is whole.
        let ending = self.ending.get().copied();
        self.ending_is_told.fetch_or(ending.is_some(), Ordering::Relaxed);
        let output = mem::replace(&mut *self.output.lock().await, Output::new(&self.scratch));
        (output.finish().await, ending)
    }
}
