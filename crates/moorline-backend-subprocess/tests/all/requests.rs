//! Each of an ACP agent's requests for permission gets one answer, whatever becomes of its call.

use std::{fs, sync::Arc};

use moorline_backend::{ToolCall, Verdict};
use moorline_backend_subprocess::Acp;
use serde_json::{Value, json};

use crate::support::{Stub, outline, result_of};

fn update(update: Value) -> Value {
    json!({"method": "session/update", "params": {"sessionId": "s", "update": update}})
}

fn announces(call: &str) -> Value {
    update(json!({"sessionUpdate": "tool_call", "toolCallId": call, "title": call}))
}

fn fails(call: &str) -> Value {
    update(json!({"sessionUpdate": "tool_call_update", "toolCallId": call, "status": "failed"}))
}

fn asks(call: &str) -> Value {
    let options =
        ["allow_once", "reject_once"].map(|it| json!({"optionId": it, "name": it, "kind": it}));
    let params = json!({"sessionId": "s", "toolCall": {"toolCallId": call}, "options": options});
    json!({"id": call, "method": "session/request_permission", "params": params})
}

fn says_done() -> Value {
    update(
        json!({"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "done"}}),
    )
}

fn ends(prompt: u32) -> Value {
    json!({"id": prompt + 2, "result": {"stopReason": "end_turn"}})
}

/// A call's id tells its verdict. The last line comes only once every request has an answer. Returns the outline of the
/// events, and each answer.
async fn play(agent: &str, lines: &[Value]) -> (String, Vec<String>) {
    let opening = [
        json!({"id": 1, "result": {"protocolVersion": 1, "agentInfo": {"name": agent, "version": "1"}}}),
        json!({"id": 2, "result": {"sessionId": "s"}}),
    ];
    let requests = lines.iter().filter(|it| it["method"] == "session/request_permission").count();
    let script =
        format!("sed '$d' lines; grep -m {requests} outcome > stdin; tail -n 1 lines; cat > rest");
    let stub = Stub::new(Acp, &script);
    let text: String = opening.iter().chain(lines).map(|line| format!("{line}\n")).collect();
    fs::write(stub.path("lines"), text).unwrap();
    let guard = |call: &ToolCall| match call.id.as_str() {
        "denied" => Verdict::Deny("no".into()),
        "parked" | "late" => Verdict::Ask("sure?".into()),
        _ => Verdict::Pass,
    };
    let events = stub.events(stub.spec().with_guard(Arc::new(guard))).await.unwrap();
    assert_eq!(result_of(&events).text, "done");
    let sent = stub.read("stdin") + &stub.read("rest");
    let answers = sent.lines().filter_map(|line| {
        let line: Value = serde_json::from_str(line).unwrap();
        let outcome = &line["result"]["outcome"];
        let word = outcome["optionId"].as_str().or(outcome["outcome"].as_str())?;
        Some(format!("{} {word}", line["id"].as_str()?))
    });
    (outline(&events), answers.collect())
}

#[tokio::test]
async fn a_request_is_cancelled_if_its_call_ends_while_it_is_parked() {
    let (events, answers) =
        play("any", &[asks("parked"), fails("parked"), says_done(), ends(1)]).await;
    assert_eq!(answers, ["parked cancelled"]);
    assert!(events.contains("approval_request tool_result"), "{events}");
}

#[tokio::test]
async fn a_request_is_cancelled_if_its_prompt_ends_while_it_is_parked() {
    let (events, answers) =
        play("any", &[asks("parked"), asks("denied"), ends(1), says_done(), ends(2)]).await;
    assert_eq!(answers, ["denied reject_once", "parked cancelled"]);
    assert!(!events.contains("tool_started"), "{events}");
}

#[tokio::test]
async fn the_calls_that_opencode_drops_at_a_denial_are_neither_parked_nor_started() {
    let calls = ["denied", "parked", "plain", "late"];
    let lines = [
        &calls.map(announces)[..],
        &["denied", "parked", "plain"].map(asks),
        &calls.map(fails),
        &[ends(1), asks("late"), announces("again"), asks("again"), says_done(), ends(2)],
    ];
    let (events, answers) = play("OpenCode", &lines.concat()).await;
    let expected = [
        "denied reject_once",
        "parked cancelled",
        "plain cancelled",
        "late cancelled",
        "again allow_once",
    ];
    assert_eq!(answers, expected);
    let count = |kind| events.matches(kind).count();
    assert_eq!(["tool_use", "approval_request", "tool_started"].map(count), [5, 0, 1], "{events}");
}
