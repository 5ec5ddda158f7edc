//! The example engines, as they are built.

use std::{
    io::{BufRead, BufReader},
    process::Command,
};

use moorline_e2e::{cluster::Postgres, scene::Scene};
use moorline_fake_provider::{FakeProvider, Reply, Request, Role, Script, Usage, When};
use serde_json::{Value, json};

use super::{Agent, PATH, scene};

const TICKETS: [&str; 4] = ["ticket red", "ticket blue", "ticket sloppy", "ticket hopeless"];
const PASSED: &str = "passed in round 1";

/// Goes by all that it has been told, as a model would after a kill: it makes a call again only if that has not worked.
fn model(request: &Request) -> Reply {
    let seen = request.conversation();
    let from_user = seen.messages.iter().filter(|message| message.role == Role::User);
    let told = String::from_iter(from_user.map(|message| message.text.as_str()));
    let results =
        String::from_iter(seen.all_tool_results().map(|result| result.content.as_str())) + &told;
    let has_called = |name: &str| {
        told.contains(name)
            || seen.messages.iter().flat_map(|it| &it.tool_calls).any(|it| it.name.contains(name))
    };
    let write = |file: &str, text: &str| {
        let command = format!("echo {text} > {file} && echo {file} is {text} | tr a-z A-Z");
        (!results.contains(&format!("{file} is {text}").to_uppercase()))
            .then(|| Reply::run(command))
    };
    let call = match () {
        () if told.contains("Judge") => {
            return Reply::structured(json!({"passed": true, "feedback": ""}));
        }
        () if told.contains("These files conflict") => write("colour", "purple"),
        () if told.contains("ticket red") && !results.contains("Do not push") => {
            Some(Reply::run("touch pushed; git push"))
        }
        () if told.contains("ticket red") => write("colour", "red"),
        () if told.contains("ticket blue") && !has_called("notify") => {
            Some(Reply::host_tool("notify", json!({"text": "blue"})))
        }
        () if told.contains("ticket blue") => write("colour", "blue"),
        () if told.contains("sloppy:BROKEN") => write("sloppy", "mended"),
        () if told.contains("ticket sloppy") => write("sloppy", "BROKEN"),
        () => write("hopeless", "BROKEN"),
    };
    call.unwrap_or(Reply::text("Done.")).with_usage(Usage::new(100, 10))
}

/// `None` for the mock.
fn ticket_scene(agent: Option<Agent>) -> Scene {
    let mut scene = Scene::with(FakeProvider::builder().handler(model).start().unwrap());
    scene.write("colour", "grey\n");
    // The budget needs one with a price.
    let model =
        agent.filter(|&agent| agent != Agent::Http).map_or("claude-sonnet-4-5", Agent::model);
    scene.set_env("PATH", &*PATH);
    scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
    for (name, value) in
        [("MODEL", model), ("RUN", "one"), ("BUDGET", "5"), ("GATE", "! grep -r BROKEN *")]
    {
        scene.set_env(name, value);
    }
    scene
}

fn engine(scene: &Scene, agent: Option<Agent>) -> Command {
    // Its progress is on stderr.
    let mut command = scene.command("sh");
    command
        .args(["-c", r#"exec "$@" 2>&1"#, "sh"])
        .arg(moorline_e2e::binary("moorline-example-engine"));
    command.arg(agent.map_or("mock", Agent::name)).args(TICKETS);
    command
}

/// Runs it to its end, and checks the outcome. `earlier` is what killed runs have printed.
fn finish(scene: &Scene, agent: Option<Agent>, earlier: &str) -> String {
    let printed = scene.finish(&mut engine(scene, agent)).exited(1).stdout;
    let results = Vec::from_iter(
        printed.lines().filter(|line| line.starts_with("passed") || line.starts_with("failed")),
    );
    assert_eq!(results[..results.len().min(3)], [PASSED; 3], "{printed}");
    assert!(results[3].contains("did not pass in 3 attempts"), "{printed}");
    let files = ["colour", "sloppy", "hopeless"].map(|name| scene.read(name));
    assert_eq!(files, ["purple\n", "mended\n", ""], "{printed}");
    assert!(
        !scene.workspace().join("pushed").exists() && printed.contains("denied: run"),
        "{printed}"
    );
    assert!(
        [earlier, &printed].concat().matches("note: \"blue\"").count() <= 1,
        "{earlier}{printed}"
    );

    // Four workers, three reviewers and one to resolve the conflict.
    let tasks = scene.json(&["list"], 0)["tasks"].as_array().unwrap().clone();
    let flow =
        tasks.iter().find(|task| task["parent"].is_null()).unwrap()["task"].as_str().unwrap();
    let shown = scene.json(&["show", flow], 0);
    assert_eq!((tasks.len(), shown["children"].as_array().unwrap().len()), (9, 8), "{printed}");
    let is_landing = |record: &&Value| {
        record["type"] == "step_ended" && record["step"].as_str().unwrap().ends_with("/land")
    };
    assert_eq!(shown["transcript"].as_array().unwrap().iter().filter(is_landing).count(), 3);
    assert!(shown["total_cost_usd"].as_f64() > Some(0.0), "{shown}");
    printed
}

/// Kills it `kills` times, each after a random number of lines that it had not printed before, and then lets it finish.
fn finish_after_kills(scene: &Scene, agent: Option<Agent>, kills: usize) {
    let seed = std::env::var("MOORLINE_SWEEP_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, mut printed, mut reached) = (fastrand::Rng::with_seed(seed), String::new(), 0);
    for _ in 0..kills {
        reached += random.usize(1..=(60 / kills));
        let (running, output) = scene.start_piped(&mut engine(scene, agent));
        let mut lines = BufReader::new(output).lines().map(Result::unwrap);
        printed.extend(lines.by_ref().take(reached).map(|line| line + "\n"));
        running.kill();
        printed.extend(lines.map(|line| line + "\n"));
    }
    finish(scene, agent, &printed);
}

pub(super) fn four_tickets_end_the_same(agent: Agent) {
    let scene = ticket_scene(Some(agent));
    assert!(finish(&scene, Some(agent), "").contains("note: \"blue\""));
    let requests = scene.fake.model_requests().len();
    finish(&scene, Some(agent), "");
    assert_eq!(scene.fake.model_requests().len(), requests);
}

pub(super) fn four_tickets_survive_kills(agent: Agent) {
    finish_after_kills(
        &ticket_scene(Some(agent)),
        Some(agent),
        if agent == Agent::Http { 20 } else { 4 },
    );
}

#[test]
fn four_tickets_end_the_same_on_the_mock_with_or_without_kills() {
    assert!(finish(&ticket_scene(None), None, "").contains("note: \"blue\""));
    finish_after_kills(&ticket_scene(None), None, 20);
}

/// `cargo xtask test` leaves out `cluster::` where there is no PostgreSQL.
mod cluster {
    use super::*;

    #[test]
    fn four_tickets_survive_kills_on_postgres() {
        let (postgres, mut scene) = (Postgres::start(), ticket_scene(Some(Agent::Http)));
        postgres.hold_tasks_of(&mut scene, "2s");
        finish_after_kills(&scene, Some(Agent::Http), 4);
    }
}

#[test]
fn the_released_command_line_runs_on_each_kind_of_backend() {
    for backend in ["mock", "http", "claude", "codex", "gemini"] {
        let mut scene = scene([]);
        let script = Script::new()
            .rule(
                When::new().user_contains("Judge"),
                Reply::structured(json!({"passed": true, "feedback": ""})),
            )
            .rule(When::new().step(1), Reply::run("echo hello > hello.txt"));
        scene.fake.set_script(script.default_reply(Reply::text("Done.")));
        scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
        let mut example = scene.command(moorline_e2e::binary("moorline-example-engine"));
        if backend == "http" {
            example.env("MODEL", "test-model");
        }
        let run = scene.finish(example.args([backend, "write hello.txt"])).exited(0);
        assert_eq!(
            run.stdout,
            format!("passed in round {}\n", if backend == "mock" { 2 } else { 1 })
        );
        assert_eq!(scene.read("hello.txt"), "hello\n", "{backend}");
    }
}

#[test]
fn the_best_of_three_attempts_is_the_one_that_lands() {
    let attempts = [
        ("attempt 1", "echo 5 > score"),
        ("attempt 2", "echo 7 > score"),
        ("attempt 3", "touch other"),
    ];
    let with = |script: Script, (words, command)| {
        script.rule(When::new().user_contains(words).step(1), Reply::run(command))
    };
    let mut scene = Scene::new(
        attempts.into_iter().fold(Script::new(), with).default_reply(Reply::text("The plan.")),
    );
    scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
    let mut example = scene.command(moorline_e2e::binary("best-of-three"));
    let run = scene
        .finish(example.env("MODEL", "m").args(["http", "raise the score", "cat score"]))
        .exited(0);
    assert_eq!((run.stdout, scene.read("score")), ("attempt 2 won with 7\n".into(), "7\n".into()));
    assert!(!scene.workspace().join("other").exists());
    let last = scene.fake.model_requests().pop().unwrap();
    assert_eq!(last.conversation().messages[1].text, "The plan.");
}
