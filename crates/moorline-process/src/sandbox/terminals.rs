//! Lets a sandboxed program open pseudo-terminals.
#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd, ptr};

use landlock::AccessFs;

use super::late_rule;

/// Mounts a `/dev/pts` for the calling process alone, if it may, and adds whichever is then there to
/// `ruleset`. Async-signal-safe.
pub(super) fn allow(ruleset: &OwnedFd) -> io::Result<()> {
    let (pts, devpts, options) = (c"/dev/pts", c"devpts".as_ptr(), c"ptmxmode=0666");
    // SAFETY: the strings are terminated, and outlive the calls.
    unsafe {
        // The second call keeps the new mount from showing outside. If any fails, the system's
        // terminals stay in place.
        let slave = libc::MS_REC | libc::MS_SLAVE;
        if libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), slave, ptr::null()) == 0
        {
            let flags = libc::MS_NOSUID | libc::MS_NOEXEC;
            libc::mount(devpts, pts.as_ptr(), devpts, flags, options.as_ptr().cast());
        }
    }
    late_rule::allow(ruleset, pts, AccessFs::ReadFile | AccessFs::WriteFile)
}
