//! How the crash sweep reaches into the process. Only builds with the `failpoints` feature have this.

use std::sync::atomic::{AtomicU64, Ordering};

use moorline::Environment;
use rustix::process::{Signal, getpid, kill_process};

/// `MOORLINE_CRASH_AT=N` kills the process at its Nth crash point. `MOORLINE_FAIL=POINT=ACTIONS` arms any other point.
pub(crate) fn arm(environment: &Environment) {
    if let Some(fatal) =
        environment.get("MOORLINE_CRASH_AT").and_then(|number| number.parse::<u64>().ok())
    {
        let passed = AtomicU64::new(0);
        let _ = fail::cfg_callback("crash", move || {
            if passed.fetch_add(1, Ordering::SeqCst) + 1 == fatal {
                let _ = kill_process(getpid(), Signal::KILL);
            }
        });
    }
    if let Some((point, actions)) =
        environment.get("MOORLINE_FAIL").as_deref().and_then(|rule| rule.split_once('='))
    {
        let _ = fail::cfg(point, actions);
    }
}
