//! Results say what happened, whatever the agent says. A link names the public report that a test guards against.

use moorline_backend::{AgentBackend, EventKind, Price, PriceList, Trouble, Usage};
use moorline_backend_subprocess::{Claude, Codex, Gemini, dialect::failure};
use serde_json::{Value, json};

use crate::support::{Stub, claude_init, outline, result_of};

/// <https://github.com/vercel/ai/issues/20210>
#[tokio::test]
async fn an_error_is_an_error_whatever_the_subtype_or_exit_code() {
    let result = json!({
        "type": "result", "subtype": "success", "is_error": true, "api_error_status": 400, "result": "API Error",
    });
    let claude = Stub::printing(Claude, &[claude_init(), result]);
    let result = claude.result(claude.spec()).await;
    assert_eq!((result.is_error, result.trouble), (true, None));

    let lines = [
        json!({"type": "init"}),
        json!({"type": "error", "message": "Model stream ended without a finish reason."}),
        json!({"type": "result", "status": "error"}),
    ];
    let gemini = Stub::printing(Gemini, &lines);
    assert_eq!(gemini.result(gemini.spec()).await.trouble, Some(Trouble::Provider));
}

#[test]
fn trouble_is_told_from_failure() {
    for (status, message, trouble) in [
        (Some(401), "", Some(Trouble::Auth)),
        (Some(400), "API key not valid", Some(Trouble::Auth)),
        (None, "Not logged in", Some(Trouble::Auth)),
        (Some(400), "Your credit balance is too low", Some(Trouble::Quota)),
        (Some(429), "You exceeded your current quota", Some(Trouble::Quota)),
        (Some(429), "", Some(Trouble::Provider)),
        (Some(529), "", Some(Trouble::Provider)),
        (None, "fetch failed", Some(Trouble::Provider)),
        (Some(400), "prompt is too long", None),
        (Some(404), "no model called connection", None),
    ] {
        assert_eq!(failure(status, message).trouble, trouble, "{status:?} {message}");
    }
}

/// <https://github.com/anthropics/claude-agent-sdk-typescript/issues/277>
#[tokio::test]
async fn structured_output_is_checked_here() {
    for (text, structured, expected) in [
        ("prose", Value::Null, None),
        ("", json!({"other": 1}), None),
        ("", json!({"n": 1}), Some(json!({"n": 1}))),
        ("Here:\n```json\n{\"n\": 2}\n```", Value::Null, Some(json!({"n": 2}))),
        (
            "```json\n{\"n\": 2, \"s\": \"```\"}\n```",
            Value::Null,
            Some(json!({"n": 2, "s": "```"})),
        ),
    ] {
        let result = json!({"type": "result", "subtype": "success", "result": text, "structured_output": structured});
        let stub = Stub::printing(Claude, &[claude_init(), result]);
        let result = stub.result(stub.spec().with_output_schema(json!({"required": ["n"]}))).await;
        assert_eq!((result.is_error, result.structured), (expected.is_none(), expected));
    }
}

/// <https://github.com/nexu-io/open-design/issues/1471>, <https://github.com/gitmoot/gitmoot/issues/661>
#[tokio::test]
async fn a_retry_is_no_failure_and_running_totals_are_not_counted_again() {
    let notice = |method: &str, mut params: Value| {
        params["threadId"] = "t".into();
        json!({"method": method, "params": params})
    };
    let tokens = |turn: &str, total: u64| {
        let last = json!({"inputTokens": 100, "cachedInputTokens": 40, "outputTokens": 10});
        let usage = json!({"total": {"inputTokens": total}, "last": last});
        notice("thread/tokenUsage/updated", json!({"turnId": turn, "tokenUsage": usage}))
    };
    let lines = [
        json!({"id": "initialize#1", "result": {}}),
        json!({"id": "thread/resume#2", "result": {"thread": {"id": "t"}}}),
        tokens("old", 700),
        notice("turn/started", json!({"turn": {"id": "new"}})),
        notice("item/agentMessage/delta", json!({"delta": "void"})),
        notice("error", json!({"willRetry": true, "error": {"message": "Reconnecting... 1/5"}})),
        notice("item/agentMessage/delta", json!({"delta": "kept"})),
        tokens("new", 800),
        tokens("new", 800),
        notice("turn/completed", json!({"turn": {"status": "completed"}})),
    ];
    let stub = Stub::printing(Codex, &lines);
    let events = stub.events(stub.spec()).await.unwrap();
    assert_eq!(outline(&events), "init user_message retry assistant_text reply_complete result");
    let result = result_of(&events);
    assert_eq!((&result.text[..], result.usage), ("kept", Usage::new(60, 10).with_cache(40, 0)));
}

#[tokio::test]
async fn cost_and_call_ids_take_earlier_turns_into_account() {
    let call = json!({"type": "tool_use", "id": "c", "name": "Read"});
    let turn = |total| {
        let call = json!({"type": "assistant", "message": {"content": [call]}});
        Stub::printing(
            Claude,
            &[claude_init(), call, json!({"type": "result", "total_cost_usd": total})],
        )
    };
    let (first, second) = (turn(0.5), turn(0.75));
    let history = first.events(first.spec()).await.unwrap().into_iter().collect();
    let events = second.events(second.spec().with_history(history)).await.unwrap();
    assert_eq!(result_of(&events).cost_usd, Some(0.25));
    assert!(matches!(&events[2], EventKind::ToolUse { call } if call.id.as_str() == "c-1"));
}

#[tokio::test]
async fn permission_is_never_sent_if_the_session_is_aborted_at_the_start_of_the_call() {
    let request = json!({"subtype": "can_use_tool", "tool_name": "Bash", "tool_use_id": "c"});
    let request = json!({"type": "control_request", "request_id": "r", "request": request});
    let stub = Stub::printing(Claude, &[claude_init(), request]);
    let mut session = stub.backend.start(stub.spec()).await.unwrap();
    while !matches!(
        session.next_event().await.unwrap().unwrap().kind,
        EventKind::ToolStarted { .. }
    ) {}
    session.abort().await;
    assert!(!stub.read("stdin").contains("allow"));
}

#[cfg(feature = "acp")]
fn acp_opening() -> [Value; 2] {
    [
        json!({"id": 1, "result": {"protocolVersion": 1}}),
        json!({"id": 2, "result": {"sessionId": "s"}}),
    ]
}

#[cfg(feature = "acp")]
#[tokio::test]
async fn an_acp_agents_own_remarks_are_no_part_of_the_answer() {
    let chunk = |text, meta| {
        let content = json!({"type": "text", "text": text});
        let update =
            json!({"sessionUpdate": "agent_message_chunk", "content": content, "_meta": meta});
        json!({"method": "session/update", "params": {"sessionId": "s", "update": update}})
    };
    let rest = [
        chunk("Auto mode is off. ", json!({"claudeCode": {"kind": "informational"}})),
        chunk("the answer", json!({})),
        json!({"id": 3, "result": {"stopReason": "end_turn"}}),
    ];
    let stub =
        Stub::printing(moorline_backend_subprocess::Acp, &[&acp_opening()[..], &rest].concat());
    assert_eq!(stub.result(stub.spec()).await.text, "the answer");
}

#[cfg(feature = "acp")]
#[tokio::test]
async fn an_abort_cancels_an_acp_agents_open_request() {
    let call = json!({"toolCallId": "c", "kind": "execute", "rawInput": {"command": "make"}});
    let params = json!({"sessionId": "s", "toolCall": call, "options": []});
    let request = [json!({"id": "ask", "method": "session/request_permission", "params": params})];
    let stub =
        Stub::printing(moorline_backend_subprocess::Acp, &[&acp_opening()[..], &request].concat());
    let mut spec = stub.spec();
    spec.approval = moorline_backend::ApprovalMode::Prompt;
    let mut session = stub.backend.start(spec).await.unwrap();
    while let Some(event) = session.next_event().await.unwrap() {
        if matches!(event.kind, EventKind::ApprovalRequest { .. }) {
            session.control().abort();
        }
    }
    let last: Value = serde_json::from_str(stub.read("stdin").lines().last().unwrap()).unwrap();
    assert_eq!(
        (&last["id"], &last["result"]["outcome"]["outcome"]),
        (&json!("ask"), &json!("cancelled"))
    );
}

#[tokio::test]
async fn without_a_gateway_the_users_price_beats_the_agents_figure_and_that_the_vendors() {
    let init = json!({"type": "system", "subtype": "init", "model": "claude-sonnet-4-5"});
    let tokens = |cost| json!({"inputTokens": 500_000, "costUSD": cost});
    let own = PriceList::vendors().with("claude-sonnet-4-5", Price::new(0.5, 0.0));
    for (prices, told, expected) in [
        (own, json!(4.0), 0.5),
        (PriceList::vendors(), json!(4.0), 8.0),
        (PriceList::vendors(), Value::Null, 3.0),
    ] {
        let models = json!({"main": tokens(told.clone()), "sub-agent's": tokens(told)});
        let result =
            json!({"type": "result", "result": "ok", "model_usage_since_last_result": models});
        let stub =
            Stub::printing(Claude, &[init.clone(), result]).with(|it| it.with_prices(prices));
        let result = stub.result(stub.spec()).await;
        assert_eq!((result.usage, result.cost_usd), (Usage::new(1_000_000, 0), Some(expected)));
    }
}

#[cfg(feature = "acp")]
#[tokio::test]
async fn an_acp_agent_that_may_ignore_a_base_url_gets_no_prompt() {
    let hello = json!({"id": 1, "result": {"protocolVersion": 1, "agentInfo": {"name": "x", "version": "1"}}});
    let stub = Stub::printing(moorline_backend_subprocess::Acp, &[hello])
        .with(|backend| backend.with_base_url("http://127.0.0.1:1"));
    let refusal = stub.events(stub.spec()).await.unwrap_err().to_string();
    assert!(refusal.contains("not known to follow a base URL"), "{refusal}");
    assert!(!stub.read("stdin").contains("session/"));
}

#[tokio::test]
async fn an_agent_that_never_starts_the_tool_server_is_reported() {
    let stub = Stub::printing(Claude, &[claude_init(), json!({"type": "result", "result": "ok"})]);
    let spec = stub.spec().with_added_tools(std::sync::Arc::new(moorline_backend::Toolbox::new()));
    assert!(stub.result(spec).await.notices.concat().contains("never started the MCP server"));
}

#[tokio::test]
async fn gemini_has_not_succeeded_if_it_gave_up() {
    let says = |text| json!({"type": "message", "role": "assistant", "content": text});
    let error = |severity, text| json!({"type": "error", "severity": severity, "message": text});
    let blocked = "Agent execution blocked: no";
    for (rest, is_error, text) in [
        (
            vec![error("warning", "Loop detected, stopping execution")],
            true,
            "Loop detected, stopping execution",
        ),
        (
            vec![error("error", "Maximum session turns exceeded")],
            true,
            "Maximum session turns exceeded",
        ),
        (vec![error("warning", blocked)], true, blocked),
        (vec![error("warning", blocked), says("second")], false, "second"),
        (vec![error("warning", "Something else")], false, "first"),
    ] {
        let end = vec![json!({"type": "result", "status": "success"})];
        let stub = Stub::printing(
            Gemini,
            &[vec![json!({"type": "init"}), says("first")], rest, end].concat(),
        );
        let result = stub.result(stub.spec()).await;
        let expected =
            if is_error { format!("the agent stopped early: {text}") } else { text.into() };
        assert_eq!((result.is_error, result.trouble, result.text), (is_error, None, expected));
    }
}

#[tokio::test]
async fn an_empty_last_reply_is_no_answer() {
    let said = |block| json!({"type": "assistant", "message": {"content": [block]}});
    let ran = json!({"type": "tool_result", "tool_use_id": "c", "content": "fine"});
    for text in ["", " \n"] {
        let lines = [
            claude_init(),
            said(json!({"type": "text", "text": "I will look."})),
            said(json!({"type": "tool_use", "id": "c", "name": "Read"})),
            json!({"type": "user", "message": {"content": [ran]}}),
            json!({"type": "result", "result": text}),
        ];
        let stub = Stub::printing(Claude, &lines);
        let result = stub.result(stub.spec()).await;
        assert_eq!((result.is_error, &*result.text), (true, "the model's reply was empty"));
    }
}
