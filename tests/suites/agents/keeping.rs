//! An agent is kept between the turns of a conversation.

use moorline_e2e::{
    scene::{Json, Scene},
    served::{Served, reply_text, say},
    tripwire::Tripwire,
};
use moorline_fake_provider::Reply;
use rustix::process::Signal;
use serde_json::json;

use super::{Agent, guards::latest_request, scene};
use crate::attribution::files;

const LOG: (&str, &str) = ("MOORLINE_LOG", "moorline_backend_subprocess=debug");

fn starts(log: &str) -> usize {
    log.matches("started an agent").count()
}

/// Runs a task with two messages queued, and returns it and how many agents were started.
fn three_turns(agent: Agent, scene: &Scene, flags: &[&str]) -> (String, usize) {
    let task = agent
        .run(scene, "question-1", &[&["--resumable", "--deny", "Bash(mkdir *)"], flags].concat(), 0)
        .text("task");
    for text in ["question-2", "question-3"] {
        scene.json(&["send", &task, text], 0);
    }
    let run = scene.finish(scene.moorline(&["wait", &task, "--json"]).envs([LOG])).exited(0);
    assert!(run.stdout.contains(r#""answer-3""#), "{run:?}");
    (task, starts(&run.stderr))
}

pub(super) fn one_agent_takes_a_tasks_turns(agent: Agent) {
    let scene = scene([Reply::text("answer-1"), agent.shell("mkdir no"), agent.shell("touch a")]);
    ["answer-2", "answer-3"].into_iter().for_each(|text| scene.fake.push(Reply::text(text)));
    let (task, starts) = three_turns(agent, &scene, &["--sandbox", "strict"]);
    assert_eq!((starts, files(&scene)), (1, "a=".into()));
    let results = super::cases::records(&scene, &task, "tool_result");
    results[0].has(json!({"denied": true}));
    assert!(["answer-1", "question-3"].iter().all(|words| latest_request(&scene).contains(words)));
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "");
}

#[test]
fn an_agent_that_leaves_a_process_is_not_kept() {
    let leaves = Agent::Claude.shell("(setsid sleep 600 > /dev/null 2>&1 &)");
    let scene =
        scene([leaves].into_iter().chain(["answer-1", "answer-2", "answer-3"].map(Reply::text)));
    assert_eq!(three_turns(Agent::Claude, &scene, &[]).1, 2);
}

#[test]
fn a_kept_geminis_own_hooks_see_each_turn_and_may_object() {
    let scene = scene(["answer-1", "early", "answer-2", "answer-3"].map(Reply::text));
    let hook = |command| json!([{"hooks": [{"type": "command", "command": command}]}]);
    let hooks = json!({
        "BeforeAgent": hook("grep -o 'question-.' >> ../prompts; true"),
        "AfterAgent": hook(r#"grep -q 'early.*:false' && echo try-again >&2 && exit 2; true"#),
    });
    scene.write("../home/.gemini/settings.json", json!({"hooks": hooks}).to_string());
    assert_eq!(three_turns(Agent::Gemini, &scene, &[]).1, 1);
    assert_eq!(scene.read("../prompts"), "question-1\nquestion-2\nquestion-3\n");
    assert!(latest_request(&scene).contains("try-again"));
}

/// Within one prompt, it would take five like calls or ten like answers for a loop.
#[test]
fn one_gemini_takes_many_turns_that_are_alike() {
    const TURNS: usize = 14;
    let answer = "All of the tests have passed, and there is nothing left to be done here.";
    let list = || Reply::tool_call("list_directory", json!({"dir_path": "."}));
    let calls = (0..TURNS).map(|turn| (turn < 6).then(list));
    let scene = scene(calls.flat_map(|call| call.into_iter().chain([Reply::text(answer)])));
    let task = Agent::Gemini.run(&scene, "again", &["--resumable"], 0).text("task");
    (1..TURNS).for_each(|_| drop(scene.json(&["send", &task, "again"], 0)));
    let run = scene.finish(scene.moorline(&["wait", &task, "--json"]).envs([LOG])).exited(0);
    let results = super::cases::records(&scene, &task, "result");
    assert_eq!(Vec::from_iter(results.iter().map(|it| it.text("text"))), [answer; TURNS]);
    assert_eq!((starts(&run.stderr), scene.fake.model_requests().len()), (1, TURNS + 6));
}

#[test]
fn a_gemini_that_our_module_does_not_fit_is_started_for_each_turn() {
    let scene = scene(["answer-1", "answer-2", "answer-3"].map(Reply::text));
    let start = "import(require('fs').realpathSync(process.argv.splice(2, 1)[0]))";
    scene.write("../other.cjs", start);
    let command = r#"sh -c 'exec node ../other.cjs "$(command -v gemini)" "$@"' sh"#;
    assert_eq!(three_turns(Agent::Gemini, &scene, &["--agent-command", command]).1, 3);
    assert!(latest_request(&scene).contains("answer-1"));
}

fn serve(agent: Agent, scene: &mut Scene, more: &[&str]) -> Served {
    scene.set_env(LOG.0, LOG.1);
    let command = agent.command();
    let flags = ["--backend", agent.name(), "--model", agent.model(), "--agent-command", &command];
    let served = Served::start(scene, &[&flags, more].concat());
    scene.set_env(LOG.0, "");
    served
}

pub(super) fn a_server_keeps_the_agent_and_a_fork_ends_where_its_task_did(agent: Agent) {
    let mut scene = scene((1..=5).map(|number| Reply::text(format!("answer-{number}"))));
    let served = serve(agent, &mut scene, &[]);
    let tasks = [1, 2, 3].map(|number| {
        let task = served.result("message/send", say("talk", &format!("question-{number}")));
        assert_eq!(reply_text(&task), format!("answer-{number}"));
        task.text("id")
    });
    served.process.signal(Signal::TERM);
    assert_eq!(starts(&served.process.finish().stderr), 1);

    // ACP forks a session only at its end, and Gemini CLI does not over ACP.
    for (task, is_rebuilt, is_last) in
        [(&tasks[2], agent == Agent::Acp, true), (&tasks[1], agent.is_acp(), false)]
    {
        let done = agent.run(&scene, "go on", &["--continue", task], 0);
        assert_eq!(done["notices"].to_string().contains("rebuilt"), is_rebuilt, "{done}");
        let heard =
            ["answer-1", "answer-2", "question-3"].map(|it| latest_request(&scene).contains(it));
        assert_eq!(heard, [true, true, is_last]);
    }
}

#[test]
fn a_kill_during_a_kept_agents_command_leaves_its_work_to_the_right_task() {
    let wire = Tripwire::default();
    let command = Agent::Claude.shell(&format!("touch agents; {}", wire.hold()));
    let mut scene = scene([Reply::text("answer-1"), command]);
    let served = serve(Agent::Claude, &mut scene, &[]);
    served.result("message/send", say("talk", "question-1"));
    let mut second = say("talk", "question-2");
    second["configuration"]["blocking"] = false.into();
    let task = served.result("message/send", second).text("id");
    let _command = wire.caught();
    drop(served);
    scene.json(&["cancel", &task], 0);
    scene.run(&["wait", &task]);
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "");
}

#[test]
fn a_server_keeps_an_agent_that_is_confined_to_a_private_folder() {
    let agent = Agent::Claude;
    let turn = |name| [agent.shell(&format!("touch {name} $TMPDIR/{name}")), Reply::text("done")];
    let mut scene = scene(["a", "b"].into_iter().flat_map(turn));
    let served = serve(agent, &mut scene, &["--isolate"]);
    let tasks = ["one", "two"].map(|it| served.result("message/send", say("talk", it)).text("id"));
    served.process.signal(Signal::TERM);
    assert_eq!(starts(&served.process.finish().stderr), 1);
    assert_ne!(super::cases::records(&scene, &tasks[1], "tool_result")[0]["is_error"], true);
    scene.json(&["land", &tasks[1]], 0);
    assert_eq!(files(&scene), "a= b=");
}

#[test]
fn a_kept_claude_code_is_replaced_when_its_hooks_change() {
    let run = |name: &str| [Agent::Claude.shell(&format!("touch {name}")), Reply::text("done")];
    let mut scene = scene(["first", "second"].into_iter().flat_map(run));
    let served = serve(Agent::Claude, &mut scene, &[]);
    for (name, hook, runs) in [("first", "true", true), ("second", "exit 2", false)] {
        let hooks = json!({"PreToolUse": [{"hooks": [{"type": "command", "command": hook}]}]});
        scene.write("../home/.claude/settings.json", json!({"hooks": hooks}).to_string());
        assert_eq!(reply_text(&served.result("message/send", say("talk", name))), "done");
        assert_eq!(scene.workspace().join(name).exists(), runs, "{name}");
    }
    served.process.signal(Signal::TERM);
    assert_eq!(starts(&served.process.finish().stderr), 2);
}
