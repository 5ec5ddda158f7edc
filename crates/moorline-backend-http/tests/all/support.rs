use std::sync::Arc;
use std::time::Duration;

use moorline_backend::*;
use moorline_backend_http::{Endpoint, HttpBackend, Provider, RetryPolicy};
use moorline_fake_provider::{FakeProvider, Reply, Request, Script};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Barrier;

pub(crate) const PROVIDERS: [Provider; 4] =
    [Provider::Chat, Provider::OpenAi, Provider::Anthropic, Provider::Codex];
pub(crate) const KEY: &str = "sk-test-0123456789";

/// A strict fake that fails the test if it has to refuse a request.
pub(crate) fn serve(script: impl Into<Script>) -> FakeProvider {
    FakeProvider::builder().script(script).api_key(KEY).expect_no_refusals().start().unwrap()
}

/// The same, answering from a function.
pub(crate) fn serve_with(
    model: impl Fn(&Request) -> Reply + Send + Sync + 'static,
) -> FakeProvider {
    FakeProvider::builder().handler(model).api_key(KEY).expect_no_refusals().start().unwrap()
}

pub(crate) fn body(request: &Request) -> String {
    String::from_utf8_lossy(request.body()).into_owned()
}

pub(crate) fn last_request(fake: &FakeProvider) -> Request {
    fake.model_requests().pop().unwrap()
}

pub(crate) fn picture() -> Image {
    Image::new("image/png", "QUJD")
}

pub(crate) fn quick_retries() -> RetryPolicy {
    RetryPolicy::default().with_max_retries(2).with_backoff(Duration::ZERO, Duration::ZERO)
}

pub(crate) fn backend(fake: &FakeProvider, provider: Provider) -> HttpBackend {
    let endpoint = Endpoint::new(provider, &fake.url()).unwrap().with_api_key(KEY).unwrap();
    HttpBackend::new(endpoint).with_retry(quick_retries())
}

pub(crate) fn spec() -> SessionSpec {
    SessionSpec::new("session", "/project")
}

pub(crate) fn prompt() -> SessionSpec {
    spec().with_prompt("go")
}

/// `look` and `meet` are read-only; `write` has effects. Each returns its `say` argument, and
/// `meet` only once a second call has joined it. Saying `fail` fails, and `picture` shows one.
pub(crate) struct Tools {
    ran: Mutex<Vec<String>>,
    meeting: Barrier,
}

impl Tools {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { ran: Mutex::default(), meeting: Barrier::new(2) })
    }

    pub(crate) fn ran(&self) -> Vec<String> {
        self.ran.lock().clone()
    }
}

#[async_trait]
impl ToolProvider for Tools {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        [
            ("look", ToolEffect::ReadOnly),
            ("meet", ToolEffect::ReadOnly),
            ("write", ToolEffect::Mutating),
        ]
        .map(|(name, effect)| ToolDefinition::new(name, "", json!({"type": "object"}), effect))
        .into()
    }

    async fn admit(&self, call: &ToolCall) -> Admission {
        match call.arguments["say"] == "forbidden" {
            true => Admission::Refuse(ToolOutput::denied("the guard says no")),
            false => Admission::Allow,
        }
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        let said = call.arguments["say"].as_str().unwrap_or_default();
        self.ran.lock().push(said.to_owned());
        if call.name == "meet" {
            self.meeting.wait().await;
        }
        let text = said.repeat(call.arguments["times"].as_u64().unwrap_or(1) as usize);
        match said {
            "fail" => ToolOutput::error(text),
            "picture" => ToolOutput::ok(text).with_image(picture()),
            _ => ToolOutput::ok(text),
        }
    }
}

pub(crate) fn call(tool: &str, say: &str) -> moorline_fake_provider::ToolCall {
    moorline_fake_provider::ToolCall::new(tool, json!({"say": say}))
}

pub(crate) async fn next(session: &mut dyn AgentSession) -> Option<EventKind> {
    let event = tokio::time::timeout(Duration::from_secs(120), session.next_event()).await;
    event.unwrap().unwrap().map(|event| event.kind)
}

/// The events up to and including the first that `stop` accepts.
pub(crate) async fn read_until(
    session: &mut dyn AgentSession,
    mut stop: impl FnMut(&EventKind) -> bool,
) -> Vec<EventKind> {
    let mut events = Vec::new();
    while !events.last().is_some_and(&mut stop) {
        events.push(next(session).await.unwrap());
    }
    events
}

#[derive(Debug)]
pub(crate) struct Turn {
    pub(crate) events: Vec<EventKind>,
    pub(crate) result: TurnResult,
}

impl Turn {
    pub(crate) async fn read(session: &mut dyn AgentSession) -> Self {
        let events = read_until(session, |event| matches!(event, EventKind::Result(_))).await;
        let Some(EventKind::Result(result)) = events.last().cloned() else { unreachable!() };
        Self { events, result }
    }

    #[track_caller]
    pub(crate) fn answer(&self) -> &str {
        assert!(!self.result.is_error, "{:?}", self.result);
        &self.result.text
    }

    pub(crate) fn retry_delays(&self) -> Vec<u64> {
        let delays = self.events.iter().filter_map(|event| match event {
            EventKind::Retry { delay_ms, .. } => Some(*delay_ms),
            _ => None,
        });
        delays.collect()
    }

    pub(crate) fn outputs(&self) -> Vec<&ToolOutput> {
        let outputs = self.events.iter().filter_map(|event| match event {
            EventKind::ToolResult { output, .. } => Some(output),
            _ => None,
        });
        outputs.collect()
    }

    pub(crate) fn streamed(&self) -> String {
        let deltas = self.events.iter().filter_map(|event| match event {
            EventKind::TextDelta { text } => Some(text.as_str()),
            _ => None,
        });
        deltas.collect()
    }
}

pub(crate) async fn run(backend: &HttpBackend, spec: SessionSpec) -> Turn {
    Turn::read(&mut *backend.start(spec).await.unwrap()).await
}

/// The history that a process would read back after storing these events.
pub(crate) fn stored(events: &[EventKind]) -> History {
    events
        .iter()
        .map(|e| serde_json::from_str(&serde_json::to_string(e).unwrap()).unwrap())
        .collect()
}

/// Turns of one conversation, each in a session of its own, as an engine runs them.
#[derive(Default)]
pub(crate) struct Conversation {
    pub(crate) events: Vec<EventKind>,
}

impl Conversation {
    pub(crate) async fn run(&mut self, backend: &HttpBackend, spec: SessionSpec) -> Turn {
        let turn = run(backend, spec.with_history(stored(&self.events))).await;
        self.events.extend_from_slice(&turn.events);
        turn
    }

    pub(crate) async fn say(
        &mut self,
        backend: &HttpBackend,
        text: impl Into<UserMessage>,
    ) -> Turn {
        self.run(backend, spec().with_prompt(text).with_tools(Tools::new())).await
    }
}
