//! Real output is what `moorline schema` and `moorline-protocol` say, and has every key that the release had.

use std::{any::type_name, collections::BTreeSet};

use moorline_e2e::{
    scene::{Json, Scene, json_lines},
    served::Served,
};
use moorline_fake_provider::{ApiError, Reply, Script, When};
use moorline_protocol as protocol;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{call, shell};

struct Checker {
    scene: Scene,
    schema: Value,
}

impl Checker {
    fn new() -> Self {
        let told = |words: &str| When::new().user_contains(words);
        let script = Script::new()
            .rule(told("edit").step(1), call(shell("echo new > file")).with_reasoning("Hm."))
            .rule(told("no key"), Reply::error(ApiError::auth()))
            .rule(told("stall"), Reply::stall())
            .default_reply(Reply::chunks(["all ", "done"]));
        let mut scene = Scene::new(script);
        scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
        let schema = serde_json::from_str(&scene.run(&["schema"]).exited(0).stdout).unwrap();
        Self { scene, schema }
    }

    fn passes(&self, name: &str, object: &Value) -> Result<(), String> {
        let only = json!({"$ref": format!("#/$defs/{name}"), "$defs": self.schema["$defs"]});
        jsonschema::validate(&only, object).map_err(|error| format!("{error} in {object}"))
    }

    /// `released` are the keys that scripts rely on.
    #[track_caller]
    fn check<T: Serialize + DeserializeOwned>(&self, object: Value, released: &str) -> Value {
        let name = type_name::<T>().rsplit("::").next().unwrap();
        self.passes(name, &object).unwrap();
        assert!(self.passes(name, &json!({"task": 1})).is_err(), "{name} takes anything");
        let typed: T = serde_json::from_value(object.clone()).unwrap();
        assert_eq!(json!(typed), object, "{name} does not have all that is printed");
        for key in released.split_whitespace() {
            assert!(object.pointer(&format!("/{key}")).is_some(), "no {key} in {object}");
        }
        object
    }

    #[track_caller]
    fn run<T: Serialize + DeserializeOwned>(
        &self,
        words: &[&str],
        code: i32,
        released: &str,
    ) -> Value {
        self.check::<T>(self.scene.json(words, code), released)
    }
}

#[test]
fn the_life_of_a_task() {
    let c = Checker::new();
    let spawn = ["spawn", "edit", "--resumable", "--approve", "prompt"];
    let task = &*c.run::<protocol::Spawned>(&spawn, 0, "task state next notices").text("task");
    let message = c
        .run::<protocol::Sent>(&["send", task, "more"], 0, "task message state next")
        .text("message");
    c.run::<protocol::Inbox>(
        &["inbox", task],
        0,
        "task state messages/0/message messages/0/text messages/0/steer messages/0/state",
    );
    c.run::<protocol::Unfinished>(
        &["wait", task, "--timeout", "0s"],
        3,
        "task code timed_out state next",
    );

    let driver = c.scene.start(&mut c.scene.moorline(&["wait", task, "--json"]));
    let (_watcher, journal) =
        c.scene.start_piped(&mut c.scene.moorline(&["watch", task, "--json"]));
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(journal));
    assert!(lines.any(|line| line.unwrap().contains("approval_request")));
    let shown = "task state prompt workspace parent continues children model turns tool_calls usage cost_usd \
                 pending_approvals cancel_requested transcript";
    let call = c.run::<protocol::TaskDetails>(&["show", task], 0, shown)["pending_approvals"][0]
        .text("id");
    c.run::<protocol::Answered>(&["approve", task, &call], 0, "task call state next");
    let settled = "task state result usage notices ended_ms";
    c.check::<protocol::Settled>(driver.finish().object(0), settled);
    c.run::<protocol::Waited>(
        &["wait", task, "--message", &message],
        0,
        &format!("{settled} message"),
    );
    c.run::<protocol::Settled>(&["cancel", task], 0, settled);
    c.run::<protocol::Inbox>(&["inbox", task], 0, "messages/0/result messages/0/usage");
    c.run::<protocol::TaskDetails>(&["show", task], 0, &format!("{shown} result ended_ms"));
    c.run::<protocol::TaskList>(
        &["list"],
        0,
        "after notices tasks/0/task tasks/0/state tasks/0/prompt tasks/0/parent tasks/0/created_ms",
    );

    let mut types = BTreeSet::new();
    for record in json_lines(&c.scene.run(&["watch", task, "--json"]).stdout) {
        types.insert(c.check::<protocol::JournalRecord>(record, "seq type at_ms crc").text("type"));
    }
    assert!(types.len() >= 15, "{types:?}");
}

#[test]
fn a_later_releases_record_passes_only_if_it_may_be_skipped() {
    let c = Checker::new();
    for skippable in [true, false] {
        let record = json!({"seq": 1, "type": "weather", "skippable": skippable, "crc": "0"});
        assert_eq!(c.passes("JournalRecord", &record).is_ok(), skippable);
    }
}

#[test]
fn pauses_and_refusals() {
    let c = Checker::new();
    let task = &*c
        .run::<protocol::Paused>(&["spawn", "no key"], 1, "task state error code next")
        .text("task");
    c.run::<protocol::TaskDetails>(&["show", task], 0, "state code error usage cost_usd");
    c.run::<protocol::CancelRequested>(&["cancel", task], 0, "task state next");
    c.run::<protocol::Settled>(&["wait", task], 1, "task state error usage");
    c.run::<protocol::Removed>(&["remove", task], 0, "");
    c.run::<protocol::Failure>(&["wait", task], 1, "error code");
    c.run::<protocol::Failure>(&["wait", "--nonsense"], 2, "error code");
}

#[test]
fn changes_and_the_machine() {
    let c = Checker::new();
    c.scene.write(".gitignore", "ignored");
    c.scene.write("ignored", "");
    let task = &*c.scene.json(&["spawn", "edit"], 0).text("task");
    let file = "task files/0/path files/0/change files/0/added files/0/removed files/0/binary";
    c.run::<protocol::Diff>(&["diff", task], 0, &format!("{file} files/0/patch"));
    c.run::<protocol::Diff>(&["diff", task, "--stat"], 0, file);
    c.scene.write("file", "mine");
    c.run::<protocol::RewindRefused>(&["rewind", task], 1, "task error code conflicts/0");
    let rewound =
        "task to_turn undo dry_run paths/0/path paths/0/change git forced/0 skipped notices";
    c.run::<protocol::Rewound>(&["rewind", task, "--force"], 0, rewound);
    c.scene.write("file", "mine");
    let isolated =
        c.run::<protocol::Settled>(&["spawn", "edit", "--isolate"], 0, "folder").text("task");
    c.run::<protocol::LandRefused>(
        &["land", &isolated, "--check", "false"],
        1,
        "task error code output",
    );
    c.run::<protocol::Landed>(&["land", &isolated], 0, "task state dry_run paths/0/path notices");
    c.run::<protocol::Collected>(&["gc", "--older-than", "0s"], 0, "tasks/0 objects bytes dry_run");
    c.run::<protocol::Checkup>(
        &["doctor"],
        0,
        "backends/0/name keys/0/usable sandbox/detail store/name",
    );
    c.run::<protocol::TrustGrant>(&["trust"], 0, "workspace trusted covers");
    c.run::<protocol::Completions>(&["completions", "bash"], 0, "script");
    c.run::<protocol::ManPage>(&["man"], 0, "page");
    c.run::<protocol::ManPages>(&["man", "--into", "pages"], 0, "pages/0");
    c.run::<protocol::Demo>(&["demo"], 0, "task rewound model check_passed calls starts");

    let mut login = c.scene.moorline(&["login", "--json"]);
    let login = c.scene.finish(login.env("MOORLINE_CODEX_AUTH_URL", c.scene.fake.url())).exited(0);
    c.check::<protocol::SignedIn>(
        serde_json::from_str(&login.stdout).unwrap(),
        "provider signed_in",
    );
}

#[test]
fn the_mcp_tools_and_the_canaries() {
    let c = Checker::new();
    let server = Served::start(&c.scene, &[]);
    let tool = |name, arguments| server.tool(name, arguments)["result"]["structuredContent"].take();
    let spawn = |prompt| {
        c.check::<protocol::Spawned>(tool("spawn_task", json!({"prompt": prompt})), "task state")
            .text("task")
    };

    let task = spawn("stall");
    c.check::<protocol::Sent>(
        tool("send_message", json!({"task": task, "text": "hi"})),
        "task message state",
    );
    let timed_out = tool("wait_task", json!({"task": task, "timeout_s": 0}));
    c.check::<protocol::TimedOut>(timed_out, "task state code timed_out pending_approval");
    c.check::<protocol::Settled>(
        tool("cancel_task", json!({"task": task})),
        "task state error usage",
    );
    c.check::<protocol::Paused>(
        tool("wait_task", json!({"task": spawn("no key")})),
        "task state code error",
    );
    c.run::<protocol::Canaries>(
        &["canary", &server.url()],
        1,
        "passed canaries/0/name canaries/0/state canaries/0/detail",
    );
}

#[test]
fn what_format_1_wrote_passes_the_schema_as_a_whole() {
    let (scene, tasks) = super::formats::format_1();
    let schema = scene.json(&["schema"], 0);
    jsonschema::meta::validate(&schema).unwrap();
    let whole = jsonschema::validator_for(&schema).unwrap();
    for name in ["served", "parked", "rewound"] {
        for record in scene.journal(&tasks.text(name)) {
            assert!(whole.is_valid(&record), "{record}");
        }
    }
    assert!(!whole.is_valid(&json!({"seq": 1, "type": "nonsense", "crc": ""})));
}
