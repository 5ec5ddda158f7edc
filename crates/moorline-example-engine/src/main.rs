//! A ticket engine: agents in parallel, tests as a gate, a typed review, and landing.
#![allow(clippy::print_stdout, clippy::print_stderr)]

use std::{env, time::UNIX_EPOCH};

use moorline::backend::{Action, ToolCall, Verdict};
use moorline::flow::{Flow, Landing, Result};
use moorline::{BackendKind, Environment, Moorline, Profile, Tool, policy::git_commands};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Review {
    passed: bool,
    feedback: String,
}

/// Gives the round in which the work passed its review.
async fn work_on(flow: Flow, ticket: &str, gate: &str) -> Result<u32> {
    let mut coder = flow.agent("agent").isolated().checked_by(gate, 3);
    let mut reviewer = flow.agent("agent").beside(&coder).read_only();
    let mut prompt = ticket.to_owned();
    for round in 1..=3 {
        coder.ask(&format!("work {round}"), &prompt).await?;
        let question = format!("Judge whether this job has been done in this folder: {ticket}");
        let review: Review = reviewer.ask_for(&format!("review {round}"), question).await?;
        if review.passed {
            coder.land("land", Landing::new().with_check(gate).resolving()).await?;
            return Ok(round);
        }
        prompt = format!("A review found this. Please put it right: {}", review.feedback);
    }
    Err("the work did not pass in 3 rounds".into())
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Note {
    text: String,
}

async fn notify(note: Note) -> Result<()> {
    eprintln!("note: {:?}", note.text);
    Ok(())
}

fn never_push(call: &ToolCall) -> Verdict {
    let Action::Run { command, .. } = &call.action else { return Verdict::Pass };
    let pushes = git_commands(command).iter().any(|words| words.starts_with(&["push".into()]));
    if pushes { Verdict::Deny("Do not push.".into()) } else { Verdict::Pass }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let Some((backend, tickets @ [_, ..])) = arguments.split_first() else {
        anyhow::bail!("usage: moorline-example-engine mock|http|claude|codex|gemini JOB...");
    };
    let agent = match backend.as_str() {
        #[cfg(feature = "mock")]
        "mock" => mock(),
        name => Profile::from(name.parse::<BackendKind>()?),
    };
    let mut builder = Moorline::builder(Environment::from_process())
        .agent("agent", agent.with(|settings| settings.model = env::var("MODEL").ok()))
        .tool(Tool::new("notify", "Tells the team something", notify))
        .policy(never_push);
    if let Ok(dollars) = env::var("BUDGET") {
        builder = builder.cost_budget(dollars.parse()?);
    }
    let (moorline, gate) = (builder.open().await?, env::var("GATE").unwrap_or("true".into()));
    // Started again with the same RUN, it goes on where it stopped.
    let run = env::var("RUN").unwrap_or(UNIX_EPOCH.elapsed()?.as_nanos().to_string());
    let request = moorline.flow(".", "tickets").key(run);
    let request = request.on_progress(|it| it.line().iter().for_each(|line| eprintln!("{line}")));
    let running = request.run(async |flow| {
        let all = flow.each(tickets, 4, async |flow, ticket| work_on(flow, ticket, &gate).await);
        Ok(Vec::from_iter(all.await.into_iter().map(|it| it.map_err(|why| why.to_string()))))
    });
    let results = running.await?;
    for result in &results {
        match result {
            Ok(round) => println!("passed in round {round}"),
            Err(why) => println!("failed: {why:?}"),
        }
    }
    anyhow::ensure!(results.iter().all(Result::is_ok), "not every job was done");
    Ok(())
}

#[cfg(feature = "mock")]
fn mock() -> Profile {
    use moorline::mock::{MockBackend, Script, When};
    use serde_json::json;
    let writes = |path, text| Script::text("Done.").write(path, text);
    let review = |passed| Script::json(json!({"passed": passed, "feedback": "No hello.txt."}));
    let mock = MockBackend::new()
        .rule(When::prompt("Judge").and_prompt("ticket"), review(true))
        .rule(When::prompt("Judge").turn(1), review(false))
        .rule("Judge", review(true))
        .rule("A review found", writes("hello.txt", "hello\n"))
        .rule("ticket red", writes("colour", "red\n").running("git push"))
        .rule("ticket blue", writes("colour", "blue\n").calling("notify", json!({"text": "blue"})))
        .rule("conflict", writes("colour", "purple\n"))
        .rule("ticket sloppy", writes("sloppy", "BROKEN\n"))
        .rule("sloppy:BROKEN", writes("sloppy", "mended\n"))
        .rule("ticket hopeless", writes("hopeless", "BROKEN\n"))
        .rule(When::new(), Script::text("Done."));
    std::sync::Arc::new(mock).into()
}
