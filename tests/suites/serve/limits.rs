//! Who is let in, how much, and what is counted.

use std::{io::Read, net::TcpStream, time::Duration};

use moorline_e2e::{
    scene::{Scene, steps},
    served::{Response, Served, reply_text, say},
};
use moorline_fake_provider::{ApiError, Reply, Usage};

use super::{parrot, without_waiting};
use crate::cli::{call, write};

#[test]
fn a_foreign_host_or_origin_is_forbidden() {
    let scene = parrot();
    let server = Served::start(&scene, &["--host-name", "runtime"]);
    for route in ["POST /a2a", "POST /mcp", "GET /agent-card", "GET /metrics"] {
        for header in [
            "Host: evil.test",
            "Host: localhost.evil.test:80",
            "Origin: http://evil.test",
            "Origin: null",
        ] {
            assert_eq!(server.request(route, &[header], "{}").status, 403, "{route} {header}");
        }
    }
    for header in ["Host: runtime:8000", "Host: [::1]:1", "Origin: http://localhost:3000"] {
        assert_eq!(server.request("GET /healthz", &[header], "").status, 200, "{header}");
    }
}

#[test]
fn a_token_guards_all_but_the_card_and_the_health_check() {
    let mut scene = parrot();
    // Refused before anything is bound.
    scene.run(&["serve", "--listen", "0.0.0.0:0"]).complained(2, "MOORLINE_SERVE_TOKEN");
    scene.set_env("MOORLINE_SERVE_TOKEN", "open-sesame");
    let server = Served::start(&scene, &[]);
    for (route, bare) in [
        ("POST /a2a", 401),
        ("POST /mcp", 401),
        ("GET /metrics", 401),
        ("GET /agent-card", 200),
        ("GET /healthz", 200),
    ] {
        assert_eq!(server.request(route, &[], "").status, bare, "{route}");
        assert_eq!(
            server.request(route, &["Authorization: Bearer open-sesam"], "").status,
            bare,
            "{route}"
        );
        assert_ne!(
            server.request(route, &["Authorization: bearer open-sesame"], "").status,
            401,
            "{route}"
        );
    }
}

#[test]
fn too_much_is_refused_at_once_and_a_slow_client_holds_nobody_up() {
    let scene = parrot();
    let server = Served::start(&scene, &["--max-tasks", "1", "--max-queue", "1"]);
    let _slow = server.open("POST /a2a", &["Content-Length: 100"], "{");
    for route in ["POST /a2a", "POST /mcp"] {
        assert_eq!(server.request(route, &["Content-Length: 17000000"], "").status, 413);
    }
    server.result("message/send", without_waiting(say("a", "hold")));
    scene.fake.gate("hold").reached(1).blocking();
    server.result("message/send", without_waiting(say("b", "queued")));
    let refusal = Response::from(server.begin("message/send", say("c", "one too many")));
    assert!(
        refusal.status == 429
            && refusal.head.contains("retry-after")
            && refusal.text().contains("2 tasks")
    );
    assert_eq!(scene.fake.model_requests().len(), 1);
    scene.fake.gate("hold").open();
    assert_eq!(reply_text(&server.result("message/send", say("b", "queued"))), "heard: queued");
}

#[test]
fn connections_are_limited_in_number_and_in_silence() {
    let scene = parrot();
    let server = Served::start(&scene, &["--max-connections", "1"]);
    let held = server.begin("message/send", say("a", "hold"));
    scene.fake.gate("hold").reached(1).blocking();
    // Larger than a socket's buffers, so it can be sent only if the server reads it.
    let refusal = Response::from(server.begin("message/send", say("c", &"x".repeat(8 << 20))));
    assert!(refusal.status == 503 && refusal.text().contains("too many open connections"));
    scene.fake.gate("hold").open();
    assert_eq!(Response::from(held).status, 200);

    let server = Served::start(&scene, &["--idle-timeout", "1s"]);
    scene.fake.gate("hold").close();
    let working = server.begin("message/send", say("b", "hold"));
    scene.fake.gate("hold").reached(2).blocking();
    let mut silent = TcpStream::connect(&server.address).unwrap();
    silent.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
    // A request that waits for its task has been silent for longer, and is not idle.
    scene.fake.gate("hold").open();
    assert_eq!(Response::from(working).status, 200);
}

#[test]
fn metrics_start_at_zero_and_count_the_work() {
    let scene = Scene::new(steps([]));
    let server = Served::start(&scene, &[]);
    let metrics = || server.request("GET /metrics", &[], "").text();
    assert!(metrics().contains("moorline_tasks_total{state=\"failed\"} 0\n"));
    scene.fake.push(Reply::error(ApiError::rate_limit().retry_after(Duration::ZERO)));
    scene.fake.push(call(write("a", "1")).with_usage(Usage::new(10, 1)));
    scene.fake.push(Reply::text("done").with_usage(Usage::new(20, 2)));
    server.result("message/send", say("c", "go"));

    let counted = metrics();
    for line in [
        "tasks_total{state=\"succeeded\"} 1",
        "turns_total{outcome=\"answered\"} 1",
        "tokens_total{kind=\"input\"} 30",
        "provider_retries_total 1",
    ] {
        assert!(counted.contains(&format!("moorline_{line}\n")), "no {line} in {counted}");
    }
    assert!(
        counted.lines().any(|line| line.contains("tool_calls") && line.ends_with(" 1")),
        "{counted}"
    );
}

#[test]
fn out_of_descriptors_a_message_is_either_accepted_or_never_stored() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let scene = parrot();
    let server = Served::start(&scene, &["--max-tasks", "1"]);
    server.result("message/send", without_waiting(say("busy", "hold")));
    scene.fake.gate("hold").reached(1).blocking();
    let pid = server.process.id();
    let open = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
    let mut accepted = vec!["hold".to_owned()];
    let mut refused = 0;
    // Each limit lets a send get one descriptor further.
    for spare in (1..=8).flat_map(|spare| [spare; 3]) {
        let limit = Rlimit { current: Some(open + spare), maximum: Some(open + 8) };
        prlimit(Pid::from_raw(pid as i32), Resource::Nofile, limit).unwrap();
        let text = format!("message {}", accepted.len() + refused);
        match server.call("message/send", without_waiting(say(&text, &text)))["result"] {
            serde_json::Value::Null => refused += 1,
            _ => accepted.insert(0, text),
        }
    }
    drop(server);
    let listed = scene.json(&["list"], 0)["tasks"].take();
    let stored: Vec<_> =
        listed.as_array().unwrap().iter().map(|task| task["prompt"].as_str().unwrap()).collect();
    assert_eq!(stored, accepted);
    assert!(refused > 0 && accepted.len() > 1, "{refused} refused, {accepted:?}");
}
