//! Keeps track of whose work a folder holds when several tasks have worked there in turn.

use std::collections::{BTreeMap, BTreeSet};

use moorline_checkpoint::{
    FileDiff,
    trees::{Change, Entry, RelPath},
};

use crate::{
    Checkout,
    checkout::{LockedCheckout, edits_of},
    error::{Result, list},
    journal::{CheckoutEvent, PastLanding},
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
    /// for those of the task before it. So go those of the deleted tasks in between. Every other task here must have ended.
    ///
    /// `own` is the diff of its agent's work. A file that this does not account for stays, since a person may have changed it.
    /// It does nothing unless `task` is the newest, and no earlier task has worked since it joined.
    ///
    /// # Errors
    /// As [`join`](Self::join).
    pub fn take_back(&self, task: &str, own: &[FileDiff]) -> Result<()> {
        self.finish_interrupted_landing()?;
        let own =
            BTreeMap::from_iter(own.iter().map(|diff| (self.prefix().join(&diff.path), diff)));
        let is_own = |change: &Change| {
            own.get(change.path.as_path()).is_some_and(|diff| diff.is_all_the_agents(change.new))
        };
        self.open()?.take_back(task, is_own)
    }

    /// Says which files have changed since `task` joined and will land with another task once it has left, if any will.
    ///
    /// # Errors
    /// As [`passed_over`](Self::passed_over).
    pub fn notice_of_what_stays(&self, task: &str) -> Result<Option<String>> {
        let open = self.open()?;
        let heir =
            open.history.members.iter().rfind(|member| !member.has_left && member.task != task);
        let (Some(at), Some(heir)) = (open.history.position(task), heir) else { return Ok(None) };
        let mut staying = Vec::new();
        for change in of_files(&open.unlanded_changes(at)?) {
            if open.trees.lookup(open.history.tree, &change.path)? != change.old {
                staying.push(self.shown(&change.path));
            }
        }
        Ok((!staying.is_empty()).then(|| {
            format!(
                "these changes stay in the folder that it shared, and land with task {}: {}",
                heir.task,
                list(&staying)
            )
        }))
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
        let landed = self.history.done.iter().rfind(|done| done.moves_base);
        let mut rewound = BTreeMap::new();
        for &(before, after) in &member.others_rewinds {
            rewound.extend(edits_of(self.trees.changes(before, after)?));
        }
        let (mut unlanded, landed_since) = (Vec::new(), self.landed_since(position)?);
        for mut change in self.trees.changes(member.first_tree(), member.tree())? {
            // Once it has landed a path, only what it did there afterwards counts.
            if let Some(&entry) = landed_since.get(&change.path) {
                if is_same(entry, change.new) {
                    continue;
                }
                change = Change::new(change.path, entry, change.new);
            }
            // An earlier task may have landed the same content, or a rewind have put it there.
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

    /// The paths that the member at this position or a later one has landed, each as it last did.
    fn landed_since(&self, position: usize) -> Result<BTreeMap<&RelPath, Option<Entry>>> {
        let mut landed = BTreeMap::new();
        for PastLanding { landing, moves_base, .. } in &self.history.done {
            if *moves_base && self.history.position(&landing.task) >= Some(position) {
                for Change { path, .. } in &landing.paths {
                    landed.insert(path, self.trees.lookup(landing.base_after, path)?);
                }
            }
        }
        Ok(landed)
    }

    fn take_back(&mut self, task: &str, is_own: impl Fn(&Change) -> bool) -> Result<()> {
        let members = &self.history.members;
        let mut present = (0..members.len()).rev().filter(|&at| !members[at].has_left);
        let (Some(latest), Some(previous)) = (present.next(), present.next()) else {
            return Ok(());
        };
        let can_go = |at: usize| self.history.resolver != Some(at) && !members[at].has_others_work;
        if members[latest].task != task || !can_go(latest) {
            return Ok(());
        }
        let leaving = Vec::from_iter((previous + 1..=latest).rev().take_while(|&at| can_go(at)));
        self.save_latest()?;
        let before = self.history.members[latest].tree();
        let mut tree = before;
        for at in leaving {
            let changes = self.unlanded_changes(at)?;
            let mut staying = of_files(&changes);
            staying.retain(|change| at == latest && !is_own(change));
            staying.extend(self.trees.changes(self.history.members[at].tree(), tree)?);
            // A folder stays while it holds something that does.
            let with_folders = |change: &Change| {
                Vec::from_iter(change.path.ancestors().chain([change.path.clone()]))
            };
            let staying = BTreeSet::from_iter(staying.iter().flat_map(with_folders));
            let going = changes.into_iter().filter(|change| !staying.contains(&change.path));
            let edits =
                edits_of(going.map(|change| Change::new(change.path, change.new, change.old)));
            let draft = self.trees.draft()?;
            tree = draft.edit(tree, &edits)?;
            draft.save()?;
        }
        if tree == before {
            return Ok(());
        }
        let previous = self.history.members[previous].task.clone();
        let was_here = self.is_here();
        self.record(CheckoutEvent::Replaced { task: previous, tree })?;
        // At once, since a person's edits to a folder that is out of date would be overwritten later.
        if was_here { self.bring_back() } else { Ok(()) }
    }
}

/// Two folders count as the same whatever they hold.
fn is_same(one: Option<Entry>, other: Option<Entry>) -> bool {
    one == other || [one, other].iter().all(|entry| entry.is_some_and(Entry::is_folder))
}
