#![doc = include_str!("../README.md")]

#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
mod file;
mod id;
mod record;
mod store;

pub use error::StoreError;
pub use file::FileStore;
pub use id::{MalformedHandle, TaskId, WorkspaceKey};
pub use record::{Damage, MAX_RECORD_BYTES, Page, Position, Record};
pub use store::{
    Attachment, Changes, Created, Interest, ListQuery, Listing, MemoryKeys, NewTask, Store,
};
