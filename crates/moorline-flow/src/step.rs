//! The life of any step: it is replayed from its record, or else begun, done and recorded.

use std::{convert::Infallible, sync::Arc, time::Duration};

use moorline_engine::{FlowSite, Pause, PauseCode, StepEnd, StepStart};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Notify;

use crate::{
    Host, StepError, name,
    replay::{Replay, no_longer_matches},
};

/// How long a replay waits for another branch to come to its recorded step. It may be waiting for something that is no step.
const OTHER_BRANCHES_TIMEOUT: Duration = Duration::from_secs(3);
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
    pub(crate) state: Mutex<State>,
    pub(crate) changed: Notify,
    /// Landings go one at a time, so that none has to merge and check again because of another.
    pub(crate) landing: tokio::sync::Mutex<()>,
}

pub(crate) struct State {
    pub(crate) replay: Replay,
    /// How many steps a pause would cut off.
    pub(crate) at_work: usize,
    /// By step, what the flow is to pause for once none is at work.
    pub(crate) pauses: Vec<(String, Pause)>,
    /// The scopes of the branches of each race that is not decided.
    pub(crate) branches_of_races: Vec<String>,
}

pub(crate) enum Begun<'a, T> {
    /// With the number of its last record.
    Replayed(u64, StepResult<T>),
    Live(Step<'a>),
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

impl State {
    /// A pause in one branch of a race does not hold up the others, since one of them may still win.
    fn lets_begin(&self, step: &str) -> bool {
        let is_rival = |paused: &str, branch: &String| {
            name::is_within(paused, branch)
                && !name::is_within(step, branch)
                && name::is_within(step, name::scope_of(branch))
        };
        self.pauses.iter().all(|(paused, pause)| {
            pause.code != PauseCode::Program
                && self.branches_of_races.iter().any(|branch| is_rival(paused, branch))
        })
    }
}

impl Attach {
    pub(crate) async fn begin<T: DeserializeOwned>(&self, start: StepStart) -> Begun<'_, T> {
        self.begin_as(start, false).await
    }

    /// The steps of a race's branches come after the race itself in a replay, so it must not wait for them.
    pub(crate) async fn begin_as<T: DeserializeOwned>(
        &self,
        start: StepStart,
        is_race: bool,
    ) -> Begun<'_, T> {
        let name = &start.step;
        if let Ok(outer) = WITHIN_STEP.try_with(String::clone) {
            let why = format!(
                "the step `{name}` is inside the step `{outer}`, whose replay would skip it; use `Flow::scope` to group steps"
            );
            match self.site.pause(Pause::new(PauseCode::Program, why)).await {}
        }
        let reached = self.state.lock().replay.reach(&start);
        let recorded = match reached {
            Ok(recorded) => recorded,
            Err(why) => match self.wrong_code(name, why).await {},
        };
        let began_ms = recorded.as_ref().map(|step| step.started_ms);
        if recorded.is_some() {
            self.changed.notify_waiters();
        }
        let end = recorded.and_then(|step| step.end);
        if !(is_race && began_ms.is_some()) {
            self.wait_for_replay_of(end.as_ref().map_or(u64::MAX, |(seq, _)| *seq)).await;
        }
        if let Some((seq, result)) = end {
            match serde_json::from_value(result) {
                Ok(result) => return Begun::Replayed(seq, result),
                Err(error) => {
                    let how =
                        format!("the result of the step `{name}` is of another type: {error}");
                    match self.wrong_code(name, no_longer_matches(&how)).await {}
                }
            }
        }
        let room =
            began_ms.map_or_else(|| self.state.lock().replay.require_room_for(name), |_| Ok(()));
        if let Err(why) = room {
            match self.wrong_code(name, why).await {}
        }
        self.until(|state| {
            let may_begin = state.lets_begin(name);
            state.at_work += usize::from(may_begin);
            may_begin
        })
        .await;
        Begun::Live(Step { attach: self, start, began_ms, is_at_work: true })
    }

    /// Waits until the code has come to every step that had begun before the record with this number.
    async fn wait_for_replay_of(&self, seq: u64) {
        let waits_at = |state: &State| state.replay.waits_at().filter(|&at| at < seq);
        loop {
            let Some(at) = waits_at(&self.state.lock()) else { return };
            let has_moved_on = self.until(|state| waits_at(state) != Some(at));
            if tokio::time::timeout(OTHER_BRANCHES_TIMEOUT, has_moved_on).await.is_err() {
                self.state.lock().replay.is_out_of_order = true;
                self.changed.notify_waiters();
            }
        }
    }

    pub(crate) async fn until(&self, mut holds: impl FnMut(&mut State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&mut self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// It pauses and does not fail, so that mended code can go on. The code is not told, and so cannot pass over it.
    pub(crate) async fn wrong_code(&self, step: &str, why: String) -> Infallible {
        self.halt(step, Pause::new(PauseCode::Program, why)).await
    }

    async fn halt(&self, step: &str, pause: Pause) -> Infallible {
        self.state.lock().pauses.push((step.to_owned(), pause));
        self.changed.notify_waiters();
        std::future::pending().await
    }

    /// Pauses the flow once a step has asked for that. Steps that are at work finish first, and no new one begins.
    pub(crate) async fn pause_when_due(&self) -> Infallible {
        loop {
            self.until(|state| state.at_work == 0 && !state.pauses.is_empty()).await;
            let first = self.state.lock().pauses.first().cloned();
            if let Some((_, pause)) = first {
                return self.site.pause(pause).await;
            }
        }
    }
}

impl Step<'_> {
    pub(crate) fn name(&self) -> &str {
        &self.start.step
    }

    /// Says that it only waits, so that a pause need not wait for it.
    pub(crate) fn only_waits(&mut self) {
        if std::mem::take(&mut self.is_at_work) {
            self.attach.state.lock().at_work -= 1;
            self.attach.changed.notify_waiters();
        }
    }

    /// Records that it begins. One that is not repeatable has an error instead if it has begun before.
    pub(crate) async fn start(&self, is_repeatable: bool) -> StepResult<()> {
        match self.began_ms {
            None => self.attach.site.start_step(self.start.clone(), !is_repeatable).await,
            Some(_) if is_repeatable => {}
            Some(_) => return Err(self.cut_off()),
        }
        Ok(())
    }

    pub(crate) fn cut_off(&self) -> StepError {
        StepError::CutOff { step: self.name().into() }
    }

    /// Records its result. Gives the record's number and the result as a replay will, so that the two never differ.
    pub(crate) async fn end<T: Serialize + DeserializeOwned>(
        self,
        result: StepResult<T>,
        may_change_files: bool,
    ) -> (u64, StepResult<T>) {
        self.end_showing(result, None, may_change_files).await
    }

    /// As [`end`](Self::end), for a result that holds a failure of its own, with these words.
    pub(crate) async fn end_showing<T: Serialize + DeserializeOwned>(
        self,
        result: StepResult<T>,
        failure: Option<String>,
        may_change_files: bool,
    ) -> (u64, StepResult<T>) {
        let (value, result) = there_and_back(result).unwrap_or_else(|why| {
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
        let seq = self.attach.site.end_step(end, may_change_files).await;
        self.attach.state.lock().replay.finish(self.name());
        (seq, result)
    }

    /// Leaves it without a result, to go on at the next attach.
    pub(crate) async fn pause(mut self, mut pause: Pause) -> Infallible {
        pause.error = format!("at the step `{}`: {}", self.name(), pause.error);
        // Asked for first, so that no new step begins in between.
        self.attach.state.lock().pauses.push((self.name().into(), pause));
        self.only_waits();
        self.attach.changed.notify_waiters();
        std::future::pending().await
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        self.only_waits();
    }
}

fn there_and_back<T: Serialize + DeserializeOwned>(result: T) -> Result<(Value, T), String> {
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
