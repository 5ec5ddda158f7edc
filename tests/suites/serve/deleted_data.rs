//! The data folder is deleted under a running server.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    served::{Served, reply_text, say},
};
use moorline_fake_provider::Reply;

use crate::cli::{call, shell};

#[test]
fn the_next_task_runs_and_can_be_rewound() {
    let scene = Scene::new(steps([call(shell("echo more >> notes/log")), Reply::text("done")]));
    scene.write("notes/log", "first\n");
    scene.write("untouched/file", "text");
    let server = Served::start(&scene, &[]);
    for context in ["one", "two"] {
        assert_eq!(reply_text(&server.result("message/send", say(context, "go"))), "done");
    }
    std::fs::remove_dir_all(scene.path("data")).unwrap();

    let task = server.result("message/send", say("three", "go"));
    assert_eq!(reply_text(&task), "done");
    assert_eq!(scene.read("notes/log"), "first\nmore\nmore\nmore\n");
    scene.run(&["rewind", &task.text("id")]).exited(0);
    assert_eq!(scene.read("notes/log"), "first\nmore\nmore\n");
}
