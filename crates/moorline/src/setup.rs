//! The command that rebuilds what does not travel, such as installed dependencies.

use moorline_backend::{ToolCall, ToolProvider};
use moorline_engine::{Pause, PauseCode, Site};
use moorline_store::WorkspaceKey;
use moorline_workspace::{HookSet, SessionOptions};
use serde_json::json;
use tokio::fs;

use crate::{Error, Settings, blocking::blocking, provision::Wirer, workspaces};

const TIMEOUT_SECONDS: u32 = 3600;

/// Runs it if files have just arrived, or if its last run in this folder did not succeed.
pub(crate) async fn run_if_due(
    wirer: &Wirer,
    site: &Site,
    settings: &Settings,
    files_arrived: bool,
) -> Result<(), Pause> {
    let Some(command) = &settings.setup else { return Ok(()) };
    let storage = |error| {
        Pause::new(PauseCode::Storage, format_args!("cannot keep track of the set-up: {error}"))
    };
    let pending = wirer.places.data_dir.join("set-up-pending");
    let note = pending.join(WorkspaceKey::of(&site.workspace).to_string());
    if files_arrived {
        fs::create_dir_all(&pending).await.map_err(storage)?;
        fs::write(&note, "").await.map_err(storage)?;
    } else if !fs::try_exists(&note).await.map_err(storage)? {
        return Ok(());
    }
    match run(wirer, site, settings, command).await {
        Ok(None) => fs::remove_file(&note).await.map_err(storage),
        Ok(Some(output)) => Err(Pause::new(
            PauseCode::Workspace,
            format_args!("the set-up command failed:\n{output}"),
        )),
        Err(error) => Err(Pause::new(PauseCode::Workspace, error)),
    }
}

/// In the task's sandbox, since it runs the project's code, but as the user's own command. Gives its output if it fails.
async fn run(
    wirer: &Wirer,
    site: &Site,
    settings: &Settings,
    command: &str,
) -> Result<Option<String>, Error> {
    let handle = wirer.open(&site.workspace, settings).await?;
    let options = SessionOptions::new(format!("{} set-up", site.task.id))
        .tools(["shell"])
        .hooks(HookSet::default());
    let (session, handle) =
        blocking(move || handle.create_session(options).map(|session| (session, handle))).await?;
    let output = session
        .call(&ToolCall::new(
            "set-up",
            "shell",
            json!({"command": command, "timeout_s": TIMEOUT_SECONDS}),
        ))
        .await;
    session.end().await;
    workspaces::release(handle).await;
    Ok(output.is_error.then_some(output.text))
}
