//! What passes between the loop, its reader and its control handles.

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
    state: Mutex<State>,
    reader: AtomicWaker,
}

#[derive(Default)]
struct State {
    /// The event that the loop has stopped at.
    event: Option<EventKind>,
    /// Each with whether it was offered to the running turn.
    messages: VecDeque<(UserMessage, bool)>,
    asked: Option<CallId>,
    answer: Option<Approval>,
    status: Option<ExitStatus>,
}

impl Control {
    pub(super) fn new(mode: SessionMode) -> Self {
        Self { mode, state: Mutex::default(), reader: AtomicWaker::new() }
    }

    /// Hands an event to the reader, and goes on only when the reader asks for the next one.
    pub(crate) async fn emit(&self, event: EventKind) {
        self.state.lock().event = Some(event);
        self.until(|state| state.event.is_none().then_some(())).await;
    }

    /// Needs no waker of its own: the reader polls the loop, and every command wakes the reader.
    async fn until<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| ready(&mut self.state.lock()).map_or(Poll::Pending, Poll::Ready)).await
    }

    pub(super) async fn next_message(&self) -> UserMessage {
        self.until(|state| state.messages.pop_front()).await.0
    }

    pub(super) fn take_steering(&self) -> Option<UserMessage> {
        let messages = &mut self.state.lock().messages;
        let at = messages.iter().position(|(_, steers)| *steers)?;
        messages.remove(at).map(|(message, _)| message)
    }

    /// Call this before the request is emitted, so that an answer can come at once.
    pub(super) fn expect_approval(&self, call: &CallId) {
        self.state.lock().asked = Some(call.clone());
    }

    pub(super) async fn approval(&self) -> Approval {
        self.until(|state| state.answer.take()).await
    }

    /// The first status stands.
    pub(super) fn end(&self, status: ExitStatus) {
        self.state.lock().status.get_or_insert(status);
        self.reader.wake();
    }

    pub(super) fn status(&self) -> Option<ExitStatus> {
        self.state.lock().status
    }

    pub(super) fn wake_on_command(&self, reader: &Waker) {
        self.reader.register(reader);
    }

    pub(super) fn take_event(&self) -> Option<EventKind> {
        let mut state = self.state.lock();
        state.event.take().filter(|_| state.status != Some(ExitStatus::Aborted))
    }

    fn queue(&self, message: UserMessage, steers: bool) -> Result<(), BackendError> {
        let mut state = self.state.lock();
        if state.status.is_some() || (!steers && self.mode == SessionMode::SingleShot) {
            return Err(BackendError::Closed);
        }
        if state.messages.len() == MAX_WAITING_MESSAGES {
            return Err(BackendError::QueueFull(MAX_WAITING_MESSAGES));
        }
        state.messages.push_back((message, steers));
        drop(state);
        self.reader.wake();
        Ok(())
    }
}

impl SessionControl for Control {
    fn send(&self, message: UserMessage) -> Result<(), BackendError> {
        self.queue(message, false)
    }

    fn steer(&self, message: UserMessage) -> Result<(), BackendError> {
        self.queue(message, true)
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
