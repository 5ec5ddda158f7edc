//! Runs the conformance suite's cases, and supplies the rules and hooks that it cannot depend on.

use std::sync::Arc;

use moorline_backend::{
    AgentBackend, SessionSpec, async_trait,
    conformance::{ControlCase, ControlHarness, Move, run_control},
};
use moorline_e2e::scene::Scene;
use moorline_fake_provider::Reply;
use moorline_policy::Rules;
use moorline_workspace::{SessionOptions, WorkspaceHandle, WorkspaceOptions};
use serde_json::json;

use super::mock;
use crate::agents::{Agent, guards::requests, library::set_up, scene};

fn guarded(scene: &Scene, rules: Rules, reason: &'static str) -> ControlCase {
    let options = WorkspaceOptions::new(scene.workspace()).config_dir(scene.path("config"));
    let session = SessionOptions::new("guard").for_agent(false).add_rules(rules);
    let session = WorkspaceHandle::open(options).unwrap().create_session(session).unwrap();
    ControlCase::Guard(session.guard().unwrap(), reason)
}

pub(super) fn rule(scene: &Scene) -> ControlCase {
    let rules = Rules::new().deny("Bash(touch no)".parse().unwrap());
    guarded(scene, rules, "Denied by the rule `Bash(touch no)`")
}

pub(super) fn hook(scene: &Scene) -> ControlCase {
    let script = "grep -q 'touch no' && echo the-hook-objects >&2 && exit 2; true";
    let hook = json!({"matcher": "shell", "command": ["sh", "-c", script]});
    scene.write("../config/hooks.json", json!({"schema": 1, "hooks": [hook]}).to_string());
    guarded(scene, Rules::new(), "the-hook-objects")
}

pub(super) fn callback(_: &Scene) -> ControlCase {
    ControlCase::Callback
}

pub(super) fn host_tool(_: &Scene) -> ControlCase {
    ControlCase::AddedTool
}

pub(super) fn approval(_: &Scene) -> ControlCase {
    ControlCase::Approval
}

pub(super) fn question(_: &Scene) -> ControlCase {
    ControlCase::Question
}

struct Real {
    agent: Agent,
    scene: Scene,
    earlier_requests: usize,
}

#[async_trait]
impl ControlHarness for Real {
    async fn arrange(&mut self, moves: &[Move]) -> (Arc<dyn AgentBackend>, SessionSpec) {
        self.earlier_requests = requests(&self.scene).len();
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

    fn model_requests(&self) -> Option<Vec<String>> {
        Some(requests(&self.scene).split_off(self.earlier_requests))
    }
}

#[tokio::main(flavor = "current_thread")]
pub(super) async fn on_agent(agent: Agent, case: fn(&Scene) -> ControlCase) {
    let mut harness = Real { agent, scene: scene([]), earlier_requests: 0 };
    let case = case(&harness.scene);
    let lets_one_pass = matches!(case, ControlCase::Guard(..) | ControlCase::Callback);
    case.run(&mut harness).await.unwrap();
    // The suite cannot ask this of every backend, since a mock runs no commands.
    assert_eq!(harness.scene.workspace().join("yes").exists(), lets_one_pass);
}

struct Mock(Scene);

#[async_trait]
impl ControlHarness for Mock {
    async fn arrange(&mut self, moves: &[Move]) -> (Arc<dyn AgentBackend>, SessionSpec) {
        (mock::making(moves), SessionSpec::new("session", self.0.workspace()))
    }

    fn model_requests(&self) -> Option<Vec<String>> {
        None
    }
}

#[tokio::main(flavor = "current_thread")]
pub(super) async fn on_mock(case: fn(&Scene) -> ControlCase) {
    let scene = Scene::new([]);
    case(&scene).run(&mut Mock(scene)).await.unwrap();
}

#[tokio::test]
async fn the_cases_also_pass_one_after_another() {
    run_control(&mut Mock(Scene::new([]))).await.unwrap();
}
