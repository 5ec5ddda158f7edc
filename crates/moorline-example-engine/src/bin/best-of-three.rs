//! Makes three attempts at a job, each in a folder of its own, and lands the one that scores best.
#![allow(clippy::print_stdout)]

use std::env;

use moorline::flow::{Flow, Landing, Result};
use moorline::{BackendKind, Environment, Moorline};

/// `score` is a command that prints a number. An attempt on which it fails is out.
async fn best_of_three(flow: Flow, job: &str, score: &str) -> Result<String> {
    let mut planner = flow.agent("agent").isolated();
    planner
        .ask("plan", format!("Look around and plan this job, but change nothing yet: {job}"))
        .await?;
    let attempts = flow.each(1..=3, 3, async |flow, number| {
        let mut coder = planner.fork(&flow);
        coder.ask("work", format!("Now do it. This is attempt {number} of 3.")).await?;
        let output = coder.run("score", moorline::flow::Command::new(score).repeatable()).await?;
        let points: f64 =
            if output.succeeded() { output.text.trim().parse()? } else { Err(output.text)? };
        Ok((points, number, coder))
    });
    let best = attempts.await.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0));
    let (points, number, mut coder) = best.ok_or("no attempt got a score")?;
    coder.land("land", Landing::new()).await?;
    Ok(format!("attempt {number} won with {points}"))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [backend, job, score] = &Vec::from_iter(env::args().skip(1))[..] else {
        anyhow::bail!("usage: best-of-three http|claude|codex|gemini JOB SCORE");
    };
    let agent = moorline::Profile::from(backend.parse::<BackendKind>()?);
    let agent = agent.with(|settings| settings.model = env::var("MODEL").ok());
    let moorline =
        Moorline::builder(Environment::from_process()).agent("agent", agent).open().await?;
    let request = moorline.flow(".", "best of three").key(job);
    println!("{}", request.run(async |flow| best_of_three(flow, job, score).await).await?);
    Ok(())
}
