//! The list of a workspace's tasks, or of all.

use std::{
    collections::{BinaryHeap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::UNIX_EPOCH,
};

use moorline_engine::{EngineError, Glance, Provisioner, State};
use moorline_protocol::{TaskList, TaskRow, WaitingFor};
use moorline_store::{ListQuery, Listing, TaskId, WorkspaceKey};

use crate::{Error, Moorline};

const MAX_PROMPT_CHARS: usize = 200;
/// How many tasks may be created between two pages of the list of all workspaces without a row being repeated.
const MAX_NEW_TASKS: usize = 100;

/// Where a page of the list of all workspaces starts. It must fit in a number that JSON keeps exact.
#[derive(Clone, Copy)]
struct PageStart {
    /// How many tasks came before the page when the cursor was made.
    position: usize,
    /// A short hash of the page's first task, which finds it again once the list has shifted.
    task_hash: u64,
}

impl PageStart {
    const POSITIONS: u64 = 1 << 28;
    const HASHES: u64 = 1 << 24;

    fn new(position: usize, task: TaskId) -> Self {
        Self { position, task_hash: Self::hash(task) }
    }

    fn hash(task: TaskId) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(task) % Self::HASHES
    }

    fn from_cursor(cursor: u64) -> Self {
        Self { position: (cursor % Self::POSITIONS) as usize, task_hash: cursor / Self::POSITIONS }
    }

    fn to_cursor(self) -> u64 {
        self.task_hash * Self::POSITIONS + self.position as u64
    }

    /// The furthest that it is looked for.
    fn last_position(self) -> usize {
        self.position + MAX_NEW_TASKS
    }

    fn position_in(self, tasks: &[TaskId]) -> usize {
        let mut candidates = tasks.iter().take(self.last_position() + 1);
        candidates.rposition(|&task| Self::hash(task) == self.task_hash).unwrap_or(self.position)
    }
}

impl Moorline {
    /// A page of the tasks of one [workspace](Self::workspace_key), or with `None` of all, newest first. A task that
    /// cannot be read becomes a notice. Of an unsettled task's journal only the end is read, and of a settled one's nothing.
    ///
    /// Across workspaces, rows can be repeated or missed if the next page's first task is deleted before it is asked for.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn list(
        &self,
        workspace: Option<WorkspaceKey>,
        query: ListQuery,
    ) -> Result<TaskList, Error> {
        let listing = match workspace {
            Some(workspace) => self.engine().store().list(workspace, query).await?,
            None => self.list_everywhere(query).await?,
        };
        let mut list = TaskList::default();
        list.after = listing.next;
        for id in listing.tasks {
            match self.row(id, workspace.is_none()).await {
                Ok(row) => list.tasks.push(row),
                // Deleted since it was listed.
                Err(error) if error.is_not_found() => {}
                Err(error) => list.notices.push(error.to_string()),
            }
        }
        Ok(list)
    }

    /// Merges the workspaces' own lists, and so reads only the requests at their heads.
    async fn list_everywhere(&self, query: ListQuery) -> Result<Listing, Error> {
        let (start, limit) = (query.cursor.map(PageStart::from_cursor), query.limit);
        // With the first task of the page after.
        let end = start.map_or(0, PageStart::last_position).saturating_add(limit).saturating_add(1);
        let (store, mut each) = (self.engine().store(), query.after(None));
        each.limit = end;
        // An unreadable task sorts as the newest, so that it does not hold back the rest of its workspace's list.
        let created_ms =
            async |id| self.engine().task(id).await.map_or(u64::MAX, |task| task.created_ms);
        let (mut lists, mut heads) = (Vec::new(), BinaryHeap::new());
        for workspace in store.workspaces().await? {
            let mut list = store.list(workspace, each.clone()).await?.tasks.into_iter();
            if let Some(id) = list.next() {
                heads.push((created_ms(id).await, id, lists.len()));
                lists.push(list);
            }
        }
        let mut tasks = Vec::new();
        while tasks.len() < end
            && let Some((_, id, list)) = heads.pop()
        {
            tasks.push(id);
            if let Some(id) = lists[list].next() {
                heads.push((created_ms(id).await, id, list));
            }
        }
        let start = start.map_or(0, |start| start.position_in(&tasks));
        let mut rest = tasks.into_iter().skip(start);
        let page = rest.by_ref().take(limit).collect();
        let next = rest.next().map(|task| PageStart::new(start + limit, task).to_cursor());
        Ok(Listing::new(page, next))
    }

    async fn row(&self, id: TaskId, names_workspace: bool) -> Result<TaskRow, EngineError> {
        let engine = self.engine();
        let (task, settlement) = (engine.task(id).await?, engine.settlement(id).await?);
        let state = match &settlement {
            Some(end) => State::Settled(end.state),
            None => engine.state(id).await?,
        };
        let mut row = TaskRow::new(&task, state, one_line(&task.prompt));
        row.folder = self.private_folder(&task).await.unwrap_or_default();
        row.workspace = names_workspace.then(|| task.workspace.clone());
        row.backend = self.provisioner.backend_name(&task.options).filter(|_| task.flow.is_none());
        if let Some(end) = settlement {
            row.backend = end.backend.or(row.backend);
            (row.cost_usd, row.total_cost_usd) = (end.cost_usd, end.total_cost_usd);
        } else if let Some(glance) = self.glance_if_readable(id).await? {
            (row.backend, row.cost_usd) = (glance.backend.clone(), glance.cost_usd);
            row.waiting_for = self.waiting_for(id, glance).await?;
        }
        Ok(row)
    }

    async fn glance_if_readable(&self, id: TaskId) -> Result<Option<Glance>, EngineError> {
        match self.engine().glance(id).await {
            Err(error) if error.is_not_found() || error.is_about_one_task() => {
                tracing::debug!(%error, "a list does without a task's journal");
                Ok(None)
            }
            glance => glance.map(Some),
        }
    }

    /// What the task or a descendant waits for. An approval or a question wins over a provider's limit.
    async fn waiting_for(
        &self,
        root: TaskId,
        glance: Glance,
    ) -> Result<Option<WaitingFor>, EngineError> {
        let now_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let (mut seen, mut glances, mut found) = (HashSet::from([root]), vec![glance], None);
        while let Some(glance) = glances.pop() {
            if glance.cancel_requested {
                continue;
            }
            match glance.waiting_calls.first() {
                Some(call) if call.action.is_question() => return Ok(Some(WaitingFor::Answer)),
                Some(_) => return Ok(Some(WaitingFor::Approval)),
                None => {}
            }
            if glance.limit_ends_at_ms.is_some_and(|at_ms| at_ms > now_ms) {
                found = Some(WaitingFor::Reset);
            }
            for child in glance.children.into_iter().filter(|&child| seen.insert(child)) {
                if matches!(self.engine().settlement(child).await, Ok(None)) {
                    glances.extend(self.glance_if_readable(child).await?);
                }
            }
        }
        Ok(found)
    }
}

/// The start of a prompt, with nothing that could drive a terminal.
fn one_line(prompt: &str) -> String {
    let printable = |c: char| match c {
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => '\u{fffd}',
        c if c.is_control() => '\u{fffd}',
        c => c,
    };
    let spaced = prompt.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars()));
    let line = spaced.skip(1).map(printable);
    match line.clone().nth(MAX_PROMPT_CHARS) {
        Some(_) => line.take(MAX_PROMPT_CHARS - 1).chain(['…']).collect(),
        None => line.collect(),
    }
}
