//! From flags and configuration files to the options that a task is stored with.

use std::path::{Path, PathBuf};

use moorline_backend::{SystemPrompt, UserMessage};
use moorline_backend_http::SelectError;
use moorline_engine::{Task, TaskOptions, TaskRequest};
use moorline_process::HostRule;

use crate::{
    BackendKind, Error, Moorline, Settings, project, stack::existing_folder, stored::Wiring,
};

const PROJECT_FILE: &str = ".moorline/config.toml";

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

    /// Fails if this process has no provider or key for the agent. Its tasks can still be spawned for another to drive.
    #[doc(hidden)]
    pub fn require_provider(&self) -> Result<(), Error> {
        self.missing_provider.clone().map_or(Ok(()), |missing| Err(missing.into()))
    }
}

impl Moorline {
    /// Settles an agent's settings: `flags`, then the environment, then the project's file, then the user's.
    pub fn agent(&self, folder: &Path, flags: Settings) -> Result<Agent, Error> {
        self.resolve(folder, flags, None)
    }

    /// As [`agent`](Self::agent), for a task that continues `previous`, whose settings come right after `flags`.
    pub fn agent_after(
        &self,
        previous: &Task,
        folder: &Path,
        flags: Settings,
    ) -> Result<Agent, Error> {
        self.resolve(folder, flags, Some(&previous.options))
    }

    fn resolve(
        &self,
        folder: &Path,
        flags: Settings,
        previous: Option<&TaskOptions>,
    ) -> Result<Agent, Error> {
        let workspace = existing_folder(folder)?;
        let project_file = workspace.join(PROJECT_FILE);
        let mut project = moorline_config::read_toml::<Settings>(&project_file)?
            .unwrap_or_default()
            .anchored(&workspace);
        let ignored = project::restrict(&mut project, &self.user_settings, &workspace);
        let notice = |key| {
            format!(
                "{}: ignored `{key}`, which a project may not set or loosen",
                project_file.display()
            )
        };
        let notices: Vec<_> = ignored.into_iter().map(notice).collect();

        let mut base_url_yields = flags.base_url.is_none();
        let mut settings = flags;
        if let Some(options) = previous {
            let wiring = Wiring::of(options)?;
            base_url_yields &= wiring.base_url_yields;
            settings = inherit(settings, wiring.into_settings(options));
        }
        let settings = settings.or(project).or(self.user_settings.clone());

        let mut options = task_options(&settings)?;
        let mut wiring = Wiring { base_url_yields, notices: notices.clone(), ..wiring(&settings)? };
        let missing_provider = self.pin_endpoint(&mut options, &mut wiring)?;
        wiring.prices =
            options.model.as_ref().and_then(|model| settings.prices.get(model)).copied();
        if missing_provider.is_none() {
            self.backends.check(&workspace, &options, &wiring)?;
        }
        wiring.store_in(&mut options)?;
        Ok(Agent { workspace, options, notices, missing_provider })
    }

    /// Stores what the environment chose, so that a later process needs only the key.
    fn pin_endpoint(
        &self,
        options: &mut TaskOptions,
        wiring: &mut Wiring,
    ) -> Result<Option<SelectError>, Error> {
        let mut missing = None;
        if wiring.backend != BackendKind::Http {
            wiring.base_url = self.backends.agent_base_url(wiring);
        } else {
            match self.backends.endpoint(options.model.as_deref(), wiring) {
                Ok(endpoint) => {
                    wiring.provider = Some(endpoint.provider());
                    wiring.base_url = endpoint.chosen_base_url().map(str::to_owned);
                    options.model = Some(endpoint.model().to_owned());
                }
                Err(
                    error @ (SelectError::NoProvider
                    | SelectError::NoBaseUrl
                    | SelectError::NoKey { .. }),
                ) => {
                    missing = Some(error);
                }
                Err(error) => return Err(error.into()),
            }
        }
        if wiring.base_url.as_deref().is_some_and(holds_secret) {
            let advice = "the base URL holds a password or key, and would be stored with the task; set MOORLINE_API_KEY instead";
            return Err(Error::Invalid(advice.into()));
        }
        Ok(missing)
    }
}

/// A model, an address and a command mean nothing to another backend or provider.
fn inherit(flags: Settings, mut previous: Settings) -> Settings {
    let changes_backend = flags.backend.is_some() && flags.backend != previous.backend;
    if changes_backend || (flags.provider.is_some() && flags.provider != previous.provider) {
        (previous.provider, previous.base_url, previous.model) = (None, None, None);
    }
    flags.or(previous)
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

fn task_options(settings: &Settings) -> Result<TaskOptions, Error> {
    let mut options = TaskOptions::default();
    options.model = settings.model.clone();
    options.effort = settings.effort.clone();
    options.system_prompt = match (&settings.system_prompt, &settings.append_system_prompt) {
        (Some(text), Some(more)) => Some(SystemPrompt::Replace(format!("{text}\n\n{more}"))),
        (Some(text), None) => Some(SystemPrompt::Replace(text.clone())),
        (None, more) => more.clone().map(SystemPrompt::Append),
    };
    if let Some(file) = &settings.output_schema {
        let missing =
            || Error::Invalid(format!("the output schema {} does not exist", file.display()));
        let schema = moorline_config::read_json(file)?.ok_or_else(missing)?;
        jsonschema::validator_for(&schema).map_err(|error| {
            Error::Invalid(format!("the output schema {} is not valid: {error}", file.display()))
        })?;
        options.output_schema = Some(schema);
    }
    options.approve = settings.approve.unwrap_or_default();
    options.capability = settings.capability;
    options.deadline_ms =
        settings.deadline.map(|deadline| u64::try_from(deadline.as_millis()).unwrap_or(u64::MAX));
    options.tool_budget = settings.tool_budget;
    options.token_budget = settings.token_budget;
    Ok(options)
}

fn wiring(settings: &Settings) -> Result<Wiring, Error> {
    for host in &settings.allow_host {
        host.parse::<HostRule>().map_err(|error| Error::Invalid(format!("allow-host: {error}")))?;
    }
    Ok(Wiring {
        backend: settings.backend.unwrap_or_default(),
        agent_command: settings.agent_command.clone(),
        provider: settings.provider,
        base_url: settings.base_url.clone(),
        max_retries: settings.max_retries,
        setup: settings.setup.clone(),
        no_shell: settings.no_shell,
        sandbox: settings.sandbox.unwrap_or_default(),
        allow_write: settings
            .allow_write
            .iter()
            .map(|folder| existing_folder(folder))
            .collect::<Result<_, _>>()?,
        no_network: settings.no_network,
        allow_host: settings.allow_host.clone(),
        ..Wiring::default()
    })
}
