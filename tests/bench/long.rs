//! Long conversations, long journals and long inboxes, beside short ones.

use std::{
    fs,
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};

use moorline_e2e::{
    scene::Scene,
    served::{Served, say},
};
use moorline_fake_provider::{ApiError, FakeProvider, Reply, Request};
use serde_json::json;

use crate::measure::{alone, in_turns, memory_of, ms, row, time};

/// A round is this many messages, so that each has one that renews the conversation's cache.
const ROUND: usize = 8;
const ROUNDS: usize = 41;

/// A model whose context holds `bytes` of messages, and that otherwise gives `reply`.
fn model_with_context(bytes: usize, reply: impl Fn() -> Reply + Send + Sync + 'static) -> Scene {
    let answer = move |request: &Request| {
        let messages = request.json()["messages"].as_array().unwrap();
        // The first is the system prompt.
        let size: usize = messages[1..].iter().map(|message| message.to_string().len()).sum();
        if request.conversation().tools.is_empty() {
            Reply::text("A summary.")
        } else if size > bytes {
            Reply::error(ApiError::context_overflow())
        } else {
            reply()
        }
    };
    Scene::with(FakeProvider::builder().handler(answer).start().unwrap())
}

/// The processor time that a process has used, in ms. Linux counts it in hundredths of a second.
fn cpu_time(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() * 10.0).sum()
}

pub(crate) fn context() {
    let scene =
        model_with_context(7000, || Reply::text("That is noted, and I have nothing to add to it."));
    let (server, sent) = (Served::start(&scene, &[]), AtomicUsize::new(0));
    // Gives the time for one message, and adds the server's processor time to `cpu`.
    let talk = |context: &str, messages: usize, cpu: &mut f64| {
        let (started, used) = (Instant::now(), cpu_time(server.process.id()));
        for _ in 0..messages {
            let text = format!("Here is message number {}.", sent.fetch_add(1, Ordering::Relaxed));
            assert_eq!(
                server.result("message/send", say(context, &text))["status"]["state"],
                "completed"
            );
        }
        *cpu += (cpu_time(server.process.id()) - used) / (ROUND * ROUNDS) as f64;
        ms(started.elapsed()) / messages as f64
    };
    talk("long", 1000, &mut 0.0);
    let (mut long_cpu, mut short_cpu) = (0.0, 0.0);
    let mut short = || {
        let context = format!("short {}", sent.load(Ordering::Relaxed));
        talk(&context, 10 - ROUND / 2, &mut 0.0);
        talk(&context, ROUND, &mut short_cpu)
    };
    let [a, b] = in_turns(ROUNDS, [&mut || talk("long", ROUND, &mut long_cpu), &mut short]);
    row("a message in an A2A context of over 1,000", "ms", a, "of about 10", b);
    row("the server's processor time for it", "ms", long_cpu, "of about 10", short_cpu);
}

pub(crate) fn resume() {
    for steps in [300, 3000] {
        let step = AtomicUsize::new(0);
        let scene = model_with_context(500_000, move || {
            match step.fetch_add(1, Ordering::Relaxed) {
                number if number < steps => {
                    let write = json!({"op": "write", "path": "file", "content": format!("{number:8}").repeat(1024)});
                    Reply::tool_call("files", json!({"operations": [write]}))
                }
                number if number == steps => Reply::error(ApiError::auth()),
                _ => Reply::text("done"),
            }
        });
        let task = scene.record("go", &[]);
        scene.json(&["wait", &task], 1);
        let journal =
            fs::metadata(scene.task_folder(&task).join("events.jsonl")).unwrap().len() / 1_000_000;
        let peak = memory_of(&mut scene.moorline(&["wait", &task]));
        alone(
            &format!("peak memory of a resume at {steps} steps, with a journal of {journal} MB"),
            "MiB",
            peak,
        );
    }
}

pub(crate) fn inbox() {
    let scene = Scene::new([]);
    let [long, short] = [5000, 10].map(|messages| {
        let task = scene.record("go", &[]);
        let text = "word ".repeat(200);
        (0..messages).for_each(|_| _ = time(&mut scene.moorline(&["send", &task, &text])));
        task
    });
    let send = |task: &str| time(&mut scene.moorline(&["send", task, "one more"]));
    let [a, b] = in_turns(65, [&mut || send(&long), &mut || send(&short)]);
    row("`send` with 5,000 messages waiting", "ms", a, "with 10", b);
}
