//! Runs a session's commands: in one persistent shell, or in the background.

mod background;
pub(crate) mod command_words;
mod lasting;
mod output;
mod process;
mod screen;
mod script;
mod shell;
mod state;

use std::{
    mem,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use background::BackgroundTask;
pub use lasting::LastingShell;
use moorline_process::Command;
pub(crate) use output::LongText;
use output::Output;
use parking_lot::Mutex;
pub(crate) use process::ProcessEnd;
use process::{Process, ProcessWatch};
use shell::Shell;
use state::ShellState;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use crate::{blocking::blocking, carryover::TerminalState, jail::Jail, recorder::Recorder};

const MAX_RUNNING_TASKS: usize = 32;
const MAX_KEPT_TASKS: usize = 128;

pub(crate) struct Terminal {
    pub(crate) jail: Arc<Jail>,
    /// Cancelled when its owner ends, which kills every process here.
    closing: CancellationToken,
    processes: TaskTracker,
    /// The process log of the session that it serves now.
    process_log: Mutex<PathBuf>,
    /// The log in which its running processes record their end. `None` between the sessions of a [`LastingShell`].
    log_in_use: watch::Sender<Option<PathBuf>>,
    /// Whether a turn has begun with it.
    has_served: AtomicBool,
    /// Of the latest shell.
    shell_watch: Mutex<Option<ProcessWatch>>,
    /// Empty until the first command, and after one that was killed.
    shell: tokio::sync::Mutex<Option<Shell>>,
    /// As the last command left it.
    state: Mutex<ShellState>,
    tasks: Mutex<Vec<Arc<BackgroundTask>>>,
    /// What was stopped with an earlier session, until the model is told.
    lost: Mutex<Vec<String>>,
}

/// A command that has ended.
pub(crate) struct Finished {
    pub(crate) output: String,
    pub(crate) ending: ProcessEnd,
    /// The jobs of earlier commands, or of this one, that died with the shell.
    pub(crate) killed_jobs: Vec<String>,
}

impl Terminal {
    pub(crate) fn new(jail: Arc<Jail>, closing: CancellationToken, process_log: PathBuf) -> Self {
        Self {
            jail,
            closing,
            processes: TaskTracker::new(),
            process_log: Mutex::new(process_log),
            log_in_use: watch::Sender::default(),
            has_served: AtomicBool::new(false),
            shell_watch: Mutex::default(),
            shell: tokio::sync::Mutex::default(),
            state: Mutex::default(),
            tasks: Mutex::default(),
            lost: Mutex::default(),
        }
    }

    /// Makes it the terminal of another session.
    pub(crate) fn hand_to(&self, recorder: Arc<Recorder>, process_log: PathBuf) {
        self.jail.report_to(recorder);
        *self.process_log.lock() = process_log;
    }

    /// Has the processes that an earlier session started note their end in this one's log, which must exist by now.
    pub(crate) fn claim_processes(&self) {
        let log = Some(self.process_log.lock().clone());
        self.log_in_use.send_if_modified(|in_use| mem::replace(in_use, log.clone()) != log);
    }

    /// Tells the session's log that these processes no longer work for it.
    pub(crate) async fn release_processes(&self) {
        self.stopped_shell_is_gone().await;
        self.log_in_use.send_replace(None);
    }

    /// Whether this is the first turn to use it.
    pub(crate) fn is_first_use(&self) -> bool {
        !self.has_served.swap(true, Ordering::Relaxed)
    }

    /// Goes on from an earlier session's terminal. The model may be about to run a command that
    /// counts on the folder, so the shell starts there again. Blocks.
    pub(crate) fn take_over(&self, earlier: TerminalState, root: &Path) {
        *self.lost.lock() = earlier.running;
        let is_usable =
            |folder: &String| Path::new(folder).starts_with(root) && Path::new(folder).is_dir();
        if let Some(folder) = earlier.folder.filter(is_usable) {
            let script = script::enter(&folder);
            *self.state.lock() =
                ShellState { script, folder: Some(folder.into()), jobs: Vec::new() };
        }
    }

    /// For a later session to [take over](Self::take_over).
    pub(crate) fn to_carry_over(&self) -> TerminalState {
        let folder = self.folder().filter(|folder| folder != self.jail.folder());
        let mut running = self.running();
        running.extend_from_slice(&self.lost.lock());
        TerminalState { folder: folder.map(|folder| folder.to_string_lossy().into()), running }
    }

    /// Where the shell is, once it has been used.
    pub(crate) fn folder(&self) -> Option<PathBuf> {
        self.state.lock().folder.clone()
    }

    pub(crate) fn has_variable(&self, name: &str) -> bool {
        self.state.lock().has_variable(name)
    }

    /// The names of the background tasks, and of the shell's own jobs.
    pub(crate) fn running(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .tasks
            .lock()
            .iter()
            .filter(|task| task.is_running())
            .map(|task| task.name.clone())
            .collect();
        names.extend(self.state.lock().running_jobs().map(|job| job.name.clone()));
        names
    }

    /// Remarks for the model on what has stopped since it was last told.
    pub(crate) fn take_news(&self) -> Vec<String> {
        let mut news = Vec::new();
        let lost = mem::take(&mut *self.lost.lock());
        if !lost.is_empty() {
            news.push(format!(
                "[no longer running, since the process that ran this conversation has ended in between: {}]",
                lost.join(", ")
            ));
        }
        for task in self.tasks.lock().iter() {
            if let Some(ending) = task.take_untold_ending() {
                news.push(format!(
                    "[{} has ended: {ending}; `task_output` has its output]",
                    task.name
                ));
            }
        }
        news
    }

    /// The command that starts a shell in the sandbox. Building the sandbox reads the disk.
    async fn command(&self) -> Result<Command, String> {
        let jail = Arc::clone(&self.jail);
        let command = blocking(move || jail.shell(script::interpreter())).await;
        let command =
            command.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?;
        Ok(command.log_lifetime(&*self.process_log.lock()))
    }

    fn spawn(&self, command: &Command) -> Result<(Process, process::Pipes), String> {
        self.claim_processes();
        Process::spawn(
            command,
            self.closing.child_token(),
            self.log_in_use.subscribe(),
            &self.processes,
        )
    }

    /// Runs a command in the persistent shell. Dropping the future kills that shell, and the next
    /// one takes up its folder and variables.
    pub(crate) async fn run(&self, command: &str, timeout: Duration) -> Result<Finished, String> {
        let mut slot = self.shell.lock().await;
        self.claim_processes();
        // Otherwise, after a kill, the log could say that nothing ran, and the command's changes would be nobody's.
        if let Some(kept) = &*slot {
            let log = self.process_log.lock().clone();
            kept.until_it_logs_to(&log).await;
        }
        let mut killed_jobs = Vec::new();
        // A new shell gets a new sandbox, which covers them again.
        let lost_covers = self.jail.lost_covers().await;
        if self.running_tasks() > 0 {
            self.jail.report_lost_covers(&lost_covers, "a background task");
        }
        let mut shell = match slot.take().filter(|it| it.is_alive() && lost_covers.is_empty()) {
            Some(shell) => shell,
            None => {
                let (process, pipes) = self.spawn(&self.command().await?)?;
                *self.shell_watch.lock() = Some(process.watch());
                let mut state = self.state.lock();
                killed_jobs.extend(state.jobs.drain(..).map(|job| job.name));
                Shell::new(process, pipes, &state.script)
            }
        };
        // A job may have ended by itself since the last command.
        let jobs = self.state.lock().running_jobs().map(|job| job.name.clone()).collect::<Vec<_>>();
        let mut output = Output::new(&self.jail.scratch);
        let (ending, reported) = shell.run(command, timeout, &mut output).await;
        {
            let mut state = self.state.lock();
            let jobs = reported
                .as_ref()
                .map_or(jobs, |now| now.jobs.iter().map(|job| job.name.clone()).collect());
            if let Some(reported) = reported {
                *state = reported;
            }
            if !shell.is_alive() {
                state.jobs.clear();
                killed_jobs.extend(jobs);
            }
        }
        *slot = Some(shell).filter(Shell::is_alive);
        Ok(Finished { output: output.finish().await, ending, killed_jobs })
    }

    /// Waits until the processes of a cancelled command are gone, since they may go on writing until then.
    pub(crate) async fn stopped_shell_is_gone(&self) {
        let watch = self.shell_watch.lock().clone();
        if let Some(watch) = watch {
            watch.gone_if_stopped().await;
        }
    }

    /// Starts a command in a copy of the shell. Its id is `wanted`, if no other task here has that.
    pub(crate) async fn start_task(
        &self,
        wanted: &str,
        command: &str,
        timeout: Option<Duration>,
    ) -> Result<String, String> {
        let interpreter = self.command().await?;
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
        let script = script::background(&self.state.lock().script, command);
        let (process, pipes) = self.spawn(&interpreter)?;
        let task = Arc::new(BackgroundTask::new(id.clone(), command, &process, &self.jail.scratch));
        tasks.push(Arc::clone(&task));
        self.processes.spawn(task.run(process, pipes, script, timeout).in_current_span());
        if tasks.len() > MAX_KEPT_TASKS
            && let Some(oldest) = tasks.iter().position(|task| !task.is_running())
        {
            tasks.remove(oldest);
        }
        Ok(id)
    }

    pub(crate) fn task(&self, id: &str) -> Result<Arc<BackgroundTask>, String> {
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

    /// Waits until the processes that its owner's end killed are gone.
    pub(crate) async fn closed(&self) {
        self.processes.close();
        self.processes.wait().await;
        if let Ok(mut shell) = self.shell.try_lock() {
            *shell = None;
        }
    }
}
