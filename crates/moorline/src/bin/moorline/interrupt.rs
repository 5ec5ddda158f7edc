//! SIGINT, SIGTERM and SIGHUP.

use tokio::signal::unix::{SignalKind, signal};

use crate::exit::{Exit, Failure};

/// From now on these signals no longer end the process, and the future gives the exit code for the first to come.
pub(crate) fn listen() -> Result<impl Future<Output = Exit> + Send + use<>, Failure> {
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::refused)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::refused)?;
    // Under `nohup` it stays ignored.
    let hangup = (!moorline_process::ignores_hangup()).then(|| signal(SignalKind::hangup()));
    let mut hangup = hangup.transpose().map_err(Failure::refused)?;
    Ok(async move {
        let kind = tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
            Some(()) = async { hangup.as_mut()?.recv().await } => SignalKind::hangup(),
        };
        Exit::Signal(kind.as_raw_value() as u8)
    })
}
