//! Adds a Landlock rule between `fork` and `exec`. A rule names an inode, so one for a new mount cannot be made earlier.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use landlock::{AccessFs, BitFlags};

use super::mask::check;

const RULE_PATH_BENEATH: libc::c_int = 1;

/// The kernel's `landlock_path_beneath_attr`.
#[repr(C, packed)]
struct PathBeneath {
    allowed_access: u64,
    parent_fd: libc::c_int,
}

/// Allows `access` below `folder`, if that exists. Async-signal-safe.
pub(super) fn allow(
    ruleset: &OwnedFd,
    folder: &CStr,
    access: BitFlags<AccessFs>,
) -> io::Result<()> {
    // SAFETY: the string is terminated. The descriptor closes at `exec`.
    let parent_fd = unsafe { libc::open(folder.as_ptr(), libc::O_PATH | libc::O_CLOEXEC) };
    if parent_fd < 0 {
        return Ok(());
    }
    let rule = PathBeneath { allowed_access: access.bits(), parent_fd };
    let (call, ruleset) = (libc::SYS_landlock_add_rule, ruleset.as_raw_fd());
    // SAFETY: `rule` has the kernel's layout, and outlives the call.
    check(unsafe { libc::syscall(call, ruleset, RULE_PATH_BENEATH, &raw const rule, 0) }
        as libc::c_int)
}
