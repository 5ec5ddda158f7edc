//! The shared store and its workers.

use std::time::Instant;

use moorline_e2e::{
    binary,
    cluster::{Cluster, Postgres},
    scene::{Json, Scene, steps},
};
use moorline_fake_provider::Reply;
use serde_json::{Value, json};

use crate::{
    agents::{spawn, stage, writer},
    endpoint::Endpoint,
    measure::{alone, in_turns, median, row, time},
};

const STEPS: usize = 200;
const TASKS: usize = 60;

pub(crate) fn run() {
    step_cost();
    row(
        "a killed worker's task is taken over, lease 3 s",
        "s",
        median([(); 3].map(|()| takeover())),
        "the lease plus 2 s",
        5.0,
    );
    for workers in 1..=3 {
        alone(
            &format!("steps that append to a file, {workers} worker(s) on this one machine"),
            "/s",
            throughput(workers),
        );
    }
}

fn step_cost() {
    let postgres = Postgres::start();
    let step = |endpoint: Endpoint, is_shared| {
        let mut scene = stage();
        scene.write("note", "hello");
        scene.set_env("MOORLINE_STORE", if is_shared { postgres.url() } else { String::new() });
        time(&mut spawn(&scene, &binary("moorline"), &endpoint));
        endpoint.step(STEPS)
    };
    let repeating = |tool, arguments: Value| {
        Endpoint::start(move |step| (step < STEPS).then(|| (tool, arguments.clone())))
    };
    let stored = || {
        let sums = "SELECT count(*), pg_total_relation_size('moorline_journal') + pg_total_relation_size('moorline_blobs') \
                    FROM (SELECT FROM moorline_journal UNION ALL SELECT FROM moorline_blobs) AS stored";
        postgres
            .sql(sums)
            .split('|')
            .map(|number| number.parse::<f64>().unwrap())
            .collect::<Vec<_>>()
    };
    let loops: [(&str, &dyn Fn() -> Endpoint); 3] = [
        ("reads a file", &|| repeating("read", json!({"path": "note"}))),
        ("runs a command that changes nothing", &|| repeating("shell", json!({"command": "true"}))),
        ("writes 1 KiB", &|| writer(STEPS)),
    ];
    for (work, endpoint) in loops {
        let [shared, local] =
            in_turns(3, [&mut || step(endpoint(), true), &mut || step(endpoint(), false)]);
        row(&format!("a step that {work}, on PostgreSQL"), "ms", shared, "the file store", local);
        let before = stored();
        step(endpoint(), true);
        for ((after, before), unit) in stored().into_iter().zip(before).zip(["rows", "bytes"]) {
            alone("what it stores", unit, (after - before) / STEPS as f64);
        }
    }
}

/// From the kill until the other worker asks the model.
fn takeover() -> f64 {
    let cluster = Cluster::start(Scene::new([Reply::stall(), Reply::text("done")]), "3s");
    let first = cluster.worker("first");
    cluster.submit("go");
    cluster.scene.fake.received(1).blocking();
    let _second = cluster.worker("second");
    first.kill();
    let killed = Instant::now();
    cluster.scene.fake.received(2).blocking();
    killed.elapsed().as_secs_f64()
}

fn throughput(workers: usize) -> f64 {
    let append = Reply::tool_call("shell", json!({"command": "echo line >> lines"}));
    let cluster = Cluster::start(
        Scene::new(steps(vec![append; 10].into_iter().chain([Reply::text("done")]))),
        "15s",
    );
    let tasks = [(); TASKS].map(|()| cluster.submit("go"));
    let _workers: Vec<_> =
        (0..workers).map(|number| cluster.worker(&format!("w{number}"))).collect();
    cluster.scene.fake.received(1).blocking();
    let started = Instant::now();
    cluster.scene.fake.received(TASKS * 11).blocking();
    let rate = (TASKS * 10) as f64 / started.elapsed().as_secs_f64();
    for task in &tasks {
        cluster.outcome(task).has(json!({"state": "succeeded"}));
    }
    rate
}
