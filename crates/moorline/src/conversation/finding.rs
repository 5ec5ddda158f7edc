//! Naming conversations, and finding them again. Nothing is stored for one but its tasks, whose context is its id.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use moorline_engine::Task;
use moorline_store::{ListQuery, TaskId, WorkspaceKey};

use crate::{Error, Moorline};

const PREFIX: &str = "chat-";
const PAGE: usize = 256;
/// How many of a workspace's tasks are looked through, from the newest.
const MAX_SEARCHED: usize = 16 * PAGE;
const MAX_TITLE_CHARS: usize = 120;

/// A conversation that has had a prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConversationSummary {
    /// For [`Moorline::resume_conversation`].
    pub id: String,
    /// Its folder.
    pub workspace: PathBuf,
    /// The start of its first prompt, on one line.
    pub title: String,
    /// When its latest prompt was given, in Unix milliseconds.
    pub updated_ms: u64,
    /// The task of that prompt.
    pub latest: TaskId,
}

/// An id holds its workspace's key, so that one which has had no prompt yet can be told from one of another folder.
pub(super) fn new_id(workspace: WorkspaceKey) -> Result<String, Error> {
    Ok(format!("{PREFIX}{}", TaskId::random(workspace)?).replace('/', "-"))
}

pub(super) fn workspace_of(id: &str) -> Option<WorkspaceKey> {
    let as_task: TaskId = id.strip_prefix(PREFIX)?.replacen('-', "/", 1).parse().ok()?;
    Some(as_task.workspace())
}

/// The id of the conversation that the task is a prompt of.
pub(super) fn id_of(task: &Task) -> Option<&str> {
    task.context.as_deref().filter(|context| workspace_of(context).is_some())
}

fn title_of(task: &Task) -> String {
    let words = task.prompt.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    words.skip(1).filter(|c| !c.is_control()).take(MAX_TITLE_CHARS).collect()
}

impl Moorline {
    /// Up to `limit` conversations of a folder, or of all folders, the latest first. It finds those that have a task
    /// among the newest 4,096 of their folder.
    ///
    /// # Errors
    /// If the folder does not exist, or the store cannot be read.
    pub async fn conversations(
        &self,
        folder: Option<&Path>,
        limit: usize,
    ) -> Result<Vec<ConversationSummary>, Error> {
        let workspaces = match folder {
            Some(folder) => vec![self.workspace_key(folder)?],
            None => self.engine().store().workspaces().await?,
        };
        let mut latest = Vec::new();
        for workspace in workspaces {
            latest.extend(self.latest_prompts(workspace, limit).await?);
        }
        latest.sort_by_key(|task| std::cmp::Reverse(task.created_ms));
        let mut summaries = Vec::new();
        for task in latest.into_iter().take(limit) {
            let mut title = title_of(&task);
            for earlier in self.engine().predecessors(&task).await?.into_iter().rev() {
                if let Ok(first) = self.engine().task(earlier).await {
                    title = title_of(&first);
                    break;
                }
            }
            let Task { id: latest, context, workspace, created_ms: updated_ms, .. } = task;
            let id = context.unwrap_or_default();
            summaries.push(ConversationSummary { id, workspace, title, updated_ms, latest });
        }
        Ok(summaries)
    }

    /// The newest task of each conversation.
    async fn latest_prompts(
        &self,
        workspace: WorkspaceKey,
        limit: usize,
    ) -> Result<Vec<Task>, Error> {
        let (mut found, mut seen, mut after) = (Vec::new(), HashSet::new(), None);
        for _ in 0..MAX_SEARCHED / PAGE {
            let page =
                self.engine().store().list(workspace, ListQuery::newest(PAGE).after(after)).await?;
            for id in page.tasks {
                let task = match self.engine().task(id).await {
                    Err(error) if error.is_about_one_task() || error.is_not_found() => continue,
                    task => task?,
                };
                if id_of(&task).is_some_and(|id| seen.insert(id.to_owned())) {
                    found.push(task);
                }
                if found.len() >= limit {
                    return Ok(found);
                }
            }
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        Ok(found)
    }
}
