use moorline_fake_provider::{FakeProvider, Script, Wire};

use crate::client::*;

#[test]
fn rules_come_first_then_replies_then_the_default() {
    let text = "\u{feff}{\r\n// A comment.\r\n\
        \"rules\": [{\"when\": {\"user_contains\": \"edit\", \"step\": 1}, \"reply\": {\"text\": \"ruled\"}},],\r\n\
        \"replies\": [{\"chunks\": [\"first\"], \"fault\": [\"crlf\", {\"drip_ms\": 0}]},\r\n\
          {\"error\": {\"status\": 429, \"retry_after\": 1}}], /* Another. */\r\n\
        \"default\": {\"text\": \"fallback\", \"fault\": {\"end_after\": 2}},}";
    let fake = FakeProvider::start(Script::parse(text).unwrap()).unwrap();
    let expected = [
        ("edit", "ruled"),
        ("a", "first"),
        ("edit", "ruled"),
        ("b", "rate_limit"),
        ("c", "fallback"),
    ];
    for (said, answered) in expected {
        assert!(
            post(&fake, Wire::Chat, &prompt(Wire::Chat, said)).body.contains(answered),
            "{said}"
        );
    }
    fake.set_script([]);
    let answer = ask(&fake, Wire::Chat);
    assert!(answer.status == 500 && answer.body.contains("script ran out"), "{answer:?}");
}

#[test]
fn errors_name_the_file_the_line_and_the_cause() {
    let cases: [(&[u8], usize, &str); 9] = [
        (b"{\"replies\": [\n{\"txet\": \"a\"}]}", 2, "unknown field `txet`"),
        (b"{\"default\":\n\n{\"text\": 5}}", 3, "expected a string"),
        (b"{\"default\":\n{\"fault\": \"crfl\"}}", 2, "`crlf`"),
        (b"{\"replies\": [\n{},\n{\"text\": \"a\", \"chunks\": [\"b\"]}]}", 3, "not both"),
        (b"{\"default\":\n{\"error\": {\"status\": 42}}}", 2, "from 200 to 599"),
        (b"{\n\"default\": {\"text\": \"a}}", 2, "Unterminated"),
        (b"{\n\"\xff\"}", 2, "UTF-8"),
        (b"{\"format\": 2}", 1, "format 2"),
        (b"", 1, "empty"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("script.json");
    assert!(Script::load(&path).unwrap_err().to_string().contains("script.json"));
    for (text, line, cause) in cases {
        std::fs::write(&path, text).unwrap();
        let error = Script::load(&path).unwrap_err().to_string();
        assert!(
            error.contains(&format!("script.json:{line}: ")) && error.contains(cause),
            "{error}"
        );
    }
}

#[cfg(feature = "record")]
#[test]
fn a_recording_replays_offline_without_secrets() {
    use moorline_fake_provider::Reply;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("recording.json");
    let echo = Reply::text("key sk-secret").with_header("set-cookie", "private");
    let upstream = FakeProvider::builder().api_key("sk-secret").script([echo]).start().unwrap();
    let proxy = FakeProvider::builder().record(&upstream.url(), &path).unwrap().start().unwrap();
    let live = ask(&proxy, Wire::Anthropic);
    assert!(FakeProvider::builder().record(&upstream.url(), &path).is_err(), "never overwritten");
    drop((proxy, upstream));

    let saved = std::fs::read_to_string(&path).unwrap();
    assert!(!saved.contains("sk-secret") && !saved.contains("private"), "{saved}");
    let replayed =
        ask(&FakeProvider::start(Script::load(&path).unwrap()).unwrap(), Wire::Anthropic);
    assert!(live.body.contains("key sk-secret"));
    assert_eq!(replayed.body, live.body.replace("sk-secret", "[redacted]"));
    assert_eq!(replayed.header("content-type"), Some("text/event-stream"));
}
