//! Parses what a shell reports of itself after each command.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use memchr::memmem;
use rustix::process::{Pid, test_kill_process};

const MAX_JOBS: usize = 32;

#[derive(Default)]
pub(super) struct ShellState {
    /// Gives a new shell this one's folder, variables and functions.
    pub(super) script: Vec<u8>,
    /// With no links in it.
    pub(super) folder: Option<PathBuf>,
    /// What its commands have put in the background with `&`.
    pub(super) jobs: Vec<Job>,
}

pub(super) struct Job {
    pid: Pid,
    pub(super) name: String,
}

impl ShellState {
    /// Reads what [`prelude`](super::script::prelude) has the shell write after the status.
    pub(super) fn parse(report: &[u8]) -> Option<Self> {
        let mut parts = report.splitn(3, |&byte| byte == 0);
        let (folder, jobs, script) = (parts.next()?, parts.next()?, parts.next()?);
        Some(Self {
            script: script.to_vec(),
            folder: folder.strip_suffix(b"\n").map(|path| OsStr::from_bytes(path).into()),
            jobs: String::from_utf8_lossy(jobs)
                .lines()
                .filter_map(Job::parse)
                .take(MAX_JOBS)
                .collect(),
        })
    }

    pub(super) fn has_variable(&self, name: &str) -> bool {
        ["--", "-x"].iter().any(|kind| {
            memmem::find(&self.script, format!("declare {kind} {name}=").as_bytes()).is_some()
        })
    }

    pub(super) fn running_jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.iter().filter(|job| test_kill_process(job.pid).is_ok())
    }
}

impl Job {
    /// From a line such as `[1]+ 123 Running  sleep 9 &`.
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.strip_prefix('[')?.split_whitespace().skip(1);
        let pid = Pid::from_raw(words.next()?.parse().ok().filter(|&pid| pid > 0)?)?;
        let command = words.skip(1).collect::<Vec<_>>().join(" ");
        Some(Self { pid, name: quoted(command.trim_end_matches(" &")) })
    }
}

/// Enough of a command to know it by.
pub(super) fn quoted(command: &str) -> String {
    format!("`{:.80}`", command.trim().lines().next().unwrap_or_default())
}
