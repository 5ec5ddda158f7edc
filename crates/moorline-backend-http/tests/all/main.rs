#![allow(clippy::unwrap_used, missing_docs)]

mod codex;
mod compaction;
mod conformance;
mod control;
mod failures;
mod quirks;
mod requests;
mod resume;
mod selection;
mod support;
