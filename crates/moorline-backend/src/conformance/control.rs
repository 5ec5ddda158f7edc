//! The cases in which the host has a say: its guard, its tools, and a person's approvals and answers.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use async_trait::async_trait;
use serde_json::{Value, json};

use super::{Checked, Violation, case, check_answer, read, read_to_end};
use crate::{
    Action, AgentBackend, AgentSession, Approval, ApprovalMode, EventKind, Feature, Guard, History,
    Outcome, SessionSpec, ToolCall, ToolDefinition, ToolEffect, ToolOutput, Toolbox, Verdict,
};

const TOOL: &str = "deploy";
const QUESTION: &str = "Which colour?";

/// One reply of the model.
#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    /// It runs this command with the agent's own tool.
    Run(&'static str),
    /// It calls the added tool of this name with these arguments.
    CallAdded(&'static str, Value),
    /// It asks the user this, with the options `red` and `blue`.
    Ask(&'static str),
    /// It ends the turn with this text.
    Answer(&'static str),
}

/// Sets up the backend under test, once for each session of a case.
///
/// ```
/// use std::sync::Arc;
///
/// use moorline_backend::conformance::{self, ControlHarness, Move};
/// use moorline_backend::{AgentBackend, SessionSpec, async_trait};
///
/// struct MyHarness {
///     backend_that_plays: fn(&[Move]) -> Arc<dyn AgentBackend>,
/// }
///
/// #[async_trait]
/// impl ControlHarness for MyHarness {
///     async fn arrange(&mut self, moves: &[Move]) -> (Arc<dyn AgentBackend>, SessionSpec) {
///         ((self.backend_that_plays)(moves), SessionSpec::new("test", "/path/to/an/empty/folder"))
///     }
///
///     fn model_requests(&self) -> Option<Vec<String>> {
///         None
///     }
/// }
///
/// async fn my_backend_obeys_its_host(mut harness: MyHarness) {
///     conformance::run_control(&mut harness).await.unwrap();
/// }
/// ```
#[async_trait]
pub trait ControlHarness: Send {
    /// A backend whose model makes these moves in its next session, and a spec that it accepts. The session may resume
    /// the one before, so keep the folders.
    async fn arrange(&mut self, moves: &[Move]) -> (Arc<dyn AgentBackend>, SessionSpec);

    /// The text of each request that the model has had since the last `arrange`, one for each move. `None` if there is
    /// no model.
    fn model_requests(&self) -> Option<Vec<String>>;
}

/// One way in which the host has a say. A session is dropped where a `kill -9` would end it.
#[derive(Clone)]
#[non_exhaustive]
pub enum ControlCase {
    /// This guard, made of rules or hooks, denies the command `touch no` with a reason that has these words, and lets
    /// `touch yes` pass.
    Guard(Arc<dyn Guard>, &'static str),
    /// A closure does the same.
    Callback,
    /// An added tool is judged, recorded as started, and then run.
    AddedTool,
    /// A call that is approved after a kill runs once.
    Approval,
    /// A question that is answered after a kill has that answer as its result.
    Question,
}

impl ControlCase {
    /// Runs this case alone.
    ///
    /// # Errors
    /// If the backend fails the case, or does not finish it in three minutes.
    pub async fn run(self, harness: &mut dyn ControlHarness) -> Result<(), Violation> {
        let name = self.name();
        match self {
            Self::Guard(guard, reason) => case(name, a_denial(harness, guard, reason)).await,
            Self::Callback => case(name, a_callback(harness)).await,
            Self::AddedTool => case(name, an_added_tool(harness)).await,
            Self::Approval => case(name, an_approval_across_a_kill(harness)).await,
            Self::Question => case(name, a_question_across_a_kill(harness)).await,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Guard(..) => "a guard",
            Self::Callback => "a callback",
            Self::AddedTool => "an added tool",
            Self::Approval => "an approval across a kill",
            Self::Question => "a question across a kill",
        }
    }
}

impl fmt::Debug for ControlCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Runs every [`ControlCase`] that needs no guard of the caller's.
///
/// # Errors
/// The first case that the backend fails.
pub async fn run_control(harness: &mut dyn ControlHarness) -> Result<(), Violation> {
    use ControlCase::{AddedTool, Approval, Callback, Question};
    for case in [Callback, AddedTool, Approval, Question] {
        case.run(harness).await?;
    }
    Ok(())
}

/// A tool that counts its runs.
fn deploy() -> (Arc<Toolbox>, impl Fn() -> usize) {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&runs);
    let parameters = json!({"type": "object", "properties": {"to": {"type": "string"}}});
    let definition = ToolDefinition::new(TOOL, "Ships the build", parameters, ToolEffect::Mutating);
    let tools = Toolbox::new().with(definition, move |call| {
        counter.fetch_add(1, Ordering::SeqCst);
        async move {
            ToolOutput::ok(format!(
                "shipped-to-{}",
                call.arguments["to"].as_str().unwrap_or_default()
            ))
        }
    });
    (Arc::new(tools), move || runs.load(Ordering::SeqCst))
}

fn deploy_to(place: &str) -> Move {
    Move::CallAdded(TOOL, json!({"to": place}))
}

async fn start(backend: &dyn AgentBackend, spec: SessionSpec) -> Checked<Box<dyn AgentSession>> {
    backend.start(spec).await.map_err(|error| format!("start failed: {error}"))
}

/// Adds to `events` up to the first that is `wanted`.
async fn read_until(
    session: &mut dyn AgentSession,
    events: &mut Vec<EventKind>,
    wanted: fn(&EventKind) -> bool,
) -> Checked {
    while let Some(event) = read(session).await? {
        let is_wanted = wanted(&event);
        events.push(event);
        if is_wanted {
            return Ok(());
        }
    }
    Err(format!("the session ended too soon: {events:?}"))
}

async fn read_request(
    session: &mut dyn AgentSession,
    events: &mut Vec<EventKind>,
) -> Checked<ToolCall> {
    read_until(session, events, |event| matches!(event, EventKind::ApprovalRequest { .. })).await?;
    match events.last() {
        Some(EventKind::ApprovalRequest { call, .. }) => Ok(call.clone()),
        _ => Err("no call waits".into()),
    }
}

fn results(events: &[EventKind]) -> Vec<&ToolOutput> {
    let outputs = events.iter().filter_map(|event| match event {
        EventKind::ToolResult { output, .. } => Some(output),
        _ => None,
    });
    outputs.collect()
}

fn check_outcomes(events: &[EventKind], expected: &[Outcome]) -> Checked {
    let outcomes: Vec<_> = results(events).into_iter().map(ToolOutput::outcome).collect();
    ensure!(outcomes == expected, "expected the outcomes {expected:?} in {events:?}");
    Ok(())
}

/// `words` must be in the request for the move that has `moves_left` after it.
fn check_heard(harness: &dyn ControlHarness, moves_left: usize, words: &str) -> Checked {
    let Some(requests) = harness.model_requests() else { return Ok(()) };
    let has_heard = requests.iter().nth_back(moves_left).is_some_and(|it| it.contains(words));
    ensure!(has_heard, "{words:?} was not in the model's next request");
    Ok(())
}

async fn a_denial(
    harness: &mut dyn ControlHarness,
    guard: Arc<dyn Guard>,
    reason: &str,
) -> Checked {
    let moves = [Move::Run("touch no"), Move::Run("touch yes"), Move::Answer("alpha")];
    let (backend, spec) = harness.arrange(&moves).await;
    let forbidden = spec.cwd.join("no");
    let spec = spec.with_prompt("go").with_guard(guard);
    let events = read_to_end(&mut *start(&*backend, spec).await?).await?;
    check_outcomes(&events, &[Outcome::Denied, Outcome::Done])?;
    ensure!(!forbidden.exists(), "a call that was denied has run");
    ensure!(results(&events)[0].text.contains(reason), "the reason is not in {events:?}");
    check_heard(harness, 1, reason)?;
    check_answer(&events, "alpha")
}

async fn a_callback(harness: &mut dyn ControlHarness) -> Checked {
    let guard = |call: &ToolCall| match call.action == Action::run("touch no") {
        true => Verdict::Deny("not-that-one".into()),
        false => Verdict::Pass,
    };
    a_denial(harness, Arc::new(guard), "not-that-one").await
}

async fn an_added_tool(harness: &mut dyn ControlHarness) -> Checked {
    let moves =
        [deploy_to("prod"), deploy_to("test"), Move::Run("touch own"), Move::Answer("beta")];
    let ((backend, spec), (tools, runs)) = (harness.arrange(&moves).await, deploy());
    let guard = |call: &ToolCall| match call.name == TOOL && call.arguments["to"] == "prod" {
        true => Verdict::Deny("never-to-prod".into()),
        false => Verdict::Pass,
    };
    let spec = spec.with_prompt("go").with_added_tools(tools).with_guard(Arc::new(guard));
    let (mut session, mut events) = (start(&*backend, spec).await?, Vec::new());
    read_until(&mut *session, &mut events, |it| matches!(it, EventKind::ToolStarted { .. }))
        .await?;
    ensure!(runs() == 0, "the tool ran before its start had been read: {events:?}");
    events.extend(read_to_end(&mut *session).await?);
    check_outcomes(&events, &[Outcome::Denied, Outcome::Done, Outcome::Done])?;
    ensure!(runs() == 1, "the tool ran {} times", runs());
    ensure!(results(&events)[1].text == "shipped-to-test", "its result is not in {events:?}");
    check_heard(harness, 2, "never-to-prod")?;
    check_heard(harness, 1, "shipped-to-test")?;
    check_answer(&events, "beta")
}

/// Drops a session at its first request for a person, answers that in the next, and returns the request and all events.
async fn across_a_kill(
    harness: &mut dyn ControlHarness,
    waiting: Move,
    set_up: impl Fn(SessionSpec) -> SessionSpec,
    answer: Approval,
) -> Checked<(ToolCall, Vec<EventKind>)> {
    let (backend, spec) = harness.arrange(std::slice::from_ref(&waiting)).await;
    let (mut session, mut events) =
        (start(&*backend, set_up(spec).with_prompt("go")).await?, Vec::new());
    let asked = read_request(&mut *session, &mut events).await?;
    drop(session);

    // An agent with tools of its own cannot be handed a call, so its model makes it again.
    let again = (!backend.features().has(Feature::HostTools)).then_some(waiting);
    let moves: Vec<_> = again.into_iter().chain([Move::Answer("gamma")]).collect();
    let (backend, spec) = harness.arrange(&moves).await;
    let history = History::from_iter(events.iter().cloned());
    let mut session = start(&*backend, set_up(spec).with_history(history)).await?;
    let call = read_request(&mut *session, &mut events).await?;
    ensure!(call == asked, "{asked:?} waited, and now {call:?} does");
    session.control().approve(&call.id, answer).map_err(|error| error.to_string())?;
    events.extend(read_to_end(&mut *session).await?);
    check_outcomes(&events, &[Outcome::Done])?;
    let has_answered = matches!(events.last(), Some(EventKind::Result(it)) if it.text == "gamma");
    ensure!(has_answered, "the turn has no answer: {events:?}");
    Ok((call, events))
}

async fn an_approval_across_a_kill(harness: &mut dyn ControlHarness) -> Checked {
    let (tools, runs) = deploy();
    let set_up = |spec: SessionSpec| {
        spec.with_added_tools(tools.clone()).with_approval(ApprovalMode::Prompt)
    };
    across_a_kill(harness, deploy_to("stage"), set_up, Approval::Allow).await?;
    ensure!(runs() == 1, "the tool ran {} times", runs());
    check_heard(harness, 0, "shipped-to-stage")
}

async fn a_question_across_a_kill(harness: &mut dyn ControlHarness) -> Checked {
    // A question has no effect, so it is put even where nothing is approved.
    let set_up = |spec: SessionSpec| spec.with_questions(true).with_approval(ApprovalMode::Never);
    let answer = Approval::Answer { text: "deep-purple".into() };
    let (call, events) = across_a_kill(harness, Move::Ask(QUESTION), set_up, answer).await?;
    let is_as_asked = matches!(&call.action, Action::Ask { questions } if matches!(&questions[..],
        [only] if only.text == QUESTION && only.options == ["red", "blue"]));
    ensure!(is_as_asked, "the question came as {call:?}");
    ensure!(results(&events)[0].text == "deep-purple", "the answer is not in {events:?}");
    check_heard(harness, 0, "deep-purple")
}
