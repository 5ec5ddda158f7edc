#![doc = include_str!("../README.md")]

mod changes;
mod intricacy;
mod journal;
mod landing;
mod machine;
mod outcomes;
mod receipts;
mod schema;
mod views;

pub use changes::{Collected, Diff, FileChange, PathChange, RewindRefused, Rewound, SkippedPath};
pub use intricacy::{TooIntricate, check_intricacy};
pub use journal::JournalRecord;
pub use landing::{LandRefused, LandState, Landed};
pub use machine::{
    Canaries, CanaryResult, CanaryState, Checkup, Completions, DamagedTask, Demo, Finding, ManPage,
    ManPages, SignedIn, TrustGrant,
};
pub use moorline_engine::{
    Bound, CheckResult, Denial, Ending, MessageId, Pause, PauseCode, Record, Settlement, State,
};
pub use moorline_store::TaskId;
pub use outcomes::{
    Failure, Paused, PendingApproval, Settled, StopCause, TimedOut, Unfinished, Waited,
};
pub use receipts::{
    Answered, CancelRequested, Receipt, Removed, Sent, SpansSent, Spawned, Submitted,
};
pub use schema::schema;
pub use views::{
    Inbox, InboxMessage, MessageState, Standing, TaskDetails, TaskList, TaskRow, WaitingFor,
};
