//! Each way for a prompt or the process to end, and the session afterwards.

use moorline_e2e::{
    scene::{Json, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::{ApiError, Fault, Reply, Script};
use rustix::process::Signal;
use serde_json::json;

use super::client::{Client, command};
use crate::{
    agents::{Agent, guards::latest_request},
    cli::{call, shell},
};

#[test]
fn a_cancel_stops_the_command_and_the_session_goes_on() {
    let wire = Tripwire::default();
    let scene = Scene::new([call(shell(wire.hold())), Reply::text("next")]);
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    let prompt = client.begin(&session, "the job");
    let held = wire.caught();
    let second = client.begin(&session, "too early");
    assert!(client.error(second, -32600).contains("busy"));
    client.cancel(&session);
    assert_eq!(client.end(&session, prompt, "cancelled").outcomes(), ["interrupted"]);
    held.gone();

    // One that comes late must not stop the next prompt.
    client.cancel(&session);
    assert_eq!(client.prompt(&session, "go on").said(), "next");
    let heard = latest_request(&scene);
    assert!(heard.contains("the job") && !heard.contains("too early"));

    scene.fake.push(Reply::stall());
    let prompt = client.begin(&session, "never mind");
    client.cancel(&session);
    client.end(&session, prompt, "cancelled");
    client.leave();
}

#[test]
fn a_closed_input_and_a_signal_leave_no_process_and_repeat_no_effect() {
    for signal in [None, Some(Signal::TERM)] {
        let wire = Tripwire::default();
        let effect = call(shell(format!("echo once >> log; {}", wire.hold())));
        let scene = Scene::new([effect, Reply::text("next")]);
        let mut client = Client::start(&scene, &[]);
        let session = client.open();
        let prompt = client.begin(&session, "the job");
        let held = wire.caught();

        let mut other = Client::start(&scene, &[]);
        other.load(&session).mention("another process is running");
        let early = other.begin(&session, "mine now");
        assert!(other.error(early, -32600).contains("another process"));

        match signal {
            None => client.leave(),
            Some(signal) => {
                client.process.signal(signal);
                client.error(prompt, -32800);
                client.finish().exited(143);
            }
        }
        held.gone();
        assert_eq!(other.load(&session).mention("was interrupted").outcomes(), ["interrupted"]);
        assert_eq!(other.prompt(&session, "go on").mention("now closed").said(), "next");
        assert!(latest_request(&scene).contains("echo once"));
        assert_eq!(scene.read("log"), "once\n");
        other.load(&session).mention("stopped before it finished");
        other.leave();
    }
}

#[test]
fn pauses_and_failures_are_errors_and_the_session_goes_on() {
    let scene = Scene::new([]);
    let mut client = Client::start(&scene, &["--max-retries", "0"]);
    let session = client.open();
    for (status, code) in [(401, -32000), (500, -32603), (400, -32603)] {
        let trouble = ApiError::status(status).message(format!("trouble {status}"));
        scene.fake.set_script(Script::new().default_reply(Reply::error(trouble)));
        let prompt = client.begin(&session, &format!("try {status}"));
        let error = client.error(prompt, code);
        assert!(error.contains(&format!("trouble {status}")), "{error}");
    }
    scene.fake.set_script([Reply::text("at last")]);
    assert_eq!(client.prompt(&session, "again").said(), "at last");
    assert!(latest_request(&scene).contains("try 401"));
    client.load(&session).mention("paused (auth)").mention("trouble 400");
    client.leave();
}

#[test]
fn with_no_key_a_prompt_needs_authentication() {
    let scene = Scene::new([]);
    let mut command = scene.moorline(&["acp"]);
    command.env_remove("MOORLINE_API_KEY");
    let mut client = Client::connect(&scene, command).initialized(json!({}));
    let session = client.open();
    let prompt = client.begin(&session, "hello");
    assert!(client.error(prompt, -32000).contains("API_KEY"));
    client.leave();
}

#[test]
fn a_bound_is_a_stop_reason_and_a_notice() {
    for (flag, reason, words) in [
        ("--tool-budget", "max_turn_requests", "the tool budget is spent"),
        ("--token-budget", "max_tokens", "the token budget is spent"),
    ] {
        let scene = Scene::new([call(shell("true")), call(shell("true"))]);
        let client = Client::connect(&scene, command(Agent::Http, &scene, &[flag, "1"]));
        let mut client = client.initialized(json!({"session": {"notices": {}}}));
        let session = client.open();
        let prompt = client.begin(&session, "go");
        let updates = client.end(&session, prompt, reason);
        updates.of("notice").last().unwrap().has(json!({"severity": "warning", "title": words}));
        updates.calls().last().unwrap().has(json!({"status": "failed"}));
        client.leave();
    }
}

#[test]
fn a_prompt_that_a_hook_blocks_is_a_refusal() {
    let scene = Scene::new([]);
    let hook = json!({"type": "command", "command": "echo not today >&2; exit 2"});
    let hooks = json!({"hooks": {"UserPromptSubmit": [{"hooks": [hook]}]}});
    scene.write("../home/.claude/settings.json", hooks.to_string());
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    let prompt = client.begin(&session, "go");
    client.end(&session, prompt, "refusal").mention("not today");
    client.leave();
}

#[test]
fn a_reply_that_breaks_off_is_set_apart_from_the_next() {
    let scene = Scene::new([Reply::text("half").with_fault(Fault::Truncate), Reply::text("whole")]);
    let mut client = Client::start(&scene, &[]);
    let session = client.open();
    let updates = client.prompt(&session, "go");
    let chunks = updates.mention("does not count").mention("retrying").of("agent_message_chunk");
    let ids = Vec::from_iter(chunks.iter().filter_map(|chunk| chunk["messageId"].as_str()));
    assert_eq!(updates.said(), "halfwhole");
    assert_ne!(ids.first(), ids.last());
    client.leave();
}
