//! Several servers on one database.

use moorline_e2e::{
    cluster::Postgres,
    served::{Served, message, reply_text, say},
};
use serde_json::json;

use crate::serve::{parrot, without_waiting};

#[test]
fn replicas_share_contexts_memory_and_uploads_and_finish_each_others_tasks() {
    let (postgres, mut scene) = (Postgres::start(), parrot());
    postgres.hold_tasks_of(&mut scene, "3s");
    scene.write("../other/.keep", "");
    let first = Served::start(&scene, &[]);
    scene.set_env("MOORLINE_DATA_DIR", scene.path("other-data"));
    let second = Served::start(&scene, &["-C", "../other"]);

    first.tool("commit_memory", json!({"key": "k", "value": "shared"}));
    assert_eq!(
        second.tool("recall_memory", json!({"key": "k"}))["result"]["content"][0]["text"],
        "shared"
    );
    let heard = reply_text(&first.result(
        "message/send",
        message("files", "m", json!([{"raw": "aGk=", "filename": "a.txt"}])),
    ));
    second.result("message/send", say("files", "and now?"));
    assert_eq!(
        scene.read(&format!(
            "../other/{}",
            heard.split("saved at ").nth(1).unwrap().split(". ").next().unwrap()
        )),
        "hi"
    );

    let abandoned = first.result("message/send", without_waiting(say("c", "hold")))["id"].take();
    scene.fake.gate("hold").reached(1).blocking();
    drop(first);
    scene.fake.gate("hold").open();
    scene.run(&["watch", abandoned.as_str().unwrap(), "--timeout", "2m"]).exited(0);
    assert_eq!(reply_text(&second.result("message/send", say("c", "two"))), "heard: hold, two");

    let stranger = Served::start(&scene, &["--pool", "another"]);
    assert_eq!(stranger.call("tasks/get", json!({"id": abandoned}))["error"]["code"], -32001);
}
