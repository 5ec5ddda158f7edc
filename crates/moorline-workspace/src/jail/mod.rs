//! What surrounds a session's processes: their environment, temp folder, sandbox and proxy.

mod advice;
#[cfg(feature = "lsp")]
mod servers;
mod writable;

use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_process::{Command, EgressProxy, Error, Network, Sandbox, SandboxPolicy};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{
    SandboxMode, WorkspaceError, WorkspaceOptions, confine::Confinement, environment::Variables,
    recorder::Recorder, session::Settings, shared::Shared,
};

/// What becomes of the shell, given the mode and this system.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Enforcement {
    /// With a notice if the network was to be closed and only files can be guarded.
    Sandboxed(Option<String>),
    /// With a notice if the user may be expecting more.
    Bare(Option<String>),
    Refused(String),
}

impl Enforcement {
    pub(crate) fn of(options: &WorkspaceOptions) -> Self {
        let lack = |network| match SandboxPolicy::new().network(network).check() {
            Err(Error::SandboxUnavailable(why)) => Some(why),
            _ => None,
        };
        let closed = closes_network(options);
        Self::decide(
            options.sandbox,
            closed,
            lack(Network::Open),
            closed.then(|| lack(Network::Closed)).flatten(),
        )
    }

    /// `files` and `network` say why that part of the sandbox is unavailable, if it is.
    fn decide(
        mode: SandboxMode,
        closed: bool,
        files: Option<String>,
        network: Option<String>,
    ) -> Self {
        let open = "the shell's network is not closed";
        match (mode, files, network) {
            (SandboxMode::Off, ..) => {
                Self::Bare(closed.then(|| format!("{open}: the sandbox is off")))
            }
            (_, None, None) => Self::Sandboxed(None),
            (SandboxMode::Required, Some(why), _) | (SandboxMode::Required, _, Some(why)) => {
                Self::Refused(why)
            }
            (SandboxMode::Auto, Some(why), _) => {
                Self::Bare(Some(format!("the shell runs with no sandbox: {why}")))
            }
            (SandboxMode::Auto, None, Some(why)) => Self::Sandboxed(Some(format!("{open}: {why}"))),
        }
    }

    pub(crate) fn admit_shell(&self, notice: impl FnOnce(String)) -> Result<(), Error> {
        match self {
            Self::Refused(why) => return Err(Error::SandboxUnavailable(why.clone())),
            Self::Sandboxed(Some(text)) | Self::Bare(Some(text)) => notice(text.clone()),
            Self::Sandboxed(None) | Self::Bare(None) => {}
        }
        Ok(())
    }
}

fn closes_network(options: &WorkspaceOptions) -> bool {
    options.no_network || !options.hosts.is_empty()
}

pub(crate) fn temp_folder(environment: &Variables) -> Result<TempDir, WorkspaceError> {
    let named = environment.get("TMPDIR").map(Path::new).filter(|parent| parent.is_dir());
    let parent = named.unwrap_or(Path::new("/tmp"));
    let mut builder = tempfile::Builder::new();
    builder.prefix("moorline-").permissions(Permissions::from_mode(0o700));
    builder.tempdir_in(parent).map_err(WorkspaceError::io(parent))
}

/// Each part is made when it is first needed.
pub(crate) struct Jail {
    shared: Arc<Shared>,
    recorder: Arc<Recorder>,
    place: Confinement,
    own_env: Variables,
    temp: Mutex<Option<TempDir>>,
    proxy: Mutex<Option<Arc<EgressProxy>>>,
}

impl Jail {
    pub(crate) fn new(shared: Arc<Shared>, settings: &Settings, recorder: Arc<Recorder>) -> Self {
        let (place, own_env) = (settings.place.clone(), settings.env.clone());
        Self { shared, recorder, place, own_env, temp: Mutex::default(), proxy: Mutex::default() }
    }

    pub(crate) fn environment(&self) -> Variables {
        let mut environment = self.shared.options.environment.clone();
        environment.extend(self.own_env.clone());
        environment
    }

    fn temp(&self) -> Result<PathBuf, WorkspaceError> {
        let mut slot = self.temp.lock();
        let temp = match slot.take() {
            Some(temp) => temp,
            None => temp_folder(&self.shared.options.environment)?,
        };
        Ok(slot.insert(temp).path().to_owned())
    }

    pub(crate) fn proxy(&self) -> Result<Option<Arc<EgressProxy>>, Error> {
        let (mut slot, hosts) = (self.proxy.lock(), &self.shared.options.hosts);
        if slot.is_none() && !hosts.is_empty() {
            let recorder = Arc::clone(&self.recorder);
            let proxy = EgressProxy::start_observed(hosts.clone(), move |r| {
                recorder.egress_denied(r.to_string())
            });
            *slot = Some(Arc::new(proxy?));
        }
        Ok(slot.clone())
    }

    pub(crate) fn denied_egress(&self) -> Vec<String> {
        let proxy = self.proxy.lock();
        proxy.iter().flat_map(|proxy| proxy.refusals()).map(|refusal| refusal.to_string()).collect()
    }

    /// Sets a command up as the session's shell.
    pub(crate) fn shell(&self, command: Command) -> Result<Command, WorkspaceError> {
        let proxy = self.proxy()?;
        let sandbox = match (&self.shared.enforcement, &proxy) {
            (Enforcement::Bare(_), _) => None,
            (Enforcement::Sandboxed(Some(_)), _) => Some(Network::Open),
            (_, Some(proxy)) => Some(Network::OnlyPort(proxy.address().port())),
            (_, None) if self.shared.options.no_network => Some(Network::Closed),
            (_, None) => Some(Network::Open),
        };
        Ok(self
            .with_environment(command)?
            .envs(proxy.iter().flat_map(|proxy| proxy.environment()))
            .envs([("PAGER", "cat"), ("GIT_PAGER", "cat"), ("GIT_EDITOR", "true")])
            .envs([("GIT_TERMINAL_PROMPT", "0"), ("TERM", "dumb")])
            .current_dir(&self.place.folder)
            .sandbox(sandbox.map(|network| self.sandbox(network)).transpose()?))
    }

    /// Sets up a command that nobody has vouched for: always sandboxed, and with no network.
    pub(crate) fn untrusted(&self, command: Command) -> Result<Command, WorkspaceError> {
        Ok(self.with_environment(command)?.sandbox(self.sandbox(Network::Closed)?))
    }

    fn with_environment(&self, command: Command) -> Result<Command, WorkspaceError> {
        let temp = self.temp()?;
        Ok(command.env("HOME", &temp).envs(self.environment()).env("TMPDIR", &temp))
    }

    fn writable(&self) -> Result<Vec<PathBuf>, WorkspaceError> {
        let mut paths = vec![self.place.root.clone(), self.temp()?];
        paths.extend(writable::git_folder(&self.place.root));
        paths.extend(writable::package_caches(&self.environment()));
        paths.extend_from_slice(&self.shared.options.writable);
        Ok(paths)
    }

    fn sandbox(&self, network: Network) -> Result<Sandbox, WorkspaceError> {
        self.sandbox_writing(self.writable()?, network)
    }

    fn sandbox_writing(
        &self,
        paths: Vec<PathBuf>,
        network: Network,
    ) -> Result<Sandbox, WorkspaceError> {
        let config = self.shared.options.config_dir.iter();
        let readable = config.flat_map(|config| [config.join("skills"), config.join("plugins")]);
        let policy = SandboxPolicy::new().network(network);
        let policy = paths.into_iter().fold(policy, SandboxPolicy::allow_write);
        let policy = readable.fold(policy, SandboxPolicy::allow_read);
        Ok(self.place.hidden.iter().fold(policy, SandboxPolicy::hide).build()?)
    }

    /// If the sandbox seems to have stopped a command, says how to allow it, to the user as well.
    pub(crate) fn advice(&self, output: &str, failed: bool) -> Option<String> {
        let Enforcement::Sandboxed(_) = self.shared.enforcement else { return None };
        let network =
            closes_network(&self.shared.options).then(|| advice::on_network(output, failed));
        let advice = network.flatten().or_else(|| advice::on_files(output, failed, &self.place))?;
        let mut notice = advice.clone();
        self.shared.secrets.redact(&mut notice);
        self.recorder.notice(notice);
        Some(advice)
    }

    pub(crate) fn close(&self) {
        self.proxy.lock().take();
        self.temp.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_falls_back_with_a_notice_and_required_refuses() {
        use SandboxMode::{Auto, Off, Required};
        let lacks = || Some("why".to_owned());
        for (mode, closed, files, network, sandboxed, notice) in [
            (Auto, true, None, None, Some(true), ""),
            (Auto, false, lacks(), None, Some(false), "the shell runs with no sandbox: why"),
            (Auto, true, None, lacks(), Some(true), "the shell's network is not closed: why"),
            (Required, true, None, None, Some(true), ""),
            (Required, false, lacks(), None, None, ""),
            (Required, true, None, lacks(), None, ""),
            (Off, false, lacks(), None, Some(false), ""),
            (
                Off,
                true,
                None,
                None,
                Some(false),
                "the shell's network is not closed: the sandbox is off",
            ),
        ] {
            let enforcement = Enforcement::decide(mode, closed, files, network);
            let mut given = String::new();
            let admitted = enforcement.admit_shell(|text| given = text).ok();
            assert_eq!(
                admitted.map(|()| matches!(enforcement, Enforcement::Sandboxed(_))),
                sandboxed
            );
            assert_eq!(given, notice);
        }
    }
}
