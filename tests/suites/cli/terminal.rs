//! Snapshots of what a person sees, on a real pseudo-terminal.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    terminal::Terminal,
};
use moorline_fake_provider::{Reply, Script, ToolCall, Usage, When};
use regex::Regex;
use serde_json::json;

use super::{call, shell, tool_results, write};

/// A screen without what differs from run to run: handles, times and the scene's folder.
pub(crate) fn steady(screen: &str) -> String {
    let patterns = [
        (r"[0-9a-f]{16}/[0-9a-f]{32}", "TASK"),
        (r"\b[0-9a-f]{8}\b", "SHORT-ID"),
        (r"http://127\S+", "URL"),
        (r"\d+\.\ds\b", "1.0s"),
        (r" +\d+[sm]  ", "  1s  "),
        (r"/\S*moorline-e2e-\w+", "ROOT"),
    ];
    let replace = |text: String, (pattern, with)| {
        Regex::new(pattern).unwrap().replace_all(&text, with).into_owned()
    };
    patterns.into_iter().fold(screen.to_owned(), replace)
}

/// Each reply costs 0.15 cents.
pub(super) fn priced_scene(script: impl Into<Script>) -> Scene {
    let scene = Scene::new(script);
    scene.write("../config/config.toml", "[prices.test-model]\ninput = 10\noutput = 50");
    scene
}

pub(super) fn priced(reply: Reply) -> Reply {
    reply.with_usage(Usage::new(100, 10))
}

fn replace(old: &str, new: &str) -> ToolCall {
    ToolCall::new(
        "files",
        json!({"operations": [{"op": "replace", "path": "sum.rs", "old": old, "new": new}]}),
    )
}

const CALLS: &str = "\
→ read sum.rs
  ✓ done
→ files sum.rs
  │ operation 1 failed, so nothing was changed: sum.rs: `old` was not found; whi
tespace must match. The nearest text, at line 2, is:
  │     a - b
  ✗ failed
→ files sum.rs
  │  fn sum() {
  │ -    a - b
  │ +    a + b
  ✓ +1 -1
→ shell seq 100; echo 'FAILED: 1 of 100'; exit 101
  … 89 earlier lines
  │ 90
  │ 91
  │ 92
  │ 93
  │ 94
  │ 95
  │ 96
  │ 97
  │ 98
  │ 99
  │ 100
  │ FAILED: 1 of 100
  ✗ exit 101
→ shell git push
  ✗ denied: Denied by the rule `Bash(git push *)`.
";

#[test]
fn a_run_shows_each_call_and_closes_with_what_changed() {
    let calls = [
        ToolCall::new("read", json!({"path": "sum.rs"})),
        replace("a * b", "a + b"),
        replace("fn sum() {\n    a - b\n", "fn sum() {\n    a + b\n"),
        shell("seq 100; echo 'FAILED: 1 of 100'; exit 101"),
        shell("git push"),
    ];
    let scene = priced_scene(steps(
        calls.map(call).into_iter().chain([Reply::text("It adds now.")]).map(priced),
    ));
    scene.write("sum.rs", "fn sum() {\n    a - b\n}\n");
    let screen =
        Terminal::start(&mut scene.spawn("fix the sum", &["--deny", "Bash(git push *)"])).exited(0);
    let closing = "\
1 file changed
  modified sum.rs +1 -1
600 tokens in, 60 out, $0.0090, 1.0s
`moorline diff SHORT-ID` shows the changes
`moorline rewind SHORT-ID` takes them back
`moorline chat --continue SHORT-ID` goes on with the conversation
next: use `moorline watch TASK`
";
    assert_eq!(
        steady(&screen),
        format!("task TASK\nmodel test-model\n{CALLS}It adds now.\n{closing}")
    );

    let head = "\
task      TASK
state     succeeded
workspace ROOT/work
backend   http
model     test-model
calls     4
usage     600 tokens in, 60 out, $0.0090
";
    let shown = Terminal::start(&mut scene.moorline(&["show", "last"])).exited(0);
    let end = "It adds now.\n\nsucceeded (600 tokens in, 60 out, $0.0090)\n";
    assert_eq!(steady(&shown), format!("{head}\nturn 1: fix the sum\n{CALLS}{end}"));
}

#[test]
fn nothing_from_a_model_or_a_tool_drives_the_terminal() {
    // Sets the title, copies to the clipboard, clears the screen, rings, and reverses the text.
    const HOSTILE: &str = "\u{1b}]0;owned\u{7}\u{1b}]52;c;eA==\u{7}\u{1b}[2J\u{9b}2J\u{202e}\rover";
    let calls = [
        write(&format!("a{HOSTILE}"), HOSTILE),
        shell(format!("printf %s '{HOSTILE}'")),
        ToolCall::new("read", json!({"path": HOSTILE})),
    ];
    let scene =
        Scene::new(steps([Reply::tool_calls(calls).with_text(HOSTILE), Reply::text(HOSTILE)]));
    let mut run = Terminal::start(&mut scene.spawn(HOSTILE, &["--approve", "prompt"]));
    run.see("[y/N]").enter("y").see("[y/N]").enter("y");
    let others = [&["show", "last"][..], &["watch", "last"], &["list"], &["diff", "last"]];
    run.exited(0);
    let mut chat = Terminal::start(&mut scene.moorline(&["chat", "-c"]));
    chat.see("Ctrl-D").enter("/diff").see("diff --git").press("\x04");
    for mut terminal in
        others.map(|verb| Terminal::start(&mut scene.moorline(verb))).into_iter().chain([run, chat])
    {
        assert!(terminal.exited(0).contains("over"));
        let written = String::from_utf8_lossy(&terminal.written);
        for forbidden in ["\u{1b}]", "\u{1b}[2J", "\u{7}", "\u{9b}", "\u{202e}", "\rover"] {
            assert!(!written.contains(forbidden), "{forbidden:?} in {written:?}");
        }
    }
}

#[test]
fn an_approval_shows_what_and_why_and_takes_always_and_words() {
    let calls = [write("notes", "one\nthree\n"), shell("echo a\necho b"), shell("echo a\necho b")];
    let scene = Scene::new(steps(calls.map(call).into_iter().chain([Reply::text("Done.")])));
    scene.write("notes", "one\ntwo\n");
    let mut run =
        Terminal::start(&mut scene.spawn("go", &["--approve", "prompt", "--ask", "Edit(notes)"]));
    run.see("[y/N]").enter("yes, if").see("[y/N]").enter("a");
    let expected = "\
task TASK
model test-model
needs approval: files notes
  │  one
  │ -two
  │ +three
  because the rule `Edit(notes)` asks for it
allow? (a: always; other words refuse it and go to the agent) [y/N] yes, if
→ files notes
  ✗ denied: The user denied this call: yes, if
needs approval: shell
  │ echo a
  │ echo b
  because this task runs with `--approve prompt`, and no rule allows the call
allow? (a: always; other words refuse it and go to the agent) [y/N] a
→ shell echo a ⏎ echo b
  │ a
  │ b
  ✓ exit 0
→ shell echo a ⏎ echo b
  │ a
  │ b
  ✓ exit 0
Done.
";
    let screen = steady(&run.exited(0));
    assert_eq!(screen.split("no files changed").next().unwrap(), expected);
    assert!(tool_results(&scene)[0].contains("yes, if"));
    assert_eq!(scene.read("notes"), "one\ntwo\n");
}

#[test]
fn list_shows_what_waits_with_children_under_their_parent() {
    let child = ToolCall::new("spawn", json!({"prompt": "run the tests"}));
    let script = Script::new()
        .rule(When::new().user_contains("release"), priced(call(child)))
        .rule(
            When::new().user_contains("tests"),
            priced(call(shell("make test").with_id("call_1"))),
        )
        .rule(When::new().user_contains("hello"), priced(Reply::text("Hello.")));
    let scene = priced_scene(script);
    scene.finish(&mut scene.spawn("say hello", &[])).exited(0);
    let prompt = "get the release ready, and take your time over it";
    let mut run = Terminal::start(&mut scene.spawn(prompt, &["--ask", "Bash(make *)"]));
    run.see("[y/N]");
    let expected = "\
SHORT-ID  running  1s  http  $0.002  [needs approval] get the release ready, …
SHORT-ID  running  1s  http  $0.002  └ [needs approval] run the tests
SHORT-ID  succeeded  1s  http  $0.002  say hello
";
    assert_eq!(steady(&Terminal::start(&mut scene.moorline(&["list"])).exited(0)), expected);

    let child = scene.json(&["list"], 0)["tasks"][0].text("task");
    let shown = steady(&scene.run(&["show", &child]).exited(0).stdout);
    assert_eq!(shown.matches("make test").count(), 1, "{shown}");
    assert!(
        shown.ends_with("answer with `moorline approve TASK call_1`, adding --deny to refuse\n"),
        "{shown}"
    );
}
