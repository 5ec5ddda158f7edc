#![doc = include_str!("../README.md")]

pub mod crash_sweep;
pub mod log;
mod small;
pub mod watch;

pub use small::read_small;
