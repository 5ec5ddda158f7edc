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
    pub(super) mail: Mutex<Mail>,
    pub(super) changed: Notify,
}

#[derive(Default)]
pub(super) struct Mail {
    /// Those of one line at most: the driver reads on only once they are taken.
    pub(super) events: VecDeque<Event>,
    /// Each message, and whether it may join the running turn.
    pub(super) messages: VecDeque<(UserMessage, bool)>,
    /// The calls that wait for approval.
    pub(super) asked: HashSet<CallId>,
    pub(super) answers: Vec<(CallId, Approval)>,
    pub(super) aborted: bool,
}

impl Control {
    pub(super) fn new(backend: &SubprocessBackend, mode: SessionMode) -> Self {
        Self {
            backend: backend.name().to_owned(),
            features: backend.features(),
            mode,
            mail: Mutex::default(),
            changed: Notify::new(),
        }
    }

    pub(super) fn take_event(&self) -> Option<Event> {
        self.mail.lock().events.pop_front()
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.mail.lock().aborted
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

    fn post(&self, message: UserMessage, steer: bool) -> Result<(), BackendError> {
        if !message.images.is_empty() {
            self.require(Feature::Images)?;
        }
        let mut mail = self.mail.lock();
        match mail.messages.len() {
            _ if mail.aborted => return Err(BackendError::Closed),
            waiting @ MAX_WAITING_MESSAGES.. => return Err(BackendError::QueueFull(waiting)),
            _ => mail.messages.push_back((message, steer)),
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
        self.post(message, false)
    }

    fn steer(&self, message: UserMessage) -> Result<(), BackendError> {
        self.require(Feature::Steering).and_then(|()| self.post(message, true))
    }

    fn approve(&self, call: &CallId, approval: Approval) -> Result<(), BackendError> {
        let mut mail = self.mail.lock();
        let Some(call) = mail.asked.take(call) else {
            return Err(BackendError::Invalid(format!("call {call} is not waiting for approval")));
        };
        mail.answers.push((call, approval));
        self.changed.notify_one();
        Ok(())
    }

    fn abort(&self) {
        *self.mail.lock() = Mail { aborted: true, ..Mail::default() };
        self.changed.notify_one();
    }
}
