#![doc = include_str!("../README.md")]

mod answer;
mod branches;
mod command;
mod conversation;
mod error;
mod flow;
mod host;
mod landing;
mod name;
mod order;
mod races;
mod replay;
mod run;
mod step;

pub use answer::Answer;
pub use command::{Command, Output};
pub use conversation::Conversation;
pub use error::{BoxError, Result, RunError, StepError};
pub use flow::Flow;
pub use host::{Ask, Changes, Host, Shell};
pub use landing::{Landed, Landing, Obstacle};
pub use run::{run, run_attached};
