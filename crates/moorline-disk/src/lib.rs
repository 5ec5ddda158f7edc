#![doc = include_str!("../README.md")]

pub mod crash_sweep;
mod locked;
pub mod log;
mod small;
pub mod watch;

pub use locked::Locked;
pub use small::read_small;
