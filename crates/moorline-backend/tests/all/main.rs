//! The seam's own logic. Each backend's crate runs the conformance suite.

use moorline_backend::{
    Capability, EventKind, History, Reply, ToolCall, ToolOutput, Trouble, TurnResult, Usage,
};
use serde_json::json;

fn user(text: &str) -> EventKind {
    EventKind::user_message(text.into(), false)
}

fn text(text: &str) -> EventKind {
    EventKind::Text { text: text.into() }
}

fn init(token: Option<&str>) -> EventKind {
    EventKind::init("s".into(), None, token.map(Into::into))
}

#[test]
fn capabilities_form_a_diamond() {
    use Capability::*;
    let order = [ReadOnly, ReadWrite, Execute, All];
    let table = order.map(|narrow| order.map(|wide| u8::from(narrow.is_subset_of(wide))));
    assert_eq!(table, [[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 1]]);
    assert_eq!(order.map(|capability| capability.as_str().parse()), order.map(Ok));
}

#[test]
fn history_drops_replies_that_were_never_committed() {
    let reply = EventKind::ReplyComplete(Reply::default());
    let retry = EventKind::retry(1, 0, "cut".into());
    let history: History = [
        user("q"),
        text("lost"),
        retry,
        text("crashed"),
        init(None),
        text("kept"),
        reply.clone(),
        text("pending"),
    ]
    .into_iter()
    .collect();
    assert_eq!(history.events(), [user("q"), init(None), text("kept"), reply]);
}

#[test]
fn trouble_leaves_the_turn_open_and_a_result_closes_it() {
    let mut history: History = [init(Some("t1")), user("q"), init(None)].into_iter().collect();
    history.push(EventKind::Result(TurnResult::troubled(Trouble::Auth, "bad key")));
    assert_eq!(history.open_turn(), Some(&[user("q"), init(None)][..]));
    assert_eq!(history.resume_token(), Some("t1"));
    history.push(EventKind::Result(TurnResult::answer("a")));
    assert_eq!(history.open_turn(), None);
}

#[test]
fn events_keep_their_stored_shape() {
    let cases = [
        (
            EventKind::TextDelta { text: "a".into() },
            json!({"type": "assistant_delta", "text": "a"}),
        ),
        (
            EventKind::ToolUse { call: ToolCall::new("c", "read", json!({"path": "a"})) },
            json!({"type": "tool_use", "call": {"id": "c", "name": "read", "arguments": {"path": "a"}, "action": {"kind": "other"}}}),
        ),
        (
            EventKind::ToolResult { call_id: "c".into(), output: ToolOutput::denied("no") },
            json!({"type": "tool_result", "call_id": "c", "text": "no", "is_error": true, "denied": true}),
        ),
    ];
    for (event, stored) in cases {
        assert_eq!(serde_json::to_value(&event).unwrap(), stored);
        assert_eq!(serde_json::from_value::<EventKind>(stored).unwrap(), event);
    }
}

#[test]
fn usage_saturates() {
    let mut usage = Usage::new(u64::MAX, 1).with_cache(2, 3);
    usage += Usage::new(1, 1);
    assert_eq!((usage.input_tokens, usage.output_tokens, usage.total()), (u64::MAX, 2, u64::MAX));
    assert_eq!(Usage::new(5, 1).since(Usage::new(2, 4)), Usage::new(3, 0));
}

#[test]
fn secrets_are_masked_whole_and_placeholders_are_not() {
    let secrets = moorline_backend::Secrets::new(["sk-0123456789", "sk-0123456789-more", "ollama"]);
    let mut text = "ollama sk-0123456789-more sk-0123456789 sk-01".to_owned();
    assert!(secrets.redact(&mut text));
    assert_eq!(text, "ollama [redacted] [redacted] sk-01");
    assert!(!secrets.redact(&mut text));
    assert_eq!((secrets.possible_start(&text), secrets.possible_start("oll")), (5, 0));
    assert_eq!(format!("{secrets:?}"), "Secrets(2)");
}

#[test]
fn a_shortened_history_remembers_the_calls_that_it_dropped() {
    let call = |id: &str| EventKind::ToolUse { call: ToolCall::new(id, "shell", json!({})) };
    let reply = || EventKind::ReplyComplete(Reply::default());
    let mut history: History =
        [user("q"), call("old"), reply(), call("new"), reply(), text("half")].into_iter().collect();

    history.replace(vec![user("q"), call("new"), reply()]);
    history.push(reply());
    assert_eq!(history.events(), [user("q"), call("new"), reply(), text("half"), reply()]);
    assert_eq!(history.dropped_calls().map(|id| id.as_str()).collect::<Vec<_>>(), ["old"]);
}

#[test]
fn a_secret_is_masked_wherever_it_is_split_or_nested() {
    let secret = r#"sk-"quoted"-é-key"#;
    let secrets = moorline_backend::Secrets::new([secret]);
    let whole = format!("a {secret} b");
    for split in (0..whole.len()).filter(|&at| whole.is_char_boundary(at)) {
        let mut held = whole[..split].to_owned();
        let first = secrets.release(&mut held);
        held.push_str(&whole[split..]);
        assert_eq!(first + &secrets.release(&mut held) + &held, "a [redacted] b");
    }

    let mut value = json!({secret: [{"deep": whole}]});
    assert!(secrets.occur_in_json(&value.to_string()));
    secrets.redact_json(&mut value);
    assert_eq!(value, json!({"[redacted]": [{"deep": "a [redacted] b"}]}));
}

#[test]
fn a_call_with_no_action_or_a_newer_one_is_read() {
    for action in [json!({}), json!({"action": {"kind": "teleport", "to": "x"}})] {
        let mut stored = json!({"id": "c", "name": "n", "arguments": {}});
        stored.as_object_mut().unwrap().extend(action.as_object().unwrap().clone());
        let call: ToolCall = serde_json::from_value(stored).unwrap();
        assert_eq!(call.action, moorline_backend::Action::Other);
    }
}

#[test]
fn an_added_tool_that_some_agent_could_not_take_is_refused() {
    use moorline_backend::{SessionTools, ToolDefinition, ToolEffect, ToolOutput, Toolbox};
    for (name, kind, problem) in [
        ("a b", "object", "letters"),
        (&*"a".repeat(49), "object", "over 48"),
        ("fine", "string", "parameters"),
        ("ask_user", "object", "another tool"),
    ] {
        let tool =
            ToolDefinition::new(name, "", serde_json::json!({"type": kind}), ToolEffect::ReadOnly);
        let tools = Toolbox::new().with(tool, |_| async { ToolOutput::ok("") });
        let spec = moorline_backend::SessionSpec::new("s", ".").with_questions(true);
        let refusal =
            SessionTools::of(&spec.with_added_tools(std::sync::Arc::new(tools))).unwrap_err();
        assert!(refusal.to_string().contains(problem), "{refusal}");
    }
}
