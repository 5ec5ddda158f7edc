//! A conversation with a person: one task for each prompt, each continuing the one before.

mod changes;
pub(crate) mod conversation_tools;
mod finding;
mod kept;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::{ToolProvider, UserMessage};
use moorline_engine::Task;
use moorline_store::{TaskId, WorkspaceKey};
use parking_lot::Mutex;

pub use self::finding::ConversationSummary;
pub(crate) use self::kept::{KeptResources, OpenConversations};
use crate::{
    Agent, Error, Moorline, Settings, stack::existing_folder, task_settings::TaskSettings,
};

const REMOVED: &str =
    "this conversation's latest prompt has been removed, so it goes on without what was said there";

/// One durable conversation, as `moorline chat` and `moorline acp` have it. Cheap to clone.
///
/// Each prompt is a task, so it is waited for, steered, cancelled and resumed as any other. While the conversation is
/// open, the tasks that this process drives share one shell or agent CLI, with its background jobs. An answer that was
/// given [for always](moorline_engine::Engine::approve_always) and the cost budget go on from prompt to prompt; the
/// other bounds apply to each.
///
/// ```no_run
/// # use moorline::{Moorline, Settings, engine::WaitOptions};
/// # async fn example(moorline: Moorline) -> Result<(), moorline::Error> {
/// let conversation = moorline.converse(".".as_ref(), Settings::default()).await?;
/// for prompt in ["Start the dev server in the background.", "Does its first page load?"] {
///     let task = conversation.say(prompt.into()).await?;
///     moorline.engine().wait(task, WaitOptions::new()).await?;
/// }
/// conversation.close().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Conversation(Arc<Inner>);

struct Inner {
    moorline: Moorline,
    id: String,
    workspace: PathBuf,
    /// The task outside the conversation that its first prompt continues.
    after: Option<TaskId>,
    kept: Arc<KeptResources>,
    choices: Mutex<Choices>,
    /// The latest task that has been seen here, whose settings hold even if someone removes it.
    last_seen: Mutex<Option<Task>>,
    /// The tasks that have been rewound from here, the latest last.
    rewound: Mutex<Vec<TaskId>>,
}

/// What the next prompt goes on from.
#[derive(Default)]
struct PreviousPrompt {
    /// The newest task that is still there.
    latest: Option<TaskId>,
    /// Whether that has a private folder.
    is_private: bool,
    /// The task whose settings count, with the agent that it was moved to.
    settings_of: Option<Task>,
    /// Whether that one has been removed.
    is_removed: bool,
    spent_usd: f64,
}

/// What the user has chosen since the latest prompt. The rest comes from that prompt's task.
#[derive(Clone, Default)]
struct Choices {
    flags: Settings,
    agent: Option<String>,
}

impl Moorline {
    /// Begins a conversation. Nothing is stored before its first prompt.
    ///
    /// # Errors
    /// If the folder does not exist, or the settings cannot work.
    pub async fn converse(&self, folder: &Path, flags: Settings) -> Result<Conversation, Error> {
        let workspace = existing_folder(folder)?;
        let id = finding::new_id(WorkspaceKey::of(&workspace))?;
        self.open_conversation(id, workspace, None, flags).await
    }

    /// Opens a conversation of this folder again. What `flags` leave unset is as it was for its latest prompt.
    ///
    /// # Errors
    /// As [`converse`](Self::converse), and if the id is of no conversation in this folder.
    pub async fn resume_conversation(
        &self,
        folder: &Path,
        id: &str,
        flags: Settings,
    ) -> Result<Conversation, Error> {
        let workspace = existing_folder(folder)?;
        if finding::workspace_of(id) != Some(WorkspaceKey::of(&workspace)) {
            return Err(Error::NoConversation(id.into()));
        }
        self.open_conversation(id.into(), workspace, None, flags).await
    }

    /// Opens the conversation that `task` is a prompt of, or else begins one that continues the task.
    ///
    /// # Errors
    /// As [`converse`](Self::converse), and if the task cannot be read or is a flow.
    pub async fn converse_after(
        &self,
        task: TaskId,
        flags: Settings,
    ) -> Result<Conversation, Error> {
        let view = self.engine().inspect(task).await?;
        if let Some(id) = finding::id_of(&view.task) {
            return self.resume_conversation(&view.task.workspace, id, flags).await;
        }
        let workspace = existing_folder(&view.workspace)?;
        let id = finding::new_id(WorkspaceKey::of(&workspace))?;
        self.open_conversation(id, workspace, Some(task), flags).await
    }

    async fn open_conversation(
        &self,
        id: String,
        workspace: PathBuf,
        after: Option<TaskId>,
        flags: Settings,
    ) -> Result<Conversation, Error> {
        let conversation = Conversation(Arc::new(Inner {
            moorline: self.clone(),
            kept: self.provisioner.conversations.enter(&id),
            id,
            workspace,
            after,
            choices: Choices { flags, agent: None }.into(),
            last_seen: Mutex::default(),
            rewound: Mutex::default(),
        }));
        conversation.agent().await.map(|_| conversation)
    }
}

impl Conversation {
    /// Its id, which is also the [context](moorline_engine::Task::context) of its tasks.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// Its folder, in canonical form.
    pub fn workspace(&self) -> &Path {
        &self.0.workspace
    }

    /// The task of its latest prompt.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn latest(&self) -> Result<Option<TaskId>, Error> {
        let Inner { moorline, id, workspace, after, .. } = &*self.0;
        let head = moorline.engine().store().context_head(WorkspaceKey::of(workspace), id).await?;
        let Some(after) = after.filter(|_| head.is_none()) else { return Ok(head) };
        match moorline.engine().task(after).await {
            Err(error) if error.is_not_found() => Ok(None),
            _ => Ok(Some(after)),
        }
    }

    /// The tasks of its prompts, the oldest first, as far back as none has been removed.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn tasks(&self) -> Result<Vec<TaskId>, Error> {
        let engine = self.0.moorline.engine();
        let Some(latest) = self.latest().await? else { return Ok(Vec::new()) };
        let mut tasks = engine.predecessors(&engine.task(latest).await?).await?;
        if let Some(&oldest) = tasks.last()
            && engine.task(oldest).await.is_err()
        {
            tasks.pop();
        }
        Ok(tasks.into_iter().rev().chain([latest]).collect())
    }

    /// The task of its latest prompt, unless that has settled. A later prompt would wait for it.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn unfinished(&self) -> Result<Option<TaskId>, Error> {
        let Some(latest) = self.latest().await? else { return Ok(None) };
        Ok(self.0.moorline.engine().settlement(latest).await?.is_none().then_some(latest))
    }

    /// As [`unfinished`](Self::unfinished), for a caller that is about to drive that task. If the conversation was opened
    /// with another agent or other guards than the task has, the task is [moved](Moorline::move_to_agent) to those.
    ///
    /// # Errors
    /// If the settings cannot work, or the store fails.
    pub async fn take_up(&self) -> Result<Option<TaskId>, Error> {
        let (engine, Some(task)) = (self.0.moorline.engine(), self.unfinished().await?) else {
            return Ok(None);
        };
        let flags = self.0.choices.lock().flags.clone();
        if flags == Settings::default() {
            return Ok(Some(task));
        }
        let options = engine.inspect(task).await?.options;
        let (had, wanted) = (TaskSettings::of(&options)?.settings, self.agent().await?);
        let now = TaskSettings::of(wanted.options())?.settings;
        // These differ between prompts even if the user has changed nothing, so they are no reason to move.
        let now = Settings {
            cost_budget: had.cost_budget,
            isolate: had.isolate,
            from: had.from.clone(),
            ..now
        };
        if now != had {
            self.0.moorline.move_tree(task, |_| Ok(wanted.options().clone())).await?;
        }
        Ok(Some(task))
    }

    /// The agent that would take the next prompt.
    ///
    /// # Errors
    /// If its settings cannot work.
    pub async fn agent(&self) -> Result<Agent, Error> {
        let choices = self.0.choices.lock().clone();
        self.agent_after(&self.previous_prompt().await?, choices)
    }

    /// Records a prompt as a task, for the caller to [wait](moorline_engine::Engine::wait) for.
    ///
    /// # Errors
    /// If the prompt is empty or too large, this process has no provider or key for the agent, or the store fails.
    pub async fn say(&self, prompt: UserMessage) -> Result<TaskId, Error> {
        let Inner { moorline, id, workspace, choices, .. } = &*self.0;
        let (previous_prompt, chosen) = (self.previous_prompt().await?, choices.lock().clone());
        let PreviousPrompt { latest: previous, is_private, .. } = previous_prompt;
        let mut agent = self.agent_after(&previous_prompt, chosen)?;
        if previous_prompt.is_removed {
            agent = agent.with_notice(REMOVED.into())?;
        }
        agent.require_provider()?;
        moorline.require_fit(&agent, &prompt)?;
        if !is_private
            && !agent.options().isolate
            && let Some(notice) = moorline.shared_folder_notice(workspace).await?
        {
            agent = agent.with_notice(notice)?;
        }
        let mut request = agent.request(prompt).in_context(id);
        if let Some(previous) = previous {
            request = request.continuing(previous);
        }
        let task = moorline.spawn(request).await?;
        *self.0.last_seen.lock() = Some(moorline.engine().task(task).await?);
        *choices.lock() = Choices::default();
        if let Some(previous) = previous {
            moorline.engine().carry_answers(previous, task).await?;
        }
        Ok(task)
    }

    /// Gives its tasks and their children these tools too, on any backend, for as long as this process drives them.
    pub fn set_tools(&self, tools: Arc<dyn ToolProvider>) {
        *self.0.kept.tools.lock() = Some(tools);
    }

    /// Has another agent go on: a [named one](crate::Builder::agent), or a backend such as `claude`. As with
    /// [`Moorline::move_to_agent`], the guards and bounds stay, and an unfinished prompt moves too.
    ///
    /// # Errors
    /// If there is no such agent, this process has no key for it, or it cannot do what the settings ask.
    pub async fn use_agent(&self, name: &str) -> Result<(), Error> {
        let choices = Choices { agent: Some(name.into()), ..self.0.choices.lock().clone() };
        let present = self.agent().await?;
        self.agent_after(&self.previous_prompt().await?, choices.clone())?.require_provider()?;
        if let Some(task) = self.unfinished().await? {
            let table = self.0.moorline.table_or_backend(name, &present)?;
            let moorline = &self.0.moorline;
            moorline
                .move_tree(task, |view| moorline.options_after_move(view, table.clone()))
                .await?;
        }
        *self.0.choices.lock() = choices;
        Ok(())
    }

    /// The names of the background jobs in Moorline's own shell.
    pub fn jobs(&self) -> Vec<String> {
        self.0.kept.shell.jobs()
    }

    /// Stops the shell, the background jobs, the agent CLI and the MCP servers, and returns when they are gone. Call it
    /// once no prompt is being driven. The conversation itself stays in the store.
    pub async fn close(&self) {
        self.0.kept.close().await;
    }

    async fn previous_prompt(&self) -> Result<PreviousPrompt, Error> {
        let (engine, mut previous_prompt) = (
            self.0.moorline.engine(),
            PreviousPrompt { latest: self.latest().await?, ..PreviousPrompt::default() },
        );
        let last_seen = self.0.last_seen.lock().clone();
        if let Some(task) = last_seen
            && engine.task(task.id).await.is_err_and(|error| error.is_not_found())
        {
            (previous_prompt.settings_of, previous_prompt.is_removed) = (Some(task), true);
        }
        let Some(latest) = previous_prompt.latest else { return Ok(previous_prompt) };
        let view = engine.inspect(latest).await?;
        previous_prompt.is_private = view.task.private_folder.is_some();
        if !previous_prompt.is_removed {
            let total = view.settlement.and_then(|end| end.total_cost_usd);
            previous_prompt.spent_usd = total.or(view.cost_usd).unwrap_or_default();
            let mut task = view.task;
            task.options = view.options;
            previous_prompt.settings_of = Some(task);
            self.0.last_seen.lock().clone_from(&previous_prompt.settings_of);
        }
        Ok(previous_prompt)
    }

    fn agent_after(
        &self,
        previous_prompt: &PreviousPrompt,
        Choices { mut flags, agent }: Choices,
    ) -> Result<Agent, Error> {
        let Inner { moorline, workspace, .. } = &*self.0;
        let settled = match &previous_prompt.settings_of {
            None => moorline.agent(workspace, flags)?,
            Some(task) => {
                let left = task
                    .options
                    .cost_budget
                    .map(|budget| (budget - previous_prompt.spent_usd).max(0.0));
                flags.cost_budget = flags.cost_budget.or(left);
                match previous_prompt.is_private {
                    // It has its folder already.
                    true => (flags.isolate, flags.from) = (false, None),
                    false => flags.isolate |= task.private_folder.is_some(),
                }
                moorline.agent_after(task, workspace, flags)?
            }
        };
        let Some(name) = agent else { return Ok(settled) };
        let table = moorline.table_or_backend(&name, &settled)?;
        moorline.replace_agent(settled, &table)
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").field("id", &self.0.id).finish_non_exhaustive()
    }
}
