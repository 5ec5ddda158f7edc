use moorline_backend::Trouble;
use moorline_backend_mock::{Script, event};
use moorline_engine::Delivery;
use moorline_store::TaskId;
use serde_json::{Value, json};

use crate::support::{Fixture, asking, request, result, say, send, tool};

fn handle(task: &Value) -> TaskId {
    task["id"].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_yes_that_reaches_two_replicas_allows_one_call() {
    let fixture = Fixture::new([asking(&["first", "second"])]);
    let [a, b] = ["a", "b"].map(|name| fixture.server(name).replica_of("pool").start().unwrap());
    let task = send(&a, say("c", &Value::Null, "go")).await;
    for server in [&a, &b, &a] {
        let asked = send(server, say("c", &task, "yes")).await;
        assert!(asked["status"]["message"]["messageId"].as_str().unwrap().ends_with("/second"));
    }
    assert_eq!(send(&b, say("c", &task, "ok")).await["status"]["state"], "completed");
}

#[tokio::test]
async fn a_follow_up_that_reaches_two_replicas_is_one_turn_and_its_file_gets_to_the_driver() {
    let waiting = Script::text("first").rendezvous(2);
    let fixture = Fixture::new([waiting, Script::text("unrelated"), Script::text("second")]);
    let [a, b, c] =
        ["a", "b", "c"].map(|name| fixture.server(name).replica_of("pool").start().unwrap());
    let without_waiting = |mut params: Value| {
        params["configuration"] = json!({"blocking": false});
        params
    };
    let task = send(&a, without_waiting(say("c", &Value::Null, "go"))).await;
    let mut follower = fixture.engine.follower(handle(&task));
    while !follower.next().await.unwrap().unwrap().json().contains(r#""init""#) {}
    let driver = fixture.engine.inspect(handle(&task)).await.unwrap().workspace;

    let mut follow_up = without_waiting(say("c", &task, "a file"));
    follow_up["message"]["parts"] = json!([{"raw": "aGk=", "filename": "a.txt"}]);
    let others: Vec<_> = [("a", &a), ("b", &b), ("c", &c)]
        .into_iter()
        .filter(|(name, _)| fixture.folder(name) != driver)
        .collect();
    tokio::join!(send(others[0].1, follow_up.clone()), send(others[1].1, follow_up.clone()));
    send(&a, say("other", &Value::Null, "this lets the first turn end")).await;
    while follower.next().await.unwrap().is_some() {}

    let view = fixture.engine.inspect(handle(&task)).await.unwrap();
    assert_eq!((view.turns, view.messages.len()), (2, 1));
    let path = view.messages[0].annotations["served"]["files"][0].as_str().unwrap();
    assert_eq!(std::fs::read_to_string(driver.join(path)).unwrap(), "hi");
    assert_eq!(send(&b, follow_up).await["status"]["state"], "completed");
}

#[tokio::test]
async fn waiting_for_a_paused_task_gives_the_result_of_trying_again() {
    let pause = Script::turn([event::troubled_result(Trouble::Quota, "no credit")]);
    let fixture = Fixture::new([pause, Script::text("paid")]);
    let server = fixture.server("work").start().unwrap();
    let task = send(&server, say("c", &Value::Null, "go")).await;
    assert_eq!(task["status"]["state"], "auth-required");
    assert_eq!(tool(&server, "wait_task", json!({"task": task["id"]})).await["result"], "paid");
}

#[tokio::test]
async fn an_mcp_message_with_an_id_is_taken_once() {
    let fixture = Fixture::new([asking(&["call"])]);
    let server = fixture.server("work").start().unwrap();
    let task = send(&server, say("c", &Value::Null, "go")).await;
    fixture.engine.send(handle(&task), "another", Delivery::Queued).await.unwrap();
    for _ in 0..2 {
        let sent =
            tool(&server, "send_message", json!({"task": task["id"], "text": "hi", "id": "mine"}))
                .await;
        assert_eq!(sent["message"], "mine");
    }
    assert_eq!(fixture.engine.inspect(handle(&task)).await.unwrap().messages.len(), 2);
    assert_eq!(fixture.mock.sessions().len(), 1);
}

#[tokio::test]
async fn a_task_whose_request_is_damaged_can_be_cancelled() {
    let fixture = Fixture::new([asking(&["call"]), asking(&["call"])]);
    let server = fixture.server("work").start().unwrap();
    let mut ids = Vec::new();
    for context in ["a", "b"] {
        let id = handle(&send(&server, say(context, &Value::Null, "go")).await).to_string();
        let folder = fixture.folder("data/workspaces").join(id.replace('/', "/agents/"));
        std::fs::write(folder.join("meta.json"), "{").unwrap();
        ids.push(id);
    }
    for method in ["tasks/cancel", "tasks/get"] {
        let task = result(&server, "/a2a", request(method, json!({"id": ids[0]}))).await;
        assert_eq!(task["status"]["state"], "canceled");
        assert!(task["metadata"].to_string().contains("cannot be read"), "{task}");
    }
    assert_eq!(tool(&server, "cancel_task", json!({"task": ids[1]})).await["state"], "cancelled");
}

#[tokio::test]
async fn a_server_that_knows_no_files_offers_no_tools_for_them() {
    let server = Fixture::new([]).server("a").start().unwrap();
    let listed = result(&server, "/mcp", request("tools/list", json!({}))).await.to_string();
    assert!(
        listed.contains(r#""name":"approve_task""#) && !listed.contains("rewind_task"),
        "{listed}"
    );
}
