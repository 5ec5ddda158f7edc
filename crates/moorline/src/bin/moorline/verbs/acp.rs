//! Being an editor's agent.

use clap::Args;
use moorline::Settings;
use tokio_util::sync::CancellationToken;

use super::{Context, VerbResult};
use crate::{
    exit::{Exit, Failure},
    interrupt,
};

#[derive(Args)]
pub(crate) struct Acp {
    #[command(flatten)]
    settings: Settings,
}

pub(super) async fn run(context: &Context, Acp { settings }: Acp) -> VerbResult {
    let (signalled, stop) = (interrupt::listen()?, CancellationToken::new());
    let mut serving = std::pin::pin!(crate::acp::serve(&context.moorline, settings, &stop));
    let (served, exit) = tokio::select! {
        served = &mut serving => (served, Exit::Done),
        exit = signalled => {
            stop.cancel();
            (serving.await, exit)
        }
    };
    served
        .map(|()| exit)
        .map_err(|error| Failure::refused(format_args!("lost the editor: {error}")))
}
