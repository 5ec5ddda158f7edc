//! Restarts, resends and order.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    served::{Response, Served, message, reply_text, say},
};
use moorline_fake_provider::Reply;
use rustix::process::Signal;
use serde_json::json;

use super::{parrot, to_task, without_waiting};
use crate::cli::{call, shell};

#[test]
fn tasks_in_flight_at_a_kill_resume_at_the_next_start_and_others_are_left_alone() {
    let scene =
        Scene::new(steps([call(shell("echo once >> log")), Reply::text("done").gated("last")]));
    let not_served = scene.record("a person's own task", &[]);
    let server = Served::start(&scene, &[]);
    let task = server.result("message/send", without_waiting(say("c", "go"))).text("id");
    scene.fake.gate("last").reached(1).blocking();
    drop(server);
    scene.fake.gate("last").open();

    let _server = Served::start(&scene, &[]);
    scene.run(&["watch", &task, "--timeout", "2m"]).exited(0);
    assert_eq!(scene.read("log"), "once\n");
    scene.json(&["show", &not_served], 0).has(json!({"state": "resumable", "turns": 0}));
}

#[test]
fn messages_to_a_context_run_in_order_and_a_client_that_leaves_cancels_nothing() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let client = server.begin("message/send", say("c", "hold"));
    scene.fake.gate("hold").reached(1).blocking();
    drop(client);
    for text in ["two", "three"] {
        assert_eq!(
            server.result("message/send", without_waiting(say("c", text)))["status"]["state"],
            "submitted"
        );
    }
    assert_eq!(reply_text(&server.result("message/send", say("other", "free"))), "heard: free");
    scene.fake.gate("hold").open();
    assert_eq!(
        reply_text(&server.result("message/send", say("c", "four"))),
        "heard: hold, two, three, four"
    );
}

#[test]
fn a_resent_message_gives_the_first_task_even_after_a_restart() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let copies = [(); 8]
        .map(|()| server.begin("message/send", say("c", "one")))
        .map(|call| Response::from(call).json()["result"].take());
    assert!(copies.iter().all(|copy| *copy == copies[0]));
    drop(server);
    let server = Served::start(&scene, &[]);
    assert_eq!(server.result("message/send", say("c", "one")), copies[0]);
    assert_eq!(scene.fake.model_requests().len(), 1);

    let same_id = message("c", "one", json!([{"kind": "text", "text": "other words"}]));
    assert_eq!(reply_text(&server.result("message/send", same_id)), "heard: one, other words");
}

#[test]
fn a_message_to_a_running_task_is_its_next_turn() {
    let scene = parrot();
    let server = Served::start(&scene, &[]);
    let task = server.result("message/send", without_waiting(say("c", "hold")));
    server.result("message/send", without_waiting(to_task(say("c", "more"), &task)));
    scene.fake.gate("hold").open();
    assert_eq!(
        reply_text(&server.result("message/send", to_task(say("c", "more"), &task))),
        "heard: hold, more"
    );
}

#[test]
fn sigterm_drains_and_leaves_running_tasks_resumable() {
    let scene = parrot();
    let server = Served::start(&scene, &["--drain", "100ms"]);
    let client = server.begin("message/send", say("c", "hold"));
    scene.fake.gate("hold").reached(1).blocking();
    server.process.signal(Signal::TERM);
    assert_eq!(Response::from(client).status, 503);
    server.process.finish().exited(0);

    let task = scene.json(&["list"], 0)["tasks"][0].has(json!({"state": "resumable"})).text("task");
    scene.fake.gate("hold").open();
    scene.json(&["wait", &task], 0);
}

#[test]
fn while_it_drains_new_work_is_refused_and_running_work_finishes() {
    let scene = parrot();
    let server = Served::start(&scene, &["--drain", "5m"]);
    let client = server.begin("message/send", say("c", "hold"));
    scene.fake.gate("hold").reached(1).blocking();
    server.process.signal(Signal::TERM);
    while server.request("GET /healthz", &[], "").status == 200 {}
    assert_eq!(Response::from(server.begin("message/send", say("d", "new"))).status, 503);
    scene.fake.gate("hold").open();
    assert_eq!(reply_text(&Response::from(client).json()["result"]), "heard: hold");
    server.process.finish().exited(0);
}
