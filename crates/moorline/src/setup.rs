//! The command that builds what is neither copied nor stored, such as installed dependencies.

use std::{path::Path, sync::Arc};

use moorline_engine::{Pause, PauseCode};
use moorline_store::{TaskId, WorkspaceKey};
use tokio::fs;

use crate::{
    Settings, blocking::blocking, isolation::PrivateFolder, provision::TaskProvisioner,
    shell::CommandFolder, stored_files,
};

impl TaskProvisioner {
    /// Runs it if files have just arrived, or if its last run in this folder did not succeed.
    pub(crate) async fn set_up_if_due(
        &self,
        task: TaskId,
        workspace: &Path,
        private_folder: Option<&PrivateFolder>,
        settings: &Settings,
        files_arrived: bool,
    ) -> Result<(), Pause> {
        let Some(command) = &settings.setup else { return Ok(()) };
        let storage = |error| {
            Pause::new(PauseCode::Storage, format_args!("cannot keep track of the set-up: {error}"))
        };
        let place = CommandFolder::of(private_folder, workspace);
        let pending = self.config.data_dir.join("set-up-pending");
        let note = pending.join(WorkspaceKey::of(&place.folder).to_string());
        if files_arrived
            || private_folder.is_some_and(|private_folder| private_folder.stay.needs_set_up())
        {
            fs::create_dir_all(&pending).await.map_err(storage)?;
            fs::write(&note, "").await.map_err(storage)?;
        } else if !fs::try_exists(&note).await.map_err(storage)? {
            return Ok(());
        }
        let ran = self.run_command(&place, settings, &format!("{task} set-up"), command).await;
        let output = ran.map_err(|error| Pause::new(PauseCode::Workspace, error))?;
        if output.is_error {
            return Err(Pause::new(
                PauseCode::Workspace,
                format_args!("the set-up command failed:\n{}", output.text),
            ));
        }
        if let Some(stay) = private_folder.map(|private_folder| Arc::clone(&private_folder.stay)) {
            blocking(move || stay.mark_set_up()).await.map_err(stored_files::pause)?;
        }
        fs::remove_file(&note).await.map_err(storage)
    }
}
