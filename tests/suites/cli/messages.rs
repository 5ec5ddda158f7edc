//! The inbox.

use moorline_e2e::{
    scene::{Json, Scene, steps},
    tripwire::Tripwire,
};
use moorline_fake_provider::{ApiError, Reply, Script, When};
use serde_json::json;

use super::{call, echo_scene, shell};

fn send(scene: &Scene, task: &str, text: &str) -> String {
    scene
        .json(&["send", task, text], 0)
        .has(json!({"task": task, "state": "accepted"}))
        .text("message")
}

#[test]
fn two_waiters_each_get_their_own_reply() {
    let scene = echo_scene();
    let task = scene.record("prompt", &[]);
    let messages = ["one", "two"].map(|text| (text, send(&scene, &task, text)));
    let waiters = messages.each_ref().map(|(_, id)| {
        scene.start(&mut scene.moorline(&["wait", &task, "--message", id, "--json"]))
    });
    for ((text, id), waiter) in messages.iter().zip(waiters) {
        waiter.finish().object(0).has(json!({"task": task, "message": id, "state": "succeeded", "result": format!("re: {text}")}));
    }
    scene.json(&["wait", &task], 0).has(json!({"result": "re: two"}));
    let seqs: Vec<_> =
        scene.journal(&task).iter().map(|record| record["seq"].as_u64().unwrap()).collect();
    assert!(seqs.is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn forty_concurrent_sends_are_all_answered() {
    let scene = echo_scene();
    let task = scene.record("prompt", &[]);
    let senders: Vec<_> = (0..40)
        .map(|n| scene.start(&mut scene.moorline(&["send", &task, &format!("m{n}")])))
        .collect();
    senders.into_iter().for_each(|sender| drop(sender.finish().exited(0)));
    scene.json(&["wait", &task], 0);

    let inbox = scene.json(&["inbox", &task], 0);
    assert_eq!(inbox["messages"].as_array().unwrap().len(), 40);
    for message in inbox["messages"].as_array().unwrap() {
        message
            .has(json!({"state": "succeeded", "result": format!("re: {}", message.text("text"))}));
    }
}

#[test]
fn a_message_that_races_the_settling_is_answered_or_refused() {
    let scene = echo_scene();
    let task = scene.record("prompt", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    let senders: Vec<_> = (0..20)
        .map(|n| scene.start(&mut scene.moorline(&["send", &task, &format!("m{n}"), "--json"])))
        .collect();
    driver.finish().exited(0);
    for (n, sent) in senders.into_iter().map(|sender| sender.finish()).enumerate() {
        if sent.code == Some(0) {
            let id = sent.object(0).text("message");
            scene
                .json(&["wait", &task, "--message", &id], 0)
                .has(json!({"result": format!("re: m{n}")}));
        } else {
            sent.complained(1, "has settled");
        }
    }
    scene.run(&["send", &task, "late"]).complained(1, "--continue");
}

#[test]
fn steering_joins_the_running_turn_at_its_next_step() {
    let wire = Tripwire::default();
    let scene = Scene::new([call(shell(wire.hold())), Reply::text("steered")]);
    let task = scene.record("go", &[]);
    let driver = scene.start(&mut scene.moorline(&["wait", &task]));
    let tool = wire.caught();
    let id = scene.json(&["send", &task, "turn left", "--steer"], 0).text("message");
    tool.release();
    driver.finish().exited(0);

    assert_eq!(scene.fake.model_requests()[1].conversation().user_text(), "turn left");
    scene.json(&["wait", &task, "--message", &id], 0).has(json!({"result": "steered"}));
    scene.json(&["show", &task], 0).has(json!({"turns": 1}));
}

#[test]
fn a_failed_turn_fails_its_own_message_and_the_next_still_runs() {
    let script =
        Script::new().rule(When::new().user_contains("bad"), Reply::error(ApiError::status(400)));
    let scene = Scene::new(script.default_reply(Reply::text("fine")));
    let task = scene.record("go", &[]);
    let (bad, good) = (send(&scene, &task, "bad"), send(&scene, &task, "good"));
    assert!(
        scene
            .json(&["wait", &task, "--message", &bad], 1)
            .has(json!({"state": "failed"}))
            .text("error")
            .contains("400")
    );
    scene.json(&["wait", &task, "--message", &good], 0).has(json!({"result": "fine"}));
    scene.run(&["wait", &task, "--message", "nonesuch"]).complained(1, "no message nonesuch");
}

#[test]
fn messages_of_a_cancelled_task_are_cancelled() {
    let scene = Scene::new(steps([]));
    let task = scene.record("go", &[]);
    let id = send(&scene, &task, "never read");
    scene.json(&["cancel", &task], 0);
    scene
        .json(&["wait", &task, "--message", &id], 1)
        .has(json!({"message": id, "state": "cancelled"}));
}

#[test]
fn a_message_with_the_senders_id_is_safe_to_send_again() {
    let scene = echo_scene();
    let task = &*scene.record("go", &[]);
    let send = |text, code| scene.json(&["send", task, text, "--id", "-my id"], code);
    let accepted = send("once", 0);
    assert!(accepted.text("next").ends_with("--message '-my id'"));
    assert_eq!(send("once", 0), accepted);
    assert!(send("other words", 1).text("error").contains("different message"));

    scene.json(&["wait", task, "--message", "-my id"], 0).has(json!({"result": "re: once"}));
    assert_eq!((send("once", 0), scene.fake.model_requests().len()), (accepted, 2));
}
