//! A session's shell and background tasks.

mod process;
mod script;
mod shell;
mod task;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
pub(crate) use process::Ending;
use process::Process;
use shell::Shell;
use task::Task;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::jail::Jail;

const OUTPUT_LIMIT: usize = 48 * 1024;
const MAX_RUNNING_TASKS: usize = 32;
const MAX_KEPT_TASKS: usize = 128;

pub(crate) struct Terminal {
    /// Cancelled when the session ends, which kills every process here.
    closing: CancellationToken,
    processes: TaskTracker,
    /// Empty until the first command, and after one that was killed.
    shell: tokio::sync::Mutex<Option<Shell>>,
    /// A script that gives a new shell the folder and variables that the last command left.
    state: Mutex<Vec<u8>>,
    tasks: Mutex<Vec<Arc<Task>>>,
}

impl Terminal {
    pub(crate) fn new(closing: CancellationToken) -> Self {
        Self {
            closing,
            processes: TaskTracker::new(),
            shell: tokio::sync::Mutex::default(),
            state: Mutex::default(),
            tasks: Mutex::default(),
        }
    }

    fn spawn(&self, jail: &Jail) -> Result<(Process, process::Pipes), String> {
        let command = jail.shell(script::interpreter()).map_err(|error| error.to_string())?;
        Process::spawn(&command, self.closing.child_token(), &self.processes)
    }

    /// Runs a command in the persistent shell. Dropping the future kills that shell, and the next
    /// one takes up its folder and variables.
    pub(crate) async fn run(
        &self,
        jail: &Jail,
        command: &str,
        timeout: Duration,
    ) -> Result<(String, Ending), String> {
        let mut slot = self.shell.lock().await;
        let mut shell = match slot.take().filter(Shell::is_alive) {
            Some(shell) => shell,
            None => Shell::new(self.spawn(jail)?, &self.state.lock()),
        };
        let result = shell.run(command, timeout).await;
        if let Some(state) = result.state {
            *self.state.lock() = state;
        }
        *slot = Some(shell).filter(Shell::is_alive);
        Ok((result.output, result.ending))
    }

    /// Starts a command in a copy of the shell. Its id is `wanted`, if no other task here has that.
    pub(crate) fn start_task(
        &self,
        jail: &Jail,
        wanted: &str,
        command: &str,
        timeout: Option<Duration>,
    ) -> Result<String, String> {
        let mut tasks = self.tasks.lock();
        if tasks.iter().filter(|task| task.is_running()).count() >= MAX_RUNNING_TASKS {
            return Err(format!(
                "{MAX_RUNNING_TASKS} tasks are running; stop one with `kill_task`"
            ));
        }
        let mut id = wanted.to_owned();
        if id.is_empty() || tasks.iter().any(|task| task.id == id) {
            id = format!("{wanted}-{:08x}", fastrand::u32(..));
        }
        let script = script::background(&self.state.lock(), command);
        tasks.push(Task::start(id.clone(), self.spawn(jail)?, script, timeout, &self.processes));
        if tasks.len() > MAX_KEPT_TASKS
            && let Some(oldest) = tasks.iter().position(|task| !task.is_running())
        {
            tasks.remove(oldest);
        }
        Ok(id)
    }

    pub(crate) fn task(&self, id: &str) -> Result<Arc<Task>, String> {
        self.tasks.lock().iter().find(|task| task.id == id).cloned().ok_or_else(|| {
            format!(
                "task {id} is not in this session. If it was started before a restart, it was \
                 stopped then and its output is lost."
            )
        })
    }

    pub(crate) fn running_tasks(&self) -> usize {
        self.tasks.lock().iter().filter(|task| task.is_running()).count()
    }

    /// Waits until the processes that the session's end killed are gone.
    pub(crate) async fn closed(&self) {
        self.processes.close();
        self.processes.wait().await;
        if let Ok(mut shell) = self.shell.try_lock() {
            *shell = None;
        }
    }
}
