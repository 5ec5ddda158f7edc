//! Hides a path that lies inside a writable folder, by mounting over it in a private namespace.
//!
//! Landlock alone can do that only by forbidding new entries in every folder above the path.
#![allow(unsafe_code)]

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString},
    fs, io,
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
    ptr,
};

#[derive(Debug)]
pub(super) struct Mask {
    /// Each path, and whether it is a folder.
    covered: Vec<(CString, bool)>,
    /// The writable folders above them. As mount points they cannot be renamed, which would
    /// uncover the path for the next sandbox.
    pinned: Vec<CString>,
    uid_map: String,
    gid_map: String,
}

impl Mask {
    /// Creates any of the `hidden` folders that is missing, since a mount needs a place.
    pub(super) fn new(hidden: &[PathBuf], writable: &[PathBuf]) -> Option<Self> {
        let text = |path: &Path| CString::new(path.as_os_str().as_bytes()).ok();
        let (mut covered, mut pinned) = (Vec::new(), BTreeSet::new());
        for path in hidden {
            if hidden.iter().any(|outer| outer != path && path.starts_with(outer)) {
                continue;
            }
            if !path.exists() {
                let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
                made.inspect_err(|error| tracing::debug!(?path, %error, "cannot mask")).ok()?;
            }
            covered.push((text(path)?, path.is_dir()));
            let movable = |above: &&Path| {
                writable.iter().any(|w| above.parent().is_some_and(|p| p.starts_with(w)))
            };
            pinned.extend(path.ancestors().skip(1).filter(movable).filter_map(text));
        }
        covered.sort();
        covered.dedup();
        // SAFETY: these calls take nothing and cannot fail.
        let (uid, gid) = unsafe { (libc::geteuid(), libc::getegid()) };
        let (uid_map, gid_map) = (format!("{uid} {uid} 1"), format!("{gid} {gid} 1"));
        Some(Self { covered, pinned: pinned.into_iter().collect(), uid_map, gid_map })
    }

    /// Tries it in a throwaway process: where namespaces are restricted, it fails halfway and
    /// cannot be undone. Async-signal-safe, for a process with one thread.
    pub(super) fn works(&self) -> bool {
        let mut status = -1;
        // SAFETY: the child makes only async-signal-safe calls; `status` is a local.
        unsafe {
            match libc::fork() {
                -1 => {}
                0 => libc::_exit(self.apply().is_err().into()),
                child => _ = libc::waitpid(child, &mut status, 0),
            }
        }
        status == 0
    }

    /// Async-signal-safe.
    pub(super) fn apply(&self) -> io::Result<()> {
        // SAFETY: system calls with integers.
        if unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0 {
            // SAFETY: as above. A process that is not dumpable cannot write its own maps.
            check(unsafe {
                libc::prctl(libc::PR_SET_DUMPABLE, 1usize);
                libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS)
            })?;
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", &self.uid_map)?;
            write(c"/proc/self/gid_map", &self.gid_map)?;
        }
        // First, so that none of these mounts shows outside.
        mount(c"none", c"/", libc::MS_REC | libc::MS_SLAVE)?;
        for (path, is_folder) in &self.covered {
            match is_folder {
                true => mount(c"tmpfs", path, libc::MS_RDONLY)?,
                false => mount(c"/dev/null", path, libc::MS_BIND)?,
            }
        }
        self.pinned.iter().try_for_each(|path| mount(path, path, libc::MS_BIND | libc::MS_REC))
    }
}

/// `source` doubles as the file system's type, which only a new mount reads.
fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    // SAFETY: the strings are terminated and outlive the call.
    check(unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), source.as_ptr(), flags, ptr::null())
    })
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    // SAFETY: both buffers outlive the calls. The descriptor closes at `exec`.
    check(unsafe {
        let file = libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
        libc::write(file, text.as_ptr().cast(), text.len()) as libc::c_int
    })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
