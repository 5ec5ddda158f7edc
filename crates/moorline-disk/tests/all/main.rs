//! Logs and watches on real files.
#![allow(clippy::unwrap_used)]

mod log;
#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod watch;

#[cfg(any(not(target_os = "linux"), moorline_portable))]
#[test]
fn other_systems_have_no_watcher() {
    let error = moorline_disk::watch::Watcher::<()>::new().unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::Unsupported);
}
