//! Finishing unattended, on the agent CLIs.

use std::time::Duration;

use moorline_e2e::scene::Json;
use moorline_fake_provider::{ApiError, FakeProvider, Reply, Script, Usage, When};
use serde_json::json;

use super::{Agent, scene};
use crate::cli::of_type;

/// The agent takes over from the http backend, mends a failed check, meets a limit of its own, and spends the budget.
pub(super) fn a_quota_hands_over_and_the_check_and_the_budget_bind(agent: Agent) {
    let dollar = |reply: Reply| reply.with_usage(Usage::new(1000, 0));
    let limit = ApiError::rate_limit().retry_after(Duration::from_secs(1));
    let mut scene = scene([]);
    scene.fake.set_script(
        Script::new()
            .rule(When::new().user_contains("toil"), dollar(Reply::run("date +%N")))
            .rule(
                When::new().user_contains("for free"),
                Reply::run("date +%N").with_usage(Usage::new(0, 0)),
            )
            .rule(When::new().user_contains("limited"), Reply::error(limit))
            .rule(
                When::new().user_contains("check failed").step(1),
                dollar(Reply::run("touch ../outside mended")),
            )
            .default_reply(dollar(Reply::text("done"))),
    );
    let first =
        FakeProvider::start([Reply::run("echo once >> effects"), Reply::error(ApiError::quota())])
            .unwrap();
    let (name, model, url) = (agent.name(), agent.model(), scene.fake.url());
    let config = format!(
        "prices.'{model}' = {{ input = 1000, output = 0 }}\n\
         [agents.cli]\nbackend = '{name}'\nmodel = '{model}'\nbase-url = '{url}'\nmax-retries = 0"
    );
    scene.write("../config/config.toml", config);
    scene.set_env("MOORLINE_BASE_URL", first.url());

    let settled = scene.json(
        &[
            "spawn",
            "go on",
            "--model",
            "m",
            "--fallback",
            "cli",
            "--check",
            "test -e mended && touch checked",
        ],
        0,
    );
    settled.has(json!({"agent": "cli", "check": {"passed": true, "attempts": 2}}));
    assert_eq!(scene.read("effects"), "once\n");
    assert!(!scene.path("outside").exists());
    scene.json(&["rewind", &settled.text("task")], 0);
    assert_eq!(std::fs::read_dir(scene.workspace()).unwrap().count(), 0);
    assert!(scene.fake.model_requests()[0].conversation().user_text().contains("echo once"));

    let before = scene.fake.model_requests().len();
    let stopped = scene.json(&["spawn", "toil", "--agent", "cli", "--cost-budget", "1.5"], 3);
    stopped.has(json!({"stopped_by": "cost_budget", "total_cost_usd": 2.0}));
    assert_eq!(scene.fake.model_requests().len() - before, 2);

    let blind = scene.json(&["spawn", "for free", "--agent", "cli", "--cost-budget", "1.5"], 3);
    assert!(blind["notices"].to_string().contains("does not say what a request"), "{blind}");

    let paused = scene.json(&["spawn", "limited", "--agent", "cli"], 1);
    let journal = scene.journal(&paused.text("task"));
    assert!(
        paused["resets_at_ms"].as_u64() > of_type(&journal, "turn_started")[0]["at_ms"].as_u64(),
        "{paused}"
    );
}

#[test]
fn claude_takes_the_schema_of_a_tuple() {
    let scene = scene([Reply::structured(json!({"pair": [1]}))]);
    let schema =
        json!({"type": "object", "properties": {"pair": {"prefixItems": [{"type": "integer"}]}}});
    scene.write("schema.json", schema.to_string());
    Agent::Claude
        .run(&scene, "go", &["--output-schema", "schema.json"], 0)
        .has(json!({"structured": {"pair": [1]}}));
}
