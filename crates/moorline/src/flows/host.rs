//! What a flow's steps do here: spawn a named agent, run a command, land.

use std::time::Duration;

use moorline_backend::async_trait;
use moorline_checkout::CheckoutError;
use moorline_engine::{Ending, FlowSite, Outcome, Pause, PauseCode};
use moorline_flow::{Ask, Changes, Host, Landed, Landing, Obstacle, Output};
use moorline_store::TaskId;

use crate::{
    Agent, Error, LandRequest, Moorline, Settings,
    agent::{check_and_load, check_hidden},
    blocking::blocking,
    isolation::PrivateFolder,
    provision::provider_pause,
    shell::{CommandFolder, Shell},
    stored_files::{self, FolderOwner, StoredFiles},
    task_settings::TaskSettings,
};

pub(super) struct FlowHost(pub(super) Moorline);

#[async_trait]
impl Host for FlowHost {
    async fn spawn(&self, site: &FlowSite, ask: &Ask) -> Result<(), Pause> {
        let (moorline, place, asked) = (self.0.clone(), site.clone(), ask.clone());
        let agent = blocking(move || agent_for(&moorline, &place, &asked)).await.map_err(pause)?;
        if agent.options().fallbacks.is_empty() {
            agent.require_provider().map_err(provider_pause)?;
        }
        let mut options = agent.options().clone();
        options.isolate = ask.isolate;
        options.from.take_if(|_| !ask.isolate);
        self.0.spawn_from(ask.request(options), Some(site.folder())).await.map(drop).map_err(pause)
    }

    async fn before_wait(&self, site: &FlowSite, child: TaskId) -> Result<(), Pause> {
        self.0.apply_moves(site.task().id, child).await.map_err(pause)
    }

    async fn shell(
        &self,
        site: &FlowSite,
        beside: Option<TaskId>,
    ) -> Result<Box<dyn moorline_flow::Shell>, Pause> {
        Ok(Box::new(self.open_shell(site, beside).await.map_err(pause)?))
    }

    async fn land(
        &self,
        site: &FlowSite,
        changes: Changes,
        landing: &Landing,
    ) -> Result<Result<Landed, Obstacle>, Pause> {
        Ok(match self.try_landing(site, changes, landing).await {
            Ok(landed) => Ok(landed),
            Err(Error::Checkout(CheckoutError::Conflicts(paths))) => {
                Err(Obstacle::Conflicts(paths))
            }
            Err(Error::Check { output }) => Err(Obstacle::Check(output)),
            Err(
                error @ (Error::Unresolved { .. } | Error::Checkout(CheckoutError::Refused(_))),
            ) => Err(Obstacle::Refused(error.to_string())),
            Err(error) => return Err(pause(error)),
        })
    }

    async fn last_resolver(&self, site: &FlowSite, task: TaskId) -> Result<TaskId, Pause> {
        let finding = async {
            let (_, checkout) = self.0.settled_checkout(task, &land_request(site)).await?;
            Ok(self.0.resolver_of(&checkout, task).await?.id)
        };
        finding.await.map_err(pause)
    }
}

/// The agent that a flow's step asks for, with the step's own limits. Blocks.
fn agent_for(moorline: &Moorline, site: &FlowSite, ask: &Ask) -> Result<Agent, Error> {
    let table = moorline.table_of(&ask.agent, site.folder())?;
    if table.isolate && !ask.is_private {
        let name = &ask.agent;
        return Err(Error::Invalid(format!(
            "the agent `{name}` is set to isolate, so the flow must ask for it `isolated`"
        )));
    }
    let (check, attempts) = ask.check.clone().unzip();
    let no_attempts = || Error::Invalid("a check needs at least one attempt".into());
    let flags = Settings {
        agent: Some(ask.agent.clone()),
        isolate: ask.is_private,
        capability: ask.capability,
        check,
        attempts: attempts.map(|count| count.try_into().map_err(|_| no_attempts())).transpose()?,
        // The flow's budget covers its children anyway. Repeating it here refuses an agent whose cost cannot be counted.
        cost_budget: table.cost_budget.or(site.task().options.cost_budget),
        ..Settings::default()
    };
    moorline.agent(site.folder(), flags)
}

fn land_request(site: &FlowSite) -> LandRequest {
    let has_moved = site.folder() != site.task().workspace;
    if has_moved { LandRequest::new().folder(site.folder()) } else { LandRequest::new() }
}

impl FlowHost {
    async fn open_shell(
        &self,
        site: &FlowSite,
        beside: Option<TaskId>,
    ) -> Result<FlowShell, Error> {
        let (moorline, engine) = (&self.0, site.engine());
        let (settings, private_folder) = match beside {
            Some(id) => {
                let task = engine.task(id).await?;
                let private_folder =
                    moorline.provisioner.enter(engine, &task, site.folder()).await?;
                let (private_folder, brought) = private_folder.ok_or(Error::NotIsolated(id))?;
                let settings = TaskSettings::of(&task.options)?.settings;
                moorline
                    .provisioner
                    .set_up_if_due(
                        id,
                        site.folder(),
                        Some(&private_folder),
                        &settings,
                        brought.changed_files,
                    )
                    .await?;
                (settings, Some((id, private_folder)))
            }
            None => {
                let (moorline, folder) = (moorline.clone(), site.folder().to_owned());
                let configured = move || {
                    let (settings, _) =
                        moorline.with_project_files(moorline.user_settings().clone(), &folder)?;
                    let mut task = TaskSettings { settings, ..TaskSettings::default() };
                    check_and_load(&mut task)?;
                    check_hidden(&mut task.settings, &folder).map(|()| task.settings)
                };
                (blocking(configured).await?, None)
            }
        };
        let place = CommandFolder::of(
            private_folder.as_ref().map(|(_, private_folder)| private_folder),
            site.folder(),
        );
        let purpose = format!("{} command", site.task().id);
        let shell = moorline
            .provisioner
            .open_shell(&place, &settings.with_required_sandbox(), &purpose)
            .await?;
        Ok(FlowShell { shell, moorline: moorline.clone(), private_folder })
    }

    async fn try_landing(
        &self,
        site: &FlowSite,
        changes: Changes,
        landing: &Landing,
    ) -> Result<Landed, Error> {
        let (moorline, Changes { task, author, may_have_landed, .. }) = (&self.0, changes);
        if landing.branch.is_some()
            && matches!(moorline.config.owner_of(site.folder()), FolderOwner::Task)
        {
            let why = "on a worker a flow can land only in its files: a commit would not leave this machine";
            return Err(CheckoutError::Refused(why.into()).into());
        }
        let mut request = land_request(site).resolve(landing.resolve);
        if let Some(check) = &landing.check {
            request = request.check(check);
        }
        if let Some(branch) = &landing.branch {
            request = request.branch(branch);
        }
        if let Some(message) = &landing.message {
            request = request.message(message);
        }
        request.author = Some(author);

        // If a crash came after the resolver had failed, report that failure and do not start another.
        let (_, checkout) = moorline.settled_checkout(task, &request).await?;
        let resolver = moorline.resolver_of(&checkout, task).await?.id;
        let ended = site.engine().settlement(resolver).await?;
        if let Some(end) = ended.filter(|end| resolver != task && end.state != Ending::Succeeded) {
            crate::landing::require_success(resolver, Outcome::Settled(end))?;
        }

        let drive = |resolver| async move {
            moorline.apply_moves(site.task().id, resolver).await?;
            Ok::<_, Error>(Outcome::Settled(site.wait_for_child(resolver).await??))
        };
        let report = moorline.land_with(task, &request, drive).await?;
        let mut landed = Landed::default();
        landed.paths = report.landed.paths.into_iter().map(|it| it.path).collect();
        if landed.paths.is_empty() && may_have_landed {
            let last = report.resolved_by.unwrap_or(task).to_string();
            landed.paths = blocking(move || checkout.changed_paths(&last)).await?;
        }
        (landed.commit, landed.resolved_by) = (report.landed.commit, report.resolved_by);
        landed.notices = [report.landed.warnings, report.landed.notices].concat();
        Ok(landed)
    }
}

struct FlowShell {
    shell: Shell,
    moorline: Moorline,
    /// For a private folder, with the task whose changes there it adds to.
    private_folder: Option<(TaskId, PrivateFolder)>,
}

#[async_trait]
impl moorline_flow::Shell for FlowShell {
    async fn run(&mut self, line: &str, timeout: Duration) -> Output {
        let output = self.shell.run(line, timeout).await;
        let exit_code = if output.is_error { output.exit_code } else { Some(0) };
        // The shell tool writes `[no output]` for a model's sake; a program wants the empty text.
        Output::new(
            exit_code,
            if output.text == "[no output]" { String::new() } else { output.text },
        )
    }

    async fn close(self: Box<Self>) -> Result<(), Pause> {
        let Self { shell, moorline, private_folder } = *self;
        shell.close().await;
        let Some((task, private_folder)) = private_folder else { return Ok(()) };
        if moorline.shares_store() {
            let (engine, folder) = (moorline.engine(), private_folder.stay.folder());
            let view = engine.inspect(task).await?;
            let stored_files = StoredFiles::of(engine, moorline.checkpoints(), &view, folder).await;
            stored_files.map_err(pause)?.save_after_settling().await.map_err(pause)?;
        }
        private_folder.save().await;
        Ok(())
    }
}

fn pause(error: Error) -> Pause {
    match error {
        Error::Unsaved(pause) => pause,
        Error::Invalid(_)
        | Error::Checkout(CheckoutError::Invalid(_))
        | Error::Engine(
            moorline_engine::EngineError::EmptyPrompt
            | moorline_engine::EngineError::TooLarge { .. },
        ) => Pause::new(PauseCode::Program, error),
        Error::Provider(_) => provider_pause(error),
        error => stored_files::pause(error),
    }
}
