//! SIGINT, SIGTERM and SIGHUP.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::exit::{Exit, Failure};

/// Once this has been made, these signals no longer end the process.
pub(crate) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
}

pub(crate) const INTERRUPTED: Exit = exit_for(SignalKind::interrupt());

const fn exit_for(kind: SignalKind) -> Exit {
    Exit::Signal(kind.as_raw_value() as u8)
}

impl Signals {
    pub(crate) fn catch() -> Result<Self, Failure> {
        let catch = |kind| signal(kind).map_err(Failure::refused);
        // Under `nohup` it stays ignored.
        let hangup = (!moorline_process::ignores_hangup()).then(|| catch(SignalKind::hangup()));
        Ok(Self {
            interrupt: catch(SignalKind::interrupt())?,
            terminate: catch(SignalKind::terminate())?,
            hangup: hangup.transpose()?,
        })
    }

    /// The exit code for the next to come. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Exit {
        exit_for(tokio::select! {
            _ = self.interrupt.recv() => SignalKind::interrupt(),
            _ = self.terminate.recv() => SignalKind::terminate(),
            Some(()) = async { self.hangup.as_mut()?.recv().await } => SignalKind::hangup(),
        })
    }
}

/// From now on these signals no longer end the process, and the future gives the exit code for the first to come.
pub(crate) fn listen() -> Result<impl Future<Output = Exit> + Send + use<>, Failure> {
    let mut signals = Signals::catch()?;
    Ok(async move { signals.next().await })
}
