//! `serve --isolate`.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    served::{Served, message, say},
};
use moorline_fake_provider::Reply;
use serde_json::json;

use super::last_output;
use crate::{
    cli::{call, shell, write},
    rewind::{REPO, obedient, sh},
    serve::to_task,
};

#[test]
fn contexts_share_no_files_and_each_keeps_its_own() {
    let scene = obedient(REPO);
    let server = Served::start(&scene, &["--isolate"]);
    let upload = json!([{"kind": "text", "text": "$echo one > mine"}, {"raw": "aGk=", "filename": "up.txt"}]);
    let first = server.result("message/send", message("one", "m", upload)).text("id");
    let look = "$cat mine .moorline/uploads/*/up.txt 2>/dev/null; echo .";
    server.result("message/send", say("two", look));
    assert_eq!(last_output(&scene).trim(), ".");

    scene.json(&["land", &first, "--branch", "one"], 0);
    server.result("message/send", say("one", look));
    assert_eq!(last_output(&scene).trim(), "one\nhi.");
    assert_eq!(sh(&scene, "ls -A; git ls-tree --name-only one"), ".git\na\na\nmine\n");
}

#[test]
fn files_that_come_with_an_answer_are_where_it_says() {
    for (isolation, restarts) in [(&["--isolate"][..], false), (&["--isolate"], true), (&[], false)]
    {
        let scene = Scene::new(steps([
            Reply::tool_call("ask_user", json!({"question": "Which?"})),
            call(shell("cat .moorline/uploads/*/answer.txt")),
            call(write("asked", "1")),
            call(shell("cat .moorline/uploads/*/denial.txt")),
            Reply::text("done"),
        ]));
        sh(&scene, REPO);
        let flags = [isolation, &["--questions", "--ask", "Edit(/asked)"]].concat();
        let mut server = Served::start(&scene, &flags);
        let task = server.result("message/send", say("c", "go"));
        for (name, base64, text) in [("answer.txt", "aGk=", "hi"), ("denial.txt", "bm8=", "no")] {
            if restarts {
                drop(server);
                server = Served::start(&scene, &flags);
            }
            let file = json!([{"raw": base64, "filename": name}]);
            server.result("message/send", to_task(message("c", name, file), &task));
            assert_eq!(last_output(&scene).trim(), text, "{flags:?}");
        }
    }
}
