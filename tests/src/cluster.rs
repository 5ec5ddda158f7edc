//! A private PostgreSQL and a Temporal development server, on loopback.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    net::TcpListener,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use moorline_fake_provider::Wire;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    peers::run,
    scene::{Running, Scene},
};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;
/// Other tests bind 127.0.0.1, so a port that was free here stays free, even while the server restarts.
const HOST: &str = "127.0.0.9";

fn program(name: &str) -> PathBuf {
    let debians = Path::new("/usr/lib/postgresql")
        .read_dir()
        .into_iter()
        .flatten()
        .map(|version| version.unwrap().path().join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    let found = debians
        .chain(env::split_paths(&path))
        .map(|folder| folder.join(name))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| {
        panic!("`{name}` is not installed; `cargo xtask e2e --suite cluster` says how to get it")
    })
}

fn free_port(host: &str) -> u16 {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().port()
}

/// Reads a server's log until it says `ready`, and from then on discards it.
fn await_line(log: impl Read + Send + 'static, ready: &str) {
    let (mut log, mut seen) = (BufReader::new(log), String::new());
    while !seen.contains(ready) {
        assert!(log.read_line(&mut seen).unwrap() > 0, "the server ended:\n{seen}");
    }
    std::thread::spawn(move || std::io::copy(&mut log, &mut std::io::sink()));
}

/// A database that is removed when dropped.
#[derive(Debug)]
pub struct Postgres {
    folder: TempDir,
    port: u16,
    settings: Vec<String>,
    server: Option<Child>,
}

impl Postgres {
    /// Creates and starts one.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut postgres =
            Self { folder, port: free_port(HOST), settings: Vec::new(), server: None };
        give_to_server(postgres.folder.path());
        run(postgres.command("initdb").args([
            "--no-sync",
            "--auth=trust",
            "--username=moorline",
            "--encoding=UTF8",
            "--locale=C",
        ]));
        postgres.resume();
        postgres
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("postgres://moorline@{HOST}:{}/postgres", self.port)
    }

    /// Makes it the store of the scene's later runs.
    pub fn hold_tasks_of(&self, scene: &mut Scene, lease: &str) {
        scene.set_env("MOORLINE_STORE", self.url());
        scene.set_env("MOORLINE_LEASE", lease);
    }

    /// Runs SQL and returns the rows as text.
    pub fn sql(&self, sql: &str) -> String {
        run(self.command("psql").args([
            "--no-psqlrc",
            "--tuples-only",
            "--no-align",
            "--command",
            sql,
            &self.url(),
        ]))
        .trim()
        .to_owned()
    }

    /// Runs a script of SQL, such as a dump.
    pub fn restore(&self, script: &Path) {
        let mut psql = self.command("psql");
        psql.args(["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", &self.url()]);
        run(psql.stdin(fs::File::open(script).unwrap()));
    }

    /// Restarts it with TLS on, from a certificate and a key in PEM.
    pub fn enable_tls(&mut self, certificate: &str, key: &str) {
        for (name, content) in [("server.crt", certificate), ("server.key", key)] {
            let path = self.folder.path().join("data").join(name);
            fs::write(&path, content).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
            give_to_server(&path);
        }
        self.settings.push("--ssl=on".into());
        self.crash();
        self.resume();
    }

    /// Stops it with no checkpoint, so that its next start is a crash recovery.
    pub fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = kill_process(Pid::from_child(&server), Signal::QUIT);
            let _ = server.wait();
        }
    }

    /// Starts it again.
    pub fn resume(&mut self) {
        let mut command = self.command("postgres");
        command.args(["-h", HOST, "-k", "", "-p", &self.port.to_string()]).args(&self.settings);
        let server = self.server.insert(command.stderr(Stdio::piped()).spawn().unwrap());
        await_line(server.stderr.take().unwrap(), "ready to accept connections");
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        command
            .env_clear()
            .env("PGDATA", self.folder.path().join("data"))
            .current_dir(self.folder.path());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

fn give_to_server(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

/// A development server that keeps its state in memory.
#[derive(Debug)]
pub struct Temporal {
    /// `HOST:PORT`.
    pub address: String,
    server: Child,
    _home: TempDir,
}

impl Temporal {
    /// Starts one.
    pub fn start() -> Self {
        let (home, port) = (tempfile::tempdir().unwrap(), free_port("127.0.0.1").to_string());
        let mut command = Command::new(program("temporal"));
        command.args([
            "server",
            "start-dev",
            "--headless",
            "--ip",
            "127.0.0.1",
            "--port",
            &port,
            "--log-level",
            "never",
        ]);
        command.env_clear().env("HOME", home.path()).env("TEMPORAL_VERSION_CHECK_DISABLED", "1");
        let server = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut temporal = Self { address: format!("127.0.0.1:{port}"), server, _home: home };
        await_line(temporal.server.stdout.take().unwrap(), &port);
        temporal
    }
}

impl Drop for Temporal {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

/// Both servers, and a scene that is set up to use them.
#[derive(Debug)]
pub struct Cluster {
    /// Its workspace is where tasks are submitted from.
    pub scene: Scene,
    /// The store.
    pub postgres: Postgres,
    _temporal: Temporal,
}

impl Cluster {
    /// Starts the servers, with no worker yet.
    pub fn start(mut scene: Scene, lease: &str) -> Self {
        let (postgres, temporal) = (Postgres::start(), Temporal::start());
        postgres.hold_tasks_of(&mut scene, lease);
        scene.set_env("TEMPORAL_ADDRESS", &temporal.address);
        Self { scene, postgres, _temporal: temporal }
    }

    /// `moorline-temporal` with these arguments.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.scene.command(crate::binary("moorline-temporal"));
        command.args(arguments);
        command
    }

    /// Starts a worker whose data and folders are under `MACHINE/` in the scene.
    pub fn worker(&self, machine: &str) -> Running {
        let mut command = self.command(&[
            "worker",
            "--concurrency",
            "8",
            "--root",
            &format!("../{machine}/work"),
        ]);
        self.scene.start(command.env("MOORLINE_DATA_DIR", self.scene.path(machine).join("data")))
    }

    /// Submits a task and returns its handle.
    pub fn submit(&self, prompt: &str) -> String {
        let base_url = self.scene.fake.base_url(Wire::Chat);
        self.scene
            .finish(&mut self.command(&["submit", prompt, "--base-url", &base_url]))
            .exited(0)
            .stdout
            .trim()
            .to_owned()
    }

    /// Waits, without driving, until a task has settled, and gives its settled object.
    pub fn outcome(&self, task: &str) -> Value {
        let code = self.scene.run(&["watch", task, "--timeout", "10m"]).code.unwrap();
        self.scene.json(&["wait", task, "--timeout", "0s"], code)
    }
}
