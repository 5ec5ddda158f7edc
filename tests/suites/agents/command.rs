//! What only some agents do, and what needs no agent to run.

use moorline_e2e::scene::{Json, KEY};
use moorline_fake_provider::{ApiError, Reply, Script};
use serde_json::json;

use super::{
    Agent,
    cases::{attend, last_heard, records},
    scene,
};

#[test]
fn effort_and_a_replaced_system_prompt_reach_the_provider() {
    for agent in [Agent::Claude, Agent::Codex, Agent::Gemini] {
        let scene = scene([Reply::text("ok")]);
        let mut command = scene.moorline(&["spawn", "hi", "--json", "--backend", agent.name()]);
        command.args(["--base-url", &scene.fake.url(), "--system-prompt", "You are a teapot."]);
        if agent != Agent::Gemini {
            command.args(["--effort", "low"]);
        }
        scene.finish(&mut command).object(0);
        let [request] = &scene.fake.model_requests()[..] else { panic!("expected one request") };
        assert!(request.conversation().system.contains("You are a teapot."), "{agent:?}");
        let has_effort = request.json().to_string().contains(r#""effort":"low""#);
        assert_eq!(has_effort, agent != Agent::Gemini, "{agent:?}");
    }
}

#[test]
fn a_retry_is_an_event_and_a_steer_joins_the_turn() {
    for agent in [Agent::Claude, Agent::Codex] {
        let scene = scene([Reply::error(ApiError::status(500)), agent.shell("touch ran")]);
        scene.fake.push(Reply::text("both done"));
        let flags = ["--resumable", "--max-retries", "2", "--approve", "prompt"];
        let task = agent.run(&scene, "first", &flags, 0).text("task");
        // Codex may finish its step before it takes the message.
        scene.fake.push(Reply::text("both done"));
        let done = attend(&scene, &task, |call| {
            scene.json(&["send", &task, "and another thing", "--steer"], 0);
            scene.json(&["approve", &task, call], 0);
        });
        done.has(json!({"result": "both done"}));
        let last = scene.fake.model_requests().pop().unwrap();
        assert!(last.json().to_string().contains("and another thing"), "{agent:?}");
        let counts = ["retry", "result"].map(|kind| records(&scene, &task, kind).len());
        assert_eq!(counts, [1, 1], "{agent:?}");
    }
}

#[test]
fn a_read_only_agent_can_read() {
    for agent in [Agent::Claude, Agent::Codex, Agent::Gemini] {
        let scene = scene([]);
        scene.write("note", "the contents");
        let file = json!({"file_path": scene.workspace().join("note")});
        scene.fake.push(match agent {
            Agent::Claude => Reply::tool_call("Read", file),
            Agent::Codex => agent.shell("cat note"),
            _ => Reply::tool_call("read_file", file),
        });
        scene.fake.push(agent.shell("cat note > copy"));
        scene.fake.push(Reply::text("ok"));
        agent.run(&scene, "read", &["--capability", "read-only"], 0);
        let requests = scene.fake.model_requests();
        let heard = &requests[1].conversation().tool_results()[0].content;
        assert!(heard.contains("the contents"), "{agent:?}: {heard}");
        assert!(!scene.workspace().join("copy").exists(), "{agent:?}");
    }
}

#[test]
fn claude_code_is_not_left_to_retry_a_bad_key() {
    let scene = scene([]);
    scene.fake.set_script(Script::new().default_reply(Reply::error(ApiError::auth())));
    Agent::Claude.run(&scene, "hi", &[], 1).has(json!({"state": "paused", "code": "auth"}));
    // By itself it makes eleven requests.
    assert!(scene.fake.model_requests().len() < 11);
}

#[test]
fn a_conversation_moves_to_another_backend_and_a_budget_stops_a_call() {
    let scene = scene([Reply::text("from http"), Agent::Claude.shell("touch ran")]);
    let task = scene.finish(&mut scene.spawn("first", &["--json"])).object(0).text("task");
    let stopped =
        Agent::Claude.run(&scene, "second", &["--continue", &task, "--tool-budget", "0"], 3);
    stopped.has(json!({"stopped_by": "tool_budget"}));
    assert!(last_heard(&scene).contains("You: from http"));
    assert!(!scene.workspace().join("ran").exists());
}

#[test]
fn what_an_agent_cannot_do_is_refused_at_spawn() {
    let scene = scene([]);
    for (flags, words) in [
        ("gemini --effort high", "does not support setting the effort"),
        ("claude --no-network --sandbox off", "does not support --no-network with --sandbox off"),
        ("acp --agent-command x --no-network", "name its provider with --allow-host"),
        ("claude --hide missing", "--hide missing: No such file"),
        ("claude --hide .", "the agent is to work there"),
        ("claude --hide .. --sandbox off", "the sandbox is off"),
        ("claude --pass-env A=b", "is not one variable's name"),
        ("claude --pass-env A[", "is not a pattern"),
        ("claude --pass-env OPENAI_API_KEY", "is a secret"),
        ("codex --provider openai", "does not support --provider"),
        ("claude --agent-command 'x", "unclosed quote"),
        ("acp", "needs --agent-command"),
    ] {
        let mut command = scene.moorline(&["spawn", "hi", "--resumable", "--backend"]);
        scene.finish(command.args(flags.split(' '))).complained(2, words);
    }
}

#[test]
fn doctor_and_a_pause_say_what_to_install() {
    let mut scene = scene([]);
    let report = scene.json(&["doctor"], 0);
    for (place, version) in [(1, "2.1.358"), (2, "0.177.3"), (3, "0.72.0")] {
        report["backends"][place].has(json!({"usable": true, "detail": version}));
    }
    assert_eq!([&report["keys"][0]["usable"], &report["keys"][1]["usable"]], [true, false]);
    assert!(report["store"]["usable"] == true && !report.to_string().contains(KEY));

    scene.set_env("PATH", scene.path("tmp"));
    let advice = "npm install -g @openai/codex";
    assert!(scene.run(&["doctor"]).exited(0).stdout.contains(advice));
    let paused = Agent::Codex.run(&scene, "hi", &[], 1);
    assert!(paused.has(json!({"state": "paused"})).text("error").contains(advice));

    scene.write("file", "");
    scene.set_env("MOORLINE_DATA_DIR", scene.path("work/file"));
    assert_eq!(scene.json(&["doctor"], 1)["store"]["usable"], false);
}

#[test]
fn claudes_turn_lasts_until_its_sub_agents_in_the_background_are_done() {
    use moorline_fake_provider::{Script, When};
    let (scene, when) = (scene([]), |text, step| When::new().user_contains(text).step(step));
    let delegate = json!({"description": "d", "prompt": "assist", "run_in_background": true});
    let script = Script::new()
        .rule(when("delegate", 1), Reply::tool_call("Agent", delegate))
        .rule(when("delegate", 2), Reply::text("early"))
        .rule(when("assist", 1), Agent::Claude.shell("touch helped").gated("helper"))
        .default_reply(Reply::text("done"));
    scene.fake.set_script(script);
    let task = Agent::Claude.run(&scene, "delegate", &["--resumable"], 0).text("task");
    let driver = scene.start(&mut scene.moorline(&["wait", &task, "--json"]));
    crate::attribution::until_recorded(&scene, &task, |record| record["text"] == "early");
    scene.fake.gate("helper").open();
    driver.finish().exited(0);
    assert!(scene.workspace().join("helped").exists());
}
