use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use moorline_backend::{
    AgentBackend, Approval, Capability, EventKind, History, Outcome, SessionSpec, SystemPrompt,
    ToolCall, ToolDefinition, ToolEffect, ToolOutput, Toolbox, Usage, Verdict,
};
use moorline_backend_mock::{MockBackend, Script, When, event};
use serde_json::json;

fn spec(prompt: &str) -> SessionSpec {
    SessionSpec::new("s", "/nowhere").with_prompt(prompt)
}

/// Reads at most `limit` events, and allows whatever asks.
async fn play(mock: &MockBackend, spec: SessionSpec, limit: usize) -> Vec<EventKind> {
    let (mut session, mut events) = (mock.start(spec).await.unwrap(), Vec::new());
    while events.len() < limit
        && let Some(event) = session.next_event().await.unwrap()
    {
        if let EventKind::ApprovalRequest { call, .. } = &event.kind {
            session.control().approve(&call.id, Approval::Allow).unwrap();
        }
        events.push(event.kind);
    }
    events
}

fn outputs(events: &[EventKind]) -> Vec<(&str, &ToolOutput)> {
    let ended = events.iter().filter_map(|event| match event {
        EventKind::ToolResult { call_id, output } => Some((call_id.as_str(), output)),
        _ => None,
    });
    ended.collect()
}

#[tokio::test]
async fn the_first_matching_rule_answers_then_the_queue_then_an_error() {
    let mock = MockBackend::with_scripts([Script::text("queued")])
        .rule(When::prompt("fix").and_prompt("tests"), Script::text("both"))
        .rule(When::prompt("fix").turn(2), Script::text("again"))
        .rule("fix", Script::text("fixed"))
        .rule(When::new().system("judge").model("big"), Script::text("judged"))
        .rule(When::new().wants_json(), Script::text("1"))
        .rule(When::new().matching(|spec| spec.effort.is_some()), Script::text("thought"));
    let first: History = play(&mock, spec("fix"), usize::MAX).await.into_iter().collect();
    let judge = || spec("x").with_system_prompt(SystemPrompt::Append("You judge.".into()));
    for (spec, answer) in [
        (spec("fix the tests"), "both"),
        (spec("fix it").with_history(first), "again"),
        (spec("fix it"), "fixed"),
        (judge().with_model("big"), "judged"),
        (spec("x").with_output_schema(json!({"type": "number"})), "1"),
        (spec("x").with_effort("high"), "thought"),
        (judge(), "queued"),
    ] {
        let events = play(&mock, spec, usize::MAX).await;
        assert!(matches!(events.last(), Some(EventKind::Result(it)) if it.text == answer));
    }
    let refusal = mock.start(spec("something else")).await.err().unwrap().to_string();
    assert!(refusal.contains("\"something else\""), "{refusal}");
}

#[tokio::test]
async fn calls_are_judged_in_order_and_have_new_ids_in_each_turn() {
    let script = Script::text("done").running("git push").calling("absent", json!({}));
    let mock = MockBackend::new().rule(When::new(), script);
    let mut events = play(&mock, spec("one"), usize::MAX).await;
    let second = spec("two").with_history(events.iter().cloned().collect());
    events.extend(play(&mock, second.with_capability(Capability::ReadOnly), usize::MAX).await);
    let ended: Vec<_> = outputs(&events).iter().map(|(id, it)| (*id, it.outcome())).collect();
    let failed = ToolOutput::error("").outcome();
    let expected = [Outcome::Done, failed, Outcome::Denied, failed];
    assert!(
        ended.into_iter().eq(["call_1", "call_2", "call_3", "call_4"].into_iter().zip(expected))
    );
}

#[tokio::test]
async fn a_rules_script_resumes_after_a_kill_at_every_event() {
    let spent = EventKind::spent(None, Usage::new(7, 1), Some(0.5));
    let answer = [event::text("done"), spent.into(), event::reply_complete()];
    let script = Script::turn(answer.into_iter().chain([event::text_result("done")]))
        .write("made", "by the script")
        .calling("deploy", json!({}))
        .running("git push")
        .calling("look", json!({}));
    let mock = MockBackend::new().rule(When::prompt("ship").turn(1), script);

    // An engine stores the message itself, ahead of the session's `Init`.
    for is_engine in [false, true] {
        for kill in usize::from(!is_engine) * 2.. {
            let (folder, runs) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
            let tool =
                |name, effect| ToolDefinition::new(name, "", json!({"type": "object"}), effect);
            let counter = Arc::clone(&runs);
            let tools = Toolbox::new()
                .with(tool("look", ToolEffect::ReadOnly), |_| async { ToolOutput::ok("seen") })
                .with(tool("deploy", ToolEffect::Mutating), move |_| {
                    counter.fetch_add(1, Ordering::Relaxed);
                    async { ToolOutput::ok("deployed") }
                });
            let guard = |call: &ToolCall| match &call.name[..] {
                "shell" | "deploy" => Verdict::Ask("sure?".into()),
                _ => Verdict::Pass,
            };
            let base = SessionSpec::new("s", folder.path())
                .with_added_tools(Arc::new(tools))
                .with_guard(Arc::new(guard));

            let mut before = play(&mock, base.clone().with_prompt("ship"), kill).await;
            if matches!(before.last(), Some(EventKind::Result(_))) {
                assert!(kill > 15, "the script ended after {kill} events");
                break;
            }
            if is_engine {
                before.retain(|event| !matches!(event, EventKind::UserMessage { .. }));
                before.insert(0, EventKind::user_message("ship".into(), false));
            }
            std::fs::remove_file(folder.path().join("made")).unwrap();
            let mut history: History = before.iter().cloned().collect();
            let after = play(&mock, base.with_history(history.clone()), usize::MAX).await;
            after.into_iter().for_each(|event| history.push(event));

            let events = history.events();
            let cut = match before.last() {
                Some(EventKind::ToolStarted { call_id, .. }) => call_id.as_str(),
                _ => "",
            };
            let or_cut = |id, text| match id == cut {
                true => ToolOutput::interrupted(),
                false => ToolOutput::ok(text),
            };
            let expected = [
                ("call_1", &or_cut("call_1", "deployed")),
                ("call_2", &or_cut("call_2", "")),
                ("call_3", &ToolOutput::ok("seen")),
            ];
            assert_eq!(outputs(events), expected, "kill {kill}");
            assert_eq!(runs.load(Ordering::Relaxed), usize::from(cut != "call_1"), "kill {kill}");
            let count = |test: fn(&&EventKind) -> bool| events.iter().filter(test).count();
            let counts = [
                count(|event| matches!(event, EventKind::ToolUse { .. })),
                count(|event| matches!(event, EventKind::ReplyComplete(_))),
                count(|event| matches!(event, EventKind::Text { .. })),
            ];
            assert_eq!(counts, [3, 4, 1], "kill {kill}");
            let Some(EventKind::Result(result)) = events.last() else { panic!("kill {kill}") };
            assert_eq!((&result.text[..], result.cost_usd), ("done", Some(0.5)), "kill {kill}");
            assert_eq!(folder.path().join("made").exists(), kill == 0, "kill {kill}");
        }
    }
}
