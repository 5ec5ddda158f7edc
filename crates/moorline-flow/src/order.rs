//! Runs a flow's code so that a replay sees just what the first run saw.
//!
//! Results are handed to the code one at a time, in the order of their records, and each only once the code has done all
//! that it can with the one before. So branches that share a lock or a queue, or that drop each other, meet the same way
//! every time.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use futures_util::task::AtomicWaker;
use moorline_engine::Pause;
use tokio::{sync::oneshot, task::coop, time::Instant};

use crate::step::{Attach, State};

/// How long a replay waits for another branch to come to its recorded step. It may be waiting for something that is no step.
const OTHER_BRANCHES_TIMEOUT: Duration = Duration::from_secs(3);
/// A step's closure may never be still, and must not hold up the others for ever.
const MAX_BUSY_POLLS: u32 = 256;
/// The places of steps that have no result yet, behind any record's number.
const AFTER_THE_RECORD: u64 = 1 << 63;

/// The steps that wait to go on.
#[derive(Default)]
pub(crate) struct Queue {
    waiting: BTreeMap<u64, oneshot::Sender<()>>,
    unfinished: u64,
    /// Whether all that was recorded has been handed over.
    has_caught_up: bool,
}

impl Attach {
    /// Waits until the result in the record with this number is the next for the code.
    pub(crate) async fn turn_of(&self, seq: u64) {
        let (go, may_go) = oneshot::channel();
        self.state.lock().queue.waiting.insert(seq, go);
        self.conductor.wake();
        if may_go.await.is_err() {
            tracing::debug!(seq, "two steps had the same record");
        }
    }

    /// Waits until the code has been given all that is recorded.
    pub(crate) async fn end_of_replay(&self) {
        let place = {
            let queue = &mut self.state.lock().queue;
            if queue.has_caught_up {
                return;
            }
            queue.unfinished += 1;
            AFTER_THE_RECORD + queue.unfinished
        };
        self.turn_of(place).await;
    }

    /// Runs the code to its end, or until the flow is to pause.
    pub(crate) async fn conduct<T>(&self, code: impl Future<Output = T>) -> Result<T, Pause> {
        let alarm = Arc::new(Alarm::default());
        let waker = Waker::from(Arc::clone(&alarm));
        let (mut code, mut patience) = (pin!(code), pin!(tokio::time::sleep(Duration::ZERO)));
        let (mut busy_polls, mut awaited) = (0, None);
        poll_fn(|context| {
            alarm.task.register(context.waker());
            alarm.has_rung.store(false, Ordering::SeqCst);
            if let Poll::Ready(result) = code.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Poll::Ready(Ok(result));
            }
            self.conductor.register(context.waker());
            // A future that Tokio has made to yield is woken only later.
            let is_busy = alarm.has_rung.load(Ordering::SeqCst) || !coop::has_budget_remaining();
            busy_polls = if is_busy { (busy_polls + 1) % MAX_BUSY_POLLS } else { 0 };
            if busy_polls == 0 {
                let mut state = self.state.lock();
                match state.next_move() {
                    Move::HandedOver => {}
                    Move::Pause(pause) => return Poll::Ready(Err(pause)),
                    Move::None => return Poll::Pending,
                    Move::Await(record) => {
                        if awaited.replace(record) != Some(record) {
                            patience.as_mut().reset(Instant::now() + OTHER_BRANCHES_TIMEOUT);
                        }
                        std::task::ready!(patience.as_mut().poll(context));
                        state.replay.is_out_of_order = true;
                    }
                }
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }
}

/// What there is to do while the code is still.
enum Move {
    HandedOver,
    /// The code has yet to come to the step that this record began.
    Await(u64),
    Pause(Pause),
    None,
}

impl State {
    fn next_move(&mut self) -> Move {
        // Code that is wrong is given nothing more of its record.
        let is_stopped = !self.queue.has_caught_up && self.binding_pause().is_some();
        while let Some(first) = self.queue.waiting.first_entry().filter(|_| !is_stopped) {
            let is_dropped = first.get().is_closed();
            if let Some(record) =
                self.replay.waits_at().filter(|at| at < first.key() && !is_dropped)
            {
                return Move::Await(record);
            }
            let (place, go) = first.remove_entry();
            if go.send(()).is_ok() {
                self.queue.has_caught_up |= place > AFTER_THE_RECORD;
                return Move::HandedOver;
            }
        }
        match self.binding_pause().filter(|_| self.at_work == 0) {
            Some(pause) => Move::Pause(pause.clone()),
            None => Move::None,
        }
    }
}

/// Tells whether anything within the code wants to be polled again.
#[derive(Default)]
struct Alarm {
    has_rung: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::SeqCst);
        self.task.wake();
    }
}
