use moorline_backend::*;
use moorline_backend_http::Provider;
use moorline_fake_provider::{self as fake, Reply};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn read_only_calls_run_together_and_the_rest_in_order() {
    let calls = [call("write", "a"), call("meet", "b"), call("meet", "c"), call("write", "d")];
    let (fake, tools) = (serve([Reply::tool_calls(calls), Reply::text("ok")]), Tools::new());
    run(&backend(&fake, Provider::Chat), prompt().with_tools(tools.clone())).await;
    assert_eq!(tools.ran(), ["a", "b", "c", "d"]);
}

#[tokio::test]
async fn with_sequential_tools_each_call_is_done_before_the_next_starts() {
    let (fake, tools) =
        (serve([Reply::tool_calls([call("look", "a"), call("look", "b")])]), Tools::new());
    let mut spec = prompt().with_tools(tools.clone());
    spec.sequential_tools = true;
    let mut session = backend(&fake, Provider::Chat).start(spec).await.unwrap();
    for expected in [vec![], vec!["a"]] {
        read_until(&mut *session, |event| matches!(event, EventKind::ToolStarted { .. })).await;
        assert_eq!(tools.ran(), expected);
    }
}

#[tokio::test]
async fn bad_calls_get_a_clear_result_and_the_next_request_is_valid() {
    for provider in PROVIDERS {
        let calls = [
            fake::ToolCall::new("write", json!("{\"say\": ")),
            fake::ToolCall::new("write", json!([1])),
            call("no such.tool", "a"),
            call("write", "forbidden"),
            call("write", "").with_id("same"),
        ];
        let again =
            Reply::tool_calls([call("write", "b").with_id("same"), call("write", "c").with_id("")]);
        let (fake, tools) =
            (serve([Reply::tool_calls(calls), again, Reply::text("ok")]), Tools::new());
        let turn = run(&backend(&fake, provider), prompt().with_tools(tools.clone())).await;
        assert_eq!((turn.answer(), tools.ran()), ("ok", ["", "b", "c"].map(String::from).to_vec()));
        let causes = ["not valid JSON", "not a JSON object", "look, meet, write", "guard says no"];
        for (output, cause) in turn.outputs().into_iter().zip(causes) {
            assert!(output.is_error && output.text.contains(cause), "{output:?}");
        }
        let last = fake.model_requests().pop().unwrap();
        let ids: std::collections::HashSet<_> =
            last.conversation().all_tool_results().map(|r| &r.call_id).collect();
        assert_eq!(ids.len(), 7);
    }
}

#[tokio::test]
async fn approvals_wait_for_their_answer_and_are_asked_again_after_a_kill() {
    let calls =
        [call("write", "a").with_id("a"), call("write", "b").with_id("b"), call("look", "c")];
    let (fake, tools) = (serve([Reply::tool_calls(calls), Reply::text("ok")]), Tools::new());
    let backend = backend(&fake, Provider::Chat);
    let asking = spec().with_tools(tools.clone()).with_approval(ApprovalMode::Prompt);
    let asks = |event: &EventKind| matches!(event, EventKind::ApprovalRequest { .. });
    let events =
        read_until(&mut *backend.start(asking.clone().with_prompt("go")).await.unwrap(), asks)
            .await;

    let mut session = backend.start(asking.with_history(stored(&events))).await.unwrap();
    let control = session.control();
    read_until(&mut *session, asks).await;
    assert!(matches!(control.approve(&"b".into(), Approval::Allow), Err(BackendError::Invalid(_))));
    let allow = async { control.approve(&"a".into(), Approval::Allow).unwrap() };
    tokio::join!(biased; read_until(&mut *session, asks), allow);
    control.approve(&"b".into(), Approval::Deny { reason: "not b".into() }).unwrap();
    let turn = Turn::read(&mut *session).await;
    assert_eq!(turn.outputs()[0], &ToolOutput::denied("not b"));
    assert_eq!(tools.ran(), ["a", "c"]);
}

#[tokio::test]
async fn steering_joins_the_turn_after_its_calls_and_a_late_one_opens_the_next() {
    for provider in PROVIDERS {
        let fake = serve([
            Reply::tool_calls([call("write", "a")]),
            Reply::text("one"),
            Reply::text("two"),
        ]);
        let spec = prompt().with_tools(Tools::new()).with_mode(SessionMode::Streaming);
        let mut session = backend(&fake, provider).start(spec).await.unwrap();
        read_until(&mut *session, |event| matches!(event, EventKind::ToolUse { .. })).await;
        session.control().steer("left".into()).unwrap();
        let first = Turn::read(&mut *session).await;
        session.control().steer("late".into()).unwrap();
        let second = Turn::read(&mut *session).await;

        assert!(first.events.contains(&EventKind::user_message("left".into(), true)));
        assert_eq!(second.events[0], EventKind::user_message("late".into(), false));
        assert_eq!((first.result.num_turns, second.result.num_turns), (2, 1));
        assert_eq!(fake.model_requests()[1].conversation().user_text(), "left");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn abort_hangs_up_on_the_provider() {
    let fake = serve([Reply::stall()]);
    let mut session = backend(&fake, Provider::Chat).start(prompt()).await.unwrap();
    read_until(&mut *session, |event| matches!(event, EventKind::UserMessage { .. })).await;
    let control = session.control();
    let abort = async {
        fake.received(1).await;
        control.abort();
    };
    assert_eq!(tokio::join!(next(&mut *session), abort).0, None);
    fake.clients_left(1).await;
}

#[tokio::test]
async fn the_queue_of_messages_is_bounded() {
    let fake = serve([]);
    let session = backend(&fake, Provider::Chat)
        .start(spec().with_mode(SessionMode::Streaming))
        .await
        .unwrap();
    let refusal = (0..2000).find_map(|_| session.control().send("more".into()).err());
    assert!(matches!(refusal, Some(BackendError::QueueFull(1024))));
}
