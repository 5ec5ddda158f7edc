//! The handle that a flow's code is given, and its basic steps.

use std::{fmt, path::Path, sync::Arc, time::Duration};

use moorline_backend::Approval;
use moorline_store::TaskId;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Command, Conversation, Output, Result, StepError, command,
    error::with_sources,
    name,
    step::{Attach, Begun, FlowFolder, Repeat, WITHIN_STEP, describe},
};

/// What a flow's code is given. Every effect goes through one of its steps, each of which has a name of its own.
///
/// The code runs from its beginning at every attach, and a step that has a result then returns it at once. So between
/// steps, the code must decide by nothing but what steps have returned. Cloning is cheap.
#[derive(Clone)]
pub struct Flow {
    pub(crate) attach: Arc<Attach>,
    pub(crate) scope: Arc<str>,
}

impl Flow {
    /// The flow's task, for `moorline show`, `watch`, `answer` and `cancel`.
    pub fn id(&self) -> TaskId {
        self.attach.site.task().id
    }

    /// The folder that it works in. On a worker this differs from one attach to the next, so keep it out of prompts.
    pub fn folder(&self) -> &Path {
        self.attach.site.folder()
    }

    /// The input that it was spawned with.
    ///
    /// # Errors
    /// If that is of another type.
    pub fn input<T: DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        T::deserialize(
            self.attach.site.task().flow.as_ref().map_or(&Value::Null, |call| &call.input),
        )
    }

    /// The same flow, in which step names start afresh. Use it for each round of a loop.
    #[must_use]
    pub fn scope(&self, name: impl fmt::Display) -> Self {
        let scope = self.full_name(&name.to_string());
        self.attach.state.lock().replay.visit(&scope);
        Self { attach: Arc::clone(&self.attach), scope: scope.into() }
    }

    /// A new conversation with the agent of this name, in the flow's folder. Nothing runs until it is asked.
    pub fn agent(&self, name: impl Into<String>) -> Conversation {
        Conversation::new(self.clone(), name.into())
    }

    /// Runs `work` at most once, and records its result. It may not use the flow itself.
    ///
    /// # Errors
    /// [`StepError::Failed`] with the words of its error, or [`StepError::CutOff`] if its process stopped meanwhile.
    pub async fn step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T, StepError> {
        self.run_closure(name, work, Repeat::Never).await
    }

    /// As [`step`](Self::step), for work that does no harm twice. If it was cut off, it runs again.
    ///
    /// # Errors
    /// [`StepError::Failed`] with the words of its error.
    pub async fn repeatable_step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T, StepError> {
        self.run_closure(name, work, Repeat::Allowed).await
    }

    /// Runs a shell command in the flow's folder, in the sandbox, and records how it ended. A command that fails is
    /// no error: see [`Output::succeeded`].
    ///
    /// # Errors
    /// [`StepError::CutOff`] if its process stopped meanwhile, unless it is [repeatable](Command::repeatable).
    pub async fn run(&self, name: &str, command: impl Into<Command>) -> Result<Output, StepError> {
        let command = command.into();
        match self.attach.begin(command.describe(self.full_name(name))).await {
            Begun::Replayed(_, result) => result,
            Begun::Live(step) => match command::run(&self.attach, &step, &command, None).await {
                Ok(result) => step.end(result, FlowFolder::MayHaveChanged).await,
                Err(pause) => match step.pause(pause).await {},
            },
        }
    }

    /// Waits, through any number of restarts, until someone gives `moorline answer FLOW TEXT` or calls
    /// [`Engine::answer`](moorline_engine::Engine::answer). The step's full name is the call's id.
    ///
    /// # Errors
    /// [`StepError::Refused`] if they deny the call instead.
    pub async fn ask_person(&self, name: &str, question: &str) -> Result<String, StepError> {
        let start = describe(self.full_name(name), &format!("ask a person: {question}"), "");
        let mut step = match self.attach.begin(start).await {
            Begun::Replayed(_, result) => return result,
            Begun::Live(step) => step,
        };
        step.only_waits();
        step.start_repeatable().await;
        let result = match self.attach.site.ask_person(step.name(), question).await {
            Approval::Answer { text } => Ok(text),
            Approval::Deny { reason } if !reason.trim().is_empty() => {
                Err(StepError::Refused { reason })
            }
            _ => Err(StepError::Refused { reason: "the question was declined".into() }),
        };
        step.end(result, FlowFolder::Untouched).await
    }

    /// Waits this long from when the step first began, however often the flow is restarted meanwhile.
    pub async fn sleep(&self, name: &str, time: Duration) {
        let start = describe(self.full_name(name), &format!("sleep for {time:?}"), "");
        let Begun::<()>::Live(mut step) = self.attach.begin(start).await else { return };
        step.only_waits();
        step.start_repeatable().await;
        let slept_ms =
            step.began_ms.map_or(0, |began| self.attach.site.now_ms().saturating_sub(began));
        tokio::time::sleep(time.saturating_sub(Duration::from_millis(slept_ms))).await;
        let (seq, _) = step.end_numbered(Ok(()), None, FlowFolder::Untouched).await;
        tracing::trace!(seq, "a flow has woken");
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        name::join(&self.scope, name)
    }

    async fn run_closure<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T>>,
        repeat: Repeat,
    ) -> Result<T, StepError> {
        let step =
            match self.attach.begin(describe(self.full_name(name), "run a closure", "")).await {
                Begun::Replayed(_, result) => return result,
                Begun::Live(step) => step,
            };
        let result = match step.start(repeat).await {
            Ok(()) => WITHIN_STEP
                .scope(step.name().into(), work)
                .await
                .map_err(|error| StepError::Failed { message: with_sources(&error) }),
            Err(cut_off) => Err(cut_off),
        };
        step.end(result, FlowFolder::MayHaveChanged).await
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow").field("task", &self.id()).field("scope", &self.scope).finish()
    }
}
