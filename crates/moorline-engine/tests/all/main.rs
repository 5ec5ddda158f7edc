//! The engine over the mock backend. Kills are tested end to end, through the command.
#![allow(clippy::unwrap_used)]

mod collecting;
mod conversations;
mod damage;
mod glances;
mod messages;
mod runner;
mod support;
mod turns;
