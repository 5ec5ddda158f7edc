//! Requests for permission, and questions.

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::Reply;
use serde_json::{Value, json};

use super::client::{Client, command, shown};
use crate::{
    agents::{Agent, guards::latest_request, scene},
    cli::{call, shell, write},
};

const ASK: &str = "session/request_permission";
const PROMPT: [&str; 2] = ["--approve", "prompt"];

fn task_of(call: &Value) -> String {
    call.text("toolCallId").rsplit_once('/').unwrap().0.into()
}

#[test]
fn once_is_once_and_always_lasts_into_the_next_process() {
    let round = || [call(shell("echo >> yes")), call(shell("echo >> no")), Reply::text("done")];
    let scene = Scene::new([round(), round(), round()].concat());
    let mut client = Client::start(&scene, &PROMPT);
    let session = client.open();
    for kinds in [["allow_once", "reject_once"], ["allow_always", "reject_always"]] {
        let prompt = client.begin(&session, "go");
        for kind in kinds {
            let request = client.next(ASK);
            client.choose(&request, kind);
        }
        assert_eq!(client.end(&session, prompt, "end_turn").outcomes(), ["done", "denied"]);
    }
    client.leave();

    let mut client = Client::start(&scene, &PROMPT);
    client.call("session/resume", client.opening_of(&session));
    assert_eq!(client.prompt(&session, "go").outcomes(), ["done", "denied"]);
    assert_eq!((scene.read("yes"), scene.read("no")), ("\n\n\n".into(), "".into()));
    client.leave();
}

#[test]
fn a_request_shows_what_is_overwritten_and_the_rule_and_may_be_answered_elsewhere() {
    let scene = Scene::new([
        Reply::tool_call("read", json!({"path": "a"})),
        call(write("a", "new")),
        Reply::text("done"),
    ]);
    scene.write("a", "old");
    let mut client = Client::start(&scene, &["--ask", "Edit(a)"]);
    let session = client.open();
    let prompt = client.begin(&session, "go");
    let request = client.next(ASK);
    let call = &request["params"]["toolCall"];
    call["content"][0].has(json!({"oldText": "old", "newText": "new"}));
    assert!(shown(call).contains("Edit(a)"), "{call}");

    scene.json(&["approve", &task_of(call)], 0);
    assert_eq!(client.next("$/cancel_request")["params"]["requestId"], request["id"]);
    client.choose(&request, "reject_once");
    let calls = client.end(&session, prompt, "end_turn").calls();
    calls[0].has(json!({"kind": "read", "title": "Read a", "status": "completed"}));
    assert_eq!(scene.read("a"), "new");
    client.leave();
}

#[test]
fn a_sub_agent_asks_too() {
    let scene = Scene::new([
        Reply::tool_call("spawn", json!({"prompt": "help me"})),
        call(shell("touch by-child")),
        Reply::text("helped"),
        Reply::text("done"),
    ]);
    let mut client = Client::start(&scene, &["--ask", "Bash(touch *)"]);
    let session = client.open();
    let prompt = client.begin(&session, "go");
    let request = client.next(ASK);
    request["params"]["toolCall"].has(json!({"title": "Sub-agent: touch by-child"}));
    client.choose(&request, "allow_once");
    let updates = client.end(&session, prompt, "end_turn");
    assert_eq!((updates.said(), updates.outcomes()), ("done".into(), vec!["done".to_owned(); 2]));
    assert!(shown(&updates.calls()[0]).contains("helped") && scene.path("work/by-child").exists());
    assert_eq!(client.load(&session).calls(), updates.calls());
    client.leave();
}

#[test]
fn a_request_that_gets_no_leave_runs_nothing() {
    let touch = || call(shell("touch ran"));
    let scene = Scene::new([touch(), touch(), touch(), Reply::text("done")]);
    let mut client = Client::start(&scene, &PROMPT);
    let session = client.open();

    for is_answered in [true, false] {
        let prompt = client.begin(&session, "go");
        let request = client.next(ASK);
        client.cancel(&session);
        if is_answered {
            client.answer(&request, json!({"outcome": {"outcome": "cancelled"}}));
        } else {
            client.take(|it| it["params"]["requestId"] == request["id"]);
        }
        client.end(&session, prompt, "cancelled").calls()[0].has(json!({"status": "failed"}));
    }

    let prompt = client.begin(&session, "go");
    let request = client.next(ASK);
    client.refuse(&request);
    assert_eq!(
        client.end(&session, prompt, "end_turn").mention("could not ask").outcomes(),
        ["denied"]
    );
    assert!(!scene.path("work/ran").exists());
    client.leave();
}

#[test]
fn a_question_is_a_form_where_the_editor_has_them() {
    let ask = || Agent::Http.ask("Which colour?");
    let scene = Scene::new([ask(), ask(), Reply::text("done")]);
    let client = Client::connect(&scene, command(Agent::Http, &scene, &["--questions"]));
    let mut client = client.initialized(json!({"elicitation": {"form": {}}}));
    let session = client.open();
    let prompt = client.begin(&session, "go");

    let request = client.next("elicitation/create");
    let params = request["params"].has(json!({"message": "Which colour?"}));
    assert_eq!(params["requestedSchema"]["properties"]["1_choice"]["enum"], json!(["red", "blue"]));
    let content = json!({"1_choice": "blue", "1_words": "but pale"});
    client.answer(&request, json!({"action": "accept", "content": content}));
    let request = client.next("elicitation/create");
    client.answer(&request, json!({"action": "decline"}));
    assert_eq!(client.end(&session, prompt, "end_turn").outcomes(), ["done", "denied"]);
    assert!(latest_request(&scene).contains("blue; but pale"));
    client.leave();
}

#[test]
fn elsewhere_the_next_prompt_is_the_answer_even_after_a_restart() {
    for agent in [Agent::Http, Agent::Claude] {
        let scene =
            scene([agent.ask("Which colour?"), agent.ask("And the door?"), Reply::text("done")]);
        let mut client = Client::on(agent, &scene, &["--questions"]);
        let session = client.open();
        client.prompt(&session, "paint").mention("Which colour?").mention("- blue");
        client.prompt(&session, "mauve").mention("And the door?");
        client.leave();

        let mut client = Client::on(agent, &scene, &["--questions"]);
        client.load(&session).mention("And the door?");
        assert_eq!(client.prompt(&session, "ochre").said(), "done");
        let heard = latest_request(&scene);
        assert!(heard.contains("mauve") && heard.contains("ochre"));
        assert_eq!(scene.json(&["list"], 0)["tasks"].as_array().unwrap().len(), 1);
        client.leave();
    }
}
