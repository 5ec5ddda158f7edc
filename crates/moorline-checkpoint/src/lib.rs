#![doc = include_str!("../README.md")]

mod change;
mod collect;
mod diff;
mod disk;
mod error;
mod git;
mod hunks;
mod ledger;
mod log;
mod metrics;
mod objects;
mod path;
mod power_loss;
mod rewind;
mod scan;
mod store;
mod timeline;
mod travel;
mod tree;
mod worktree;

pub use collect::Collected;
pub use diff::{ChangeKind, FileDiff};
pub use error::CheckpointError;
pub use hunks::{Author, Hunk, HunkTracker};
pub use metrics::CheckpointMetrics;
pub use rewind::{Conflict, PathChange, RewindNote, RewindOptions, RewindReport};
pub use store::{CheckpointOptions, Checkpoints, SnapshotStats};
pub use timeline::{Timeline, TurnRecord};
pub use travel::{Bundle, Restored};
pub use tree::{SkipReason, Skipped};
