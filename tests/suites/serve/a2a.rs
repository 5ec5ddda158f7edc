//! The two wires.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    served::{Response, Served, message, reply_text, say},
};
use moorline_fake_provider::{ApiError, Reply, ToolCall};
use serde_json::{Value, json};

use super::{parrot, to_task, without_waiting};
use crate::cli::{call, tool_results, write};

fn file(name: &str, bytes: &str) -> Value {
    json!({"kind": "file", "file": {"name": name, "mimeType": "text/plain", "bytes": bytes}})
}

#[test]
fn both_versions_share_one_conversation_and_give_the_answer_once() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let first = server.result("message/send", say("../c 1", "one"));
    first.has(json!({"kind": "task", "contextId": "../c 1"}))["status"]
        .has(json!({"state": "completed"}));
    assert_eq!(reply_text(&first), "heard: one");
    scene.json(&["wait", &first.text("id")], 0).has(json!({"result": "heard: one"}));

    let message = json!({"role": "ROLE_USER", "messageId": "m", "contextId": "../c 1", "parts": [{"text": "two"}]});
    let second = &server.result("SendMessage", json!({"message": message}))["task"];
    assert_eq!(second["status"]["state"], "TASK_STATE_COMPLETED");
    assert_eq!(second["artifacts"][0]["parts"], json!([{"text": "heard: one, two"}]));
    assert_eq!(reply_text(&server.result("message/send", say("another", "three"))), "heard: three");

    assert_eq!(server.result("tasks/get", json!({"id": first["id"]})), first);
    assert_eq!(
        server.result("GetTask", json!({"id": first["id"], "historyLength": 0}))["history"],
        Value::Null
    );
}

#[test]
fn listing_filters_and_pages() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let ids = [("a", "one"), ("b", "two"), ("a", "three")]
        .map(|(context, text)| server.result("message/send", say(context, text))["id"].take());
    let list = |query| server.result("ListTasks", query);
    let listed = |page: &Value| {
        page["tasks"].as_array().unwrap().iter().map(|task| task["id"].clone()).collect::<Vec<_>>()
    };

    let first = list(json!({"pageSize": 2}));
    assert_eq!(listed(first.has(json!({"totalSize": 3}))), [ids[2].clone(), ids[1].clone()]);
    assert_eq!(
        listed(
            list(json!({"pageToken": first["nextPageToken"]})).has(json!({"nextPageToken": ""}))
        ),
        [ids[0].clone()]
    );
    assert_eq!(
        listed(&list(json!({"contextId": "a", "status": "TASK_STATE_COMPLETED"}))),
        [ids[2].clone(), ids[0].clone()]
    );
    list(json!({"status": "TASK_STATE_WORKING"})).has(json!({"totalSize": 0}));
    list(json!({"statusTimestampAfter": "2999-01-01T00:00:00Z"})).has(json!({"totalSize": 0}));
}

#[test]
fn a_page_token_outlives_the_task_that_it_names() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let ids = ["a", "b", "c"]
        .map(|context| server.result("message/send", say(context, "one"))["id"].take());
    let token = server.result("ListTasks", json!({"pageSize": 1}))["nextPageToken"].take();

    // As when that task has changed its state between two pages.
    let filtered = json!({"pageToken": token, "status": "TASK_STATE_WORKING"});
    assert_eq!(server.result("ListTasks", filtered)["tasks"], json!([]));

    scene.run(&["remove", ids[1].as_str().unwrap()]).exited(0);
    let rest = server.result("ListTasks", json!({"pageToken": token}));
    assert_eq!((&rest["tasks"][0]["id"], &rest["tasks"][1]), (&ids[0], &Value::Null));
}

#[test]
fn a_context_lists_the_tasks_before_a_removed_one() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let ids = [("a", "one"), ("b", "two"), ("a", "three"), ("a", "four")]
        .map(|(context, text)| server.result("message/send", say(context, text))["id"].take());
    scene.run(&["remove", ids[2].as_str().unwrap()]).exited(0);
    let page = server.result("ListTasks", json!({"contextId": "a"}));
    assert_eq!([&page["tasks"][0]["id"], &page["tasks"][1]["id"]], [&ids[3], &ids[0]]);
    assert_eq!(page["totalSize"], 2);
}

#[test]
fn errors_have_their_specified_codes() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let done = server.result("message/send", say("c", "one"));
    let elsewhere = scene.record("in another workspace", &["-C", "../home"]);
    let calls = [
        ("tasks/get", json!({"id": "../../etc/passwd"}), -32001),
        ("GetTask", json!({"id": elsewhere}), -32001),
        ("message/send", to_task(say("c", "x"), &json!({"id": "nonesuch"})), -32001),
        ("tasks/cancel", json!({"id": done["id"]}), -32002),
        ("tasks/pushNotificationConfig/set", json!({}), -32003),
        ("CreateTaskPushNotificationConfig", json!({}), -32003),
        ("message/send", to_task(say("c", "x"), &done), -32004),
        ("SubscribeToTask", json!({"id": done["id"]}), -32004),
        ("agent/getAuthenticatedExtendedCard", json!({}), -32007),
        ("message/nonsense", json!({}), -32601),
        ("message/send", json!({}), -32602),
        ("message/send", say("c", " "), -32602),
        ("message/send", message("c", "m", json!([])), -32602),
        ("message/send", message("c", "m", json!([file("a", "not base64!")])), -32602),
        ("message/send", to_task(say("other", "x"), &done), -32602),
        ("ListTasks", json!({"pageSize": 0}), -32602),
        ("ListTasks", json!({"pageToken": "nonesuch@1"}), -32602),
    ];
    for (method, params, code) in calls {
        assert_eq!(server.call(method, params.clone())["error"]["code"], code, "{method} {params}");
    }
    let get = r#"{"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "x"}}"#;
    let deep = "[".repeat(100_000);
    let raw: [(&[&str], &str, i32); 7] = [
        (&[], "{", -32700),
        (&[], &deep, -32700),
        (&[], "[]", -32600),
        (&[], r#"{"id": 1, "method": "tasks/get"}"#, -32600),
        (&["Content-Type: text/plain"], get, -32005),
        (&[], get, -32009),
        (&["A2A-Version: 2.0"], get, -32009),
    ];
    for (headers, body, code) in raw {
        assert_eq!(
            server.request("POST /a2a/", headers, body).json()["error"]["code"],
            code,
            "{headers:?}"
        );
    }
    assert_eq!(
        server.request("POST /a2a?A2A-Version=1.0", &[], get).json()["error"]["data"][0]["reason"],
        "TASK_NOT_FOUND"
    );
}

#[test]
fn the_card_serves_both_versions_and_can_be_cached() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let response = server.request("GET /.well-known/agent-card.json", &[], "");
    assert!(
        response.head.contains("cache-control: public") && response.head.contains("last-modified"),
        "{}",
        response.head
    );
    let tag =
        response.head.lines().find_map(|line| line.strip_prefix("etag: ")).unwrap().to_owned();
    let (card, url) = (response.json(), server.url() + "/a2a");
    card.has(json!({"url": url, "capabilities": {"streaming": true, "pushNotifications": false}}));
    card["supportedInterfaces"][0].has(json!({"url": url, "protocolVersion": "1.0"}));
    assert_eq!(
        server.request("GET /agent-card", &[&format!("If-None-Match: {tag}")], "").status,
        304
    );
}

/// The answer as a client builds it from 0.3 updates.
fn assemble(updates: impl Iterator<Item = Value>) -> String {
    let mut answer = String::new();
    for update in updates {
        if update["kind"] == "artifact-update" {
            answer.truncate(if update["append"] == true { answer.len() } else { 0 });
            answer += &reply_text(&update["artifact"]);
        } else if update["final"] == true {
            return format!("{}: {answer}", update["status"].text("state"));
        }
    }
    panic!("the stream ended with no final update");
}

#[test]
fn a_stream_can_be_dropped_and_resubscribed() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let mut first = Response::from(server.begin("message/stream", say("c", "hold"))).events();
    let task = first.next().unwrap();
    assert_eq!(
        reply_text(&first.find(|update| update["kind"] == "artifact-update").unwrap()["artifact"]),
        "heard: "
    );
    drop(first);

    let mut second =
        Response::from(server.begin("tasks/resubscribe", json!({"id": task["id"]}))).events();
    assert_eq!(
        second.next().unwrap().has(json!({"kind": "task", "id": task["id"]}))["status"]["state"],
        "working"
    );
    scene.fake.gate("hold").open();
    assert_eq!(assemble(second), "completed: heard: hold");
    assert_eq!(scene.fake.model_requests().len(), 1);
}

#[test]
fn a_streamed_answer_replaces_the_text_before_a_call() {
    let scene = Scene::new(steps([
        call(write("a", "1")).with_text("Let me see."),
        Reply::chunks(["all ", "done"]),
    ]));
    let server = Served::start(&scene, &[]);
    assert_eq!(
        assemble(Response::from(server.begin("message/stream", say("c", "go"))).events()),
        "completed: all done"
    );
}

#[test]
fn cancel_stops_a_running_task_and_a_queued_one() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let [running, queued] = ["hold", "queued"]
        .map(|text| server.result("message/send", without_waiting(say("c", text))));
    scene.fake.gate("hold").reached(1).blocking();
    assert_eq!(
        server.result("CancelTask", json!({"id": queued["id"]}))["status"]["state"],
        "TASK_STATE_CANCELED"
    );
    assert_eq!(
        server.result("tasks/cancel", json!({"id": running["id"]}))["status"]["state"],
        "canceled"
    );
    assert_eq!(reply_text(&server.result("message/send", say("c", "next"))), "heard: hold, next");
}

#[test]
fn a_pending_approval_is_input_required_and_a_resent_yes_allows_only_one_call() {
    let scene =
        Scene::new(steps([call(write("a", "1")), call(write("b", "2")), Reply::text("done")]));
    let server = Served::start(&scene, &["--approve", "prompt"]);
    let task = server.result("message/send", say("c", "go"));
    assert_eq!(task["status"]["state"], "input-required");
    for _ in 0..2 {
        let asked = server.result("message/send", to_task(say("c", "Yes."), &task));
        assert!(
            asked["status"]["state"] == "input-required"
                && reply_text(&asked).contains(r#""path":"b""#),
            "{asked}"
        );
    }
    assert_eq!(
        reply_text(&server.result("message/send", to_task(say("c", "not that file"), &task))),
        "done"
    );
    assert_eq!([scene.read("a"), scene.read("b")], ["1", ""]);
    assert!(tool_results(&scene)[1].contains("not that file"));
}

#[test]
fn files_reach_the_model_and_the_tools_under_safe_names() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let send = |id, parts| reply_text(&server.result("message/send", message(id, id, parts)));

    let heard = send("text", json!([file("../../.git/hooks/x y.txt", "aGVsbG8gZmlsZQ")]));
    let path = heard.split("saved at ").nth(1).unwrap().split(". ").next().unwrap();
    assert!(
        heard.contains("hello file")
            && path.starts_with(".moorline/uploads/")
            && path.ends_with("/x_y.txt"),
        "{heard}"
    );
    assert_eq!(scene.read(path), "hello file");
    let reader = Scene::new(steps([
        call(ToolCall::new("read", json!({"path": path}))),
        Reply::text("done"),
    ]));
    reader.finish(reader.spawn("read it", &["-C"]).arg(scene.workspace())).exited(0);
    assert!(tool_results(&reader)[0].contains("hello file"));

    assert!(
        send("empty", json!([{"raw": "", "filename": "void.txt"}]))
            .contains(r#""void.txt" (0 bytes)"#)
    );
    assert!(
        send("utf-16", json!([{"text": "read this"}, file("w.txt", "//5oAGkA")]))
            .contains("<file>\nhi\n")
    );
    send("image", json!([file("p.png", "iVBORw0KGgo=")]));
    assert_eq!(scene.fake.model_requests().pop().unwrap().conversation().images().count(), 1);

    let link = format!("{}/linked.txt", scene.fake.url());
    assert!(
        send("link", json!([{"kind": "file", "file": {"uri": link}}]))
            .ends_with("was not fetched: this agent takes only inline files.")
    );
    assert!(scene.fake.requests().iter().all(|request| request.path() != "/linked.txt"));
}

#[test]
fn a_failed_task_says_why_and_a_paused_one_goes_on_when_resent() {
    let scene = Scene::new(
        [400, 401]
            .map(|status| Reply::error(ApiError::status(status)))
            .into_iter()
            .chain([Reply::text("done")]),
    );
    let server = Served::start(&scene, &[]);
    let failed = server.result("message/send", say("a", "go"));
    assert!(
        failed["status"]["state"] == "failed" && reply_text(&failed).contains("400"),
        "{failed}"
    );
    assert_eq!(server.result("message/send", say("b", "go"))["status"]["state"], "auth-required");
    assert_eq!(reply_text(&server.result("message/send", say("b", "go"))), "done");
}

#[test]
fn a_send_behind_a_pending_approval_says_so() {
    let scene = Scene::new(steps([call(write("a", "1"))]));
    let server = Served::start(&scene, &["--approve", "prompt"]);
    let asking = server.result("message/send", say("c", "go")).text("id");
    let queued = server.result("message/send", say("c", "yes"));
    assert!(
        queued["status"]["state"] == "submitted" && reply_text(&queued).contains(&asking),
        "{queued}"
    );
}

#[test]
fn a_question_and_a_rule_that_asks_are_input_required() {
    let ask = Reply::tool_call("ask_user", json!({"question": "Which?", "options": ["a", "b"]}));
    for (first, flags, words, reply) in [
        (ask, &["--questions"][..], "Which? [a / b]", "the second"),
        (call(write("a", "1")), &["--ask", "Edit"], "May I call files", "not now"),
    ] {
        let scene = Scene::new(steps([first, Reply::text("done")]));
        let server = Served::start(&scene, flags);
        let task = server.result("message/send", say("c", "go"));
        assert!(
            task["status"]["state"] == "input-required" && reply_text(&task).contains(words),
            "{task}"
        );
        assert_eq!(
            reply_text(&server.result("message/send", to_task(say("c", reply), &task))),
            "done"
        );
        assert!(tool_results(&scene)[0].ends_with(reply));
    }
}
