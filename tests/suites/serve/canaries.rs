//! The canaries, against a model that can answer only from what its request holds.

use moorline_canary::{Canary, Simulator, Verdict};
use moorline_e2e::{
    scene::{Json, Scene},
    served::Served,
};
use moorline_fake_provider::{FakeProvider, Reply, Request};
use serde_json::json;

/// With `remembers` off, it is given nothing of a request but its last message, less any file.
fn literal_model(remembers: bool) -> Scene {
    let answer = move |request: &Request| {
        let conversation = request.conversation();
        let asked = conversation.user_text();
        let word = |prefix| asked.split([' ', ',', '.']).find(|word| word.starts_with(prefix));
        match (conversation.tool_results(), word("key-")) {
            _ if !remembers => Reply::text(asked.split("<file>").next().unwrap()),
            ([result], _) => Reply::text(&result.content),
            (_, Some(key)) if asked.contains("commit_memory") => {
                Reply::tool_call("commit_memory", json!({"key": key, "value": word("heron-")}))
            }
            (_, Some(key)) => Reply::tool_call("recall_memory", json!({"key": key})),
            _ => Reply::text(
                conversation.messages.iter().map(|message| &message.text[..]).collect::<String>(),
            ),
        }
    };
    Scene::with(FakeProvider::builder().handler(answer).expect_no_refusals().start().unwrap())
}

#[tokio::test]
async fn every_canary_passes_with_a_kill_between_turns() {
    let scene = literal_model(true);
    // No other test binds this loopback address, so the port is still free at each restart.
    let first = Served::start_at(&scene, "127.0.0.7:0", &[]);
    let (runtime, address) = (Simulator::new(&first.url()).unwrap(), first.address.clone());
    let mut server = Some(first);
    for canary in Canary::ALL {
        let restart = async || {
            drop(server.take());
            server = Some(Served::start_at(&scene, &address, &[]));
        };
        assert_eq!(canary.run_with(&runtime, restart).await.unwrap(), Verdict::Passed, "{canary}");
    }
}

#[test]
fn the_command_tells_passed_from_failed_from_error() {
    for (remembers, code, state) in [(true, 0, "passed"), (false, 1, "failed")] {
        let mut scene = literal_model(remembers);
        let server = Served::start_at(&scene, "127.0.0.8:0", &[]);
        scene.set_env("RUNTIME_URL", server.url());
        let report = scene.json(&["canary"], code);
        assert_eq!(
            report["canaries"]
                .as_array()
                .unwrap()
                .iter()
                .map(|canary| canary.text("state"))
                .collect::<Vec<_>>(),
            [state; 4]
        );
        drop(server);
        assert!(
            scene.run(&["canary"]).exited(1).stdout.lines().all(|line| line.starts_with("error"))
        );
    }
}
