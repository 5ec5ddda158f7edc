//! A person works in the folder while an agent CLI does.

use moorline_e2e::{
    scene::{Json, Running, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::Reply;
use serde_json::json;

use super::{Agent, cases::attend, scene};
use crate::{
    attribution::{files, kill, until_recorded},
    rewind::{REPO, sh},
};

fn start(agent: Agent, scene: &Scene) -> (String, Running) {
    let task = agent.run(scene, "go", &["--resumable"], 0).text("task");
    let driver = scene.start(&mut scene.moorline(&["wait", &task, "--json"]));
    (task, driver)
}

pub(super) fn a_persons_work_between_calls_stays(agent: Agent) {
    let scene = scene([]);
    scene.fake.push(agent.write(&scene).gated("first"));
    scene.fake.push(agent.shell("echo agent >> old; echo new > new"));
    scene.fake.push(Reply::text("done").gated("last"));
    scene.write("old", "old\n");
    let (task, driver) = start(agent, &scene);
    for gate in ["first", "last"] {
        scene.fake.gate(gate).reached(1).blocking();
        scene.write(gate, "mine\n");
        scene.fake.gate(gate).open();
    }
    driver.finish().exited(0);
    assert_eq!(files(&scene), "first=mine hello.txt=hello last=mine new=new old=old,agent");
    assert!(!scene.run(&["diff", &task]).exited(0).stdout.contains("mine"));
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "first=mine last=mine old=old");
}

/// The person's last edits come within a moment of the call, and to the same file, folder and branch.
pub(super) fn a_persons_work_just_before_a_call_stays(agent: Agent) {
    let commit = agent.shell("echo agent >> a; echo new > new; git commit -qm agent a");
    let scene = scene([agent.shell("true"), commit.gated("thinking"), Reply::text("done")]);
    sh(&scene, &format!("{REPO}; echo gone > gone"));
    // In its own sandbox, Codex cannot commit.
    let flags: &[_] = if agent == Agent::Codex { &["--sandbox", "off"] } else { &[] };
    let task = agent.run(&scene, "go", &[&["--resumable"], flags].concat(), 0).text("task");
    let driver = scene.start(&mut scene.moorline(&["wait", &task, "--json"]));
    scene.fake.gate("thinking").reached(1).blocking();
    until_recorded(&scene, &task, |record| record["type"] == "tool_result");
    sh(&scene, "echo mine >> a; rm gone; echo b > b; git add b; git commit -qm mine");
    scene.fake.gate("thinking").open();
    driver.finish().exited(0);
    assert_eq!(sh(&scene, "git log --format=%s"), "agent\nmine\none\n");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "a=one,mine b=b");
    assert_eq!(sh(&scene, "git log --format=%s"), "mine\none\n");
}

#[test]
fn a_codex_command_that_its_sandbox_stops_halfway_is_rewound() {
    let command = Agent::Codex.shell("echo new > new; touch ../outside");
    let scene = scene([command, Reply::text("done")]);
    let task = Agent::Codex.run(&scene, "go", &[], 0).text("task");
    assert_eq!(files(&scene), "new=new");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "");
}

#[test]
fn what_changes_beside_a_process_that_a_command_left_running_is_unsure() {
    for agent in [Agent::Claude, Agent::Gemini] {
        let wire = Tripwire::default();
        let job = agent.shell(&format!("({}) > /dev/null 2>&1 &", wire.hold()));
        let scene = scene([job, Reply::text("done").gated("last")]);
        let (task, driver) = start(agent, &scene);
        let _job = wire.caught();
        until_recorded(&scene, &task, |record| record["type"] == "tool_result");
        scene.write("whose", "?");
        scene.fake.gate("last").open();
        driver.finish().exited(0);
        scene.json(&["rewind", &task], 1).has(json!({"unsure": ["whose"]}));
    }
}

pub(super) fn a_persons_work_during_an_approval_stays(agent: Agent) {
    let scene = scene([]);
    for reply in [agent.shell("echo new > new"), agent.write(&scene), Reply::text("done")] {
        scene.fake.push(reply);
    }
    let task = agent.run(&scene, "go", &["--resumable", "--approve", "prompt"], 0).text("task");
    attend(&scene, &task, |call| {
        scene.write("mine", scene.read("mine") + "mine\n");
        scene.json(&["approve", &task, call], 0);
    });
    assert_eq!(files(&scene), "hello.txt=hello mine=mine,mine new=new");
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "mine=mine,mine");
}

/// Gemini CLI runs a write before it asks about the next call, and a command only once that is answered.
pub(super) fn a_persons_work_while_a_replys_second_call_is_parked_stays(agent: Agent) {
    // The others may still be running that command, and what changes meanwhile is then the agent's.
    let holds_commands = matches!(agent, Agent::Gemini | Agent::Acp);
    for is_write in [true, false].into_iter().filter(|&is_write| is_write || holds_commands) {
        let scene = scene([]);
        let first =
            if is_write { agent.write(&scene) } else { agent.shell("echo hello > hello.txt") };
        scene.fake.push(first.with_tool_call(agent.shell_call("rm old")));
        scene.fake.push(Reply::text("done"));
        scene.write("old", "old\n");
        let task = agent.run(&scene, "go", &["--resumable", "--ask", "Bash(rm *)"], 0).text("task");
        attend(&scene, &task, |call| {
            scene.write("mine", "mine\n");
            scene.json(&["approve", &task, call], 0);
        });
        assert_eq!(files(&scene), "hello.txt=hello mine=mine");
        scene.run(&["rewind", &task]).exited(0);
        assert_eq!(files(&scene), "mine=mine old=old");
    }
}

pub(super) fn a_persons_work_after_a_kill_stays(agent: Agent) {
    let wire = Tripwire::default();
    let scene =
        scene([agent.shell(&format!("echo new > new; {}", wire.hold())), Reply::text("done")]);
    let (task, driver) = start(agent, &scene);
    let _command = wire.caught();
    until_recorded(&scene, &task, |record| record["type"] == "tool_started");
    kill(&scene, driver);
    scene.write("mine", "mine\n");
    scene.run(&["wait", &task]).exited(0);
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "mine=mine");
}

#[test]
fn what_changes_beside_an_agents_background_command_is_unsure() {
    for agent in [Agent::Claude, Agent::Codex, Agent::Gemini] {
        let wire = Tripwire::default();
        let command = wire.hold();
        let job = match agent {
            Agent::Claude => {
                Reply::tool_call("Bash", json!({"command": command, "run_in_background": true}))
            }
            Agent::Codex => {
                Reply::tool_call("exec_command", json!({"cmd": command, "yield_time_ms": 250}))
            }
            _ => Reply::tool_call(
                "run_shell_command",
                json!({"command": command, "is_background": true}),
            ),
        };
        let scene = scene([
            job,
            agent.shell("echo said-it"),
            Reply::text("done").gated("last"),
            Reply::text("done"),
        ]);
        let (task, driver) = start(agent, &scene);
        let job = wire.caught();
        scene.fake.gate("last").reached(1).blocking();
        until_recorded(&scene, &task, |record| {
            record["type"] == "tool_result" && record["text"].to_string().contains("said-it")
        });
        scene.write("whose", "?");
        job.release();
        scene.fake.gate("last").open();
        driver.finish().exited(0);
        scene.json(&["rewind", &task], 1).has(json!({"unsure": ["whose"]}));
    }
}
