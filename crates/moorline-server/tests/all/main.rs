//! The server over the mock backend. The protocols' details, and kills, are tested end to end through the command.
#![allow(clippy::unwrap_used)]

mod limits;
mod messages;
mod support;
