//! Exit codes, and the errors that lead to them.

use std::process::ExitCode;

use moorline::Error;
use moorline_backend_http::SelectError;
use moorline_checkout::CheckoutError;
use moorline_checkpoint::CheckpointError;
use moorline_engine::{Ending, EngineError, Pause, Settlement};
use moorline_store::StoreError;

use crate::output::{self, BAD, styled};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Done,
    /// Failed, cancelled, paused or refused.
    Failed,
    Usage,
    /// A wait timed out or a bound tripped.
    Bounded,
    Signal(u8),
}

impl Exit {
    pub(crate) fn of(settlement: &Settlement) -> Self {
        match (settlement.state, settlement.stopped_by) {
            (Ending::Succeeded, _) => Self::Done,
            (_, Some(_)) => Self::Bounded,
            (_, None) => Self::Failed,
        }
    }

    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed => 1,
            Self::Usage => 2,
            Self::Bounded => 3,
            Self::Signal(number) => 128 + number,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit.code())
    }
}

/// Why a verb did nothing.
#[derive(Debug)]
pub(crate) struct Failure {
    exit: Exit,
    code: String,
    message: String,
}

impl Failure {
    fn new(exit: Exit, code: impl ToString, message: impl ToString) -> Self {
        Self { exit, code: code.to_string(), message: message.to_string() }
    }

    pub(crate) fn usage(message: impl ToString) -> Self {
        Self::new(Exit::Usage, "usage", message)
    }

    pub(crate) fn refused(message: impl ToString) -> Self {
        Self::new(Exit::Failed, "refused", message)
    }

    pub(crate) fn report(self, json: bool) -> Exit {
        output::note(format_args!("{} {}", styled(BAD, "error:"), output::safe(&self.message)));
        if json {
            output::json(&moorline_protocol::Failure::new(self.code, self.message));
        }
        self.exit
    }
}

impl From<EngineError> for Failure {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::EmptyPrompt
            | EngineError::BadMessageId
            | EngineError::IsQuestion(..)
            | EngineError::TooLarge { .. }
            | EngineError::Unstorable(_) => Self::usage(error),
            EngineError::Store(StoreError::NotFound(_)) | EngineError::UnknownMessage(..) => {
                Self::new(Exit::Failed, "not_found", error)
            }
            EngineError::Store(StoreError::Closed(task)) => Self::refused(format_args!(
                "refused: task {task} has settled and takes nothing more; go on with `moorline spawn --continue {task} PROMPT`"
            )),
            EngineError::Attached(_) => Self::new(Exit::Failed, "running", error),
            EngineError::Store(_) | EngineError::Unreadable { .. } => {
                let pause = Pause::from(error);
                Self::new(Exit::Failed, pause.code, pause.error)
            }
            _ => Self::refused(error),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        EngineError::from(error).into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Engine(error) => error.into(),
            Error::Provider(
                SelectError::NoProvider | SelectError::NoBaseUrl | SelectError::NoKey { .. },
            ) => Self::new(
                Exit::Failed,
                "provider",
                format_args!("{error}\nTo see Moorline work with no key, run `moorline demo`."),
            ),
            Error::NoTask(_) => Self::new(Exit::Failed, "not_found", error),
            Error::Running(_) => Self::new(Exit::Failed, "running", error),
            Error::Checkout(CheckoutError::Checkpoint(error)) => Error::Checkpoint(error).into(),
            Error::Checkout(CheckoutError::Invalid(_)) => Self::usage(error),
            Error::Checkpoint(CheckpointError::Io { .. })
            | Error::Checkout(CheckoutError::Io { .. }) => {
                Self::new(Exit::Failed, "storage", error)
            }
            Error::Checkpoint(CheckpointError::Corrupt(_)) => {
                Self::new(Exit::Failed, "corrupt", error)
            }
            Error::Checkpoint(
                CheckpointError::UnknownPath(_) | CheckpointError::OutsideFolder(_),
            ) => Self::usage(error),
            Error::Workspace(_)
            | Error::Checkpoint(_)
            | Error::Checkout(_)
            | Error::Check { .. }
            | Error::NotIsolated(_)
            | Error::Unlanded(_)
            | Error::Unresolved { .. }
            | Error::Internal(_)
            | Error::NewerSetting(_)
            | Error::NoFiles { .. }
            | Error::Unsettled(_)
            | Error::Unsaved(_) => Self::refused(error),
            _ => Self::usage(error),
        }
    }
}

#[tokio::test]
async fn a_panic_is_a_failure_and_not_a_wrong_invocation() {
    let panicked = tokio::spawn(async { panic!("a bug") }).await.unwrap_err();
    assert_eq!(Failure::from(Error::from(panicked)).exit, Exit::Failed);
}
