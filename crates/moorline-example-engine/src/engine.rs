//! The engine. It knows the seam and no backend.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use moorline_backend::{
    AgentBackend, Capability, EventKind, Feature, History, SessionSpec, TurnResult,
};
use serde_json::json;

use crate::tools::Files;

const ROUNDS: u32 = 3;

/// Returns the round in which the work passed.
pub(crate) async fn run(backend: &dyn AgentBackend, folder: &Path, job: &str) -> Result<u32> {
    let verdict = json!({
        "type": "object",
        "properties": {"passed": {"type": "boolean"}, "feedback": {"type": "string"}},
        "required": ["passed", "feedback"],
        "additionalProperties": false,
    });
    let (mut prompt, mut work) = (job.to_owned(), History::new());
    for round in 1..=ROUNDS {
        let worker = SessionSpec::new("worker", folder).with_prompt(prompt);
        turn(backend, worker, &mut work).await?;

        let validator = SessionSpec::new(format!("validator-{round}"), folder)
            .with_prompt(format!("Judge whether this job has been done in this folder: {job}"))
            .with_capability(Capability::ReadOnly)
            .with_output_schema(verdict.clone());
        let result = turn(backend, validator, &mut History::new()).await?;
        let verdict = result.structured.context("the validator gave no verdict")?;
        if verdict["passed"] == true {
            return Ok(round);
        }
        prompt = format!("A review found this. Please put it right: {}", verdict["feedback"]);
    }
    bail!("the work did not pass in {ROUNDS} rounds")
}

/// Runs one more turn of the conversation in `history`.
async fn turn(
    backend: &dyn AgentBackend,
    mut spec: SessionSpec,
    history: &mut History,
) -> Result<TurnResult> {
    spec.history = history.clone();
    // An agent CLI brings its own tools.
    if backend.features().has(Feature::HostTools) {
        spec.tools = Some(Files::new(&spec.cwd, spec.capability));
    }
    let mut session = backend.start(spec).await?;
    let mut outcome = None;
    while let Some(event) = session.next_event().await? {
        if let EventKind::Result(result) = &event.kind {
            outcome = Some(result.clone());
        }
        history.push(event.kind);
    }
    let result = outcome.context("the agent stopped with no result")?;
    ensure!(!result.is_error, "{}", result.text);
    Ok(result)
}
