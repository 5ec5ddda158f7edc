//! Starting and cancelling workflows. A workflow's id is its task's handle.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use moorline::{Moorline, Settings, protocol::Submitted};
use moorline_store::TaskId;
use serde_json::json;
use temporalio_client::{
    Client, WorkflowCancelOptions, WorkflowGetResultOptions, WorkflowIdConflictPolicy,
    WorkflowStartOptions,
};

use crate::workflow::MoorlineTask;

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

pub(crate) async fn submit(
    moorline: &Moorline,
    client: &Client,
    queue: &str,
    arguments: Submit,
) -> Result<ExitCode> {
    // Temporal needs over a second to place a task again, so it begins just before the lease runs out.
    let lease_ms = moorline.lease()?.as_millis() as u64;
    let silence_ms = if lease_ms >= 3000 { lease_ms - 1000 } else { lease_ms };
    let task = match arguments.task {
        Some(task) => moorline.engine().task(task).await?.id,
        None => {
            let agent = moorline.agent(&arguments.folder, arguments.settings)?;
            agent.notices().iter().for_each(|notice| eprintln!("notice: {notice}"));
            let prompt = moorline::argument_or_piped(
                &arguments.prompt.unwrap_or_default(),
                std::io::stdin(),
            )?;
            moorline.spawn(agent.request(prompt)).await?
        }
    };
    let options = WorkflowStartOptions::new(queue, task.to_string())
        .id_conflict_policy(WorkflowIdConflictPolicy::UseExisting);
    let workflow =
        client.start_workflow(MoorlineTask::run, (task, silence_ms), options.build()).await;
    let workflow = workflow.with_context(|| {
        format!(
            "the task is stored but has no workflow; run `moorline-temporal submit --task {task}`"
        )
    })?;

    let mut state = "submitted".to_owned();
    if arguments.wait {
        let ended = workflow.get_result(WorkflowGetResultOptions::default()).await;
        // A cancelled workflow has no result, but its task has a state.
        state = match moorline.engine().settlement(task).await? {
            Some(settlement) => settlement.state.to_string(),
            None => ended?,
        };
    }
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

pub(crate) async fn cancel(client: &Client, task: TaskId) -> Result<ExitCode> {
    client
        .get_workflow_handle::<MoorlineTask>(task.to_string())
        .cancel(WorkflowCancelOptions::default())
        .await?;
    Ok(ExitCode::SUCCESS)
}
