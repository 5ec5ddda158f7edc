//! How the crash sweep reaches into the process. Only builds with the `failpoints` feature have this.
//!
//! Every durable write passes the point `crash` and then `disk_full`; a tool call has a `crash` on each side.

use std::sync::atomic::{AtomicU64, Ordering};

use moorline::Environment;
use rustix::process::{Signal, getpid, kill_process};

pub(crate) fn arm(environment: &Environment) {
    at_nth_point(environment, "MOORLINE_CRASH_AT", || {
        kill_process(getpid(), Signal::KILL).unwrap_or(())
    });
    at_nth_point(environment, "MOORLINE_DISK_FULL_AT", || drop(fail::cfg("disk_full", "return")));
    let rules = environment.get("MOORLINE_FAIL").unwrap_or_default();
    for (point, actions) in rules.split(';').filter_map(|rule| rule.split_once('=')) {
        let _ = fail::cfg(point, actions);
    }
}

/// Also creates the file `MOORLINE_FAIL_WITNESS`, by which the sweep knows that there were that many points.
fn at_nth_point(environment: &Environment, variable: &str, strike: fn()) {
    let Some(fatal) = environment.get(variable).and_then(|number| number.parse::<u64>().ok())
    else {
        return;
    };
    let (passed, witness) = (AtomicU64::new(0), environment.get("MOORLINE_FAIL_WITNESS"));
    let _ = fail::cfg_callback("crash", move || {
        if passed.fetch_add(1, Ordering::SeqCst) + 1 == fatal {
            let _ = witness.as_ref().map(std::fs::File::create);
            strike();
        }
    });
}
