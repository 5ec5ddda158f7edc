//! Lets a program write in a folder without changing it: the writes go to memory, and are gone when it ends.
#![allow(unsafe_code)]

use std::{ffi::CStr, io, os::fd::OwnedFd};

use landlock::{ABI, Access, AccessFs};

use super::{
    late_rule,
    mask::{check, keeping_working_folder},
};

/// Where the layer's memory is mounted for a moment, since an overlay is given its parts by path.
const WORKBENCH: &CStr = c"/dev/shm";
const PARTS: [&CStr; 2] = [c"/dev/shm/upper", c"/dev/shm/work"];
/// The folder is named as `.`, so that no comma or colon in its path needs escaping.
const OPTIONS: &CStr = c"lowerdir=.,upperdir=/dev/shm/upper,workdir=/dev/shm/work,userxattr";
const SIZE: &CStr = c"size=256m";

/// Lays one over `folder` and adds it to `ruleset`. The caller must have a mount namespace of its own. If the system
/// cannot make a layer, the folder stays as the rest of the sandbox has it. Async-signal-safe.
pub(super) fn lay_over(folder: &CStr, ruleset: &OwnedFd) -> io::Result<()> {
    let is_laid = keeping_working_folder(|| Ok(mount_overlay(folder).is_ok()))?;
    let access = AccessFs::from_all(ABI::V2) & !(AccessFs::MakeBlock | AccessFs::MakeChar);
    match is_laid {
        // A kernel that does not restrict truncation refuses a rule that allows it.
        true => late_rule::allow(ruleset, folder, access | AccessFs::Truncate)
            .or_else(|_| late_rule::allow(ruleset, folder, access)),
        false => Ok(()),
    }
}

fn mount_overlay(folder: &CStr) -> io::Result<()> {
    let mount = |kind: &CStr, target: &CStr, options: &CStr| {
        // SAFETY: the strings are terminated and outlive the call.
        check(unsafe {
            libc::mount(kind.as_ptr(), target.as_ptr(), kind.as_ptr(), 0, options.as_ptr().cast())
        })
    };
    // SAFETY: the string is terminated.
    check(unsafe { libc::chdir(folder.as_ptr()) })?;
    mount(c"tmpfs", WORKBENCH, SIZE)?;
    // SAFETY: as above.
    let make = |part: &&CStr| check(unsafe { libc::mkdir(part.as_ptr(), 0o755) });
    let laid = PARTS.iter().try_for_each(make).and_then(|()| mount(c"overlay", folder, OPTIONS));
    // SAFETY: as above. The overlay keeps its own hold on the memory.
    unsafe { libc::umount2(WORKBENCH.as_ptr(), libc::MNT_DETACH) };
    laid
}
