//! The `worker` verb.

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, anyhow};
use moorline::Moorline;
use moorline_temporal::TaskHost;
use temporalio_client::Client;
use temporalio_sdk::{
    Runtime, Worker, WorkerOptions,
    runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder},
};
use tokio::signal::unix::{SignalKind, signal};

/// Workflow tasks are a few microseconds of deciding, so their number hardly matters.
const OTHER_SLOTS: usize = 64;
/// A cancellation reaches a task with the answer to a heartbeat.
const LONGEST_HEARTBEAT_GAP: Duration = Duration::from_secs(1);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where this worker keeps a folder for each task
    #[arg(long, value_name = "DIR")]
    root: PathBuf,
    /// How many tasks it drives at once
    #[arg(long, value_name = "N", default_value = "16")]
    concurrency: NonZeroUsize,
    /// Keep a task's folder after it settles
    #[arg(long)]
    keep_folders: bool,
}

pub(crate) async fn run(
    moorline: Moorline,
    client: Client,
    queue: &str,
    arguments: Arguments,
) -> Result<ExitCode> {
    let slots = TunerHolder::builder()
        .activity_task_slot_supplier(FixedSizeSlotSupplier::new(arguments.concurrency.get()))
        .workflow_task_slot_supplier(FixedSizeSlotSupplier::new(OTHER_SLOTS))
        .local_activity_task_slot_supplier(FixedSizeSlotSupplier::new(OTHER_SLOTS))
        .nexus_task_slot_supplier(FixedSizeSlotSupplier::new(OTHER_SLOTS));
    let mut options = WorkerOptions::new(queue)
        .tuner(slots.build())
        // A history is a dozen events. With no cache, no workflow waits for a dead worker's sticky queue.
        .max_cached_workflows(0)
        .max_heartbeat_throttle_interval(LONGEST_HEARTBEAT_GAP)
        .graceful_shutdown_period(SHUTDOWN_GRACE)
        .build();
    TaskHost::new(moorline, arguments.root)
        .keep_folders(arguments.keep_folders)
        .on_pause(|task, pause| eprintln!("task {task} is paused ({}): {pause}", pause.code))
        .register(&mut options)
        // Its text already has its cause's, which the chain would repeat.
        .map_err(|error| anyhow!("{error}"))?;
    let runtime = Runtime::from_current_tokio(Default::default())?;
    let mut worker = Worker::new(&runtime, client, options)?;

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangs_up = !moorline_process::ignores_hangup();
    let mut hangup = signal(if hangs_up { SignalKind::hangup() } else { SignalKind::terminate() })?;
    let shut_down = worker.shutdown_handle();
    let until_signalled = async {
        tokio::select! {
            _ = terminate.recv() => shut_down(),
            _ = interrupt.recv() => shut_down(),
            _ = hangup.recv() => shut_down(),
        }
        std::future::pending().await
    };
    eprintln!("working on the queue {queue}");
    tokio::select! {
        ended = worker.run() => Ok(ended.map(|()| ExitCode::SUCCESS)?),
        never = until_signalled => never,
    }
}
