//! A later turn of an agent CLI's conversation, beside the same agent driven directly.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Stdio},
    sync::{Arc, Mutex},
    time::Instant,
};

use moorline_e2e::{
    peers,
    scene::{Json, KEY, Scene},
    served::{Served, say},
};
use moorline_fake_provider::{FakeProvider, Reply, Request};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::measure::{in_turns, median, ms, row};

const TURNS: usize = 24;
const AGENTS: [(&str, &str); 3] =
    [("claude", "claude-sonnet-4-5"), ("codex", "gpt-5.5"), ("gemini", "gemini-2.5-flash")];

/// The median time from one request to the next, while `converse` makes one a turn.
fn time_turns(converse: impl Fn(&Scene)) -> f64 {
    let times = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&times);
    let answer = move |_: &Request| {
        let mut times = noted.lock().unwrap();
        times.push(Instant::now());
        Reply::text(format!("answer {}", times.len()))
    };
    let mut scene = Scene::with(FakeProvider::builder().handler(answer).start().unwrap());
    scene.set_env("PATH", peers::path_with_agents());
    converse(&scene);
    let times = times.lock().unwrap();
    assert_eq!(times.len(), TURNS, "the agent did not make one request a turn");
    median(times.windows(2).map(|pair| ms(pair[1] - pair[0])))
}

fn in_one_task(scene: &Scene, flags: &[&str]) {
    let spawn = ["spawn", "go", "--resumable", "--base-url", &scene.fake.url()];
    let task = scene.json(&[&spawn, flags].concat(), 0).text("task");
    for turn in 1..TURNS {
        scene.json(&["send", &task, &format!("question {turn}")], 0);
    }
    scene.json(&["wait", &task], 0);
}

fn in_a_served_context(scene: &Scene, flags: &[&str]) {
    let server = Served::start(scene, flags);
    for turn in 0..TURNS {
        server.result("message/send", say("talk", &format!("question {turn}")));
    }
    server.process.signal(Signal::TERM);
    server.process.finish();
}

struct Direct {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Direct {
    fn start(scene: &Scene, words: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = scene.command("env");
        command.args(words.split(' ')).envs(variables.iter().copied());
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = piped.spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// Sends a line, and returns the first that comes with `value` under `key`.
    fn exchange(&mut self, line: Value, key: &str, value: Value) -> Value {
        let line = format!("{line}\n");
        self.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        let mut lines =
            self.lines.by_ref().map(|line| serde_json::from_str::<Value>(&line.unwrap()));
        lines.find_map(|line| line.ok().filter(|line| line[key] == value)).unwrap()
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let request = json!({"jsonrpc": "2.0", "id": method, "method": method, "params": params});
        self.exchange(request, "id", method.into())["result"].take()
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        // This closes its input first.
        self.child.wait().unwrap();
    }
}

fn claude(scene: &Scene, model: &str) {
    let url = scene.fake.url();
    let words = format!(
        "claude -p --verbose --output-format=stream-json --input-format=stream-json --model={model}"
    );
    let variables = [
        ("ANTHROPIC_BASE_URL", &*url),
        ("ANTHROPIC_API_KEY", KEY),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ];
    let mut agent = Direct::start(scene, &words, &variables);
    for turn in 0..TURNS {
        let message = json!({"role": "user", "content": format!("question {turn}")});
        agent.exchange(json!({"type": "user", "message": message}), "type", "result".into());
    }
}

fn codex(scene: &Scene, model: &str) {
    let config = format!(
        "model = '{model}'\nmodel_provider = 'fake'\ncheck_for_update_on_startup = false\n\
         features = {{plugins = false, apps = false}}\nanalytics.enabled = false\n\
         model_providers.fake = {{name = 'fake', base_url = '{}/v1', env_key = 'MOORLINE_API_KEY'}}",
        scene.fake.url()
    );
    scene.write("../home/.codex/config.toml", config);
    let mut agent = Direct::start(scene, "codex app-server", &[]);
    agent.call("initialize", json!({"clientInfo": {"name": "bench", "version": "1"}}));
    let thread = agent.call("thread/start", json!({}))["thread"]["id"].take();
    for turn in 0..TURNS {
        let params = json!({"threadId": thread, "input": [{"type": "text", "text": format!("question {turn}")}]});
        let request = json!({"id": turn, "method": "turn/start", "params": params});
        agent.exchange(request, "method", "turn/completed".into());
    }
}

fn gemini(scene: &Scene, model: &str) {
    let settings = json!({
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": false},
        "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
    });
    scene.write("../home/.gemini/settings.json", settings.to_string());
    let url = scene.fake.url();
    let variables = [
        ("GOOGLE_GEMINI_BASE_URL", &*url),
        ("GEMINI_API_KEY", KEY),
        ("GEMINI_CLI_TRUST_WORKSPACE", "true"),
        ("GEMINI_CLI_NO_RELAUNCH", "true"),
    ];
    let mut agent = Direct::start(scene, &format!("gemini --acp --model={model}"), &variables);
    agent.call("initialize", json!({"protocolVersion": 1, "clientCapabilities": {}}));
    let session = agent.call("session/new", json!({"cwd": scene.workspace(), "mcpServers": []}));
    for turn in 0..TURNS {
        let prompt = json!([{"type": "text", "text": format!("question {turn}")}]);
        agent.call("session/prompt", json!({"sessionId": session["sessionId"], "prompt": prompt}));
    }
}

pub(crate) fn run() {
    for ((name, model), directly) in AGENTS.into_iter().zip([claude, codex, gemini]) {
        let flags = ["--backend", name, "--model", model];
        let [task, served, direct] = in_turns(
            3,
            [
                &mut || time_turns(|scene| in_one_task(scene, &flags)),
                &mut || time_turns(|scene| in_a_served_context(scene, &flags)),
                &mut || time_turns(|scene| directly(scene, model)),
            ],
        );
        row(&format!("a later turn of a task, on {name}"), "ms", task, "directly", direct);
        row("of a served context", "ms", served, "directly", direct);
    }
}
