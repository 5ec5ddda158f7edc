#![doc = include_str!("../README.md")]

pub mod crash_sweep;
pub mod log;
pub mod watch;
