//! Files that clients send, kept in the workspace where the tools can read them.

use std::{
    collections::HashSet,
    io::{self, Write},
    path::{Path, PathBuf},
};

use cap_std::{ambient_authority, fs::Dir};
use moorline_backend::async_trait;
use moorline_engine::{Engine, Pause, PauseCode, Preparation, Task};
use moorline_store::TaskId;
use parking_lot::Mutex;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::service::{Refusal, ServerNote};

pub(crate) const FOLDER: &str = ".moorline/uploads";
const MAX_NAME_BYTES: usize = 100;
/// Past this many, a replica forgets which tasks' files it has, and looks again.
const MAX_REMEMBERED: usize = 1 << 18;

pub(crate) struct Upload {
    /// Relative to the workspace.
    pub(crate) path: String,
    pub(crate) bytes: Vec<u8>,
}

impl Upload {
    /// In a folder named after the content, so that no upload replaces another.
    pub(crate) fn new(name: &str, bytes: Vec<u8>) -> Self {
        let folder: String =
            Sha256::digest(&bytes).iter().take(12).map(|byte| format!("{byte:02x}")).collect();
        Self { path: format!("{FOLDER}/{folder}/{}", safe_name(name)), bytes }
    }
}

/// The last component, in characters that mean nothing to a shell, and never a dot file or a flag.
fn safe_name(name: &str) -> String {
    let last = name.rsplit(['/', '\\']).next().unwrap_or_default();
    let plain = last.replace(|c: char| !c.is_alphanumeric() && !matches!(c, '.' | '-' | '_'), "_");
    // The end is kept, for its extension.
    let tail = &plain[plain.ceil_char_boundary(plain.len().saturating_sub(MAX_NAME_BYTES))..];
    match tail.trim_start_matches(['.', '-']) {
        "" => "file".to_owned(),
        name => name.to_owned(),
    }
}

/// Writes the files durably and hands them back.
pub(crate) async fn keep(workspace: &Path, uploads: Vec<Upload>) -> Result<Vec<Upload>, Refusal> {
    if uploads.is_empty() {
        return Ok(uploads);
    }
    let workspace = workspace.to_owned();
    let write_all = move || {
        // Through a directory handle, so that a link planted in the workspace cannot lead out of it.
        let root = Dir::open_ambient_dir(workspace, ambient_authority())?;
        write(&root, Path::new(FOLDER).join(".gitignore").as_path(), b"*\n")?;
        for upload in &uploads {
            write(&root, upload.path.as_ref(), &upload.bytes)?;
        }
        Ok(uploads)
    };
    let written = tokio::task::spawn_blocking(write_all).await.map_err(io::Error::other).flatten();
    written.map_err(Refusal::Uploads)
}

fn write(root: &Dir, path: &Path, bytes: &[u8]) -> io::Result<()> {
    if root.read(path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path);
    root.create_dir_all(folder)?;
    let draft = folder.join(format!(".{}", uuid::Uuid::new_v4()));
    let mut file = root.create(&draft)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    root.rename(&draft, root, path)?;
    folder.ancestors().try_for_each(|folder| root.open(Path::new(".").join(folder))?.sync_all())
}

/// Brings in the files of a conversation that other replicas received, or that are for a private folder.
pub(crate) struct UploadFetcher {
    engine: Engine,
    /// The workspace, if this server is a replica. Any other server has written its uploads there as they arrived.
    workspace: Option<PathBuf>,
    /// Settled tasks whose files are here, as are those of all the tasks before them.
    fetched: Mutex<HashSet<TaskId>>,
}

impl UploadFetcher {
    pub(crate) fn new(engine: Engine, workspace: Option<PathBuf>) -> Self {
        Self { engine, workspace, fetched: Mutex::default() }
    }

    fn shared_folder(&self, task: &Task) -> Option<&Path> {
        self.workspace.as_deref().filter(|_| task.private_folder.is_none())
    }

    async fn fetch_conversation(&self, folder: &Path, task: TaskId) -> Result<(), Refusal> {
        let (mut next, mut earlier) = (self.fetch_task(folder, task).await?, HashSet::new());
        while let Some(id) =
            next.filter(|id| !self.fetched.lock().contains(id) && earlier.insert(*id))
        {
            next = match self.fetch_task(folder, id).await {
                Err(Refusal::NotFound) => None,
                previous => previous?,
            };
        }
        let mut fetched = self.fetched.lock();
        if fetched.len() > MAX_REMEMBERED {
            fetched.clear();
        }
        fetched.extend(earlier);
        Ok(())
    }

    /// Fetches the files of a task's prompt, messages and answers. Returns the task that this one continues.
    async fn fetch_task(&self, folder: &Path, id: TaskId) -> Result<Option<TaskId>, Refusal> {
        let task = self.engine.task(id).await?;
        self.fetch_files(folder, id, &task.annotations).await?;
        for annotations in self.engine.received_annotations(id).await? {
            self.fetch_files(folder, id, &annotations).await?;
        }
        Ok(task.continues)
    }

    async fn fetch_files(
        &self,
        folder: &Path,
        task: TaskId,
        annotations: &Value,
    ) -> Result<(), Refusal> {
        for path in ServerNote::in_annotations(annotations).unwrap_or_default().files {
            if tokio::fs::try_exists(folder.join(&path)).await.map_err(Refusal::Uploads)? {
                continue;
            }
            match self.engine.store().blob(task, &path).await? {
                Some(bytes) => {
                    keep(folder, vec![Upload { path, bytes }]).await?;
                }
                None => tracing::warn!(%task, path, "an upload never reached the store"),
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Preparation for UploadFetcher {
    async fn before_attach(&self, task: &Task) -> Result<(), Pause> {
        let Some(folder) = self.shared_folder(task) else { return Ok(()) };
        self.fetch_conversation(folder, task.id).await.map_err(pause)
    }

    async fn before_message(&self, task: &Task, annotations: &Value) -> Result<(), Pause> {
        let Some(folder) = self.shared_folder(task) else { return Ok(()) };
        self.fetch_files(folder, task.id, annotations).await.map_err(pause)
    }

    async fn in_private_folder(
        &self,
        task: &Task,
        folder: &Path,
        annotations: Option<&Value>,
    ) -> Result<(), Pause> {
        match annotations {
            Some(annotations) => self.fetch_files(folder, task.id, annotations).await,
            None => self.fetch_conversation(folder, task.id).await,
        }
        .map_err(pause)
    }
}

fn pause(refusal: Refusal) -> Pause {
    match refusal {
        Refusal::Engine(error) => error.into(),
        refusal => Pause::new(PauseCode::Storage, refusal),
    }
}

#[test]
fn names_from_clients_become_plain_file_names() {
    let long = format!("{}.txt", "é".repeat(200));
    let cases = [
        ("report.txt", "report.txt"),
        ("../../etc/passwd", "passwd"),
        ("C:\\Users\\a b.txt", "a_b.txt"),
        ("..", "file"),
        ("", "file"),
        (".gitignore", "gitignore"),
        ("-rf $(x)\0", "rf___x__"),
        (&long, &long[long.len() - MAX_NAME_BYTES..]),
    ];
    for (given, kept) in cases {
        assert_eq!(safe_name(given), kept);
    }
}
