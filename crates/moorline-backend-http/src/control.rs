//! Hands events from the tool loop to the session's reader, and commands from its control handles to the loop.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use futures_util::task::AtomicWaker;
use moorline_backend::{
    Approval, BackendError, CallId, EventKind, ExitStatus, SessionControl, SessionMode, UserMessage,
};
use parking_lot::Mutex;

const MAX_WAITING_MESSAGES: usize = 1024;

pub(crate) struct Control {
    mode: SessionMode,
    state: Mutex<ControlState>,
    reader: AtomicWaker,
}

#[derive(Default)]
struct ControlState {
    /// The event that the loop has stopped at.
    event: Option<EventKind>,
    /// The messages that the loop has not taken yet.
    messages: VecDeque<(UserMessage, Delivery)>,
    asked: Option<CallId>,
    answer: Option<Approval>,
    status: Option<ExitStatus>,
}

/// How a message reaches the model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    OwnTurn,
    /// To the running turn, if that takes another step.
    Steer,
}

impl Control {
    pub(crate) fn new(mode: SessionMode) -> Self {
        Self { mode, state: Mutex::default(), reader: AtomicWaker::new() }
    }

    /// Hands an event to the reader, and goes on only when the reader asks for the next one.
    pub(crate) async fn emit(&self, event: EventKind) {
        self.state.lock().event = Some(event);
        self.until(|state| state.event.is_none().then_some(())).await;
    }

    /// Needs no waker of its own: the reader polls the loop, and every command wakes the reader.
    async fn until<T>(&self, mut ready: impl FnMut(&mut ControlState) -> Option<T>) -> T {
        poll_fn(|_| ready(&mut self.state.lock()).map_or(Poll::Pending, Poll::Ready)).await
    }

    pub(crate) async fn next_message(&self) -> UserMessage {
        let (message, _) = self.until(|state| state.messages.pop_front()).await;
        message
    }

    pub(crate) fn take_steering(&self) -> Option<UserMessage> {
        let messages = &mut self.state.lock().messages;
        let at = messages.iter().position(|(_, delivery)| *delivery == Delivery::Steer)?;
        messages.remove(at).map(|(message, _)| message)
    }

    /// Call this before the request is emitted, so that an answer can come at once.
    pub(crate) fn expect_approval(&self, call: &CallId) {
        self.state.lock().asked = Some(call.clone());
    }

    pub(crate) async fn approval(&self) -> Approval {
        self.until(|state| state.answer.take()).await
    }

    /// Ends the session. One that has already ended keeps its status.
    pub(crate) fn end(&self, status: ExitStatus) {
        self.state.lock().status.get_or_insert(status);
        self.reader.wake();
    }

    pub(crate) fn status(&self) -> Option<ExitStatus> {
        self.state.lock().status
    }

    pub(crate) fn wake_on_command(&self, reader: &Waker) {
        self.reader.register(reader);
    }

    pub(crate) fn take_event(&self) -> Option<EventKind> {
        let mut state = self.state.lock();
        state.event.take().filter(|_| state.status != Some(ExitStatus::Aborted))
    }

    fn queue(&self, message: UserMessage, delivery: Delivery) -> Result<(), BackendError> {
        let mut state = self.state.lock();
        if state.status.is_some()
            || (delivery == Delivery::OwnTurn && self.mode == SessionMode::SingleShot)
        {
            return Err(BackendError::Closed);
        }
        if state.messages.len() == MAX_WAITING_MESSAGES {
            return Err(BackendError::QueueFull(MAX_WAITING_MESSAGES));
        }
        state.messages.push_back((message, delivery));
        drop(state);
        self.reader.wake();
        Ok(())
    }
}

impl SessionControl for Control {
    fn send(&self, message: UserMessage) -> Result<(), BackendError> {
        self.queue(message, Delivery::OwnTurn)
    }

    fn steer(&self, message: UserMessage) -> Result<(), BackendError> {
        self.queue(message, Delivery::Steer)
    }

    fn approve(&self, call: &CallId, approval: Approval) -> Result<(), BackendError> {
        let mut state = self.state.lock();
        if state.status.is_some() || state.asked.take_if(|asked| asked == call).is_none() {
            return Err(BackendError::Invalid(format!("call {call} is not waiting for approval")));
        }
        state.answer = Some(approval);
        drop(state);
        self.reader.wake();
        Ok(())
    }

    fn abort(&self) {
        self.end(ExitStatus::Aborted);
    }
}
