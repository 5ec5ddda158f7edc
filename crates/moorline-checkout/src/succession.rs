//! Keeps track of whose work a folder holds when several tasks have worked there in turn.

use moorline_checkpoint::trees::Change;

use crate::{
    Checkout,
    checkout::{LockedCheckout, edits_of},
    error::Result,
    journal::CheckoutEvent,
    land::of_files,
};

impl Checkout {
    /// Says that the work of `task` is about to be rewound in the folder, or put back. If later tasks have joined, only
    /// the newest of them can be landed or forked from then on, since only its files are read again.
    ///
    /// # Errors
    /// As [`tasks`](Self::tasks).
    pub fn before_rewind(&self, task: &str) -> Result<()> {
        let mut open = self.open()?;
        match open.history.latest() {
            Some(latest) if latest.task != task => {
                open.record(CheckoutEvent::Reworked { task: task.into() })
            }
            _ => Ok(()),
        }
    }

    /// The tasks that joined after `earlier` and before `task`, and whose changes would land with those of `task`.
    /// Deleted ones count too.
    ///
    /// # Errors
    /// As [`tasks`](Self::tasks), and if the checkpoints lack one of their trees.
    pub fn passed_over(&self, earlier: &str, task: &str) -> Result<Vec<String>> {
        let open = self.open()?;
        let (Some(first), Some(last)) =
            (open.history.position(earlier), open.history.position(task))
        else {
            return Ok(Vec::new());
        };
        let (mut passed_over, tree) = (Vec::new(), open.history.members[last].tree());
        for at in first + 1..last {
            for change in of_files(&open.unlanded_changes(at)?) {
                if open.trees.lookup(tree, &change.path)? != change.old {
                    passed_over.push(open.history.members[at].task.clone());
                    break;
                }
            }
        }
        Ok(passed_over)
    }
}

impl LockedCheckout<'_> {
    /// What the member at this position has changed, apart from what has landed.
    fn unlanded_changes(&self, position: usize) -> Result<Vec<Change>> {
        let member = &self.history.members[position];
        let began = member.trees.first().copied().unwrap_or_default();
        let landed = self.history.done.iter().rfind(|done| done.moves_base);
        let mut unlanded = Vec::new();
        for change in self.trees.changes(began, member.tree())? {
            let Some(landed) = landed else {
                unlanded.push(change);
                continue;
            };
            let there = self.trees.lookup(landed.landing.base_after, &change.path)?;
            let is_same_folder =
                [there, change.new].iter().all(|it| it.is_some_and(|it| it.is_folder()));
            if there != change.new && !is_same_folder {
                unlanded.push(change);
            }
        }
        Ok(unlanded)
    }

    /// Takes the unlanded changes of `task` out of the folder, if it is the latest there. They would else pass for those
    /// of the task before it.
    pub(crate) fn take_back_work_of(&mut self, task: &str) -> Result<()> {
        let history = &self.history;
        let mut present = history.members.iter().rev().filter(|member| !member.has_left);
        let (Some(latest), Some(previous)) = (present.next(), present.next()) else {
            return Ok(());
        };
        let Some(at) = history.position(task).filter(|_| latest.task == task) else {
            return Ok(());
        };
        // After a rewind or a merge, not all that has changed since it began is its own.
        if previous.is_outdated || history.resolver == Some(at) {
            return Ok(());
        }
        let previous = previous.task.clone();
        self.save_latest()?;
        let reverse = |change: Change| Change::new(change.path, change.new, change.old);
        let edits = edits_of(self.unlanded_changes(at)?.into_iter().map(reverse));
        if edits.is_empty() {
            return Ok(());
        }
        let draft = self.trees.draft()?;
        let tree = draft.edit(self.history.members[at].tree(), &edits)?;
        draft.save()?;
        self.record(CheckoutEvent::Replaced { task: previous, tree })
    }
}
