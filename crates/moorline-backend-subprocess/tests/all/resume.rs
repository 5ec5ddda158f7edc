//! What an agent is told when a conversation goes on.

use moorline_backend::{
    AgentBackend, Approval, EventKind, Reply, ToolCall, ToolOutput, TurnResult, Usage,
};
use moorline_backend_subprocess::Claude;
use serde_json::json;

use crate::support::{INIT, RESULT, Stub, outline, result_of};

const NOT_FOUND: &str =
    r#"echo '{"type":"result","is_error":true,"errors":["No conversation found"]}'"#;

fn init(session: &str, token: &str) -> EventKind {
    EventKind::init(session.into(), None, Some(token.into()))
}

fn user(text: &str) -> EventKind {
    EventKind::user_message(text.into(), false)
}

fn call(id: &str) -> Vec<EventKind> {
    let call = ToolCall::new(id, "Bash", json!({"command": format!("run-{id}")}));
    vec![EventKind::ToolUse { call }, EventKind::ReplyComplete(Reply::new(Usage::new(5, 1)))]
}

/// Runs with an agent that has only the transcript `saved`. Returns the events, its arguments and its message.
async fn go_on(history: Vec<EventKind>, prompt: Option<&str>) -> (Vec<EventKind>, String, String) {
    let script = format!(
        "case \"$*\" in *--resume=saved*) ;; *--resume*) {NOT_FOUND}; exit 1;; esac
         echo \"$*\" > args; head -n 1 > stdin; {INIT}; {RESULT}"
    );
    let stub = Stub::new(Claude, &script);
    let mut spec = stub.spec().with_history(history.into_iter().collect());
    spec.prompt = prompt.map(Into::into);
    let events = stub.events(spec).await.unwrap();
    let line: serde_json::Value = serde_json::from_str(&stub.read("stdin")).unwrap_or_default();
    let message = line["message"]["content"][0]["text"].as_str().unwrap_or_default().to_owned();
    (events, stub.read("args"), message)
}

#[tokio::test]
async fn a_cut_off_turn_goes_on_in_the_agents_transcript() {
    let history = [vec![user("job"), init("s", "claude:saved")], call("a")].concat();
    let (events, args, message) = go_on(history, None).await;
    assert!(args.ends_with("--resume=saved\n") && message.contains("cut off"), "{args} {message}");
    assert_eq!(
        events[1],
        EventKind::ToolResult { call_id: "a".into(), output: ToolOutput::interrupted() }
    );
    let result = result_of(&events);
    assert_eq!((result.usage, result.notices), (Usage::new(5, 1), vec![]));
}

#[tokio::test]
async fn a_denial_just_before_the_cut_is_told_again() {
    let denial =
        EventKind::ToolResult { call_id: "a".into(), output: ToolOutput::denied("not-so") };
    let history = [vec![user("job"), init("s", "claude:saved")], call("a"), vec![denial]].concat();
    let (_, _, message) = go_on(history, None).await;
    assert!(message.ends_with("run-a\"} was denied, and did not run: not-so"), "{message}");
}

#[tokio::test]
async fn it_starts_afresh_only_if_nothing_was_saved_and_no_call_was_seen() {
    let opening = vec![user("job"), init("s", "claude:lost")];
    let (events, _, message) = go_on(opening.clone(), None).await;
    assert_eq!((&message[..], result_of(&events).notices.len()), ("job", 0));

    let done = EventKind::ToolResult { call_id: "a".into(), output: ToolOutput::ok("fine") };
    let (events, _, message) =
        go_on([opening, call("a"), vec![done], call("b")].concat(), None).await;
    for part in ["User: job", "run-a\"}\nIt ran and returned: fine", "run-b\"}\nIt was interrupted"]
    {
        assert!(message.contains(part), "{message}");
    }
    assert!(result_of(&events).notices[0].contains("rebuilt"));
}

#[tokio::test]
async fn another_sessions_transcript_is_forked_and_another_backends_is_rebuilt() {
    let ended =
        |token| vec![user("one"), init("other", token), EventKind::Result(TurnResult::answer(""))];
    let (_, args, message) = go_on(ended("claude:saved"), Some("two")).await;
    assert!(args.ends_with("--resume=saved --fork-session\n") && message == "two", "{args}");

    // The fork was announced but never answered in, so it is made again.
    let history = [ended("claude:saved"), vec![user("two"), init("s", "claude:lost")]].concat();
    let (_, args, message) = go_on(history, None).await;
    assert!(args.contains("--fork-session") && message.contains("User: two"), "{args} {message}");

    let (_, args, message) = go_on(ended("codex:saved"), Some("two")).await;
    assert!(
        !args.contains("--resume") && message.contains("User: one") && message.ends_with("two")
    );
}

#[tokio::test]
async fn a_committed_answer_starts_no_process() {
    let answer =
        [EventKind::Text { text: "the answer".into() }, EventKind::ReplyComplete(Reply::default())];
    let (events, args, _) =
        go_on([&[user("job"), init("s", "claude:saved")], &answer[..]].concat(), None).await;
    assert_eq!(
        [outline(&events), result_of(&events).text, args],
        ["init result", "the answer", ""]
    );
}

#[tokio::test]
async fn a_long_record_keeps_the_request_and_the_newest_calls() {
    let calls = (0..10_000).flat_map(|number| call(&number.to_string()));
    let (_, _, message) = go_on([user("job")].into_iter().chain(calls).collect(), None).await;
    assert!(
        message.contains("User: job\n[Earlier entries are left out.]")
            && message.contains("run-9999")
    );
    assert!(message.len() < 410_000);
}

#[tokio::test]
async fn a_structured_answer_that_was_accepted_stands_whole() {
    let answer = json!({"text": "long ".repeat(100_000)});
    for (output, stands) in [(ToolOutput::ok("accepted"), true), (ToolOutput::error("no"), false)] {
        let stub = Stub::new(Claude, &format!("touch asked; {INIT}; {RESULT}"));
        let events = [
            user("job"),
            init("s", "claude:saved"),
            EventKind::ToolUse { call: ToolCall::new("a", "StructuredOutput", answer.clone()) },
            EventKind::ReplyComplete(Reply::new(Usage::new(5, 1))),
            EventKind::ToolResult { call_id: "a".into(), output },
        ];
        let mut spec = stub.spec().with_history(events.into_iter().collect());
        stub.backend.shorten(&mut spec.history);
        (spec.prompt, spec.output_schema) = (None, Some(json!({"type": "object"})));
        assert_eq!(stub.result(spec).await.structured == Some(answer.clone()), stands);
        assert_eq!(stub.path("asked").exists(), !stands);
    }
}

#[tokio::test]
async fn a_denial_that_came_after_the_first_prompt_follows_in_another() {
    let result =
        r#"echo '{"type":"result","subtype":"success","result":"ok","usage":{"input_tokens":5}}'"#;
    let second_prompt = "grep -m1 'not done yet' > reminder";
    let stub = Stub::new(Claude, &format!("{INIT}; {result}; {second_prompt}; {result}"));
    let mut events = [vec![user("job"), init("s", "claude:saved")], call("a")].concat();
    events.push(EventKind::approval_request(ToolCall::new("a", "Bash", json!({}))));
    let mut spec = stub.spec().with_history(events.into_iter().collect());
    spec.prompt = None;
    let (mut session, mut events) = (stub.backend.start(spec).await.unwrap(), Vec::new());
    while let Some(event) = session.next_event().await.unwrap() {
        if let EventKind::ApprovalRequest { call, .. } = &event.kind {
            session.control().approve(&call.id, Approval::Deny { reason: "no".into() }).unwrap();
        }
        events.push(event.kind);
    }
    assert!(stub.read("reminder").contains("was denied, and did not run: no"), "{events:?}");
    let result = result_of(&events);
    // Five tokens before the stop, and five for each prompt.
    assert_eq!((result.is_error, result.usage.input_tokens, result.notices), (false, 15, vec![]));
}
