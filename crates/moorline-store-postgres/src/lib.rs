#![doc = include_str!("../README.md")]

mod attachment;
mod connect;
mod database;
mod listener;
mod migrate;
mod options;
mod parameter;
mod passfile;
mod store;
mod tls;

pub use store::{PostgresStore, PostgresStoreBuilder};
