use std::{mem, sync::Arc, time::Duration};

use moorline_process::Capture;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::SetOnce,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Ending, OUTPUT_LIMIT,
    process::{Pipes, Process},
};

/// A command that runs in the background.
pub(crate) struct Task {
    pub(crate) id: String,
    stop: CancellationToken,
    /// What it has printed since the model last asked.
    output: Mutex<Capture>,
    ending: SetOnce<Ending>,
}

impl Task {
    pub(super) fn start(
        id: String,
        (process, (mut stdin, mut stdout, _)): (Process, Pipes),
        script: Vec<u8>,
        timeout: Option<Duration>,
        tracker: &TaskTracker,
    ) -> Arc<Self> {
        let output = Mutex::new(Capture::new(OUTPUT_LIMIT));
        let started =
            Arc::new(Self { id, stop: process.stop.clone(), output, ending: SetOnce::new() });
        let task = Arc::clone(&started);
        tracker.spawn(async move {
            let feed = async move { stdin.write_all(&script).await };
            let drain = async {
                let mut buffer = vec![0; 16 * 1024];
                while let Some(Ok(read @ 1..)) =
                    task.stop.run_until_cancelled(stdout.read(&mut buffer)).await
                {
                    task.output.lock().push(&buffer[..read]);
                }
            };
            let run = async { tokio::join!(feed, drain, process.wait()).2 };
            let ending = match tokio::time::timeout(timeout.unwrap_or(Duration::MAX), run).await {
                Ok(ending) => ending,
                Err(_) => process.time_out().await,
            };
            let _ = task.ending.set(ending);
        });
        started
    }

    pub(super) fn is_running(&self) -> bool {
        self.ending.get().is_none()
    }

    pub(crate) async fn ended(&self) -> Ending {
        *self.ending.wait().await
    }

    pub(crate) async fn kill(&self) -> Ending {
        self.stop.cancel();
        self.ended().await
    }

    pub(crate) fn take_output(&self) -> (String, Option<Ending>) {
        // Read first, so that an ended task's output is whole.
        let ending = self.ending.get().copied();
        (mem::replace(&mut *self.output.lock(), Capture::new(OUTPUT_LIMIT)).text(), ending)
    }
}
