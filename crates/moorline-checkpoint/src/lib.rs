#![doc = include_str!("../README.md")]

// The modules are listed from the bottom up, and import one another in no circle.

// Paths, errors and small tools.
mod conflict;
mod disk;
mod error;
mod file_time;
mod folder_lock;
mod log;
mod metrics;
mod path;
mod pool;
mod stamp;

// What is stored: contents, trees, changes and git's state, and the records that name them.
mod bundle;
mod change;
mod entry;
mod git;
mod ledger;
mod objects;
mod spool;
mod trail;
mod tree;
mod worktree;

// The store, and reading and writing whole folders.
mod apply;
mod file_plan;
mod neighbours;
mod options;
mod scan;
mod store;

// Recording what a session does.
mod attribution;
mod timeline;

// What can be done with the records.
mod collect;
mod diff;
mod displaced;
mod hunks;
mod patch;
mod rewind;
mod selection;
mod travel;
pub mod trees;
mod turn;

pub use bundle::Bundle;
pub use change::ChangeKind;
pub use collect::Collected;
pub use conflict::Conflict;
pub use diff::{DiffOptions, DiffReport};
pub use entry::{SkipReason, Skipped};
pub use error::CheckpointError;
pub use folder_lock::FolderLock;
pub use git::{GitStatus, IndexWatch};
pub use hunks::{Author, Hunk, HunkTracker};
pub use metrics::CheckpointMetrics;
pub use options::CheckpointOptions;
pub use patch::FileDiff;
pub use rewind::{PathChange, RewindNote, RewindOptions, RewindReport};
pub use store::{Checkpoints, SnapshotStats};
pub use timeline::{Timeline, Work};
pub use travel::Restored;
pub use turn::TurnRecord;
