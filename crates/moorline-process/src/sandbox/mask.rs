//! Hides or write-protects a path that lies inside a writable folder, by mounting over it in a private namespace.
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

use super::resolve;

/// The kernel's `MOUNT_ATTR_RDONLY` and `MOUNT_ATTR_NODEV`.
const READ_ONLY: u64 = 1;
const NO_DEVICES: u64 = 4;

#[derive(Debug)]
pub(super) struct Mask {
    /// Each path, and whether it is a folder.
    covered: BTreeSet<(CString, bool)>,
    read_only: BTreeSet<CString>,
    /// The writable folders above them. As mount points they cannot be renamed, which would
    /// uncover the path for the next sandbox.
    pinned: BTreeSet<CString>,
    /// Folders that are read-only but for the writable paths in them, which are `thawed`.
    frozen: BTreeSet<CString>,
    thawed: BTreeSet<CString>,
    /// Each folder, and the one that it covers.
    shown: Vec<(CString, CString)>,
    uid_map: String,
    gid_map: String,
}

impl Mask {
    /// Covers nothing. It [works](Self::works) wherever a mount namespace can be had.
    pub(super) fn empty() -> Self {
        // SAFETY: these calls take nothing and cannot fail.
        let (uid, gid) = unsafe { (libc::geteuid(), libc::getegid()) };
        let (uid_map, gid_map) = (format!("{uid} {uid} 1"), format!("{gid} {gid} 1"));
        let (covered, read_only, pinned, frozen, thawed, shown) = Default::default();
        Self { covered, read_only, pinned, frozen, thawed, shown, uid_map, gid_map }
    }

    /// Creates any of the paths that is missing, as a folder, since a mount needs a place.
    pub(super) fn new(
        hidden: &[PathBuf],
        protected: &[PathBuf],
        writable: &[PathBuf],
    ) -> io::Result<Self> {
        let is_outermost =
            |path: &&PathBuf| !hidden.iter().any(|outer| outer != *path && path.starts_with(outer));
        let is_movable = |above: &&Path| {
            writable.iter().any(|w| above.parent().is_some_and(|p| p.starts_with(w)))
        };
        let mut mask = Self::empty();
        for path in hidden.iter().filter(is_outermost).chain(protected) {
            if !path.exists() {
                fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(
                    |error| {
                        io::Error::new(
                            error.kind(),
                            format!("cannot make {}: {error}", path.display()),
                        )
                    },
                )?;
            }
            if hidden.contains(path) {
                mask.covered.insert((text(path)?, path.is_dir()));
            } else {
                mask.read_only.insert(text(path)?);
            }
            for above in path.ancestors().skip(1).filter(is_movable) {
                mask.pinned.insert(text(above)?);
            }
        }
        Ok(mask)
    }

    pub(super) fn freezing(mut self, frozen: &[PathBuf], writable: &[PathBuf]) -> io::Result<Self> {
        for folder in frozen.iter().filter(|folder| !writable.contains(folder)) {
            let inside = || writable.iter().filter(|path| path.starts_with(folder));
            // No more mounts than needed, since a file cannot be renamed from one to another.
            let is_outermost =
                |path: &&PathBuf| !inside().any(|outer| outer != *path && path.starts_with(outer));
            for path in inside().filter(is_outermost).filter(|path| path.exists()) {
                self.thawed.insert(text(path)?);
            }
            self.frozen.insert(text(folder)?);
        }
        Ok(self)
    }

    pub(super) fn showing(mut self, shown: &[(PathBuf, PathBuf)]) -> io::Result<Self> {
        for (folder, place) in shown {
            self.shown.push((text(&resolve(folder))?, text(&resolve(place))?));
        }
        Ok(self)
    }

    /// Tries it in a throwaway process: where namespaces are restricted, it fails halfway and
    /// cannot be undone. Async-signal-safe.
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
        if !self.frozen.is_empty() {
            keeping_working_folder(|| self.freeze())?;
        }
        for (path, is_folder) in &self.covered {
            match is_folder {
                true => mount(c"tmpfs", path, libc::MS_RDONLY)?,
                // A device that may not be opened, so that a write fails rather than vanishes.
                false => bind(c"/dev/null", path, NO_DEVICES)?,
            }
        }
        self.read_only.iter().try_for_each(|path| bind(path, path, READ_ONLY))?;
        self.pinned.iter().try_for_each(|path| mount(path, path, libc::MS_BIND | libc::MS_REC))?;
        // Last, so that the mounts within each folder come along.
        self.shown.iter().try_for_each(|(folder, place)| {
            keeping_working_folder(|| mount(folder, place, libc::MS_BIND | libc::MS_REC))
        })
    }

    fn freeze(&self) -> io::Result<()> {
        self.thawed.iter().try_for_each(|path| mount(path, path, libc::MS_BIND | libc::MS_REC))?;
        for folder in &self.frozen {
            mount(folder, folder, libc::MS_BIND | libc::MS_REC)?;
            // Not the mounts below it, which the thawed paths are.
            set_flags(folder, READ_ONLY, 0)?;
        }
        Ok(())
    }
}

/// Runs `mount`, and then enters the working folder again by its name. It would otherwise stay on a mount that has been
/// covered, where later mounts do not show. Async-signal-safe.
pub(super) fn keeping_working_folder<T>(mount: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut here = [0; libc::PATH_MAX as usize];
    // SAFETY: the buffer has the size given.
    if unsafe { libc::getcwd(here.as_mut_ptr(), here.len()) }.is_null() {
        return Err(io::Error::last_os_error());
    }
    let outcome = mount()?;
    // SAFETY: `getcwd` has left a terminated string there.
    check(unsafe { libc::chdir(here.as_ptr()) })?;
    Ok(outcome)
}

pub(super) fn text(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// `source` doubles as the file system's type, which only a new mount reads.
fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    // SAFETY: the strings are terminated and outlive the call.
    check(unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), source.as_ptr(), flags, ptr::null())
    })
}

fn bind(source: &CStr, path: &CStr, flags: u64) -> io::Result<()> {
    mount(source, path, libc::MS_BIND | libc::MS_REC)?;
    set_flags(path, flags, libc::AT_RECURSIVE)
}

/// Not by a remount, which in a user namespace must repeat each flag of the mount below.
fn set_flags(path: &CStr, flags: u64, reach: libc::c_int) -> io::Result<()> {
    // The kernel's `mount_attr`: flags to set, flags to clear, propagation and a user namespace.
    let attributes = [flags, 0, 0, 0];
    // SAFETY: the string is terminated, the array has the size given, and both outlive the call.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            reach,
            attributes.as_ptr(),
            size_of_val(&attributes),
        ) as libc::c_int
    })
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    // SAFETY: both buffers outlive the calls. The descriptor closes at `exec`.
    check(unsafe {
        let file = libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
        libc::write(file, text.as_ptr().cast(), text.len()) as libc::c_int
    })
}

pub(super) fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
