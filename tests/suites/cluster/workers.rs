//! Temporal's workers.

use moorline_e2e::{
    cluster::Cluster,
    scene::{Json, Scene, json_lines, steps},
    tripwire::Tripwire,
};
use moorline_fake_provider::{ApiError, FakeProvider, Reply};
use rustix::process::Signal;
use serde_json::json;

use crate::cli::{call, of_type, shell};

const TASKS: usize = 100;
const STEPS: usize = 10;

#[test]
fn a_hundred_tasks_survive_kills_freezes_and_a_database_restart() {
    let appends = (1..=STEPS).map(|line| call(shell(format!("echo {line} >> lines"))));
    let fake = FakeProvider::builder()
        .script(steps(appends.chain([Reply::text("done")])))
        .timeout(std::time::Duration::from_secs(600));
    let mut cluster = Cluster::start(Scene::with(fake.expect_no_refusals().start().unwrap()), "5s");
    let tasks = [(); TASKS].map(|()| cluster.submit("count"));
    let [a, b, c] = ["a", "b", "c"].map(|machine| cluster.worker(machine));
    let at = |cluster: &Cluster, percent| {
        cluster.scene.fake.received(TASKS * STEPS * percent / 100).blocking()
    };

    at(&cluster, 10);
    a.kill();
    let _a = cluster.worker("a");
    at(&cluster, 25);
    b.signal(Signal::STOP);
    at(&cluster, 50);
    cluster.postgres.crash();
    cluster.postgres.resume();
    at(&cluster, 70);
    b.signal(Signal::CONT);
    at(&cluster, 80);
    c.kill();

    let (mut moved, mut interrupted) = (0, 0);
    for (number, task) in tasks.iter().enumerate() {
        cluster.outcome(task).has(json!({"state": "succeeded"}));
        let journal = json_lines(&cluster.scene.run(&["watch", task, "--json"]).stdout);
        // A call that was cut off is never repeated, and its line went down with the worker's folder.
        let done = (1..)
            .zip(of_type(&journal, "tool_result"))
            .filter(|(_, result)| result["interrupted"] != true);
        let expected: String = done.map(|(line, _)| format!("{line}\n")).collect();
        cluster.scene.run(&["wait", task, "-C", &format!("../out/{number}")]).exited(0);
        assert_eq!(cluster.scene.read(&format!("../out/{number}/lines")), expected, "{task}");
        assert_eq!(of_type(&journal, "tool_result").len(), STEPS);
        moved += usize::from(of_type(&journal, "moved").len() > 1);
        interrupted += STEPS - expected.lines().count();
    }
    assert!(moved > 0, "no task changed workers");
    println!("{moved} tasks changed workers, and {interrupted} calls were interrupted");
}

#[test]
fn a_paused_task_is_retried_and_cancelling_the_workflow_cancels_the_task() {
    let wire = Tripwire::default();
    let scene = Scene::new([
        Reply::error(ApiError::status(401)),
        Reply::text("second try"),
        call(shell(wire.hold())),
    ]);
    let cluster = Cluster::start(scene, "15s");
    let worker = cluster.worker("a");
    let paused = cluster.scene.record("go", &[]);
    for _ in 0..2 {
        let submitted = cluster
            .scene
            .finish(&mut cluster.command(&["submit", "--task", &paused, "--await", "--json"]));
        submitted.object(0).has(json!({"task": paused, "state": "succeeded"}));
    }

    let task = cluster.submit("go");
    let tool = wire.caught();
    cluster.scene.finish(&mut cluster.command(&["cancel", &task])).exited(0);
    tool.gone();
    cluster.outcome(&task).has(json!({"state": "cancelled"}));
    worker.signal(Signal::TERM);
    worker.finish().exited(0);
}
