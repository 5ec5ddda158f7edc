//! Keeps the owner's secrets out of what other processes can read of its environment.

use std::ffi::{CStr, CString};

use crate::Error;

/// Hides the values of the named variables from other processes. This process still sees them.
///
/// The system shows the environment that a process started with, in `/proc/PID/environ` or to `ps`, so a child that
/// runs with no sandbox could read it. This wipes those values there. On Linux it also closes the process's memory to
/// all but root, which turns off core dumps too.
///
/// ```standalone_crate
/// let before = std::env::var("PATH").unwrap();
/// moorline_process::conceal_variables(["PATH"]).unwrap();
/// assert_eq!(std::env::var("PATH").unwrap(), before);
///
/// let seen = std::fs::read("/proc/self/environ").unwrap_or_default();
/// assert!(!String::from_utf8_lossy(&seen).contains(&format!("\0PATH={before}")));
/// ```
///
/// # Errors
/// If the process has a second thread, or the system cannot say so. Call it first thing in `main`.
pub fn conceal_variables(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<(), Error> {
    // Collected first: the caller's iterator could start a thread.
    let names = Vec::from_iter(names.into_iter().flat_map(|name| CString::new(name.as_ref())));
    if num_threads::is_single_threaded() != Some(true) {
        return Err(Error::Conceal("the process may already have other threads"));
    }
    names.iter().try_for_each(|name| move_to_the_heap(name))
}

/// The process must have one thread.
#[allow(unsafe_code)]
fn move_to_the_heap(name: &CStr) -> Result<(), Error> {
    // SAFETY: no other thread can be reading the environment. The old bytes are writable, and are
    // copied before they are wiped. `setenv` makes a copy of its own.
    unsafe {
        let old = libc::getenv(name.as_ptr());
        if old.is_null() {
            return Ok(());
        }
        let value = CStr::from_ptr(old).to_owned();
        // Wiped before `setenv`, which on some systems frees the old bytes, or reuses them if the value fits.
        old.write_bytes(0, value.count_bytes());
        if libc::setenv(name.as_ptr(), value.as_ptr(), 1) != 0 {
            return Err(Error::Conceal("out of memory"));
        }
        #[cfg(all(target_os = "linux", not(moorline_portable)))]
        libc::prctl(libc::PR_SET_DUMPABLE, 0usize);
    }
    Ok(())
}
