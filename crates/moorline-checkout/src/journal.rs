//! A checkout's journal: the events that are stored, and the state that they add up to.
//!
//! The trees named here hold nothing that a snapshot skipped. Paths start at the top of the checkout.

use std::collections::BTreeMap;

use moorline_checkpoint::trees::{Change, Id, RelPath};
use serde::{Deserialize, Serialize};

use crate::error::{Result, refused};

/// A file's size and the time that it was written, in nanoseconds.
pub(crate) type Stamp = (u64, u64);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CheckoutEvent {
    /// Its repository is ready, in the place where things are kept while the folder is away.
    Created(Box<Start>),
    /// The folder holds the latest tree, and these files that are too large for one.
    Filled {
        large: BTreeMap<RelPath, Stamp>,
    },
    /// The set-up command has run. What its first run changed is no task's work.
    SetUp {
        base: Option<Id>,
        /// What this run changed. After the first, only among the files that the first one changed.
        outputs: Vec<Change>,
    },
    /// It ran on another machine, and the folder is to hold what it made.
    SetUpElsewhere {
        base: Id,
        outputs: Vec<Change>,
    },
    Joined {
        task: String,
    },
    /// The folder was seen to hold this, beside changes to `unsaved` that no tree can hold.
    Saved {
        task: Option<String>,
        tree: Id,
        unsaved: Vec<RelPath>,
    },
    /// The task went on elsewhere, and the folder is to hold this.
    Replaced {
        task: String,
        tree: Id,
    },
    /// The task's changes were merged with others' for `resolver` to go on from, and the folder is to hold that.
    Rebased {
        resolver: String,
        base: Id,
        tree: Id,
        commit: Option<String>,
        conflicts: Vec<RelPath>,
    },
    /// The folder is being put away, with these paths that lie in it outside the tree.
    Leaving(Leftovers),
    Gone,
    /// Written before a landing or its undoing touches anything.
    Landing(Box<Landing>),
    /// The landing is over. It is not whole if someone changed one of its files at the last moment.
    Landed {
        is_whole: bool,
    },
    /// The landing was given up before it touched anything.
    Abandoned,
    /// The task's work is about to be rewound or put back, in a folder where later tasks have worked. The next change
    /// that is saved is that rewind's.
    Rewinding {
        task: String,
    },
    /// That rewind changed nothing.
    NotRewound,
    /// The task has been deleted.
    Left {
        task: String,
    },
}

impl CheckoutEvent {
    /// The trees that it names, which a collection must keep.
    pub(crate) fn trees(&self) -> Vec<Id> {
        match self {
            Self::Created(start) => {
                let inherited = start.landings.iter().map(|landing| landing.base_after);
                inherited.chain([start.base, start.tree]).collect()
            }
            Self::SetUp { base, .. } => Vec::from_iter(*base),
            Self::SetUpElsewhere { base, .. } => vec![*base],
            Self::Saved { tree, .. } | Self::Replaced { tree, .. } => vec![*tree],
            Self::Rebased { base, tree, .. } => vec![*base, *tree],
            Self::Landing(landing) => {
                let written = landing.files.iter().flat_map(|files| [files.from, files.to]);
                written.chain([landing.base_after]).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// What a checkout was made from.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) name: String,
    /// The top of the user's project, as an absolute path.
    pub(crate) project: RelPath,
    /// The way from the top to the folder that the task works in.
    pub(crate) prefix: RelPath,
    /// What the task's changes are measured from, and what the folder starts as. Only a fork's differ.
    pub(crate) base: Id,
    pub(crate) tree: Id,
    /// Where a new branch starts, and where the folder's own repository did. They differ after a merge was handed back.
    pub(crate) commit: Option<String>,
    pub(crate) commit_in_folder: Option<String>,
    /// The folder of git objects that its repository borrows, as a path in the checkouts' own.
    pub(crate) objects: Option<RelPath>,
    /// The project's files that are too large for a tree.
    pub(crate) large: Vec<RelPath>,
    /// The ignored paths that were copied. They never land, even once nothing ignores them.
    pub(crate) included: Vec<RelPath>,
    /// These three are those of the checkout that it forks.
    pub(crate) landings: Vec<Landing>,
    pub(crate) conflicts: Vec<RelPath>,
    pub(crate) generated: Vec<RelPath>,
    pub(crate) notices: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Destination {
    /// As an absolute path.
    pub(crate) top: RelPath,
    pub(crate) branch: Option<String>,
}

/// The whole plan of a landing, or of its undoing.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Landing {
    pub(crate) task: String,
    pub(crate) destination: Destination,
    /// The session whose work the writes are.
    pub(crate) session: String,
    pub(crate) is_undo: bool,
    /// What the next landing there measures changes from.
    pub(crate) base_after: Id,
    pub(crate) files: Option<FileWrites>,
    pub(crate) branch: Option<BranchMove>,
    /// For the report.
    pub(crate) paths: Vec<Change>,
}

/// Files that go from one tree to another.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FileWrites {
    /// As an absolute path.
    pub(crate) top: RelPath,
    pub(crate) from: Id,
    pub(crate) to: Id,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BranchMove {
    /// Commits. `None` where there is no such branch.
    pub(crate) old: Option<String>,
    pub(crate) new: Option<String>,
    /// If the branch is checked out: the top of that working tree, and what changes in its index.
    pub(crate) index: Option<(RelPath, Vec<Change>)>,
}

/// What becomes of the paths that lie in a folder outside its tree, when the folder is put away.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Leftovers {
    pub(crate) keep: Vec<RelPath>,
    pub(crate) delete: Vec<RelPath>,
}

/// Where a checkout's folder is.
#[derive(Clone, PartialEq)]
pub(crate) enum FolderPresence {
    Away,
    Here,
    /// It is here, but does not hold the latest tree yet.
    Behind,
    Leaving(Leftovers),
}

/// A task that has worked in the folder.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) task: String,
    /// What the folder held when it began and each time that it stopped.
    pub(crate) trees: Vec<Id>,
    pub(crate) unsaved: Vec<RelPath>,
    pub(crate) has_left: bool,
    /// Its trees do not show a later rewind of its work or of an earlier task's. Only the latest member's do.
    pub(crate) is_outdated: bool,
    /// An earlier task has changed the folder since this one joined.
    pub(crate) has_others_work: bool,
    /// What the folder held before and after each rewind of an earlier task, while this one was the latest.
    pub(crate) others_rewinds: Vec<(Id, Id)>,
}

/// A landing that has not been undone.
#[derive(Clone)]
pub(crate) struct PastLanding {
    pub(crate) landing: Landing,
    /// Whether later landings measure their changes from it.
    pub(crate) moves_base: bool,
    pub(crate) is_inherited: bool,
}

/// A checkout's state after all of its events.
pub(crate) struct History {
    pub(crate) start: Start,
    pub(crate) base: Id,
    pub(crate) commit: Option<String>,
    pub(crate) tree: Id,
    pub(crate) unsaved: Vec<RelPath>,
    pub(crate) large: BTreeMap<RelPath, Stamp>,
    pub(crate) presence: FolderPresence,
    pub(crate) needs_set_up: bool,
    /// The files that the first set-up changed, and what the last one made of them anew.
    pub(crate) generated: Vec<RelPath>,
    pub(crate) regenerated: Vec<Change>,
    /// Whether it holds anything but its base.
    pub(crate) is_used: bool,
    pub(crate) members: Vec<Member>,
    /// The position of the last member that was given a merge to resolve. Landing an earlier one lands this one.
    pub(crate) resolver: Option<usize>,
    /// The merge that it was given.
    pub(crate) to_resolve: Option<Id>,
    pub(crate) conflicts: Vec<RelPath>,
    pub(crate) done: Vec<PastLanding>,
    pub(crate) pending: Option<Landing>,
    /// The earlier task that is being rewound, or was when its process died.
    pub(crate) rewinding: Option<String>,
}

impl History {
    /// `None` if the checkout was never made.
    pub(crate) fn of(events: Vec<CheckoutEvent>) -> Option<Self> {
        let mut events = events.into_iter();
        let CheckoutEvent::Created(start) = events.next()? else { return None };
        let inherit = |landing| PastLanding { landing, moves_base: true, is_inherited: true };
        let mut history = Self {
            base: start.base,
            commit: start.commit.clone(),
            tree: start.tree,
            unsaved: Vec::new(),
            large: BTreeMap::new(),
            presence: FolderPresence::Away,
            needs_set_up: true,
            generated: start.generated.clone(),
            regenerated: Vec::new(),
            is_used: start.base != start.tree,
            members: Vec::new(),
            resolver: None,
            to_resolve: None,
            conflicts: start.conflicts.clone(),
            done: start.landings.iter().cloned().map(inherit).collect(),
            pending: None,
            rewinding: None,
            start: *start,
        };
        events.for_each(|event| history.apply(event));
        Some(history)
    }

    pub(crate) fn apply(&mut self, event: CheckoutEvent) {
        match event {
            CheckoutEvent::Created(_) => {}
            CheckoutEvent::Filled { large } => {
                self.needs_set_up |= self.presence == FolderPresence::Away;
                (self.presence, self.large) = (FolderPresence::Here, large);
            }
            CheckoutEvent::SetUp { base: Some(base), outputs } => {
                self.begin_with(base, outputs);
                self.needs_set_up = false;
            }
            CheckoutEvent::SetUpElsewhere { base, outputs } => {
                self.begin_with(base, outputs);
                self.fall_behind();
            }
            CheckoutEvent::SetUp { base: None, outputs } => {
                (self.regenerated, self.needs_set_up) = (outputs, false);
            }
            CheckoutEvent::Joined { task } => drop(self.join(task)),
            CheckoutEvent::Saved { task, tree, unsaved } => {
                self.unsaved = unsaved;
                if let Some(rewound) = self.rewinding.take_if(|_| tree != self.tree) {
                    self.note_rewind(&rewound, tree);
                }
                self.hold(task, tree);
            }
            CheckoutEvent::Replaced { task, tree } => {
                self.hold(Some(task), tree);
                self.fall_behind();
            }
            CheckoutEvent::Rebased { resolver, base, tree, commit, conflicts } => {
                (self.base, self.commit, self.conflicts) = (base, commit, conflicts);
                self.done.iter_mut().for_each(|done| done.moves_base = false);
                // A task's resolver always has the same name, so this may be a deleted one's.
                if self.position(&resolver).is_some_and(|at| self.members[at].has_left) {
                    self.add_member(resolver.clone());
                }
                self.hold(Some(resolver.clone()), tree);
                (self.resolver, self.to_resolve) = (self.position(&resolver), Some(tree));
                self.fall_behind();
            }
            CheckoutEvent::Leaving(leftovers) => self.presence = FolderPresence::Leaving(leftovers),
            CheckoutEvent::Gone => self.presence = FolderPresence::Away,
            CheckoutEvent::Landing(landing) => self.pending = Some(*landing),
            CheckoutEvent::Landed { is_whole } => match self.pending.take() {
                Some(undo) if undo.is_undo => drop(self.done.pop()),
                Some(landing) => {
                    self.done.push(PastLanding {
                        landing,
                        moves_base: is_whole,
                        is_inherited: false,
                    });
                }
                None => {}
            },
            CheckoutEvent::Abandoned => self.pending = None,
            CheckoutEvent::Rewinding { task } => self.rewinding = Some(task),
            CheckoutEvent::NotRewound => self.rewinding = None,
            CheckoutEvent::Left { task } => self.join(task).has_left = true,
        }
    }

    /// Notes that a rewind of `task` has left the folder holding `tree`.
    fn note_rewind(&mut self, task: &str, tree: Id) {
        let latest = self.members.iter().rposition(|member| !member.has_left);
        let (Some(first), Some(latest)) = (self.position(task), latest) else { return };
        for member in self.members[..latest].iter_mut().skip(first) {
            member.is_outdated = true;
        }
        self.members[latest].others_rewinds.push((self.tree, tree));
    }

    fn begin_with(&mut self, base: Id, outputs: Vec<Change>) {
        (self.base, self.tree) = (base, base);
        self.members.iter_mut().for_each(|member| member.trees.push(base));
        self.generated.extend(outputs.into_iter().map(|change| change.path));
    }

    fn join(&mut self, task: String) -> &mut Member {
        let at = self.position(&task).unwrap_or_else(|| self.add_member(task));
        &mut self.members[at]
    }

    fn add_member(&mut self, task: String) -> usize {
        self.members.push(Member {
            task,
            trees: vec![self.tree],
            unsaved: self.unsaved.clone(),
            has_left: false,
            is_outdated: false,
            has_others_work: false,
            others_rewinds: Vec::new(),
        });
        self.members.len() - 1
    }

    /// Takes `tree` as what the folder holds, and as the latest work of `task`.
    fn hold(&mut self, task: Option<String>, tree: Id) {
        let has_changed = tree != self.tree;
        self.is_used |= has_changed;
        self.tree = tree;
        if let Some(task) = task {
            let later = self.position(&task).map_or(self.members.len(), |at| at + 1);
            self.members[later..]
                .iter_mut()
                .for_each(|member| member.has_others_work |= has_changed);
            let unsaved = self.unsaved.clone();
            let member = self.join(task);
            member.trees.push(tree);
            (member.unsaved, member.is_outdated) = (unsaved, false);
        }
    }

    fn fall_behind(&mut self) {
        if self.presence == FolderPresence::Here {
            self.presence = FolderPresence::Behind;
        }
    }

    pub(crate) fn position(&self, task: &str) -> Option<usize> {
        self.members.iter().rposition(|member| member.task == task)
    }

    /// Refuses to `verb` the member at this position if its files are known only as they were before a rewind.
    pub(crate) fn require_up_to_date(&self, position: usize, verb: &str) -> Result<()> {
        let Member { task, is_outdated, .. } = &self.members[position];
        match self.latest() {
            Some(latest) if *is_outdated && latest.task != *task => refused(format_args!(
                "a rewind has changed the work of task {task} since later tasks began in its folder; {verb} task {}, which has the files as they are now",
                latest.task
            )),
            _ => Ok(()),
        }
    }

    /// The member whose files stand for those of the one at this position: itself, or the last that was given a merge to resolve.
    pub(crate) fn stand_in(&self, position: usize) -> Result<&Member> {
        let member = &self.members[position];
        let Some(resolver) = self.resolver.filter(|&at| at > position) else { return Ok(member) };
        match self.latest().filter(|_| self.members[resolver].has_left) {
            None => Ok(&self.members[resolver]),
            Some(latest) if latest.task == member.task => Ok(member),
            Some(latest) => refused(format_args!(
                "the changes of task {} were merged by a task that has been removed; use task {}, which has the files as they are now",
                member.task, latest.task
            )),
        }
    }

    /// The newest task that has not been deleted. What the folder holds counts as its work.
    pub(crate) fn latest(&self) -> Option<&Member> {
        self.members.iter().rfind(|member| !member.has_left)
    }
}

impl Member {
    /// What the folder held when it began.
    pub(crate) fn first_tree(&self) -> Id {
        self.trees.first().copied().unwrap_or_default()
    }

    /// What the folder held when it last stopped.
    pub(crate) fn tree(&self) -> Id {
        self.trees.last().copied().unwrap_or_default()
    }
}
