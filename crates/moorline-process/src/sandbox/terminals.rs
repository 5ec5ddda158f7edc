//! Lets a sandboxed program open pseudo-terminals.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
};

const RULE_PATH_BENEATH: libc::c_int = 1;
const WRITE_FILE: u64 = 1 << 1;
const READ_FILE: u64 = 1 << 2;

/// The kernel's `landlock_path_beneath_attr`.
#[repr(C, packed)]
struct PathBeneath {
    allowed_access: u64,
    parent_fd: libc::c_int,
}

/// Mounts a `/dev/pts` for the calling process alone, if it may, and adds whichever is then there to
/// `ruleset`. That cannot be done earlier, since a rule names an inode. Async-signal-safe.
pub(super) fn allow(ruleset: &OwnedFd) -> io::Result<()> {
    let (pts, devpts, options) = (c"/dev/pts".as_ptr(), c"devpts".as_ptr(), c"ptmxmode=0666");
    // SAFETY: the strings are terminated, `rule` has the kernel's layout, and all outlive the calls.
    // The descriptor closes at `exec`.
    unsafe {
        // The second call keeps the new mount from showing outside. If any fails, the system's
        // terminals stay in place.
        let slave = libc::MS_REC | libc::MS_SLAVE;
        if libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), slave, ptr::null()) == 0
        {
            let flags = libc::MS_NOSUID | libc::MS_NOEXEC;
            libc::mount(devpts, pts, devpts, flags, options.as_ptr().cast());
        }
        let parent_fd = libc::open(pts, libc::O_PATH | libc::O_CLOEXEC);
        if parent_fd < 0 {
            // This system has no terminals to allow.
            return Ok(());
        }
        let rule = PathBeneath { allowed_access: READ_FILE | WRITE_FILE, parent_fd };
        let (call, ruleset) = (libc::SYS_landlock_add_rule, ruleset.as_raw_fd());
        match libc::syscall(call, ruleset, RULE_PATH_BENEATH, &raw const rule, 0) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
