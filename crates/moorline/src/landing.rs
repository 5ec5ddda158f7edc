//! Lands an isolated task's changes: with a check first, and with its agent's help where they do not fit.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_checkout::{Checkout, CheckoutError, LandOptions, Landed, Plan};
use moorline_engine::{Ending, Outcome, Task, TaskRequest, WaitOptions};
use moorline_store::TaskId;
use moorline_workspace::SandboxMode;

use crate::{
    Error, Moorline,
    blocking::blocking,
    discarded_work::may_have_discarded_work,
    isolation::{owns_its_changes, work_passed_over},
    shell::CommandFolder,
    stack::existing_folder,
    task_settings::TaskSettings,
};

/// How often the agent is asked to mend what keeps its changes from landing.
const MAX_RESOLVERS: usize = 3;
/// How often a landing starts again because the destination has changed under it.
const MAX_MERGES: usize = 8;
/// Ends the name of a flow's step for the task that resolves its changes.
pub(crate) const RESOLVING: &str = " (resolving)";
const MAX_SUBJECT: usize = 72;
const MAX_PATHS_TOLD: usize = 50;

/// What to land, and how.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LandRequest {
    paths: Vec<PathBuf>,
    branch: Option<String>,
    message: Option<String>,
    folder: Option<PathBuf>,
    check: Option<String>,
    resolve: bool,
    dry_run: bool,
    /// The task whose agent made the changes, if another has worked in their folder since.
    pub(crate) author: Option<TaskId>,
}

impl LandRequest {
    /// All of a task's changes, into its workspace's files.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes only these paths and all below them. They are relative to the task's folder.
    pub fn paths(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.paths.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Makes one commit on this branch instead.
    pub fn branch(self, name: impl Into<String>) -> Self {
        Self { branch: Some(name.into()), ..self }
    }

    /// Sets that commit's message. By default it is the start of the task's prompt.
    pub fn message(self, text: impl Into<String>) -> Self {
        Self { message: Some(text.into()), ..self }
    }

    /// Lands in this copy of the workspace instead.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// First runs a shell command on exactly the merged files, in the task's sandbox and after its set-up command.
    pub fn check(self, command: impl Into<String>) -> Self {
        Self { check: Some(command.into()), ..self }
    }

    /// Gives a conflict or a failed check to the task's agent, as a task that continues it, up to three times.
    pub fn resolve(self, resolve: bool) -> Self {
        Self { resolve, ..self }
    }

    /// Only says what would change. A check still runs, and no agent does.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }
}

/// What [`Moorline::land`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LandReport {
    /// What changed at the destination.
    pub landed: Landed,
    /// The last task that mended the changes, if one had to.
    pub resolved_by: Option<TaskId>,
}

/// What keeps a plan from landing.
enum Obstacle {
    Conflicts(Vec<PathBuf>),
    Check { command: String, output: String },
}

impl Obstacle {
    fn prompt(&self) -> String {
        let merged = "Your changes are about to land, and your folder now holds them merged with what others have changed since you began. Your git knows nothing of this merge, so do not stash, reset or check out: that would drop their work.";
        match self {
            Self::Conflicts(paths) => format!(
                "{merged} These files conflict:\n\n{}\n\nA text file has both sides between <<<<<<< and >>>>>>> markers. For \
                 any other, the file is the others' version, and yours lies under the same path in {}/. Resolve each so that \
                 the intent of both sides is kept, and leave no marker and nothing in that folder.",
                names(paths, "\n"),
                Plan::CONFLICTS
            ),
            Self::Check { command, output } => {
                format!("{merged} This check fails there; make it pass:\n\n$ {command}\n{output}")
            }
        }
    }

    fn into_error(self) -> Error {
        match self {
            Self::Conflicts(paths) => CheckoutError::Conflicts(paths).into(),
            Self::Check { output, .. } => Error::Check { output },
        }
    }
}

/// The first of these paths, for a model.
pub(crate) fn names(paths: &[impl AsRef<Path>], between: &str) -> String {
    let mut names: Vec<_> =
        paths.iter().take(MAX_PATHS_TOLD).map(|it| it.as_ref().display().to_string()).collect();
    names.extend(
        (paths.len() > MAX_PATHS_TOLD)
            .then(|| format!("and {} more", paths.len() - MAX_PATHS_TOLD)),
    );
    names.join(between)
}

/// The id of the task that is to mend the changes of this one.
pub(crate) fn resolver_for(task: TaskId) -> TaskId {
    TaskId::derived(task.workspace(), &[task.to_string().as_bytes(), b"resolve"])
}

fn commit_message(task: &Task) -> String {
    let first_line =
        task.prompt.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or("Land a task");
    let mut subject: String =
        first_line.chars().filter(|c| !c.is_control()).take(MAX_SUBJECT).collect();
    subject.truncate(subject.trim_end().len());
    format!("{subject}\n\nMoorline-Task: {}\n", task.id)
}

impl Moorline {
    /// Merges the changes of an isolated task that has settled into its workspace, or a child's into the folder of its
    /// parent while that has not. Landing the same changes again does nothing. It may be killed at any moment.
    ///
    /// # Errors
    /// [`CheckoutError::Conflicts`] and [`Error::Check`] leave the destination as it was.
    pub async fn land(&self, task: TaskId, request: &LandRequest) -> Result<LandReport, Error> {
        let drive = async |resolver| Ok(self.engine().wait(resolver, WaitOptions::new()).await?);
        self.land_driving(task, request, drive).await
    }

    /// As [`land`](Self::land), with the caller's own way to wait for a task that [resolves](LandRequest::resolve).
    ///
    /// # Errors
    /// Those of [`land`](Self::land), and those of `drive`.
    pub async fn land_driving<E: From<Error>>(
        &self,
        task: TaskId,
        request: &LandRequest,
        drive: impl AsyncFn(TaskId) -> Result<Outcome, E>,
    ) -> Result<LandReport, E> {
        self.land_with(task, request, |resolver| drive(resolver)).await
    }

    /// The body of [`land_driving`](Self::land_driving). It takes a plain closure, since the compiler cannot tell that
    /// the future of an async one is `Send`.
    pub(crate) async fn land_with<E: From<Error>, F: Future<Output = Result<Outcome, E>>>(
        &self,
        task: TaskId,
        request: &LandRequest,
        drive: impl Fn(TaskId) -> F,
    ) -> Result<LandReport, E> {
        let (asked, checkout) = self.settled_checkout(task, request).await?;
        let parent_stay = self.provisioner.enter_parents_folder(self.engine(), &asked).await?;
        let mut options = LandOptions::new().paths(&request.paths).dry_run(request.dry_run);
        options =
            options.message(request.message.clone().unwrap_or_else(|| commit_message(&asked)));
        if let Some(branch) = &request.branch {
            options = options.branch(branch);
        }
        let folder = request.folder.as_deref().or(parent_stay.as_ref().map(|stay| stay.folder()));
        if let Some(folder) = folder {
            options = options.into_folder(folder);
        }
        if folder.is_none() && checkout.project().starts_with(self.data_dir()) {
            existing_folder(&asked.workspace)?;
        }

        let (resolves, mut resolvers, mut merges) = (request.resolve && !request.dry_run, 0, 0);
        loop {
            let current = self.resolver_of(&checkout, task).await?;
            if self.engine().settlement(current.id).await.map_err(Error::from)?.is_none() {
                if !resolves {
                    return Err(Error::Unsettled(current.id).into());
                }
                require_success(current.id, drive(current.id).await?)?;
            }
            let options = options
                .clone()
                .after_cleaning(may_have_discarded_work(self.engine(), &current).await?);
            let same = checkout.clone();
            let plan = Arc::new(blocking(move || same.plan(&task.to_string(), &options)).await?);
            let author = request.author.filter(|_| current.id == task).unwrap_or(current.id);
            let obstacle = self.obstacle(&plan, author, request).await?;
            let plan = Arc::into_inner(plan).ok_or(Error::Running(task))?;
            match obstacle {
                Some(obstacle) if resolves && resolvers < MAX_RESOLVERS => {
                    resolvers += 1;
                    self.hand_back(plan, &current, author, &obstacle).await?;
                }
                Some(obstacle) => return Err(obstacle.into_error().into()),
                None => match blocking(move || plan.commit()).await {
                    Err(Error::Checkout(CheckoutError::Stale)) if merges < MAX_MERGES => {
                        merges += 1
                    }
                    landed => {
                        let mut landed = landed?;
                        if !landed.paths.is_empty() {
                            landed.notices.extend(work_passed_over(&checkout, &asked).await?);
                        }
                        return Ok(self.report(landed, task, &current, request).await?);
                    }
                },
            }
        }
    }

    /// Takes back the last landing of a task's changes, so that they can land again.
    ///
    /// # Errors
    /// If the task has no landing to undo, or the landed files have been changed since; nothing is touched then.
    pub async fn undo_landing(&self, task: TaskId, dry_run: bool) -> Result<Landed, Error> {
        let (_, checkout) = self.settled_checkout(task, &LandRequest::new()).await?;
        blocking(move || checkout.undo(&task.to_string(), dry_run)).await
    }

    pub(crate) async fn settled_checkout(
        &self,
        id: TaskId,
        request: &LandRequest,
    ) -> Result<(Task, Checkout), Error> {
        let (engine, task) = (self.engine(), self.engine().task(id).await?);
        if !owns_its_changes(&task) {
            return Err(Error::NotIsolated(id));
        }
        if engine.settlement(id).await?.is_none() {
            let is_running = engine.store().is_attached(id).await?;
            return Err(if is_running { Error::Running(id) } else { Error::Unsettled(id) });
        }
        let project = request.folder.as_ref().unwrap_or(&task.workspace);
        let found = self.provisioner.checkout(engine, &task, project).await?;
        found.map(|(checkout, _)| (task, checkout)).ok_or(Error::NotIsolated(id))
    }

    pub(crate) async fn resolver_of(
        &self,
        checkout: &Checkout,
        task: TaskId,
    ) -> Result<Task, Error> {
        let checkout = checkout.clone();
        let name = blocking(move || checkout.resolver_of(&task.to_string())).await?;
        Ok(self.engine().task(name.parse().unwrap_or(task)).await?)
    }

    async fn obstacle(
        &self,
        plan: &Arc<Plan>,
        id: TaskId,
        request: &LandRequest,
    ) -> Result<Option<Obstacle>, Error> {
        let conflicts = plan.conflicts();
        if !conflicts.is_empty() {
            return Ok(Some(Obstacle::Conflicts(conflicts)));
        }
        let Some(command) = request.check.clone().filter(|_| !plan.is_empty()) else {
            return Ok(None);
        };
        let (plan, checkouts) = (Arc::clone(plan), self.checkouts().clone());
        let (trial, ports) =
            blocking(move || Ok::<_, Error>((plan.trial()?, checkouts.ports(&id.to_string())?)))
                .await?;
        let place = CommandFolder::private(trial.stay(), &ports);
        let checking = async {
            let settings = TaskSettings::of(&self.engine().task(id).await?.options)?
                .settings
                .with_required_sandbox();
            for command in settings.setup.iter().chain([&command]) {
                let output = self
                    .provisioner
                    .run_command(&place, &settings, &format!("{id} check"), command)
                    .await?;
                if output.is_error {
                    return Ok(Some(Obstacle::Check {
                        command: command.clone(),
                        output: output.text,
                    }));
                }
            }
            Ok(None)
        };
        let obstacle = checking.await;
        tokio::task::spawn_blocking(move || drop(trial)).await?;
        obstacle
    }

    /// Spawns the task that is to mend `obstacle`, and gives it the merged files. The task is recorded first, so that
    /// the checkout never names one that does not exist.
    async fn hand_back(
        &self,
        plan: Plan,
        task: &Task,
        author: TaskId,
        obstacle: &Obstacle,
    ) -> Result<(), Error> {
        let author = self.engine().inspect(author).await?;
        let mut settings = TaskSettings::of(&author.options)?;
        (settings.settings.isolate, settings.settings.from) = (false, None);
        (settings.output_schema, settings.notices) = (None, Vec::new());
        let id = resolver_for(task.id);
        let mut request =
            TaskRequest::new(&task.workspace, obstacle.prompt()).options(settings.to_options()?);
        if author.task.id != task.id {
            request = request.in_conversation_of(Some(author.task.id));
        }
        // It shares the budget of a flow that is still running, and stops with it.
        if let Some((flow, step)) = author.task.parent.zip(author.task.step)
            && self.engine().settlement(flow).await.is_ok_and(|settled| settled.is_none())
        {
            request =
                request.for_step(flow, format!("{}{RESOLVING}", step.trim_end_matches(RESOLVING)));
        }
        self.engine().spawn(request.continuing(task.id).with_id(id)).await?;
        let handed = blocking(move || plan.hand_back(&id.to_string())).await;
        if let Err(Error::Checkout(CheckoutError::Refused(_))) = handed {
            self.engine().store().delete(id).await?;
        }
        handed.map(drop)
    }

    async fn report(
        &self,
        mut landed: Landed,
        asked: TaskId,
        task: &Task,
        request: &LandRequest,
    ) -> Result<LandReport, Error> {
        let state = self.engine().settlement(task.id).await?.map(|settlement| settlement.state);
        if let Some(state) =
            state.filter(|state| *state != Ending::Succeeded && !landed.paths.is_empty())
        {
            landed
                .notices
                .push(format!("task {} ended as {state}, so its work may be unfinished", task.id));
        }
        if request.check.is_some()
            && TaskSettings::of(&task.options)?.settings.sandbox_mode() == SandboxMode::Off
        {
            landed.notices.push("the check ran with no sandbox, as the task did".into());
        }
        Ok(LandReport { landed, resolved_by: (task.id != asked).then_some(task.id) })
    }
}

pub(crate) fn require_success(task: TaskId, outcome: Outcome) -> Result<(), Error> {
    let again = "`moorline land --resolve` goes on with it";
    let why = match outcome {
        Outcome::Settled(settlement) if settlement.state == Ending::Succeeded => return Ok(()),
        Outcome::Settled(end) => {
            format!("it ended as {}: {}", end.state, end.error.unwrap_or_default())
        }
        Outcome::Paused(pause) => format!("it has paused: {pause}; once that is mended, {again}"),
        _ => format!("it has not finished; {again}"),
    };
    Err(Error::Unresolved { task, why })
}
