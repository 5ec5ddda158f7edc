//! Deletes tasks: those that nothing needs any more, or one by name.
//!
//! A collection must not delete a task just as someone spawns another that continues it. In a context, the store
//! decides who comes first. Otherwise the spawner leaves a claim on the old task and then looks at its attach lock,
//! while the collector takes that lock and then looks for a claim, so at least one of them sees the other.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    error::Error,
    time::Duration,
};

use moorline_store::{Interest, ListQuery, TaskId, WorkspaceKey};
use serde::{Deserialize, Serialize};

use crate::{
    Engine, EngineError,
    error::{encode, if_found},
};

const PAGE: usize = 10_000;
const CLAIM: &str = "continued by";
/// A claim whose task has not appeared after this long was left by a spawn that failed.
const CLAIM_LIFETIME_MS: u64 = 10 * 60 * 1000;
/// How long a spawn waits for whoever holds the settled task that it continues.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
struct Claim {
    task: TaskId,
    at_ms: u64,
}

/// What ties a task to others. It can be read from requests of any format.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Links {
    parent: Option<TaskId>,
    continues: Option<TaskId>,
    context: Option<String>,
    created_ms: u64,
}

/// What a collection deletes.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Collection {
    /// The tasks, each before the one that it continues.
    pub tasks: Vec<TaskId>,
    /// The tasks that were left because they could not be read or cleaned up after.
    pub problems: Vec<(TaskId, EngineError)>,
}

impl Engine {
    /// The tasks of [`plan_collection`](Self::plan_collection).
    ///
    /// # Errors
    /// If the store cannot be listed or read. A task that cannot be read is kept, and is no error.
    pub async fn expired(&self, age: Duration) -> Result<Vec<TaskId>, EngineError> {
        Ok(self.plan_collection(age).await?.tasks)
    }

    /// The tasks, in all workspaces, that settled at least `age` ago and that nothing needs. A task is spared while one
    /// that is kept continues it, or while its parent is unsettled. Nothing is deleted.
    ///
    /// # Errors
    /// If the store cannot be listed or read. A task that cannot be read is kept, and is no error.
    pub async fn plan_collection(&self, age: Duration) -> Result<Collection, EngineError> {
        self.plan_collection_sparing(age, &HashSet::new()).await
    }

    /// As [`plan_collection`](Self::plan_collection), but these tasks are kept too, with all that they continue.
    ///
    /// # Errors
    /// As [`plan_collection`](Self::plan_collection).
    pub async fn plan_collection_sparing(
        &self,
        age: Duration,
        kept: &HashSet<TaskId>,
    ) -> Result<Collection, EngineError> {
        let (collection, _links) = self.plan(age, kept).await?;
        Ok(collection)
    }

    /// Deletes what [`plan_collection`](Self::plan_collection) finds, but for tasks that come into use meanwhile.
    ///
    /// `clean_up` removes whatever the caller keeps for a task. It runs just before that task is deleted, so after a
    /// crash in between, the next collection finds the task again.
    ///
    /// # Errors
    /// If the store fails. A task that cannot be read or cleaned up after is kept, and listed in
    /// [`Collection::problems`].
    pub async fn collect<F, E>(
        &self,
        age: Duration,
        clean_up: impl Fn(TaskId) -> F,
    ) -> Result<Collection, EngineError>
    where
        F: Future<Output = Result<(), E>>,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        self.collect_sparing(age, &HashSet::new(), clean_up).await
    }

    /// As [`collect`](Self::collect), but these tasks are kept too, with all that they continue.
    ///
    /// # Errors
    /// As [`collect`](Self::collect).
    pub async fn collect_sparing<F, E>(
        &self,
        age: Duration,
        kept: &HashSet<TaskId>,
        clean_up: impl Fn(TaskId) -> F,
    ) -> Result<Collection, EngineError>
    where
        F: Future<Output = Result<(), E>>,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let (mut collection, links) = self.plan(age, kept).await?;
        let mut spared = HashSet::new();
        for id in std::mem::take(&mut collection.tasks) {
            let Some(links) = links.get(&id) else { continue };
            let deleted = match spared.contains(&id) {
                true => Ok(false),
                false => self.delete_unless_in_use(id, links, &clean_up).await,
            };
            match deleted {
                Ok(true) => collection.tasks.push(id),
                Ok(false) => spared.extend(links.continues),
                // Someone else has deleted it.
                Err(error) if error.is_not_found() => {}
                Err(error)
                    if error.is_about_one_task()
                        || matches!(error, EngineError::CleanUp { .. }) =>
                {
                    spared.extend(links.continues);
                    collection.problems.push((id, error));
                }
                Err(error) => return Err(error),
            }
        }
        for workspace in self.store.workspaces().await? {
            self.store.tidy(workspace).await?;
        }
        Ok(collection)
    }

    /// Deletes a task that nobody drives, in whatever state, even one that cannot be read. `clean_up` is as for
    /// [`collect`](Self::collect), and a `caller` may name only itself and its descendants.
    ///
    /// Its children stay. A context that it heads goes back to the task before it, and a task that continues it goes on
    /// without it, with a notice.
    ///
    /// # Errors
    /// [`EngineError::Attached`] while someone holds its attach lock, [`EngineError::NotDescendant`] if `caller` may not
    /// name it, and [`EngineError::CleanUp`] if `clean_up` fails. Also if it does not exist or the store fails.
    pub async fn remove<F, E>(
        &self,
        id: TaskId,
        caller: Option<TaskId>,
        clean_up: impl Fn(TaskId) -> F,
    ) -> Result<(), EngineError>
    where
        F: Future<Output = Result<(), E>>,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        if let Some(caller) = caller {
            self.check_may_cancel(caller, id).await?;
        }
        let held = match self.store.try_hold(id).await.map_err(EngineError::from) {
            Ok(held) => Some(held.ok_or(EngineError::Attached(id))?),
            // The lock was free, but the journal cannot be opened, so this user cannot drive the task either.
            Err(error) if error.is_about_one_task() && !self.store.is_attached(id).await? => None,
            Err(error) => return Err(error),
        };
        let removal = async {
            let links = self.links(id).await?;
            if let Some(parent) = links.parent {
                self.leave_spend_with(parent, id).await?;
            }
            if let Some(context) = &links.context {
                self.store.release_context(context, id, links.continues).await?;
            }
            self.delete(id, &links, &clean_up).await
        };
        let removed = removal.await;
        if let Some(held) = held {
            held.detach().await;
        }
        removed
    }

    /// Keeps a collection from deleting `previous`, for a task that is about to continue it.
    pub(crate) async fn claim(&self, previous: TaskId, task: TaskId) -> Result<(), EngineError> {
        let claim = encode(&Claim { task, at_ms: self.now_ms() })?;
        self.store.put_blob(previous, CLAIM, claim).await?;
        let mut changes = self.store.subscribe(previous, Interest::Progress);
        let collector_is_gone = async {
            // Nobody collects a task that has not settled, so its driver is no reason to wait.
            while self.store.terminal(previous).await?.is_some()
                && self.store.is_attached(previous).await?
            {
                changes.changed().await;
            }
            self.task(previous).await.map(drop)
        };
        let waited = tokio::time::timeout(CLAIM_TIMEOUT, collector_is_gone).await;
        waited.unwrap_or(Err(EngineError::Attached(previous)))
    }

    async fn plan(
        &self,
        age: Duration,
        kept: &HashSet<TaskId>,
    ) -> Result<(Collection, HashMap<TaskId, Links>), EngineError> {
        let age_ms = u64::try_from(age.as_millis()).unwrap_or(u64::MAX);
        let cutoff = self.now_ms().saturating_sub(age_ms);
        let (mut links, mut problems) = (HashMap::new(), Vec::new());
        let (mut old, mut unsettled) = (HashSet::new(), HashSet::new());
        for id in self.all_tasks().await? {
            let read = async {
                let task = self.task(id).await?;
                let (parent, continues, created_ms) =
                    (task.parent, task.continues, task.created_ms);
                let links = Links { parent, continues, context: task.context, created_ms };
                let settlement = self.settlement(id).await?;
                if settlement.as_ref().is_some_and(|settlement| settlement.ended_ms <= cutoff) {
                    // Reading it whole fails on a record of a later release, and such a task must be kept. Mere damage
                    // is no error here, so a damaged task is collected.
                    self.damage(id).await?;
                }
                Ok::<_, EngineError>((links, settlement))
            };
            let (its_links, settlement) = match if_found(read.await) {
                Ok(Some(read)) => read,
                Ok(None) => continue,
                Err(error) if error.is_about_one_task() => {
                    tracing::warn!(task = %id, %error, "an unreadable task is kept");
                    problems.push((id, error));
                    (if_found(self.links(id).await)?.unwrap_or_default(), None)
                }
                Err(error) => return Err(error),
            };
            links.insert(id, its_links);
            match settlement {
                Some(settlement) if settlement.ended_ms <= cutoff => {
                    old.insert(id);
                }
                Some(_) => {}
                None => {
                    unsettled.insert(id);
                }
            }
        }
        old.retain(|id| !kept.contains(id));
        old.retain(|id| !links[id].parent.is_some_and(|parent| unsettled.contains(&parent)));
        Ok((Collection { tasks: in_safe_order(&old, &links), problems }, links))
    }

    /// Empty if the request cannot be read at all.
    async fn links(&self, id: TaskId) -> Result<Links, EngineError> {
        let read = async { crate::task::decode_request(id, &self.store.meta(id).await?) };
        match read.await {
            Err(error) if error.is_about_one_task() => {
                tracing::debug!(task = %id, %error, "a task's links are unknown");
                Ok(Links::default())
            }
            links => links,
        }
    }

    async fn delete_unless_in_use<F, E>(
        &self,
        id: TaskId,
        links: &Links,
        clean_up: &impl Fn(TaskId) -> F,
    ) -> Result<bool, EngineError>
    where
        F: Future<Output = Result<(), E>>,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let Some(held) = self.store.try_hold(id).await? else { return Ok(false) };
        let deletion = async {
            if self.is_claimed(id).await? || !self.leave_context(id, links).await? {
                return Ok(false);
            }
            self.delete(id, links, clean_up).await.map(|()| true)
        };
        let deleted = deletion.await;
        held.detach().await;
        deleted
    }

    async fn delete<F, E>(
        &self,
        id: TaskId,
        links: &Links,
        clean_up: &impl Fn(TaskId) -> F,
    ) -> Result<(), EngineError>
    where
        F: Future<Output = Result<(), E>>,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        clean_up(id)
            .await
            .map_err(|error| EngineError::CleanUp { task: id, source: error.into() })?;
        self.store.delete(id).await?;
        // Clear the claim that this task left on the one before it, which would otherwise look like that of a spawn in
        // progress.
        if let Some(previous) = links.continues
            && if_found(self.claim_on(previous).await)?
                .flatten()
                .is_some_and(|claim| claim.task == id)
        {
            if_found(self.store.put_blob(previous, CLAIM, Vec::new()).await)?;
        }
        Ok(())
    }

    async fn claim_on(&self, id: TaskId) -> Result<Option<Claim>, EngineError> {
        let stored = self.store.blob(id, CLAIM).await?.filter(|stored| !stored.is_empty());
        stored.map(|stored| crate::error::decode(id, "the claim", &stored)).transpose()
    }

    async fn is_claimed(&self, id: TaskId) -> Result<bool, EngineError> {
        let Some(claim) = self.claim_on(id).await? else { return Ok(false) };
        let is_recent = self.now_ms().saturating_sub(claim.at_ms) < CLAIM_LIFETIME_MS;
        Ok(is_recent || if_found(self.store.is_attached(claim.task).await)?.is_some())
    }

    /// Makes the task's context start afresh if the task heads it. False if the context has gone on from the task.
    async fn leave_context(&self, id: TaskId, links: &Links) -> Result<bool, EngineError> {
        let Some(context) = &links.context else { return Ok(true) };
        while !self.store.release_context(context, id, None).await? {
            match self.store.context_head(id.workspace(), context).await? {
                Some(head) if head == id => {}
                Some(head) => {
                    return Ok(!self.predecessors(&self.task(head).await?).await?.contains(&id));
                }
                None => break,
            }
        }
        Ok(true)
    }

    /// A workspace's tasks, newest first.
    ///
    /// # Errors
    /// If the store cannot list them.
    pub async fn tasks(
        &self,
        workspace: WorkspaceKey,
        unsettled_only: bool,
    ) -> Result<Vec<TaskId>, EngineError> {
        let (mut tasks, mut query) = (Vec::new(), ListQuery::newest(PAGE));
        query.unsettled_only = unsettled_only;
        loop {
            let listing = self.store.list(workspace, query.clone()).await?;
            tasks.extend(listing.tasks);
            if listing.next.is_none() {
                return Ok(tasks);
            }
            query.cursor = listing.next;
        }
    }

    pub(crate) async fn all_tasks(&self) -> Result<Vec<TaskId>, EngineError> {
        let mut tasks = Vec::new();
        for workspace in self.store.workspaces().await? {
            tasks.extend(self.tasks(workspace, false).await?);
        }
        Ok(tasks)
    }
}

/// The tasks of `old` that no kept task continues, each after all that continue it. The order follows the links, since
/// timestamps could tie or disagree.
fn in_safe_order(old: &HashSet<TaskId>, links: &HashMap<TaskId, Links>) -> Vec<TaskId> {
    let mut continuers = HashMap::<TaskId, usize>::new();
    for previous in links.values().filter_map(|links| links.continues) {
        *continuers.entry(previous).or_default() += 1;
    }
    let mut ordered: Vec<_> =
        old.iter().copied().filter(|id| !continuers.contains_key(id)).collect();
    ordered.sort_by_key(|id| (Reverse(links[id].created_ms), *id));
    let mut next = 0;
    while let Some(id) = ordered.get(next) {
        if let Some(previous) = links[id].continues
            && let Some(left) = continuers.get_mut(&previous)
        {
            *left -= 1;
            if *left == 0 && old.contains(&previous) {
                ordered.push(previous);
            }
        }
        next += 1;
    }
    // What is left is needed, or is in a ring: a task that is removed and spawned again under its handle continues
    // the ones that continued it.
    let mut decided: HashSet<_> = ordered.iter().copied().collect();
    for &kept in links.keys().filter(|id| !old.contains(id)) {
        let mut id = kept;
        while let Some(previous) = links.get(&id).and_then(|links| links.continues)
            && decided.insert(previous)
        {
            id = previous;
        }
    }
    let mut rings: Vec<_> = old.difference(&decided).copied().collect();
    rings.sort_by_key(|id| (Reverse(links[id].created_ms), *id));
    [ordered, rings].concat()
}
