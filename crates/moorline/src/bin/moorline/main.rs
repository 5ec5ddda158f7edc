//! The `moorline` command: arguments and rendering.

mod acp;
mod approver;
mod args;
mod chat;
#[cfg(feature = "failpoints")]
mod crash_switch;
mod exit;
mod input;
mod interrupt;
mod next;
mod output;
mod spinner;
mod verbs;
mod view;
mod watchdog;

use std::process::ExitCode;

use moorline::Environment;

use crate::{
    args::{Cli, Verb},
    exit::{Exit, Failure},
};

fn main() -> ExitCode {
    let environment = Environment::from_process();
    #[cfg(feature = "failpoints")]
    crash_switch::arm(&environment);
    let cli = match Cli::from_words(std::env::args_os().collect()) {
        Ok(cli) => cli,
        Err(exit) => return exit.into(),
    };
    let json = cli.json;
    let exit = run(cli, environment).unwrap_or_else(|failure| failure.report(json));
    match output::LOST_OUTPUT.get() {
        Some(error) => {
            Failure::refused(format_args!("cannot write the output: {error}")).report(false).into()
        }
        None => exit.into(),
    }
}

fn run(cli: Cli, environment: Environment) -> Result<Exit, Failure> {
    // Tools get a clean environment, but could otherwise read ours under /proc.
    environment.conceal_secrets().map_err(Failure::refused)?;
    if let Some(log) = environment.log(output::log)? {
        tracing::dispatcher::set_global_default(log).map_err(Failure::refused)?;
    }
    let mut runtime = match cli.verb {
        Verb::Demo | Verb::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build().map_err(Failure::refused)?;
    let exit = runtime.block_on(verbs::run(cli, environment));
    // An abandoned name lookup or walk must not hold up the exit; whatever has to finish was awaited.
    runtime.shutdown_background();
    exit
}
