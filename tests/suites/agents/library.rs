//! The conformance suite, on the real agents.

use std::sync::Arc;

use moorline_backend::{
    AgentBackend, EventKind, History, Image, SessionSpec, UserMessage, async_trait,
    conformance::{self, Harness, Scenario},
};
use moorline_backend_http::{Endpoint, HttpBackend, Provider};
use moorline_backend_subprocess::{Acp, Claude, Codex, Gemini, SubprocessBackend};
use moorline_e2e::scene::{KEY, Scene};
use moorline_fake_provider::{ApiError, Reply, Script};
use moorline_workspace::{SessionOptions, WorkspaceHandle, WorkspaceOptions};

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
