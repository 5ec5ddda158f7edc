//! A turn that ends with no whole answer fails, and says why.

use moorline_e2e::scene::Json;
use moorline_fake_provider::{Reply, Script};
use serde_json::json;

use super::{Agent, scene};

#[track_caller]
fn fails(agent: Agent, script: Script, why: &str) {
    let scene = scene([]);
    scene.fake.set_script(script);
    let failed = agent.run(&scene, "go", &["--max-retries", "0"], 1);
    assert!(failed.has(json!({"state": "failed"})).text("error").contains(why), "{failed}");
}

fn always(reply: Reply) -> Script {
    Script::new().default_reply(reply)
}

#[test]
fn geminis_loop_detector_fails_the_turn() {
    let chant =
        Reply::chunks(["The check passed and nothing else needs to be done here at all. "; 60]);
    fails(Agent::Gemini, always(chant), "Loop detected");
}

#[test]
fn a_hook_of_geminis_own_that_stops_it_fails_the_turn() {
    let scene = scene([Reply::text("done")]);
    let hook = json!({"type": "command", "command": r#"echo '{"continue": false, "stopReason": "not-today"}'"#});
    let settings = json!({"hooks": {"BeforeAgent": [{"hooks": [hook]}]}});
    scene.write("../home/.gemini/settings.json", settings.to_string());
    let failed = Agent::Gemini.run(&scene, "go", &[], 1);
    assert!(failed.text("error").ends_with("not-today"), "{failed}");
}

#[test]
fn a_blocked_prompt_is_a_refusal() {
    let blocked = Reply::events([json!({"promptFeedback": {"blockReason": "SAFETY"}})]);
    fails(Agent::Gemini, always(blocked), "refused");
}

#[test]
fn text_that_the_provider_stopped_is_no_answer() {
    let content = json!({"role": "model", "parts": [{"text": "part"}]});
    let event = json!({"candidates": [{"content": content, "finishReason": "OTHER"}]});
    fails(Agent::Acp, always(Reply::events([event])), "before its end");
}

#[test]
fn an_empty_reply_after_a_call_fails_as_it_does_in_our_own_loop() {
    for agent in [Agent::Http, Agent::Claude, Agent::Codex] {
        let script = always(Reply::text("")).reply(agent.shell("touch a").with_text("I will."));
        fails(agent, script, "the model's reply was empty");
    }
}
