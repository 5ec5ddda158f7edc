//! Deadlines and budgets.

use moorline_e2e::scene::{Json, Scene, steps};
use moorline_fake_provider::{Reply, Script, ToolCall, Usage, When};
use serde_json::json;

use super::{call, of_type, shell};

fn append() -> Reply {
    call(shell("echo ran >> log")).with_usage(Usage::new(90, 10))
}

#[test]
fn budgets_count_across_a_crash() {
    for (flag, budget, bound) in
        [("--tool-budget", "5", "tool_budget"), ("--token-budget", "550", "token_budget")]
    {
        let scene = Scene::new(
            Script::new()
                .rule(When::new().step(4), append().gated("fourth"))
                .default_reply(append()),
        );
        let task = scene.record("go", &[flag, budget]);
        let driver = scene.start(&mut scene.moorline(&["wait", &task]));
        scene.fake.gate("fourth").reached(1).blocking();
        driver.kill();
        scene.fake.gate("fourth").open();

        let settled = scene.json(&["wait", &task], 3);
        settled.has(json!({"state": "failed", "stopped_by": bound}))["usage"]
            .has(json!({"input_tokens": 540, "output_tokens": 60}));
        assert_eq!(scene.read("log").lines().count(), 5);
        assert_eq!(scene.json(&["wait", &task], 3), settled);
    }
}

#[test]
fn a_budget_that_ends_within_a_reply_lets_the_earlier_calls_finish() {
    let scene = Scene::new(steps([Reply::tool_calls(
        ["a", "b", "c"].map(|path| ToolCall::new("read", json!({"path": path}))),
    )]));
    let task = scene.record("go", &["--tool-budget", "2"]);
    scene.json(&["wait", &task], 3);
    assert_eq!(
        ["tool_started", "tool_result"].map(|kind| of_type(&scene.journal(&task), kind).len()),
        [2, 2]
    );
}

#[test]
fn an_answer_that_was_paid_for_is_kept() {
    let scene = Scene::new(steps([Reply::text("dear").with_usage(Usage::new(500, 500))]));
    scene
        .finish(&mut scene.spawn("go", &["--token-budget", "10", "--json"]))
        .object(0)
        .has(json!({"result": "dear"}));
}

#[test]
fn a_deadline_trips_while_driven_and_while_not() {
    let scene = Scene::new(steps([Reply::stall()]));
    let expired = scene.record("go", &["--deadline", "0s"]);
    scene.json(&["wait", &expired], 3).has(json!({"state": "failed", "stopped_by": "deadline"}));
    assert!(scene.fake.requests().is_empty());
    scene
        .finish(&mut scene.spawn("go", &["--deadline", "1s", "--json"]))
        .object(3)
        .has(json!({"stopped_by": "deadline"}));
}
