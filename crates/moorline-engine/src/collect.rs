//! Finding the tasks that nothing needs any more.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use moorline_store::{ListQuery, TaskId};

use crate::{Engine, EngineError};

const PAGE: usize = 1000;

impl Engine {
    /// The tasks, in all workspaces, that settled at least `age` ago and can be deleted from the store, each before the
    /// one that it continues. A task is spared while one that is kept continues it, or while its parent is unsettled.
    pub async fn expired(&self, age: Duration) -> Result<Vec<TaskId>, EngineError> {
        let cutoff =
            self.now_ms().saturating_sub(u64::try_from(age.as_millis()).unwrap_or(u64::MAX));
        let (mut old, mut keep, mut unsettled, mut continues) =
            (Vec::new(), Vec::new(), HashSet::new(), HashMap::new());
        for id in self.all_tasks().await? {
            // An unreadable task stops this, since what it continues is unknown.
            let task = self.task(id).await?;
            continues.extend(task.continues.map(|previous| (id, previous)));
            match self.settlement(id).await? {
                Some(settlement) if settlement.ended_ms <= cutoff => {
                    old.push((task.created_ms, id, task.parent))
                }
                Some(_) => keep.push(id),
                None => unsettled.extend([id]),
            }
        }
        keep.extend(&unsettled);
        keep.extend(
            old.iter()
                .filter(|(.., parent)| parent.is_some_and(|id| unsettled.contains(&id)))
                .map(|(_, id, _)| id),
        );
        let mut kept = HashSet::new();
        while let Some(id) = keep.pop() {
            if kept.insert(id) {
                keep.extend(continues.get(&id));
            }
        }
        old.sort_by_key(|&(created_ms, ..)| std::cmp::Reverse(created_ms));
        Ok(old.into_iter().map(|(_, id, _)| id).filter(|id| !kept.contains(id)).collect())
    }

    async fn all_tasks(&self) -> Result<Vec<TaskId>, EngineError> {
        let mut tasks = Vec::new();
        for workspace in self.store.workspaces().await? {
            let mut cursor = None;
            loop {
                let listing =
                    self.store.list(workspace, ListQuery::newest(PAGE).after(cursor)).await?;
                tasks.extend(listing.tasks);
                cursor = listing.next;
                if cursor.is_none() {
                    break;
                }
            }
        }
        Ok(tasks)
    }
}
