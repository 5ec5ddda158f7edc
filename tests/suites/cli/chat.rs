//! `moorline chat`. What it does on each agent CLI is in the `agents` suite.

use std::process::Command;

use moorline_e2e::{
    scene::{Json, Scene, steps},
    terminal::Terminal,
};
use moorline_fake_provider::{Reply, Script, When, Wire};
use rustix::process::Signal;
use serde_json::json;

use super::{
    call, echo_scene, shell,
    terminal::{priced, priced_scene, steady},
    write,
};

fn chat(scene: &Scene, flags: &[&str]) -> Command {
    let url = scene.fake.base_url(Wire::Chat);
    scene.moorline(&[&["chat", "--base-url", &url, "--model", "test-model"], flags].concat())
}

fn start(scene: &Scene, flags: &[&str]) -> Terminal {
    let mut terminal = Terminal::start(&mut chat(scene, flags));
    terminal.see("Ctrl-D leaves");
    terminal.wait_for_editor();
    terminal
}

#[test]
fn a_conversation_scrolls_plainly_and_is_steered() {
    let replies = [
        call(write("a", "1\n")).gated("typed"),
        Reply::text("Wrote a, in blue."),
        call(write("a", "2\n")),
        Reply::text("Changed."),
    ];
    let scene = priced_scene(replies.map(priced));
    let mut chat = start(&scene, &[]);
    chat.enter("write a").see("model test-model");
    chat.enter("make it blue").enter("/rewind").see("Ctrl-C stops it");
    scene.fake.gate("typed").open();
    chat.see("tokens in").enter("change it").see("tokens in");
    chat.enter("/diff --stat")
        .see("change it")
        .see("changed")
        .enter("/rewind")
        .see("reverses this");
    assert_eq!(scene.read("a"), "1\n");
    chat.enter("/rewind --undo").see("undone").enter("/rewnd").see("was not sent").enter("/exit");
    let expected = "\
http, test-model, URL
/help lists the commands, and Ctrl-D leaves
> write a
working… (type to steer; Ctrl-C stops)
model test-model
> make it blue
> /rewind
error: a turn is running; Ctrl-C stops it
→ files a
  │ +1
  ✓ wrote 1 line
delivered: make it blue
Wrote a, in blue.
1 file changed
  created  a +1 -0
200 tokens in, 20 out, $0.0030, 1.0s
> change it
working… (type to steer; Ctrl-C stops)
→ files a
  │ +2
  ✓ wrote 1 line
Changed.
1 file changed
  modified a +1 -1
200 tokens in, 20 out, $0.0030, 1.0s
> /diff --stat
SHORT-ID write a
 a |    1 +
 1 file changed, +1 -0
SHORT-ID change it
 a |    2 +-
 1 file changed, +1 -1
> /rewind
modified  a
back as before “change it”; /rewind --undo reverses this
> /rewind --undo
modified  a
the rewind is undone
> /rewnd
error: `/rewnd` was not sent; /help lists the commands and their flags
> /exit
`moorline chat --continue SHORT-ID` takes this up again
";
    assert_eq!(steady(&chat.exited(0)), expected);
    assert_eq!(scene.read("a"), "2\n");
    assert!(scene.fake.model_requests()[1].conversation().user_text().contains("make it blue"));
}

#[test]
fn lines_are_edited_pasted_and_found_in_the_history_after_a_restart() {
    let scene = echo_scene();
    let mut first = start(&scene, &[]);
    first.enter("world\x01hello ").see("re: hello world").see("tokens in");
    first
        .enter("\x1b[200~/usr/bin\nis gone\x1b[201~")
        .see("re: /usr/bin")
        .see("is gone")
        .see("tokens in");
    first.press("half a line").see("half a line").signal(Signal::TERM).exited(143);
    assert!(first.is_as_found());

    let mut second = start(&scene, &["-c"]);
    second.see("> /usr/bin is gone").enter("\x1b[A\x1b[A\x1b[A again").see("re: hello world again");
    second.see("tokens in").press("\x04").exited(0);
    assert!(second.is_as_found());
}

#[test]
fn the_shell_and_its_jobs_outlast_a_prompt_that_is_stopped() {
    let job =
        json!({"command": "read -r it < ../tmp/ask; echo $it > ../tmp/answer", "background": true});
    let scene = Scene::new([
        Reply::tool_calls([
            shell("cd ../tmp; mkfifo ask answer started; export A=1; cd ../work"),
            moorline_fake_provider::ToolCall::new("shell", job),
        ]),
        call(shell("echo > ../tmp/started; sleep 600")),
        call(shell("echo \"A=$A\" > ../tmp/ask; cat ../tmp/answer")),
        Reply::text("Done."),
    ]);
    let mut chat = start(&scene, &["--sandbox", "off", "begin"]);
    chat.see("sleep 600");
    scene.read("../tmp/started");
    chat.press("\x03").see("✗ interrupted").see("cancelled").see("tokens in");
    chat.enter("go on").see("│ A=1").see("Done.").see("tokens in").press("\x04").exited(0);
}

#[test]
fn a_command_that_a_kill_cuts_off_in_a_later_prompt_is_rewound() {
    let scene = Scene::new([
        call(shell("mkfifo ../tmp/started")),
        Reply::text("Ready."),
        call(shell("echo new > a; echo > ../tmp/started; sleep 600")),
    ]);
    let mut chat = start(&scene, &["--sandbox", "off", "begin"]);
    chat.see("tokens in").enter("write").see("sleep 600");
    scene.read("../tmp/started");
    drop(chat);
    scene.json(&["wait", "last", "--timeout", "0s"], 3);
    scene.json(&["rewind", "last"], 0).has(json!({"paths": [{"path": "a", "change": "deleted"}]}));
}

#[test]
fn another_agent_takes_over_a_paused_prompt_and_the_guards_stay() {
    let script = Script::new()
        .rule(When::new().user_contains("hello").step(1), call(shell("touch a")))
        .default_reply(Reply::text("Done."));
    let scene = Scene::new(script);
    let table = format!(
        "[agents.spare]\nbase-url = '{}'\nmodel = 'other'\napprove = 'always'",
        scene.fake.base_url(Wire::Chat)
    );
    scene.write("../config/config.toml", table);
    let flags = [
        "chat",
        "--base-url",
        "http://127.0.0.1:1",
        "--model",
        "m",
        "--max-retries",
        "0",
        "--approve",
        "never",
    ];
    let mut chat = Terminal::start(scene.moorline(&flags).arg("hello"));
    chat.see("paused (provider)")
        .see("/agent NAME")
        .enter("/agent nobody")
        .see("there is no agent `nobody`");
    chat.enter("/agent spare")
        .see("the agent is spare, http, other")
        .see("✗ denied")
        .see("Done.")
        .see("tokens in");
    chat.enter("hello again").see("✗ denied").see("Done.").see("tokens in").press("\x04").exited(0);
    assert!(!scene.workspace().join("a").exists());
}

#[test]
fn a_rule_that_is_added_between_prompts_binds() {
    let scene = Scene::new(steps([call(shell("echo ran >> log")), Reply::text("Done.")]));
    let mut chat = start(&scene, &["first"]);
    chat.see("tokens in");
    scene.write(".claude/settings.json", r#"{"permissions": {"deny": ["Bash(echo *)"]}}"#);
    chat.enter("second").see("✗ denied").see("tokens in").press("\x04").exited(0);
    assert_eq!(scene.read("log"), "ran\n");
}

#[test]
fn piped_lines_are_prompts_under_one_cost_budget() {
    let scene = priced_scene(Script::new().default_reply(priced(Reply::text("Yes."))));
    let run = scene
        .start(&mut chat(&scene, &["--cost-budget", "0.002"]))
        .feed(b"one\r\n\ntwo\nthree\nfour\n")
        .finish();
    assert_eq!(run.stdout, "Yes.\nYes.\n");
    run.complained(3, "the cost budget is spent");
    assert_eq!(scene.json(&["list"], 0)["tasks"].as_array().unwrap().len(), 3);
}

#[test]
fn an_isolated_conversation_keeps_one_folder_and_lands() {
    let scene = Scene::new([
        call(write("a", "1")),
        Reply::text("One."),
        call(shell("cp a b")),
        Reply::text("Two."),
    ]);
    let flags = ["--isolate", "--sandbox", "auto"];
    scene
        .start(&mut chat(&scene, &flags))
        .feed(b"one\ntwo\n")
        .finish()
        .complained(0, "moorline land");
    assert_eq!(scene.read("a"), "");
    scene.json(&["land", "last"], 0);
    assert_eq!([scene.read("a"), scene.read("b")], ["1", "1"]);
}

#[test]
fn a_chat_goes_on_from_a_spawned_task() {
    let scene = echo_scene();
    scene.run(&["chat", "-c"]).complained(1, "no task in this workspace");
    scene.finish(&mut scene.spawn("the first", &[])).exited(0);
    for prompt in ["the second\n", "the third\n"] {
        scene
            .start(&mut scene.moorline(&["chat", "-c"]))
            .feed(prompt.as_bytes())
            .finish()
            .exited(0);
    }
    let request = format!("{:?}", scene.fake.model_requests()[2].conversation());
    assert!(request.contains("re: the first") && request.contains("re: the second"), "{request}");
}

#[test]
fn a_line_begun_before_a_request_does_not_answer_it() {
    let scene = Scene::new([call(shell("touch a")).gated("typed"), Reply::text("Done.")]);
    let mut chat = start(&scene, &["--approve", "prompt", "go"]);
    chat.see("model test-model").press("y").wait_for_text("> y");
    scene.fake.gate("typed").open();
    chat.see("[y/N]").enter("").see("begun earlier").see("[y/N]").enter("n").see("✗ denied");
    chat.see("tokens in").press("\x04").exited(0);
    assert!(!scene.workspace().join("a").exists());
}

#[test]
fn the_editor_survives_a_suspension_and_answers_go_to_a_file() {
    let scene = echo_scene();
    let mut shell = scene.command("bash");
    shell
        .args(["--norc", "--noediting"])
        .env("M", moorline_e2e::binary("moorline"))
        .env("URL", scene.fake.url());
    let mut shell = Terminal::start(&mut shell);
    shell
        .enter("$M chat --base-url $URL --model m > answers")
        .see("Ctrl-D leaves")
        .wait_for_editor();
    shell.enter("hello").see("> hello").see("tokens in").press("\x1a").see("Stopped");
    shell.enter("fg").see("> answers").wait_for_text("\n>\n");
    shell
        .enter("\x1b[A again")
        .see("> hello again")
        .see("tokens in")
        .press("\x04")
        .see("takes this up");
    assert_eq!(scene.read("answers"), "re: hello\nre: hello again\n");
}

#[test]
fn a_backends_name_keeps_the_endpoint_and_refuses_what_it_cannot_take() {
    let scene = echo_scene();
    let run = scene.start(&mut chat(&scene, &[])).feed(b"/agent gemini\n").finish();
    run.complained(
        0,
        &format!("the agent is gemini, its default model, {}", scene.fake.base_url(Wire::Chat)),
    );
    scene.write("shot", super::handles::PNG);
    let flags = ["--backend", "gemini", "--attach", "shot"];
    scene.finish(&mut scene.spawn("look", &flags)).complained(2, "does not take pictures");
}

#[test]
fn a_prompt_that_is_taken_up_is_held_to_the_new_guards() {
    let scene = Scene::new([
        Reply::text("Never said.").gated("kill"),
        call(shell("touch a")),
        Reply::text("Done."),
    ]);
    let first = start(&scene, &["go"]);
    scene.fake.gate("kill").reached(1).blocking();
    drop(first);
    let mut again = scene.moorline(&["chat", "-c", "--deny", "Bash(touch *)"]);
    scene.start(&mut again).feed(b"").finish().complained(0, "✗ denied");
    assert!(!scene.workspace().join("a").exists());
}

#[test]
fn the_flags_hold_when_the_chats_tasks_are_removed() {
    let calls = Reply::tool_calls([shell("touch denied"), write("private", "1")]);
    let scene = Scene::new(steps([calls, Reply::text("Done.")]));
    let mut chat =
        start(&scene, &["--deny", "Bash(touch *)", "--isolate", "--sandbox", "auto", "first"]);
    chat.see("✗ denied").see("tokens in");
    scene.json(&["remove", "last", "--force"], 0);
    chat.enter("second")
        .see("has been removed")
        .see("✗ denied")
        .see("tokens in")
        .press("\x04")
        .exited(0);
    assert_eq!(scene.workspace().read_dir().unwrap().count(), 0);
    scene.json(&["show", "last"], 0).has(json!({"model": "test-model"}));
}
