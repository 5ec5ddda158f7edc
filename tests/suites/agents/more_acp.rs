//! codex-acp and Qwen Code, which ask about only some of their calls.

use std::sync::LazyLock;

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::{ApiError, Reply, Script, When};
use serde_json::{Value, json};

use super::{Agent, cases::records, guards::requests, scene, with_agents};

const PINS: [&str; 2] = ["@agentclientprotocol/codex-acp@2.13.0", "@qwen-code/qwen-code@0.24.4"];
/// Each command, and the agent whose tools it has.
const AGENTS: [(&str, Agent); 2] = [("codex-acp", Agent::Codex), ("qwen --acp", Agent::Gemini)];

static WITH_AGENTS: LazyLock<String> = LazyLock::new(|| with_agents("more-acp-agents", &PINS));

/// Not a queue of replies, since they also make requests of their own.
fn scene_with(call: Reply) -> Scene {
    let scene = scene([]);
    let script = Script::new().rule(When::new().user_contains("the job").step(1), call);
    scene.fake.set_script(script.default_reply(Reply::text("done")));
    scene
}

/// codex-acp looks for plugins as it starts, so the network is closed, or else its proxy leads nowhere.
fn run(scene: &Scene, agent: &str, flags: &[&str], code: i32) -> Value {
    let model = if agent == "codex-acp" { "gpt-5.5" } else { "m" };
    let mut command = scene.moorline(&["spawn", "the job", "--json", "--backend", "acp"]);
    command.args(["--agent-command", &format!("{} {agent}", *WITH_AGENTS), "--model", model]);
    command.args(["--base-url", &scene.fake.url()]).args(flags);
    command.env("HTTPS_PROXY", "http://127.0.0.1:1").env("NO_PROXY", "127.0.0.1");
    scene.finish(&mut command).object(code)
}

#[test]
fn a_base_url_and_a_key_are_enough_and_a_sandbox_holds() {
    for (agent, tools) in AGENTS {
        let scene = scene_with(tools.shell("echo $((6 * 7)); touch ../out in"));
        let done = run(&scene, agent, &["--no-network"], 0);
        done.has(json!({"result": "done"}));
        assert!(done["usage"]["input_tokens"].as_u64() > Some(0), "{done}");
        assert!(records(&scene, &done.text("task"), "tool_result")[0].text("text").contains("42"));
        assert!(scene.path("work/in").exists() && !scene.path("out").exists(), "{agent}");
        assert!(!scene.path("home/.codex/auth.json").exists());
    }
}

#[test]
fn effects_are_denied() {
    for (agent, tools) in AGENTS {
        let scene = scene_with(tools.shell("touch ran"));
        run(&scene, agent, &["--approve", "never"], 0);
        assert!(!scene.fake.model_requests().is_empty() && !scene.path("work/ran").exists());
    }
}

/// codex-acp asks only to leave its sandbox, and ends its prompt as cancelled if it may not.
#[test]
fn the_model_hears_why_and_the_task_goes_on() {
    let leave = json!({"cmd": "touch ran", "sandbox_permissions": "require_escalated", "justification": "x"});
    let calls = [Reply::tool_call("exec_command", leave), Agent::Gemini.shell("touch ran")];
    for ((agent, _), call) in AGENTS.into_iter().zip(calls) {
        let scene = scene_with(call);
        run(&scene, agent, &["--deny", "Bash(touch *)"], 0).has(json!({"result": "done"}));
        assert!(!scene.path("work/ran").exists());
        assert!(requests(&scene).iter().any(|it| it.contains("Denied by the rule")), "{agent}");
    }
}

#[test]
fn a_refused_request_fails_the_task() {
    for (agent, _) in AGENTS {
        let scene = scene([]);
        scene.fake.set_script(Script::new().default_reply(Reply::error(ApiError::status(400))));
        run(&scene, agent, &["--no-network"], 1).has(json!({"state": "failed"}));
        assert!(!scene.fake.model_requests().is_empty());
    }
}

#[test]
fn codex_acp_is_refused_a_guard_inside_a_sandbox() {
    let refused = run(&scene([]), "codex-acp", &["--no-network", "--approve", "never"], 1);
    assert!(refused.text("error").contains("the codex backend can"), "{refused}");
}
