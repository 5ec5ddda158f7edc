//! The life of any step: it is replayed from its record, or else begun, done and recorded.

use std::{collections::HashSet, convert::Infallible, sync::Arc};

use futures_util::task::AtomicWaker;
use moorline_engine::{FlowSite, Pause, PauseCode, StepEnd, StepStart};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Notify;

use crate::{
    Host, StepError, name,
    order::ResultQueue,
    races::Races,
    replay::{Replay, no_longer_matches},
};

const MAX_DESCRIPTION_CHARS: usize = 300;
/// Every result is read again at each attach.
const MAX_RESULT_BYTES: usize = 16 << 20;

tokio::task_local! {
    /// The step whose closure is running.
    pub(crate) static WITHIN_STEP: String;
}

pub(crate) type StepResult<T> = Result<T, StepError>;

/// One attach to a flow.
pub(crate) struct Attach {
    pub(crate) site: FlowSite,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) state: Mutex<AttachState>,
    /// Wakes the steps that a pause keeps from beginning.
    pub(crate) changed: Notify,
    /// Wakes [`Attach::run_in_order`], for a step that runs in another Tokio task.
    pub(crate) order_waker: AtomicWaker,
    /// Landings go one at a time, so that none has to merge and check again because of another.
    pub(crate) landing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(crate) struct AttachState {
    pub(crate) replay: Replay,
    pub(crate) queue: ResultQueue,
    pub(crate) races: Races,
    /// The steps that the code waits for and that have no result yet.
    pub(crate) open: HashSet<String>,
    /// How many steps a pause would cut off.
    pub(crate) at_work: usize,
    /// By step, what the flow is to pause for once none is at work.
    pub(crate) pauses: Vec<(String, Pause)>,
}

pub(crate) enum Begun<'a, T> {
    /// With the number of its last record.
    Replayed(u64, StepResult<T>),
    Live(Step<'a>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StepKind {
    Plain,
    /// A recorded race is given to the code at once, since its branches have to be replayed before its result is due.
    Race,
}

/// Whether a step that was cut off may run again.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Repeat {
    Allowed,
    Never,
}

/// What a step has done to the flow's own folder, whose files are saved with its result if they may have changed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FlowFolder {
    MayHaveChanged,
    Untouched,
}

/// A step that has no result yet.
pub(crate) struct Step<'a> {
    attach: &'a Attach,
    start: StepStart,
    /// When an earlier attach began it.
    pub(crate) began_ms: Option<u64>,
    is_at_work: bool,
}

/// Describes a step. `options` count as part of what it does, but are not shown.
pub(crate) fn describe(name: String, does: &str, options: &str) -> StepStart {
    let digest = name::digest(&format!("{}:{does}{options}", does.len()));
    StepStart::new(name, String::from_iter(does.chars().take(MAX_DESCRIPTION_CHARS)), digest)
}

impl Attach {
    /// Finds a step's recorded result, or else waits until the step may begin.
    pub(crate) async fn begin<T: DeserializeOwned>(&self, start: StepStart) -> Begun<'_, T> {
        self.begin_as(start, StepKind::Plain).await
    }

    pub(crate) async fn begin_as<T: DeserializeOwned>(
        &self,
        start: StepStart,
        kind: StepKind,
    ) -> Begun<'_, T> {
        let is_race = kind == StepKind::Race;
        let name = &start.step;
        if let Ok(outer) = WITHIN_STEP.try_with(String::clone) {
            let why = format!(
                "the step `{name}` is inside the step `{outer}`, whose replay would skip it; use `Flow::scope` to group steps"
            );
            match self.site.pause(Pause::new(PauseCode::Program, why)).await {}
        }
        let (reached, has_lost) = {
            let mut state = self.state.lock();
            (state.replay.reach(&start), state.races.note_step(name))
        };
        let recorded = match reached {
            Ok(recorded) => recorded,
            Err(why) => match self.pause_for_wrong_code(name, why).await {},
        };
        self.order_waker.wake();
        let began_ms = recorded.as_ref().map(|step| step.started_ms);
        if let Some((seq, result)) = recorded.and_then(|step| step.end) {
            if !is_race {
                self.wait_until_next(seq).await;
            }
            match serde_json::from_value(result) {
                Ok(result) => return Begun::Replayed(seq, result),
                Err(error) => {
                    let how =
                        format!("the result of the step `{name}` is of another type: {error}");
                    match self.pause_for_wrong_code(name, no_longer_matches(&how)).await {}
                }
            }
        }
        let is_due = is_race && began_ms.is_some();
        if has_lost && !is_due {
            return std::future::pending().await;
        }
        self.state.lock().open.insert(name.clone());
        let mut step = Step { attach: self, start, began_ms, is_at_work: false };
        if !is_due {
            self.end_of_replay().await;
            step.wait_to_begin().await;
        }
        Begun::Live(step)
    }

    /// Wakes everything that waits on whether the flow is to pause.
    pub(crate) fn reconsider(&self) {
        self.changed.notify_waiters();
        self.order_waker.wake();
    }

    /// Pauses the flow because its code is wrong, and never returns. A pause lets corrected code go on, and code that
    /// is not told cannot ignore the error.
    pub(crate) async fn pause_for_wrong_code(&self, step: &str, why: String) -> Infallible {
        self.state.lock().pauses.push((step.to_owned(), Pause::new(PauseCode::Program, why)));
        self.reconsider();
        std::future::pending().await
    }
}

impl Step<'_> {
    /// No step begins once the flow is to pause.
    async fn wait_to_begin(&mut self) {
        let attach = self.attach;
        if self.began_ms.is_none() {
            let room = attach.state.lock().replay.require_room_for(&self.start);
            if let Err(why) = room {
                match attach.pause_for_wrong_code(self.name(), why).await {}
            }
        }
        // This step may show that a rival of a paused one is still in the race.
        attach.reconsider();
        while !self.is_at_work {
            let changed = attach.changed.notified();
            {
                let mut state = attach.state.lock();
                self.is_at_work = state.pause_in_force().is_none();
                state.at_work += usize::from(self.is_at_work);
            }
            if !self.is_at_work {
                changed.await;
            }
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.start.step
    }

    /// Says that it only waits, so that a pause need not wait for it.
    pub(crate) fn only_waits(&mut self) {
        if std::mem::take(&mut self.is_at_work) {
            self.attach.state.lock().at_work -= 1;
            self.attach.order_waker.wake();
        }
    }

    /// Records that a step begins which may run again if it is cut off.
    pub(crate) async fn start_repeatable(&self) {
        if self.began_ms.is_none() {
            // Losing this record to a power cut only repeats the step.
            let sync = false;
            self.attach.site.start_step(self.start.clone(), sync).await;
        }
    }

    /// Durably records that a step begins which must run at most once. Fails if an earlier attach has begun it.
    async fn start_once(&self) -> StepResult<()> {
        if self.began_ms.is_some() {
            return Err(self.cut_off());
        }
        let sync = true;
        self.attach.site.start_step(self.start.clone(), sync).await;
        Ok(())
    }

    /// Records that it begins. Fails if it has begun before and may not run again.
    pub(crate) async fn start(&self, repeat: Repeat) -> StepResult<()> {
        match repeat {
            Repeat::Allowed => self.start_repeatable().await,
            Repeat::Never => self.start_once().await?,
        }
        Ok(())
    }

    pub(crate) fn cut_off(&self) -> StepError {
        StepError::CutOff { step: self.name().into() }
    }

    /// Records its result, and gives that back as a replay will, so that the two never differ.
    pub(crate) async fn end<T: Serialize + DeserializeOwned>(
        self,
        result: StepResult<T>,
        folder: FlowFolder,
    ) -> StepResult<T> {
        let (_seq, result) = self.end_numbered(result, None, folder).await;
        result
    }

    /// As [`end`](Self::end), and also gives the number of the record. `failure` is shown to a person for a result that
    /// is `Ok` but holds a failure of its own.
    pub(crate) async fn end_numbered<T: Serialize + DeserializeOwned>(
        self,
        result: StepResult<T>,
        failure: Option<String>,
        folder: FlowFolder,
    ) -> (u64, StepResult<T>) {
        let (value, result) = round_trip(result).unwrap_or_else(|why| {
            let message = format!(
                "the step `{}` has run, but its result cannot be recorded: {why}",
                self.name()
            );
            let error = StepError::Failed { message };
            (serde_json::json!(Err::<(), _>(&error)), Err(error))
        });
        let end = StepEnd::new(
            self.name(),
            value,
            result.as_ref().err().map(ToString::to_string).or(failure),
        );
        let seq = self.attach.site.end_step(end, folder == FlowFolder::MayHaveChanged).await;
        self.attach.state.lock().replay.finish(self.name());
        self.attach.wait_until_next(seq).await;
        (seq, result)
    }

    /// Leaves it without a result, to go on at the next attach.
    pub(crate) async fn pause(mut self, mut pause: Pause) -> Infallible {
        pause.error = format!("at the step `{}`: {}", self.name(), pause.error);
        // Asked for first, so that no new step begins in between.
        self.attach.state.lock().pauses.push((self.name().into(), pause));
        self.only_waits();
        self.attach.reconsider();
        std::future::pending().await
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        self.attach.state.lock().open.remove(self.name());
        self.only_waits();
        self.attach.order_waker.wake();
    }
}

fn round_trip<T: Serialize + DeserializeOwned>(result: T) -> Result<(Value, T), String> {
    let value = recordable(&result)?;
    let result = T::deserialize(&value).map_err(|error| error.to_string())?;
    Ok((value, result))
}

/// A result as JSON, or why the journal could not take it or give it back.
pub(crate) fn recordable(result: &impl Serialize) -> Result<Value, String> {
    let json = serde_json::to_string(result).map_err(|error| error.to_string())?;
    if json.len() > MAX_RESULT_BYTES {
        return Err(format!("it has {} bytes, over the limit of {MAX_RESULT_BYTES}", json.len()));
    }
    // JSON is read only to a certain depth, and in its record the value lies deeper.
    let [[value]]: [[Value; 1]; 1] =
        serde_json::from_str(&format!("[[{json}]]")).map_err(|error| error.to_string())?;
    Ok(value)
}
