//! The backend and its settings.

use std::{collections::BTreeMap, ffi::OsString, fmt, sync::Arc, time::Duration};

use moorline_backend::{
    AgentBackend, AgentSession, BackendError, Feature, Features, History, SessionSpec, Trouble,
    async_trait,
};
use moorline_process::Command;

use crate::{Probe, dialect::Dialect, session, shorten};

/// What any program needs to find its tools, its files and its network. A trailing `*` matches any ending.
#[rustfmt::skip]
const COMMON_VARIABLES: &[&str] = &[
    "PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_*", "XDG_*",
    "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS",
    "CARGO_HOME", "RUSTUP_HOME", "GOPATH", "GOROOT", "JAVA_HOME", "VIRTUAL_ENV", "NVM_DIR",
];

/// Runs each session as a supervised child process. Cloning is cheap.
#[derive(Clone)]
#[must_use]
pub struct SubprocessBackend {
    pub(crate) dialect: Arc<dyn Dialect>,
    pub(crate) command: Vec<OsString>,
    pub(crate) environment: Arc<BTreeMap<String, OsString>>,
    pub(crate) base_url: Option<String>,
    pub(crate) api_key: Option<String>,
    pub(crate) shell: bool,
    pub(crate) sandbox: bool,
    pub(crate) max_retries: Option<u32>,
    pub(crate) silence_timeout: Duration,
    pub(crate) exit_timeout: Duration,
}

impl SubprocessBackend {
    /// A backend for one kind of agent. Its environment is empty until [`with_environment`](Self::with_environment).
    pub fn new(dialect: impl Dialect) -> Self {
        Self {
            command: dialect.program().command.iter().map(Into::into).collect(),
            dialect: Arc::new(dialect),
            environment: Arc::default(),
            base_url: None,
            api_key: None,
            shell: true,
            sandbox: true,
            max_retries: None,
            silence_timeout: Duration::from_secs(15 * 60),
            exit_timeout: Duration::from_secs(5),
        }
    }

    /// The program and its first arguments, in place of the dialect's. The dialect's own arguments follow them.
    pub fn with_command(self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { command: words.into_iter().map(Into::into).collect(), ..self }
    }

    /// The environment to choose from. The agent gets paths, locale, proxies, certificates, toolchain homes and its
    /// own vendor's variables, and nothing else; [`SessionSpec::env`] adds to that.
    pub fn with_environment(
        self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        let own = self.dialect.program().variables;
        let is_allowed = |name: &String| {
            COMMON_VARIABLES.iter().chain(own).any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == pattern,
            })
        };
        let allowed = variables.into_iter().filter_map(|(name, value)| {
            Some((name.into().into_string().ok().filter(is_allowed)?, value.into()))
        });
        Self { environment: Arc::new(allowed.collect()), ..self }
    }

    /// Points the agent at this endpoint and turns its other traffic off, with no set-up in its home folder.
    /// A trailing `/v1` or slash makes no difference.
    pub fn with_base_url(self, url: impl Into<String>) -> Self {
        Self { base_url: Some(url.into()), ..self }
    }

    /// The key to use, in place of the agent's own sign-in. Commands that the agent runs may be able to read it.
    pub fn with_api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// Whether the agent may run commands, where the spec's capability allows them. The default is yes.
    pub fn with_shell(self, shell: bool) -> Self {
        Self { shell, ..self }
    }

    /// Whether an agent that confines its commands by default, as Codex does, goes on doing so. The default is yes.
    pub fn with_agent_sandbox(self, sandbox: bool) -> Self {
        Self { sandbox, ..self }
    }

    /// How often the agent retries a failed request. The default is its own, which can take minutes.
    pub fn with_max_retries(self, retries: u32) -> Self {
        Self { max_retries: Some(retries), ..self }
    }

    /// How long a working agent may print nothing before it is stopped. The default is 15 minutes. Time spent waiting
    /// for an approval or a message does not count.
    pub fn with_silence_timeout(self, silence_timeout: Duration) -> Self {
        Self { silence_timeout, ..self }
    }

    /// How long the agent may take to exit after its last result. The default is 5 seconds.
    pub fn with_exit_timeout(self, exit_timeout: Duration) -> Self {
        Self { exit_timeout, ..self }
    }

    /// Asks the program for its version. No model is contacted.
    pub async fn probe(&self) -> Probe {
        Probe::of(self).await
    }

    /// The program with its leading arguments and no environment.
    pub(crate) fn bare_command(&self) -> Result<Command, BackendError> {
        let (program, arguments) = self.command.split_first().ok_or_else(|| {
            BackendError::Invalid(format!("the {} backend needs an agent command", self.name()))
        })?;
        Ok(Command::new(program).args(arguments))
    }

    pub(crate) fn explain_spawn(&self, error: moorline_process::Error) -> BackendError {
        let message = match &error {
            moorline_process::Error::Spawn { .. } => {
                format!("{error}; {}", self.dialect.program().install)
            }
            _ => error.to_string(),
        };
        BackendError::unavailable(Trouble::Provider, message)
    }
}

#[async_trait]
impl AgentBackend for SubprocessBackend {
    fn name(&self) -> &str {
        self.dialect.name()
    }

    fn features(&self) -> Features {
        // The driver provides these for any agent.
        [Feature::Resume, Feature::OutputSchema, Feature::Environment]
            .into_iter()
            .fold(self.dialect.features(), Features::with)
            .without(Feature::HostTools)
    }

    fn tells_of_calls(&self) -> bool {
        self.dialect.reports_every_call()
    }

    async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError> {
        spec.check(self)?;
        session::start(self.clone(), spec).await
    }

    fn shorten(&self, history: &mut History) {
        shorten::shorten(history);
    }
}

impl fmt::Debug for SubprocessBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubprocessBackend")
            .field("dialect", &self.name())
            .field("command", &self.command)
            .finish_non_exhaustive()
    }
}
