//! What a user and a model do. Every effect appends its name to `log`, so one that runs twice shows.

use std::{
    io::{BufRead, BufReader},
    process::Command,
};

use moorline_e2e::scene::{Json, Run, Scene};
use moorline_fake_provider::{ApiError, FakeProvider, Reply, Request, Role, ToolCall};
use serde_json::json;

use super::faults::{self, Fault};
use crate::cli::{call, shell, write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Act {
    Spawn,
    Send,
    /// Drives until a call waits for approval, and is killed there.
    Park,
    Approve,
    Wait,
}

pub(super) struct Scenario {
    pub(super) name: &'static str,
    pub(super) acts: &'static [Act],
    pub(super) effects: &'static [&'static str],
    /// A type of record that shows that the scenario did what it is named for.
    pub(super) evidence: &'static str,
    pub(super) flags: &'static [&'static str],
    pub(super) model: fn(&Request) -> Reply,
    pub(super) sabotage: Option<&'static str>,
}

fn effect(name: &str) -> ToolCall {
    shell(format!("echo {name} >> log"))
}

fn done() -> Reply {
    Reply::chunks(["all ", "done"])
}

pub(super) const TOOLS: Scenario = Scenario {
    name: "tools",
    acts: &[Act::Spawn, Act::Wait],
    effects: &["a", "b", "c"],
    evidence: "reasoning",
    flags: &[],
    model: |request| match request.conversation().step() {
        1 => Reply::tool_calls([
            effect("a"),
            ToolCall::new("read", json!({"path": "log"})),
            effect("b"),
        ])
        .with_reasoning("Begin."),
        2 => Reply::tool_calls([write("file", "text"), effect("c")]),
        _ => done(),
    },
    sabotage: None,
};

const MESSAGES: Scenario = Scenario {
    name: "messages",
    acts: &[Act::Spawn, Act::Send, Act::Wait],
    effects: &["prompt"],
    evidence: "turn_ended",
    model: |request| match request.conversation().step() {
        1 => call(effect(request.conversation().user_text())),
        _ => done(),
    },
    ..TOOLS
};

pub(super) const CHILDREN: Scenario = Scenario {
    name: "children",
    effects: &["child", "prompt"],
    evidence: "tool_result",
    model: |request| match (request.conversation().user_text(), request.conversation().step()) {
        ("prompt", 1) => Reply::tool_calls([
            ToolCall::new("spawn", json!({"prompt": "child"})),
            effect("prompt"),
        ]),
        ("child", 1) => call(effect("child")),
        _ => done(),
    },
    ..TOOLS
};

const APPROVALS: Scenario = Scenario {
    name: "approvals",
    acts: &[Act::Spawn, Act::Park, Act::Approve, Act::Wait],
    effects: &["a"],
    evidence: "approval",
    flags: &["--approve", "prompt"],
    model: |request| {
        if request.conversation().step() == 1 {
            call(effect("a").with_id("call_a"))
        } else {
            done()
        }
    },
    ..TOOLS
};

const COMPACTION: Scenario = Scenario {
    name: "compaction",
    evidence: "compaction",
    model: |request| {
        let body = String::from_utf8_lossy(request.body());
        let (made, left): (Vec<&str>, Vec<&str>) =
            TOOLS.effects.iter().partition(|name| body.contains(&format!("echo {name} ")));
        if request.conversation().tools.is_empty() {
            Reply::text(made.iter().fold("SUMMARY: ".to_owned(), |summary, name| {
                summary + &format!("echo {name} was asked for. ")
            }))
        } else if made.len() == 2 && !body.contains("SUMMARY") {
            Reply::error(ApiError::context_overflow())
        } else {
            left.first().map_or_else(done, |name| {
                call(effect(name)).with_text("Working on it. ".repeat(20))
            })
        }
    },
    ..TOOLS
};

const CHECKS: Scenario = Scenario {
    name: "checks",
    effects: &["answer-1"],
    evidence: "checked",
    // A mending call that a kill cuts off costs an attempt.
    flags: &["--check", "test -e mended", "--attempts", "100"],
    model: |request| {
        let seen = request.conversation();
        let attempt = seen.messages.iter().filter(|message| message.role == Role::User).count();
        let answer = effect(&format!("answer-{attempt}"));
        match (attempt, seen.step()) {
            (1, 1) => call(answer),
            (_, 1) => Reply::tool_calls([answer, write("mended", "yes")]),
            _ => done(),
        }
    },
    ..TOOLS
};

const FAIL_OVER: Scenario = Scenario {
    name: "fail-over",
    effects: &["first", "second"],
    evidence: "agent_chosen",
    flags: &["--fallback", "spare"],
    model: |request| {
        let name = if request.conversation().model == "spare-model" { "second" } else { "first" };
        let has_asked = String::from_utf8_lossy(request.body()).contains(&format!("echo {name} "));
        match (name, has_asked) {
            (_, false) => call(effect(name)),
            ("first", true) => Reply::error(ApiError::quota()),
            (_, true) => done(),
        }
    },
    ..TOOLS
};

pub(super) const ALL: &[Scenario] =
    &[TOOLS, MESSAGES, CHILDREN, APPROVALS, COMPACTION, CHECKS, FAIL_OVER];

/// What the workspace's one file holds at the start.
pub(super) const ORIGINAL: &str = "the user's own";

/// One run of a scenario, and what the user has been told so far.
pub(super) struct Play<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) scene: Scene,
    task: Option<String>,
    /// The id and the text of each.
    pub(super) accepted_messages: Vec<(String, String)>,
    pub(super) has_lost_power: bool,
    sends: usize,
}

impl<'a> Play<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        let mut scene = Scene::with(
            FakeProvider::builder().handler(scenario.model).expect_no_refusals().start().unwrap(),
        );
        scene.set_env("MOORLINE_FAIL", scenario.sabotage.unwrap_or_default());
        scene.write("file", ORIGINAL);
        scene.write("../config/config.toml", "agents.spare.model = 'spare-model'");
        Self {
            scenario,
            scene,
            task: None,
            accepted_messages: Vec::new(),
            has_lost_power: false,
            sends: 0,
        }
    }

    pub(super) fn task(&self) -> &str {
        self.task.as_ref().unwrap()
    }

    /// Performs an act, perhaps again after a fault, and requires it to work.
    pub(super) fn perform(&mut self, act: Act) {
        // A power loss may take a request that was shown just before its sync. The user is then asked again.
        let stored =
            |file| std::fs::read_to_string(self.scene.task_folder(self.task()).join(file)).unwrap();
        if act == Act::Approve
            && !stored("events.jsonl").contains("approval_request")
            && !stored("inbox.jsonl").contains("approval")
        {
            self.perform(Act::Park);
        }
        let run = self.run(act, |_, _| ());
        let is_parked = act == Act::Park && run.code.is_none();
        let was_approved = act == Act::Approve && run.stderr.contains("no call call_a waiting");
        assert!(run.code == Some(0) || is_parked || was_approved, "{act:?}: {run:#?}");
    }

    /// Performs an act with a fault at its Nth point. False if it has fewer.
    pub(super) fn strike(&mut self, act: Act, fault: Fault, point: usize) -> bool {
        let run = self.run(act, |scene, command| fault.arm(scene, command, point));
        // The store may lose its power just after any act, too.
        if fault == Fault::PowerLoss {
            faults::drop_unsynced(&self.scene);
            self.has_lost_power = true;
            let sabotage = self.scenario.sabotage.unwrap_or_default();
            self.scene.set_env("MOORLINE_FAIL", format!("{sabotage};boot=return(later)"));
        }
        assert!(matches!(run.code, None | Some(0 | 1)), "{run:#?}");
        assert!(
            !run.stdout.contains(r#""state":"failed""#),
            "a fault must not end the task: {run:#?}"
        );
        faults::has_struck(&self.scene)
    }

    fn run(&mut self, act: Act, arm: impl FnOnce(&Scene, &mut Command)) -> Run {
        let scene = &self.scene;
        let mut command = match act {
            Act::Spawn => scene.spawn("prompt", &[self.scenario.flags, &["--resumable"]].concat()),
            // A user who got no answer cannot know whether it arrived, so the next try has other words.
            Act::Send => scene.moorline(&["send", self.task(), &format!("message-{}", self.sends)]),
            Act::Park => scene.moorline(&["wait", self.task()]),
            Act::Approve => scene.moorline(&["approve", self.task(), "call_a"]),
            Act::Wait => scene.moorline(&["wait", self.task(), "--timeout", "2m"]),
        };
        if act == Act::Park {
            arm(scene, &mut command);
            return self.park(&command);
        }
        arm(scene, command.arg("--json"));
        let run = scene.finish(&mut command);
        let answer = serde_json::from_str::<serde_json::Value>(&run.stdout)
            .ok()
            .filter(|_| run.code == Some(0));
        match (act, answer) {
            (Act::Spawn, Some(answer)) => self.task = Some(answer.text("task")),
            (Act::Send, Some(answer)) => self
                .accepted_messages
                .push((answer.text("message"), format!("message-{}", self.sends))),
            _ => {}
        }
        self.sends += usize::from(act == Act::Send);
        run
    }

    /// The command says how to answer only once the request is stored.
    fn park(&self, wait: &Command) -> Run {
        let mut merged = self.scene.command("sh");
        merged.args(["-c", "exec \"$@\" 2>&1", "sh"]).arg(wait.get_program()).args(wait.get_args());
        merged.envs(wait.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (running, output) = self.scene.start_piped(&mut merged);
        if BufReader::new(output).lines().any(|line| line.unwrap().contains("moorline approve")) {
            running.signal(rustix::process::Signal::KILL);
        }
        running.finish()
    }
}
