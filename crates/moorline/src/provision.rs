//! Gives each task its backend and its session in a workspace.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use moorline_backend::{Capability, Feature, HostError, SessionId, async_trait};
use moorline_checkout::Checkout;
use moorline_engine::{
    Engine, FlowBody, Pause, PauseCode, Provisioner, Rig, Site, Snapshots, Task, TaskOptions,
    Teardown,
};
use moorline_policy::Rules;
use moorline_store::TaskId;
use moorline_workspace::{SandboxMode, Session, SessionOptions, WorkspaceHandle, project_folders};
use parking_lot::Mutex;

use crate::{
    BackendKind, Error, Moorline, Settings,
    backends::{Backends, is_claude_over_acp},
    blocking::blocking,
    checking::TaskCheck,
    continuation::Continuation,
    conversation::{KeptResources, OpenConversations, conversation_tools},
    fitted_tools::FittedTools,
    isolation::PrivateFolder,
    pass_env,
    pinned_guards::PinnedGuards,
    running_tasks::RunningMark,
    shell::CommandFolder,
    stack::EngineConfig,
    stored_files::{self, StoredFiles},
    task_settings::{self, TaskSettings},
    tool,
    workspaces::{self, Workspaces},
};

/// Holds the first of the ten ports that are an isolated task's alone.
pub(crate) const PORT_VARIABLE: &str = "MOORLINE_PORT";
const NOT_CONFINED: &str =
    "the agent is not confined by Moorline; `--sandbox required` or `--sandbox strict` confines it";
const SHELL_LASTS: &str =
    "In this conversation the shell and its background tasks last from one prompt to the next.";
const OWN_BACKEND_NOT_CONFINED: &str =
    "the agent is a backend of the program's own, so Moorline cannot put its sandbox around it";

/// The engine calls this at each attach, to turn a task's stored options into a backend, a workspace session and guards.
pub(crate) struct TaskProvisioner {
    pub(crate) this: Weak<Self>,
    pub(crate) config: Arc<EngineConfig>,
    pub(crate) backends: Arc<Backends>,
    pub(crate) workspaces: Arc<Workspaces>,
    #[cfg(feature = "traces")]
    pub(crate) traces: crate::traces::Traces,
    pub(crate) conversations: OpenConversations,
}

#[async_trait]
impl Provisioner for TaskProvisioner {
    async fn provision(&self, site: Site) -> Result<Rig, Pause> {
        let mut task = TaskSettings::of(&site.task.options).map_err(|error| match error {
            Error::NewerSetting(_) => provider_pause(error),
            error => Pause::new(PauseCode::Corrupt, error),
        })?;
        self.require_program(&task, site.stopping)?;
        task.kept = self.conversations.of(&site.task);
        // Free the previous prompt's ports, so that this task gets the same ones, but keep its folder on the disk meanwhile.
        let _stay =
            task.kept.as_ref().and_then(|kept| Some(kept.private_folder.lock().take()?.stay));
        // A request that was not made through `Agent` stores no sandbox, and gets the program's.
        if !site.task.options.provisioner.contains_key("sandbox") {
            task.settings.sandbox = self.config.additions.sandbox.or(task.settings.sandbox);
        }
        let mut rig = Rig::new(self.backends.build(&task).map_err(provider_pause)?);
        rig.secrets = self.config.environment.secrets();
        rig.notices.clone_from(&task.notices);
        #[cfg(feature = "traces")]
        rig.notices.extend(self.traces.notice());
        let files_are_stored = self.config.shares_store() && !task.files_stay;
        // Before the workspace is opened, since the files include its configuration.
        let private_folder = self.bring_files(&mut rig, &site, &task, files_are_stored).await?;
        let (engine, request, bundles) =
            (site.engine.clone(), site.task.clone(), site.snapshots.clone());
        let place = CommandFolder::of(private_folder.as_ref(), &site.workspace);
        // Codex reads through commands. Its own sandbox would close their network, so ours must in its place.
        task.settings.no_network |= task.settings.backend_kind() == BackendKind::Codex
            && task.settings.confines_agent()
            && site.task.capability() == Capability::ReadOnly;
        let mut settings = task.settings.clone();
        settings.allow_host.extend(self.backends.provider_hosts(&task).map_err(provider_pause)?);
        let session = self
            .add_workspace(&mut rig, site, private_folder, &settings, task.kept.clone())
            .await?;
        self.add_tools_and_check(&mut rig, &request, &task, place, &session);
        if let Some(tools) = self.conversations.tools_for(&engine, &request).await {
            conversation_tools::add(&mut rig, tools);
        }
        if let Some(tools) = rig.added_tools.take_if(|_| rig.tools.is_none()) {
            rig.added_tools = Some(Arc::new(FittedTools { tools, session: session.clone() }));
        }
        if let Some(policy) = &self.config.additions.policy {
            rig = rig.with_guard(Arc::clone(policy));
        }
        if rig.backend.has_own_tools()
            && let Err(pause) = self.confine_agent(&mut rig, &session, &task).await
        {
            if let Some(teardown) = rig.teardown.take() {
                teardown.teardown().await;
            }
            return Err(pause);
        }
        if files_are_stored {
            let (checkpoints, timeline) =
                (self.workspaces.checkpoints(), session.timeline().clone());
            rig.snapshots =
                Some(Arc::new(StoredFiles::new(&engine, checkpoints, &request, timeline, bundles)));
        }
        Ok(rig)
    }

    async fn land_child(
        &self,
        engine: &Engine,
        child: TaskId,
        workspace: &Path,
    ) -> Result<Result<String, HostError>, Pause> {
        self.land_in_parent(engine, child, workspace).await
    }

    fn isolates(&self) -> bool {
        true
    }

    fn backend_name(&self, options: &TaskOptions) -> Option<String> {
        match task_settings::backend_of(options) {
            Some(name) => Some(name.into()),
            None => Some(self.backends.of_agent(options.agent.as_ref()?)?.name().into()),
        }
    }

    #[cfg(feature = "traces")]
    fn observe_attach(&self, engine: &Engine, task: &Task) -> Option<Box<dyn Send>> {
        self.traces.follow(engine, task)
    }

    async fn advice_on(&self, engine: &Engine, pause: &Pause, task: &Task) -> Option<String> {
        Moorline::of(self.this.upgrade()?, engine.clone()).how_to_move(pause, task).await
    }

    fn flow(&self, name: &str) -> Option<Arc<dyn FlowBody>> {
        Some(self.config.additions.flows.get(name)?.on(self.this.upgrade()?))
    }

    async fn files_of_flow(
        &self,
        engine: &Engine,
        flow: &Task,
        folder: &Path,
    ) -> Result<Option<Arc<dyn Snapshots>>, Pause> {
        self.bring_files_of_flow(engine, flow, folder).await.map_err(stored_files::pause)
    }
}

impl TaskProvisioner {
    /// Without its program's policy a task would run unguarded, and without its tools it could not do as it was told.
    fn require_program(&self, task: &TaskSettings, is_stopping: bool) -> Result<(), Pause> {
        let additions = &self.config.additions;
        let lacks = [
            ("policy", task.needs.policy && additions.policy.is_none() && !is_stopping),
            ("tools", task.needs.tools && additions.tools.is_empty() && !is_stopping),
            ("agent", task.needs.backend && self.backends.own(&task.settings).is_none()),
        ];
        match lacks.into_iter().find(|(_, is_lacking)| *is_lacking) {
            Some((what, _)) => Err(Pause::new(
                PauseCode::Program,
                format_args!(
                    "the task needs the {what} of the program that spawned it; run that program to go on"
                ),
            )),
            None => Ok(()),
        }
    }

    fn add_tools_and_check(
        &self,
        rig: &mut Rig,
        request: &Task,
        task: &TaskSettings,
        place: CommandFolder,
        session: &Session,
    ) {
        let tools = &self.config.additions.tools;
        if !tools.is_empty() {
            rig.added_tools = Some(Arc::new(tool::toolbox(tools, request, &place.folder)));
        }
        if let Some(provisioner) = self.this.upgrade().filter(|_| task.settings.check.is_some()) {
            let (settings, scripts) = (task.settings.clone(), task.check_scripts.clone());
            rig.checker = Some(Arc::new(TaskCheck {
                session: session.clone(),
                provisioner,
                task: request.id,
                place,
                settings,
                scripts,
            }));
        }
    }

    /// Sees that the folder which the task works in holds its files, and has been set up.
    async fn bring_files(
        &self,
        rig: &mut Rig,
        site: &Site,
        task: &TaskSettings,
        files_are_stored: bool,
    ) -> Result<Option<PrivateFolder>, Pause> {
        let Site { engine, workspace, .. } = site;
        let (private_folder, brought) = match self
            .enter(engine, &site.task, workspace)
            .await
            .map_err(stored_files::pause)?
        {
            Some((private_folder, brought)) => (Some(private_folder), brought),
            None if files_are_stored => {
                let (checkpoints, owner) =
                    (self.workspaces.checkpoints(), self.config.owner_of(workspace));
                let brought =
                    stored_files::bring_into(engine, checkpoints, site.task.id, workspace, owner)
                        .await;
                (None, brought.map_err(stored_files::pause)?)
            }
            None => return Ok(None),
        };
        rig.notices.extend(brought.notices);
        if !site.stopping {
            self.set_up_if_due(
                site.task.id,
                workspace,
                private_folder.as_ref(),
                &task.settings,
                brought.changed_files,
            )
            .await?;
        }
        if let Some(PrivateFolder { stay, ports, .. }) = &private_folder {
            rig.folder = Some(stay.folder().into());
            // Our own shell gets it from its session.
            if rig.backend.has_own_tools() && rig.backend.features().has(Feature::Environment) {
                rig.env.insert(PORT_VARIABLE.into(), ports.first().to_string());
            }
        }
        Ok(private_folder)
    }

    pub(crate) async fn open(
        &self,
        folder: &Path,
        checkout: Option<&Checkout>,
        settings: &Settings,
        kept: Option<&KeptResources>,
    ) -> Result<Arc<WorkspaceHandle>, Error> {
        let (workspaces, folder, checkout, settings) =
            (Arc::clone(&self.workspaces), folder.to_owned(), checkout.cloned(), settings.clone());
        let handle =
            blocking(move || workspaces.acquire(&folder, checkout.as_ref(), &settings)).await?;
        if let Some(kept) = kept {
            kept.hold(Some(Arc::clone(&handle))).await;
        }
        Ok(handle)
    }

    /// The rules of a task's settings, for work in `folder`.
    async fn rules_in(&self, folder: &Path, settings: &Settings) -> Result<Rules, Error> {
        if settings.ask.is_empty() && settings.deny.is_empty() {
            return Ok(settings.rules(&[]));
        }
        let (folder, home) =
            (folder.to_owned(), self.config.environment.get_os("HOME").map(PathBuf::from));
        let mut above =
            blocking(move || Ok::<_, Error>(project_folders(&folder, home.as_deref()))).await?;
        above.pop();
        Ok(settings.rules(&above))
    }

    /// The rules that `config.toml` has gained since this process read it. A task that has begun keeps its own.
    async fn new_rules(&self, rig: &mut Rig, site: &Site, folder: &Path) -> Result<Rules, Error> {
        if site.pinned.is_some() || site.stopping {
            return Ok(Rules::new());
        }
        let (watched, workspace) =
            (Arc::clone(&self.config.watched_settings), site.workspace.clone());
        let changes = blocking(move || watched.changes(&workspace)).await?;
        rig.notices.extend(changes.notices);
        self.rules_in(folder, &changes.new_rules).await
    }

    async fn add_workspace(
        &self,
        rig: &mut Rig,
        site: Site,
        private_folder: Option<PrivateFolder>,
        settings: &Settings,
        kept: Option<Arc<KeptResources>>,
    ) -> Result<Session, Pause> {
        let checkout = private_folder.as_ref().map(|private_folder| private_folder.stay.checkout());
        let folder = checkout.map_or(&*site.workspace, Checkout::folder);
        let rules = self.rules_in(folder, settings).await.map_err(|error| unusable(&error))?;
        let new_rules =
            self.new_rules(rig, &site, folder).await.map_err(|error| unusable(&error))?;
        let handle = self.open(folder, checkout, settings, kept.as_deref()).await;
        let handle = handle.map_err(|error| unusable(&error))?;
        let id = SessionId::from(site.task.id.to_string());
        // An attach that was dropped may not have finished ending its session.
        if let Some(stale) = handle.session(&id) {
            stale.end().await;
        }
        let uses_our_tools = !rig.backend.has_own_tools();
        let mut options = SessionOptions::new(id)
            .capability(site.task.capability())
            .no_shell(settings.no_shell)
            .subagent(site.task.is_subagent())
            .host(site.host)
            .adopts_children(true)
            // The engine keeps the depth limit, since a task's ancestors may be in other processes.
            .fork_budget(u32::MAX)
            .add_rules(rules);
        options = match uses_our_tools {
            true => options.for_model(true),
            false => options.for_agent(settings.backend_kind() == BackendKind::Claude),
        };
        if let Some(private_folder) = &private_folder {
            options = options.env(PORT_VARIABLE, private_folder.ports.first().to_string());
        }
        if let Some(kept) = &kept {
            options = options.shell(kept.shell.clone());
        }
        if let Some(previous) = site.task.previous_in_conversation() {
            options = options.continues(previous.to_string());
        }
        if uses_our_tools && !site.stopping {
            // Now, since their instructions go in the system prompt.
            handle.connect_mcp().await;
        }
        let is_first_run = site.pinned.is_none();
        let pin = match site.pinned {
            Some(stored) => {
                let pin = PinnedGuards::read(stored)?;
                if let Some(rules) = &pin.rules {
                    options = options.rules(rules.clone());
                }
                pin
            }
            None => {
                options = options.add_rules(new_rules.clone());
                PinnedGuards {
                    hooks: handle.hooks(),
                    rules: Some(handle.rules().and(new_rules, "")),
                }
            }
        };
        options = options.hooks(match is_claude_over_acp(settings) {
            true => pin.hooks.clone().with_only_guards_of_claude_settings(),
            false => pin.hooks.clone(),
        });
        // The teardown is made on the blocking thread too, so that the session is ended even if this future is dropped.
        let (data_dir, task) = (self.config.data_dir.clone(), site.task.id);
        // Only the parent is listed as running in the folder.
        let is_listed = !site.task.is_subagent();
        let shell_lasts = kept.is_some() && !settings.no_shell;
        let begin = move || {
            let session = handle.create_session(options)?;
            let _running_mark =
                is_listed.then(|| RunningMark::new(&data_dir, task, session.folder()));
            let teardown = TaskTeardown(Mutex::new(Some(TaskResources {
                session: session.clone(),
                handle,
                private_folder,
                kept,
                _running_mark,
            })));
            let instructions = uses_our_tools.then(|| session.instructions());
            Ok::<_, Error>((session, teardown, instructions))
        };
        let (session, teardown, instructions) =
            blocking(begin).await.map_err(|error| unusable(&error))?;
        if let Some(fault) = session.guard_fault().filter(|_| !site.stopping) {
            // Nothing is pinned, so the next attach reads the mended file.
            teardown.teardown().await;
            return Err(unusable(&format!(
                "a guard cannot work, so no call may run until it is mended: {fault}"
            )));
        }
        rig.teardown = Some(Arc::new(teardown));
        rig.pin = Some(serde_json::to_value(&pin).map_err(|error| unusable(&error))?);
        if let Some(previous) = site.task.continues.filter(|_| is_first_run) {
            rig.notices.extend(pin.losses_since(&site.engine, previous, settings).await);
        }
        let is_claude =
            settings.backend_kind() == BackendKind::Claude || is_claude_over_acp(settings);
        if is_claude && settings.confines_agent() {
            rig.notices.extend(pin.warning_for_confined_claude());
        }
        rig.boundary = Some(match site.task.continues {
            Some(previous) => Arc::new(Continuation {
                inner: session.turn_boundary(),
                timeline: session.timeline().clone(),
                previous,
                engine: site.engine,
                checkpoints: self.workspaces.checkpoints().clone(),
                data_dir: self.config.data_dir.clone(),
            }),
            None => session.turn_boundary(),
        });
        if let Some(text) = instructions {
            rig.tools = Some(session.tool_provider());
            rig.instructions =
                Some(if shell_lasts { format!("{text}\n\n{SHELL_LASTS}") } else { text });
        } else {
            rig.guard = session.guard();
        }
        Ok(session)
    }

    /// Gives an agent CLI its variables, and its sandbox if the task asks for one.
    async fn confine_agent(
        &self,
        rig: &mut Rig,
        session: &Session,
        task: &TaskSettings,
    ) -> Result<(), Pause> {
        let (settings, session) = (&task.settings, session.clone());
        let passed = pass_env::variables(&settings.pass_env, &self.config.environment);
        rig.env.extend(passed.map_err(provider_pause)?);
        rig.env.extend(session.proxy_environment().map_err(|error| unusable(&error))?);
        if task.needs.backend {
            // One that also takes the host's tools, as the mock does, runs within this process.
            let is_loose = !rig.backend.features().has(Feature::HostTools)
                && settings.sandbox_mode() != SandboxMode::Off;
            rig.notices.extend(is_loose.then(|| OWN_BACKEND_NOT_CONFINED.into()));
        } else if settings.confines_agent() {
            let sandbox = blocking(move || Ok::<_, Error>(session.agent_sandbox()?)).await;
            if let Some(sandbox) = sandbox.map_err(|error| unusable(&error))? {
                rig.env.extend(sandbox.variables);
                rig.backend = self
                    .backends
                    .build_agent(task, Some(sandbox.policy))
                    .map_err(provider_pause)?;
            }
        } else if settings.sandbox_mode() != SandboxMode::Off {
            rig.notices.push(NOT_CONFINED.into());
        } else if settings.closes_network() {
            rig.notices.push("the agent's network is not closed: the sandbox is off".into());
        }
        Ok(())
    }
}

fn unusable(error: &dyn ToString) -> Pause {
    Pause::new(PauseCode::Workspace, error.to_string())
}

pub(crate) fn provider_pause(error: Error) -> Pause {
    #[cfg(feature = "http")]
    match &error {
        Error::Provider(
            crate::http::SelectError::NoKey { .. } | crate::http::SelectError::BadKey,
        ) => {
            return Pause::new(PauseCode::Auth, error);
        }
        Error::Provider(crate::http::SelectError::NoProvider) => {
            return Pause::new(
                PauseCode::Provider,
                format_args!("{error}; `moorline demo` needs neither"),
            );
        }
        _ => {}
    }
    Pause::new(PauseCode::Provider, error)
}

/// Ends a task's workspace session and gives back its folder, when the attach ends or is dropped.
struct TaskTeardown(Mutex<Option<TaskResources>>);

struct TaskResources {
    session: Session,
    handle: Arc<WorkspaceHandle>,
    private_folder: Option<PrivateFolder>,
    kept: Option<Arc<KeptResources>>,
    _running_mark: Option<RunningMark>,
}

#[async_trait]
impl Teardown for TaskTeardown {
    async fn teardown(&self) {
        let held = self.0.lock().take();
        if let Some(TaskResources { session, handle, private_folder, kept, _running_mark }) = held {
            session.end().await;
            workspaces::release(handle).await;
            if let Some(private_folder) = private_folder {
                private_folder.save().await;
                if let Some(kept) = kept {
                    *kept.private_folder.lock() = Some(private_folder);
                }
            }
        }
    }
}

impl Drop for TaskTeardown {
    fn drop(&mut self) {
        if let (Some(TaskResources { session, private_folder, .. }), Ok(runtime)) =
            (self.0.get_mut().take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move {
                session.end().await;
                // Its folder stays until its processes are gone.
                drop(private_folder);
            });
        }
    }
}
