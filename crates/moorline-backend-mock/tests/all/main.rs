#![allow(clippy::unwrap_used, missing_docs)]

mod effects;
mod guarding;
mod rules;
mod sessions;

use std::sync::Arc;

use moorline_backend::{
    AgentBackend, Features, SessionSpec, async_trait,
    conformance::{self, Harness, Scenario},
};
use moorline_backend_mock::{MockBackend, Script, event};
use serde_json::json;

struct Declaring(Features);

#[async_trait]
impl Harness for Declaring {
    async fn arrange(&mut self, scenario: Scenario) -> (Arc<dyn AgentBackend>, SessionSpec) {
        let script = match scenario {
            Scenario::Answers(texts) => texts[1..]
                .iter()
                .fold(Script::text(texts[0]), |script, text| script.on_message_text(*text)),
            Scenario::CallThenAnswer(text) => Script::turn([
                event::tool_use("c", "shell", json!({})),
                event::reply_complete(),
                event::tool_started("c"),
                event::tool_result("c", "ok"),
                event::text(text),
                event::text_result(text),
            ]),
            Scenario::Fails => Script::error("no"),
            Scenario::Stalls => Script::events([event::init()]).stall(),
        };
        let mock = MockBackend::with_scripts([script]).with_features(self.0);
        (Arc::new(mock), SessionSpec::new("s", "/nowhere"))
    }
}

#[tokio::test]
async fn the_mock_conforms_with_every_feature_and_with_none() {
    for features in [Features::all(), Features::default()] {
        conformance::run(&mut Declaring(features)).await.unwrap();
    }
}
