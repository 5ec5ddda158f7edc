//! The session that callers hold.
//!
//! Its tool loop is one future, polled by `next_event` and by nothing else. It stops at each event, so the reader can
//! make that event durable before anything follows from it. A cancelled read leaves the future as it was, and dropping
//! the future stops its request and its tools.

mod answer;
mod ask;
mod calls;
mod compact;
mod prompt;
mod remedy;
mod state;
mod turn;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use moorline_backend::{
    AgentSession, BackendError, Event, ExitStatus, SessionControl, SessionId, SessionSpec,
    async_trait,
};

use crate::config::Config;
use crate::control::Control;

pub(crate) struct HttpSession {
    id: SessionId,
    control: Arc<Control>,
    /// `None` once the end has been reported.
    tool_loop: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl HttpSession {
    pub(crate) fn new(config: Config, spec: SessionSpec) -> Result<Self, BackendError> {
        let (id, control) = (spec.session_id.clone(), Arc::new(Control::new(spec.mode)));
        let tool_loop = state::ToolLoop::new(config, spec, Arc::clone(&control))?;
        Ok(Self { id, control, tool_loop: Some(Box::pin(tool_loop.run())) })
    }

    fn poll_event(&mut self, context: &mut Context) -> Poll<Option<Event>> {
        self.control.wake_on_command(context.waker());
        if let Some(tool_loop) = &mut self.tool_loop
            && self.control.status().is_none()
            && tool_loop.as_mut().poll(context).is_pending()
        {
            // An abort that came just now has woken this reader again.
            return match self.control.take_event() {
                Some(event) => Poll::Ready(Some(event.into())),
                None => Poll::Pending,
            };
        }
        self.tool_loop = None;
        Poll::Ready(None)
    }
}

#[async_trait]
impl AgentSession for HttpSession {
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
        self.control.status().filter(|_| self.tool_loop.is_none())
    }
}

impl Drop for HttpSession {
    fn drop(&mut self) {
        self.control.abort();
    }
}
