//! Agents in private folders.

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::{FakeProvider, Reply, Usage};
use serde_json::json;

use super::{Agent, PATH, TITLE_PROMPTS};
use crate::rewind::{REPO, sh};

const AGENTS: [Agent; 7] = [
    Agent::Claude,
    Agent::Codex,
    Agent::Gemini,
    Agent::Acp,
    Agent::Http,
    Agent::Opencode,
    Agent::ClaudeAcp,
];

fn order(agent: Agent, command: &str) -> String {
    format!("RUN {} {command} END", agent as usize)
}

/// A model that runs the last [`order`] of a prompt, and answers at a gate. It keeps both sides of a conflict.
fn obedient(resolver: Agent) -> Scene {
    let fake = FakeProvider::builder().handler(move |request| {
        let conversation = request.conversation();
        let text = conversation.user_text();
        let order = text
            .rsplit_once("RUN ")
            .and_then(|(_, rest)| rest.split_once(" END")?.0.split_once(' '));
        match order {
            _ if TITLE_PROMPTS.iter().any(|words| conversation.system.contains(words)) => {
                Reply::text("Title").with_usage(Usage::new(0, 0))
            }
            _ if conversation.step() > 1 => Reply::text("done").gated("answer"),
            _ if text.contains("These files conflict") => resolver.shell("sed -i '/^[<=>]/d' a"),
            Some((agent, command)) => AGENTS[agent.parse::<usize>().unwrap()].shell(command),
            None => Reply::text("no order"),
        }
    });
    let mut scene = Scene::with(fake.expect_no_refusals().start().unwrap());
    scene.set_env("PATH", &*PATH);
    sh(&scene, REPO);
    scene
}

pub(super) fn an_isolated_conversation_commits_lands_and_forks(agent: Agent) {
    let scene = obedient(agent);
    scene.fake.gate("answer").open();
    let user = scene.workspace().display().to_string();
    let command = format!(
        "echo x > {user}/a; test -n \"$MOORLINE_PORT\" && echo 1 > log && git add log && git commit -qm mine"
    );
    let first = agent.run(&scene, &order(agent, &command), &["--isolate"], 0).text("task");
    assert_eq!(sh(&scene, "git status --porcelain; git log --format=%s"), "one\n");
    scene.json(&["land", &first], 0).has(json!({"paths": [{"path": "log", "change": "created"}]}));

    // Landing has put its folder away.
    let mut last = first;
    for flags in [&[][..], &["--isolate"]] {
        let prompt = order(agent, "git log -1 --format=%s >> log");
        last =
            agent.run(&scene, &prompt, &[&["--continue", &last], flags].concat(), 0).text("task");
    }
    scene.json(&["land", &last], 0);
    assert_eq!(scene.read("log"), "1\nmine\nmine\n");
}

#[test]
fn eight_agents_work_at_once_on_one_repository_and_two_conflict() {
    use Agent::{Acp, Claude, ClaudeAcp, Codex, Gemini, Opencode};
    let (scene, agents) =
        (obedient(Codex), [Claude, Codex, Gemini, Acp, Opencode, ClaudeAcp, Claude, Codex]);
    let start = |(number, agent): (usize, Agent)| {
        let clash = if number < 2 { format!("echo {number} > a;") } else { String::new() };
        let command =
            format!("{clash} echo $MOORLINE_PORT > port{number}; git add -A; git commit -qm mine");
        scene.start(&mut agent.spawn(&scene, &order(agent, &command), &["--isolate"]))
    };
    let running: Vec<_> = agents.into_iter().enumerate().map(start).collect();
    scene.fake.gate("answer").reached(agents.len()).blocking();
    assert_eq!(
        sh(&scene, "git status --porcelain; git log --all --format=%s; git gc -q --prune=now"),
        "one\n"
    );
    scene.fake.gate("answer").open();
    let tasks: Vec<_> =
        running.into_iter().map(|agent| agent.finish().object(0).text("task")).collect();

    let land = |task: &String| {
        scene.start(&mut scene.moorline(&["land", task, "--branch", "main", "--json"]))
    };
    let landers: Vec<_> = tasks.iter().filter(|task| **task != tasks[1]).map(land).collect();
    landers.into_iter().for_each(|lander| drop(lander.finish().object(0)));
    land(&tasks[1]).finish().object(1).has(json!({"code": "conflict", "conflicts": ["a"]}));
    scene.json(&["land", &tasks[1], "--branch", "main", "--resolve"], 0);
    let state =
        "git status --porcelain; git rev-list --count main; cat a; sort -u port* | grep -c .";
    assert_eq!(sh(&scene, state), "9\n0\n1\n8\n");
}
