//! The backend and its settings.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt, io,
    sync::Arc,
    time::Duration,
};

use moorline_backend::{
    AgentBackend, AgentSession, BackendError, Feature, Features, History, PriceList, SessionId,
    SessionSpec, Trouble, async_trait,
};
use moorline_process::{Command, SandboxPolicy};

use crate::{AgentPool, Probe, dialect::Dialect, session, shorten};

/// What any program needs to find its tools, its files and its network. A trailing `*` matches any ending.
#[rustfmt::skip]
const COMMON_VARIABLES: &[&str] = &[
    "PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_*", "XDG_*",
    "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS",
    "CARGO_HOME", "RUSTUP_HOME", "GOPATH", "GOROOT", "JAVA_HOME", "VIRTUAL_ENV", "NVM_DIR",
    "PYTHONPATH", "PYTHONHOME", "PYENV_*", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "NODE_PATH", "PNPM_HOME", "VOLTA_HOME",
    "RUSTUP_TOOLCHAIN", "RUSTFLAGS", "CARGO_TARGET_DIR", "GOFLAGS", "GOCACHE", "GOMODCACHE", "GOTOOLCHAIN",
    "CLASSPATH", "GRADLE_USER_HOME", "ANDROID_HOME", "DOTNET_ROOT", "GEM_HOME", "GEM_PATH", "ASDF_DATA_DIR",
    "CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH",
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
    pub(crate) confinement: Option<Arc<SandboxPolicy>>,
    pub(crate) max_retries: Option<u32>,
    pub(crate) silence_timeout: Duration,
    pub(crate) exit_timeout: Duration,
    pub(crate) prices: PriceList,
    pub(crate) pool: Option<AgentPool>,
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
            confinement: None,
            max_retries: None,
            silence_timeout: Duration::from_secs(15 * 60),
            exit_timeout: Duration::from_secs(5),
            prices: PriceList::vendors(),
            pool: None,
        }
    }

    /// The program and its first arguments, in place of the dialect's. The dialect's own arguments follow them.
    pub fn with_command(self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { command: words.into_iter().map(Into::into).collect(), ..self }
    }

    /// The environment to choose from. The agent gets paths, locale, proxies, certificates, toolchain settings and its
    /// own vendor's variables, and nothing else; [`SessionSpec::env`] adds to that.
    pub fn with_environment(
        self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        let mut environment: BTreeMap<String, OsString> = variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into().into_string().ok()?, value.into())))
            .collect();
        let program = self.dialect.program();
        let mut allowed = [COMMON_VARIABLES, program.variables].concat();
        for &(switch, variables) in program.switches {
            if environment.get(switch).is_some_and(|value| is_on(value)) {
                allowed.push(switch);
                allowed.extend(variables);
            }
        }
        environment.retain(|name, _| {
            allowed.iter().any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == pattern,
            })
        });
        Self { environment: Arc::new(environment), ..self }
    }

    /// Points the agent at this endpoint and turns its other traffic off, with no set-up in its home folder.
    /// A trailing `/v1` or slash makes no difference.
    pub fn with_base_url(self, url: impl Into<String>) -> Self {
        Self { base_url: Some(url.into()), ..self }
    }

    /// The key to use, in place of the agent's own sign-in. The agents of this crate reach their provider through a gateway
    /// that holds it; where one cannot, its turns have a notice.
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

    /// Confines the whole agent, and all that it starts. It may also write in its own state folder and in a `TMPDIR` of
    /// its own, and read its own sign-in. A workspace's `Session::agent_sandbox` gives a policy for ordinary work.
    pub fn with_sandbox(self, policy: SandboxPolicy) -> Self {
        Self { confinement: Some(Arc::new(policy)), ..self }
    }

    /// The hosts that the agent must reach to ask its model, each as `HOST:PORT`. Empty if they are not known, as for an ACP
    /// agent with no base URL.
    pub fn provider_hosts(&self) -> Vec<String> {
        let program = self.dialect.program();
        let variable = || self.environment.get(program.url_variable?)?.to_str();
        match self.base_url.as_deref().or_else(variable).filter(|url| !url.is_empty()) {
            Some(url) => {
                let host = url::Url::parse(url).ok().and_then(|url| {
                    Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))
                });
                Vec::from_iter(host)
            }
            None => program.hosts.iter().map(|host| format!("{host}:443")).collect(),
        }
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

    /// What tokens cost. The default is the [vendors' prices](PriceList::vendors).
    pub fn with_prices(self, prices: PriceList) -> Self {
        Self { prices, ..self }
    }

    /// Keeps the agent of a single-shot session in `pool`, for the session that goes on from its history.
    pub fn with_pool(self, pool: AgentPool) -> Self {
        Self { pool: Some(pool), ..self }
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
            moorline_process::Error::Spawn { cause, .. }
                if self.confinement.is_some()
                    && cause.kind() == io::ErrorKind::PermissionDenied =>
            {
                format!("{error}; the sandbox may be hiding the program")
            }
            moorline_process::Error::Spawn { .. } => {
                format!("{error}; {}", self.dialect.program().install)
            }
            _ => error.to_string(),
        };
        BackendError::unavailable(Trouble::Provider, message)
    }
}

/// Whether a switch's value turns it on.
pub(crate) fn is_on(value: &OsStr) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

#[async_trait]
impl AgentBackend for SubprocessBackend {
    fn name(&self) -> &str {
        self.dialect.name()
    }

    fn features(&self) -> Features {
        // The driver provides these for any agent.
        self.dialect
            .features()
            .with(Feature::Resume)
            .with(Feature::OutputSchema)
            .with(Feature::Environment)
            .with(Feature::Metering)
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
        shorten::shorten(history, self.dialect.answer_tool());
    }

    async fn let_go(&self, session: &SessionId, is_over: bool) {
        if let Some(pool) = &self.pool {
            pool.let_go(session, is_over).await;
        }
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
