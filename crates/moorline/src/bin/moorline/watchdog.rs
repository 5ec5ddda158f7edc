//! Ends a process whose stop is stuck, perhaps on a dead disk. That is no worse for its task than a kill.

use std::{sync::mpsc, thread, time::Duration};

use tokio::sync::oneshot;

use crate::{
    exit::{Exit, Failure},
    interrupt,
};

pub(crate) const STOP_GRACE: Duration = Duration::from_secs(10);

/// Watches until it is dropped.
pub(crate) struct Watchdog {
    _stops_on_drop: oneshot::Sender<()>,
}

impl Watchdog {
    /// A stop is due after `timeout` or a signal. If it does not come, `report_stuck` is told of the signal and gives the exit code.
    pub(crate) fn start(
        timeout: Duration,
        report_stuck: impl FnOnce(Option<Exit>) -> Exit + Send + 'static,
    ) -> Result<Self, Failure> {
        // On a thread and a runtime of its own, since the thread that is stuck may be the only other.
        let (stop, stopped) = oneshot::channel();
        let (report, reported) = mpsc::sync_channel(1);
        let watch = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let ready = runtime.map_err(Failure::refused).and_then(|runtime| {
                let signal = runtime.block_on(async { interrupt::listen() })?;
                Ok((runtime, signal))
            });
            let (runtime, signal) = match ready {
                Ok(ready) => ready,
                Err(failure) => return drop(report.send(failure)),
            };
            drop(report);
            let overdue = async {
                let signal = tokio::time::timeout(timeout, signal).await.ok();
                tokio::time::sleep(STOP_GRACE).await;
                signal
            };
            runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = stopped => {}
                    signal = overdue => std::process::exit(report_stuck(signal).code().into()),
                }
            });
        };
        thread::Builder::new().name("watchdog".into()).spawn(watch).map_err(Failure::refused)?;
        // The channel closes with no message once the thread is watching.
        if let Ok(failure) = reported.recv() {
            return Err(failure);
        }
        Ok(Self { _stops_on_drop: stop })
    }
}
