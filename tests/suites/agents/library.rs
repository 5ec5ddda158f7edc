//! The conformance suite, on the real agents.

use std::sync::Arc;

use moorline_backend::{
    AgentBackend, SessionSpec, async_trait,
    conformance::{self, Harness, Scenario},
};
use moorline_backend_subprocess::{Acp, Claude, Codex, Gemini, SubprocessBackend};
use moorline_e2e::scene::{KEY, Scene};
use moorline_fake_provider::{ApiError, Reply, Script};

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
        let backend = match agent {
            Agent::Claude => SubprocessBackend::new(Claude),
            Agent::Codex => SubprocessBackend::new(Codex),
            Agent::Gemini => SubprocessBackend::new(Gemini),
            Agent::Acp => SubprocessBackend::new(Acp).with_command(agent.command().split(' ')),
        };
        let environment = [
            ("PATH", PATH.clone()),
            ("HOME", scene.path("home").into()),
            ("TMPDIR", scene.path("tmp").into()),
        ];
        let backend =
            backend.with_environment(environment).with_base_url(scene.fake.url()).with_api_key(KEY);
        (
            Arc::new(backend),
            SessionSpec::new("session", scene.workspace()).with_model(agent.model()),
        )
    }
}

#[tokio::main(flavor = "current_thread")]
pub(super) async fn conforms(agent: Agent) {
    conformance::run(&mut Real(agent, scene([]))).await.unwrap();
}
