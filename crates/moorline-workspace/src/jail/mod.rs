//! What surrounds a session's processes: their environment, sandbox and proxy.

mod advice;
mod writable;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use moorline_checkpoint::IndexWatch;
use moorline_process::{Command, EgressProxy, Error, Network, SandboxPolicy};
use parking_lot::Mutex;

use crate::{
    SandboxMode, WorkspaceError, WorkspaceOptions, blocking::blocking, config::Skills,
    confine::Confinement, environment::Variables, error::Optional, facts, recorder::Recorder,
    scratch::Scratch, setup::Setup,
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

/// Each part is made when it is first needed.
pub(crate) struct Jail {
    setup: Arc<Setup>,
    recorder: Arc<Recorder>,
    skills: Arc<Skills>,
    place: Confinement,
    own_env: Variables,
    pub(crate) scratch: Arc<Scratch>,
    proxy: Mutex<Option<Arc<EgressProxy>>>,
    /// Set if a sandboxed shell may write git's folder but only a part of the working tree.
    index: OnceLock<Option<Arc<Mutex<IndexWatch>>>>,
}

impl Jail {
    pub(crate) fn new(
        setup: Arc<Setup>,
        recorder: Arc<Recorder>,
        skills: Arc<Skills>,
        place: Confinement,
        own_env: Variables,
    ) -> Self {
        let scratch = Arc::new(Scratch::new(Arc::clone(&setup)));
        let (proxy, index) = Default::default();
        Self { setup, recorder, skills, place, own_env, scratch, proxy, index }
    }

    /// Where its shell starts.
    pub(crate) fn folder(&self) -> &Path {
        &self.place.folder
    }

    pub(crate) fn environment(&self) -> Variables {
        let mut environment = self.setup.options.environment.clone();
        environment.extend(self.own_env.clone());
        environment
    }

    pub(crate) fn proxy(&self) -> Result<Option<Arc<EgressProxy>>, Error> {
        let (mut slot, hosts) = (self.proxy.lock(), &self.setup.options.hosts);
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

    /// Sets a command up as the session's shell. Blocks.
    pub(crate) fn shell(&self, command: Command) -> Result<Command, WorkspaceError> {
        let proxy = self.proxy()?;
        let sandbox = match (&self.setup.enforcement, &proxy) {
            (Enforcement::Bare(_), _) => None,
            (Enforcement::Sandboxed(Some(_)), _) => Some(Network::Open),
            (_, Some(proxy)) => Some(Network::OnlyPort(proxy.address().port())),
            (_, None) if self.setup.options.no_network => Some(Network::Closed),
            (_, None) => Some(Network::Open),
        };
        let sandbox = match sandbox {
            Some(network) => {
                self.index.get_or_init(|| {
                    IndexWatch::outside(&self.place.root).map(|watch| Arc::new(watch.into()))
                });
                Some(self.policy(self.writable()?, network).allow_terminals().build()?)
            }
            None => None,
        };
        Ok(self
            .with_environment(command)?
            .envs(proxy.iter().flat_map(|proxy| proxy.environment()))
            .envs([("PAGER", "cat"), ("GIT_PAGER", "cat"), ("GIT_EDITOR", "true")])
            .envs([("GIT_TERMINAL_PROMPT", "0"), ("TERM", "dumb")])
            .current_dir(&self.place.folder)
            .sandbox(sandbox))
    }

    /// Sets up a command that nobody has vouched for: always sandboxed, and with no network.
    pub(crate) fn untrusted(&self, command: Command) -> Result<Command, WorkspaceError> {
        let sandbox = self.policy(self.writable()?, Network::Closed).build()?;
        Ok(self.with_environment(command)?.sandbox(sandbox))
    }

    /// Language servers build and run a project's code, so they are confined as the shell is. One is
    /// shared, so it gets nothing that is this session's own: not its variables, temp folder or proxy.
    #[cfg(feature = "lsp")]
    pub(crate) fn language_server(
        &self,
        command: Command,
        temp: &Path,
    ) -> Result<Command, WorkspaceError> {
        let options = &self.setup.options;
        let command = command.env("HOME", temp).envs(&options.environment).env("TMPDIR", temp);
        let network = match &self.setup.enforcement {
            Enforcement::Bare(_) => return Ok(command),
            Enforcement::Refused(why) => return Err(Error::SandboxUnavailable(why.clone()).into()),
            Enforcement::Sandboxed(None) if closes_network(options) => Network::Closed,
            Enforcement::Sandboxed(_) => Network::Open,
        };
        let mut paths = vec![self.place.root.clone(), temp.into()];
        paths.extend(writable::package_caches(&options.environment));
        paths.extend_from_slice(&options.writable);
        Ok(command.sandbox(self.policy(paths, network).build()?))
    }

    fn with_environment(&self, command: Command) -> Result<Command, WorkspaceError> {
        let temp = self.scratch.path()?;
        Ok(command.env("HOME", &temp).envs(self.environment()).env("TMPDIR", &temp))
    }

    fn writable(&self) -> Result<Vec<PathBuf>, WorkspaceError> {
        let mut paths = vec![self.place.root.clone(), self.scratch.path()?];
        paths.extend(writable::git_folder(&self.place.root));
        paths.extend(writable::package_caches(&self.environment()));
        paths.extend_from_slice(&self.setup.options.writable);
        Ok(paths)
    }

    fn policy(&self, writable: Vec<PathBuf>, network: Network) -> SandboxPolicy {
        let config = self.setup.options.config_dir.iter();
        let readable = config.flat_map(|config| [config.join("skills"), config.join("plugins")]);
        // A link may have led to another part of a hidden folder.
        let skills = self.skills.0.values().map(|skill| skill.folder.clone());
        let is_hidden =
            |path: &PathBuf| self.place.hidden.iter().any(|hidden| path.starts_with(hidden));
        let policy = SandboxPolicy::new().network(network);
        let policy = writable.into_iter().fold(policy, SandboxPolicy::allow_write);
        let policy =
            readable.chain(skills.filter(is_hidden)).fold(policy, SandboxPolicy::allow_read);
        self.place.hidden.iter().fold(policy, SandboxPolicy::hide)
    }

    /// If the sandbox has let git change branches by half, says what was left, to the user as well.
    pub(crate) async fn left_behind(&self) -> Option<String> {
        let index = Arc::clone(self.index.get()?.as_ref()?);
        let paths = blocking(move || index.lock().left_behind()).await;
        let paths =
            paths.or_log("look at git's index", &self.place.root).filter(|all| !all.is_empty())?;
        let text = format!(
            "git's index has changed, but the sandbox allows no writes outside {}, so these files of the repository \
             were left as they were: {}. Do not commit them as they are. The user can mend them with `git restore`, or start \
             the task at the top of the repository",
            self.place.root.display(),
            facts::list(paths.iter().map(|path| path.display().to_string())),
        );
        self.recorder.notice(text.clone());
        Some(text)
    }

    /// If the sandbox seems to have stopped a command, says how to allow it, to the user as well.
    pub(crate) async fn advice(&self, output: &str, failed: bool) -> Option<String> {
        let Enforcement::Sandboxed(_) = self.setup.enforcement else { return None };
        let network =
            closes_network(&self.setup.options).then(|| advice::on_network(output, failed));
        let advice = match network.flatten() {
            Some(advice) => advice,
            None => {
                let (line, place) =
                    (advice::denial(output, failed)?.to_owned(), self.place.clone());
                let advice = blocking(move || advice::on_files(&line, &place)).await;
                advice.or_log("explain a denial", &self.place.folder)??
            }
        };
        self.recorder.notice(advice.clone());
        Some(advice)
    }

    pub(crate) fn close(&self) {
        self.proxy.lock().take();
        self.scratch.remove();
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
