//! Spans are the same on every backend.

use moorline_e2e::scene::Json;
use moorline_fake_provider::{Reply, Usage};
use serde_json::{Value, json};

use super::{Agent, scene};
use crate::{
    attribution::until_recorded,
    traces::collector::{Collector, tree},
};

pub(super) fn a_resumed_run_has_a_span_for_each_request_and_call(agent: Agent) {
    let costing = |reply: Reply| reply.with_usage(Usage::new(1000, 100));
    let mut scene = scene([costing(agent.shell("touch a")), Reply::text("lost").gated("second")]);
    let collector = Collector::of(&mut scene);
    let task = &agent.run(&scene, "go", &["--resumable"], 0).text("task");
    let driver =
        scene.start(scene.moorline(&["wait", task]).env("OTEL_BSP_SCHEDULE_DELAY", "3600000"));
    scene.fake.gate("second").reached(1).blocking();
    until_recorded(&scene, task, |record| record["type"] == "tool_result");
    driver.kill();
    for reply in [agent.shell("touch b"), Reply::text("done")] {
        scene.fake.push(costing(reply));
    }
    let done = scene.json(&["wait", task], 0);
    done.has(json!({"backend": agent.name(), "denials": []}));

    let spans = collector.spans(&scene);
    let paths = tree(&spans, "");
    assert_eq!(paths[0], format!("invoke_agent {}", agent.name()));
    let of = |operation: &str| {
        let mut found =
            Vec::from_iter(spans.iter().filter(|span| span["gen_ai.operation.name"] == operation));
        found.sort_by_key(|span| span["times"][1].as_u64());
        found
    };
    assert_eq!(of("execute_tool").len(), 2, "{paths:#?}");
    let reason = |span: &&Value| span["gen_ai.response.finish_reasons"][0].clone();
    assert_eq!(
        Vec::from_iter(of("chat").iter().map(reason)),
        ["tool_call", "tool_call", "stop"],
        "{spans:#?}"
    );
    for count in ["input_tokens", "output_tokens"] {
        let sum: u64 = of("chat")
            .iter()
            .filter_map(|span| span[format!("gen_ai.usage.{count}")].as_u64())
            .sum();
        assert_eq!(done["usage"][count], sum, "{spans:#?}");
    }
}
