//! An ACP agent that we do not know hears the reason for a denial in a further prompt.

use std::{fs, sync::Arc};

use moorline_backend::{ToolCall, TurnResult, Verdict};
use moorline_backend_subprocess::Acp;
use serde_json::{Value, json};

use crate::support::Stub;

/// Answers the Nth request with the file `N`, and saves what it is sent in `stdin`.
const REPLAY: &str = r#"while read -r line; do
    printf '%s\n' "$line" >> stdin
    case $line in *'"method"'*) cat $((count += 1)) || exit;; esac
done"#;

/// What the agent does with one prompt.
#[derive(Clone, Copy)]
struct Round {
    calls: Option<&'static str>,
    says: &'static str,
    stop_reason: &'static str,
}

const STOPS: Round = Round { calls: Some("make"), says: "", stop_reason: "end_turn" };
const ANSWERS: Round = Round { calls: None, says: "the answer", ..STOPS };

/// Denies every call, and returns the result and the prompts after the first.
async fn play(rounds: &[Round]) -> (TurnResult, Vec<String>) {
    let stub = Stub::new(Acp, REPLAY);
    let reply_to = |id: u32, lines: &[Value]| {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        fs::write(stub.path(&id.to_string()), text).unwrap();
    };
    reply_to(1, &[json!({"id": 1, "result": {"protocolVersion": 1}})]);
    reply_to(2, &[json!({"id": 2, "result": {"sessionId": "s"}})]);
    for (id, round) in (3..).zip(rounds) {
        let mut lines = Vec::new();
        if let Some(command) = round.calls {
            let call = json!({"toolCallId": format!("c{id}"), "kind": "execute", "rawInput": {"command": command}});
            let options = [json!({"optionId": "no", "name": "No", "kind": "reject_once"})];
            let params = json!({"sessionId": "s", "toolCall": call, "options": options});
            lines.push(
                json!({"id": "ask", "method": "session/request_permission", "params": params}),
            );
        }
        let content = json!({"type": "text", "text": round.says});
        let update = json!({"sessionUpdate": "agent_message_chunk", "content": content});
        lines.push(
            json!({"method": "session/update", "params": {"sessionId": "s", "update": update}}),
        );
        lines.push(json!({"id": id, "result": {"stopReason": round.stop_reason}}));
        reply_to(id, &lines);
    }
    let guard = |call: &ToolCall| Verdict::Deny(format!("never {}", call.arguments["command"]));
    let result = stub.result(stub.spec().with_guard(Arc::new(guard))).await;
    let sent = stub.read("stdin");
    let prompts = sent.lines().filter_map(|line| {
        let line: Value = serde_json::from_str(line).unwrap();
        line["params"]["prompt"][0]["text"].as_str().map(str::to_owned)
    });
    (result, prompts.skip(1).collect())
}

#[tokio::test]
async fn the_turn_goes_on_however_the_agent_ended_its_prompt() {
    for first in [
        STOPS,
        Round { stop_reason: "cancelled", says: "Interrupted.", ..STOPS },
        Round { says: "I cannot.", ..STOPS },
    ] {
        let (result, prompts) = play(&[first, ANSWERS]).await;
        assert_eq!((result.is_error, &*result.text), (false, "the answer"));
        assert!(matches!(&prompts[..], [only] if only.contains(r#"never "make""#)), "{prompts:?}");
    }
}

#[tokio::test]
async fn a_model_that_has_answered_is_prompted_only_with_a_new_reason() {
    let insists = Round { says: "I cannot.", ..STOPS };
    let other = Round { calls: Some("ninja"), ..insists };
    let (result, prompts) = play(&[insists, other, insists]).await;
    assert_eq!((result.is_error, &*result.text, prompts.len()), (false, "I cannot.", 2));
}

#[tokio::test]
async fn an_agent_that_stops_at_every_denial_fails_in_the_end() {
    let (result, prompts) = play(&[STOPS; 51]).await;
    assert_eq!((result.is_error, prompts.len()), (true, 50));
    assert!(result.text.ends_with(r#"never "make""#), "{result:?}");
}

#[tokio::test]
async fn a_prompt_that_failed_is_not_followed_up() {
    let (result, prompts) = play(&[Round { stop_reason: "max_tokens", ..STOPS }]).await;
    assert_eq!((result.is_error, prompts.len()), (true, 0));
}
