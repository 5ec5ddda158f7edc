use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use moorline::Moorline;
use temporalio_client::Client;
use temporalio_sdk::{
    Runtime, Worker, WorkerOptions,
    runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::workflow::{Attacher, HEARTBEAT, MoorlineTask};

/// Workflow tasks are a few microseconds of deciding, so their number hardly matters.
const OTHER_SLOTS: usize = 64;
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
    let root =
        std::fs::create_dir_all(&arguments.root).and_then(|()| arguments.root.canonicalize());
    let root =
        root.with_context(|| format!("cannot use the folder {}", arguments.root.display()))?;
    moorline.own_folders_below(&root)?;
    let slots = TunerHolder::builder()
        .activity_task_slot_supplier(FixedSizeSlotSupplier::new(arguments.concurrency.get()))
        .workflow_task_slot_supplier(FixedSizeSlotSupplier::new(OTHER_SLOTS))
        .local_activity_task_slot_supplier(FixedSizeSlotSupplier::new(OTHER_SLOTS))
        .nexus_task_slot_supplier(FixedSizeSlotSupplier::new(OTHER_SLOTS));
    let options = WorkerOptions::new(queue)
        .register_workflow::<MoorlineTask>()?
        .register_activities(Attacher { moorline, root, keeps_folders: arguments.keep_folders })
        .tuner(slots.build())
        // A history is a dozen events. With no cache, no workflow waits for a dead worker's sticky queue.
        .max_cached_workflows(0)
        .max_heartbeat_throttle_interval(HEARTBEAT * 4)
        .graceful_shutdown_period(SHUTDOWN_GRACE);
    let runtime = Runtime::from_current_tokio(Default::default())?;
    let mut worker = Worker::new(&runtime, client, options.build())?;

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
