//! The terminal's views and `chat`, on every backend.

use std::process::Command;

use moorline_e2e::{scene::Scene, terminal::Terminal};
use moorline_fake_provider::{Reply, ToolCall};
use serde_json::json;

use super::{Agent, guards::latest_request, scene};
use crate::cli::terminal::steady;

impl Agent {
    fn at_terminal(self, scene: &Scene, arguments: &[&str]) -> Command {
        let mut command = scene.moorline(arguments);
        command.args([
            "--backend",
            self.name(),
            "--base-url",
            &scene.fake.url(),
            "--model",
            self.model(),
        ]);
        if self.is_acp() {
            command.args(["--agent-command", &self.command()]);
        }
        command
    }

    /// Turns `hello` into `goodbye` in `hello.txt`.
    fn replace(self, scene: &Scene) -> Reply {
        let path = scene.workspace().join("hello.txt");
        let mut edit = json!({"file_path": path, "old_string": "hello", "new_string": "goodbye"});
        let patch =
            "*** Begin Patch\n*** Update File: hello.txt\n@@\n-hello\n+goodbye\n*** End Patch\n";
        match self {
            Self::Claude | Self::ClaudeAcp => Reply::tool_call("Edit", edit),
            Self::Opencode => Reply::tool_call(
                "edit",
                json!({"filePath": path, "oldString": "hello", "newString": "goodbye"}),
            ),
            Self::Codex => Reply::tool_calls([ToolCall::custom("apply_patch", patch)]),
            Self::Http => {
                let operation =
                    json!({"op": "replace", "path": "hello.txt", "old": "hello", "new": "goodbye"});
                Reply::tool_call("files", json!({"operations": [operation]}))
            }
            Self::Gemini | Self::Acp => {
                edit["instruction"] = "Say goodbye.".into();
                Reply::tool_call("replace", edit)
            }
        }
    }

    fn in_background(self, command: &str) -> Reply {
        match self {
            Self::Claude => {
                Reply::tool_call("Bash", json!({"command": command, "run_in_background": true}))
            }
            Self::Codex => {
                Reply::tool_call("exec_command", json!({"cmd": command, "yield_time_ms": 250}))
            }
            Self::Http => {
                Reply::tool_call("shell", json!({"command": command, "background": true}))
            }
            _ => Reply::tool_call(
                "run_shell_command",
                json!({"command": command, "is_background": true}),
            ),
        }
    }
}

/// From the first call to the files that changed, with no tool's name.
fn calls_on(screen: &str) -> String {
    let lines = screen
        .lines()
        .skip_while(|line| !line.starts_with('→'))
        .take_while(|line| !line.contains("done."));
    let line_for =
        |line: &str| match line.strip_prefix("→ ").and_then(|title| title.split_once(' ')) {
            Some((_, gist)) => format!("→ TOOL {gist}\n"),
            None => format!("{line}\n"),
        };
    lines.map(line_for).collect()
}

pub(super) fn calls_look_the_same(agent: Agent) {
    let scene = scene([]);
    let replies = [
        agent.write(&scene),
        agent.replace(&scene),
        agent.shell("cat hello.txt"),
        agent.shell("echo 1 failed; exit 3"),
        agent.shell("touch no"),
        Reply::text("All done."),
    ];
    replies.into_iter().for_each(|reply| scene.fake.push(reply));
    let arguments = ["spawn", "go", "--deny", "Bash(touch *)"];
    let screen = Terminal::start(&mut agent.at_terminal(&scene, &arguments)).exited(0);
    let expected = "\
→ TOOL hello.txt
  │ +hello
  ✓ wrote 1 line
→ TOOL hello.txt
  │ -hello
  │ +goodbye
  ✓ +1 -1
→ TOOL cat hello.txt
  │ goodbye
  ✓ exit 0
→ TOOL echo 1 failed; exit 3
  │ 1 failed
  ✗ exit 3
→ TOOL touch no
  ✗ denied: Denied by the rule `Bash(touch *)`.
";
    // ACP has no place for an exit code. opencode gives that of a failure anyway.
    let unknown = "· ended, with no failure reported";
    let expected = match agent {
        Agent::Acp => expected.replace("✓ exit 0", unknown).replace("✗ exit 3", unknown),
        Agent::Opencode => expected.replace("✓ exit 0", unknown),
        _ => expected.into(),
    };
    assert_eq!(calls_on(&screen), expected, "{screen}");
    assert!(steady(&screen).contains("1 file changed\n  created  hello.txt +1 -0\n"), "{screen}");
    let shown = Terminal::start(&mut scene.moorline(&["show", "last"])).exited(0);
    assert_eq!(calls_on(&shown), expected, "{shown}");
    assert!(shown.contains(&format!("\nbackend   {}\n", agent.name())), "{shown}");
}

pub(super) fn a_failed_edit_is_in_plain_sight(agent: Agent) {
    let scene = scene([]);
    scene.write("hello.txt", "other words\n");
    for reply in [agent.read(&scene, "hello.txt"), agent.replace(&scene)] {
        scene.fake.push(reply);
    }
    // Gemini CLI first asks a model to mend the edit.
    (0..4).for_each(|_| scene.fake.push(Reply::text("All done.")));
    let screen = Terminal::start(&mut agent.at_terminal(&scene, &["spawn", "go"])).exited(0);
    let (_, edit) = screen.rsplit_once('→').unwrap();
    assert!(
        edit.contains("✗ failed") && !edit.contains('✓') && !edit.contains("+goodbye"),
        "{screen}"
    );
    let reason = edit.split("All done").next().unwrap().split_once('\n').unwrap().1;
    assert!(reason.len() > 40 && !reason.contains("<tool_use_error>"), "{screen}");
}

pub(super) fn a_chat_is_approved_stopped_rewound_and_taken_up(agent: Agent) {
    let scene = scene([]);
    let replies = [
        agent.write(&scene),
        Reply::text("Written."),
        agent.shell("echo ran >> ../tmp/log"),
        Reply::text("Ran once."),
        agent.shell("echo ran >> ../tmp/log"),
        Reply::text("Never said.").gated("stop"),
        Reply::text("Never said either.").gated("kill"),
        Reply::text("Taken up."),
    ];
    replies.into_iter().for_each(|reply| scene.fake.push(reply));
    let flags = ["chat", "--approve", "prompt", "--sandbox", "off"];
    let mut chat = Terminal::start(&mut agent.at_terminal(&scene, &flags));
    chat.see("Ctrl-D leaves")
        .enter("write it")
        .see("needs approval")
        .see("│ +hello")
        .see("[y/N]")
        .enter("y");
    chat.see("Written.").see("1 file changed").see("tokens in");
    chat.enter("run it")
        .see("│ echo ran")
        .see("[y/N]")
        .enter("always")
        .see("Ran once.")
        .see("tokens in");
    chat.enter("run it again");
    scene.fake.gate("stop").reached(1).blocking();
    chat.press("\x03").see("cancelled").see("tokens in");
    assert_eq!(scene.read("../tmp/log"), "ran\nran\n");

    chat.enter("/diff").see("write it").see("+hello");
    chat.enter("/rewind").see("back as before “write it”");
    assert!(!scene.workspace().join("hello.txt").exists());
    chat.enter("and now?");
    scene.fake.gate("kill").reached(1).blocking();
    drop(chat);

    let mut chat = Terminal::start(&mut scene.moorline(&["chat", "-c"]));
    chat.see("> run it again")
        .see("> and now?")
        .see("Taken up.")
        .see("tokens in")
        .press("\x04")
        .exited(0);
    let request = latest_request(&scene);
    assert!(
        ["write it", "Ran once.", "and now?", "rewound"].iter().all(|said| request.contains(said)),
        "{request}"
    );
    assert_eq!(scene.read("../tmp/log"), "ran\nran\n");
}

pub(super) fn a_background_job_lasts_from_prompt_to_prompt(agent: Agent) {
    let scene = scene([]);
    scene.finish(scene.command("mkfifo").args(["../tmp/ask", "../tmp/answer"])).exited(0);
    let replies = [
        agent.in_background(
            "while read -r it < ../tmp/ask; do echo \"got $it\" > ../tmp/answer; done",
        ),
        Reply::text("Started."),
        agent.shell("timeout 60 sh -c 'echo one > ../tmp/ask; cat ../tmp/answer'"),
        Reply::text("Asked."),
        agent.shell("timeout 60 sh -c 'echo two > ../tmp/ask; cat ../tmp/answer'"),
        Reply::text("Asked again."),
    ];
    replies.into_iter().for_each(|reply| scene.fake.push(reply));
    let mut chat =
        Terminal::start(&mut agent.at_terminal(&scene, &["chat", "--sandbox", "off", "start it"]));
    chat.see("Started.").see("tokens in");
    chat.enter("ask it").see("│ got one").see("Asked.").see("tokens in");
    let screen = chat
        .enter("once more")
        .see("│ got two")
        .see("Asked again.")
        .see("tokens in")
        .press("\x04")
        .exited(0);
    assert!(!screen.contains('✗'), "{screen}");
    // With no reader, this fails at once.
    let flags = rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::NONBLOCK;
    let job = rustix::fs::open(scene.path("tmp/ask"), flags, rustix::fs::Mode::empty());
    assert_eq!(job.err(), Some(rustix::io::Errno::NXIO));
}

#[test]
fn claude_keeps_its_other_jobs_when_one_ends_between_prompts() {
    let (claude, scene) = (Agent::Claude, scene([]));
    scene
        .finish(scene.command("mkfifo").args(["../tmp/end", "../tmp/ask", "../tmp/answer"]))
        .exited(0);
    let replies = [
        claude.in_background("cat ../tmp/end"),
        claude.in_background("read -r it < ../tmp/ask; echo \"got $it\" > ../tmp/answer"),
        Reply::text("Started."),
        claude.shell("timeout 30 sh -c 'echo one > ../tmp/ask; cat ../tmp/answer'"),
        Reply::text("Asked."),
    ];
    replies.into_iter().for_each(|reply| scene.fake.push(reply));
    let mut command = claude.at_terminal(&scene, &["chat", "--sandbox", "off", "start both"]);
    let mut chat = Terminal::start(
        command.env("MOORLINE_LOG", "moorline_backend_subprocess::session::agent=debug"),
    );
    chat.see("Started.").see("tokens in");
    scene.write("../tmp/end", "");
    chat.see("is_idle=true");
    assert_eq!(scene.fake.model_requests().len(), 3);
    chat.enter("ask it").see("│ got one").see("Asked.").see("tokens in").press("\x04").exited(0);
}

#[test]
fn claude_goes_on_after_a_job_that_did_not_outlive_it() {
    let claude = Agent::Claude;
    let scene = scene([
        claude.in_background("sleep 600"),
        Reply::text("Started."),
        Reply::text("Went on."),
    ]);
    claude.run(&scene, "start it", &[], 0);
    assert_eq!(scene.json(&["spawn", "-c", "go on"], 0)["result"], "Went on.");
    scene.fake.push(Reply::text("And on."));
    let last = scene.json(&["spawn", "-c", "and on"], 0);
    assert!(
        last["result"] == "And on." && !last["notices"].to_string().contains("rebuilt"),
        "{last}"
    );
}

#[test]
fn codexs_patches_end_as_they_did_however_they_are_sent() {
    let through_shell = |patch: &str| {
        Agent::Codex
            .shell(&format!("apply_patch <<'EOF'\n*** Begin Patch\n{patch}\n*** End Patch\nEOF"))
    };
    let scene = scene([
        through_shell("*** Add File: good\n+x"),
        through_shell("*** Update File: missing\n@@\n-x\n+y"),
        Reply::tool_calls([ToolCall::custom("apply_patch", "garbage")]),
        Reply::text("Done."),
    ]);
    let task = Agent::Codex.run(&scene, "go", &[], 0)["task"].take();
    let records = |kind| super::cases::records(&scene, task.as_str().unwrap(), kind);
    let (calls, results) = (records("tool_use"), records("tool_result"));
    let patches =
        calls.iter().map(|record| &record["call"]).filter(|call| call["name"] == "apply_patch");
    let results = Vec::from_iter(
        patches.map(|call| results.iter().find(|it| it["call_id"] == call["id"]).unwrap()),
    );
    assert_eq!(
        Vec::from_iter(results.iter().map(|it| it["is_error"] == true)),
        [false, true, true]
    );
    assert!(results[2]["text"].as_str().unwrap().contains("invalid patch"), "{results:?}");
    assert_eq!(scene.read("good"), "x\n");
}
