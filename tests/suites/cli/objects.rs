//! The backend, the denials and what a task waits for, in the objects of `wait`, `list` and `show`.

use moorline_e2e::scene::{Json, Scene, steps};
use moorline_fake_provider::{Reply, Script, When};
use serde_json::{Value, json};

use super::{call, echo_scene, formats::format_1, shell, write};
use crate::attribution::until_recorded;

fn ids(list: &Value) -> Vec<String> {
    list["tasks"].as_array().unwrap().iter().map(|row| row.text("task")).collect()
}

#[test]
fn a_settled_object_names_its_backend_and_denials_at_every_wait() {
    let scene =
        Scene::new(steps([call(shell("git push")), call(shell("false")), Reply::text("done")]));
    scene.write("../config/config.toml", "prices.test-model = { input = 2.0, output = 10.0 }");
    let done =
        scene.finish(&mut scene.spawn("go", &["--json", "--deny", "Bash(git push)"])).object(0);
    let task = &done.has(json!({"backend": "http"})).text("task");
    let [denial] = &done["denials"].as_array().unwrap()[..] else { panic!("{done}") };
    denial["call"].has(json!({"name": "shell", "arguments": {"command": "git push"}}));
    assert!(denial.text("reason").contains("Bash(git push)"), "{denial}");
    assert_eq!(scene.json(&["wait", task], 0), done);
    scene.json(&["show", task], 0).has(json!({"backend": "http", "denials": [denial]}));

    // A settled task's row needs no journal.
    std::fs::write(scene.task_folder(task).join("events.jsonl"), "nonsense\n").unwrap();
    assert!(done["cost_usd"].is_f64());
    scene.json(&["list"], 0)["tasks"][0]
        .has(json!({"backend": "http", "cost_usd": done["cost_usd"], "waiting_for": null}));
}

#[test]
fn a_task_of_the_first_release_has_them_too() {
    let (scene, tasks) = format_1();
    let done = scene.json(&["wait", &tasks.text("rewound")], 0);
    done.has(json!({"backend": "http", "denials": []}));
    assert_eq!(scene.json(&["cancel", &tasks.text("rewound")], 0), done);
    for row in scene.json(&["list"], 0)["tasks"].as_array().unwrap() {
        let waiting_for = (row["task"] == tasks["parked"]).then_some("approval");
        row.has(json!({"backend": "http", "waiting_for": waiting_for}));
    }
}

#[test]
fn a_parent_waits_for_what_its_parked_child_does() {
    let ask = Reply::tool_call("ask_user", json!({"question": "Which?"}));
    for (reply, flags, awaited) in [
        (ask, &["--questions"][..], "answer"),
        (call(write("a", "1")), &["--ask", "Edit"], "approval"),
    ] {
        let delegate = Reply::tool_call("spawn", json!({"prompt": "child"}));
        let script = Script::new().rule(When::new().user_contains("child"), reply.gated("child"));
        let scene = Scene::new(script.default_reply(delegate));
        let parent = scene.record("go", flags);
        let driver = scene.start(&mut scene.moorline(&["wait", &parent]));
        scene.fake.gate("child").reached(1).blocking();
        let list = scene.json(&["list"], 0);
        list["tasks"][1].has(json!({"task": parent, "waiting_for": null}));
        scene.fake.gate("child").open();
        until_recorded(&scene, &ids(&list)[0], |record| record["type"] == "approval_request");
        driver.kill();
        for row in scene.json(&["list"], 0)["tasks"].as_array().unwrap() {
            row.has(json!({"waiting_for": awaited}));
        }
        scene.json(&["cancel", &parent], 0);
        scene.json(&["list"], 0)["tasks"][1].has(json!({"waiting_for": null}));
    }
}

#[test]
fn a_list_of_all_workspaces_is_newest_first_and_pages() {
    let scene = echo_scene();
    let folders = ["work", "home", "home", "work", "tmp"].map(|name| scene.path(name));
    let mut tasks = folders.each_ref().map(|it| scene.record("go", &["-C", it.to_str().unwrap()]));
    tasks.reverse();
    let first = scene.json(&["list", "--all", "--limit", "3"], 0);
    first["tasks"][0].has(json!({"workspace": folders[4], "backend": "http"}));
    let rest =
        scene.json(&["list", "--all", "--limit", "2", "--after", &first["after"].to_string()], 0);
    assert_eq!([ids(&first), ids(rest.has(json!({"after": null})))].concat(), tasks);
    assert_eq!(ids(&scene.json(&["list"], 0)).len(), 2);

    let second_page = ["list", "--all", "--after", &first["after"].to_string()];
    scene.json(&["remove", &tasks[0]], 0);
    assert_eq!(ids(&scene.json(&second_page, 0)), tasks[3..]);
    scene.record("one more", &[]);
    scene.record("and another", &[]);
    assert_eq!(ids(&scene.json(&second_page, 0)), tasks[3..]);
}
