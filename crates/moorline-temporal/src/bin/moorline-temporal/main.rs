//! The Temporal worker, and the commands that give it work.
#![allow(clippy::print_stderr)]

mod submit;
mod worker;

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, Subcommand};
use moorline::{Environment, Moorline};
use moorline_store::TaskId;
use temporalio_client::{
    Client, ClientOptions, Connection, envconfig::LoadClientConfigProfileOptions,
};

/// Places Moorline tasks on workers with Temporal
///
/// MOORLINE_STORE names the PostgreSQL database. Temporal is found as its own tools find it: TEMPORAL_ADDRESS,
/// TEMPORAL_NAMESPACE, TEMPORAL_API_KEY and the TLS variables, or a profile.
#[derive(Parser)]
#[command(name = "moorline-temporal", version)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    /// The Temporal task queue
    #[arg(long, global = true, default_value = "moorline")]
    queue: String,
}

#[derive(Subcommand)]
enum Verb {
    /// Drive tasks until SIGTERM
    Worker(worker::Arguments),
    /// Make a task, or take one that exists, and hand it to the workers
    Submit(Box<submit::Submit>),
    /// Cancel a task's workflow, and so the task
    Cancel {
        /// The task's handle
        task: TaskId,
    },
}

fn main() -> ExitCode {
    match start(Cli::parse()) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn start(cli: Cli) -> Result<ExitCode> {
    let (connection, options) =
        ClientOptions::load_from_config(LoadClientConfigProfileOptions::default())
            .map_err(|error| anyhow!("Temporal's settings: {error}"))?;
    // Tools must not be able to reach Temporal as the worker.
    let is_temporals = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"TEMPORAL_");
    let environment: Environment =
        std::env::vars_os().filter(|(name, _)| !is_temporals(name)).collect();
    environment.conceal_secrets()?;
    moorline_process::conceal_variables(["TEMPORAL_API_KEY", "TEMPORAL_TLS_CLIENT_KEY_DATA"])?;

    if let Some(log) = environment.log(|line| eprintln!("{line}"))? {
        tracing::dispatcher::set_global_default(log)?;
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        let moorline = Moorline::open(environment).await?;
        ensure!(moorline.shares_store(), moorline_temporal::Error::StoreNotShared);
        let connection = Connection::connect(connection)
            .await
            .context("cannot reach Temporal; is TEMPORAL_ADDRESS right?")?;
        let client = Client::new(connection, options)?;
        match cli.verb {
            Verb::Worker(arguments) => {
                let ended = worker::run(moorline.clone(), client, &cli.queue, arguments).await;
                moorline.flush_traces().await;
                ended
            }
            Verb::Submit(arguments) => {
                submit::run(&moorline, &client, &cli.queue, *arguments).await
            }
            Verb::Cancel { task } => {
                moorline_temporal::cancel(&client, task).await?;
                Ok(ExitCode::SUCCESS)
            }
        }
    })
}
