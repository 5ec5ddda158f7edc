//! Widens the backend's sandbox by what the agent itself needs, as its dialect tells.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use moorline_backend::{BackendError, Trouble};
use moorline_process::{Sandbox, SandboxPolicy};

use crate::launch::{Launch, cannot_write};

/// What the agent itself must be able to reach from inside the sandbox.
#[derive(Default)]
pub(crate) struct SandboxNeeds {
    state_folders: Vec<PathBuf>,
    /// What it signs in with, outside those folders.
    credentials: Vec<PathBuf>,
    port: Option<u16>,
    /// It may write nowhere but in its own folders.
    pub(crate) only_reads: bool,
}

impl Launch<'_> {
    /// Whether the agent will run in the backend's [sandbox](crate::SubprocessBackend::with_sandbox), inside which it
    /// cannot make one of its own.
    pub fn is_confined(&self) -> bool {
        self.backend.confinement.is_some()
    }

    pub(crate) fn has_limited_network(&self) -> bool {
        self.backend.confinement.as_deref().is_some_and(SandboxPolicy::limits_network)
    }

    /// The folder that `variable` names, or else `usual` in the home folder.
    pub fn folder(&self, variable: &str, usual: &str) -> Option<PathBuf> {
        let in_home = || Some(Path::new(self.variable("HOME")?).join(usual));
        let folder = self.variable(variable).map(PathBuf::from).or_else(in_home)?;
        Some(self.spec().cwd.join(folder))
    }

    /// Names a folder of the agent's own state. A confined agent may write there, and read its sign-in there.
    pub fn keep(&mut self, folder: impl Into<Option<PathBuf>>) {
        self.needs.state_folders.extend(folder.into());
    }

    /// Lets a confined agent read the credentials at or under this path.
    pub fn entrust(&mut self, path: impl Into<Option<PathBuf>>) {
        self.needs.credentials.extend(path.into());
    }

    /// If the agent's network is limited, a loopback port that is free now, and on which it may serve itself.
    ///
    /// # Errors
    /// [`BackendError::Unavailable`] if no port can be bound.
    pub fn own_port(&mut self) -> Result<Option<u16>, BackendError> {
        if self.has_limited_network() {
            let address =
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr());
            let port = address.map_err(cannot_confine)?.port();
            self.needs.port = Some(port);
            self.bypass_proxy_for(&format!("127.0.0.1:{port}"));
        }
        Ok(self.needs.port)
    }

    /// Builds the sandbox for this process, if the backend has a policy. It blocks on file I/O.
    pub(crate) fn sandbox(&mut self) -> Result<Option<Sandbox>, BackendError> {
        let Some(mut policy) = self.backend.confinement.as_deref().cloned() else {
            return Ok(None);
        };
        if self.needs.only_reads {
            policy = policy.read_only();
        }
        for folder in &self.needs.state_folders {
            // A sandbox can grant only what exists.
            let mut builder = fs::DirBuilder::new();
            builder.recursive(true).mode(0o700).create(folder).map_err(cannot_write(folder))?;
            policy = policy.allow_write(folder).entrust(folder);
        }
        for path in &self.needs.credentials {
            policy = policy.entrust(path);
        }
        let ports = self.needs.port.into_iter().chain(self.gateway.as_ref().map(|it| it.port()));
        for port in ports {
            policy = policy.allow_own_port(port);
        }
        self.own_temp_folder()?;
        policy.allow_write(self.scratch()?).build().map(Some).map_err(cannot_confine)
    }
}

fn cannot_confine(error: impl std::error::Error) -> BackendError {
    BackendError::unavailable(Trouble::Provider, format!("cannot confine the agent: {error}"))
}
