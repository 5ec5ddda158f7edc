//! A session is one future, polled by `next_event` and by nothing else. It stops at each event, so
//! the reader can make that event durable before anything follows from it. A cancelled read leaves
//! the future as it was, and dropping the future stops its request and its tools.

mod answer;
mod ask;
mod calls;
mod compact;
mod control;
mod prompt;
mod remedy;
mod turn;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use moorline_backend::{
    AgentSession, BackendError, Event, ExitStatus, SessionControl, SessionId, SessionSpec,
    async_trait,
};

pub(crate) use control::Control;

use crate::HttpBackend;

pub(crate) struct Session {
    id: SessionId,
    control: Arc<Control>,
    /// `None` once the end has been reported.
    agent: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Session {
    pub(crate) fn new(backend: HttpBackend, spec: SessionSpec) -> Result<Self, BackendError> {
        let (id, control) = (spec.session_id.clone(), Arc::new(Control::new(spec.mode)));
        let agent = turn::Agent::new(backend, spec, Arc::clone(&control))?;
        Ok(Self { id, control, agent: Some(Box::pin(agent.run())) })
    }

    fn poll_event(&mut self, context: &mut Context) -> Poll<Option<Event>> {
        self.control.wake_on_command(context.waker());
        if let Some(agent) = &mut self.agent
            && self.control.status().is_none()
            && agent.as_mut().poll(context).is_pending()
        {
            // An abort that came just now has woken this reader again.
            return self
                .control
                .take_event()
                .map_or(Poll::Pending, |e| Poll::Ready(Some(e.into())));
        }
        self.agent = None;
        Poll::Ready(None)
    }
}

#[async_trait]
impl AgentSession for Session {
    fn session_id(&self) -> &SessionId {
        &self.id
    }

    async fn next_event(&mut self) -> Result<Option<Event>, BackendError> {
        Ok(poll_fn(|context| self.poll_event(context)).await)
    }

    fn control(&self) -> Arc<dyn SessionControl> {
        self.control.clone()
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        self.control.status().filter(|_| self.agent.is_none())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.control.abort();
    }
}
