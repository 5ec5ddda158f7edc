//! An agent asks the user, and the task waits for `moorline answer`.

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::Reply;
use serde_json::json;

use super::{
    Agent,
    cases::{attend, records},
    guards::latest_request,
    scene,
};
use crate::attribution::until_recorded;

const QUESTION: &str = "Which colour?";

fn record(agent: Agent, scene: &Scene, flags: &[&str]) -> String {
    agent.run(scene, "go", &[&["--resumable", "--questions"], flags].concat(), 0).text("task")
}

pub(super) fn an_answer_given_after_a_kill_reaches_the_model(agent: Agent) {
    let scene = scene([agent.ask(QUESTION)]);
    let task = record(agent, &scene, &["--allow", "*", "--no-network"]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    until_recorded(&scene, &task, |record| record["type"] == "approval_request");
    driver.kill();
    let shown = scene.json(&["show", &task], 0);
    let action =
        json!({"kind": "ask", "questions": [{"text": QUESTION, "options": ["red", "blue"]}]});
    shown.has(json!({"pending_approvals": []}))["pending_questions"][0]
        .has(json!({"action": action}));
    scene.run(&["approve", &task]).complained(2, "takes an answer");
    scene.run(&["answer", &task, " "]).complained(2, "empty");
    scene.json(&["answer", &task, "deep-purple"], 0).has(json!({"state": "answered"}));
    scene.run(&["answer", &task, "green"]).complained(2, "waits for an answer");

    scene.fake.push(Reply::text("done"));
    scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
    assert!(latest_request(&scene).contains("deep-purple"));
    let [result] = &records(&scene, &task, "tool_result")[..] else { panic!("expected one call") };
    result.has(json!({"text": "deep-purple"}));
}

#[test]
fn a_question_can_be_declined_or_denied_by_a_rule() {
    for agent in [Agent::Http, Agent::Claude, Agent::Codex] {
        let scene = scene([
            agent.ask(QUESTION),
            Reply::text("done"),
            agent.ask(QUESTION),
            Reply::text("done"),
        ]);
        let task = record(agent, &scene, &[]);
        attend(&scene, &task, |_| {
            drop(scene.json(&["approve", &task, "--deny", "--reason", "you-choose"], 0))
        });
        assert!(latest_request(&scene).contains("you-choose"), "{agent:?}");
        agent.run(&scene, "go", &["--questions", "--deny", "ask_user"], 0);
        assert!(latest_request(&scene).contains("Denied by the rule"), "{agent:?}");
    }
}

#[test]
fn nothing_is_asked_without_the_flag() {
    for agent in [Agent::Http, Agent::Claude, Agent::Codex] {
        let scene = scene([agent.ask(QUESTION), Reply::text("done")]);
        let task = agent.run(&scene, "go", &[], 0).text("task");
        assert_eq!(records(&scene, &task, "approval_request").len(), 0);
    }
}

#[test]
fn a_later_driver_waits_for_the_answer_before_it_starts_the_agent() {
    let scene = scene([Agent::Codex.ask(QUESTION), Reply::text("done")]);
    let task = record(Agent::Codex, &scene, &[]);
    let mut drivers = [1, 2].into_iter().map(|requests| {
        let (driver, mut seen) = (scene.start(&mut scene.moorline(&["wait", &task])), 0);
        until_recorded(&scene, &task, |record| {
            seen += u32::from(record["type"] == "approval_request");
            seen == requests
        });
        driver
    });
    drivers.next().unwrap().kill();
    let driver = drivers.next().unwrap();
    scene.json(&["answer", &task, "deep-purple"], 0);
    driver.finish().exited(0);
    assert!(latest_request(&scene).contains("deep-purple"));
}

#[test]
fn an_answer_that_reads_as_json_reaches_gemini() {
    let scene = scene([Agent::Gemini.ask(QUESTION), Reply::text("done")]);
    let task = record(Agent::Gemini, &scene, &[]);
    attend(&scene, &task, |_| drop(scene.json(&["answer", &task, "80801234"], 0)));
    assert!(latest_request(&scene).contains("80801234"));
}
