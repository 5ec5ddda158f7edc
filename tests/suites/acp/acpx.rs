//! The real `acpx` client.

use std::{fs, process::Command};

use moorline_e2e::scene::{Json, Scene, json_lines};
use moorline_fake_provider::Reply;
use serde_json::json;

use super::{
    CLIENTS,
    schema::{Checker, Side},
};
use crate::{
    agents::guards::latest_request,
    cli::{call, shell, write},
};

/// With an agent that leaves a copy of each direction of each connection.
fn acpx(scene: &Scene, arguments: &[&str]) -> Command {
    let (moorline, log) = (moorline_e2e::binary("moorline"), scene.path("runs/wire"));
    let (moorline, log, url) = (moorline.display(), log.display(), scene.fake.url());
    let agent = format!("'{moorline}' acp --approve prompt --model m --base-url {url}");
    scene.write("../agent.sh", format!("tee '{log}'$$.client | {agent} | tee '{log}'$$.agent\n"));
    let mut command = scene.command(CLIENTS.1.join("node"));
    command.arg(CLIENTS.0.join(".bin/acpx")).args(["--timeout", "60", "--ttl", "30", "--agent"]);
    command.arg(format!("sh {}", scene.path("agent.sh").display())).args(arguments);
    command
}

/// Not through the scene, since a process of acpx rightly stays from one prompt to the next.
#[track_caller]
fn run(scene: &Scene, arguments: &[&str]) -> String {
    let output = acpx(scene, arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Checks all that was said, and gives the methods that were called.
fn methods(scene: &Scene) -> Vec<String> {
    let mut methods = Vec::new();
    let logs = scene.path("runs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for log in logs.filter(|log| log.extension().is_some_and(|it| it == "client")) {
        let read = |side, extension| {
            let text = fs::read_to_string(log.with_extension(extension)).unwrap();
            json_lines(&text).into_iter().map(move |message| (side, message))
        };
        let mut messages =
            Vec::from_iter(read(Side::Client, "client").chain(read(Side::Agent, "agent")));
        // The two files do not say how they were interleaved, and a response needs its request.
        messages.sort_by_key(|(_, message)| message.get("method").is_none());
        let mut checker = Checker::default();
        for (side, message) in messages {
            checker.require(side, &message);
            assert!(message.get("error").is_none(), "{message}");
            methods.extend(message["method"].as_str().map(str::to_owned));
        }
    }
    methods
}

#[test]
fn a_session_is_made_resumed_listed_and_rewound() {
    let scene = Scene::new([
        call(write("a.txt", "plum\n")),
        call(shell("export WORD=$(cat a.txt)")),
        Reply::text("it is written"),
        call(shell("echo the word is $WORD")),
        Reply::text("it is read"),
    ]);
    run(&scene, &["sessions", "new"]);
    let first = run(&scene, &["--approve-all", "prompt", "write the word"]);
    assert!(first.contains("Edit a.txt") && first.contains("it is written"), "{first}");
    let second = run(&scene, &["--approve-all", "prompt", "read the word"]);
    assert!(second.contains("the word is plum"), "{second}");
    assert!(latest_request(&scene).contains("write the word"));

    assert!(run(&scene, &["sessions", "list"]).contains("write the word"));
    assert!(run(&scene, &["prompt", "/diff"]).contains("+plum"));
    run(&scene, &["prompt", "/rewind"]);
    assert!(!scene.path("work/a.txt").exists());
    run(&scene, &["sessions", "close"]);

    let methods = methods(&scene);
    for method in ["new", "resume", "list", "prompt", "request_permission", "update"] {
        assert!(methods.contains(&format!("session/{method}")), "no {method} in {methods:?}");
    }
}

#[test]
fn a_denial_holds() {
    let scene = Scene::new([call(shell("touch ran")), Reply::text("so be it")]);
    let run = scene.finish(&mut acpx(&scene, &["--deny-all", "--format", "json", "exec", "go"]));
    let last =
        json_lines(&run.stdout).into_iter().rfind(|it| it["result"]["stopReason"].is_string());
    last.unwrap()["result"].has(json!({"stopReason": "end_turn"}));
    assert!(!scene.path("work/ran").exists() && latest_request(&scene).contains("denied"));
    assert!(methods(&scene).contains(&"session/request_permission".into()));
}
