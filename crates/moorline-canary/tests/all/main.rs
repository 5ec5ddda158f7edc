//! The simulator's wire, and each canary against a runtime that forgets one thing.
#![allow(clippy::unwrap_used)]

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, routing::post};
use base64::{Engine, engine::general_purpose::STANDARD};
use moorline_canary::{Canary, Error, File, Simulator, Verdict};
use serde_json::{Value, json};

async fn serve(router: Router) -> Simulator {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/a2a/", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, router).await });
    Simulator::new(&url).unwrap()
}

/// A runtime that answers both routes with `result`.
async fn runtime(result: impl FnMut(&Value) -> Value + Send + 'static) -> Simulator {
    let result = Arc::new(Mutex::new(result));
    let route = post(async move |body: String| {
        let request: Value = serde_json::from_str(&body).unwrap();
        json!({"jsonrpc": "2.0", "id": request["id"], "result": result.lock().unwrap()(&request)})
            .to_string()
    });
    serve(Router::new().route("/a2a", route.clone()).route("/mcp", route)).await
}

fn parts(text: &str) -> Value {
    json!([{"kind": "text", "text": text}])
}

/// Answers with all that it knows, which is everything but what it `forgets`.
async fn forgetful(forgets: &'static str) -> Simulator {
    let (mut contexts, mut memory) = (HashMap::<String, String>::new(), String::new());
    runtime(move |request| {
        if request["method"] == "tools/call" {
            return json!({"content": if forgets == "the probe" { json!([]) } else { json!([{"type": "text", "text": memory}]) }});
        }
        let message = &request["params"]["message"];
        let known = contexts.entry(message["contextId"].to_string()).or_default();
        if forgets == "turns" {
            known.clear();
        }
        let given = message["parts"].as_array().unwrap();
        for part in given {
            let text = part["text"].as_str().unwrap_or_default();
            *known += text;
            if text.contains("commit_memory") && forgets != "memory" {
                memory += text;
            }
            if forgets != if given.len() == 1 { "lone files" } else { "files with text" } {
                *known += str::from_utf8(&STANDARD.decode(part["file"]["bytes"].as_str().unwrap_or_default()).unwrap()).unwrap();
            }
        }
        json!({"kind": "message", "parts": parts(&format!("I know: {known} {memory}"))})
    })
    .await
}

#[tokio::test]
async fn each_canary_fails_when_its_subject_is_forgotten() {
    let cases: [(_, &[_]); 6] = [
        ("nothing", &[]),
        ("turns", &[Canary::NameRecall, Canary::FileOnly]),
        ("lone files", &[Canary::FileOnly]),
        ("files with text", &[Canary::FileWithRequest]),
        ("memory", &[Canary::Memory]),
        ("the probe", &[Canary::Memory]),
    ];
    for (forgets, failing) in cases {
        let runtime = forgetful(forgets).await;
        for canary in Canary::ALL {
            let verdict = canary.run(&runtime).await.unwrap();
            assert_eq!(
                verdict != Verdict::Passed,
                failing.contains(canary),
                "{canary} forgetting {forgets}: {verdict:?}"
            );
        }
    }
}

#[tokio::test]
async fn the_request_has_the_control_planes_shape_and_the_reply_is_gathered_from_three_places() {
    let runtime = runtime(|request| {
        let artifacts = json!([{"parts": parts("b")}, {"parts": [{"kind": "data", "text": "no"}]}]);
        json!({"id": "t", "parts": parts("a"), "artifacts": artifacts, "status": {"message": {"parts": parts("c")}}, "seen": request})
    })
    .await;
    let reply =
        runtime.send_file(&File::new("a.txt", "text/plain", "hi"), None, "c1", None).await.unwrap();
    assert_eq!((&*reply.text(), reply.task_id()), ("abc", Some("t")));

    let seen = &reply.json()["seen"];
    let message = json!({
        "kind": "message", "role": "user", "messageId": seen["params"]["message"]["messageId"], "contextId": "c1", "taskId": null,
        "parts": [{"kind": "file", "file": {"name": "a.txt", "mimeType": "text/plain", "bytes": "aGk="}}],
    });
    let params = json!({"message": message, "configuration": {"acceptedOutputModes": ["text/plain"], "blocking": true}});
    assert_eq!(
        *seen,
        json!({"jsonrpc": "2.0", "id": seen["id"], "method": "message/send", "params": params})
    );
    let reply = runtime.send_text("more", "c1", Some("t")).await.unwrap();
    assert_eq!(reply.json()["seen"]["params"]["message"]["taskId"], "t");
}

#[tokio::test]
async fn faults_are_errors_and_not_verdicts() {
    for body in [
        "not json",
        r#"{"jsonrpc": "2.0", "id": 1, "error": {"code": -32601}}"#,
        r#"{"id": "another", "result": {}}"#,
    ] {
        let runtime = serve(Router::new().route("/a2a", post(async move || body))).await;
        assert!(
            matches!(Canary::NameRecall.run(&runtime).await, Err(Error::Envelope { .. })),
            "{body}"
        );
        assert!(matches!(runtime.probe_memory("key").await, Err(Error::Envelope { .. })));
    }
    let silent = serve(Router::new().route("/a2a", post(std::future::pending::<()>))).await;
    let outcome = Canary::NameRecall.run(&silent.with_timeout(Duration::from_millis(50))).await;
    assert!(matches!(outcome, Err(Error::Transport { .. })), "{outcome:?}");
    assert!(matches!(Simulator::new("localhost:80"), Err(Error::BadUrl(_))));
}
