use std::panic::{AssertUnwindSafe, catch_unwind};

use moorline_fake_provider::{Expect, FakeProvider, Reply, Script, Wire};
use serde_json::{Value, json};

use crate::client::*;

/// What the server panics with when it is dropped.
fn failure(fake: FakeProvider) -> Option<String> {
    catch_unwind(AssertUnwindSafe(|| drop(fake))).err().map(|panic| *panic.downcast().unwrap())
}

fn after_a_call(result: &str) -> Value {
    let call = json!({"id": "c", "type": "function", "function": {"name": "t", "arguments": "{}"}});
    json!({"model": "m1", "messages": [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": result},
    ]})
}

fn compare(expected: &str, got: &str) -> Option<String> {
    let reply = Reply::text("ok").expecting(Expect::new().tool_results([expected]));
    let fake = FakeProvider::start([reply]).unwrap();
    post(&fake, Wire::Chat, &after_a_call(got));
    failure(fake)
}

#[test]
fn a_request_takes_the_first_unused_reply_that_expects_it() {
    let script = r#"{"replies": [
        {"expect": {"user": "a"}, "error": {"status": 429}},
        {"expect": {"user": "a"}, "text": "for a"},
        {"expect": {"user": "b", "step": 1, "model": "m1"}, "text": "for b"},
        {"text": "for anyone"}]}"#;
    let fake = FakeProvider::start(Script::parse(script).unwrap()).unwrap();
    for (said, got) in [("b", "for b"), ("a", "rate_limit"), ("b", "for anyone"), ("a", "for a")] {
        assert!(post(&fake, Wire::Chat, &prompt(Wire::Chat, said)).body.contains(got), "{got}");
    }
    assert_eq!(ask(&fake, Wire::Chat).status, 400);
    assert!(failure(fake).unwrap().contains("the script ran out"));
}

#[test]
fn a_mismatch_shows_the_nearest_expectation_and_uses_no_reply() {
    let reply = |user| Reply::text("ok").expecting(Expect::new().user(user).step(1));
    let script = Script::from([reply("write docs"), reply("fix the parser")]);
    let fake = FakeProvider::start(script.default_reply(Reply::text("never"))).unwrap();
    let answer = post(&fake, Wire::Chat, &prompt(Wire::Chat, "fix the lexer"));
    let shown = "the request no longer matches the script; the nearest unused reply is number 2:\n\
        the user's text differs\n  expected: \"fix the parser\"\n  got:      \"fix the lexer\"";
    assert_eq!((answer.status, answer.header("x-should-retry")), (400, Some("false")));
    assert_eq!(answer.json()["error"]["message"], shown);
    assert_eq!(post(&fake, Wire::Chat, &prompt(Wire::Chat, "fix the parser")).status, 200);
    assert_eq!(failure(fake).unwrap(), shown);
}

#[test]
fn what_changes_between_honest_runs_does_not_count() {
    let handle = |digit: &str| format!("task {}/{}", digit.repeat(16), digit.repeat(32));
    for (expected, got) in [
        ("at /tmp/.tmpAb1/src/a.rs:3", "at /home/me/work/src/a.rs:3"),
        ("finished in 0.31s", "finished in 1m 12s"),
        ("took 12 ms, pid 44", "took 1.5 seconds, pid 31337"),
        ("Chunk ID: a1\nWall time: 0.1 seconds\nok", "Chunk ID: ff\nWall time: 2 seconds\nok\n"),
        (&handle("a"), &handle("1")),
        ("[main {*}] Fix{*}", "[main 3f2a1bc] Fix\n 1 file changed"),
        ("took {*}ms", "took 15ms"),
    ] {
        assert_eq!(compare(expected, got), None);
    }
}

#[test]
fn a_changed_outcome_counts_and_is_shown_in_its_place() {
    for (expected, got) in [
        ("Process exited with code 0", "Process exited with code 1"),
        ("0 failed; finished in 1s", "3 failed; finished in 1s"),
        ("3 suites", "4 suites"),
        ("src/a/b.rs", "src/a/c.rs"),
        ("https://a.example/x/y", "https://a.example/x/z"),
        ("ok", "ok, but"),
        ("ab{*}bc", "abc"),
    ] {
        assert!(compare(expected, got).is_some(), "{got}");
    }
    let long = |middle| format!("{} {middle} failed {}", "é".repeat(5000), "z".repeat(5000));
    let shown = compare(&format!("{{*}}{}", long(0)), &format!("noise {}", long(3))).unwrap();
    assert!(shown.contains("é 0 failed z") && shown.contains("é 3 failed z"), "{shown}");
    assert!(shown.len() < 1000, "{shown}");
}

#[cfg(feature = "record")]
#[test]
fn a_recording_expects_its_requests_and_keeps_no_key() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("recording.json");
    let upstream = FakeProvider::start([Reply::text("ok")]).unwrap();
    let proxy = FakeProvider::builder().record(&upstream.url(), &path).unwrap().start().unwrap();
    post(&proxy, Wire::Chat, &after_a_call("KEY=sk-secret, 0 failed"));
    assert!(!std::fs::read_to_string(&path).unwrap().contains("sk-secret"));

    let replay = FakeProvider::start(Script::load(&path).unwrap()).unwrap();
    assert_eq!(post(&replay, Wire::Chat, &after_a_call("KEY=other, 3 failed")).status, 400);
    assert_eq!(post(&replay, Wire::Chat, &after_a_call("KEY=other, 0 failed")).status, 200);
    assert!(failure(replay).unwrap().contains("tool result 1 differs"));
}
