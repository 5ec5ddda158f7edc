use std::{path::PathBuf, sync::Arc};

use axum::{
    body::{Body, to_bytes},
    http::{Request, StatusCode},
};
use moorline_backend::ApprovalMode;
use moorline_backend_mock::{MockBackend, Script, event};
use moorline_engine::{Engine, Rig, TaskOptions};
use moorline_server::{Server, ServerBuilder};
use moorline_store::FileStore;
use serde_json::{Value, json};
use tempfile::TempDir;
use tower::ServiceExt;

pub(crate) struct Fixture {
    pub(crate) engine: Engine,
    pub(crate) mock: Arc<MockBackend>,
    root: TempDir,
}

impl Fixture {
    pub(crate) fn new(scripts: impl IntoIterator<Item = Script>) -> Self {
        let (root, mock) =
            (tempfile::tempdir().unwrap(), Arc::new(MockBackend::with_scripts(scripts)));
        let store = Arc::new(FileStore::new(root.path().join("data")));
        Self { engine: Engine::new(store, Arc::new(Rig::new(mock.clone()))), mock, root }
    }

    pub(crate) fn folder(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// A server in a folder of this name, whose calls wait for approval.
    pub(crate) fn server(&self, name: &str) -> ServerBuilder {
        std::fs::create_dir_all(self.folder(name)).unwrap();
        let mut options = TaskOptions::default();
        options.approve = ApprovalMode::Prompt;
        Server::builder(self.engine.clone(), self.folder(name), options)
    }
}

/// A turn that asks for each of these calls in turn, and then answers `done`.
pub(crate) fn asking(calls: &[&str]) -> Script {
    let requests = calls.iter().map(|call| event::approval_request(call, "shell", json!({})));
    Script::turn(requests.chain([event::text_result("done")]))
}

pub(crate) async fn post(server: &Server, path: &str, body: String) -> (StatusCode, String) {
    let request =
        Request::post(path).header("host", "localhost").header("content-type", "application/json");
    let response = server.router().oneshot(request.body(Body::from(body)).unwrap()).await.unwrap();
    let status = response.status();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

pub(crate) fn request(method: &str, params: Value) -> String {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string()
}

pub(crate) async fn result(server: &Server, path: &str, request: String) -> Value {
    let mut response: Value = serde_json::from_str(&post(server, path, request).await.1).unwrap();
    assert!(response["result"].is_object(), "{response}");
    response["result"].take()
}

/// The parameters of a message with one text part, which is also its id.
pub(crate) fn say(context: &str, task: &Value, text: &str) -> Value {
    let parts = json!([{"kind": "text", "text": text}]);
    json!({"message": {"role": "user", "messageId": text, "contextId": context, "taskId": task["id"], "parts": parts}})
}

pub(crate) async fn send(server: &Server, params: Value) -> Value {
    result(server, "/a2a", request("message/send", params)).await
}

pub(crate) async fn tool(server: &Server, name: &str, arguments: Value) -> Value {
    let call = request("tools/call", json!({"name": name, "arguments": arguments}));
    result(server, "/mcp", call).await["structuredContent"].take()
}
