//! Parents, children and earlier tasks of a conversation. Other tools may write any links, so every walk expects loops.

use std::collections::HashSet;

use moorline_store::{StoreError, TaskId};

use crate::{
    Engine, EngineError, Relation, Task,
    mailbox::{Mail, Mailbox},
};

impl Engine {
    /// The tasks that `link` leads to from `task`, nearest first.
    pub(crate) async fn chain(
        &self,
        task: &Task,
        link: fn(&Task) -> Option<TaskId>,
    ) -> Result<Vec<TaskId>, EngineError> {
        let (mut chain, mut seen) = (Vec::new(), HashSet::from([task.id]));
        let mut next = link(task);
        while let Some(id) = next.filter(|&id| seen.insert(id)) {
            chain.push(id);
            next = match self.task(id).await {
                Err(EngineError::Store(StoreError::NotFound(_))) => None,
                task => link(&task?),
            };
        }
        Ok(chain)
    }

    async fn ancestors(&self, task: &Task) -> Result<Vec<TaskId>, EngineError> {
        self.chain(task, |task| task.parent).await
    }

    /// The earlier tasks of a task's conversation, newest first.
    pub async fn predecessors(&self, task: &Task) -> Result<Vec<TaskId>, EngineError> {
        self.chain(task, |task| task.continues).await
    }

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
        child.deadline_at_ms = child.deadline_at_ms.into_iter().chain(parent.deadline_at_ms).min();
        Ok(())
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

    pub(crate) async fn children(
        &self,
        task: &Task,
        mailbox: &Mailbox,
    ) -> Result<Vec<TaskId>, EngineError> {
        let mut children = mailbox.children.clone();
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
            match Mail::Cancel.post(&*self.store, id).await {
                Err(EngineError::Store(StoreError::NotFound(_))) => continue,
                // Its outcome is decided, but it may still be waiting for its children.
                Err(EngineError::Store(StoreError::Closed(_))) => {}
                posted => posted?,
            }
            let mailbox = Mailbox::open(&*self.store, id).await?;
            let children = self.children(&self.task(id).await?, &mailbox).await?;
            queue.extend(children.into_iter().filter(|&child| seen.insert(child)));
        }
        Ok(())
    }
}
