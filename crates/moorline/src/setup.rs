//! The user's own commands in a task's folder: a check, and the set-up that builds what is neither copied nor stored,
//! such as installed dependencies.

use std::{path::Path, sync::Arc};

use moorline_backend::{ToolCall, ToolProvider};
use moorline_checkout::{Checkout, Ports};
use moorline_engine::{Pause, PauseCode, Site};
use moorline_store::WorkspaceKey;
use moorline_workspace::{HookSet, SessionOptions};
use serde_json::json;
use tokio::fs;

use crate::{
    Error, Settings,
    blocking::blocking,
    isolation::Tenant,
    provision::{PORT_VARIABLE, Wirer},
    travel, workspaces,
};

const TIMEOUT_SECONDS: u32 = 3600;

/// A folder, and if it is a private one its checkout and ports.
pub(crate) type Place<'a> = (&'a Path, Option<(&'a Checkout, &'a Ports)>);

impl Wirer {
    /// Runs it if files have just arrived, or if its last run in this folder did not succeed.
    pub(crate) async fn set_up_if_due(
        &self,
        site: &Site,
        tenant: Option<&Tenant>,
        settings: &Settings,
        files_arrived: bool,
    ) -> Result<(), Pause> {
        let Some(command) = &settings.setup else { return Ok(()) };
        let storage = |error| {
            Pause::new(PauseCode::Storage, format_args!("cannot keep track of the set-up: {error}"))
        };
        let place = match tenant {
            Some(Tenant { stay, ports, .. }) => (stay.folder(), Some((stay.checkout(), ports))),
            None => (&*site.workspace, None),
        };
        let pending = self.places.data_dir.join("set-up-pending");
        let note = pending.join(WorkspaceKey::of(place.0).to_string());
        if files_arrived || tenant.is_some_and(|tenant| tenant.stay.needs_set_up()) {
            fs::create_dir_all(&pending).await.map_err(storage)?;
            fs::write(&note, "").await.map_err(storage)?;
        } else if !fs::try_exists(&note).await.map_err(storage)? {
            return Ok(());
        }
        let failure =
            self.run_command(place, settings, &format!("{} set-up", site.task.id), command).await;
        if let Some(output) = failure.map_err(|error| Pause::new(PauseCode::Workspace, error))? {
            return Err(Pause::new(
                PauseCode::Workspace,
                format_args!("the set-up command failed:\n{output}"),
            ));
        }
        if let Some(stay) = tenant.map(|tenant| Arc::clone(&tenant.stay)) {
            blocking(move || stay.mark_set_up()).await.map_err(travel::pause)?;
        }
        fs::remove_file(&note).await.map_err(storage)
    }

    /// In the task's sandbox, since it runs the project's code, but as the user's own command. Gives its output if it fails.
    pub(crate) async fn run_command(
        &self,
        (folder, private): Place<'_>,
        settings: &Settings,
        session: &str,
        command: &str,
    ) -> Result<Option<String>, Error> {
        let handle = self.open(folder, private.map(|(checkout, _)| checkout), settings).await?;
        let mut options = SessionOptions::new(session).tools(["shell"]).hooks(HookSet::default());
        if let Some((_, ports)) = private {
            options = options.env(PORT_VARIABLE, ports.first().to_string());
        }
        let (session, handle) =
            blocking(move || handle.create_session(options).map(|session| (session, handle)))
                .await?;
        let arguments = json!({"command": command, "timeout_s": TIMEOUT_SECONDS});
        let output = session.call(&ToolCall::new("command", "shell", arguments)).await;
        session.end().await;
        workspaces::release(handle).await;
        Ok(output.is_error.then_some(output.text))
    }
}
