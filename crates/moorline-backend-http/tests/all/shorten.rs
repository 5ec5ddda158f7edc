//! A shortened history must be indistinguishable from the whole, by anything that a session does.

use fastrand::Rng;
use moorline_backend::*;
use moorline_backend_http::{HttpBackend, Prices, Provider};
use moorline_fake_provider::{self as fake, ApiError, FakeProvider, Reply, Request, Script};
use parking_lot::Mutex;
use serde_json::json;

use crate::support::*;

const SEEDS: u64 = 24;

/// A model that does all that changes a conversation, in any order.
fn erratic(rng: &mut Rng, request: &Request) -> Reply {
    let step = |rng: &mut Rng, say: &str, times: usize| {
        let call = fake::ToolCall::new("write", json!({"say": say, "times": times}));
        Reply::tool_calls([call.with_id(format!("c{}", rng.u8(..6)))])
    };
    let reply = match rng.u8(..20) {
        _ if request.conversation().tools.is_empty() => Reply::text("summary"),
        0..4 => return Reply::error(ApiError::context_overflow()),
        4 => return Reply::error(ApiError::status(400)),
        5 => Reply::text("no").refused(),
        6 => Reply::text(""),
        7..10 => Reply::text("{}"),
        10 => Reply::text("prose"),
        11 => step(rng, "large", 2000),
        12 => step(rng, "picture", 1),
        13..16 => step(rng, "fail", 1),
        _ => step(rng, "small", 50).with_text("Working.").with_tool_call(call("look", "more")),
    };
    if rng.bool() { reply.with_reasoning("hm") } else { reply }
}

fn asking(message: Option<UserMessage>) -> SessionSpec {
    let mut spec = spec().with_tools(Tools::new()).with_output_schema(json!({"type": "object"}));
    spec.prompt = message;
    spec
}

fn priced(fake: &FakeProvider, provider: Provider) -> HttpBackend {
    // Powers of two, so that sums are exact in any order.
    backend(fake, provider).with_prices(Prices::new(1e6, 2e6))
}

async fn conversation(seed: u64, provider: Provider) -> Vec<EventKind> {
    let (model, mut rng) = (Mutex::new(Rng::with_seed(seed)), Rng::with_seed(!seed));
    let fake = serve_with(move |request| erratic(&mut model.lock(), request));
    let (backend, mut events) = (priced(&fake, provider), Vec::new());
    for turn in 0..6 {
        let mut message = UserMessage::new(format!("turn {turn}")).with_id(turn.to_string());
        message.images.extend((rng.u8(..3) == 0).then(picture));
        let spec = asking(Some(message)).with_history(stored(&events));
        let mut session = backend.start(spec).await.unwrap();
        while let Some(event) = next(&mut *session).await {
            if matches!(event, EventKind::ToolResult { .. }) && rng.u8(..6) == 0 {
                session.control().steer("and this".into()).unwrap();
            }
            events.push(event);
        }
    }
    events
}

/// Every request that going on from `history` makes, and its result.
async fn sequel(history: History, provider: Provider) -> (Vec<String>, TurnResult) {
    let fail = |id| {
        Reply::tool_calls([
            fake::ToolCall::new("write", json!({"say": "fail", "times": 1})).with_id(id)
        ])
    };
    let overflow = Reply::error(ApiError::context_overflow());
    let script = Script::from([fail("c0"), fail("c1"), fail("c2"), overflow]);
    // The signatures in the history are another server's.
    let fake = FakeProvider::builder().script(script.default_reply(Reply::text("prose"))).lenient();
    let fake = fake.start().unwrap();
    let message = history.open_turn().is_none().then(|| "next".into());
    let backend = priced(&fake, provider).with_context_window(6000);
    let turn = run(&backend, asking(message).with_history(history)).await;
    let mut result = turn.result;
    // An error goes on to name its request and its server.
    result.text.truncate(result.text.find(" [request id").unwrap_or(result.text.len()));
    (fake.model_requests().iter().map(body).collect(), result)
}

fn first_message(history: &History) -> Option<EventKind> {
    history.open_turn().map(|turn| turn[0].clone())
}

#[tokio::test]
async fn shortening_between_any_events_changes_no_request_and_no_result() {
    let (any, mut shortenings) = (backend(&serve([]), Provider::Chat), 0);
    for seed in 0..SEEDS {
        let (provider, mut rng) = (PROVIDERS[seed as usize % 4], Rng::with_seed(seed));
        let events = conversation(seed, provider).await;
        let (mut whole, mut short) = (History::new(), History::new());
        for (at, event) in events.iter().enumerate() {
            whole.push(event.clone());
            short.push(event.clone());
            if rng.u8(..3) == 0 {
                let before = short.clone();
                any.shorten(&mut short);
                shortenings += usize::from(short != before);
                let reread = stored(short.events());
                assert_eq!(reread.events(), short.events(), "seed {seed}, event {at}");
                let once = short.events().as_ptr();
                any.shorten(&mut short);
                assert_eq!(short.events().as_ptr(), once, "a second time does nothing");
            }
            assert_eq!(first_message(&short), first_message(&whole), "seed {seed}, event {at}");
            if short != whole && rng.usize(..events.len()) < 8 {
                let provider = if rng.bool() { provider } else { PROVIDERS[rng.usize(..4)] };
                let expected = sequel(whole.clone(), provider).await;
                let got = sequel(short.clone(), provider).await;
                assert!(got == expected, "seed {seed}, event {at}:\n{got:?}\n{expected:?}");
            }
        }
    }
    assert!(shortenings as u64 > SEEDS, "only {shortenings} shortenings were tried");
}

#[tokio::test]
async fn a_history_of_the_first_release_shrinks_to_its_live_part() {
    let step = |n: usize| {
        let id = format!("call{n:05}");
        [
            json!({"type": "tool_use", "call": {"id": id, "name": "look", "arguments": {}}}),
            json!({"type": "reply_complete", "usage": {"input_tokens": 10}}),
            json!({"type": "tool_result", "call_id": id, "text": format!("result {n}")}),
        ]
    };
    let state = json!({"format": 1, "keep": 1, "usage": {"input_tokens": 5}, "cost_usd": null});
    let events = [json!({"type": "user_message", "message": {"text": "go"}})]
        .into_iter()
        .chain((1..=1000).flat_map(step))
        .chain([json!({"type": "compaction", "summary": "much", "state": state})]);
    let mut history: History = events.map(|event| serde_json::from_value(event).unwrap()).collect();

    let reused = Reply::tool_calls([call("look", "a").with_id("call00001")]);
    let fake = serve([reused, Reply::text("ok")].map(|r| r.with_usage(fake::Usage::new(1, 0))));
    let backend = backend(&fake, Provider::Chat);
    backend.shorten(&mut history);
    assert_eq!(history.events().len(), 5);
    let turn = run(&backend, spec().with_tools(Tools::new()).with_history(history)).await;
    assert_eq!((turn.result.usage.input_tokens, turn.result.num_turns), (10_007, 1002));
    let request = last_request(&fake);
    let ids: Vec<_> = request.conversation().all_tool_results().map(|r| &*r.call_id).collect();
    assert_eq!(ids, ["call01000", "call01001"]);
}
