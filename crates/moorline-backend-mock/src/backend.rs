//! The backend: chooses each session's script, and records what the session was asked.

use std::{collections::VecDeque, sync::Arc};

use moorline_backend::{
    AgentBackend, AgentSession, Approval, BackendError, CallId, Features, OutputSchema,
    SessionSpec, ToolCall, UserMessage, async_trait,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    Script, When, calls, guarding::CallJudge, resume, session::MockSession, when::prompt_of,
};

/// Plays one [`Script`] a session: that of the first matching rule, else the next of the queue. Share it in an `Arc`.
#[derive(Debug)]
pub struct MockBackend {
    features: Features,
    rules: Vec<(When, Script)>,
    state: Mutex<State>,
    /// Sessions hold only receivers, so they notice when the backend is dropped.
    started: watch::Sender<usize>,
}

#[derive(Debug)]
struct State {
    scripts: VecDeque<Script>,
    records: Vec<Arc<Mutex<SessionRecord>>>,
}

/// What one session was asked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionRecord {
    /// The spec that started it.
    pub spec: SessionSpec,
    /// The messages that it accepted afterwards, sent or steered.
    pub messages: Vec<UserMessage>,
    /// The answers to its approval requests.
    pub approvals: Vec<(CallId, Approval)>,
    /// Each `HOST:PORT` of [`Script::connect`], with the proxy's HTTP status.
    pub connections: Vec<(String, u16)>,
}

impl Default for MockBackend {
    fn default() -> Self {
        Self::with_scripts([])
    }
}

impl MockBackend {
    /// A backend with no script yet, which declares every feature.
    pub fn new() -> Self {
        Self::default()
    }

    /// A backend whose sessions play these scripts, in start order.
    pub fn with_scripts(scripts: impl IntoIterator<Item = Script>) -> Self {
        let state = State { scripts: scripts.into_iter().collect(), records: Vec::new() };
        Self {
            features: Features::all(),
            rules: Vec::new(),
            state: Mutex::new(state),
            started: watch::Sender::new(0),
        }
    }

    /// Adds a rule. The first that matches a session answers it, however often, ahead of the queue.
    ///
    /// When the session resumes a turn, the script goes on from where the history ends, as a real agent does.
    #[must_use]
    pub fn rule(mut self, when: impl Into<When>, script: Script) -> Self {
        self.rules.push((when.into(), script));
        self
    }

    /// Declares only these features, and so refuses the specs that a real backend would.
    #[must_use]
    pub fn with_features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// Adds a script to the end of the queue.
    pub fn push(&self, script: Script) {
        self.state.lock().scripts.push_back(script);
    }

    /// How many scripts of the queue no session has taken.
    pub fn remaining(&self) -> usize {
        self.state.lock().scripts.len()
    }

    /// The sessions that took a script, in start order.
    pub fn sessions(&self) -> Vec<SessionRecord> {
        self.state.lock().records.iter().map(|record| record.lock().clone()).collect()
    }

    /// Returns the script with the calls of a resumed turn that are still to be judged.
    fn take_script(
        &self,
        spec: &SessionSpec,
        call_judge: &CallJudge,
    ) -> Result<(Script, Vec<ToolCall>), BackendError> {
        let dropped = spec.history.dropped_calls();
        if let Some((_, script)) = self.rules.iter().find(|(when, _)| when.matches(spec)) {
            let mut script = script.clone();
            let (earlier, _) = resume::split(spec);
            calls::insert_into(&mut script, earlier, dropped);
            let unjudged = resume::skip_done(&mut script, spec);
            return Ok((script, unjudged));
        }
        let mut state = self.state.lock();
        let mut script = state.scripts.pop_front().ok_or_else(|| {
            let (id, used) = (&spec.session_id, state.records.len());
            let mut why = format!("the mock has no script for session `{id}`; {used} used");
            // Tests of a plain queue compare the whole text.
            if !self.rules.is_empty() {
                let prompt = prompt_of(spec).unwrap_or_default();
                why += &format!(", and no rule matches the prompt \"{prompt:.2000}\"");
            }
            BackendError::Invalid(why)
        })?;
        calls::insert_into(&mut script, spec.history.events(), dropped);
        Ok((script, call_judge.parked_in(spec)))
    }

    fn record(&self, spec: &SessionSpec) -> Arc<Mutex<SessionRecord>> {
        let record = Arc::new(Mutex::new(SessionRecord {
            spec: spec.clone(),
            messages: Vec::new(),
            approvals: Vec::new(),
            connections: Vec::new(),
        }));
        self.state.lock().records.push(Arc::clone(&record));
        record
    }
}

#[async_trait]
impl AgentBackend for MockBackend {
    fn name(&self) -> &str {
        "mock"
    }

    fn features(&self) -> Features {
        self.features
    }

    /// A script plays the part of the agent's own tools.
    fn has_own_tools(&self) -> bool {
        true
    }

    async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError> {
        spec.check(self)?;
        let schema = spec.output_schema.as_ref().map(OutputSchema::compile).transpose()?;
        let call_judge = CallJudge::of(&spec)?;
        let (script, unjudged) = self.take_script(&spec, &call_judge)?;
        let record = self.record(&spec);
        let connections = script.effects.apply(&spec).await?;
        record.lock().connections = connections;
        self.started.send_modify(|count| *count += 1);
        Ok(Box::new(MockSession::new(
            spec,
            (script, unjudged),
            (schema, call_judge),
            self.features,
            record,
            self.started.subscribe(),
        )))
    }
}
