//! Named agents: choosing one at the spawn, and moving a task from one to another.

use std::path::Path;

use moorline_engine::{EngineError, Pause, PauseCode, Task, TaskOptions, TaskView};
use moorline_store::{StoreError, TaskId};
use moorline_workspace::SandboxMode;

use crate::settings::strictness;
use crate::{Agent, BackendKind, Error, Moorline, Settings, task_settings::TaskSettings};

/// How many agents an error names.
const MAX_LISTED: usize = 30;

/// Each fallback's whole options are stored with the task, so there is a limit.
const MAX_FALLBACKS: usize = 16;

impl Settings {
    /// Unsets who does the work, and leaves what they may do.
    pub(crate) fn forget_agent(&mut self) {
        (self.agent, self.backend, self.agent_command) = (None, None, None);
        (self.provider, self.base_url, self.model, self.effort) = (None, None, None, None);
        (self.context_window, self.max_output_tokens) = (None, None);
    }

    /// Whether the model and the address that `weaker` has mean nothing to this agent.
    pub(crate) fn names_another_provider_than(&self, weaker: &Self) -> bool {
        self.backend.is_some_and(|ours| ours != weaker.backend_kind())
            || (self.provider.is_some() && self.provider != weaker.provider)
            || (self.base_url.is_some() && self.base_url != weaker.base_url)
    }

    /// What is left of these settings under an agent's table.
    fn under(mut self, table: &Self) -> Self {
        if table.names_another_provider_than(&self) {
            let (backend, agent_command) = (self.backend_kind(), self.agent_command.clone());
            self.forget_agent();
            // Kept as a pair: `Settings::or` drops the command if the table names another backend.
            self.backend = Some(backend);
            self.agent_command = agent_command;
        }
        self
    }
}

impl Moorline {
    /// Has the agent of this name do the rest of an unsettled task, and of its sub-agents. The conversation and the files
    /// go with it. The task keeps its bounds, check and guards; the agent's own settings can only add to its guards.
    ///
    /// This only gives the order. The task moves at the next wait, or between two calls if it is being driven.
    ///
    /// For a flow, the agent takes over from the one that last paused it, in every step that is running or still to come.
    ///
    /// # Errors
    /// If there is no such agent, it cannot do what the task asks, or the task has settled.
    pub async fn move_to_agent(&self, task: TaskId, name: &str) -> Result<(), Error> {
        match self.engine().task(task).await?.flow {
            Some(_) => self.move_flow(task, name).await,
            None => {
                self.move_tree(task, |view| {
                    self.options_after_move(view, self.table_of(name, &view.workspace)?)
                })
                .await
            }
        }
    }

    /// The options of a task once it has the agent of this table.
    pub(crate) fn options_after_move(
        &self,
        view: &TaskView,
        table: Settings,
    ) -> Result<TaskOptions, Error> {
        match self.moved_to(&TaskSettings::of(&view.options)?, table, &view.workspace)? {
            (moved, None) => moved.to_options(),
            (_, Some(missing)) => Err(Error::Provider(missing)),
        }
    }

    /// Moves a task and its sub-agents, each to the options that `options_for` gives it.
    pub(crate) async fn move_tree(
        &self,
        task: TaskId,
        options_for: impl Fn(&TaskView) -> Result<TaskOptions, Error>,
    ) -> Result<(), Error> {
        let (mut waiting, mut orders) = (vec![task], Vec::new());
        while let Some(id) = waiting.pop() {
            let view = match self.engine().inspect(id).await {
                Err(error) if id != task && error.is_not_found() => continue,
                view => view?,
            };
            let is_over = view.settlement.is_some() || view.task.flow.is_some();
            if (id != task && is_over) || orders.iter().any(|(earlier, _)| *earlier == id) {
                continue;
            }
            orders.push((id, options_for(&view)?));
            waiting.extend(view.children);
        }
        // The children first, so that a parent which is being driven does not rejoin one on the old agent.
        for (id, agent) in orders.into_iter().rev() {
            match self.engine().move_to_agent(id, agent).await {
                Err(EngineError::Store(StoreError::Closed(_))) if id != task => {}
                ordered => ordered?,
            }
        }
        Ok(())
    }

    /// Gives the flags and the user's settings, with the table of the agent that either names in its place: it ranks
    /// with whichever has named it.
    pub(crate) fn with_named_agent(
        &self,
        flags: Settings,
        may_use_default: bool,
        workspace: &Path,
    ) -> Result<(Settings, Settings), Error> {
        let mut user = Settings { agents: Default::default(), ..self.user_settings().clone() };
        let default = user.agent.take().filter(|_| may_use_default);
        if let Some(name) = &flags.agent {
            let table = self.table_of(name, workspace)?;
            let user = user.under(&table);
            return Ok((flags.or(table)?, user));
        }
        let Some(name) = default else { return Ok((flags, user)) };
        let mut table = self.table_of(&name, workspace)?;
        if flags.backend.is_some() && flags.backend != table.backend.or(user.backend) {
            table.forget_agent();
        }
        let user = user.under(&table);
        Ok((flags, table.or(user)?))
    }

    pub(crate) fn table_of(&self, name: &str, workspace: &Path) -> Result<Settings, Error> {
        let agents = &self.user_settings().agents;
        let Some(table) = agents.get(name) else {
            let known = match Vec::from_iter(agents.keys().map(String::as_str).take(MAX_LISTED))
                .join(", ")
            {
                none if none.is_empty() => {
                    "an agent is a table `[agents.NAME]` in the user's config.toml".into()
                }
                names if agents.len() > MAX_LISTED => format!("there are: {names} and more"),
                names => format!("there are: {names}"),
            };
            return Err(Error::Invalid(format!("there is no agent `{name}`; {known}")));
        };
        if table.agent.is_some() || !table.agents.is_empty() || table.max_depth.is_some() {
            return Err(Error::Invalid(format!(
                "the agent `{name}` cannot set `agent`, `agents` or `max-depth`"
            )));
        }
        Ok(Settings { agent: Some(name.into()), ..table.clone().hiding_in(workspace) })
    }

    /// As [`table_of`](Self::table_of), and a backend's name stands for that backend where no table has it. It stays at
    /// the endpoint of the `present` agent if a flag chose that, or if the key in use is for that endpoint alone.
    pub(crate) fn table_or_backend(&self, name: &str, present: &Agent) -> Result<Settings, Error> {
        let backend = name.parse().ok().filter(|_| !self.user_settings().agents.contains_key(name));
        if backend.is_none() {
            return self.table_of(name, present.workspace());
        }
        let TaskSettings { settings, base_url_yields, .. } = TaskSettings::of(present.options())?;
        let stays = !base_url_yields || self.environment().get("MOORLINE_API_KEY").is_some();
        Ok(Settings {
            backend,
            base_url: settings.base_url.filter(|_| stays),
            ..Settings::default()
        })
    }

    /// Settles each fallback now, so that a mistake shows at the spawn, and the task needs no configuration later.
    pub(crate) fn pin_fallbacks(
        &self,
        task: &mut TaskSettings,
        workspace: &Path,
    ) -> Result<(), Error> {
        if task.settings.fallback.len() > MAX_FALLBACKS {
            return Err(Error::Invalid(format!(
                "a task can have at most {MAX_FALLBACKS} fallbacks"
            )));
        }
        for name in task.settings.fallback.clone() {
            let is_had = |agent: &Option<String>| agent.as_ref() == Some(&name);
            if is_had(&task.settings.agent) || task.fallbacks.iter().any(|it| is_had(&it.agent)) {
                continue;
            }
            let about = |error: &dyn std::fmt::Display| format!("the fallback `{name}`: {error}");
            let (moved, missing) = self
                .moved(task, &name, workspace)
                .map_err(|error| Error::Invalid(about(&error)))?;
            task.notices.extend(missing.map(|missing| about(&missing)));
            task.fallbacks.push(moved.to_options()?);
        }
        Ok(())
    }

    /// A task's settings with another agent, and the error if this process has no provider or key for that.
    fn moved(
        &self,
        task: &TaskSettings,
        name: &str,
        workspace: &Path,
    ) -> Result<(TaskSettings, Option<crate::http::SelectError>), Error> {
        self.moved_to(task, self.table_of(name, workspace)?, workspace)
    }

    pub(crate) fn moved_to(
        &self,
        task: &TaskSettings,
        mut table: Settings,
        workspace: &Path,
    ) -> Result<(TaskSettings, Option<crate::http::SelectError>), Error> {
        let (user, mut moved) = (self.user_settings(), task.clone());
        table.backend.get_or_insert(user.backend_kind());
        let earlier_table = task.settings.agent.as_ref().and_then(|name| user.agents.get(name));
        // A table that names no provider means the one that the task was given, unless that was another table's.
        if table.names_another_provider_than(&task.settings)
            || earlier_table.is_some_and(|earlier| earlier.names_another_provider_than(user))
        {
            let (ours, configured) = (&mut moved.settings, user.clone().under(&table));
            ours.forget_agent();
            (ours.backend, ours.agent_command) = (configured.backend, configured.agent_command);
            (ours.provider, ours.base_url, ours.model) =
                (configured.provider, configured.base_url, configured.model);
            moved.base_url_yields = true;
        }
        moved.base_url_yields &= table.base_url.is_none();
        // By default the http backend's commands are sandboxed and an agent CLI is not.
        let was_sandboxed = task.settings.backend_kind() == BackendKind::Http
            && task.settings.sandbox_mode() == SandboxMode::Auto;
        if was_sandboxed
            && table.backend != Some(BackendKind::Http)
            && table.sandbox != Some(SandboxMode::Auto)
        {
            moved.settings.sandbox = Some(SandboxMode::Required);
        }
        moved.notices.extend(drop_looser_settings(&mut table, &moved.settings));
        // The task has stored only the prices of its first model.
        moved.settings.prices.extend(user.prices.clone());
        moved.settings = table.or(moved.settings)?;
        (moved.needs.backend, moved.fallbacks) = (false, Vec::new());
        let missing = self.make_ready(&mut moved, workspace)?;
        Ok((moved, missing))
    }
}

/// Takes from an agent's table what would loosen a task's guards or change its bounds, and says so.
fn drop_looser_settings(table: &mut Settings, task: &Settings) -> Option<String> {
    let capability = task.capability.unwrap_or_default();
    let opens_host = |host: &mut String| task.closes_network() && !task.allow_host.contains(host);
    let dropped = [
        ("sandbox", table.sandbox.take_if(|mode| *mode < task.sandbox_mode()).is_some()),
        (
            "approve",
            table
                .approve
                .take_if(|mode| strictness(*mode) < strictness(task.approve.unwrap_or_default()))
                .is_some(),
        ),
        (
            "capability",
            table
                .capability
                .take_if(|asked| capability.is_subset_of(*asked) && *asked != capability)
                .is_some(),
        ),
        ("allow-host", table.allow_host.extract_if(.., opens_host).count() > 0),
        ("isolate", std::mem::take(&mut table.isolate) && !task.isolate),
        ("questions", std::mem::take(&mut table.questions) && !task.questions),
        ("output-schema", table.output_schema.take().is_some()),
        ("from", differs(&mut table.from, &task.from)),
        ("check", differs(&mut table.check, &task.check)),
        ("attempts", differs(&mut table.attempts, &task.attempts)),
        ("deadline", differs(&mut table.deadline, &task.deadline)),
        ("tool-budget", differs(&mut table.tool_budget, &task.tool_budget)),
        ("token-budget", differs(&mut table.token_budget, &task.token_budget)),
        ("cost-budget", differs(&mut table.cost_budget, &task.cost_budget)),
        ("wait-for-reset", differs(&mut table.wait_for_reset, &task.wait_for_reset)),
    ];
    table.fallback.clear();
    let keys = Vec::from_iter(
        dropped.into_iter().filter_map(|(key, is_dropped)| is_dropped.then_some(key)),
    );
    let name = table.agent.as_deref().unwrap_or_default();
    (!keys.is_empty()).then(|| {
        format!(
            "the task keeps its own `{}`, and not that of the agent `{name}`",
            keys.join("`, `")
        )
    })
}

fn differs<T: PartialEq>(agents: &mut Option<T>, tasks: &Option<T>) -> bool {
    agents.take().is_some_and(|value| Some(value) != *tasks)
}

impl Moorline {
    /// The one command that moves a paused task on.
    pub(crate) async fn how_to_move(&self, pause: &Pause, task: &Task) -> Option<String> {
        let flow = task.parent.filter(|_| task.step.is_some());
        let replaced = match flow {
            Some(flow) => self.moves_of(flow).await.ok()?,
            None => Default::default(),
        };
        let has_failed = |name: &&String| {
            replaced.contains_key(*name)
                || [&task.options]
                    .into_iter()
                    .chain(&task.options.fallbacks)
                    .any(|it| it.agent.as_ref() == Some(name))
        };
        let settings = TaskSettings::of(&task.options).ok()?;
        let model_of = |TaskSettings { settings: it, .. }: &TaskSettings| {
            (
                it.backend,
                it.provider,
                it.base_url.clone(),
                it.model.clone(),
                it.agent_command.clone(),
            )
        };
        let others = self.user_settings().agents.keys().filter(|name| !has_failed(name));
        let ready = others.filter_map(|name| match self.moved(&settings, name, &task.workspace) {
            Ok((moved, None)) => Some((name, model_of(&moved))),
            _ => None,
        });
        // The same model comes last: it is likely at the same limit, unless that agent has a key of its own.
        let other =
            ready.min_by_key(|(_, model)| *model == model_of(&settings)).map(|(name, _)| name);
        let (id, quoted) =
            (flow.unwrap_or(task.id), other.and_then(|name| shlex::try_quote(name).ok()));
        Some(match (quoted, self.config.additions.is_like_the_command) {
            (None, _) if pause.code != PauseCode::Quota => return None,
            (Some(name), true) => {
                format!("To go on with another agent, run `moorline wait {id} --agent {name}`.")
            }
            (None, true) => format!(
                "To go on with another agent, describe it as `[agents.NAME]` in config.toml and run `moorline wait {id} --agent NAME`."
            ),
            (name, false) => format!(
                "To go on with another agent, run `moorline wait {id} --agent {}` or call `Moorline::move_to_agent`, and then run this program again.",
                name.as_deref().unwrap_or("NAME")
            ),
        })
    }
}
