//! Parents, children and earlier tasks of a conversation. Other tools may write any links, so every walk expects loops.

use std::collections::{HashSet, VecDeque};

use moorline_store::{StoreError, TaskId};

use crate::{
    Ending, Engine, EngineError, Relation, Task, damage,
    error::if_found,
    inbox::{InboxRecord, InboxState},
};

/// Follows one kind of link from task to task.
pub(crate) struct Walk<'a> {
    engine: &'a Engine,
    link: fn(&Task) -> Option<TaskId>,
    next: Option<TaskId>,
    seen: HashSet<TaskId>,
}

impl Walk<'_> {
    /// The next task, and its request unless it is gone or was given up as unreadable. The walk ends there.
    pub(crate) async fn next(&mut self) -> Result<Option<(TaskId, Option<Task>)>, EngineError> {
        let Some(id) = self.next.take().filter(|&id| self.seen.insert(id)) else { return Ok(None) };
        let task = match if_found(self.engine.task(id).await) {
            Err(error) => {
                damage::unless_given_up(&*self.engine.store, id, error).await.map(|()| None)
            }
            task => task,
        }?;
        self.next = task.as_ref().and_then(self.link);
        Ok(Some((id, task)))
    }
}

impl Engine {
    pub(crate) fn walk(&self, from: &Task, link: fn(&Task) -> Option<TaskId>) -> Walk<'_> {
        Walk { engine: self, link, next: link(from), seen: HashSet::from([from.id]) }
    }

    /// The tasks that `link` leads to from `task`, nearest first.
    async fn chain(
        &self,
        task: &Task,
        link: fn(&Task) -> Option<TaskId>,
    ) -> Result<Vec<TaskId>, EngineError> {
        let (mut chain, mut walk) = (Vec::new(), self.walk(task, link));
        while let Some((id, _)) = walk.next().await? {
            chain.push(id);
        }
        Ok(chain)
    }

    async fn ancestors(&self, task: &Task) -> Result<Vec<TaskId>, EngineError> {
        self.chain(task, |task| task.parent).await
    }

    /// The earlier tasks of a task's conversation, newest first.
    ///
    /// # Errors
    /// If one of them cannot be read. One that has been removed only ends the list.
    pub async fn predecessors(&self, task: &Task) -> Result<Vec<TaskId>, EngineError> {
        self.chain(task, |task| task.continues).await
    }

    /// The earlier tasks of a task's conversation that it still has to wait for, newest first. Unlike
    /// [`predecessors`](Self::predecessors), this does not grow with the conversation.
    ///
    /// # Errors
    /// If one of them cannot be read. One that has been removed only ends the list.
    pub async fn unsettled_predecessors(&self, task: &Task) -> Result<Vec<TaskId>, EngineError> {
        let (mut unsettled, mut walk) = (Vec::new(), self.walk(task, |task| task.continues));
        while let Some((id, Some(_))) = walk.next().await? {
            match if_found(self.settlement(id).await)? {
                Some(None) => unsettled.push(id),
                // Only a task that was stopped can have settled before those ahead of it.
                Some(Some(end)) if end.state == Ending::Cancelled || end.stopped_by.is_some() => {}
                _ => break,
            }
        }
        Ok(unsettled)
    }

    /// Checks that `parent` may have this child, and gives the child its parent's limits and trace.
    pub(crate) async fn inherit(
        &self,
        parent: TaskId,
        child: &mut Task,
    ) -> Result<(), EngineError> {
        let parent = self.task(parent).await?;
        if parent.pending_terminal.is_some() {
            return Err(StoreError::Closed(parent.id).into());
        }
        if self.ancestors(&parent).await?.len() >= self.max_depth {
            return Err(EngineError::TooDeep(self.max_depth));
        }
        let asked = *child.options.capability.get_or_insert(parent.capability());
        if !asked.is_subset_of(parent.capability()) {
            return Err(EngineError::WiderCapability { asked, parent: parent.capability() });
        }
        child.traceparent.clone_from(&parent.traceparent);
        child.deadline_at_ms = child.deadline_at_ms.into_iter().chain(parent.deadline_at_ms).min();
        // The first release would drive it with no regard for the budget.
        if parent.options.cost_budget.is_some() || !self.budgets_above(&parent).await?.is_empty() {
            child.format = Some(2);
        }
        Ok(())
    }

    pub(crate) async fn private_folder_for(
        &self,
        task: &Task,
    ) -> Result<Option<String>, EngineError> {
        if task.options.isolate {
            let of_context = |context| format!("{} {context}", task.id.workspace());
            return Ok(Some(task.context.as_ref().map_or(task.id.to_string(), of_context)));
        }
        for relative in task.parent.into_iter().chain(task.continues) {
            let relative = self.task(relative).await?;
            if relative.private_folder.is_some() && relative.workspace == task.workspace {
                return Ok(relative.private_folder);
            }
        }
        Ok(None)
    }

    pub(crate) async fn check_may_cancel(
        &self,
        caller: TaskId,
        target: TaskId,
    ) -> Result<(), EngineError> {
        if caller == target || self.ancestors(&self.task(target).await?).await?.contains(&caller) {
            return Ok(());
        }
        let is_ancestor = self.ancestors(&self.task(caller).await?).await?.contains(&target);
        let relation = if is_ancestor { Relation::Ancestor } else { Relation::Peer };
        Err(EngineError::NotDescendant { caller, target, relation })
    }

    /// What the owner of a task that has succeeded should hear of these children, if any of them failed.
    pub(crate) async fn notice_of_failed(
        &self,
        children: &[TaskId],
    ) -> Result<Option<String>, EngineError> {
        let mut failed = Vec::new();
        for &child in children {
            let settlement = if_found(self.settlement(child).await)?.flatten();
            failed.extend(settlement.filter(|end| end.state == Ending::Failed).map(|_| child));
        }
        Ok(match failed[..] {
            [] => None,
            [only] => Some(format!("its child task {only} failed")),
            [first, ..] => {
                Some(format!("{} of its child tasks failed, first {first}", failed.len()))
            }
        })
    }

    /// A task and all below it, each after its parent. It reads no journal. A descendant that is gone is left out, and
    /// one that cannot be read counts as having no children.
    ///
    /// # Errors
    /// If `root` does not exist or cannot be read, or the store fails.
    pub async fn family(&self, root: TaskId) -> Result<Vec<TaskId>, EngineError> {
        let (mut family, mut seen) = (Vec::new(), HashSet::from([root]));
        let mut queue = VecDeque::from([root]);
        while let Some(id) = queue.pop_front() {
            let reading = async {
                let (task, inbox) =
                    (self.task(id).await?, InboxState::new(id).read(&*self.store).await?);
                self.children(&task, &inbox).await
            };
            match reading.await {
                Ok(children) => {
                    queue.extend(children.into_iter().filter(|&child| seen.insert(child)))
                }
                Err(error) if id != root && error.is_not_found() => continue,
                Err(error) if id != root && error.is_about_one_task() => {
                    tracing::debug!(%error, "cannot find a task's children");
                }
                Err(error) => return Err(error),
            }
            family.push(id);
        }
        Ok(family)
    }

    pub(crate) async fn children(
        &self,
        task: &Task,
        inbox: &InboxState,
    ) -> Result<Vec<TaskId>, EngineError> {
        let mut children = inbox.children.clone();
        if task.format.is_none() {
            children.extend(self.store.scan_for_children(task.id).await?);
        }
        let mut seen = HashSet::from([task.id]);
        children.retain(|&child| seen.insert(child));
        Ok(children)
    }

    pub(crate) async fn cancel_tree(&self, root: TaskId) -> Result<(), EngineError> {
        let (mut queue, mut seen) = (vec![root], HashSet::from([root]));
        while let Some(id) = queue.pop() {
            if let Some(children) = if_found(self.cancel_one(id).await)? {
                queue.extend(children.into_iter().filter(|&child| seen.insert(child)));
            }
        }
        Ok(())
    }

    /// Gives the task's children, as far as they can be read.
    async fn cancel_one(&self, id: TaskId) -> Result<Vec<TaskId>, EngineError> {
        let mut inbox = InboxState::new(id);
        let posted = InboxRecord::Cancel.post(&*self.store, id).await;
        for outcome in [posted, inbox.refresh(&*self.store).await] {
            match outcome {
                // Its outcome is decided, but it may still be waiting for its children.
                Err(EngineError::Store(StoreError::Closed(_))) => {}
                Err(error) if error.is_damage() => {
                    tracing::warn!(%error, "cancelling a damaged task");
                    inbox.children = self.store.scan_for_children(id).await?;
                }
                outcome => outcome?,
            }
        }
        if !inbox.cancelled && self.store.terminal(id).await?.is_none() {
            damage::note_cancel(&*self.store, id).await?;
        }
        match self.task(id).await {
            Err(error) if error.is_damage() => {
                tracing::warn!(%error, "cancelling a damaged task");
                Ok(inbox.children)
            }
            task => self.children(&task?, &inbox).await,
        }
    }
}
