//! The behaviour that every backend must show. Implement [`Harness`] and call [`run`] from a Tokio test.
//! For guards, added tools, approvals and questions, implement [`ControlHarness`] and call [`run_control`].

use std::{
    collections::HashSet,
    future::Future,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use async_trait::async_trait;
use serde_json::json;

use crate::{
    AgentBackend, AgentSession, ApprovalMode, BackendError, Capability, EventKind, ExitStatus,
    Feature, Image, SessionMode, SessionSpec, SystemPrompt, ToolCall, ToolDefinition, ToolOutput,
    ToolProvider, TurnResult, UserMessage,
};

/// Only bounds a failure; a passing case never waits for it.
const CASE_TIMEOUT: Duration = Duration::from_secs(180);

/// How the agent behind a backend must behave in one case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    /// It answers each message with the next of these texts.
    Answers(&'static [&'static str]),
    /// It makes one tool call, any that works, and then answers with this text.
    CallThenAnswer(&'static str),
    /// Its turn ends in an error.
    Fails,
    /// It starts and then never answers.
    Stalls,
}

/// Sets up the backend under test, once for each case.
///
/// ```
/// use std::sync::Arc;
///
/// use moorline_backend::conformance::{self, Harness, Scenario};
/// use moorline_backend::{AgentBackend, SessionSpec, async_trait};
///
/// struct MyHarness {
///     backend_that_plays: fn(Scenario) -> Arc<dyn AgentBackend>,
/// }
///
/// #[async_trait]
/// impl Harness for MyHarness {
///     async fn arrange(&mut self, scenario: Scenario) -> (Arc<dyn AgentBackend>, SessionSpec) {
///         ((self.backend_that_plays)(scenario), SessionSpec::new("test", "."))
///     }
/// }
///
/// async fn my_backend_conforms(mut harness: MyHarness) {
///     conformance::run(&mut harness).await.unwrap();
/// }
/// ```
#[async_trait]
pub trait Harness: Send {
    /// A backend whose next session plays `scenario`, and a spec that it accepts. The suite sets the prompt and mode.
    /// Keep servers and folders alive in `self` until the next call.
    async fn arrange(&mut self, scenario: Scenario) -> (Arc<dyn AgentBackend>, SessionSpec);
}

/// The first rule that a backend broke.
#[derive(Debug, thiserror::Error)]
#[error("conformance case `{case}`: {problem}")]
pub struct Violation {
    case: &'static str,
    problem: String,
}

type Checked<T = ()> = Result<T, String>;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod control;

pub use control::{ControlCase, ControlHarness, Move, run_control};

/// Runs every case.
///
/// # Errors
/// The first case that the backend fails, or does not finish in three minutes.
pub async fn run(harness: &mut dyn Harness) -> Result<(), Violation> {
    case("text turn", text_turn(harness)).await?;
    case("tool turn", tool_turn(harness)).await?;
    case("failed turn", failed_turn(harness)).await?;
    case("cancel-safe reads", cancelled_reads(harness)).await?;
    case("abort during a read", abort_during_read(harness)).await?;
    case("two turns", two_turns(harness)).await?;
    case("unsupported options", unsupported_options(harness)).await
}

async fn case(case: &'static str, body: impl Future<Output = Checked>) -> Result<(), Violation> {
    let outcome =
        tokio::time::timeout(CASE_TIMEOUT, body).await.unwrap_or_else(|_| Err("it hung".into()));
    outcome.map_err(|problem| Violation { case, problem })
}

async fn start(harness: &mut dyn Harness, scenario: Scenario) -> Checked<Box<dyn AgentSession>> {
    let (backend, spec) = harness.arrange(scenario).await;
    backend
        .start(spec.with_prompt("first question"))
        .await
        .map_err(|error| format!("start failed: {error}"))
}

async fn read(session: &mut dyn AgentSession) -> Checked<Option<EventKind>> {
    let event = session.next_event().await.map_err(|error| format!("a read failed: {error}"))?;
    Ok(event.map(|event| event.kind))
}

async fn read_to_end(session: &mut dyn AgentSession) -> Checked<Vec<EventKind>> {
    let mut events = Vec::new();
    while let Some(event) = read(session).await? {
        events.push(event);
    }
    Ok(events)
}

async fn read_result(session: &mut dyn AgentSession) -> Checked<TurnResult> {
    loop {
        if let EventKind::Result(result) =
            read(session).await?.ok_or("the session ended with no result")?
        {
            return Ok(result);
        }
    }
}

/// Checks the order of a whole single-shot session and returns its result.
fn check_order(events: &[EventKind]) -> Checked<&TurnResult> {
    let events: Vec<_> = events.iter().filter(|event| !matches!(event, EventKind::Other)).collect();
    let [EventKind::Init { .. }, steps @ .., EventKind::Result(result)] = events.as_slice() else {
        return Err(format!("expected init first and a result last: {events:?}"));
    };
    let (mut requested, mut started, mut done) = (HashSet::new(), HashSet::new(), HashSet::new());
    for event in steps {
        let in_order = match event {
            EventKind::Init { .. } | EventKind::Result(_) => false,
            EventKind::ToolUse { call } => requested.insert(&call.id),
            EventKind::ToolStarted { call_id, .. } => {
                requested.contains(call_id) && !done.contains(call_id) && started.insert(call_id)
            }
            EventKind::ToolResult { call_id, .. } => {
                requested.contains(call_id) && done.insert(call_id)
            }
            _ => true,
        };
        ensure!(in_order, "{event:?} is repeated or out of order in {events:?}");
    }
    ensure!(result.is_error || requested == done, "a call has no result: {events:?}");
    Ok(result)
}

fn check_answer(events: &[EventKind], answer: &str) -> Checked {
    let result = check_order(events)?;
    ensure!(
        !result.is_error && result.text == answer,
        "expected the answer {answer:?}, got {result:?}"
    );
    let texts = events
        .iter()
        .filter(|event| matches!(event, EventKind::Text { text } if text == answer))
        .count();
    ensure!(texts == 1, "the answer came as text {texts} times: {events:?}");
    Ok(())
}

async fn check_end(session: &mut dyn AgentSession, expected: ExitStatus) -> Checked {
    ensure!(read(session).await?.is_none(), "an event came after the end");
    session.control().abort();
    let status = session.exit_status();
    ensure!(status == Some(expected), "expected {expected:?}, got {status:?}");
    let sent = session.send_user_message("too late".into()).await;
    ensure!(matches!(sent, Err(BackendError::Closed)), "sending to an ended session gave {sent:?}");
    Ok(())
}

async fn text_turn(harness: &mut dyn Harness) -> Checked {
    let mut session = start(harness, Scenario::Answers(&["alpha"])).await?;
    ensure!(session.exit_status().is_none(), "a live session has an exit status");
    let sent = session.send_user_message("more".into()).await;
    ensure!(
        matches!(sent, Err(BackendError::Closed)),
        "sending to a single-shot session gave {sent:?}"
    );
    check_answer(&read_to_end(&mut *session).await?, "alpha")?;
    check_end(&mut *session, ExitStatus::Completed).await
}

async fn tool_turn(harness: &mut dyn Harness) -> Checked {
    let mut session = start(harness, Scenario::CallThenAnswer("beta")).await?;
    let events = read_to_end(&mut *session).await?;
    let results =
        events.iter().filter(|event| matches!(event, EventKind::ToolResult { .. })).count();
    ensure!(results == 1, "expected one tool result: {events:?}");
    check_answer(&events, "beta")
}

async fn failed_turn(harness: &mut dyn Harness) -> Checked {
    let mut session = start(harness, Scenario::Fails).await?;
    let events = read_to_end(&mut *session).await?;
    let result = check_order(&events)?;
    ensure!(
        result.is_error && !result.text.is_empty(),
        "expected an error with a reason, got {result:?}"
    );
    check_end(&mut *session, ExitStatus::Failed).await
}

/// Drops every read that is not ready at its first poll.
async fn cancelled_reads(harness: &mut dyn Harness) -> Checked {
    let mut session = start(harness, Scenario::CallThenAnswer("gamma")).await?;
    let mut events = Vec::new();
    loop {
        let polled = pin!(read(&mut *session)).poll(&mut Context::from_waker(Waker::noop()));
        match polled {
            Poll::Ready(event) => match event? {
                Some(event) => events.push(event),
                None => return check_answer(&events, "gamma"),
            },
            // Paces the polling, so that the agent gets the processor.
            Poll::Pending => tokio::time::sleep(Duration::from_millis(1)).await,
        }
    }
}

async fn abort_during_read(harness: &mut dyn Harness) -> Checked {
    let mut session = start(harness, Scenario::Stalls).await?;
    let control = session.control();
    while !matches!(
        read(&mut *session).await?.ok_or("the session ended before init")?,
        EventKind::Init { .. }
    ) {}
    // `join!` polls in order, so the read is pending when the abort comes.
    let (events, ()) = tokio::join!(biased; read_to_end(&mut *session), async { control.abort() });
    ensure!(
        !events?.iter().any(|event| matches!(event, EventKind::Result(_))),
        "an aborted turn gave a result"
    );
    check_end(&mut *session, ExitStatus::Aborted).await
}

async fn two_turns(harness: &mut dyn Harness) -> Checked {
    let (backend, spec) = harness.arrange(Scenario::Answers(&["one", "two"])).await;
    if !backend.features().has(Feature::Streaming) {
        // `unsupported_options` checks the refusal.
        return Ok(());
    }
    let spec = spec.with_prompt("first question").with_mode(SessionMode::Streaming);
    let mut session =
        backend.start(spec).await.map_err(|error| format!("start failed: {error}"))?;
    let first = read_result(&mut *session).await?;
    session
        .control()
        .send("second question".into())
        .map_err(|error| format!("send failed: {error}"))?;
    let second = read_result(&mut *session).await?;
    ensure!(
        first.text == "one" && second.text == "two",
        "the answers were {first:?} and {second:?}"
    );
    session.abort().await;
    check_end(&mut *session, ExitStatus::Aborted).await
}

async fn unsupported_options(harness: &mut dyn Harness) -> Checked {
    let (backend, spec) = harness.arrange(Scenario::Answers(&["unused"])).await;
    let idle = backend.start(spec.clone()).await.err();
    ensure!(
        matches!(idle, Some(BackendError::Invalid(_))),
        "a single-shot spec with no prompt gave {idle:?}"
    );
    for missing in Feature::ALL.into_iter().filter(|&feature| !backend.features().has(feature)) {
        let Some(spec) = asking_for(missing, spec.clone().with_prompt("question")) else {
            continue;
        };
        let refusal = backend.start(spec).await.err();
        let refused = matches!(refusal, Some(BackendError::Unsupported { feature, .. }) if feature == missing);
        ensure!(refused, "a spec asking for {missing} gave {refusal:?}");
    }
    Ok(())
}

fn asking_for(feature: Feature, spec: SessionSpec) -> Option<SessionSpec> {
    Some(match feature {
        Feature::Steering => return None,
        Feature::Streaming => spec.with_mode(SessionMode::Streaming),
        Feature::Resume => spec
            .with_history([EventKind::Result(TurnResult::answer("earlier"))].into_iter().collect()),
        Feature::Approvals => spec.with_approval(ApprovalMode::Prompt),
        Feature::HostTools => spec.with_tools(Arc::new(NoTools)),
        Feature::AddedTools => spec.with_added_tools(Arc::new(NoTools)),
        Feature::Questions => spec.with_questions(true),
        Feature::Metering => SessionSpec { metered: true, ..spec },
        Feature::Model => spec.with_model("some-model"),
        Feature::Effort => spec.with_effort("high"),
        Feature::AppendSystemPrompt => spec.with_system_prompt(SystemPrompt::Append("more".into())),
        Feature::ReplaceSystemPrompt => {
            spec.with_system_prompt(SystemPrompt::Replace("other".into()))
        }
        Feature::Capability => spec.with_capability(Capability::ReadOnly),
        Feature::OutputSchema => spec.with_output_schema(json!({"type": "object"})),
        Feature::Environment => spec.with_env("NAME", "value"),
        Feature::Guard => spec.with_guard(Arc::new(|_: &ToolCall| crate::Verdict::Pass)),
        Feature::Images => {
            spec.with_prompt(UserMessage::new("look").with_image(Image::new("image/png", "AA==")))
        }
    })
}

struct NoTools;

#[async_trait]
impl ToolProvider for NoTools {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        Arc::new([])
    }

    async fn call(&self, _call: &ToolCall) -> ToolOutput {
        ToolOutput::error("there are no tools")
    }
}
