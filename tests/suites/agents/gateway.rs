//! The key stays out of the agent, and each request is counted.

use moorline_e2e::scene::{Json, KEY, Scene};
use moorline_fake_provider::{Fault, Reply, Script, Usage, When};
use serde_json::json;

use super::{Agent, cases::records, confinement::run_script, scene};
use crate::attribution::until_recorded;

/// The command's own environment, and that of each process above it up to the supervisor.
const SHOW_ENVIRONMENTS: &str = r#"pid=$$
while cat /proc/$pid/environ /proc/$pid/cmdline >> seen && pid=$(awk '/^PPid/ {print $2}' /proc/$pid/status); do
  [ "$(cat /proc/$pid/comm)" = supervisor ] && break
done
cat "$TMPDIR"/moorline-agent-*/*.json >> seen; true"#;

fn assert_only_the_provider_had_the_key(scene: &Scene) {
    let seen = scene.read("seen");
    assert!(seen.contains("PATH=") && !seen.contains(KEY), "{seen}");
    for request in scene.fake.model_requests() {
        let names = ["x-api-key", "authorization", "x-goog-api-key"];
        let sent: Vec<_> = names.iter().filter_map(|name| request.header(name)).collect();
        assert!(matches!(sent[..], [only] if only.ends_with(KEY)), "{sent:?}");
    }
}

pub(super) fn the_key_reaches_the_provider_alone(agent: Agent) {
    let scene = scene([]);
    run_script(agent, &scene, SHOW_ENVIRONMENTS, &[]);
    assert_only_the_provider_had_the_key(&scene);
}

/// With no base URL an agent's other traffic stays on, so the network is closed.
pub(super) fn a_vendors_own_variables_go_through_the_gateway(agent: Agent) {
    let scene = scene([agent.shell("bash probe.sh"), Reply::text("done")]);
    scene.write("probe.sh", SHOW_ENVIRONMENTS);
    let (url, key) = match agent {
        Agent::Claude => (("ANTHROPIC_BASE_URL", scene.fake.url()), "ANTHROPIC_API_KEY"),
        Agent::Codex => (("OPENAI_BASE_URL", scene.fake.url() + "/v1"), "OPENAI_API_KEY"),
        _ => (("GOOGLE_GEMINI_BASE_URL", scene.fake.url()), "GEMINI_API_KEY"),
    };
    let mut spawn =
        scene.moorline(&["spawn", "go", "--json", "--no-network", "--backend", agent.name()]);
    spawn.args(["--model", agent.model()]).env_remove("MOORLINE_API_KEY").envs([url]).env(key, KEY);
    let done = scene.finish(&mut spawn).object(0);
    assert_eq!(records(&scene, &done.text("task"), "spent").len(), 2);
    assert!(done["cost_usd"].as_f64() > Some(0.0), "{done}");
    assert_only_the_provider_had_the_key(&scene);
}

fn costing(reply: Reply) -> Reply {
    reply.with_usage(Usage::new(1000, 100))
}

pub(super) fn a_job_costs_the_same_whole_or_resumed(agent: Agent) {
    for is_killed in [false, true] {
        let scene = scene([costing(agent.shell("touch a")), costing(agent.shell("touch b"))]);
        let prices = "{input = 2.0, output = 10.0}";
        let names = [agent.model(), "claude-opus-5-5", "claude-opus-5-6"];
        scene.write(
            "../config/config.toml",
            names.map(|name| format!("prices.'{name}' = {prices}\n")).concat(),
        );
        let task = agent.run(&scene, "go", &["--resumable"], 0).text("task");
        if is_killed {
            scene.fake.push(Reply::text("lost").gated("third"));
            let driver = scene.start(&mut scene.moorline(&["wait", &task]));
            scene.fake.gate("third").reached(1).blocking();
            let mut results = 0;
            until_recorded(&scene, &task, |record| {
                results += u32::from(record["type"] == "tool_result");
                results == 2
            });
            driver.kill();
        }
        scene.fake.push(costing(Reply::text("done")));
        let done = scene.json(&["wait", &task], 0);
        done["usage"].has(json!({"input_tokens": 3000}));
        // opencode and claude-agent-acp may also ask for a title, which has no input here and costs a token.
        let spent = records(&scene, &task, "spent");
        let titles = Vec::from_iter(spent.iter().filter(|it| it["usage"]["input_tokens"] == 0));
        assert!(titles.is_empty() || matches!(agent, Agent::Opencode | Agent::ClaudeAcp));
        let extra: f64 = titles.iter().filter_map(|it| it["cost_usd"].as_f64()).sum();
        let excess = done["cost_usd"].as_f64().unwrap() - 0.009;
        assert!(extra < 1e-4 && (excess - extra).abs() < 1e-12, "{done} {spent:?}");
    }
}

fn delegating(agent: Agent) -> Scene {
    let delegate = match agent {
        Agent::Claude => Reply::tool_call(
            "Agent",
            json!({"description": "d", "prompt": "help", "run_in_background": false}),
        ),
        _ => {
            Reply::tool_call("invoke_agent", json!({"agent_name": "generalist", "prompt": "help"}))
        }
    };
    let scene = scene([]);
    let script = Script::new().reply(costing(delegate)).default_reply(costing(Reply::text("done")));
    scene.fake.set_script(script);
    scene
}

#[test]
fn a_sub_agents_requests_are_counted_and_bounded() {
    for agent in [Agent::Claude, Agent::Gemini] {
        let scene = delegating(agent);
        let done = agent.run(&scene, "go", &[], 0);
        let requests = scene.fake.model_requests().len();
        assert!(requests > 2);
        done["usage"].has(json!({"input_tokens": 1000 * requests}));

        let scene = delegating(agent);
        agent
            .run(&scene, "go", &["--token-budget", "2000"], 3)
            .has(json!({"stopped_by": "token_budget"}));
        assert_eq!(scene.fake.model_requests().len(), 2, "{agent:?}");
    }
}

#[test]
fn an_answer_that_used_up_the_budget_is_kept() {
    let scene = scene([costing(Reply::text("done"))]);
    Agent::Codex.run(&scene, "go", &["--token-budget", "10"], 0).has(json!({"result": "done"}));
}

#[test]
fn an_endpoint_in_claudes_settings_is_left_to_it_with_a_notice() {
    let scene = scene([]);
    scene.fake.set_script(Script::new().rule(When::new().step(1), Reply::text("done")));
    let env = json!({"ANTHROPIC_BASE_URL": scene.fake.url(), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"});
    scene.write("../home/.claude/settings.json", json!({"env": env}).to_string());
    let host = scene.fake.url().replace("http://", "");
    let done = scene.json(&["spawn", "go", "--backend", "claude", "--allow-host", &host], 0);
    assert!(
        done.has(json!({"result": "done"}))["notices"].to_string().contains("can read its key")
    );
}

#[test]
fn a_reply_that_an_agent_got_only_in_part_is_no_answer() {
    let cut = Reply::chunks(["one ", "two ", "three"]).with_fault(Fault::EndAfter(2));
    for (agent, reply, state) in [
        (Agent::Acp, cut, "paused"),
        (Agent::Gemini, Reply::text("half").out_of_tokens(), "failed"),
        (Agent::Gemini, Reply::text("half").refused(), "failed"),
        (Agent::Opencode, Reply::text("half").out_of_tokens(), "failed"),
        (Agent::Opencode, Reply::raw(200, "<html>sign in"), "paused"),
        (Agent::Opencode, Reply::json(200, json!({"ok": true})), "paused"),
    ] {
        let scene = scene([]);
        scene.fake.set_script(Script::new().default_reply(reply));
        agent.run(&scene, "go", &["--max-retries", "0"], 1).has(json!({"state": state}));
    }
}

#[test]
fn a_price_for_an_alias_applies() {
    let scene = scene([costing(Reply::text("done"))]);
    scene.write("../config/config.toml", "prices.pro = {input = 1000.0, output = 0.0}");
    let spawn = ["spawn", "go", "--backend", "gemini", "--base-url", &scene.fake.url()];
    scene.json(&spawn, 0).has(json!({"cost_usd": 1.0}));
}

#[test]
fn our_own_loop_finds_a_price_as_widely_as_the_gateway_does() {
    for (model, cost) in [("vendor/m-20261201", 1.0), ("vendor/m", 1.0), ("other/m", 2.0)] {
        let scene = scene([costing(Reply::text("done"))]);
        let prices = "[prices]\nm = {input = 1000.0, output = 0.0}\n'other/m' = {input = 2000.0, output = 0.0}";
        scene.write("../config/config.toml", prices);
        let spawn = ["spawn", "go", "--model", model, "--base-url", &scene.fake.url()];
        scene.json(&spawn, 0).has(json!({"cost_usd": cost}));
    }
}
