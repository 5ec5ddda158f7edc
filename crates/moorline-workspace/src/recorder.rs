//! Passes a session's events to its log and to subscribers, and queues its notices for the user.

use std::{
    mem,
    path::Path,
    sync::{Arc, OnceLock},
    time::{SystemTime, UNIX_EPOCH},
};

use moorline_backend::{SessionId, TurnReport};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::{WorkspaceEvent, WorkspaceEventKind, event_log::EventLog, setup::Setup};

/// Room for one event from each of several thousand sessions.
const BUS_CAPACITY: usize = 4096;
const MAX_LISTED: usize = 256;

/// The events and notices of the whole workspace.
#[derive(Default)]
pub(crate) struct Bus {
    events: OnceLock<broadcast::Sender<WorkspaceEvent>>,
    /// Only ever added to, so a session can remember how many it has passed on.
    notices: Mutex<Vec<String>>,
}

impl Bus {
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<WorkspaceEvent> {
        self.events.get_or_init(|| broadcast::Sender::new(BUS_CAPACITY)).subscribe()
    }

    fn publish(&self, event: WorkspaceEvent) {
        if self.events.get().is_some_and(|events| events.send(event).is_err()) {
            tracing::trace!("nobody is subscribed to events any more");
        }
    }

    pub(crate) fn notice(&self, text: String) {
        push_once(&mut self.notices.lock(), text);
    }

    pub(crate) fn notices_from(&self, first: usize) -> Vec<String> {
        self.notices.lock()[first..].to_vec()
    }
}

/// The events and notices of one session.
pub(crate) struct Recorder {
    session: SessionId,
    setup: Arc<Setup>,
    bus: Arc<Bus>,
    log: Option<Arc<EventLog>>,
    /// Locked while an event is recorded, so that the file and the bus agree on the order.
    has_ended: Mutex<bool>,
    report: Mutex<TurnReport>,
}

impl Recorder {
    pub(crate) fn new(session: SessionId, setup: Arc<Setup>, bus: Arc<Bus>) -> Self {
        let log = setup.options.event_log.then(|| Arc::new(EventLog::new(&setup.home, &session)));
        Self { session, setup, bus, log, has_ended: Mutex::new(false), report: Mutex::default() }
    }

    pub(crate) fn log_path(&self) -> Option<&Path> {
        self.log.as_ref().map(|log| &*log.path)
    }

    pub(crate) fn record(&self, kind: WorkspaceEventKind) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let event =
            WorkspaceEvent { session: self.session.clone(), at_ms: now.as_millis() as u64, kind };
        let mut has_ended = self.has_ended.lock();
        if *has_ended {
            return;
        }
        tracing::trace!(session = %self.session, kind = ?event.kind, "a workspace event");
        *has_ended = event.kind == WorkspaceEventKind::SessionEnded;
        if let Some(log) = &self.log {
            log.append(event.clone());
        }
        self.bus.publish(event);
    }

    /// Waits until the events so far are in the log, so that a killed process loses none of them.
    pub(crate) async fn flush(&self) {
        if let Some(log) = &self.log
            && let Err(error) = log.flush().await
        {
            self.notice(format!("cannot write {}: {error}", log.path.display()));
        }
    }

    /// Queues text for the user, for the next turn boundary.
    pub(crate) fn notice(&self, mut text: String) {
        self.setup.secrets.redact(&mut text);
        tracing::debug!(text, "a notice for the user");
        push_once(&mut self.report.lock().notices, text);
    }

    pub(crate) fn egress_denied(&self, target: String) {
        self.setup.count(|metrics| metrics.count_denied_egress());
        push_once(&mut self.report.lock().denied_egress, target.clone());
        self.record(WorkspaceEventKind::EgressDenied { target });
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        mem::take(&mut self.report.lock().notices)
    }

    pub(crate) fn take_report(&self) -> TurnReport {
        mem::take(&mut self.report.lock())
    }
}

fn push_once(list: &mut Vec<String>, text: String) {
    if list.len() < MAX_LISTED && !list.contains(&text) {
        list.push(text);
    }
}
