//! The session that callers hold: a driver that runs only while it is read.

mod agent;
mod control;
mod driver;
mod guarding;
mod host_calls;
mod orphans;
mod pipes;
mod pool;
mod start_settings;

use std::{future::poll_fn, pin::Pin, sync::Arc, task::Poll};

use moorline_backend::{
    AgentSession, BackendError, Event, ExitStatus, SessionControl, SessionId, SessionSpec,
    async_trait,
};

pub use self::pool::AgentPool;
use self::{control::Control, driver::Driver};
use crate::SubprocessBackend;

type Driving = Pin<Box<dyn Future<Output = Result<ExitStatus, BackendError>> + Send>>;

struct SubprocessSession {
    id: SessionId,
    control: Arc<Control>,
    /// Kept here rather than in a read, which makes reads cancel-safe. It owns the process.
    driving: Option<Driving>,
    status: Option<ExitStatus>,
}

pub(crate) async fn start(
    backend: SubprocessBackend,
    spec: SessionSpec,
) -> Result<Box<dyn AgentSession>, BackendError> {
    let (id, control) = (spec.session_id.clone(), Arc::new(Control::new(&backend, spec.mode)));
    let driver = Driver::start(backend, spec, Arc::clone(&control)).await?;
    Ok(Box::new(SubprocessSession {
        id,
        control,
        driving: Some(Box::pin(driver.run())),
        status: None,
    }))
}

#[async_trait]
impl AgentSession for SubprocessSession {
    fn session_id(&self) -> &SessionId {
        &self.id
    }

    async fn next_event(&mut self) -> Result<Option<Event>, BackendError> {
        poll_fn(|context| {
            let Some(driving) = &mut self.driving else { return Poll::Ready(Ok(None)) };
            if let Some(event) = self.control.take_event() {
                return Poll::Ready(Ok(Some(event)));
            }
            let Poll::Ready(ending) = driving.as_mut().poll(context) else {
                let event = self.control.take_event();
                return event.map_or(Poll::Pending, |event| Poll::Ready(Ok(Some(event))));
            };
            self.driving = None;
            self.control.abort();
            self.status = Some(*ending.as_ref().unwrap_or(&ExitStatus::Failed));
            Poll::Ready(ending.map(|_| None))
        })
        .await
    }

    fn control(&self) -> Arc<dyn SessionControl> {
        self.control.clone()
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        self.status
    }
}

impl Drop for SubprocessSession {
    fn drop(&mut self) {
        self.control.abort();
    }
}
