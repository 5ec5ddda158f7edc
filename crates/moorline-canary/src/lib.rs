#![doc = include_str!("../README.md")]

mod canary;
mod simulator;

pub use canary::{Canary, Verdict};
pub use simulator::{Error, File, Reply, Simulator};
