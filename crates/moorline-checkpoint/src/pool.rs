//! Runs jobs on the calling thread, and starts more threads only once the work proves large.

use std::thread;

use parking_lot::{Condvar, Mutex};

use crate::error::{CheckpointError, Optional, Result};

const MAX_THREADS: usize = 8;

struct Queue<J, T> {
    jobs: Vec<J>,
    busy: usize,
    done: Vec<T>,
    error: Option<CheckpointError>,
}

/// Runs `work` on each job and on the jobs that it adds. Other threads join in once `is_large`.
pub(crate) fn run<J: Send, T: Send>(
    jobs: Vec<J>,
    is_large: impl Fn() -> bool,
    work: impl Fn(J, &mut Vec<J>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let queue = Mutex::new(Queue { jobs, busy: 0, done: Vec::new(), error: None });
    let changed = Condvar::new();
    let step = || {
        let mut queue = queue.lock();
        changed.wait_while(&mut queue, |queue| queue.jobs.is_empty() && queue.busy > 0);
        let Some(job) = queue.jobs.pop().filter(|_| queue.error.is_none()) else { return false };
        queue.busy += 1;
        let mut more = Vec::new();
        match parking_lot::MutexGuard::unlocked(&mut queue, || work(job, &mut more)) {
            Ok(result) => queue.done.push(result),
            Err(error) => queue.error = Some(error),
        }
        queue.jobs.append(&mut more);
        queue.busy -= 1;
        changed.notify_all();
        true
    };
    thread::scope(|scope| {
        while !is_large() {
            if !step() {
                return;
            }
        }
        let cores = thread::available_parallelism().map_or(1, |cores| cores.get());
        for _ in 1..cores.min(MAX_THREADS) {
            // With no more threads to be had, this one does it all.
            let (span, step) = (tracing::Span::current(), &step);
            let work = move || span.in_scope(|| while step() {});
            thread::Builder::new().spawn_scoped(scope, work).or_log("start a thread");
        }
        while step() {}
    });
    let Queue { done, error, .. } = queue.into_inner();
    error.map_or(Ok(done), Err)
}
