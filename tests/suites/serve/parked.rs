//! A2A tasks that wait for their client, in both versions.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    served::{Response, Served, say},
};
use moorline_fake_provider::{ApiError, Reply, Script, When};
use serde_json::{Value, json};

use super::{to_task, without_waiting};
use crate::cli::{call, write};

const GETS: [&str; 2] = ["tasks/get", "GetTask"];

fn ask() -> Reply {
    Reply::tool_call("ask_user", json!({"question": "Which?"}))
}

/// The state that an update of either version tells, by 0.3's name.
fn state(update: &Value) -> Option<String> {
    let holder =
        [&update["statusUpdate"], &update["task"], update].into_iter().find(|it| it.is_object())?;
    let state = holder["status"]["state"].as_str()?;
    Some(state.trim_start_matches("TASK_STATE_").to_lowercase().replace('_', "-"))
}

#[test]
fn a_subscription_stays_open_through_pauses_and_requests_until_the_task_ends() {
    for method in ["tasks/resubscribe", "SubscribeToTask"] {
        let refused = Reply::error(ApiError::auth());
        let scene = Scene::new([call(write("a", "1")), ask(), refused, Reply::text("done")]);
        let server = Served::start(&scene, &["--approve", "prompt", "--questions"]);
        let task = server.result("message/send", say("c", "go"));
        let mut updates = Response::from(server.begin(method, json!({"id": task["id"]}))).events();
        let mut until = |wanted: &str| {
            let is_wanted = |update: &Value| {
                assert!(
                    update["final"] != true || state(update).unwrap() == "completed",
                    "{update}"
                );
                state(update).is_some_and(|state| state == wanted)
            };
            updates
                .find(is_wanted)
                .unwrap_or_else(|| panic!("{method} ended before {wanted}"))
                .to_string()
        };
        assert!(until("input-required").contains("May I call"));
        server.result("message/send", to_task(say("c", "yes"), &task));
        assert!(until("input-required").contains("Which?"));
        server.result("message/send", to_task(say("c", "that one"), &task));
        until("auth-required");
        assert!(until("completed").contains("total_usage"));
        assert_eq!(updates.next(), None);
    }
}

#[test]
fn a_timestamp_is_when_the_state_last_changed() {
    let scene = Scene::new(steps([
        call(write("a", "1")).gated("first"),
        Reply::text("done").gated("last"),
    ]));
    let server = Served::start(&scene, &["--approve", "prompt"]);
    let task = server.result("message/send", without_waiting(say("c", "go")));
    let queued = server.result("message/send", without_waiting(say("c", "next")));
    let since = |server: &Served, task: &Value, state: &str| {
        let statuses = GETS
            .repeat(2)
            .into_iter()
            .map(|get| server.result(get, json!({"id": task["id"]}))["status"].take());
        let statuses = Vec::from_iter(statuses);
        assert_eq!(statuses[0]["state"], state);
        assert!(
            statuses.iter().all(|it| it["timestamp"] == statuses[0]["timestamp"]),
            "{statuses:?}"
        );
        statuses[0].text("timestamp")
    };
    scene.fake.gate("first").reached(1).blocking();
    crate::attribution::until_recorded(&scene, &task.text("id"), |record| record["type"] == "init");
    let working = since(&server, &task, "working");
    assert_eq!(since(&server, &queued, "submitted"), queued["status"]["timestamp"]);
    scene.fake.gate("first").open();
    let asked = server.result("message/send", say("c", "go"))["status"].text("timestamp");
    assert_eq!(since(&server, &task, "input-required"), asked);

    drop(server);
    let server = Served::start(&scene, &["--approve", "prompt"]);
    let mut requests = 0;
    crate::attribution::until_recorded(&scene, &task.text("id"), |record| {
        requests += usize::from(record["type"] == "approval_request");
        requests == 2
    });
    assert_eq!(since(&server, &task, "input-required"), asked);
    server.result("message/send", without_waiting(to_task(say("c", "yes"), &task)));
    scene.fake.gate("last").reached(1).blocking();
    let resumed = since(&server, &task, "working");
    assert!(working < asked && asked < resumed, "{working} {asked} {resumed}");
}

#[test]
fn the_history_has_every_message_of_the_client_once_and_in_order() {
    let (go, child) = (|| When::new().user_contains("go"), When::new().user_contains("child"));
    let script = Script::new()
        .rule(go().step(1), Reply::tool_call("spawn", json!({"prompt": "child"})).gated("first"))
        .rule(child.step(1), ask())
        .rule(go().step(2), call(write("a", "1")));
    let scene = Scene::new(script.default_reply(Reply::text("done")));
    let server = Served::start(&scene, &["--ask", "Edit", "--questions"]);
    let task = server.result("message/send", without_waiting(say("c", "go")));
    server.result("message/send", without_waiting(to_task(say("c", "a later turn"), &task)));
    scene.fake.gate("first").open();
    server.result("message/send", say("c", "go"));
    for reply in ["the blue one", "the blue one", "Yes."] {
        server.result("message/send", to_task(say("c", reply), &task));
    }
    let said = ["go", "a later turn", "the blue one", "Yes."];
    for get in GETS {
        for (length, expected) in [(None, &said[..]), (Some(2), &said[2..]), (Some(9), &said[..])] {
            let got = server.result(get, json!({"id": task["id"], "historyLength": length}));
            let history = got["history"].as_array().unwrap();
            assert_eq!(
                Vec::from_iter(history.iter().map(|it| it["parts"][0].text("text"))),
                expected
            );
            assert!(history.iter().all(|it| it["messageId"] == it["parts"][0]["text"]), "{got}");
        }
    }
}

#[test]
fn a_structured_answer_is_a_data_part_and_the_metadata_has_the_check_and_the_cost() {
    let scene = Scene::new(Script::new().default_reply(Reply::text(r#"{"n": 7}"#)));
    scene.write("schema.json", r#"{"type": "object", "properties": {"n": {"type": "integer"}}}"#);
    scene.write("../config/config.toml", "prices.m = { input = 2.0, output = 10.0 }");
    let server = Served::start(
        &scene,
        &["--output-schema", "schema.json", "--check", "true", "--model", "m"],
    );
    let task = server.result("message/send", say("c", "go"));
    let part = json!({"kind": "data", "data": {"n": 7}});
    assert_eq!(task["artifacts"][0]["parts"][1], part, "{task}");
    let in_1_0 = server.result("GetTask", json!({"id": task["id"]}));
    assert_eq!(in_1_0["artifacts"][0]["parts"][1], json!({"data": {"n": 7}}));
    let cost = scene.json(&["wait", &task.text("id")], 0)["total_cost_usd"].as_f64().unwrap();
    task["metadata"]["moorline"]
        .has(json!({"check": {"passed": true, "attempts": 1}, "total_cost_usd": cost}));

    let mut updates = Response::from(server.begin("message/stream", say("d", "go"))).events();
    assert_eq!(
        updates.find(|update| update["lastChunk"] == true).unwrap()["artifact"]["parts"][1],
        part
    );
}
