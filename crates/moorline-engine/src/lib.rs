#![doc = include_str!("../README.md")]

mod answers;
mod backlog;
mod collect;
mod conversation;
mod damage;
mod driver;
mod engine;
mod error;
mod family;
mod fitting;
mod host;
mod inspect;
mod journal;
mod ledger;
mod mailbox;
mod message;
mod outcome;
mod parked;
mod record;
mod rig;
mod runner;
mod signals;
mod task;
mod turn;
mod wait;

pub use collect::Collection;
pub use engine::{Cancellation, Engine, MAX_MEMORY_BYTES, MAX_MESSAGE_BYTES};
pub use error::{EngineError, Relation};
pub use inspect::{Follower, MessageView, TaskView};
pub use message::{Delivery, Message, MessageId};
pub use outcome::{Bound, Ending, Outcome, Pause, PauseCode, Settlement, State};
pub use record::{Entry, Record};
pub use rig::{Provisioner, Rig, Site, Snapshots, Teardown};
pub use runner::{Preparation, Run, Runner, RunnerBuilder, RunnerError, RunnerStats};
pub use task::{FORMAT, Task, TaskOptions, TaskRequest};
pub use wait::WaitOptions;
