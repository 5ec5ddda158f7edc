//! The flow that `flows.rs` strikes. Every effect appends its name to `log`, so one that runs twice shows.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

#[path = "../../../crates/moorline/src/bin/moorline/crash_switch.rs"]
mod crash_switch;

use std::{fs::File, io::Write};

use moorline::{
    BackendKind, Environment, Moorline, Profile,
    flow::{Command, Flow, Landing, Result, StepError},
};

/// Gives the names of the steps that were cut off.
async fn work(flow: Flow) -> Result<Vec<String>> {
    let append = async { Ok(writeln!(File::options().append(true).open("log")?, "step")?) };
    let step = flow.step("step", append).await;
    let command = flow.run("command", Command::new("echo command >> log")).await.map(drop);
    let mut cut_off = Vec::new();
    for (name, result) in [("step", step), ("command", command)] {
        match result {
            Err(StepError::CutOff { .. }) => cut_off.push(name.to_owned()),
            result => result?,
        }
    }
    let mut coder = flow.agent("coder").isolated();
    coder.ask("work", "agent").await?;
    coder.land("land", Landing::new()).await?;
    Ok(cut_off)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let environment = Environment::from_process();
    crash_switch::arm(&environment);
    let coder = Profile::from(BackendKind::Http).model("test-model");
    let moorline = Moorline::builder(environment).agent("coder", coder).open().await?;
    println!("cut off: {}", moorline.flow(".", "struck").run(work).await?.join(" "));
    Ok(())
}
