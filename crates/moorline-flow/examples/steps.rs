//! What a step costs, new and replayed, as rows for `cargo xtask bench flow`. It takes a folder on the disk to measure.
#![allow(clippy::print_stdout)]

use std::{
    cell::Cell,
    fs::File,
    io::Write,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use moorline_backend::async_trait;
use moorline_engine::{
    Engine, FlowSite, Pause, PauseCode, Provisioner, Rig, Site, TaskRequest, WaitOptions,
};
use moorline_flow::{Ask, Changes, Flow, Host, Landed, Landing, Obstacle, Result, Shell};
use moorline_store::{FileStore, TaskId};
use tokio::sync::Notify;

const STEPS: u32 = 5000;

/// A flow of closures needs no agent, shell or folder.
struct Nothing;

fn nothing<T>() -> Result<T, Pause> {
    Err(Pause::new(PauseCode::Program, "this host has nothing to give"))
}

#[async_trait]
impl Provisioner for Nothing {
    async fn provision(&self, _: Site) -> Result<Rig, Pause> {
        nothing()
    }
}

#[async_trait]
impl Host for Nothing {
    async fn spawn(&self, _: &FlowSite, _: &Ask) -> Result<(), Pause> {
        nothing()
    }

    async fn shell(&self, _: &FlowSite, _: Option<TaskId>) -> Result<Box<dyn Shell>, Pause> {
        nothing()
    }

    async fn land(
        &self,
        _: &FlowSite,
        _: Changes,
        _: &Landing,
    ) -> Result<Result<Landed, Obstacle>, Pause> {
        nothing()
    }
}

/// From before the attach until the last step has returned, for each step. The flow is left unfinished.
async fn time_steps(engine: &Engine, task: TaskId) -> Result<Duration> {
    let (begun, took, done) = (Instant::now(), Cell::new(None), Arc::new(Notify::new()));
    let code = async |flow: Flow| -> Result<()> {
        for number in 0..STEPS {
            flow.step(&format!("step {number}"), async { Ok(number) }).await?;
        }
        took.set(Some(begun.elapsed() / STEPS));
        done.notify_one();
        std::future::pending().await
    };
    let options = WaitOptions::new().until(Arc::clone(&done).notified_owned());
    let stopped = moorline_flow::run(engine, Arc::new(Nothing), task, options, code).await;
    Ok(took.get().ok_or_else(|| format!("the flow ended early: {stopped:?}"))?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("name an empty folder")?);
    let engine = Engine::new(Arc::new(FileStore::new(&folder)), Arc::new(Nothing));
    let task = engine.spawn(TaskRequest::flow(&folder, "steps", ().into())).await?;
    let new = time_steps(&engine, task).await?;
    let mut replays = Vec::new();
    for _ in 0..9 {
        replays.push(time_steps(&engine, task).await?);
    }
    replays.sort();

    let (mut file, begun) = (File::create(folder.join("appends"))?, Instant::now());
    for _ in 0..2 * STEPS {
        file.write_all(&[b'x'; 128])?;
        file.sync_data()?;
    }
    let syncs = begun.elapsed() / STEPS;
    println!(
        "| a new step of a flow | {new:.0?} | two synced appends: {syncs:.0?} | {:.2} |",
        syncs.div_duration_f64(new)
    );
    println!("| a replayed step, with its share of reading the journal | {:.1?} | | |", replays[4]);
    Ok(())
}
