//! The conformance suite, on the real agents.

use std::sync::Arc;

use moorline_backend::{
    Action, AgentBackend, EventKind, History, Image, SessionSpec, UserMessage, async_trait,
    conformance::{self, ControlHarness, Harness, Move, Scenario},
};
use moorline_backend_http::{Endpoint, HttpBackend, Provider};
use moorline_backend_mock::{MockBackend, event};
use moorline_backend_subprocess::{Acp, Claude, Codex, Gemini, SubprocessBackend};
use moorline_e2e::scene::{KEY, Scene};
use moorline_fake_provider::{ApiError, Reply, Script};
use moorline_workspace::{SessionOptions, WorkspaceHandle, WorkspaceOptions};
use serde_json::json;

use super::{Agent, PATH, scene};

struct Real(Agent, Scene);

#[async_trait]
impl Harness for Real {
    async fn arrange(&mut self, scenario: Scenario) -> (Arc<dyn AgentBackend>, SessionSpec) {
        let Self(agent, scene) = self;
        let script = Script::new();
        scene.fake.set_script(match scenario {
            Scenario::Answers(texts) => {
                texts.iter().copied().map(Reply::text).fold(script, Script::reply)
            }
            Scenario::CallThenAnswer(text) => {
                script.reply(agent.shell("echo hi")).reply(Reply::text(text))
            }
            Scenario::Fails => script.default_reply(Reply::error(ApiError::status(400))),
            Scenario::Stalls => script.default_reply(Reply::stall()),
        });
        set_up(*agent, scene)
    }
}

pub(super) fn set_up(agent: Agent, scene: &Scene) -> (Arc<dyn AgentBackend>, SessionSpec) {
    let spec = SessionSpec::new("session", scene.workspace()).with_model(agent.model());
    let backend = match agent {
        Agent::Claude => SubprocessBackend::new(Claude),
        Agent::Codex => SubprocessBackend::new(Codex),
        Agent::Gemini => SubprocessBackend::new(Gemini),
        Agent::Acp | Agent::Opencode | Agent::ClaudeAcp => SubprocessBackend::new(Acp)
            .with_command(["sh", "-c", &format!("exec {}", agent.command())]),
        Agent::Http => {
            let workspace =
                WorkspaceHandle::open(WorkspaceOptions::new(scene.workspace())).unwrap();
            let tools =
                workspace.create_session(SessionOptions::new("session")).unwrap().tool_provider();
            let endpoint = Endpoint::new(Provider::Chat, &scene.fake.url()).unwrap();
            return (Arc::new(HttpBackend::new(endpoint)), spec.with_tools(tools));
        }
    };
    let environment = [
        ("PATH", PATH.clone()),
        ("HOME", scene.path("home").into()),
        ("TMPDIR", scene.path("tmp").into()),
    ];
    (
        Arc::new(
            backend.with_environment(environment).with_base_url(scene.fake.url()).with_api_key(KEY),
        ),
        spec,
    )
}

struct Controlled {
    agent: Agent,
    scene: Scene,
    earlier_requests: usize,
}

#[async_trait]
impl ControlHarness for Controlled {
    async fn arrange(&mut self, moves: &[Move]) -> (Arc<dyn AgentBackend>, SessionSpec) {
        self.earlier_requests = self.scene.fake.model_requests().len();
        for step in moves {
            self.scene.fake.push(match step {
                Move::Run(command) => self.agent.shell(command),
                Move::CallAdded(name, arguments) => self.agent.call_added(name, arguments.clone()),
                Move::Ask(question) => self.agent.ask(question),
                Move::Answer(text) => Reply::text(*text),
            });
        }
        set_up(self.agent, &self.scene)
    }

    fn model_heard(&self, words: &str) -> Option<bool> {
        let requests = self.scene.fake.model_requests();
        Some(
            requests[self.earlier_requests..]
                .iter()
                .any(|it| it.json().to_string().contains(words)),
        )
    }
}

#[tokio::main(flavor = "current_thread")]
pub(super) async fn the_host_has_its_say(agent: Agent) {
    let mut harness = Controlled { agent, scene: scene([]), earlier_requests: 0 };
    conformance::run_control(&mut harness).await.unwrap();
    // The suite cannot ask this of every backend, since a mock runs no commands.
    assert!(
        harness.scene.workspace().join("yes").exists(),
        "the call that was let pass did not run"
    );
}

#[tokio::main(flavor = "current_thread")]
pub(super) async fn conforms(agent: Agent) {
    conformance::run(&mut Real(agent, scene([]))).await.unwrap();
}

#[tokio::main(flavor = "current_thread")]
pub(super) async fn a_refused_picture_is_not_sent_again(agent: Agent) {
    const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
    let scene = scene([]);
    let (backend, spec) = set_up(agent, &scene);
    let with_picture = UserMessage::new("look").with_image(Image::new("image/png", PNG));
    let mut history = History::new();
    for message in [UserMessage::new("first words"), with_picture, "next".into(), "last".into()] {
        let is_refused = !message.images.is_empty();
        let refusal = Reply::error(ApiError::status(400).message("This model takes no pictures"));
        let reply = if is_refused { refusal } else { Reply::text("done") };
        scene.fake.set_script(Script::new().default_reply(reply));
        let spec = spec.clone().with_history(history.clone()).with_prompt(message);
        let mut session = backend.start(spec).await.unwrap();
        while let Some(event) = session.next_event().await.unwrap() {
            history.push(event.kind);
        }
        let Some(EventKind::Result(result)) = history.events().last() else {
            panic!("{history:?}")
        };
        assert_eq!(result.is_error, is_refused, "{result:?}");
        let sent =
            String::from_utf8_lossy(scene.fake.requests().pop().unwrap().body()).into_owned();
        assert_eq!((sent.contains("iVBORw0K"), sent.contains("first words")), (is_refused, true));
    }
}

#[tokio::test]
async fn the_mock_follows_a_workspaces_rules_and_hooks() {
    let scene = Scene::new([]);
    let hook =
        json!({"matcher": "shell", "command": ["sh", "-c", "grep -q by-hook && exit 2; true"]});
    scene.write("../config/hooks.json", json!({"schema": 1, "hooks": [hook]}).to_string());
    let options = WorkspaceOptions::new(scene.workspace()).config_dir(scene.path("config"));
    let workspace = WorkspaceHandle::open(options).unwrap();
    let rules = moorline_policy::Rules::new().deny("Bash(by-rule *)".parse().unwrap());
    let session =
        workspace.create_session(SessionOptions::new("s").for_agent(false).add_rules(rules));
    let calls = ["env by-rule now", "by-hook", "fine"].into_iter().flat_map(|command| {
        let call = event::tool_use_doing(command, "Bash", json!({}), Action::run(command));
        [
            call,
            event::reply_complete(),
            event::tool_started(command),
            event::tool_result(command, ""),
        ]
    });
    let mock = MockBackend::with_scripts([moorline_backend_mock::Script::turn(calls)]);
    let spec = SessionSpec::new("s", scene.workspace()).with_prompt("go");
    let mut agent = mock.start(spec.with_guard(session.unwrap().guard().unwrap())).await.unwrap();
    let mut denials = Vec::new();
    while let Some(event) = agent.next_event().await.unwrap() {
        if let EventKind::ToolResult { output, .. } = event.kind {
            denials.push(output.denied);
        }
    }
    assert_eq!(denials, [true, true, false]);
}
