use crate::Error;

/// Hides the values of the named variables from other processes. This process still sees them.
///
/// Linux shows the environment that a process started with in `/proc/PID/environ`, where a child
/// that runs with no sandbox could read it. This wipes those values there, and closes the
/// process's memory to all but root (which also turns off core dumps).
///
/// Call it first thing in `main`: it refuses once a second thread exists. On other systems it
/// returns an error.
///
/// ```standalone_crate
/// # #[cfg(all(target_os = "linux", not(moorline_portable)))] {
/// let before = std::env::var("PATH").unwrap();
/// moorline_process::conceal_variables(["PATH"]).unwrap();
/// assert_eq!(std::env::var("PATH").unwrap(), before);
///
/// let seen = std::fs::read("/proc/self/environ").unwrap_or_default();
/// assert!(!String::from_utf8_lossy(&seen).contains(&format!("\0PATH={before}")));
/// # }
/// ```
pub fn conceal_variables(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<(), Error> {
    conceal(names.into_iter().filter_map(|name| std::ffi::CString::new(name.as_ref()).ok()))
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
#[allow(unsafe_code)]
fn conceal(names: impl Iterator<Item = std::ffi::CString>) -> Result<(), Error> {
    // Collected first: the caller's iterator could start a thread.
    let names: Vec<_> = names.collect();
    if std::fs::read_dir("/proc/self/task").map(Iterator::count).ok() != Some(1) {
        return Err(Error::Conceal("the process may already have other threads"));
    }
    for name in names {
        // SAFETY: no other thread can be reading the environment. `setenv` copies the value, and
        // the old bytes, which are writable, are wiped only if the environment no longer uses them.
        unsafe {
            let old = libc::getenv(name.as_ptr());
            if old.is_null() {
                continue;
            }
            if libc::setenv(name.as_ptr(), old, 1) != 0 {
                return Err(Error::Conceal("out of memory"));
            }
            if libc::getenv(name.as_ptr()) != old {
                old.write_bytes(0, libc::strlen(old));
            }
            libc::prctl(libc::PR_SET_DUMPABLE, 0usize);
        }
    }
    Ok(())
}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
fn conceal(_names: impl Iterator<Item = std::ffi::CString>) -> Result<(), Error> {
    Err(Error::Conceal("only Linux is supported"))
}
