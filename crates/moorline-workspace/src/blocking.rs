//! Runs file I/O off the async threads. All of this crate's async code does its file work through here.

use std::io;

/// Runs `work` off the async threads, in the current span. Once begun it runs to its end, even if
/// the future is dropped. The error stands for a panic, or for a runtime that is shutting down.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let span = tracing::Span::current();
    let done = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    Ok(done.inspect_err(|error| tracing::warn!(%error, "blocking work did not finish"))?)
}
