//! From flags and configuration files to the options that a task is stored with.

use std::path::{Path, PathBuf};

use moorline_backend::{Feature, UserMessage};
use moorline_engine::{Task, TaskOptions, TaskRequest};
use moorline_process::HostRule;
use moorline_store::TaskId;
use moorline_workspace::SandboxMode;
use serde_json::Value;

use crate::{
    BackendKind, Error, Moorline, Settings, checking, http::SelectError, pass_env,
    project_settings, stack::existing_folder, task_settings::TaskSettings,
};

pub(crate) const PROJECT_FILE: &str = ".moorline/config.toml";

/// A workspace and settled settings, from which any number of tasks can be spawned.
#[derive(Clone, Debug)]
pub struct Agent {
    workspace: PathBuf,
    options: TaskOptions,
    notices: Vec<String>,
    missing_provider: Option<SelectError>,
}

impl Agent {
    /// A request for a task of this agent.
    pub fn request(&self, prompt: impl Into<UserMessage>) -> TaskRequest {
        TaskRequest::new(&self.workspace, prompt).options(self.options.clone())
    }

    /// The workspace, in canonical form.
    pub fn workspace(&self) -> &Path {
        &self.workspace
    }

    /// The options that its tasks get.
    pub fn options(&self) -> &TaskOptions {
        &self.options
    }

    /// What the user should know about the configuration.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Adds a notice, which its tasks give too.
    ///
    /// # Errors
    /// If the agent's settings cannot be stored, such as a path that is not UTF-8.
    pub fn with_notice(mut self, notice: String) -> Result<Self, Error> {
        let mut task = TaskSettings::of(&self.options)?;
        task.notices.push(notice.clone());
        self.options = task.to_options()?;
        self.notices.push(notice);
        Ok(self)
    }

    /// Fails if this process has no provider or key for the agent. Its tasks can still be spawned for another to drive.
    ///
    /// # Errors
    /// [`Error::Provider`], which says what to set.
    pub fn require_provider(&self) -> Result<(), Error> {
        self.missing_provider.clone().map_or(Ok(()), |missing| Err(missing.into()))
    }
}

impl Moorline {
    /// `settings` with the deny and ask rules of `parent` added, for a child of that task.
    ///
    /// # Errors
    /// If the parent does not exist, or cannot be read.
    pub async fn with_rules_of(
        &self,
        parent: TaskId,
        mut settings: Settings,
    ) -> Result<Settings, Error> {
        let parents = TaskSettings::of(&self.engine().task(parent).await?.options)?.settings;
        settings.deny.extend(parents.deny);
        settings.ask.extend(parents.ask);
        Ok(settings)
    }

    /// Refuses a child that would be free of a deny or ask rule of its parent. The rules are not added here, since only
    /// settling an agent checks that its backend and its fallbacks can keep them.
    pub(crate) async fn require_parents_rules(&self, child: &TaskRequest) -> Result<(), Error> {
        let Some(parent) = child.parent() else { return Ok(()) };
        let needed = self.with_rules_of(parent, Settings::default()).await?;
        let own = TaskSettings::of(child.chosen_options())?.settings;
        let lost_deny = needed.deny.iter().find(|rule| !own.deny.contains(rule));
        let lost_ask =
            needed.ask.iter().find(|rule| !own.ask.contains(rule) && !own.deny.contains(rule));
        match lost_deny.or(lost_ask) {
            Some(rule) => Err(Error::Invalid(format!(
                "the child lacks its parent's rule `{rule}`; pass its settings through `Moorline::with_rules_of`"
            ))),
            None => Ok(()),
        }
    }

    /// Settles an agent's settings: `flags`, then the environment, then the project's file, then the user's.
    ///
    /// # Errors
    /// If the folder does not exist, a configuration file is wrong, or the backend cannot do what the settings ask. A
    /// missing key is no error here; see [`Agent::require_provider`].
    pub fn agent(&self, folder: &Path, flags: Settings) -> Result<Agent, Error> {
        self.resolve(folder, flags, None)
    }

    /// The agent of this name, from the [builder](crate::Builder::agent) or the user's `config.toml`.
    ///
    /// # Errors
    /// As [`agent`](Self::agent), and if there is no agent of this name.
    pub fn named_agent(&self, folder: &Path, name: &str) -> Result<Agent, Error> {
        self.agent(folder, Settings { agent: Some(name.into()), ..Settings::default() })
    }

    /// As [`agent`](Self::agent), for a task that continues `previous`, whose settings come right after `flags`.
    ///
    /// # Errors
    /// As [`agent`](Self::agent), and if `previous` is a flow or needs a later release.
    pub fn agent_after(
        &self,
        previous: &Task,
        folder: &Path,
        flags: Settings,
    ) -> Result<Agent, Error> {
        if previous.flow.is_some() {
            return Err(moorline_engine::EngineError::IsFlow(previous.id).into());
        }
        self.resolve(folder, flags, Some(previous))
    }

    /// Refuses a prompt with a picture for an agent that is known to take none, before a task fails on it.
    ///
    /// # Errors
    /// [`Error::Invalid`], which names the backend.
    pub fn require_fit(&self, agent: &Agent, prompt: &UserMessage) -> Result<(), Error> {
        if prompt.images.is_empty() || agent.missing_provider.is_some() {
            return Ok(());
        }
        let backend = self.backends.build(&TaskSettings::of(&agent.options)?)?;
        match backend.features().has(Feature::Images) {
            true => Ok(()),
            false => Err(Error::Invalid(format!(
                "the {} backend does not take pictures",
                backend.name()
            ))),
        }
    }

    /// `agent` with another doing the work, as after a [move](Self::move_to_agent).
    pub(crate) fn replace_agent(&self, agent: Agent, table: &Settings) -> Result<Agent, Error> {
        let Agent { workspace, options, .. } = agent;
        let (task, missing_provider) =
            self.moved_to(&TaskSettings::of(&options)?, table.clone(), &workspace)?;
        self.finish_agent(task, workspace, missing_provider)
    }

    fn resolve(
        &self,
        folder: &Path,
        flags: Settings,
        previous: Option<&Task>,
    ) -> Result<Agent, Error> {
        let workspace = existing_folder(folder)?;
        // A path that a configuration file hides may be missing, since it applies to many folders. One given as a flag
        // is probably mistyped.
        for path in &flags.hide {
            path.canonicalize()
                .map_err(|error| Error::Invalid(format!("--hide {}: {error}", path.display())))?;
        }
        let names_attempts = flags.attempts.is_some();
        let (mut flags, user) = self.with_named_agent(flags, previous.is_none(), &workspace)?;
        // Under `MOORLINE_TASK_ID` the task is a child, and its parent may have a budget.
        let has_budget = flags.cost_budget.or(user.cost_budget).is_some()
            || previous.is_some_and(|previous| previous.options.cost_budget.is_some())
            || self.environment().get("MOORLINE_TASK_ID").is_some();
        let users_prices = user.prices.clone();
        let (mut configured, mut notices) = self.with_project_files(user, &workspace)?;
        if has_budget && configured.prices != users_prices {
            notices.push(
                "ignored the project's `prices`, which may not decide how far a cost budget goes"
                    .into(),
            );
            configured.prices = users_prices;
        }
        if let Some(previous) = previous {
            // A continued task stays in the previous one's folder, whatever the configuration says. It gets a new private
            // folder only by `--isolate`, or if it moves to another workspace, where the old copy would be of no use.
            (configured.isolate, configured.from) = (false, None);
            flags.isolate |= previous.private_folder.is_some() && previous.workspace != workspace;
        }
        let was_isolated = previous.is_some_and(|previous| previous.private_folder.is_some());
        if (flags.isolate || configured.isolate) && !was_isolated {
            // An isolated task is strictly sandboxed unless a flag or the builder has chosen otherwise. `configured` holds
            // the builder's choice, as the project may have tightened it.
            let programs = self.config.additions.sandbox.and(configured.sandbox);
            flags.sandbox.get_or_insert(programs.unwrap_or(SandboxMode::Strict));
        }
        let mut task = match previous {
            Some(previous) => {
                let mut before = TaskSettings::of(&previous.options)?;
                if has_budget && before.settings.cost_budget.is_none() {
                    // With no budget, the previous task may have taken its prices from the project, which must not decide a budget.
                    before.settings.prices.clear();
                }
                inherit(flags, before, &configured)?
            }
            None => TaskSettings {
                base_url_yields: flags.base_url.is_none(),
                settings: flags,
                ..TaskSettings::default()
            },
        };
        task.settings = task.settings.or(configured)?;
        if names_attempts && task.settings.check.is_none() {
            return Err(Error::Invalid("--attempts needs --check".into()));
        }
        task.notices = notices;
        self.pin_revision(&mut task.settings, &workspace)?;
        checking::pin_check(&mut task, &workspace)?;
        let missing_provider = self.make_ready(&mut task, &workspace)?;
        self.finish_agent(task, workspace, missing_provider)
    }

    fn finish_agent(
        &self,
        mut task: TaskSettings,
        workspace: PathBuf,
        missing_provider: Option<SelectError>,
    ) -> Result<Agent, Error> {
        self.pin_fallbacks(&mut task, &workspace)?;
        Ok(Agent {
            workspace,
            options: task.to_options()?,
            notices: task.notices,
            missing_provider,
        })
    }

    /// The user's settings under those of the project's files, and what there is to say about these.
    pub(crate) fn with_project_files(
        &self,
        user: Settings,
        workspace: &Path,
    ) -> Result<(Settings, Vec<String>), Error> {
        let (mut configured, mut notices) = (user.hiding_in(workspace), Vec::new());
        let home = self.environment().get("HOME").map(PathBuf::from);
        // From the top of the repository down. Each may only narrow what is above it.
        for folder in moorline_workspace::project_folders(workspace, home.as_deref()) {
            let file = folder.join(PROJECT_FILE);
            let Some(project) = moorline_config::read_toml::<Settings>(&file)? else { continue };
            let mut project = project.anchored(&folder, home.as_deref()).hiding_in(&folder);
            for key in project_settings::restrict(&mut project, &configured, &folder) {
                let file = file.display();
                notices.push(format!(
                    "{file}: ignored `{key}`, which a project may not set or loosen"
                ));
            }
            configured = project.or(configured)?;
        }
        Ok((configured, notices))
    }

    /// Refuses what cannot work, and settles what the environment and the program choose. Gives the error if this
    /// process has no provider or key for the agent.
    pub(crate) fn make_ready(
        &self,
        task: &mut TaskSettings,
        workspace: &Path,
    ) -> Result<Option<SelectError>, Error> {
        let additions = &self.config.additions;
        task.needs.policy |= additions.policy.is_some();
        task.needs.tools |= !additions.tools.is_empty();
        task.needs.backend |= self.backends.own(&task.settings).is_some();
        check_and_load(task)?;
        check_hidden(&mut task.settings, workspace)?;
        pass_env::patterns(&task.settings.pass_env, self.environment())?;
        let missing_provider = self.pin_endpoint(task)?;
        if missing_provider.is_none() {
            self.backends.check(workspace, &task.to_options()?, task)?;
        }
        Ok(missing_provider)
    }

    /// Replaces `--from` by the commit that it names now, since a branch may move before the task's folder is made.
    fn pin_revision(&self, settings: &mut Settings, workspace: &Path) -> Result<(), Error> {
        let Some(revision) = &mut settings.from else { return Ok(()) };
        if !settings.isolate {
            return Err(Error::Invalid("--from needs --isolate".into()));
        }
        *revision = self.checkouts().resolve(workspace, revision)?;
        Ok(())
    }

    /// Stores what the environment chose, so that a later process needs only the key.
    fn pin_endpoint(&self, task: &mut TaskSettings) -> Result<Option<SelectError>, Error> {
        let mut missing = None;
        if task.settings.backend_kind() != BackendKind::Http {
            task.settings.base_url = self.backends.agent_base_url(task);
        } else if !task.needs.backend {
            missing = self.backends.pin_http(task)?;
        }
        if task.settings.base_url.as_deref().is_some_and(holds_secret) {
            let advice = "the base URL holds a password or key, and would be stored with the task; set MOORLINE_API_KEY instead";
            return Err(Error::Invalid(advice.into()));
        }
        Ok(missing)
    }
}

/// What `flags` leave unset is as it was for the task that is continued.
fn inherit(
    flags: Settings,
    previous: TaskSettings,
    configured: &Settings,
) -> Result<TaskSettings, Error> {
    let (mut before, mut needs) = (previous.settings, previous.needs);
    // A model and its limits mean nothing to another backend or provider.
    let changes_backend = flags.backend.is_some() && flags.backend != before.backend;
    if changes_backend || (flags.provider.is_some() && flags.provider != before.provider) {
        (before.provider, before.model) = (None, None);
        // An endpoint that a flag chose stays. Without it, the conversation and the key would go to the vendor's host.
        before.base_url = before.base_url.filter(|_| !previous.base_url_yields);
        (before.context_window, before.max_output_tokens) = (None, None);
    }
    let changes_agent = flags.agent.is_some() && flags.agent != before.agent;
    if changes_agent {
        before.forget_agent();
    }
    if changes_agent || changes_backend {
        (before.agent, needs.backend) = (None, false);
    }
    (before.isolate, before.from) = (false, None);
    // Prices change, so the present configuration's win over the stored ones.
    before.prices.retain(|model, _| !configured.prices.contains_key(model));
    let keeps_check = flags.check.is_none() || flags.check == before.check;
    Ok(TaskSettings {
        needs,
        check_scripts: if keeps_check { previous.check_scripts } else { Default::default() },
        base_url_yields: flags.base_url.is_none() && (previous.base_url_yields || changes_agent),
        output_schema: previous.output_schema.filter(|_| flags.output_schema.is_none()),
        settings: flags.or(before)?,
        ..TaskSettings::default()
    })
}

fn holds_secret(url: &str) -> bool {
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let names_secret = |parameter: &str| {
        let name = parameter.split('=').next().unwrap_or_default().to_ascii_lowercase();
        ["key", "token", "secret", "password"].iter().any(|word| name.ends_with(word))
    };
    address.split('/').nth(2).is_some_and(|authority| authority.contains('@'))
        || query.split('&').any(names_secret)
}

/// Refuses settings that can never work, and resolves the files and folders that they name.
pub(crate) fn check_and_load(task: &mut TaskSettings) -> Result<(), Error> {
    let settings = &mut task.settings;
    if let (None, Some(file)) = (&task.output_schema, &settings.output_schema) {
        task.output_schema = Some(read_schema(file)?);
    }
    for host in &settings.allow_host {
        host.parse::<HostRule>().map_err(|error| Error::Invalid(format!("allow-host: {error}")))?;
    }
    for folder in std::mem::take(&mut settings.allow_write) {
        let folder = existing_folder(&folder)?;
        if !settings.allow_write.contains(&folder) {
            settings.allow_write.push(folder);
        }
    }
    Ok(())
}

/// Makes the hidden paths absolute, and refuses those that cannot be hidden.
pub(crate) fn check_hidden(settings: &mut Settings, workspace: &Path) -> Result<(), Error> {
    for path in std::mem::take(&mut settings.hide) {
        let refuse = |why: &str| Error::Invalid(format!("cannot hide {}: {why}", path.display()));
        if settings.sandbox_mode() == SandboxMode::Off {
            return Err(refuse("the sandbox is off"));
        }
        let real = path.canonicalize().or_else(|_| std::path::absolute(&path));
        let real = real.map_err(|error| refuse(&error.to_string()))?;
        if real == workspace || settings.allow_write.contains(&real) {
            return Err(refuse("the agent is to work there"));
        }
        if !settings.hide.contains(&real) {
            settings.hide.push(real);
        }
    }
    Ok(())
}

fn read_schema(file: &Path) -> Result<Value, Error> {
    let invalid = |why| Error::Invalid(format!("the output schema {} {why}", file.display()));
    let why_none = || if file.exists() { "is empty" } else { "does not exist" };
    let schema = moorline_config::read_json(file)?.ok_or_else(|| invalid(why_none().into()))?;
    jsonschema::validator_for(&schema)
        .map_err(|error| invalid(format!("is not valid: {error}")))?;
    Ok(schema)
}
