#![doc = include_str!("../README.md")]

mod cancel;
mod content;
mod error;
mod fuzzy;
#[cfg(feature = "symbols")]
mod index;
mod live;
#[cfg(any(feature = "symbols", feature = "lsp"))]
mod location;
#[cfg(feature = "lsp")]
mod lsp;
mod scope;
#[cfg(any(feature = "symbols", feature = "lsp"))]
#[cfg_attr(not(feature = "symbols"), allow(dead_code, reason = "only the index reads all of it"))]
mod tracker;

pub use cancel::Cancel;
pub use content::{ContentBatch, ContentSearch, Line, Totals};
pub use error::SearchError;
pub use fuzzy::{FileMatch, FindOptions, Found, find};
#[cfg(feature = "symbols")]
pub use index::{CodeIndex, IndexChanges, Occurrences, Role, Symbol};
pub use live::{FileBatch, FileSearches, SearchId, SearchOwner};
#[cfg(any(feature = "symbols", feature = "lsp"))]
pub use location::{Location, Position};
#[cfg(feature = "lsp")]
pub use lsp::{Diagnostic, LanguageServer, LanguageServerConfig, LanguageServers, Locations};
pub use scope::Scope;
