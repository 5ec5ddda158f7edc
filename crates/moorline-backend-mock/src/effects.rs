//! What a script does to the world when its session starts.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use moorline_backend::{Action, BackendError, Clearance, SessionSpec, ToolCall};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::guarding::CallJudge;

const PROXY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: u64 = 64 * 1024;

#[derive(Clone, Debug, Default)]
pub(crate) struct Effects {
    pub(crate) writes: Vec<(PathBuf, Vec<u8>)>,
    #[cfg(feature = "git")]
    pub(crate) commit: Option<String>,
    pub(crate) removals: Vec<PathBuf>,
    pub(crate) targets: Vec<String>,
}

impl Effects {
    /// Returns each `CONNECT` target with the status that the proxy gave it.
    pub(crate) async fn apply(
        &self,
        spec: &SessionSpec,
    ) -> Result<Vec<(String, u16)>, BackendError> {
        if self.changes_files() && self.may_change_files(&CallJudge::of(spec)?).await {
            let (effects, folder, span) =
                (self.clone(), spec.cwd.clone(), tracing::Span::current());
            let work = move || span.in_scope(|| effects.change_files(&folder));
            let done = tokio::task::spawn_blocking(work).await.map_err(io::Error::from);
            done.map_err(failed("change", spec.cwd.display()))??;
        }
        let mut replies = Vec::new();
        for target in &self.targets {
            let target = with_port(target);
            let status = tokio::time::timeout(PROXY_TIMEOUT, connect(spec, &target))
                .await
                .unwrap_or_else(|elapsed| Err(elapsed.into()))
                .map_err(failed("connect to", &target))?;
            replies.push((target, status));
        }
        Ok(replies)
    }

    /// Leaves only the connections, which change nothing.
    pub(crate) fn forget_files(&mut self) {
        *self = Self { targets: std::mem::take(&mut self.targets), ..Self::default() };
    }

    /// Whether the guards allow the writes and removals. These happen before any event, so nobody can be asked, and a
    /// change that would need approval is left out too.
    async fn may_change_files(&self, call_judge: &CallJudge) -> bool {
        let paths = self.writes.iter().map(|(path, _)| path).chain(&self.removals);
        let action = Action::edit(paths.map(|path| path.to_string_lossy()));
        let call = ToolCall::new("effects", "write", Default::default()).with_action(action);
        let clearance = call_judge.clear_scripted(&call).await;
        tracing::debug!(?clearance, "the mock would change files");
        clearance == Clearance::Run
    }

    fn changes_files(&self) -> bool {
        #[cfg(feature = "git")]
        if self.commit.is_some() {
            return true;
        }
        !self.writes.is_empty() || !self.removals.is_empty()
    }

    fn change_files(&self, folder: &Path) -> Result<(), BackendError> {
        let (writes, removals) = (self.writes.len(), self.removals.len());
        tracing::debug!(?folder, writes, removals, "the mock changes files");
        for (path, content) in &self.writes {
            write(folder, path, content).map_err(failed("write", path.display()))?;
        }
        #[cfg(feature = "git")]
        if let Some(message) = &self.commit {
            commit(folder, message)
                .map_err(io::Error::other)
                .map_err(failed("commit in", folder.display()))?;
        }
        for path in &self.removals {
            remove(folder, path).map_err(failed("remove", path.display()))?;
        }
        Ok(())
    }
}

fn failed(verb: &str, object: impl std::fmt::Display) -> impl FnOnce(io::Error) -> BackendError {
    move |error| BackendError::Invalid(format!("the mock could not {verb} {object}: {error}"))
}

fn under(folder: &Path, path: &Path) -> io::Result<PathBuf> {
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if path.file_name().is_none() || !path.components().all(is_plain) {
        return Err(io::Error::other("it is not a path under the session's folder"));
    }
    Ok(folder.join(path))
}

/// Refuses a path that a link leads out of `folder`, as a real agent's sandbox would.
fn check_links(folder: &Path, path: &Path) -> io::Result<()> {
    let mut inner = path.ancestors().take_while(|part| *part != folder);
    match inner.find(|part| part.symlink_metadata().is_ok()) {
        Some(part) if !part.canonicalize()?.starts_with(folder.canonicalize()?) => {
            Err(io::Error::other("a link leads it out of the session's folder"))
        }
        _ => Ok(()),
    }
}

fn write(folder: &Path, path: &Path, content: &[u8]) -> io::Result<()> {
    let path = under(folder, path)?;
    check_links(folder, &path)?;
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    fs::write(path, content)
}

fn remove(folder: &Path, path: &Path) -> io::Result<()> {
    let path = under(folder, path)?;
    // A link is itself removed, wherever it leads.
    check_links(folder, path.parent().unwrap_or(folder))?;
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

#[cfg(feature = "git")]
fn commit(folder: &Path, message: &str) -> Result<(), git2::Error> {
    // Never discovered upwards: a scratch folder may lie inside a repository that matters.
    let repository = match git2::Repository::open(folder) {
        Err(error) if error.code() == git2::ErrorCode::NotFound => git2::Repository::init(folder)?,
        opened => opened?,
    };
    let mut index = repository.index()?;
    index.add_all(["*"], git2::IndexAddOption::DEFAULT, None)?;
    index.write()?;
    let tree = repository.find_tree(index.write_tree()?)?;
    let parent = match repository.head() {
        Err(error) if error.code() == git2::ErrorCode::UnbornBranch => None,
        head => Some(head?.peel_to_commit()?),
    };
    let author = git2::Signature::now("Mock agent", "mock@example.invalid")?;
    repository.commit(
        Some("HEAD"),
        &author,
        &author,
        message,
        &tree,
        parent.as_ref().as_slice(),
    )?;
    Ok(())
}

fn with_port(target: &str) -> String {
    match target.rsplit_once(':') {
        Some((_, port)) if port.parse::<u16>().is_ok() => target.to_owned(),
        _ => format!("{target}:443"),
    }
}

async fn connect(spec: &SessionSpec, target: &str) -> io::Result<u16> {
    if !target.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(io::Error::other("it is not HOST or HOST:PORT"));
    }
    let proxy = ["HTTPS_PROXY", "https_proxy"]
        .into_iter()
        .find_map(|name| spec.env.get(name))
        .ok_or_else(|| io::Error::other("the spec's environment sets no HTTPS_PROXY"))?;
    let address = proxy.trim_start_matches("http://").trim_end_matches('/');
    let mut stream = TcpStream::connect(address).await?;
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;

    let mut lines = BufReader::new(stream.take(MAX_HEAD_BYTES)).lines();
    let status_line = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let status = status_line.split(' ').nth(1).and_then(|status| status.parse().ok());
    status.ok_or_else(|| io::Error::other(format!("the proxy answered {status_line:?}")))
}
