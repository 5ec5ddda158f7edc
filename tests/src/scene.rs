//! A scratch workspace, data folder and fake provider, and the real `moorline` run against them.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
};

use moorline_fake_provider::{FakeProvider, Reply, Script, When, Wire};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// The dummy key that every run is given.
pub const KEY: &str = "sk-dummy-0123456789";

/// A script that gives the Nth reply at step N of any turn, however often it is asked.
pub fn steps(replies: impl IntoIterator<Item = Reply>) -> Script {
    (1..)
        .zip(replies)
        .fold(Script::new(), |script, (step, reply)| script.rule(When::new().step(step), reply))
}

/// One test's world.
#[derive(Debug)]
pub struct Scene {
    /// The provider.
    pub fake: FakeProvider,
    root: TempDir,
    /// A lock on a fixed `root`, let go after that is removed.
    _turn: Option<File>,
    variables: Vec<(OsString, OsString)>,
    runs: AtomicUsize,
}

impl Scene {
    /// A scene whose provider plays `script` and must refuse nothing.
    pub fn new(script: impl Into<Script>) -> Self {
        Self::with(FakeProvider::builder().script(script).expect_no_refusals().start().unwrap())
    }

    /// A scene around any provider.
    pub fn with(fake: FakeProvider) -> Self {
        let root = tempfile::Builder::new().prefix("moorline-e2e-").tempdir().unwrap();
        Self::in_root(root, fake, None)
    }

    /// A scene that holds what a release stored, and the names of its tasks. See `fixtures/make.py`.
    pub fn stored_by_format(format: u32, fake: FakeProvider) -> (Self, Value) {
        // Keys and grants go by a project's path, so tests take turns at the one that the fixture was made in.
        let name = format!("moorline-stored-{format}");
        let turn = File::create(format!("/tmp/{name}.lock")).unwrap();
        turn.lock().unwrap();
        let _ = fs::remove_dir_all(Path::new("/tmp").join(&name));
        let root = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempdir_in("/tmp").unwrap();
        let mut scene = Self::in_root(root, fake, Some(turn));
        scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
        let archive = format!("{}/fixtures/stored-{format}.tar.gz", env!("CARGO_MANIFEST_DIR"));
        scene.finish(scene.command("tar").args(["-C", "..", "-xzf", &archive])).exited(0);
        let tasks = serde_json::from_str(&scene.read("../tasks.json")).unwrap();
        (scene, tasks)
    }

    fn in_root(root: TempDir, fake: FakeProvider, turn: Option<File>) -> Self {
        let (variables, runs) = (Vec::new(), AtomicUsize::new(0));
        let mut scene = Self { fake, root, _turn: turn, variables, runs };
        for (name, folder) in [
            ("HOME", "home"),
            ("TMPDIR", "tmp"),
            ("MOORLINE_CONFIG_DIR", "config"),
            ("MOORLINE_DATA_DIR", "data"),
        ] {
            fs::create_dir(scene.path(folder)).unwrap();
            scene.set_env(name, scene.path(folder));
        }
        fs::create_dir(scene.workspace()).unwrap();
        fs::create_dir(scene.path("runs")).unwrap();
        scene.set_env("PATH", "/usr/local/bin:/usr/bin:/bin");
        scene.set_env("MOORLINE_API_KEY", KEY);
        scene
    }

    /// Sets a variable for every later run.
    pub fn set_env(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.push((name.into(), value.into()));
    }

    /// A path in the scene, outside the workspace unless it starts with `work`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(name)
    }

    /// The folder that runs start in.
    pub fn workspace(&self) -> PathBuf {
        self.path("work")
    }

    /// Writes a file of the workspace, or of the scene with `../`.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.workspace().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// A file of the workspace; empty if there is none.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.workspace().join(name)).unwrap_or_default()
    }

    /// A task's folder in the file store.
    pub fn task_folder(&self, task: &str) -> PathBuf {
        self.path("data/workspaces").join(task.replace('/', "/agents/"))
    }

    /// A task's journal, from the file store.
    pub fn journal(&self, task: &str) -> Vec<Value> {
        json_lines(&fs::read_to_string(self.task_folder(task).join("events.jsonl")).unwrap())
    }

    /// Any program, with the scene's environment and folder and nothing else.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .envs(self.variables.iter().cloned())
            .current_dir(self.workspace())
            .process_group(0);
        command
    }

    /// `moorline` with these arguments. Where there is no sandbox, a new task is told to do without, as a user would.
    pub fn moorline(&self, arguments: &[&str]) -> Command {
        let mut arguments = arguments.to_vec();
        let makes_tasks = matches!(arguments.first(), Some(&("spawn" | "chat" | "acp" | "serve")));
        if crate::IS_PORTABLE && makes_tasks && !arguments.contains(&"--sandbox") {
            arguments.splice(1..1, ["--sandbox", "off"]);
        }
        let mut command = self.command(crate::binary("moorline"));
        command.args(arguments);
        command
    }

    /// `moorline spawn PROMPT`, pointed at the provider.
    pub fn spawn(&self, prompt: &str, flags: &[&str]) -> Command {
        let url = self.fake.base_url(Wire::Chat);
        self.moorline(
            &[&["spawn", prompt, "--base-url", &url, "--model", "test-model"], flags].concat(),
        )
    }

    /// Records a task without driving it, and returns its handle.
    pub fn record(&self, prompt: &str, flags: &[&str]) -> String {
        self.finish(self.spawn(prompt, flags).args(["--resumable", "--json"]))
            .object(0)
            .text("task")
    }

    /// Runs `moorline` to its end.
    pub fn run(&self, arguments: &[&str]) -> Run {
        self.finish(&mut self.moorline(arguments))
    }

    /// Runs `moorline … --json`, which must exit with `code`.
    pub fn json(&self, arguments: &[&str], code: i32) -> Value {
        self.finish(self.moorline(arguments).arg("--json")).object(code)
    }

    /// Runs a command to its end.
    pub fn finish(&self, command: &mut Command) -> Run {
        self.start(command).finish()
    }

    /// Starts a command.
    pub fn start(&self, command: &mut Command) -> Running {
        self.start_with(command, None)
    }

    /// Starts a command whose standard output is read as it comes.
    pub fn start_piped(&self, command: &mut Command) -> (Running, ChildStdout) {
        let mut running = self.start_with(command, Some(Stdio::piped()));
        let stdout = running.child.stdout.take().unwrap();
        (running, stdout)
    }

    fn start_with(&self, command: &mut Command, stdout: Option<Stdio>) -> Running {
        let output = self.path("runs").join(self.runs.fetch_add(1, Ordering::Relaxed).to_string());
        let file = |extension| File::create(output.with_extension(extension)).unwrap();
        // Whatever the command starts inherits the mark, so survivors can be found.
        command
            .env("E2E_RUN", &output)
            .stdin(Stdio::piped())
            .stdout(stdout.unwrap_or(file("out").into()))
            .stderr(file("err"));
        Running { child: command.spawn().unwrap(), output }
    }
}

/// A process that the test started. Dropping it kills it.
#[derive(Debug)]
pub struct Running {
    child: Child,
    output: PathBuf,
}

impl Running {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal to the process alone.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// `kill -9`.
    pub fn kill(self) {}

    /// Its standard input, to write to as the test goes.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Gives it this standard input.
    pub fn feed(mut self, input: &[u8]) -> Self {
        // It may rightly stop reading.
        let _ = self.child.stdin.take().unwrap().write_all(input);
        self
    }

    /// Waits for its end. If it exited by itself, nothing that it started may be left.
    pub fn finish(mut self) -> Run {
        let code = self.child.wait().unwrap().code();
        if code.is_some() {
            assert_eq!(self.survivors(), [""; 0], "processes were left behind");
        }
        let read = |extension| {
            String::from_utf8_lossy(&fs::read(self.output.with_extension(extension)).unwrap())
                .into_owned()
        };
        Run { code, stdout: read("out"), stderr: read("err") }
    }

    fn survivors(&self) -> Vec<String> {
        let mark = format!("E2E_RUN={}\0", self.output.display());
        let read = |path: PathBuf| {
            String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
        };
        let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        processes
            .filter(|process| read(process.join("environ")).contains(&mark))
            .map(|process| read(process.join("cmdline")))
            .collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A process that has ended.
#[derive(Debug)]
pub struct Run {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// What it printed.
    pub stdout: String,
    /// What it printed.
    pub stderr: String,
}

impl Run {
    /// Checks the exit code.
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    /// Checks the exit code and that stderr has these words.
    #[track_caller]
    pub fn complained(self, code: i32, words: &str) {
        assert!(self.stderr.contains(words), "expected {words:?} in {self:#?}");
        self.exited(code);
    }

    /// Checks the exit code and the rules of `--json`, and returns the one object.
    #[track_caller]
    pub fn object(self, code: i32) -> Value {
        assert!(code != 0 || self.stderr.is_empty(), "{self:#?}");
        serde_json::from_str(&self.exited(code).stdout).unwrap()
    }
}

/// Each line as JSON.
pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Shorthands for looking into JSON.
pub trait Json {
    /// A member that must be a string.
    fn text(&self, key: &str) -> String;

    /// Checks that each member of `expected` is here too.
    fn has(&self, expected: Value) -> &Self;
}

impl Json for Value {
    #[track_caller]
    fn text(&self, key: &str) -> String {
        self[key].as_str().unwrap_or_else(|| panic!("no text `{key}` in {self}")).to_owned()
    }

    #[track_caller]
    fn has(&self, expected: Value) -> &Self {
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&self[key], value, "`{key}` in {self}");
        }
        self
    }
}
