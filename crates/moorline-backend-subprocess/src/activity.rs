//! Works out, from what an agent reports, when its calls may be changing files.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    path::PathBuf,
    time::{SystemTime, UNIX_EPOCH},
};

use moorline_backend::{CallActivity, CallId, CallStage};

/// Past this many, further background jobs are taken for one that never ends.
const MAX_JOBS: usize = 256;

/// The calls of one turn that have effects, and its background jobs, by the agent's ids.
pub(crate) struct Activities {
    /// When what is being reported happened.
    pub(crate) time: RangeInclusive<SystemTime>,
    calls: HashMap<CallId, TrackedCall>,
    jobs: Vec<CallId>,
}

struct TrackedCall {
    announced: RangeInclusive<SystemTime>,
    paths: Vec<PathBuf>,
    is_running: bool,
}

/// How it became known that a call runs.
#[derive(Clone, Copy)]
pub(crate) enum StartSignal {
    /// It waits for our permission.
    Permitted,
    /// The agent says that it has begun.
    Reported,
    /// Its result has come.
    Implied,
}

impl Default for Activities {
    fn default() -> Self {
        Self { time: UNIX_EPOCH..=UNIX_EPOCH, calls: HashMap::new(), jobs: Vec::new() }
    }
}

impl Activities {
    pub(crate) fn announce(&mut self, id: CallId) {
        let call =
            TrackedCall { announced: self.time.clone(), paths: Vec::new(), is_running: false };
        self.calls.insert(id, call);
    }

    pub(crate) fn add_path(&mut self, id: &CallId, path: PathBuf) {
        if let Some(call) = self.calls.get_mut(id) {
            call.paths.push(path);
        }
    }

    pub(crate) fn start(&mut self, id: &CallId, start: StartSignal) -> Option<CallActivity> {
        let call = self.calls.get_mut(id).filter(|call| !call.is_running)?;
        call.is_running = true;
        let mut activity = CallActivity::new(id.clone(), CallStage::Running);
        match start {
            // The paths are given only now, since a file's old content can be saved only while the call still waits.
            StartSignal::Permitted => activity.paths.clone_from(&call.paths),
            StartSignal::Reported => activity.since = Some(self.time.clone()),
            StartSignal::Implied => activity.since = Some(call.announced.clone()),
        }
        Some(activity)
    }

    /// For a call that now waits for a person.
    pub(crate) fn park(&mut self, id: &CallId) -> Option<CallActivity> {
        let call = self.calls.get_mut(id).filter(|call| call.is_running)?;
        call.is_running = false;
        Some(self.stopped(id))
    }

    pub(crate) fn finish(&mut self, id: &CallId) -> Option<CallActivity> {
        self.calls.remove(id).filter(|call| call.is_running).map(|_| self.stopped(id))
    }

    /// For a call whose agent waits for us, and so cannot have gone on to anything else.
    pub(crate) fn finish_now(&mut self, id: &CallId) -> Option<CallActivity> {
        self.finish(id).map(|_| CallActivity::new(id.clone(), CallStage::Stopped))
    }

    pub(crate) fn jobs(&self) -> &[CallId] {
        &self.jobs
    }

    pub(crate) fn start_job(&mut self, id: CallId) -> Option<CallActivity> {
        if self.jobs.contains(&id) || self.jobs.len() > MAX_JOBS {
            return None;
        }
        self.calls.remove(&id);
        self.jobs.push(id.clone());
        Some(CallActivity::new(id, CallStage::Background))
    }

    pub(crate) fn finish_job(&mut self, id: &CallId) -> Option<CallActivity> {
        let place =
            self.jobs.iter().position(|job| job == id).filter(|_| self.jobs.len() <= MAX_JOBS)?;
        self.jobs.swap_remove(place);
        Some(self.stopped(id))
    }

    fn stopped(&self, id: &CallId) -> CallActivity {
        let mut activity = CallActivity::new(id.clone(), CallStage::Stopped);
        // A command often writes just before it ends, so an earlier time would leave its own work in doubt.
        activity.since = Some(*self.time.end()..=*self.time.end());
        activity
    }
}
