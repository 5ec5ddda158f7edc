//! Keeps track of whose work a folder holds when several tasks have worked there in turn.

use std::collections::BTreeMap;

use moorline_checkpoint::trees::{Change, Entry};

use crate::{
    Checkout,
    checkout::{LockedCheckout, edits_of},
    error::Result,
    journal::CheckoutEvent,
    land::of_files,
};

impl Checkout {
    /// Runs `rewind`, which takes back the work of `task` in the folder or puts it back. If that changes anything behind
    /// later tasks, only the newest can be landed or forked from then on, since only its files are read again.
    ///
    /// # Errors
    /// As [`join`](Self::join).
    pub fn around_rewind<T>(&self, task: &str, rewind: impl FnOnce() -> T) -> Result<T> {
        let mut open = self.open()?;
        if open.history.latest().is_none_or(|latest| latest.task == task) {
            drop(open);
            return Ok(rewind());
        }
        open.save_latest()?;
        open.record(CheckoutEvent::Rewinding { task: task.into() })?;
        drop(open);
        let outcome = rewind();
        let mut open = self.open()?;
        open.save_latest()?;
        if open.history.rewinding.is_some() {
            open.record(CheckoutEvent::NotRewound)?;
        }
        Ok(outcome)
    }

    /// Takes the unlanded changes of `task` out of the folder before it [leaves](Self::leave), so that they do not pass
    /// for those of the task before it. Every other task here must have ended. It does nothing unless `task` is the
    /// newest, and all that has changed since it joined is its own.
    ///
    /// # Errors
    /// As [`join`](Self::join).
    pub fn take_back(&self, task: &str) -> Result<()> {
        self.finish_interrupted_landing()?;
        self.open()?.take_back(task)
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
    /// What the member at this position has changed, apart from what has landed and what rewinds of other tasks did.
    fn unlanded_changes(&self, position: usize) -> Result<Vec<Change>> {
        let member = &self.history.members[position];
        let began = member.trees.first().copied().unwrap_or_default();
        let landed = self.history.done.iter().rfind(|done| done.moves_base);
        let mut rewound = BTreeMap::new();
        for &(before, after) in &member.others_rewinds {
            rewound.extend(edits_of(self.trees.changes(before, after)?));
        }
        let mut unlanded = Vec::new();
        for change in self.trees.changes(began, member.tree())? {
            let there = landed
                .map(|it| self.trees.lookup(it.landing.base_after, &change.path))
                .transpose()?;
            let mut not_its_own = there.into_iter().chain(rewound.get(&change.path).copied());
            if !not_its_own.any(|entry| is_same(entry, change.new)) {
                unlanded.push(change);
            }
        }
        Ok(unlanded)
    }

    fn take_back(&mut self, task: &str) -> Result<()> {
        let history = &self.history;
        let mut present = history.members.iter().rev().filter(|member| !member.has_left);
        let (Some(latest), Some(previous)) = (present.next(), present.next()) else {
            return Ok(());
        };
        let Some(at) = history.position(task).filter(|_| latest.task == task) else {
            return Ok(());
        };
        if history.resolver == Some(at) || latest.has_others_work {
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

/// Two folders count as the same whatever they hold.
fn is_same(one: Option<Entry>, other: Option<Entry>) -> bool {
    one == other || [one, other].iter().all(|entry| entry.is_some_and(Entry::is_folder))
}
