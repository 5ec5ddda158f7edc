//! Asking agents. Each question is a child task, whose handle follows from the step's name.

use std::{fmt, sync::Arc};

use moorline_backend::Capability;
use moorline_engine::{Pause, PauseCode};
use moorline_store::TaskId;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    Answer, Ask, Changes, Command, Flow, Landed, Landing, Output, StepError,
    answer::{AnswerSchema, outline},
    command,
    step::{Begun, FlowFolder, Step, StepResult, describe},
};

/// How often an agent is told that its answer is not of the type.
const MAX_REPAIRS: u32 = 2;

/// One conversation with a named agent, from [`Flow::agent`]. Its steps are named in that flow's scope.
#[must_use]
pub struct Conversation {
    flow: Flow,
    agent: String,
    capability: Option<Capability>,
    check: Option<(String, u32)>,
    /// `None` for the flow's own.
    folder: Option<Arc<PrivateFolder>>,
    /// The task of its latest question.
    last: Option<TaskId>,
}

#[derive(Default)]
struct PrivateFolder {
    /// The task whose files it starts as. With none, it starts as the flow's folder.
    forked_from: Option<TaskId>,
    /// The task that last worked in it, and the number of the record that says so.
    latest: Mutex<Option<(u64, TaskId)>>,
    /// Held by the step that is working in it.
    in_use: tokio::sync::Mutex<()>,
}

impl PrivateFolder {
    fn latest(&self) -> Option<TaskId> {
        self.latest.lock().map(|(_, task)| task)
    }

    /// Notes that `task` has worked here. The record's number decides which is the latest, since branches are replayed
    /// in any order.
    fn note(&self, seq: u64, task: TaskId) {
        let mut latest = self.latest.lock();
        *latest = (*latest).max(Some((seq, task)));
    }
}

impl Conversation {
    pub(crate) fn new(flow: Flow, agent: String) -> Self {
        Self { flow, agent, capability: None, check: None, folder: None, last: None }
    }

    /// Has it work in a private copy of the flow's folder, as that is when it is next asked. Its changes stay there
    /// until they [`land`](Self::land).
    pub fn isolated(self) -> Self {
        Self { folder: self.folder.or(Some(Arc::default())), ..self }
    }

    /// Has it work in the folder of `other`, as a reviewer does. It hears nothing of what was said there.
    pub fn beside(self, other: &Self) -> Self {
        Self { folder: other.folder.clone(), ..self }
    }

    /// Lets it only read and search.
    pub fn read_only(self) -> Self {
        Self { capability: Some(Capability::ReadOnly), ..self }
    }

    /// Runs `command` on each answer, in the agent's folder and sandbox, and gives a failure back to the agent. When
    /// `attempts` answers in a row have failed, so does the question.
    pub fn checked_by(self, command: impl Into<String>, attempts: u32) -> Self {
        Self { check: Some((command.into(), attempts)), ..self }
    }

    /// Another conversation that knows all that was said so far, in a private copy of this one's files. That copy is made
    /// when it is first asked, of the files as this one's latest question and the commands after it have left them. Its
    /// steps are named in the scope of `flow`.
    pub fn fork(&self, flow: &Flow) -> Self {
        let forked_from =
            self.folder.as_ref().and_then(|folder| folder.latest().or(folder.forked_from));
        Self {
            flow: flow.clone(),
            agent: self.agent.clone(),
            capability: self.capability,
            check: self.check.clone(),
            folder: Some(Arc::new(PrivateFolder { forked_from, ..PrivateFolder::default() })),
            last: self.last,
        }
    }

    /// The task of its latest question.
    pub fn task(&self) -> Option<TaskId> {
        self.last
    }

    /// Asks the agent, which remembers the earlier questions, and waits for its answer. After a crash this rejoins the
    /// same task.
    ///
    /// # Errors
    /// [`StepError::Agent`] if the task does not succeed. The conversation can go on after that.
    pub async fn ask(&mut self, step: &str, prompt: impl AsRef<str>) -> Result<Answer, StepError> {
        self.ask_with(step, prompt.as_ref(), None).await
    }

    /// As [`ask`](Self::ask), for an answer of this type. The agent is shown its schema, doc comments included. An answer
    /// that does not fit is given back with what is wrong, twice at most.
    ///
    /// # Errors
    /// Also [`StepError::BadAnswer`].
    pub async fn ask_for<T: JsonSchema + DeserializeOwned>(
        &mut self,
        step: &str,
        prompt: impl AsRef<str>,
    ) -> Result<T, StepError> {
        let (answer_schema, mut repairs) = (AnswerSchema::of::<T>(), 0);
        let mut answer = self.ask_with(step, prompt.as_ref(), Some(&answer_schema.schema)).await;
        loop {
            let fault = match answer.and_then(|answer| answer_schema.read(&answer)) {
                Err(StepError::BadAnswer { message, .. }) if repairs < MAX_REPAIRS => message,
                result => return result,
            };
            repairs += 1;
            let prompt = format!(
                "Your answer cannot be used: {fault}\n\nDo no more work, and give it again in the form that is asked for."
            );
            answer = self
                .ask_with(
                    &format!("{step} (repair {repairs})"),
                    &prompt,
                    Some(&answer_schema.schema),
                )
                .await;
        }
    }

    /// As [`Flow::run`], in this agent's folder. What it changes in a private one lands with the agent's work.
    ///
    /// # Errors
    /// As [`Flow::run`].
    pub async fn run(&self, step: &str, command: impl Into<Command>) -> Result<Output, StepError> {
        let Some(folder) = &self.folder else { return self.flow.run(step, command).await };
        let (command, attach) = (command.into(), &*self.flow.attach);
        let step =
            match attach.begin(command.describe_in_private_folder(self.flow.full_name(step))).await
            {
                Begun::Replayed(_, result) => return result,
                Begun::Live(step) => step,
            };
        let in_use = folder.in_use.lock().await;
        let running = async {
            command::run(attach, &step, &command, Some(self.last_task_in_folder()?)).await
        };
        match running.await {
            Ok(result) => step.end(result, FlowFolder::Untouched).await,
            Err(pause) => {
                drop(in_use);
                match step.pause(pause).await {}
            }
        }
    }

    /// Merges the changes in its private folder into the flow's, or commits them on a branch, exactly once. The flow's
    /// landings go one at a time.
    ///
    /// # Errors
    /// [`StepError::Conflict`], [`StepError::Check`] and [`StepError::Refused`], all of which change nothing there.
    pub async fn land(&mut self, step: &str, landing: Landing) -> Result<Landed, StepError> {
        let attach = &*self.flow.attach;
        let start = describe(self.flow.full_name(step), "land", &json!(landing).to_string());
        // Even one that does not land may have had the agent work on the changes, so the task is recorded either way.
        let (seq, recorded): (_, StepResult<(TaskId, StepResult<Landed>)>) =
            match attach.begin(start).await {
                Begun::Replayed(seq, result) => (seq, result),
                Begun::Live(step) => {
                    let locks = (self.lock_folder().await, attach.landing.lock().await);
                    match self.land_now(&step, &landing).await {
                        Ok((task, landed)) => {
                            let shown = landed.as_ref().err().map(ToString::to_string);
                            step.end_numbered(Ok((task, landed)), shown, FlowFolder::MayHaveChanged)
                                .await
                        }
                        Err(pause) => {
                            drop(locks);
                            match step.pause(pause).await {}
                        }
                    }
                }
            };
        let (task, landed) = recorded?;
        if let Some(folder) = self.folder.as_ref().filter(|folder| folder.latest() != Some(task)) {
            folder.note(seq, task);
            self.last = Some(task);
        }
        landed
    }

    async fn land_now(
        &self,
        step: &Step<'_>,
        landing: &Landing,
    ) -> Result<(TaskId, StepResult<Landed>), Pause> {
        let (attach, mut task) = (&self.flow.attach, self.last_task_in_folder()?);
        step.start_repeatable().await;
        let changes = Changes {
            task,
            author: self.last.unwrap_or(task),
            may_have_landed: step.began_ms.is_some(),
        };
        let landed = attach.host.land(&attach.site, changes, landing).await?;
        task = attach.host.last_resolver(&attach.site, task).await?;
        Ok((task, landed.map_err(StepError::from)))
    }

    async fn lock_folder(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        Some(self.folder.as_ref()?.in_use.lock().await)
    }

    fn last_task_in_folder(&self) -> Result<TaskId, Pause> {
        let why = match &self.folder {
            Some(_) => "has no folder until it has been asked something",
            None => "works in the flow's own folder, so it has nothing to land; use `isolated`",
        };
        let task = self.folder.as_ref().and_then(|folder| folder.latest());
        task.ok_or_else(|| {
            Pause::new(PauseCode::Program, format_args!("the agent `{}` {why}", self.agent))
        })
    }

    async fn ask_with(
        &mut self,
        step: &str,
        prompt: &str,
        schema: Option<&Value>,
    ) -> StepResult<Answer> {
        let (flow, name) = (self.flow.attach.site.task(), self.flow.full_name(step));
        // With the time, since a flow that is removed and run again has the same handle, and must not find these children.
        let run = format!("{} {}", flow.id, flow.created_ms);
        let id = TaskId::derived(flow.id.workspace(), &[run.as_bytes(), b"step", name.as_bytes()]);
        let options =
            json!([self.folder.is_some(), self.capability, self.check, schema.map(outline)]);
        let mut start =
            describe(name, &format!("ask {}: {prompt}", self.agent), &options.to_string());
        start.task = Some(id);

        let (seq, answer) = match self.flow.attach.begin(start).await {
            Begun::Replayed(seq, answer) => (seq, answer),
            Begun::Live(step) => {
                let in_use = self.lock_folder().await;
                let ask = self.make_ask(id, step.name(), prompt, schema);
                match self.join_child(&step, &ask).await {
                    Ok(answer) => {
                        let folder = if ask.is_private {
                            FlowFolder::Untouched
                        } else {
                            FlowFolder::MayHaveChanged
                        };
                        let (seq, answer) = step.end_numbered(answer, None, folder).await;
                        self.note_in_folder(seq, id, &answer);
                        (seq, answer)
                    }
                    Err(pause) => {
                        drop(in_use);
                        match step.pause(pause).await {}
                    }
                }
            }
        };
        self.note_in_folder(seq, id, &answer);
        if has_task(&answer) {
            self.last = Some(id);
        }
        answer
    }

    fn note_in_folder(&self, seq: u64, task: TaskId, answer: &StepResult<Answer>) {
        if let Some(folder) = self.folder.as_ref().filter(|_| has_task(answer)) {
            folder.note(seq, task);
        }
    }

    fn make_ask(&self, id: TaskId, step: &str, prompt: &str, schema: Option<&Value>) -> Ask {
        let in_folder = self.folder.as_ref().and_then(|folder| folder.latest());
        let forked_from = self.folder.as_ref().and_then(|folder| folder.forked_from);
        Ask {
            agent: self.agent.clone(),
            is_private: self.folder.is_some(),
            isolate: self.folder.is_some() && in_folder.is_none(),
            capability: self.capability,
            check: self.check.clone(),
            output_schema: schema.cloned(),
            prompt: prompt.into(),
            id,
            flow: self.flow.id(),
            step: step.into(),
            workspace: self.flow.attach.site.task().workspace.clone(),
            files_from: in_folder.or(forked_from).or(self.last),
            conversation: self.last,
        }
    }

    async fn join_child(&self, step: &Step<'_>, ask: &Ask) -> Result<StepResult<Answer>, Pause> {
        let (site, host) = (&self.flow.attach.site, &self.flow.attach.host);
        // Making a removed child again would repeat its effects.
        let is_removed = site.had_child(ask.id)
            && site.engine().task(ask.id).await.is_err_and(|it| it.is_not_found());
        // Before the step begins, so that code which names no such agent can still be corrected.
        if step.began_ms.is_none() && !is_removed {
            host.spawn(site, ask).await?;
        }
        step.start_repeatable().await;
        if !is_removed {
            host.before_wait(site, ask.id).await?;
        }
        match site.wait_for_child(ask.id).await {
            Ok(settled) => Ok(Answer::of(ask.id, settled?)),
            Err(error) if error.is_not_found() => Ok(Err(step.cut_off())),
            Err(error) => Err(error.into()),
        }
    }
}

fn has_task(answer: &StepResult<Answer>) -> bool {
    !matches!(answer, Err(StepError::CutOff { .. }))
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation")
            .field("agent", &self.agent)
            .field("last", &self.last)
            .finish_non_exhaustive()
    }
}
