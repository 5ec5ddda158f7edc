//! The queue of scripts and the record of sessions.

use std::{collections::VecDeque, sync::Arc};

use moorline_backend::{
    AgentBackend, AgentSession, Approval, BackendError, CallId, Features, SessionSpec, UserMessage,
    async_trait,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Script, guarding::Gate, schema::OutputSchema, session::MockSession};

/// Plays one [`Script`] a session. Share it in an `Arc`.
#[derive(Debug)]
pub struct MockBackend {
    features: Features,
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
        Self { features: Features::all(), state: Mutex::new(state), started: watch::Sender::new(0) }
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

    /// How many scripts no session has taken.
    pub fn remaining(&self) -> usize {
        self.state.lock().scripts.len()
    }

    /// The sessions that took a script, in start order.
    pub fn sessions(&self) -> Vec<SessionRecord> {
        self.state.lock().records.iter().map(|record| record.lock().clone()).collect()
    }

    fn take_script(
        &self,
        spec: &SessionSpec,
    ) -> Result<(Script, Arc<Mutex<SessionRecord>>), BackendError> {
        let mut state = self.state.lock();
        let script = state.scripts.pop_front().ok_or_else(|| {
            let (id, used) = (&spec.session_id, state.records.len());
            BackendError::Invalid(format!("the mock has no script for session `{id}`; {used} used"))
        })?;
        let record = Arc::new(Mutex::new(SessionRecord {
            spec: spec.clone(),
            messages: Vec::new(),
            approvals: Vec::new(),
            connections: Vec::new(),
        }));
        state.records.push(Arc::clone(&record));
        Ok((script, record))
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

    /// Its scripts stand for them.
    fn has_own_tools(&self) -> bool {
        true
    }

    async fn start(&self, spec: SessionSpec) -> Result<Box<dyn AgentSession>, BackendError> {
        spec.check(self)?;
        let (schema, gate) = (OutputSchema::of(&spec)?, Gate::of(&spec)?);
        let (script, record) = self.take_script(&spec)?;
        let connections = script.effects.apply(&spec).await?;
        record.lock().connections = connections;
        self.started.send_modify(|count| *count += 1);
        Ok(Box::new(MockSession::new(
            spec,
            script,
            (schema, gate),
            self.features,
            record,
            self.started.subscribe(),
        )))
    }
}
