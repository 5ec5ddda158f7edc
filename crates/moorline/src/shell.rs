//! The user's own commands: a set-up, a check or a flow's. They run the project's code, so they get the task's sandbox,
//! but no agent has asked for them, so no rule or hook applies.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use moorline_backend::{ToolCall, ToolOutput, ToolProvider};
use moorline_checkout::{Checkout, Ports, Stay};
use moorline_policy::Rules;
use moorline_store::{TaskId, WorkspaceKey};
use moorline_workspace::{HookSet, SandboxMode, Session, SessionOptions, WorkspaceHandle};
use serde_json::json;

use crate::{
    Error, Settings,
    blocking::blocking,
    isolation::PrivateFolder,
    provision::{PORT_VARIABLE, TaskProvisioner},
    workspaces,
};

const TIMEOUT: Duration = Duration::from_secs(3600);

/// Where a command runs.
#[derive(Clone)]
pub(crate) struct CommandFolder {
    pub(crate) folder: PathBuf,
    /// For a private folder: its checkout, and its first port.
    private: Option<(Checkout, u16)>,
    /// The session whose work the command's changes are.
    pub(crate) works_for: Option<Session>,
}

impl CommandFolder {
    pub(crate) fn private(stay: &Stay, ports: &Ports) -> Self {
        Self {
            folder: stay.folder().into(),
            private: Some((stay.checkout().clone(), ports.first())),
            works_for: None,
        }
    }

    /// A task's private folder, or else its workspace.
    pub(crate) fn of(private_folder: Option<&PrivateFolder>, workspace: &Path) -> Self {
        match private_folder {
            Some(private_folder) => Self::private(&private_folder.stay, &private_folder.ports),
            None => Self { folder: workspace.into(), private: None, works_for: None },
        }
    }
}

/// A sandboxed shell in a workspace session of its own. Dropping it stops all that it has started.
pub(crate) struct Shell {
    session: Session,
    handle: Option<Arc<WorkspaceHandle>>,
}

impl Settings {
    /// For a command that nobody watches: unless the sandbox is off, it is required.
    pub(crate) fn with_required_sandbox(mut self) -> Self {
        if self.sandbox_mode() != SandboxMode::Off {
            self.sandbox = Some(self.sandbox_mode().max(SandboxMode::Required));
        }
        self
    }
}

impl TaskProvisioner {
    pub(crate) async fn open_shell(
        &self,
        place: &CommandFolder,
        settings: &Settings,
        purpose: &str,
    ) -> Result<Shell, Error> {
        let checkout = place.private.as_ref().map(|(checkout, _)| checkout);
        let handle = self.open(&place.folder, checkout, settings, None).await?;
        // Session names must differ: a dropped shell may not have ended yet, and a flow runs many at once.
        let name = format!("{purpose} {}", TaskId::random(WorkspaceKey::of(&place.folder))?);
        let mut options = SessionOptions::new(name)
            .tools(["shell"])
            .hooks(HookSet::default())
            .rules(Rules::new());
        if let Some((_, port)) = &place.private {
            options = options.env(PORT_VARIABLE, port.to_string());
        }
        if let Some(session) = &place.works_for {
            options = options.works_for(session);
        }
        blocking(move || {
            handle.create_session(options).map(|session| Shell { session, handle: Some(handle) })
        })
        .await
    }

    /// Runs one command, for an hour at most.
    pub(crate) async fn run_command(
        &self,
        place: &CommandFolder,
        settings: &Settings,
        purpose: &str,
        command: &str,
    ) -> Result<ToolOutput, Error> {
        let shell = self.open_shell(place, settings, purpose).await?;
        let output = shell.run(command, TIMEOUT).await;
        shell.close().await;
        Ok(output)
    }
}

impl Shell {
    pub(crate) async fn run(&self, command: &str, timeout: Duration) -> ToolOutput {
        let arguments = json!({"command": command, "timeout_s": timeout.as_secs_f64()});
        self.session.call(&ToolCall::new("command", "shell", arguments)).await
    }

    /// Returns once its processes are gone.
    pub(crate) async fn close(mut self) {
        self.session.end().await;
        if let Some(handle) = self.handle.take() {
            workspaces::release(handle).await;
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if let (Some(handle), Ok(runtime)) =
            (self.handle.take(), tokio::runtime::Handle::try_current())
        {
            let session = self.session.clone();
            runtime.spawn(async move {
                session.end().await;
                workspaces::release(handle).await;
            });
        }
    }
}
