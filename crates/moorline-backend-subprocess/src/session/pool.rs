//! Agents that wait for their conversations' next turns.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::join_all;
use moorline_backend::{BackendError, SessionId, SessionSpec};
use parking_lot::Mutex;
use tokio::{sync::oneshot, task::JoinHandle};
use tracing::debug;

use super::{
    agent::{AgentProcess, Stop},
    start_settings::StartSettings,
};
use crate::{
    SubprocessBackend,
    dialect::{Resume, Reuse},
    launch::blocking,
    resume::KEPT,
};

/// Keeps agents running between turns, so that a later turn does not pay for their start. Clones share the agents, and
/// dropping the last kills them.
///
/// An agent is not kept after a turn that failed, or by default one that left anything running. It takes a turn only if the history ends
/// with its own last one and nothing else in the spec has changed; otherwise it is stopped and another is started.
#[derive(Clone)]
#[must_use]
pub struct AgentPool {
    kept: Arc<Mutex<Vec<KeptAgent>>>,
    capacity: usize,
    idle_timeout: Duration,
    spans_sessions: bool,
    pub(crate) keeps_jobs: bool,
}

struct KeptAgent {
    name: String,
    session: SessionId,
    can_serve_another: bool,
    /// Its session will take no more turns.
    is_free: bool,
    /// Dropping it has the keeper stop the agent.
    recall: Option<oneshot::Sender<()>>,
    /// The Tokio task that watches the agent. It returns the agent if that is recalled, and otherwise `None` once it
    /// has stopped.
    keeper: JoinHandle<Option<AgentProcess>>,
}

impl Default for AgentPool {
    fn default() -> Self {
        Self::new()
    }
}

impl AgentPool {
    /// Keeps up to 8 agents, each for up to 5 minutes and only until its session is
    /// [let go](moorline_backend::AgentBackend::let_go).
    pub fn new() -> Self {
        Self {
            kept: Arc::default(),
            capacity: 8,
            idle_timeout: Duration::from_mins(5),
            spans_sessions: false,
            keeps_jobs: false,
        }
    }

    /// Sets how many agents may wait. The one that has waited longest makes room.
    pub fn with_capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// Sets how long an agent may wait.
    pub fn with_idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// Also keeps the agent of a session that is over, for another that continues it, as an engine's next task in a
    /// conversation does. Call [`close`](Self::close) before the program exits.
    pub fn across_sessions(self) -> Self {
        Self { spans_sessions: true, ..self }
    }

    /// Also keeps an agent whose background jobs still run, so that they last into its next turn.
    pub fn with_jobs(self) -> Self {
        Self { keeps_jobs: true, ..self }
    }

    /// Stops the agents that wait, with time to save their transcripts.
    pub async fn close(&self) {
        stop_all(self.remove(|_| true)).await;
    }

    #[cfg(feature = "acp")]
    pub(crate) fn spans_sessions(&self) -> bool {
        self.spans_sessions
    }

    pub(crate) async fn let_go(&self, session: &SessionId, is_over: bool) {
        let stays = |kept: &KeptAgent| is_over && self.spans_sessions && kept.can_serve_another;
        let leaving = self.remove(|kept| {
            kept.is_free |= kept.session == *session && stays(kept);
            kept.session == *session && !kept.is_free
        });
        stop_all(leaving).await;
    }

    pub(super) fn keep(&self, name: String, session: SessionId, mut agent: AgentProcess) {
        agent.pipes.end_lifetime_log();
        let can_serve_another = agent.protocol.reuse() == Reuse::AnySession;
        let ((recall, recalled), idle_timeout) = (oneshot::channel(), self.idle_timeout);
        let keeper = tokio::spawn(async move {
            tokio::select! {
                biased;
                () = agent.until_active_or_ended() => debug!("a kept agent has ended, or set to work by itself"),
                recalled = recalled => if recalled.is_ok() {
                    return Some(agent);
                },
                () = tokio::time::sleep(idle_timeout) => debug!("a kept agent was not needed"),
            }
            agent.stop(Stop::AfterSaving).await;
            None
        });
        let mut kept = self.kept.lock();
        // One that is stopping stays listed, so that its next turn waits until its transcript is saved.
        kept.retain(|kept| !kept.keeper.is_finished());
        kept.push(KeptAgent {
            name,
            session,
            can_serve_another,
            is_free: false,
            recall: Some(recall),
            keeper,
        });
        let waiting = kept.iter_mut().rev().filter(|kept| kept.recall.is_some());
        for surplus in waiting.skip(self.capacity) {
            surplus.recall = None;
        }
    }

    /// The agent that can take this session's turn. Any other that holds its transcript is stopped first.
    pub(super) async fn take(
        &self,
        backend: &SubprocessBackend,
        spec: &SessionSpec,
        resume: Option<&Resume>,
    ) -> Result<Option<AgentProcess>, BackendError> {
        let is_next_turn = spec.prompt.is_some() && spec.history.open_turn().is_none();
        let name = resume.and_then(|resume| resume.state[KEPT].as_str());
        let is_named = |kept: &KeptAgent| Some(&*kept.name) == name;
        let mut found =
            self.remove(|kept| kept.session == spec.session_id || (kept.is_free && is_named(kept)));
        let named = found.extract_if(.., |kept| is_next_turn && is_named(kept)).next();
        stop_all(found).await;
        let Some(mut kept) = named else { return Ok(None) };
        let Some(mut agent) = kept.recall().await else { return Ok(None) };
        if agent.is_mid_turn {
            debug!("a kept agent has just set to work by itself");
            agent.stop(Stop::AtOnce).await;
            return Ok(None);
        }
        let inputs = (backend.clone(), spec.clone());
        if agent.start_settings != blocking(move || StartSettings::of(&inputs.0, &inputs.1)).await?
        {
            debug!("a kept agent was started with other settings");
            agent.stop(Stop::AfterSaving).await;
            return Ok(None);
        }
        if let Some(log) = &spec.process_log
            && let Err(error) = agent.pipes.move_lifetime_log(log).await
        {
            debug!(%error, "a kept agent cannot be handed over");
            agent.stop(Stop::AtOnce).await;
            return Ok(None);
        }
        debug!("a kept agent takes the turn");
        Ok(Some(agent))
    }

    fn remove(&self, is_wanted: impl FnMut(&mut KeptAgent) -> bool) -> Vec<KeptAgent> {
        self.kept.lock().extract_if(.., is_wanted).collect()
    }
}

impl KeptAgent {
    /// Takes the agent back from its keeper. If it is already stopping, this waits for that and gives `None`.
    async fn recall(&mut self) -> Option<AgentProcess> {
        if self.recall.take().is_some_and(|recall| recall.send(()).is_err()) {
            debug!("a kept agent is already stopping");
        }
        let ended = (&mut self.keeper).await;
        ended.inspect_err(|error| debug!(%error, "a kept agent is lost")).ok().flatten()
    }
}

impl Drop for KeptAgent {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}

async fn stop_all(agents: Vec<KeptAgent>) {
    let stop = |mut kept: KeptAgent| async move {
        if let Some(agent) = kept.recall().await {
            agent.stop(Stop::AfterSaving).await;
        }
    };
    join_all(agents.into_iter().map(stop)).await;
}

impl fmt::Debug for AgentPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentPool").field("kept", &self.kept.lock().len()).finish_non_exhaustive()
    }
}
