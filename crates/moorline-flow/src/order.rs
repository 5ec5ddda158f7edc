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

use crate::step::{Attach, AttachState};

/// How long a replay waits for another branch to come to its recorded step. It may be waiting for something that is no step.
const OTHER_BRANCHES_TIMEOUT: Duration = Duration::from_secs(3);
/// A step's closure may keep waking itself, and must not hold up the others for ever. After this many such polls the
/// code counts as idle.
const MAX_BUSY_POLLS: u32 = 256;
/// Steps that have no result yet are queued from this number on, behind every record.
const AFTER_THE_RECORD: u64 = 1 << 63;

/// The steps that wait to go on.
#[derive(Default)]
pub(crate) struct ResultQueue {
    waiting: BTreeMap<u64, oneshot::Sender<()>>,
    unfinished: u64,
    /// Whether all that was recorded has been handed over.
    has_caught_up: bool,
}

impl Attach {
    /// Waits until the result in the record with this number is the next for the code.
    pub(crate) async fn wait_until_next(&self, seq: u64) {
        let (go, may_go) = oneshot::channel();
        self.state.lock().queue.waiting.insert(seq, go);
        self.order_waker.wake();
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
        self.wait_until_next(place).await;
    }

    /// Runs the code to its end, or until the flow is to pause.
    pub(crate) async fn run_in_order<T>(&self, code: impl Future<Output = T>) -> Result<T, Pause> {
        let wake_flag = Arc::new(WakeFlag::default());
        let waker = Waker::from(Arc::clone(&wake_flag));
        let (mut code, mut branch_timeout) = (pin!(code), pin!(tokio::time::sleep(Duration::ZERO)));
        let (mut busy_polls, mut awaited) = (0, None);
        poll_fn(|context| {
            wake_flag.task.register(context.waker());
            wake_flag.was_woken.store(false, Ordering::SeqCst);
            if let Poll::Ready(result) = code.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Poll::Ready(Ok(result));
            }
            self.order_waker.register(context.waker());
            // A future that Tokio has made to yield is woken only later.
            let is_busy =
                wake_flag.was_woken.load(Ordering::SeqCst) || !coop::has_budget_remaining();
            busy_polls = if is_busy { (busy_polls + 1) % MAX_BUSY_POLLS } else { 0 };
            if busy_polls == 0 {
                let mut state = self.state.lock();
                match state.when_idle() {
                    WhenIdle::HandedOver => {}
                    WhenIdle::Pause(pause) => return Poll::Ready(Err(pause)),
                    WhenIdle::None => return Poll::Pending,
                    WhenIdle::Await(record) => {
                        if awaited.replace(record) != Some(record) {
                            branch_timeout.as_mut().reset(Instant::now() + OTHER_BRANCHES_TIMEOUT);
                        }
                        std::task::ready!(branch_timeout.as_mut().poll(context));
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

/// What to do once the code is idle.
enum WhenIdle {
    HandedOver,
    /// The code has yet to come to the step that this record began.
    Await(u64),
    Pause(Pause),
    None,
}

impl AttachState {
    fn when_idle(&mut self) -> WhenIdle {
        // Code that is wrong is given nothing more of its record.
        let is_stopped = !self.queue.has_caught_up && self.pause_in_force().is_some();
        while let Some(first) = self.queue.waiting.first_entry().filter(|_| !is_stopped) {
            let is_dropped = first.get().is_closed();
            if let Some(record) =
                self.replay.waits_at().filter(|at| at < first.key() && !is_dropped)
            {
                return WhenIdle::Await(record);
            }
            let (place, go) = first.remove_entry();
            if go.send(()).is_ok() {
                self.queue.has_caught_up |= place > AFTER_THE_RECORD;
                return WhenIdle::HandedOver;
            }
        }
        match self.pause_in_force().filter(|_| self.at_work == 0) {
            Some(pause) => WhenIdle::Pause(pause.clone()),
            None => WhenIdle::None,
        }
    }
}

/// Tells whether anything within the code wants to be polled again.
#[derive(Default)]
struct WakeFlag {
    was_woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.was_woken.store(true, Ordering::SeqCst);
        self.task.wake();
    }
}
