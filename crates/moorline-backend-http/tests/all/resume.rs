use moorline_backend::{AgentBackend, EventKind, ToolOutput};
use moorline_fake_provider::{ApiError, Fault, Reply, Script, Usage, When};

use crate::support::*;

fn three_steps() -> Script {
    let first = Reply::tool_calls([call("look", "a"), call("write", "b"), call("write", "c")])
        .with_text("Starting.")
        .with_fault(Fault::ThoughtSignature);
    let replies = [first, Reply::tool_calls([call("write", "d")]), Reply::text("done")];
    replies.into_iter().zip(1..).fold(Script::new(), |script, (reply, step)| {
        let reply = reply.with_reasoning(format!("thought {step}")).with_usage(Usage::new(10, 1));
        script.rule(When::new().step(step), reply)
    })
}

#[tokio::test]
async fn a_kill_after_any_event_repeats_no_effect_and_sends_only_valid_requests() {
    for provider in PROVIDERS {
        let fake = serve(three_steps());
        let backend = backend(&fake, provider);
        let total = run(&backend, prompt().with_tools(Tools::new())).await.events.len();
        for kill_after in 2..total {
            let (tools, mut seen) = (Tools::new(), 0);
            let mut session = backend.start(prompt().with_tools(tools.clone())).await.unwrap();
            let events = read_until(&mut *session, |_| (seen += 1, seen == kill_after).1).await;
            drop(session);
            let turn =
                run(&backend, spec().with_tools(tools.clone()).with_history(stored(&events))).await;

            let case = format!("{provider}, killed after {:?}", events.last());
            let result = &turn.result;
            assert_eq!(
                (turn.answer(), result.num_turns, result.usage.total()),
                ("done", 3, 33),
                "{case}"
            );
            // A call with effects that was recorded as started is never run by the next session.
            let lost =
                matches!(events.last(), Some(EventKind::ToolStarted { repeatable: false, .. }));
            assert_eq!(
                turn.outputs().iter().filter(|o| o.interrupted).count(),
                usize::from(lost),
                "{case}"
            );
            let ran = tools.ran();
            assert!(
                ran.len() == 4 - usize::from(lost) && ran.is_sorted_by(|a, b| a < b),
                "{case}: {ran:?}"
            );

            let last = fake.model_requests().pop().unwrap();
            let thoughts = last.conversation().messages.iter().map(|m| &*m.reasoning);
            assert_eq!(thoughts.collect::<String>(), "thought 1thought 2", "{case}");
        }
    }
}

#[tokio::test]
async fn a_resumed_session_sends_the_same_bytes_and_stores_no_second_copy() {
    for provider in PROVIDERS {
        let fake = serve(three_steps());
        let backend = backend(&fake, provider);
        let events = run(&backend, prompt().with_tools(Tools::new())).await.events;
        let last_result =
            events.iter().rposition(|e| matches!(e, EventKind::ToolResult { .. })).unwrap();
        run(
            &backend,
            spec().with_tools(Tools::new()).with_history(stored(&events[..=last_result])),
        )
        .await;
        run(&backend, spec().with_history(stored(&events[..events.len() - 1]))).await;
        let requests = fake.model_requests();
        assert_eq!(requests.len(), 4, "a committed final reply needs no request");
        assert_eq!(requests[2].body(), requests[3].body());

        let replies = events.iter().filter(|event| matches!(event, EventKind::ReplyComplete(_)));
        let states = serde_json::to_string(&replies.collect::<Vec<_>>()).unwrap();
        assert!(
            ["thought 1", "Starting", "\"say"].iter().all(|text| !states.contains(text)),
            "{states}"
        );
    }
}

#[tokio::test]
async fn a_new_prompt_on_any_wire_closes_the_open_calls_of_any_other_without_running_them() {
    let calls = [call("write", "a").with_id("functions.write:0"), call("write", "b")];
    let reply = Reply::tool_calls(calls).with_reasoning("why");
    for (first, second) in PROVIDERS.into_iter().flat_map(|a| PROVIDERS.map(|b| (a, b))) {
        let (before, tools) = (serve([reply.clone()]), Tools::new());
        let other = serve([]);
        let after = if first == second { &before } else { &other };
        after.push(Reply::text("ok"));
        let mut session =
            backend(&before, first).start(prompt().with_tools(tools.clone())).await.unwrap();
        let events =
            read_until(&mut *session, |e| matches!(e, EventKind::ToolStarted { .. })).await;
        let spec = prompt().with_tools(tools.clone()).with_history(stored(&events));
        assert_eq!(run(&backend(after, second), spec).await.answer(), "ok");

        let request = after.model_requests().pop().unwrap();
        let told: Vec<_> = request.conversation().all_tool_results().collect();
        assert_eq!(told[0].content, ToolOutput::interrupted().text);
        assert!(told[1].content.contains("not run") && tools.ran().is_empty());
    }
}

#[tokio::test]
async fn a_troubled_turn_stays_open() {
    let fake = serve([Reply::error(ApiError::quota()), Reply::text("mended")]);
    let backend = backend(&fake, PROVIDERS[0]);
    let paused = run(&backend, prompt()).await;
    assert_eq!(run(&backend, spec().with_history(stored(&paused.events))).await.answer(), "mended");
}
