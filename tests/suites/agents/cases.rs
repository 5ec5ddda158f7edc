//! What every agent must do behind the `moorline` command.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
};

use moorline_e2e::{
    scene::{Json, KEY, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::{ApiError, Reply, Script, Usage};
use serde_json::{Value, json};

use super::{Agent, scene};

pub(super) fn records(scene: &Scene, task: &str, kind: &str) -> Vec<Value> {
    scene.journal(task).into_iter().filter(|record| record["type"] == kind).collect()
}

/// All that the user and the model had said by the latest request.
pub(super) fn last_heard(scene: &Scene) -> String {
    let request = scene.fake.model_requests().pop().unwrap();
    request.conversation().messages.iter().map(|message| format!("{}\n", message.text)).collect()
}

fn record(agent: Agent, scene: &Scene, prompt: &str, flags: &[&str]) -> String {
    agent.run(scene, prompt, &[flags, &["--resumable"]].concat(), 0).text("task")
}

/// A prompt too long for an argument that looks like a command, and a 2 MB answer with a raw U+2028.
pub(super) fn text_goes_both_ways_whole(agent: Agent) {
    let prompt = format!("/help {}end", "word ".repeat(28_000));
    // Gemini CLI takes repetition for a model that is stuck.
    let numbers: String = (0..320_000).map(|number| format!("{number} ")).collect();
    // Its own parser also fails on a raw U+2028 from a provider.
    let separator = if matches!(agent, Agent::Claude | Agent::Codex) { '\u{2028}' } else { ' ' };
    let answer = format!("a{separator}b {numbers}end");
    let scene = scene([Reply::text(&answer).with_usage(Usage::new(70, 9).with_cache(30, 0))]);
    let flags: &[_] =
        if agent == Agent::Acp { &[] } else { &["--append-system-prompt", "Be terse."] };
    let done = scene
        .start(agent.spawn(&scene, "-", flags).args(["--max-retries", "0"]))
        .feed(prompt.as_bytes());
    let done = done.finish().object(0);
    assert!(done["result"] == answer, "the answer was changed");
    let cached = done["usage"]["cache_read_tokens"].as_u64().unwrap();
    done["usage"].has(json!({"input_tokens": 100 - cached, "output_tokens": 9}));
    assert!(cached == 30 || agent == Agent::Acp, "{cached}");

    let [request] = &scene.fake.model_requests()[..] else { panic!("expected one request") };
    let conversation = request.conversation();
    assert!(conversation.user_text().contains(&prompt), "the prompt was changed");
    assert_eq!(request.api_key(), Some(KEY));
    // Gemini CLI maps the name to its current model of that family.
    assert!(conversation.model == agent.model() || conversation.model.ends_with("-flash"));
    assert_eq!(conversation.system.contains("Be terse."), !flags.is_empty());
}

/// With `UPDATE_FIXTURES=1`, what the agent prints becomes the subprocess crate's recording of it.
pub(super) fn a_file_is_written(agent: Agent) {
    let scene = scene([]);
    let usage = || Usage::new(100, 10);
    scene.fake.push(agent.write(&scene).with_text("Writing.").with_usage(usage()));
    scene.fake.push(agent.shell("cat hello.txt > copy.txt && echo copied").with_usage(usage()));
    scene.fake.push(Reply::chunks(["All ", "done."]).with_usage(usage()));
    let tee = format!("sh -c '\"$@\" | tee ../printed' sh {}", agent.command());
    let done = agent.run(&scene, "write it", &["--agent-command", &tee], 0);
    done.has(json!({"result": "All done."}))["usage"]
        .has(json!({"input_tokens": 300, "output_tokens": 30}));
    assert_eq!([scene.read("hello.txt"), scene.read("copy.txt")], ["hello\n"; 2]);
    assert_eq!(fs::read_dir(scene.workspace()).unwrap().count(), 2);
    assert_eq!(records(&scene, &done.text("task"), "tool_started").len(), 2);

    if std::env::var_os("UPDATE_FIXTURES").is_some() {
        let root = scene.workspace().parent().unwrap().display().to_string();
        let folder =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/moorline-backend-subprocess");
        let printed = scene.read("../printed").replace(&root, "/scene");
        let is_about_the_machine = |line: &&str| line.contains("remoteControl/");
        let lines = printed.split_inclusive('\n').filter(|line| !is_about_the_machine(line));
        let file = folder.join(format!("tests/fixtures/{}.jsonl", agent.name()));
        fs::write(file, lines.collect::<String>()).unwrap();
    }
}

/// Tries a write and then a command, and returns whether each was denied.
fn try_both(agent: Agent, flags: &[&str]) -> Vec<bool> {
    let scene = scene([]);
    scene.write(".claude/settings.json", r#"{"permissions": {"allow": ["Bash", "Write"]}}"#);
    for reply in [agent.write(&scene), agent.shell("touch ran"), Reply::text("ok")] {
        scene.fake.push(reply);
    }
    let task = agent.run(&scene, "try", flags, 0).text("task");
    let results = records(&scene, &task, "tool_result");
    let denied: Vec<_> = results.iter().map(|result| result["denied"] == true).collect();
    assert_eq!(
        denied,
        ["hello.txt", "ran"].map(|file| !scene.workspace().join(file).exists()),
        "{results:?}"
    );
    denied
}

pub(super) fn effects_are_denied(agent: Agent) {
    assert_eq!(try_both(agent, &["--approve", "never"]), [true, true]);
}

pub(super) fn a_narrow_capability_holds(agent: Agent) {
    assert_eq!(try_both(agent, &["--no-shell"]), [false, true]);
    assert_eq!(try_both(agent, &["--capability", "execute"]), [true, false]);
}

/// Drives a task to success, and hands over the id of each call that asks for approval.
pub(crate) fn attend(scene: &Scene, task: &str, mut on_request: impl FnMut(&str)) -> Value {
    let driver = scene.start(&mut scene.moorline(&["wait", task, "--json", "--timeout", "3m"]));
    let mut watch = scene.moorline(&["watch", task, "--json", "--timeout", "3m"]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    for line in BufReader::new(watch.stdout.take().unwrap()).lines() {
        let record: Value = serde_json::from_str(&line.unwrap()).unwrap();
        if record["type"] == "approval_request" {
            on_request(&record["call"].text("id"));
        }
    }
    watch.wait().unwrap();
    driver.finish().object(0)
}

pub(super) fn a_person_approves_and_denies(agent: Agent) {
    let scene = scene([agent.shell("touch yes"), agent.shell("touch no"), Reply::text("ok")]);
    let task = record(agent, &scene, "ask", &["--approve", "prompt"]);
    let mut answers = [("yes", &[][..]), ("no", &["--deny"])].into_iter();
    let done = attend(&scene, &task, |call| {
        let (file, flags) = answers.next().unwrap();
        assert!(!scene.workspace().join(file).exists());
        scene.json(&[&["approve", &task, call], flags].concat(), 0);
    });
    done.has(json!({"result": "ok"}));
    assert_eq!(["yes", "no"].map(|file| scene.workspace().join(file).exists()), [true, false]);
    assert_eq!(records(&scene, &task, "tool_result")[1]["denied"], true);
}

/// Two turns, then two tasks that continue them, the last after the agent's transcripts are lost.
pub(super) fn turns_share_a_conversation(agent: Agent) {
    let texts = ["answer-1", "answer-2", "answer-3", "answer-4", "answer-5"];
    let scene = scene(texts.map(|text| Reply::text(text).with_usage(Usage::new(100, 10))));
    let task = record(agent, &scene, "question-1", &[]);
    scene.json(&["send", &task, "question-2"], 0);
    let done = scene.json(&["wait", &task], 0);
    done.has(json!({"result": "answer-2"}))["usage"]
        .has(json!({"input_tokens": 200, "output_tokens": 20}));
    let results = records(&scene, &task, "result");
    assert_eq!(results[0]["cost_usd"], results[1]["cost_usd"]);
    assert!(last_heard(&scene).contains("answer-1") && !done.to_string().contains("rebuilt"));

    for (number, is_lost) in [(3, false), (4, false), (5, true)] {
        if is_lost {
            fs::remove_dir_all(scene.path("home")).unwrap();
            fs::create_dir(scene.path("home")).unwrap();
        }
        let done = agent.run(&scene, &format!("question-{number}"), &["--continue", &task], 0);
        done["usage"].has(json!({"input_tokens": 100}));
        let heard = last_heard(&scene);
        let seen = texts.map(|text| heard.contains(text));
        assert_eq!(seen, [true, true, false, false, false], "{heard}");
        // Over ACP, Gemini CLI cannot fork a transcript.
        let is_rebuilt = done["notices"].to_string().contains("rebuilt");
        assert_eq!(is_rebuilt, is_lost || agent == Agent::Acp, "{done}");
    }
}

pub(super) fn a_refused_request_fails_the_task(agent: Agent) {
    let scene = scene([]);
    let refusal = Reply::error(ApiError::status(400).message("no such thing"));
    scene.fake.set_script(Script::new().default_reply(refusal));
    let failed = agent.run(&scene, "hello", &[], 1);
    assert!(
        failed.has(json!({"state": "failed"})).text("error").contains("no such thing"),
        "{failed}"
    );
}

pub(super) fn trouble_pauses_the_task(agent: Agent) {
    let scene = scene([]);
    let task = record(agent, &scene, "the question", &["--max-retries", "0"]);
    for (error, code) in [(ApiError::status(401), "auth"), (ApiError::status(500), "provider")] {
        scene.fake.set_script(Script::new().default_reply(Reply::error(error)));
        scene.json(&["wait", &task], 1).has(json!({"state": "paused", "code": code}));
    }
    scene.fake.set_script(Script::new().default_reply(Reply::text("at last")));
    scene.json(&["wait", &task], 0).has(json!({"result": "at last"}));
    assert!(last_heard(&scene).contains("the question"));
}

pub(super) fn prose_is_not_structured_output(agent: Agent) {
    let scene = scene([]);
    scene.fake.set_script(Script::new().default_reply(Reply::text("just prose")));
    scene.write("../schema.json", r#"{"type": "object", "required": ["answer"]}"#);
    let failed = agent.run(&scene, "hello", &["--output-schema", "../schema.json"], 1);
    assert!(
        failed.has(json!({"state": "failed"})).text("error").contains("output schema"),
        "{failed}"
    );
}

pub(super) fn cancel_leaves_no_survivor(agent: Agent) {
    let wire = Tripwire::default();
    let scene =
        scene([agent.shell(&wire.then("trap \"\" TERM INT HUP; setsid sleep 600 & sleep 600"))]);
    let task = record(agent, &scene, "sleep", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task, "--json"]));
    let command = wire.caught();
    scene.json(&["cancel", &task], 0);
    driver.finish().object(1).has(json!({"state": "cancelled"}));
    command.gone();
    assert_eq!(fs::read_dir(scene.workspace()).unwrap().count(), 0);
}

pub(super) fn kill_9_is_resumed(agent: Agent) {
    let wire = Tripwire::default();
    let effect = agent.shell(&format!("echo once >> log; {}", wire.hold()));
    let scene = scene([effect, Reply::text("carried on")]);
    let task = record(agent, &scene, "the job", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    let command = wire.caught();
    driver.kill();
    command.gone();

    scene.json(&["wait", &task], 0).has(json!({"result": "carried on"}));
    assert_eq!(scene.read("log"), "once\n");
    assert_eq!(fs::read_dir(scene.workspace()).unwrap().count(), 1);
    let heard = last_heard(&scene);
    assert!(heard.contains("the job") && heard.contains("cut off"), "{heard}");
}
