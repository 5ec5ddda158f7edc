//! The process that sits between an owner and its program.
//!
//! It is forked from a threaded owner and never calls `exec`, so everything here must be
//! async-signal-safe: system calls only, with no allocation, lock or panic.
//!
//! The owner's death is seen as the end of a socket, the lifeline. `PR_SET_PDEATHSIG` would not do:
//! it fires when the spawning *thread* ends, and it reaches no grandchild.
#![allow(unsafe_code)]

use std::{io, mem, os::fd::RawFd, ptr};

use libc::{c_int, pid_t};

use crate::{Sandbox, lifetime};

/// Makes `command` start under a supervisor that watches `lifeline`.
///
/// The supervisor first writes the program's id to the lifeline. Each byte that it then reads is
/// a signal for the program's process group, or [`lifetime::MOVE`], and the end of the stream kills
/// the whole tree.
pub(crate) fn install(
    command: &mut tokio::process::Command,
    lifeline: RawFd,
    log: Option<RawFd>,
    sandbox: Option<Sandbox>,
) {
    let in_child = move || {
        split(lifeline, log)?;
        sandbox.as_ref().map_or(Ok(()), Sandbox::enter)
    };
    // SAFETY: `split` and `Sandbox::enter` make only async-signal-safe calls.
    unsafe { command.pre_exec(in_child) };
}

/// Forks. Returns only in the half that goes on to become the program.
fn split(lifeline: RawFd, log: Option<RawFd>) -> io::Result<()> {
    // SAFETY: system calls on values that live on this stack; all-zero is a valid signal set. The
    // process has one thread, so forking again is sound.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_SETMASK, &all, &mut before);
        // An ignored SIGCHLD would discard the program's status.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        // Out of the owner's group, so that a SIGKILL for that group leaves us to clean up.
        libc::setsid();
        os::become_supervisor();
        let supervisor = libc::getpid();
        lifetime::note(log, lifetime::STARTED);
        match libc::fork() {
            -1 => {
                let error = io::Error::last_os_error();
                lifetime::note(log, lifetime::GONE);
                Err(error)
            }
            0 => {
                // Its own session: `kill 0` misses the supervisor, and the terminal is out of reach.
                libc::setsid();
                os::become_program(supervisor);
                libc::sigprocmask(libc::SIG_SETMASK, &before, ptr::null_mut());
                Ok(())
            }
            program => supervise(program, lifeline, log),
        }
    }
}

fn supervise(program: pid_t, lifeline: RawFd, log: Option<RawFd>) -> ! {
    let id = program.to_ne_bytes();
    // SAFETY: `id` outlives the write. Nothing in this process uses its other descriptors again.
    let mut log = unsafe {
        libc::write(lifeline, id.as_ptr().cast(), id.len());
        libc::dup2(lifeline, 0);
        log.map(|log| libc::dup2(log, 1))
    };
    // Holding them would keep the owner's locks, pipes and other lifelines open.
    os::close_from(if log.is_some() { 2 } else { 1 });
    let exits = os::exit_notices();

    let mut status = None;
    while reap(program, &mut status) && status.is_none() {
        if !wait_for_news(0, exits, os::IDLE_MS) {
            continue;
        }
        let mut signal = 0u8;
        // SAFETY: reads one byte into a local.
        if unsafe { libc::read(0, (&raw mut signal).cast(), 1) } != 1 {
            break;
        }
        match signal {
            lifetime::MOVE => log = lifetime::move_log(0, log),
            signal => signal_group(program, signal.into()),
        }
    }

    lifetime::note(log, lifetime::KILLING);
    if status.is_none() || os::ORPHANS_ESCAPE {
        signal_group(program, libc::SIGKILL);
    }
    // Each death hands us that process's children. The bound is for those we may not signal.
    for _ in 0..2000 {
        let is_any_left =
            reap(program, &mut status) || (os::ORPHANS_ESCAPE && group_exists(program));
        if !is_any_left {
            break;
        }
        os::for_each_child(|child| signal_group(child, libc::SIGKILL));
        wait_for_news(-1, exits, 5);
    }
    lifetime::note(log, lifetime::GONE);
    exit_like(status.unwrap_or(libc::SIGKILL))
}

/// Signals the group that `leader` leads, or just `leader` if it leads none.
fn signal_group(leader: pid_t, signal: c_int) {
    // SAFETY: `kill` touches no memory.
    unsafe {
        if libc::kill(-leader, signal) != 0 && is_child(leader) {
            libc::kill(leader, signal);
        }
    }
}

/// Whether any process is left in the group that `leader` led.
fn group_exists(leader: pid_t) -> bool {
    // SAFETY: `kill` touches no memory, and the signal 0 is not delivered.
    unsafe { libc::kill(-leader, 0) == 0 }
}

/// An unreaped child's id cannot be reused, so a signal after this check reaches the right process.
fn is_child(pid: pid_t) -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: all-zero is a valid `siginfo_t`, and it outlives the call.
    unsafe { libc::waitid(libc::P_PID, pid as libc::id_t, &mut mem::zeroed(), flags) == 0 }
}

/// Collects the dead, noting the program's status. Returns whether any child is left.
fn reap(program: pid_t, program_status: &mut Option<c_int>) -> bool {
    loop {
        let mut status = 0;
        // SAFETY: writes to a local.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            -1 => return false,
            0 => return true,
            pid if pid == program => *program_status = Some(status),
            _ => {}
        }
    }
}

/// Sleeps until the lifeline is readable (true), a child exits or time is up. -1 stands for none.
fn wait_for_news(lifeline: RawFd, exits: RawFd, timeout_ms: c_int) -> bool {
    let mut watched =
        [lifeline, exits].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let mut discard = [0u8; 512];
    // SAFETY: both buffers are locals, passed with their own lengths.
    unsafe {
        libc::poll(watched.as_mut_ptr(), 2, timeout_ms);
        if watched[1].revents != 0 {
            libc::read(exits, discard.as_mut_ptr().cast(), discard.len());
        }
    }
    watched[0].revents != 0
}

/// Ends the way the program did, so that the owner reads the program's status from ours.
fn exit_like(status: c_int) -> ! {
    // SAFETY: system calls on locals; all-zero is a valid signal set.
    unsafe {
        if libc::WIFSIGNALED(status) {
            let signal = libc::WTERMSIG(status);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::signal(signal, libc::SIG_DFL);
            libc::kill(libc::getpid(), signal);
            let mut only = mem::zeroed();
            libc::sigemptyset(&mut only);
            libc::sigaddset(&mut only, signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        }
        libc::_exit(libc::WEXITSTATUS(status))
    }
}

fn close_one_by_one(first: RawFd) {
    let mut limit = libc::rlimit { rlim_cur: 1024, rlim_max: 0 };
    // SAFETY: writes to a local; the caller uses none of these descriptors again.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        for fd in first..limit.rlim_cur.min(1 << 20) as RawFd {
            libc::close(fd);
        }
    }
}

#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod os {
    use std::{mem, os::fd::RawFd};

    use libc::{c_int, c_uint, pid_t};

    /// Only matters if `exit_notices` failed.
    pub(super) const IDLE_MS: c_int = 1000;
    pub(super) const ORPHANS_ESCAPE: bool = false;

    pub(super) fn become_supervisor() {
        // SAFETY: `prctl` with integers and a static string.
        unsafe {
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1usize);
            // A name of its own, so that killing the owner by name spares us.
            libc::prctl(libc::PR_SET_NAME, c"supervisor".as_ptr());
        }
    }

    pub(super) fn become_program(supervisor: pid_t) {
        // SAFETY: system calls with integers. The descriptors are only marked, not closed.
        unsafe {
            // The last resort if the supervisor itself is killed; it has just the one thread.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize);
            if libc::getppid() != supervisor {
                libc::_exit(1);
            }
            libc::syscall(libc::SYS_close_range, 3, c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC);
        }
    }

    pub(super) fn close_from(first: RawFd) {
        // SAFETY: system calls with integers; the caller uses none of these descriptors again.
        unsafe {
            // We hold a copy of the owner's memory: keep it from the program's reach.
            libc::prctl(libc::PR_SET_DUMPABLE, 0usize);
            if libc::syscall(libc::SYS_close_range, first, c_uint::MAX, 0) != 0 {
                super::close_one_by_one(first);
            }
        }
    }

    /// A descriptor that becomes readable when a child exits.
    pub(super) fn exit_notices() -> RawFd {
        // SAFETY: system calls on a local; all-zero is a valid signal set.
        unsafe {
            let mut set = mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGCHLD);
            libc::signalfd(-1, &set, libc::SFD_NONBLOCK)
        }
    }

    /// Walks `/proc`, since many kernels are built without its `children` files.
    pub(super) fn for_each_child(mut visit: impl FnMut(pid_t)) {
        const LENGTH_AT: usize = mem::offset_of!(libc::dirent64, d_reclen);
        const NAME_AT: usize = mem::offset_of!(libc::dirent64, d_name);
        // SAFETY: the path is a static string.
        let proc = unsafe { libc::open(c"/proc".as_ptr(), libc::O_RDONLY | libc::O_DIRECTORY) };
        let mut buffer = [0u8; 4096];
        loop {
            // SAFETY: the kernel writes at most `buffer.len()` bytes.
            let filled = unsafe {
                libc::syscall(libc::SYS_getdents64, proc, buffer.as_mut_ptr(), buffer.len())
            };
            let Some(mut entries) = buffer.get(..filled as usize).filter(|e| !e.is_empty()) else {
                break;
            };
            while let Some(&[low, high]) = entries.get(LENGTH_AT..LENGTH_AT + 2) {
                let length = usize::from(u16::from_ne_bytes([low, high]));
                let Some(name) = entries.get(NAME_AT..length) else { break };
                if let Some(pid) = parse_pid(name).filter(|&pid| super::is_child(pid)) {
                    visit(pid);
                }
                entries = entries.get(length..).unwrap_or_default();
            }
        }
        // SAFETY: opened above and not used again.
        unsafe { libc::close(proc) };
    }

    fn parse_pid(name: &[u8]) -> Option<pid_t> {
        std::ffi::CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?.parse().ok()
    }
}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
mod os {
    use std::os::fd::RawFd;

    use libc::{c_int, pid_t};

    pub(super) use super::close_one_by_one as close_from;

    pub(super) const IDLE_MS: c_int = 20;
    /// With no subreaper, the process group is all that we can reach.
    pub(super) const ORPHANS_ESCAPE: bool = true;

    pub(super) fn become_supervisor() {}

    pub(super) fn become_program(_supervisor: pid_t) {}

    pub(super) fn exit_notices() -> RawFd {
        -1
    }

    pub(super) fn for_each_child(_visit: impl FnMut(pid_t)) {}
}
