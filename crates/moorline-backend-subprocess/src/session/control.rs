//! What passes between a session's callers and its driver.

use std::collections::{HashSet, VecDeque};

use moorline_backend::{
    AgentBackend, Approval, BackendError, CallId, Event, Feature, Features, SessionControl,
    SessionMode, UserMessage,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::SubprocessBackend;

const MAX_WAITING_MESSAGES: usize = 1024;

pub(super) struct Control {
    backend: String,
    features: Features,
    mode: SessionMode,
    pub(super) shared: Mutex<ControlState>,
    pub(super) changed: Notify,
}

#[derive(Default)]
pub(super) struct ControlState {
    /// The events that wait for the reader. They are of one line at most, since the driver reads on only once they are
    /// taken.
    pub(super) events: VecDeque<Event>,
    /// The messages that the driver has not taken yet.
    pub(super) messages: VecDeque<(UserMessage, Delivery)>,
    /// The calls that wait for approval.
    pub(super) asked: HashSet<CallId>,
    pub(super) answers: Vec<(CallId, Approval)>,
    pub(super) aborted: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delivery {
    OwnTurn,
    /// To the running turn, if the agent takes it in time.
    Steer,
}

impl Control {
    pub(super) fn new(backend: &SubprocessBackend, mode: SessionMode) -> Self {
        Self {
            backend: backend.name().to_owned(),
            features: backend.features(),
            mode,
            shared: Mutex::default(),
            changed: Notify::new(),
        }
    }

    pub(super) fn take_event(&self) -> Option<Event> {
        self.shared.lock().events.pop_front()
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.shared.lock().aborted
    }

    /// `None` if the session is aborted first.
    pub(super) async fn unless_aborted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let aborted = async {
            while !self.is_aborted() {
                self.changed.notified().await;
            }
        };
        tokio::select! {
            biased;
            () = aborted => None,
            done = work => Some(done),
        }
    }

    fn require(&self, feature: Feature) -> Result<(), BackendError> {
        if self.features.has(feature) {
            return Ok(());
        }
        Err(BackendError::unsupported(&self.backend, feature))
    }

    fn post(&self, message: UserMessage, delivery: Delivery) -> Result<(), BackendError> {
        if !message.images.is_empty() {
            self.require(Feature::Images)?;
        }
        let mut shared = self.shared.lock();
        match shared.messages.len() {
            _ if shared.aborted => return Err(BackendError::Closed),
            waiting @ MAX_WAITING_MESSAGES.. => return Err(BackendError::QueueFull(waiting)),
            _ => shared.messages.push_back((message, delivery)),
        }
        self.changed.notify_one();
        Ok(())
    }
}

impl SessionControl for Control {
    fn send(&self, message: UserMessage) -> Result<(), BackendError> {
        if self.mode == SessionMode::SingleShot {
            return Err(BackendError::Closed);
        }
        self.post(message, Delivery::OwnTurn)
    }

    fn steer(&self, message: UserMessage) -> Result<(), BackendError> {
        self.require(Feature::Steering)?;
        self.post(message, Delivery::Steer)
    }

    fn approve(&self, call: &CallId, approval: Approval) -> Result<(), BackendError> {
        let mut shared = self.shared.lock();
        let Some(call) = shared.asked.take(call) else {
            return Err(BackendError::Invalid(format!("call {call} is not waiting for approval")));
        };
        shared.answers.push((call, approval));
        self.changed.notify_one();
        Ok(())
    }

    fn abort(&self) {
        *self.shared.lock() = ControlState { aborted: true, ..ControlState::default() };
        self.changed.notify_one();
    }
}
