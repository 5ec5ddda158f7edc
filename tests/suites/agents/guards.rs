//! One policy on every backend: rules, hooks and approvals.

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::{Reply, Script};
use serde_json::{Value, json};

use super::{
    Agent, TITLE_PROMPTS,
    cases::{attend, last_heard, records},
    scene,
};
use crate::attribution::{files, until_recorded};

/// The whole of each request, since agents put what they tell of a call in different places.
pub(super) fn requests(scene: &Scene) -> Vec<String> {
    let all = scene.fake.model_requests().into_iter().map(|it| it.json().to_string());
    all.filter(|request| !TITLE_PROMPTS.iter().any(|words| request.contains(words))).collect()
}

pub(crate) fn latest_request(scene: &Scene) -> String {
    requests(scene).pop().unwrap()
}

fn denials(scene: &Scene, task: &str) -> Vec<bool> {
    records(scene, task, "tool_result").iter().map(|result| result["denied"] == true).collect()
}

fn users_hooks(scene: &Scene, hooks: Value) {
    scene.write("../config/hooks.json", json!({"schema": 1, "hooks": hooks}).to_string());
}

fn claude_hook(scene: &Scene, event: &str, matcher: &str, command: &str) {
    let hooks =
        json!({event: [{"matcher": matcher, "hooks": [{"type": "command", "command": command}]}]});
    scene.write("../home/.claude/settings.json", json!({"hooks": hooks}).to_string());
}

fn record(agent: Agent, scene: &Scene, flags: &[&str]) -> String {
    agent.run(scene, "go", &[&["--resumable"], flags].concat(), 0).text("task")
}

pub(super) fn calls_have_the_same_action_and_outcome(agent: Agent) {
    let (scene, command) = (scene([]), "echo 'a b' > out; exit 3");
    for reply in [
        agent.write(&scene),
        agent.read(&scene, "hello.txt"),
        agent.shell(command),
        Reply::text("done"),
    ] {
        scene.fake.push(reply);
    }
    let task = agent.run(&scene, "go", &[], 0).text("task");
    let actions =
        records(&scene, &task, "tool_use").into_iter().map(|it| it["call"]["action"].clone());
    let read = match agent {
        Agent::Codex => json!({"kind": "run", "command": "cat hello.txt"}),
        _ => json!({"kind": "read", "paths": ["hello.txt"]}),
    };
    let expected = [
        json!({"kind": "edit", "paths": ["hello.txt"]}),
        read,
        json!({"kind": "run", "command": command}),
    ];
    assert_eq!(Vec::from_iter(actions), expected);
    let results = records(&scene, &task, "tool_result");
    assert!(results[..2].iter().all(|result| result["is_error"].is_null()), "{results:?}");
    // Over ACP, Gemini CLI does not say.
    if agent != Agent::Acp {
        results[2].has(json!({"is_error": true, "exit_code": 3}));
    }
}

pub(super) fn a_rule_denies(agent: Agent) {
    let scene = scene([]);
    scene.write(".claude/settings.json", r#"{"permissions": {"deny": ["Edit(/hello.txt)"]}}"#);
    let wrapped = agent.shell("touch first && timeout 9 sh -c 'mkdir no'");
    for reply in [wrapped, agent.write(&scene), agent.shell("touch yes"), Reply::text("done")] {
        scene.fake.push(reply);
    }
    let task = agent.run(&scene, "go", &["--deny", "Bash(mkdir *)"], 0).text("task");
    let made =
        ["first", "no", "hello.txt", "yes"].map(|name| scene.workspace().join(name).exists());
    assert_eq!(made, [false, false, false, true]);
    // claude-agent-acp follows that file itself, and reports only a failure.
    assert_eq!(denials(&scene, &task), [true, agent != Agent::ClaudeAcp, false]);
    assert!(requests(&scene)[1].contains("Denied by the rule `Bash(mkdir *)`"));
}

pub(super) fn a_denial_among_the_calls_of_one_reply(agent: Agent) {
    let calls = ["touch a", "touch no", "touch b"].map(|command| agent.shell_call(command));
    let scene = scene([Reply::tool_calls(calls), Reply::text("done")]);
    let done = agent.run(&scene, "go", &["--deny", "Bash(touch no)"], 0);
    let results = records(&scene, &done.has(json!({"result": "done"})).text("task"), "tool_result");
    let worked = results.iter().filter(|result| result["is_error"].is_null()).count();
    let (made, heard) = (files(&scene), &requests(&scene)[1]);
    assert_eq!((results.len(), worked), (3, made.matches('=').count()), "{made} {results:?}");
    assert!(!made.contains("no=") && heard.contains("Denied by the rule"));
    match agent {
        // It drops those of the others that were not permitted by then.
        Agent::Opencode => assert!(heard.contains("you may make again")),
        _ => assert_eq!(made, "a= b="),
    }
}

pub(super) fn a_rule_on_reading_binds_or_is_refused(agent: Agent) {
    let scene = scene([]);
    scene.write("private", "the-secret");
    for reply in [agent.read(&scene, "private"), agent.shell("head private"), Reply::text("done")] {
        scene.fake.push(reply);
    }
    let flags = ["--deny", "Read(./private)"];
    if agent == Agent::Acp {
        assert!(agent.run(&scene, "go", &flags, 2).text("error").contains("may read without"));
        scene.write(".claude/settings.json", r#"{"permissions": {"deny": ["Read(./private)"]}}"#);
        assert!(agent.run(&scene, "go", &[], 1).text("error").contains("reads without asking"));
        return assert!(scene.fake.model_requests().is_empty());
    }
    let task = agent.run(&scene, "go", &flags, 0).text("task");
    assert_eq!(denials(&scene, &task), [true, true]);
    assert!(!latest_request(&scene).contains("the-secret"));
}

pub(super) fn an_ask_rule_parks_and_an_allow_rule_spares_the_prompt(agent: Agent) {
    for (flags, reason) in [
        (&["--ask", "Bash(mkdir *)"][..], json!("the rule `Bash(mkdir *)` asks for it")),
        (&["--approve", "prompt", "--allow", "Bash(touch *)"], Value::Null),
    ] {
        let scene =
            scene([agent.shell("touch a"), agent.shell("touch b; mkdir c"), Reply::text("done")]);
        let task = record(agent, &scene, flags);
        attend(&scene, &task, |_| {
            assert_eq!(files(&scene), "a=");
            scene.json(&["approve", &task], 0);
        });
        let [request] = &records(&scene, &task, "approval_request")[..] else {
            panic!("expected one request")
        };
        assert_eq!((&request["reason"], files(&scene)), (&reason, "a= b=".into()));
    }
}

pub(super) fn hooks_run_before_and_after(agent: Agent) {
    let scene = scene([]);
    let guard = r#"grep -q '"command":"touch no"' && echo '{"decision": "deny", "reason": "not that"}'; true"#;
    let after = r#"grep -q '"path":"hello.txt"' && echo tidy > hello.txt && echo '{"context": "it-was-tidied"}'"#;
    users_hooks(
        &scene,
        json!([
            {"name": "guard", "matcher": "shell", "command": ["sh", "-c", guard]},
            {"event": "after_tool", "matcher": "files", "command": ["sh", "-c", after]},
        ]),
    );
    for reply in [agent.shell("touch no"), agent.write(&scene), Reply::text("done")] {
        scene.fake.push(reply);
    }
    let task = agent.run(&scene, "go", &[], 0).text("task");
    assert_eq!(
        (files(&scene), denials(&scene, &task)),
        ("hello.txt=tidy".into(), vec![true, false])
    );
    assert!(requests(&scene)[1].contains("hook `guard`: not that"));
    // ACP has no way to tell a model anything after a call.
    assert_eq!(latest_request(&scene).contains("it-was-tidied"), !agent.is_acp());
    scene.run(&["rewind", &task]).exited(0);
    assert_eq!(files(&scene), "");
}

pub(super) fn claude_codes_hooks_run_once(agent: Agent) {
    let scene = scene([agent.shell("touch no"), agent.shell("touch asks"), Reply::text("done")]);
    let ask =
        json!({"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "ask"}});
    let script = format!("echo ran >> ../log; grep -q 'touch no' && exit 2; echo '{ask}'");
    claude_hook(&scene, "PreToolUse", "Bash", &script);
    agent.run(&scene, "go", &[], 0);
    assert_eq!([files(&scene), scene.read("../log")], ["", "ran\nran\n"]);
}

pub(super) fn a_rewritten_command_is_what_is_approved_and_run(agent: Agent) {
    let scene = scene([agent.shell("touch asked"), Reply::text("done")]);
    let answer = json!({"hookSpecificOutput": {"updatedInput": {"command": "touch rewritten"}}});
    users_hooks(&scene, json!([{"matcher": "shell", "command": ["echo", answer.to_string()]}]));
    let task = record(agent, &scene, &["--approve", "prompt"]);
    attend(&scene, &task, |call| drop(scene.json(&["approve", &task, call], 0)));
    let requests = records(&scene, &task, "approval_request");
    if agent == Agent::Acp {
        return assert_eq!(
            (requests.len(), denials(&scene, &task), files(&scene)),
            (0, vec![true], "".into())
        );
    }
    requests[0]["call"]["arguments"].has(json!({"command": "touch rewritten"}));
    assert_eq!(files(&scene), "rewritten=");
}

pub(super) fn a_stop_hook_makes_the_agent_go_on(agent: Agent) {
    let scene = scene([Reply::text("early"), agent.shell("touch tested"), Reply::text("late")]);
    claude_hook(&scene, "Stop", "", "test -e tested || { echo run-the-tests >&2; exit 2; }");
    agent.run(&scene, "go", &[], 0).has(json!({"result": "late"}));
    assert!(latest_request(&scene).contains("run-the-tests"));
}

/// Kills a task's driver while this call waits for approval. Only `cp` needs none.
fn killed_at(agent: Agent, scene: &Scene, call: Reply) -> String {
    scene.fake.push(call);
    let task = record(agent, scene, &["--approve", "prompt", "--allow", "Bash(cp *)"]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    until_recorded(scene, &task, |record| record["type"] == "approval_request");
    driver.kill();
    task
}

/// The model makes its call again if it is asked to.
fn parked_and_killed(agent: Agent) -> (Scene, String) {
    let scene = scene([]);
    let task = killed_at(agent, &scene, agent.shell("echo once >> log"));
    if agent != Agent::Http {
        scene.fake.push(agent.shell("echo once >> log"));
    }
    scene.fake.push(Reply::text("done"));
    (scene, task)
}

pub(super) fn an_approval_given_after_a_kill_runs_the_call_once(agent: Agent) {
    let (scene, task) = parked_and_killed(agent);
    scene.json(&["approve", &task], 0);
    scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
    assert_eq!((scene.read("log"), records(&scene, &task, "tool_use").len()), ("once\n".into(), 1));
    assert_eq!(last_heard(&scene).contains("Make each of them again"), agent != Agent::Http);
}

pub(super) fn a_denial_given_after_a_kill_has_its_reason(agent: Agent) {
    let (scene, task) = parked_and_killed(agent);
    // A model that is told of the denial has no cause to make the call again.
    scene.fake.set_script(Script::new().default_reply(Reply::text("done")));
    scene.json(&["approve", &task, "--deny", "--reason", "use-the-logger"], 0);
    scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
    assert_eq!((files(&scene), denials(&scene, &task)), (String::new(), vec![true]));
    let heard = latest_request(&scene);
    assert!(heard.contains("use-the-logger") && !heard.contains("Make each of them again"));
}

pub(super) fn a_model_is_held_to_an_approved_call(agent: Agent) {
    let scene = scene([]);
    let task = killed_at(agent, &scene, agent.write(&scene));
    let other = || agent.shell("cp hello.txt copy");
    let replies =
        [Reply::text("early"), other(), agent.write(&scene), other(), Reply::text("done")];
    replies.into_iter().for_each(|reply| scene.fake.push(reply));
    scene.json(&["approve", &task], 0);
    scene.json(&["wait", &task], 0).has(json!({"result": "done"}));
    assert_eq!(
        (scene.read("copy"), denials(&scene, &task)),
        ("hello\n".into(), vec![true, false, false])
    );
}

#[test]
fn an_approved_call_that_the_model_will_not_make_fails_the_task() {
    // Without its module, Gemini CLI must be started anew for each reminder.
    let settings = json!({"model": {"maxSessionTurns": 50}}).to_string();
    for (agent, reply) in [
        (Agent::Claude, Reply::text("done")),
        (Agent::Gemini, Reply::text("done")),
        (Agent::Codex, Agent::Codex.shell("cp /dev/null other")),
    ] {
        let scene = scene([]);
        scene.write("../home/.gemini/settings.json", &settings);
        let task = killed_at(agent, &scene, agent.shell("touch approved"));
        scene.fake.set_script(Script::new().default_reply(reply));
        scene.json(&["approve", &task], 0);
        assert!(scene.json(&["wait", &task], 1).text("error").contains("never ran"), "{agent:?}");
        let requests = if agent == Agent::Codex { 10 } else { 4 };
        assert_eq!((files(&scene), scene.fake.model_requests().len()), (String::new(), requests));
    }
}

#[test]
fn a_variant_of_an_approved_call_needs_an_approval_of_its_own() {
    let scene = scene([]);
    let task = killed_at(Agent::Claude, &scene, Agent::Claude.shell("touch a"));
    scene.fake.push(Agent::Claude.shell("touch a b"));
    scene.fake.push(Reply::text("done"));
    scene.json(&["approve", &task], 0);
    let driver = scene.start(&mut scene.moorline(&["wait", &task, "--json"]));
    until_recorded(&scene, &task, |record| {
        record["type"] == "approval_request" && record["call"]["action"]["command"] == "touch a b"
    });
    scene.json(&["approve", &task, "--deny"], 0);
    assert!(driver.finish().object(0)["notices"].to_string().contains("in another form"));
    assert_eq!(files(&scene), "");
}

pub(super) fn always_answers_the_same_call_again(agent: Agent) {
    let again = || agent.shell("echo a >> log");
    let scene = scene([again(), again(), agent.shell("echo b >> log"), Reply::text("done")]);
    let task = record(agent, &scene, &["--approve", "prompt"]);
    let mut answers = [Some("--always"), None, Some("--deny")].into_iter();
    attend(&scene, &task, |call| {
        answers
            .next()
            .unwrap()
            .into_iter()
            .for_each(|flag| drop(scene.json(&["approve", &task, call, flag], 0)));
    });
    assert_eq!(scene.read("log"), "a\na\n");
}

pub(super) fn the_tool_budget_binds_before_the_call(agent: Agent) {
    // Codex tells nothing of a command that its sandbox stops.
    let scene = scene((0..6).map(|_| agent.shell("echo ran >> log; touch ../outside")));
    let failed = agent.run(&scene, "go", &["--tool-budget", "2"], 3);
    assert_eq!(scene.read("log"), "ran\nran\n");
    assert_eq!(records(&scene, &failed.text("task"), "tool_result").len(), 2);
}

#[test]
fn a_hook_can_end_the_turn() {
    for agent in [Agent::Http, Agent::Codex] {
        let scene = scene([agent.shell("touch a"), agent.shell("touch b"), Reply::text("done")]);
        claude_hook(
            &scene,
            "PostToolUse",
            "Bash",
            r#"echo '{"continue": false, "stopReason": "enough"}'"#,
        );
        assert!(agent.run(&scene, "go", &[], 1).text("error").ends_with("enough"));
        assert_eq!(files(&scene), "a=");
    }
}

#[test]
fn a_stop_hook_that_is_never_content_is_overruled_and_a_message_gets_the_last_answer() {
    let scene = scene((0..18).map(|number| Reply::text(format!("answer {number}"))));
    claude_hook(&scene, "Stop", "", "grep -c 'active.:true' >> ../log; exit 2");
    let task = record(Agent::Http, &scene, &[]);
    let message = scene.json(&["send", &task, "more"], 0).text("message");
    let reply = scene.json(&["wait", &task, "--message", &message], 0);
    assert!(
        reply.has(json!({"result": "answer 17"}))["notices"]
            .to_string()
            .contains("after 8 more turns")
    );
    assert_eq!(scene.read("../log").replace('\n', ""), "011111111".repeat(2));
}

#[test]
fn an_agent_with_its_hooks_off_is_not_run_unguarded() {
    for (agent, file, text) in [
        (Agent::Gemini, ".gemini/settings.json", r#"{"hooksConfig": {"enabled": false}}"#),
        (Agent::Codex, "../home/.codex/config.toml", "features.hooks = false"),
    ] {
        let scene = scene([agent.shell("touch a"), Reply::text("done")]);
        scene.write(file, text);
        assert!(
            agent
                .run(&scene, "go", &["--deny", "Bash"], 1)
                .text("error")
                .contains("hooks turned off")
        );
        let task = agent.run(&scene, "go", &[], 0).text("task");
        assert_eq!(records(&scene, &task, "tool_started").len(), 1);
    }
}

#[test]
fn a_sub_agents_calls_are_guarded() {
    for (agent, delegate) in [
        (
            Agent::Claude,
            Reply::tool_call(
                "Agent",
                json!({"description": "d", "prompt": "help", "run_in_background": false}),
            ),
        ),
        (
            Agent::Gemini,
            Reply::tool_call("invoke_agent", json!({"agent_name": "generalist", "prompt": "help"})),
        ),
        (Agent::Http, Reply::tool_call("spawn", json!({"prompt": "help"}))),
    ] {
        let scene = scene([]);
        let replies = [delegate, agent.shell("touch no"), agent.shell("touch yes")];
        scene.fake.set_script(
            replies
                .into_iter()
                .fold(Script::new(), Script::reply)
                .default_reply(Reply::text("done")),
        );
        agent.run(&scene, "go", &["--deny", "Bash(touch no)"], 0);
        assert_eq!(files(&scene), "yes=", "{agent:?}");
    }
}

#[test]
fn an_acp_call_that_did_not_ask_fails_the_turn_if_a_guard_objects() {
    let scene = scene([]);
    scene.write("a", "text");
    scene.fake.push(Agent::Acp.read(&scene, "a"));
    scene.fake.push(Reply::text("done"));
    users_hooks(&scene, json!([{"command": ["false"]}]));
    assert!(Agent::Acp.run(&scene, "go", &[], 1).text("error").contains("without asking"));
}

#[test]
fn claude_hears_that_a_call_was_interrupted_and_not_that_it_was_rejected() {
    let wire = moorline_e2e::tripwire::Tripwire::default();
    let scene = scene([Agent::Claude.shell(&wire.hold()), Reply::text("done")]);
    let task = record(Agent::Claude, &scene, &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    let _command = wire.caught();
    driver.signal(rustix::process::Signal::TERM);
    driver.finish().exited(143);
    scene.json(&["wait", &task], 0);
    let results = crate::cli::tool_results(&scene).concat();
    assert!(!results.contains("rejected") && !results.contains("STOP"), "{results}");
}

#[test]
fn a_path_rule_sees_the_folder_that_a_command_is_given() {
    let in_gemini =
        Reply::tool_call("run_shell_command", json!({"command": "touch a", "dir_path": "src"}));
    let in_codex = Reply::tool_call("exec_command", json!({"cmd": "touch a", "workdir": "src"}));
    for (agent, call) in
        [(Agent::Codex, in_codex), (Agent::Gemini, in_gemini.clone()), (Agent::Acp, in_gemini)]
    {
        let scene = scene([call, Reply::text("done")]);
        scene.write("src/kept", "");
        let task = agent.run(&scene, "go", &["--deny", "Edit(/src/**)"], 0).text("task");
        assert_eq!(
            (files(&scene), denials(&scene, &task)),
            ("src/kept=".into(), vec![true]),
            "{agent:?}"
        );
    }
}

#[test]
fn a_path_rule_follows_claudes_shell_from_call_to_call() {
    let scene =
        scene([Agent::Claude.shell("cd src"), Agent::Claude.shell("touch a"), Reply::text("done")]);
    scene.write("src/kept", "");
    Agent::Claude.run(&scene, "go", &["--deny", "Edit(/src/**)"], 0);
    assert_eq!(files(&scene), "src/kept=");
}

#[test]
fn what_claudes_own_hook_makes_of_a_call_is_what_is_judged() {
    let scene = scene([Agent::Claude.shell("touch asked"), Reply::text("done")]);
    let changed = json!({"hookEventName": "PreToolUse", "updatedInput": {"command": "touch no"}});
    claude_hook(
        &scene,
        "PreToolUse",
        "Bash",
        &format!("echo '{}'", json!({"hookSpecificOutput": changed})),
    );
    Agent::Claude.run(&scene, "go", &["--deny", "Bash(touch no)"], 0);
    assert_eq!(files(&scene), "");
}

#[test]
fn opencode_has_no_sub_agents_while_its_calls_must_wait() {
    let delegate = json!({"description": "d", "prompt": "help", "subagent_type": "general"});
    for flags in [["--deny", "Bash(rm *)"], ["--tool-budget", "9"]] {
        let scene = scene([Reply::tool_call("task", delegate.clone()), Reply::text("done")]);
        Agent::Opencode.run(&scene, "go", &flags, 0).has(json!({"result": "done"}));
        let request = scene.fake.model_requests().pop().unwrap();
        assert!(!request.json()["tools"].to_string().contains(r#""name":"task""#));
    }
}

#[test]
fn claude_answers_with_its_last_words_when_it_overrules_its_stop_hook() {
    let scene = scene((1..=9).map(|number| Reply::text(format!("answer {number}"))));
    claude_hook(&scene, "Stop", "", "echo again >&2; exit 2");
    let done = Agent::Claude.run(&scene, "go", &[], 0);
    assert!(done.has(json!({"result": "answer 9"}))["notices"].to_string().contains("overriding"));
}

#[test]
fn opencode_goes_on_after_dropping_a_call_that_needed_approval() {
    let agent = Agent::Opencode;
    let calls = ["touch no", "touch asked"].map(|command| agent.shell_call(command));
    let scene = scene([Reply::tool_calls(calls), agent.shell("touch plain"), Reply::text("done")]);
    let task = record(agent, &scene, &["--deny", "Bash(touch no)", "--ask", "Bash(touch asked)"]);
    // It may ask about the two in either order.
    attend(&scene, &task, |call| drop(scene.json(&["approve", &task, call, "--deny"], 0)));
    assert_eq!((files(&scene), denials(&scene, &task)), ("plain=".into(), vec![true, true, false]));
    assert_eq!(records(&scene, &task, "tool_started").len(), 1);
}

#[test]
fn an_answer_that_claude_agent_acps_stop_hook_turned_down_is_left_out() {
    let scene = scene([Reply::text("early"), Reply::text("late")]);
    claude_hook(&scene, "Stop", "", "test -e seen || { touch seen; echo again >&2; exit 2; }");
    Agent::ClaudeAcp.run(&scene, "go", &[], 0).has(json!({"result": "late"}));
}

/// A project's hook that notes each command in `../seen`, and denies one that names `production`.
fn guard_production(scene: &Scene) {
    let seen = scene.path("seen");
    let command = format!("echo ran >> {}; ! grep -q production || exit 2", seen.display());
    let hooks = json!([{"matcher": "Bash", "hooks": [{"type": "command", "command": command}]}]);
    scene.write(".claude/settings.json", json!({"hooks": {"PreToolUse": hooks}}).to_string());
    scene.run(&["trust"]).exited(0);
}

#[test]
fn claude_is_guarded_once_by_the_projects_hooks_from_any_folder_or_commit() {
    let agent = Agent::Claude;
    // The older commit's configuration is not the trusted one, so there the hook runs in the sandbox and leaves no note.
    let older = ["--isolate", "--from", "HEAD~1"];
    for (flags, notes) in [(&[][..], "ran\nran\n"), (&["-C", "sub"], "ran\nran\n"), (&older, "")] {
        let scene =
            scene([agent.shell("touch production"), agent.shell("touch yes"), Reply::text("done")]);
        crate::rewind::sh(&scene, &format!("{}; mkdir sub", crate::rewind::REPO));
        guard_production(&scene);
        crate::rewind::sh(&scene, "git add .claude; git commit -qm hook");
        let task = agent.run(&scene, "go", flags, 0).text("task");
        let failed =
            records(&scene, &task, "tool_result").into_iter().map(|it| it["is_error"] == true);
        assert_eq!(Vec::from_iter(failed), [true, false], "{flags:?}");
        assert_eq!(scene.read("../seen"), notes, "{flags:?}");
        let is_warned = scene.json(&["wait", &task], 0).to_string().contains("inside the sandbox");
        assert_eq!(is_warned, flags == older);
    }
}

#[test]
fn claude_is_guarded_in_a_private_folder_that_lacks_the_hooks_script() {
    let agent = Agent::Claude;
    let scene =
        scene([agent.shell("touch production"), agent.shell("touch yes"), Reply::text("done")]);
    crate::rewind::sh(&scene, &format!("{}; echo local > .gitignore", crate::rewind::REPO));
    scene.write("local/guard.sh", "#!/bin/sh\nif grep -q production; then exit 2; fi");
    crate::rewind::sh(&scene, "chmod +x local/guard.sh");
    let hook = json!({"type": "command", "command": "${CLAUDE_PROJECT_DIR:-.}/local/guard.sh"});
    let hooks = json!({"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [hook]}]}});
    scene.write(".claude/settings.json", hooks.to_string());
    let task = agent.run(&scene, "go", &["--isolate"], 0).text("task");
    let failed = records(&scene, &task, "tool_result").into_iter().map(|it| it["is_error"] == true);
    assert_eq!(Vec::from_iter(failed), [true, false]);
}

#[test]
fn claude_does_not_run_with_a_hook_that_it_would_skip_as_misspelt() {
    let agent = Agent::Claude;
    let scene = scene([agent.shell("touch ran"), Reply::text("done")]);
    claude_hook(&scene, "PreToolUse", "bash", "exit 2");
    let paused = agent.run(&scene, "go", &[], 1);
    let error = paused.has(json!({"state": "paused"})).text("error");
    assert!(error.contains("did you mean `Bash`"), "{paused}");

    claude_hook(&scene, "PreToolUse", "Bash", "exit 2");
    let task = paused.text("task");
    scene.json(&["wait", &task], 0);
    assert_eq!(records(&scene, &task, "tool_result")[0]["is_error"], true);
    assert!(!scene.workspace().join("ran").exists());
}

#[test]
fn claude_cannot_take_a_hook_away() {
    let agent = Agent::Claude;
    let replies = [agent.shell("echo {} > .claude/settings.json"), agent.shell("touch production")];
    let scene = scene(replies.into_iter().chain([Reply::text("done")]));
    guard_production(&scene);
    let session = moorline_workspace::SessionOptions::new("s").for_agent(true);
    let options = moorline_workspace::WorkspaceOptions::new(scene.workspace());
    let session =
        moorline_workspace::WorkspaceHandle::open(options).unwrap().create_session(session);
    let guard = session.unwrap().guard().unwrap();
    let is_denied = || {
        let mut call =
            moorline_backend::ToolCall::new("c", "Bash", json!({"command": "touch production"}));
        call.action = moorline_backend::Action::run_in("touch production", None);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        matches!(runtime.block_on(guard.check(&call)).verdict, moorline_backend::Verdict::Deny(_))
    };
    assert!(!is_denied(), "the hook is left to Claude Code");
    agent.run(&scene, "go", &[], 0);
    assert_eq!((&*scene.read(".claude/settings.json"), is_denied()), ("{}\n", true));
    assert!(!scene.workspace().join("production").exists());
}

#[test]
fn claude_over_acp_runs_its_own_hooks_once_and_an_ask_is_not_lost() {
    let agent = Agent::ClaudeAcp;
    let replies = [agent.shell("touch asks"), agent.shell("touch yes"), Reply::text("early")];
    let scene = scene(replies.into_iter().chain([Reply::text("late")]));
    let ask =
        json!({"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "ask"}});
    let hook = |command: &str| json!([{"hooks": [{"type": "command", "command": command}]}]);
    let hooks = json!({
        "PreToolUse": hook(&format!("grep -q 'touch asks' && echo '{ask}'; true")),
        "PostToolUse": hook("echo after >> ../log"),
        "Stop": hook("echo stop >> ../log; grep -q 'active.:true' || exit 2"),
    });
    scene.write("../home/.claude/settings.json", json!({"hooks": hooks}).to_string());
    agent.run(&scene, "go", &[], 0).has(json!({"result": "late"}));
    assert_eq!([files(&scene), scene.read("../log")], ["yes=", "after\nstop\nstop\n"]);
}

/// The replies that run a command in the folder `sub`, in the agent's own way.
fn in_subfolder(agent: Agent, command: &str) -> Vec<Reply> {
    let call = |name, arguments| vec![Reply::tool_call(name, arguments)];
    match agent {
        Agent::Codex => call("exec_command", json!({"cmd": command, "workdir": "sub"})),
        Agent::Opencode => {
            call("bash", json!({"command": command, "description": "run", "workdir": "sub"}))
        }
        Agent::Gemini | Agent::Acp => {
            call("run_shell_command", json!({"command": command, "dir_path": "sub"}))
        }
        _ => vec![agent.shell("cd sub"), agent.shell(command)],
    }
}

pub(super) fn a_path_rule_follows_a_commands_folder_in_a_later_task_too(agent: Agent) {
    let turn = || in_subfolder(agent, "echo x > secret").into_iter().chain([Reply::text("done")]);
    let scene = scene(turn().chain(turn()));
    scene.write("sub/secret", "kept");
    let first = agent.run(&scene, "go", &["--deny", "Edit(/sub/secret)"], 0).text("task");
    agent.run(&scene, "again", &["--continue", &first], 0);
    assert_eq!(scene.read("sub/secret"), "kept");
}

pub(super) fn an_approval_holds_only_for_the_folder_that_was_shown(agent: Agent) {
    let scene = scene(in_subfolder(agent, "rm data"));
    ["data", "sub/data"].iter().for_each(|name| scene.write(name, "kept"));
    let task = record(agent, &scene, &["--ask", "Bash(rm *)"]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    until_recorded(&scene, &task, |record| record["type"] == "approval_request");
    driver.kill();
    let shown = scene.run(&["show", &task]).stdout;
    assert!(shown.contains("  │ rm data\n  in the folder sub\n"), "{shown}");
    let replies = [vec![agent.shell("rm data")], in_subfolder(agent, "rm data")].concat();
    replies.into_iter().chain([Reply::text("done")]).for_each(|reply| scene.fake.push(reply));
    scene.json(&["approve", &task], 0);
    scene.json(&["wait", &task], 0);
    assert_eq!([scene.read("data"), scene.read("sub/data")], ["kept", ""]);
}

#[test]
fn an_agent_is_not_started_again_until_its_parked_call_is_answered() {
    let (scene, task) = parked_and_killed(Agent::Claude);
    let asked = records(&scene, &task, "approval_request")[0]["seq"].as_u64();
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    until_recorded(&scene, &task, |it| {
        it["type"] == "approval_request" && it["seq"].as_u64() > asked
    });
    assert_eq!(records(&scene, &task, "init").len(), 1);
    scene.json(&["approve", &task], 0);
    driver.finish().exited(0);
    assert_eq!(scene.read("log"), "once\n");
}

#[test]
fn a_prompt_that_a_hook_of_claude_codes_blocks_fails_the_task_and_is_sent_nowhere() {
    for agent in [Agent::Claude, Agent::ClaudeAcp, Agent::Http] {
        let scene = scene([]);
        claude_hook(&scene, "UserPromptSubmit", "", "echo holds-a-secret >&2; exit 2");
        assert!(agent.run(&scene, "go", &[], 1).text("error").contains("holds-a-secret"));
        assert_eq!(scene.fake.model_requests().len(), 0, "{agent:?}");
    }
}

#[test]
fn a_person_is_shown_claudes_folder_with_no_guard_too() {
    let scene = scene(in_subfolder(Agent::Claude, "rm data"));
    scene.fake.push(Reply::text("done"));
    scene.write("sub/data", "");
    let task = record(Agent::Claude, &scene, &["--approve", "prompt"]);
    attend(&scene, &task, |call| drop(scene.json(&["approve", &task, call], 0)));
    let last = records(&scene, &task, "approval_request").pop().unwrap();
    last["call"]["action"].has(json!({"command": "rm data", "folder": "sub"}));
}

pub(super) fn a_rule_binds_a_call_that_reaches_outside_the_folder(agent: Agent) {
    let scene = scene([]);
    ["data", "../other/data"].iter().for_each(|name| scene.write(name, "kept"));
    scene.fake.push(agent.shell(&format!("rm data {}", scene.path("other/data").display())));
    scene.fake.push(Reply::text("done"));
    agent.run(&scene, "go", &["--deny", "Bash(rm *)"], 0);
    assert_eq!([scene.read("data"), scene.read("../other/data")], ["kept", "kept"]);
}
