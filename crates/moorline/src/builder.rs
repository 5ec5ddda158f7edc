//! The one way to make a [`Moorline`].

use std::{
    collections::BTreeMap,
    fmt, io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use moorline_backend::{AgentBackend, Guard, both_guards};
use moorline_engine::{Engine, TraceParent};
use moorline_flow::Flow;
use moorline_store::Store;
use moorline_workspace::SandboxMode;
use serde::Serialize;

use crate::{
    BackendKind, Environment, Error, Moorline, Settings, Tool,
    backends::Backends,
    blocking::blocking,
    flows::FlowCode,
    http::Prices,
    provision::TaskProvisioner,
    stack::{EngineConfig, open_store},
    tool,
    watched_settings::WatchedSettings,
    workspaces::Workspaces,
};

/// Makes an engine. Start from [`Moorline::builder`].
///
/// Each task works in its own folder and within its capability. By default every agent and command also runs in the
/// [strict sandbox](SandboxMode::Strict), and where that cannot be had, nothing runs.
///
/// ```no_run
/// use moorline::backend::{Action, ToolCall, Verdict};
/// use moorline::{BackendKind, Environment, Moorline, Profile};
///
/// # async fn example() -> Result<(), moorline::Error> {
/// let moorline = Moorline::builder(Environment::from_process())
///     .agent("coder", BackendKind::Claude)
///     .agent("reviewer", Profile::from(BackendKind::Codex).model("gpt-5.5"))
///     .policy(|call: &ToolCall| match &call.action {
///         Action::Run { command, .. } if command.contains("deploy") => Verdict::Ask("It may deploy.".into()),
///         _ => Verdict::Pass,
///     })
///     .cost_budget(5.0)
///     .open()
///     .await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Builder {
    environment: Environment,
    store: Option<Arc<dyn Store>>,
    defaults: Settings,
    /// What single methods have set, which wins over `defaults`.
    chosen: Settings,
    agents: Vec<(String, Profile)>,
    additions: ProgramAdditions,
    reads_user_settings: bool,
    reads_inline: bool,
}

/// What only a program can give its tasks.
#[derive(Default)]
pub(crate) struct ProgramAdditions {
    pub(crate) tools: Vec<Tool>,
    pub(crate) policy: Option<Arc<dyn Guard>>,
    pub(crate) flows: BTreeMap<String, FlowCode>,
    pub(crate) is_like_the_command: bool,
    /// The sandbox that the program has chosen, or has by default.
    pub(crate) sandbox: Option<SandboxMode>,
}

/// A named agent: its [`Settings`], a [`BackendKind`], or any backend in an `Arc`, such as the mock.
#[derive(Clone, Default)]
#[must_use]
pub struct Profile {
    settings: Settings,
    backend: Option<Arc<dyn AgentBackend>>,
}

impl Profile {
    /// Sets the model.
    pub fn model(self, model: impl Into<String>) -> Self {
        self.with(|settings| settings.model = Some(model.into()))
    }

    /// Changes any of its settings.
    pub fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }
}

impl From<Settings> for Profile {
    fn from(settings: Settings) -> Self {
        Self { settings, backend: None }
    }
}

impl From<BackendKind> for Profile {
    fn from(kind: BackendKind) -> Self {
        Self::default().with(|settings| settings.backend = Some(kind))
    }
}

impl From<Arc<dyn AgentBackend>> for Profile {
    fn from(backend: Arc<dyn AgentBackend>) -> Self {
        Self { backend: Some(backend), ..BackendKind::Http.into() }
    }
}

impl<B: AgentBackend + 'static> From<Arc<B>> for Profile {
    fn from(backend: Arc<B>) -> Self {
        (backend as Arc<dyn AgentBackend>).into()
    }
}

impl Moorline {
    /// Starts an engine. The keys, the data and configuration folders and the tools' variables all come from
    /// `environment`, and from nowhere else.
    pub fn builder(environment: Environment) -> Builder {
        Builder {
            environment,
            store: None,
            defaults: Settings::default(),
            chosen: Settings::default(),
            agents: Vec::new(),
            additions: ProgramAdditions::default(),
            reads_user_settings: true,
            reads_inline: false,
        }
    }
}

impl Builder {
    /// Keeps tasks, checkpoints and private folders here, as `MOORLINE_DATA_DIR` does.
    pub fn data_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.environment = self.environment.with("MOORLINE_DATA_DIR", folder.into());
        self
    }

    /// Keeps tasks and their files in this PostgreSQL database, as `MOORLINE_STORE` does.
    pub fn postgres(mut self, url: impl Into<String>) -> Self {
        self.environment = self.environment.with("MOORLINE_STORE", url.into());
        self
    }

    /// Keeps tasks in a store of your own. Their files stay on this machine.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Names an agent, as a table `[agents.NAME]` of the user's `config.toml` does, and in place of that.
    pub fn agent(mut self, name: impl Into<String>, profile: impl Into<Profile>) -> Self {
        self.agents.push((name.into(), profile.into()));
        self
    }

    /// Gives every agent this tool, beside its own.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.additions.tools.push(tool);
        self
    }

    /// Judges every call of every agent, after the rules and hooks; the strictest answer wins. A closure from
    /// `&ToolCall` to `Verdict` will do. A process without a policy does not drive these tasks.
    pub fn policy(mut self, policy: impl Guard + 'static) -> Self {
        let policy: Arc<dyn Guard> = Arc::new(policy);
        self.additions.policy = Some(match self.additions.policy {
            Some(earlier) => both_guards(earlier, policy),
            None => policy,
        });
        self
    }

    /// Sets what a model costs, in place of its vendor's list price.
    pub fn price(mut self, model: impl Into<String>, prices: Prices) -> Self {
        self.chosen.prices.insert(model.into(), prices);
        self
    }

    /// Gives each flow, and each task outside one, this many US dollars for itself and its descendants.
    pub fn cost_budget(mut self, usd: f64) -> Self {
        self.chosen.cost_budget = Some(usd);
        self
    }

    /// Chooses another sandbox than the strict one, such as `Required` in a container that has no user namespaces.
    pub fn sandbox(mut self, mode: SandboxMode) -> Self {
        self.chosen.sandbox = Some(mode);
        self
    }

    /// Sets what every agent has unless its own settings say otherwise. These win over the user's `config.toml`.
    pub fn defaults(self, defaults: Settings) -> Self {
        Self { defaults, ..self }
    }

    /// Lets any wait of this engine run the flow of this name: a [`Runner`](moorline_engine::Runner)'s, or a Temporal
    /// worker's. Each run then has a thread of its own. To run a flow right here, [`FlowRequest::run`](crate::FlowRequest::run) is enough.
    pub fn flow<T: Serialize>(
        mut self,
        name: impl Into<String>,
        code: impl AsyncFn(Flow) -> moorline_flow::Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.additions.flows.insert(name.into(), FlowCode::new(code));
        self
    }

    /// Takes the command's defaults: the sandbox is as the configuration says, or `auto`, and advice names its flags.
    pub fn like_the_command(mut self) -> Self {
        self.additions.is_like_the_command = true;
        self
    }

    /// Ignores the user's `config.toml`.
    pub fn without_user_settings(self) -> Self {
        Self { reads_user_settings: false, ..self }
    }

    /// Has the file store make its [reads on the async thread](moorline_store::FileStore::with_inline_reads). That is
    /// quicker and holds up any other work there, so it is for a program that does one short job, such as a rewind.
    pub fn with_inline_reads(self) -> Self {
        Self { reads_inline: true, ..self }
    }

    /// Reads the user's configuration and opens the store. With the file store, nothing is written yet.
    ///
    /// # Errors
    /// If a setting, a tool or `config.toml` is wrong, or the database cannot be reached.
    pub async fn open(self) -> Result<Moorline, Error> {
        let Self { environment, store, defaults, chosen, agents, mut additions, .. } = self;
        tool::require_usable(&additions.tools)?;
        if store.is_some() && environment.shares_store() {
            return Err(Error::Invalid(
                "the builder was given a store, but MOORLINE_STORE names another".into(),
            ));
        }
        let data_dir = moorline_config::data_dir(|name| environment.get_os(name))?;
        let data_dir = std::path::absolute(&data_dir)
            .map_err(|cause| Error::Folder { path: data_dir, cause })?;
        let config_dir = moorline_config::config_dir(|name| environment.get_os(name))
            .map_err(io::Error::other)
            .and_then(std::path::absolute)
            .inspect_err(|error| tracing::debug!(%error, "there is no configuration folder"))
            .ok();
        let watched_settings = Arc::default();
        let mut user_settings = match config_dir.as_ref().filter(|_| self.reads_user_settings) {
            Some(folder) => read_user_settings(folder, &environment, &watched_settings).await?,
            None => Settings::default(),
        };

        let strict = (!additions.is_like_the_command).then_some(SandboxMode::Strict);
        additions.sandbox = chosen.sandbox.or(defaults.sandbox).or(strict);
        let chosen = Settings { sandbox: additions.sandbox, ..chosen };
        for stronger in [defaults, chosen].into_iter().filter(|it| *it != Settings::default()) {
            user_settings = stronger.or(user_settings)?;
        }
        let mut own_backends = BTreeMap::new();
        for (name, Profile { settings, backend }) in agents {
            own_backends.remove(&name);
            own_backends.extend(backend.map(|backend| (name.clone(), backend)));
            user_settings.agents.insert(name, settings);
        }

        let (max_depth, own_folders) = (user_settings.max_depth, OnceLock::new());
        let config = Arc::new(EngineConfig {
            environment,
            data_dir,
            config_dir,
            own_folders,
            user_settings,
            watched_settings,
            additions,
        });
        let store = match store {
            Some(store) => store,
            None => open_store(&config, self.reads_inline).await?,
        };
        let backends = Arc::new(Backends::new(Arc::clone(&config), own_backends));
        let workspaces = Arc::new(Workspaces::new(Arc::clone(&config))?);
        let caller =
            config.environment.get("TRACEPARENT").and_then(|text| TraceParent::parse(&text));
        let provisioner = Arc::new_cyclic(|this| TaskProvisioner {
            this: this.clone(),
            conversations: Default::default(),
            #[cfg(feature = "traces")]
            traces: crate::traces::Traces::of(&config.environment),
            config,
            backends,
            workspaces,
        });
        let mut engine = Engine::new(store, provisioner.clone());
        if let Some(depth) = max_depth {
            engine = engine.with_max_depth(depth);
        }
        if let Some(caller) = caller {
            engine = engine.with_trace_parent(caller);
        }
        Ok(Moorline::of(provisioner, engine))
    }
}

async fn read_user_settings(
    folder: &Path,
    environment: &Environment,
    watched: &Arc<WatchedSettings>,
) -> Result<Settings, Error> {
    let (file, watched) = (folder.join("config.toml"), Arc::clone(watched));
    let read = blocking(move || watched.watch(file, "/".into())).await?;
    Ok(read.anchored(folder, environment.get_os("HOME").as_deref().map(Path::new)))
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("agents", &self.agents).finish_non_exhaustive()
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = self.backend.as_ref().map(|backend| backend.name());
        f.debug_struct("Profile")
            .field("settings", &self.settings)
            .field("backend", &backend)
            .finish()
    }
}
