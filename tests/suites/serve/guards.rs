//! Hooks, rules and trust change under a running server.

use moorline_e2e::served::{Served, reply_text, say};
use serde_json::json;

use crate::{isolation::last_output, rewind::obedient};

fn hooks(script: &str) -> String {
    json!({"schema": 1, "hooks": [{"name": "guard", "command": ["sh", "-c", script]}]}).to_string()
}

#[test]
fn each_task_has_the_guards_that_the_files_give_as_it_begins() {
    let scene = obedient("true");
    let server = Served::start(&scene, &[]);
    let run = |name: &str| {
        let task = server.result("message/send", say(name, &format!("$echo ran > {name}")));
        assert_eq!(reply_text(&task), "done", "{task}");
        scene.read(name) == "ran\n"
    };
    assert!(run("unguarded"));

    scene.write("../config/hooks.json", hooks("echo not now >&2; exit 2"));
    assert!(!run("hooked"));
    assert!(last_output(&scene).contains("not now"));
    scene.write("../config/hooks.json", hooks("true"));
    assert!(run("let-through"));

    scene.write(".claude/settings.json", r#"{"permissions": {"deny": ["Bash(echo *)"]}}"#);
    assert!(!run("ruled-out"));

    // A project's variables count only for as long as it is trusted.
    scene.write(".claude/settings.json", r#"{"env": {"MARK": "set"}}"#);
    for (command, mark) in [(&["trust"][..], "[set]"), (&["trust", "--revoke"], "[]")] {
        scene.run(command).exited(0);
        server.result("message/send", say(mark, r#"$echo "[$MARK]""#));
        assert_eq!(last_output(&scene).trim(), mark);
    }
}

#[test]
fn a_broken_file_of_guards_pauses_tasks_until_it_is_mended() {
    let scene = obedient("true");
    let server = Served::start(&scene, &[]);
    let message = say("one", "$echo ran >> log");
    scene.write("../config/hooks.json", "{broken");
    let paused = server.result("message/send", message.clone());
    assert!(paused["status"].to_string().contains("a guard cannot work"), "{paused}");
    assert_eq!(scene.read("log"), "");

    scene.write("../config/hooks.json", hooks("true"));
    let task = paused["id"].as_str().unwrap();
    // A retry that read the file before it was mended may still pause, and `watch` waits for the server's next.
    server.result("message/send", message);
    scene.run(&["watch", task]).exited(0);
    assert_eq!(scene.read("log"), "ran\n");
}

#[test]
fn mcp_servers_start_again_only_when_the_guards_change() {
    let scene = obedient("true");
    let counting =
        json!({"command": "sh", "args": ["-c", "echo start >> \"$0\"", scene.path("starts")]});
    scene.write("../config/mcp.json", json!({"mcpServers": {"counting": counting}}).to_string());
    let server = Served::start(&scene, &[]);
    let starts_after = |contexts: [&str; 2]| {
        for context in contexts {
            assert_eq!(reply_text(&server.result("message/send", say(context, "go"))), "done");
        }
        scene.read("../starts").lines().count()
    };
    assert_eq!(starts_after(["one", "two"]), 1);
    scene.write("../config/hooks.json", hooks("true"));
    assert_eq!(starts_after(["three", "four"]), 2);
}

#[test]
fn a_rule_that_a_config_file_gains_holds_and_any_other_change_is_reported() {
    for file in ["../config/config.toml", ".moorline/config.toml"] {
        let scene = obedient("true");
        let send = |server: &Served, name: &str| {
            let task = server.result("message/send", say("talk", &format!("$touch {name}")));
            (scene.workspace().join(name).exists(), task.to_string())
        };
        let server = Served::start(&scene, &[]);
        assert!(send(&server, "before").0);

        scene.write(file, "deny = 'Bash(touch *)'");
        let (ran, task) = send(&server, "denied");
        assert!(!ran && task.contains("completed") && !task.contains("restart"), "{task}");
        scene.write(file, "deny = 'Bash(touch *)'\nno-network = true");
        let (ran, task) = send(&server, "reported");
        assert!(!ran && task.contains("its other changes need a restart"), "{task}");

        drop(server);
        let server = Served::start(&scene, &[]);
        let (ran, task) = send(&server, "restarted");
        assert!(!ran && !task.contains("restart\"") && !task.contains("gone or changed"), "{task}");
        scene.write(file, "deny = [");
        let (ran, task) = send(&server, "broken");
        assert!(!ran && task.contains("paused") && task.contains("config.toml"), "{task}");
    }
}
