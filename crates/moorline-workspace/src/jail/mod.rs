//! Sets up a session's processes: their environment, sandbox and proxy.

mod advice;
mod covers;
mod credentials;
mod enforcement;
mod git_settings;
mod hooks;
mod users_git;
mod writable;

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use moorline_checkpoint::IndexWatch;
use moorline_process::{Command, EgressProxy, Error, Network, SandboxPolicy};
use parking_lot::Mutex;

pub(crate) use self::users_git::git_variables;
use self::{covers::Covers, enforcement::closes_network, users_git::SettingsFile};
pub(crate) use self::{
    credentials::credentials, enforcement::Enforcement, git_settings::git_settings,
};
use crate::{
    SandboxMode, WorkspaceError,
    blocking::blocking,
    config::Skills,
    confine::{Confinement, real_path},
    environment::Variables,
    error::Optional,
    facts,
    recorder::Recorder,
    scratch::Scratch,
    setup::Setup,
};

/// What confines an agent that brings its own tools, as a session's shell is confined.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentSandbox {
    /// For the agent's process. The agent's own folders are still to be added.
    pub policy: SandboxPolicy,
    /// For its environment: the proxy, and the package caches that the user has moved.
    pub variables: Vec<(String, String)>,
}

/// The environment, sandbox and proxy of one terminal's processes. Each part is made when it is first needed.
pub(crate) struct Jail {
    setup: Arc<Setup>,
    /// The recorder of the session that it serves now. The proxy shares it.
    recorder: Arc<Mutex<Arc<Recorder>>>,
    skills: Arc<Skills>,
    place: Confinement,
    own_env: Variables,
    pub(crate) scratch: Arc<Scratch>,
    /// For guards in a private copy.
    users_git: SettingsFile,
    proxy: Mutex<Option<Arc<EgressProxy>>>,
    /// Set if a sandboxed shell may write git's folder but only a part of the working tree.
    index: OnceLock<Option<Arc<Mutex<IndexWatch>>>>,
    /// As last seen, once there has been a sandbox that may need mounts.
    covers: Mutex<Option<Covers>>,
    confines_agent: AtomicBool,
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
        let (proxy, index, covers, confines_agent) = Default::default();
        Self {
            users_git: SettingsFile::new(Arc::clone(&setup)),
            setup,
            recorder: Arc::new(recorder.into()),
            skills,
            place,
            own_env,
            scratch,
            proxy,
            index,
            covers,
            confines_agent,
        }
    }

    /// Whether a new one for these settings would be the same, so that a lasting shell can go on.
    pub(crate) fn is_for(
        &self,
        setup: &Arc<Setup>,
        place: &Confinement,
        own_env: &Variables,
    ) -> bool {
        Arc::ptr_eq(&self.setup, setup)
            && (&self.place.root, &self.place.folder) == (&place.root, &place.folder)
            && self.own_env == *own_env
    }

    pub(crate) fn report_to(&self, recorder: Arc<Recorder>) {
        *self.recorder.lock() = recorder;
    }

    fn notice(&self, text: String) {
        self.recorder.lock().notice(text);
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
                recorder.lock().egress_denied(r.to_string())
            });
            *slot = Some(Arc::new(proxy?));
        }
        Ok(slot.clone())
    }

    pub(crate) fn denied_egress(&self) -> Vec<String> {
        let proxy = self.proxy.lock();
        proxy.iter().flat_map(|proxy| proxy.refusals()).map(|refusal| refusal.to_string()).collect()
    }

    /// The sandbox for the process that runs the model's commands. It lacks the session's temp folder, since an agent
    /// CLI has its own and may be kept for a later session. Blocks.
    fn working_policy(&self) -> Result<Option<SandboxPolicy>, WorkspaceError> {
        let network = match (&self.setup.enforcement, self.proxy()?) {
            (Enforcement::Unsandboxed(_), _) => return Ok(None),
            (Enforcement::Sandboxed(Some(_)), _) => Network::Open,
            (_, Some(proxy)) => Network::OnlyPort(proxy.address().port()),
            (_, None) if self.setup.options.no_network => Network::Closed,
            (_, None) => Network::Open,
        };
        self.index.get_or_init(|| {
            IndexWatch::outside(&self.place.root).map(|watch| Arc::new(watch.into()))
        });
        let policy = self.policy(self.writable(), network).allow_terminals();
        if self.is_strict() || !self.setup.options.hidden_if_present.is_empty() {
            self.covers.lock().get_or_insert_with(|| {
                self.report_hidden_but_tracked();
                self.covers_now()
            });
        }
        Ok(Some(policy))
    }

    /// The sandbox for an agent CLI. Blocks.
    pub(crate) fn agent(&self) -> Result<Option<AgentSandbox>, WorkspaceError> {
        self.setup.enforcement.admit_shell(|notice| self.notice(notice))?;
        let Some(policy) = self.working_policy()? else { return Ok(None) };
        self.confines_agent.store(true, Ordering::Relaxed);
        let mut variables = writable::cache_variables(self.environment());
        variables.extend(self.proxy()?.iter().flat_map(|proxy| proxy.environment()));
        Ok(Some(AgentSandbox { policy, variables }))
    }

    /// Sets a command up as the session's shell. Blocks.
    pub(crate) fn shell(&self, command: Command) -> Result<Command, WorkspaceError> {
        let proxy = self.proxy()?;
        let temp = self.scratch.path()?;
        let sandbox = self.working_policy()?.map(|it| it.allow_write(temp).build()).transpose()?;
        Ok(self
            .with_environment(command)?
            .envs(proxy.iter().flat_map(|proxy| proxy.environment()))
            .envs([("PAGER", "cat"), ("GIT_PAGER", "cat"), ("GIT_EDITOR", "true")])
            .envs([("GIT_TERMINAL_PROMPT", "0"), ("TERM", "dumb")])
            .current_dir(&self.place.folder)
            .sandbox(sandbox))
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
            Enforcement::Unsandboxed(_) => return Ok(command),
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

    fn writable(&self) -> Vec<PathBuf> {
        let mut paths = writable::package_caches(&self.environment());
        let copy = self.setup.options.copy.as_ref();
        match copy {
            Some(copy) => paths.retain(|path| !real_path(path).starts_with(copy.original())),
            None => paths.extend(writable::git_folder(&self.place.root)),
        }
        let hidden = &self.setup.options.hidden_if_present;
        paths.retain(|path| {
            !hidden.iter().any(|it| path.starts_with(it) && !self.place.root.starts_with(it))
        });
        // All of a copy, since a build that starts in a subfolder often writes at the top.
        paths.extend(copy.map(|copy| copy.copy().to_owned()));
        paths.push(self.place.root.clone());
        paths.extend_from_slice(&self.setup.options.writable);
        paths
    }

    fn policy(&self, writable: Vec<PathBuf>, network: Network) -> SandboxPolicy {
        let config = self.setup.options.config_dir.iter();
        let readable = config.flat_map(|config| [config.join("skills"), config.join("plugins")]);
        let readable = readable.chain(self.setup.options.readable.iter().cloned());
        // A link may have led to another part of a hidden folder.
        let skills = self.skills.by_name.values().map(|skill| skill.folder.clone());
        let is_hidden =
            |path: &PathBuf| self.place.hidden.iter().any(|hidden| path.starts_with(hidden));
        let Setup { private, credentials, options, .. } = &*self.setup;
        let present = options.hidden_if_present.iter().filter(|path| path.exists());
        // A linked worktree's repository lies outside it.
        let original = options.copy.as_ref().and_then(|copy| writable::git_folder(copy.original()));

        let mut policy = SandboxPolicy::new().network(network);
        for path in writable {
            policy = policy.allow_write(path);
        }
        for path in readable.chain(skills.filter(is_hidden)) {
            policy = policy.allow_read(path);
        }
        for path in private.iter().chain(present) {
            policy = policy.hide(path);
        }
        for path in credentials {
            policy = policy.withhold(path);
        }
        for path in options.frozen.iter().chain(&original) {
            policy = policy.freeze(path);
        }
        for path in self.protected() {
            policy = policy.protect(path);
        }
        policy
    }

    fn is_strict(&self) -> bool {
        self.setup.options.sandbox == SandboxMode::Strict
    }

    fn protected(&self) -> Vec<PathBuf> {
        match self.is_strict() {
            true => git_settings(&self.place.root, &self.environment()),
            false => Vec::new(),
        }
    }

    /// Tells the user what a confined agent's sandbox has failed to do, or has left half done.
    pub(crate) async fn review_agent(self: &Arc<Self>) {
        if self.confines_agent.load(Ordering::Relaxed) {
            self.report_lost_covers(&self.lost_covers().await, "the agent");
            self.left_behind().await;
        }
    }

    /// If git has switched branches by half, because the sandbox kept it from the files outside the workspace, names
    /// those files for the model and the user.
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
        self.notice(text.clone());
        Some(text)
    }

    /// If the sandbox seems to have stopped a command, says how to allow it, to the model and the user.
    pub(crate) async fn advice(&self, output: &str, failed: bool) -> Option<String> {
        let Enforcement::Sandboxed(_) = self.setup.enforcement else { return None };
        let names_flags = self.setup.options.names_flags;
        let network = closes_network(&self.setup.options)
            .then(|| advice::on_network(output, failed, names_flags));
        let on_git = || self.is_strict().then(|| advice::on_git(output, names_flags)).flatten();
        let advice = match network.flatten().or_else(on_git) {
            Some(advice) => advice,
            None => {
                let (line, place) =
                    (advice::denial(output, failed)?.to_owned(), self.place.clone());
                let advice = blocking(move || advice::on_files(&line, &place, names_flags)).await;
                advice.or_log("explain a denial", &self.place.folder)??
            }
        };
        self.notice(advice.clone());
        Some(advice)
    }

    pub(crate) fn close(&self) {
        self.proxy.lock().take();
        self.scratch.remove();
        self.users_git.remove();
    }
}
