//! Runs the continuity canaries against an A2A runtime.

use std::time::Duration;

use clap::Args;
use moorline::{Environment, Settings};
use moorline_canary::{Canary, Simulator, Verdict};
use moorline_protocol::{CanaryResult, CanaryState};

use super::VerbResult;
use crate::{
    exit::{Exit, Failure},
    output::{self, BAD, GOOD, safe, styled},
};

#[derive(Args)]
pub(crate) struct Canaries {
    /// The runtime (default: RUNTIME_URL); MOORLINE_SERVE_TOKEN is sent as its bearer token
    url: Option<String>,
    /// How long one call may take
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = Settings::parse_duration)]
    timeout: Duration,
}

pub(super) async fn run(environment: &Environment, arguments: Canaries, json: bool) -> VerbResult {
    let url = arguments
        .url
        .or(environment.get("RUNTIME_URL"))
        .ok_or(Failure::usage("give the runtime's URL, or set RUNTIME_URL"))?;
    let mut runtime = Simulator::new(&url).map_err(Failure::usage)?.with_timeout(arguments.timeout);
    if let Some(token) = environment.get("MOORLINE_SERVE_TOKEN") {
        runtime = runtime.with_token(token.trim());
    }
    let mut results = Vec::new();
    for canary in Canary::ALL {
        let (state, word, detail) = match canary.run(&runtime).await {
            Ok(Verdict::Passed) => (CanaryState::Passed, "passed", None),
            Ok(Verdict::Failed(why)) => (CanaryState::Failed, "failed", Some(why)),
            Err(fault) => (CanaryState::Error, "error", Some(fault.to_string())),
        };
        if !json {
            let word = styled(if detail.is_none() { GOOD } else { BAD }, format_args!("{word:<6}"));
            let detail =
                detail.as_ref().map(|detail| format!(": {}", safe(detail))).unwrap_or_default();
            output::line(format_args!("{word} {canary}{detail}"));
        }
        results.push(CanaryResult::new(canary.to_string(), state, detail));
    }
    let report = moorline_protocol::Canaries::new(results);
    if json {
        output::json(&report);
    }
    Ok(if report.passed { Exit::Done } else { Exit::Failed })
}
