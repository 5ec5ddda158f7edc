use std::sync::Arc;

use moorline_backend::conformance::{self, Harness, Scenario};
use moorline_backend::{AgentBackend, SessionSpec, async_trait};
use moorline_backend_http::Provider;
use moorline_fake_provider::{ApiError, FakeProvider, Reply};

use crate::support::*;

struct OnWire(Provider, FakeProvider);

#[async_trait]
impl Harness for OnWire {
    async fn arrange(&mut self, scenario: Scenario) -> (Arc<dyn AgentBackend>, SessionSpec) {
        self.1 = serve(match scenario {
            Scenario::Answers(texts) => texts.iter().copied().map(Reply::text).collect(),
            Scenario::CallThenAnswer(text) => {
                vec![Reply::tool_calls([call("write", "a")]), Reply::text(text)]
            }
            Scenario::Fails => vec![Reply::error(ApiError::status(400))],
            Scenario::Stalls => vec![Reply::stall()],
        });
        (Arc::new(backend(&self.1, self.0)), spec().with_tools(Tools::new()))
    }
}

#[tokio::test]
async fn every_wire_conforms() {
    for provider in PROVIDERS {
        conformance::run(&mut OnWire(provider, serve([]))).await.unwrap();
    }
}
