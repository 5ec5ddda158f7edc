//! Tasks as text for a person. Each view is a fold over journal records and their actions, and so the same on every backend.

pub(crate) mod call;
pub(crate) mod changes;
pub(crate) mod closing;
mod edit;
pub(crate) mod list;
mod open_calls;
pub(crate) mod progress;
pub(crate) mod transcript;
pub(crate) mod words;

/// For a file or a pipe.
const WIDTH_OF_A_LOG: usize = 160;
const NARROWEST: usize = 30;

/// How many columns a view on this stream has.
pub(crate) fn width_for(stream: impl std::os::fd::AsFd) -> usize {
    crate::output::width_of(stream).map_or(WIDTH_OF_A_LOG, |columns| columns.max(NARROWEST))
}
