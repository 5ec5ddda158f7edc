//! Tests of what the ledger makes of a journal.

use serde_json::json;

use super::*;

/// Folds records that are given as they are stored.
fn fold(records: Value) -> Ledger {
    let task = moorline_store::TaskId::derived(moorline_store::WorkspaceKey::of("/".as_ref()), &[]);
    let mut ledger = Ledger::default();
    for (seq, record) in (1..).zip(records.as_array().unwrap()) {
        let stored = moorline_store::Record::seal(seq, record.to_string().as_bytes()).unwrap();
        ledger.apply(&Entry::decode(task, stored).unwrap());
    }
    ledger
}

fn turn(number: u32, message: Option<&str>) -> Value {
    json!({"type": "turn_started", "turn": number, "message": {"text": "go", "id": message}})
}

fn reply(tokens: u64, cost: f64) -> Value {
    json!({"type": "reply_complete", "usage": {"input_tokens": tokens}, "cost_usd": cost})
}

fn result(tokens: u64) -> Value {
    json!({"type": "result", "text": "done", "usage": {"input_tokens": tokens}})
}

fn about_call(kind: &str, id: &str) -> Value {
    json!({"type": kind, "call_id": id, "call": {"id": id, "name": "shell", "arguments": {}}})
}

#[test]
fn a_turn_costs_its_replies_or_its_result_whichever_says_more() {
    let ended = json!({"type": "turn_ended", "turn": 1});
    let cases = [
        (json!([turn(1, None), reply(3, 0.5), reply(4, 0.25)]), 7, Some(0.75)),
        (json!([turn(1, None), reply(3, 0.5), result(10)]), 10, Some(0.5)),
        (json!([turn(1, None), reply(3, 0.5), reply(4, 0.25), result(4)]), 7, Some(0.75)),
        (json!([turn(1, None), result(10), ended, turn(2, None), reply(1, 0.5)]), 11, Some(0.5)),
        (json!([turn(1, None), result(2)]), 2, None),
    ];
    for (records, tokens, cost_usd) in cases {
        let spend = fold(records.clone()).spend();
        assert_eq!((spend.usage.total(), spend.cost_usd), (tokens, cost_usd), "{records}");
    }
}

#[test]
fn an_abandoned_reply_takes_only_its_own_calls_with_it() {
    let ledger = fold(json!([
        turn(1, None),
        about_call("tool_use", "kept"),
        reply(1, 0.0),
        about_call("tool_use", "void"),
        {"type": "reply_abandoned"},
    ]));
    let turn = ledger.open_turn.unwrap();
    assert_eq!(turn.open_calls.keys().map(CallId::as_str).collect::<Vec<_>>(), ["kept"]);
    assert!(!turn.partial_reply && !turn.answered);
}

#[test]
fn a_request_for_approval_stands_until_something_ends_it() {
    let asked = |then: Value| {
        let ledger = fold(json!([turn(1, None), about_call("approval_request", "c"), then]));
        ledger.open_turn.unwrap().awaiting_approval.len()
    };
    assert_eq!(asked(json!({"type": "notice", "text": "hm"})), 1);
    assert_eq!(asked(about_call("tool_started", "other")), 1);
    let endings = [
        json!({"type": "approval", "call_id": "c", "decision": "allow"}),
        about_call("tool_started", "c"),
        about_call("tool_result", "c"),
        json!({"type": "init", "session_id": "s"}),
        result(0),
    ];
    for ending in endings {
        assert_eq!(asked(ending.clone()), 0, "{ending}");
    }
}

#[test]
fn a_steering_message_shares_the_reply_of_its_turn() {
    let steer =
        json!({"type": "user_message", "message": {"text": "also", "id": "b"}, "steer": true});
    let open = json!([turn(1, Some("a")), steer, result(1)]);
    assert!(!fold(open.clone()).has_answered(&"b".into()));

    let mut ended = open;
    ended.as_array_mut().unwrap().push(json!({"type": "turn_ended", "turn": 1}));
    let ledger = fold(ended);
    assert_eq!(ledger.last_answered, ["a".into(), "b".into()]);
    assert!(ledger.has_answered(&"b".into()) && !ledger.has_answered(&"c".into()));
}

#[test]
fn trouble_leaves_the_turn_open_and_a_pause_lasts_until_the_next_known_record() {
    let troubled = json!({"type": "result", "text": "no key", "is_error": true, "trouble": "auth"});
    let paused = json!({"type": "paused", "code": "auth", "error": "no key"});
    let later = json!({"type": "from_the_future", "skippable": true});
    let ledger = fold(json!([turn(1, None), troubled, paused, later]));
    assert!(ledger.pause.is_some() && ledger.open_turn.unwrap().result.is_none());
    assert!(fold(json!([paused, turn(1, None)])).pause.is_none());
}
