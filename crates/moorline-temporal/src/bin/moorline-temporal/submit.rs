//! The `submit` verb.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use moorline::{Moorline, Settings, protocol::Submitted};
use moorline_store::TaskId;
use serde_json::json;
use temporalio_client::Client;

#[derive(clap::Args)]
pub(crate) struct Submit {
    /// What to do; `-` reads it from standard input
    #[arg(required_unless_present = "task")]
    prompt: Option<String>,
    /// Submit this task, made by `moorline spawn --resumable`, instead; doing so twice is harmless
    #[arg(long, conflicts_with_all = ["prompt", "folder", "Settings"])]
    task: Option<TaskId>,
    /// The project, whose files travel with the task
    #[arg(short = 'C', value_name = "DIR", default_value = ".")]
    folder: PathBuf,
    /// Wait for the workflow to end, and exit 1 unless the task succeeded
    #[arg(long = "await")]
    wait: bool,
    /// Print one JSON object instead of the handle
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) async fn run(
    moorline: &Moorline,
    client: &Client,
    queue: &str,
    arguments: Submit,
) -> Result<ExitCode> {
    let task = match arguments.task {
        Some(task) => moorline.engine().task(task).await?.id,
        None => {
            let agent = moorline.agent(&arguments.folder, arguments.settings)?;
            for notice in agent.notices() {
                eprintln!("notice: {notice}");
            }
            let prompt = moorline::argument_or_piped(
                &arguments.prompt.unwrap_or_default(),
                std::io::stdin(),
            )?;
            moorline.spawn(agent.request(prompt)).await?
        }
    };
    let submission = moorline_temporal::submit(moorline, client, queue, task).await;
    let submission = submission.with_context(|| {
        format!(
            "the task is stored but has no workflow; run `moorline-temporal submit --task {task}`"
        )
    })?;

    let state = match arguments.wait {
        true => submission.settled().await?.state.to_string(),
        false => "submitted".to_owned(),
    };
    let line = if arguments.json {
        json!(Submitted::new(task, &state)).to_string()
    } else {
        task.to_string()
    };
    writeln!(std::io::stdout(), "{line}")?;
    Ok(if matches!(&*state, "submitted" | "succeeded") {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
