//! Seeded properties of the decoders. The fake provider, which shares no code with them, renders
//! the replies.

use moorline_fake_provider::{self as fake, FakeProvider, Fault};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use super::{Reader, Wire};
use crate::endpoint::Endpoint;
use crate::network::{Proxies, small_body};
use crate::provider::Provider;
use crate::reply::Part;

const PROVIDERS: [Provider; 4] =
    [Provider::Chat, Provider::OpenAi, Provider::Anthropic, Provider::Codex];
const HARMLESS: [Fault; 14] = [
    Fault::ByteOrderMark,
    Fault::Crlf,
    Fault::BareCr,
    Fault::NoSpace,
    Fault::KeepAlives,
    Fault::NoFinalBlankLine,
    Fault::CallsWithoutIndex,
    Fault::CallsAllIndexZero,
    Fault::CallsWithoutId,
    Fault::BlankIdOnContinuation,
    Fault::EmptyChoices,
    Fault::NoDone,
    Fault::NoIndexes,
    Fault::JsonBody,
];

fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(7);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

/// Returns a function from a reply to the bytes of its response.
fn renderer() -> impl Fn(Provider, fake::Reply) -> Vec<u8> {
    let server = FakeProvider::builder().lenient().start().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    move |provider, reply| {
        server.push(reply);
        let url = Endpoint::new(provider, &server.url()).unwrap().url;
        let request = Proxies::default().client(&url).unwrap().post(url).body(r#"{"stream":true}"#);
        runtime.block_on(async {
            small_body(request.send().await.unwrap(), std::time::Duration::from_secs(60)).await
        })
    }
}

fn awkward_text() -> impl Strategy<Value = String> {
    let tokens =
        ["\n", "\r", "data: ", "[DONE]", "\u{feff}", "\u{2028}", "\\", "\"", "{}", "}", " "];
    let piece = prop_oneof![
        select(tokens.to_vec()).prop_map(String::from),
        any::<char>().prop_map(String::from)
    ];
    vec(piece, 1..8).prop_map(|pieces| pieces.concat())
}

fn split<'a>(bytes: &'a [u8], cuts: &[Index]) -> Vec<&'a [u8]> {
    let mut cuts: Vec<_> =
        cuts.iter().map(|cut| cut.index(bytes.len() + 1)).chain([0, bytes.len()]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|ends| &bytes[ends[0]..ends[1]]).collect()
}

#[test]
fn any_reply_split_at_any_bytes_decodes_to_itself() {
    let render = renderer();
    let arguments = vec((awkward_text(), awkward_text()), 0..3).prop_map(Value::from_iter);
    let content = (
        proptest::option::of(awkward_text()),
        vec(awkward_text(), 0..4),
        vec(("[ab]", arguments), 0..4),
    );
    let framing = (
        select(PROVIDERS.to_vec()),
        subsequence(HARMLESS.to_vec(), 0..5),
        vec(any::<Index>(), 0..40),
    );
    let outcome = runner(600).run(
        &(content, framing),
        |((reasoning, chunks, calls), (provider, faults, cuts))| {
            let mut reply =
                faults.into_iter().fold(fake::Reply::chunks(&chunks), fake::Reply::with_fault);
            reply = reasoning.iter().fold(reply, fake::Reply::with_reasoning);
            for (name, arguments) in &calls {
                reply = reply.with_tool_call(fake::ToolCall::new(name, arguments.clone()));
            }
            let bytes = render(provider, reply);
            let reply = Reader::read_all(Wire::of(provider), split(&bytes, &cuts)).unwrap().reply;

            let decoded: Vec<_> =
                reply.calls().map(|c| (c.name.clone(), c.arguments.clone())).collect();
            let thought = reply.blocks.iter().find_map(|block| match &block.part {
                Part::Reasoning(text) => Some(text.clone()),
                _ => None,
            });
            prop_assert_eq!((thought, reply.text(), decoded), (reasoning, chunks.concat(), calls));
            Ok(())
        },
    );
    outcome.unwrap();
}

fn sample() -> fake::Reply {
    fake::Reply::tool_call("f", json!({"a": "é"})).with_text("text").with_reasoning("why")
}

#[test]
fn a_body_cut_at_any_byte_fails_unless_the_whole_reply_had_come() {
    let render = renderer();
    for provider in PROVIDERS {
        let (wire, bytes) = (Wire::of(provider), render(provider, sample()));
        let whole = Reader::read_all(wire, [&bytes[..]]).unwrap();
        // Only Chat Completions has anything after the event that says that it is finished.
        let slack = if provider == Provider::Chat { "\n\ndata: [DONE]\n\n" } else { "\n\n" }.len();
        for length in 0..bytes.len() {
            let decoded = Reader::read_all(wire, [&bytes[..length]]).ok();
            let expected = (length >= bytes.len() - slack).then_some(&whole);
            assert_eq!(decoded.as_ref(), expected, "{provider} cut at {length}");
        }
    }
}

#[test]
fn no_input_panics_a_decoder_and_splitting_never_matters() {
    let render = renderer();
    let samples = PROVIDERS.map(|provider| render(provider, sample()));
    let tokens =
        ["null", "[]", "{}", "-1", "1e99", "\"\"", "\n\n", "\r", "\u{feff}", "data:", "[DONE]"];
    let junk = prop_oneof![select(tokens.to_vec()).prop_map(Vec::from), vec(any::<u8>(), 0..6)];
    let edits = vec((any::<Index>(), 0..12usize, junk), 1..4);
    let inputs = (0..4usize, select(PROVIDERS.to_vec()), edits, vec(any::<Index>(), 0..20));
    let outcome = runner(1500).run(&inputs, |(sample, provider, edits, cuts)| {
        let mut bytes = samples[sample].clone();
        for (at, removed, junk) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), junk);
        }
        let wire = Wire::of(provider);
        prop_assert_eq!(
            Reader::read_all(wire, [&bytes[..]]),
            Reader::read_all(wire, split(&bytes, &cuts))
        );
        Ok(())
    });
    outcome.unwrap();
}
