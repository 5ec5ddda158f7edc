#![doc = include_str!("../README.md")]

mod attachment;
mod connect;
mod database;
mod listener;
mod migrate;
mod store;

pub use store::{PostgresStore, PostgresStoreBuilder};
