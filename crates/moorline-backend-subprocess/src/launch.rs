//! What a dialect knows and sets when a process is about to start.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt, fs, io,
    path::{Path, PathBuf},
};

use moorline_backend::{Action, BackendError, SessionSpec, Trouble};
use moorline_gateway::Gateway;
use moorline_process::Command;

use crate::{
    SubprocessBackend,
    confinement::SandboxNeeds,
    dialect::{Effect, Protocol, Resume, ToolServer, Verdict},
    hook,
    policy::Policy,
    relay::NO_KEY,
    scratch::Scratch,
    tool_server,
    wire_log::WireLog,
};

/// One process that is about to start.
pub struct Launch<'a> {
    pub(crate) backend: &'a SubprocessBackend,
    spec: &'a SessionSpec,
    resume: Option<&'a Resume>,
    args: Vec<OsString>,
    env: BTreeMap<String, OsString>,
    temp_files: TempFiles,
    pub(crate) hook_folder: Option<PathBuf>,
    tools_folder: Option<PathBuf>,
    schema_is_native: bool,
    pub(crate) needs: SandboxNeeds,
    pub(crate) gateway: Option<Gateway>,
    /// For the user.
    pub(crate) notices: Vec<String>,
}

/// What is removed once the process is gone.
#[derive(Default)]
pub(crate) struct TempFiles {
    scratch: Option<Scratch>,
    empty_folders: Vec<PathBuf>,
}

/// A launch that its dialect has set up.
pub(crate) struct PreparedLaunch {
    pub(crate) command: Command,
    pub(crate) protocol: Box<dyn Protocol>,
    pub(crate) temp_files: TempFiles,
    pub(crate) hook_folder: Option<PathBuf>,
    pub(crate) tools_folder: Option<PathBuf>,
    pub(crate) gateway: Option<Gateway>,
    pub(crate) notices: Vec<String>,
    pub(crate) log: WireLog,
    pub(crate) schema_is_native: bool,
}

impl TempFiles {
    /// Removes it off the async threads. Dropping it does the same on the spot.
    pub(crate) async fn remove(&mut self) {
        if self.scratch.is_some() || !self.empty_folders.is_empty() {
            let temp_files = std::mem::take(self);
            if let Err(error) = blocking(move || drop(temp_files)).await {
                tracing::warn!(%error, "cannot remove the agent's scratch files");
            }
        }
    }
}

impl Drop for TempFiles {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.scratch.take().map(Scratch::remove) {
            tracing::warn!(%error, "cannot remove the agent's scratch folder");
        }
        for folder in &self.empty_folders {
            // Fails, as it should, unless the folder is there and empty.
            if let Err(error) = fs::remove_dir(folder) {
                tracing::trace!(?folder, %error, "a folder is left as it is");
            }
        }
    }
}

impl<'a> Launch<'a> {
    pub(crate) fn new(
        backend: &'a SubprocessBackend,
        spec: &'a SessionSpec,
        resume: Option<&'a Resume>,
    ) -> Self {
        let mut env = BTreeMap::clone(&backend.environment);
        env.extend(spec.env.iter().map(|(name, value)| (name.clone(), value.into())));
        Self {
            backend,
            spec,
            resume,
            args: Vec::new(),
            env,
            temp_files: TempFiles::default(),
            hook_folder: None,
            tools_folder: None,
            schema_is_native: false,
            needs: SandboxNeeds::default(),
            gateway: None,
            notices: Vec::new(),
        }
    }

    /// What to run. Its prompt comes through [`Protocol::prompt`](crate::dialect::Protocol::prompt).
    pub fn spec(&self) -> &'a SessionSpec {
        self.spec
    }

    /// The agent's own transcript to go on from, if there is one.
    pub fn resume(&self) -> Option<&'a Resume> {
        self.resume
    }

    /// The endpoint, with no trailing `/v1` or slash.
    pub fn base_url(&self) -> Option<&'a str> {
        let url = self.backend.base_url.as_deref()?.trim_end_matches('/');
        Some(url.strip_suffix("/v1").unwrap_or(url))
    }

    /// Puts the backend's key in the vendor's variable `name`. Returns whether the agent must use that variable.
    ///
    /// An endpoint with no key gets a placeholder, so that the agent's own sign-in is never sent there.
    pub fn api_key_in(&mut self, name: &str) -> bool {
        let token = self.gateway.as_ref().map(|gateway| gateway.token().to_owned());
        match token.or(self.backend.api_key.clone()) {
            Some(key) => self.env(name, key),
            None if self.base_url().is_none() => return false,
            None if self.variable(name).is_none() => self.env(name, NO_KEY),
            None => {}
        }
        true
    }

    /// The limit on retries of one request, if one was set.
    pub fn max_retries(&self) -> Option<u32> {
        self.backend.max_retries
    }

    /// Whether the backend has a shell at all, whatever the spec's capability.
    pub fn shell(&self) -> bool {
        self.backend.shell
    }

    /// Whether the agent should keep a sandbox that it has by default.
    pub fn agent_sandbox(&self) -> bool {
        self.backend.sandbox
    }

    /// What the driver will say when a call asks for permission. Take away the tools that would be denied.
    pub fn verdict(&self, effect: Effect) -> Verdict {
        Policy::of(self.backend, self.spec).verdict(effect)
    }

    /// Whether the spec's guard was written to hold back actions of this kind.
    pub fn is_guarded(&self, kind: &Action) -> bool {
        self.spec.guard.as_ref().is_some_and(|guard| guard.is_aimed_at(kind))
    }

    /// A variable of the process's environment so far, unless it is empty.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.env.get(name).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    /// Adds arguments. Prompts and keys do not belong here.
    pub fn args(&mut self, args: impl IntoIterator<Item = impl Into<OsString>>) {
        self.args.extend(args.into_iter().map(Into::into));
    }

    /// Sets a variable.
    pub fn env(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.insert(name.to_owned(), value.into());
    }

    /// Removes a variable.
    pub fn env_remove(&mut self, name: &str) {
        self.env.remove(name);
    }

    /// Removes a key's variable, and any other key's that has the same value.
    pub(crate) fn env_remove_with_copies(&mut self, name: &str) {
        let keys = [self.env.remove(name), self.backend.api_key.clone().map(Into::into)];
        self.env.retain(|name, value| {
            !name.contains("KEY") || !keys.iter().flatten().any(|key| key == value)
        });
    }

    /// A private folder under the environment's `TMPDIR` that lasts as long as the process.
    ///
    /// # Errors
    /// [`BackendError::Unavailable`] if the folder cannot be made.
    pub fn scratch(&mut self) -> Result<PathBuf, BackendError> {
        let folder = match self.temp_files.scratch.take() {
            Some(folder) => folder,
            None => {
                let parent = Path::new(self.variable("TMPDIR").unwrap_or("/tmp".as_ref()));
                Scratch::new_in(parent).map_err(cannot_write(parent))?
            }
        };
        Ok(self.temp_files.scratch.insert(folder).path().to_owned())
    }

    /// Gives the process a `TMPDIR` that is removed afterwards, and returns it.
    pub(crate) fn own_temp_folder(&mut self) -> Result<PathBuf, BackendError> {
        let folder = self.scratch()?.join("tmp");
        fs::create_dir_all(&folder).map_err(cannot_write(&folder))?;
        self.env("TMPDIR", &folder);
        Ok(folder)
    }

    /// Writes a file in the [`scratch`](Self::scratch) folder.
    ///
    /// # Errors
    /// [`BackendError::Unavailable`] if it cannot be written.
    pub fn file(&mut self, name: &str, content: &str) -> Result<PathBuf, BackendError> {
        let path = self.scratch()?.join(name);
        fs::write(&path, content).map_err(cannot_write(&path))?;
        Ok(path)
    }

    /// The command line of a [hook](crate::hook) that waits for the protocol's answer.
    pub(crate) fn hook(&mut self) -> Result<String, BackendError> {
        let folder = self.scratch()?.join("hook");
        let command = hook::install(&folder).map_err(cannot_write(&folder))?;
        self.hook_folder = Some(folder);
        Ok(command)
    }

    /// Sets up the MCP server with the host's tools, if the spec has any for this agent. Call it once.
    ///
    /// # Errors
    /// [`BackendError::Unavailable`] if the server's script and pipe cannot be made, as at a second call.
    pub fn tool_server(&mut self) -> Result<Option<ToolServer>, BackendError> {
        let needs_ask_user = self.spec.questions && !self.backend.dialect.has_question_tool();
        if self.spec.added_tools.is_none() && !needs_ask_user {
            return Ok(None);
        }
        let folder = self.scratch()?.join("tools");
        let server = tool_server::install(&folder).map_err(cannot_write(&folder))?;
        self.tools_folder = Some(folder);
        Ok(Some(server))
    }

    /// Removes this folder afterwards if it is then empty.
    pub fn remove_if_left_empty(&mut self, folder: PathBuf) {
        self.temp_files.empty_folders.push(folder);
    }

    /// Says that the agent is given the output schema by its own means. Otherwise the driver adds it to each prompt.
    /// The driver checks the answer either way.
    pub fn schema_is_native(&mut self) {
        self.schema_is_native = true;
    }

    /// Has the dialect set up the launch, and builds the command. It blocks on file I/O.
    pub(crate) fn prepare(mut self) -> Result<PreparedLaunch, BackendError> {
        let protocol = self.backend.dialect.launch(&mut self)?;
        if self.spec.metered && self.gateway.is_none() {
            let why = "a cost budget needs an API key: with the agent's own sign-in its requests cannot be counted";
            return Err(BackendError::unavailable(moorline_backend::Trouble::Auth, why));
        }
        let sandbox = self.sandbox()?;
        let mut command = self.backend.bare_command()?;
        if let Some(log) = &self.spec.process_log {
            command = command.log_lifetime(log);
        }
        Ok(PreparedLaunch {
            command: command
                .args(&self.args)
                .envs(&self.env)
                .current_dir(&self.spec.cwd)
                .sandbox(sandbox),
            protocol,
            log: WireLog::new(&self.env, self.backend.api_key.as_deref()),
            gateway: self.gateway,
            notices: self.notices,
            temp_files: self.temp_files,
            hook_folder: self.hook_folder,
            tools_folder: self.tools_folder,
            schema_is_native: self.schema_is_native,
        })
    }
}

/// Runs file I/O off the async threads, in the current span.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, BackendError> {
    let span = tracing::Span::current();
    let done = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    done.map_err(|error| BackendError::unavailable(Trouble::Provider, error.to_string()))
}

impl Policy {
    pub(crate) fn of(backend: &SubprocessBackend, spec: &SessionSpec) -> Self {
        Self { capability: spec.capability, approval: spec.approval, shell: backend.shell }
    }
}

pub(crate) fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> BackendError {
    move |error| {
        let message = format!("cannot write {} for the agent: {error}", path.display());
        BackendError::unavailable(Trouble::Provider, message)
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("args", &self.args).finish_non_exhaustive()
    }
}
