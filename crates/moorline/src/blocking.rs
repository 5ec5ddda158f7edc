//! Keeps file work off the async threads.

use crate::Error;

/// Runs work that waits for the disk away from the async threads.
pub(crate) async fn blocking<T, E>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Error>
where
    T: Send + 'static,
    E: Into<Error> + Send + 'static,
{
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?.map_err(Into::into)
}

#[tokio::test]
async fn a_panic_is_an_internal_error_and_not_the_callers_mistake() {
    let outcome = blocking(|| -> Result<(), Error> { panic!("a bug") }).await;
    assert!(matches!(outcome, Err(Error::Internal(_))), "{outcome:?}");
}
