//! What a person who debugs an agent is shown. It has a process to itself, because `tracing`
//! remembers for the whole process whether a line of code is logged.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "all/support.rs"]
mod support;

use moorline_backend_subprocess::Claude;
use serde_json::json;
use tracing::Level;

use crate::support::{Stub, claude_init};

#[tokio::test]
async fn the_trace_has_both_directions_and_each_call_but_no_piece_of_a_key() {
    let delta = |text| {
        let delta = json!({"type": "text_delta", "text": text});
        json!({"type": "stream_event", "event": {"type": "content_block_delta", "delta": delta}})
    };
    let call = json!({"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": "ls"}});
    let lines = [
        claude_init(),
        delta("it is sk-dummy"),
        delta("-01234"),
        delta("56789, sadly"),
        json!({"type": "assistant", "message": {"content": [call]}}),
        json!({"type": "result", "subtype": "success", "result": "sk-dummy-0123456789"}),
    ];
    let stub = Stub::printing(Claude, &lines).with(|b| b.with_api_key("sk-dummy-0123456789"));
    let file = std::fs::File::create(stub.path("log")).unwrap();
    tracing_subscriber::fmt()
        .with_max_level(Level::TRACE)
        .with_ansi(false)
        .with_writer(file)
        .init();
    stub.result(stub.spec()).await;

    let log = stub.read("log");
    for shown in
        [r#""text":"go""#, "it is [redacted]", "[redacted], sadly", r#"call{id=t tool="Bash"}"#]
    {
        assert!(log.contains(shown), "{shown} is not in {log}");
    }
    for piece in ["dummy", "-01234", "56789,"] {
        assert!(!log.contains(piece), "{piece} is in {log}");
    }
}
