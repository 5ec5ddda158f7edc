//! Files that clients send, kept in the workspace where the tools can read them.

use std::{
    io::{self, Write},
    path::Path,
};

use cap_std::{ambient_authority, fs::Dir};
use moorline_engine::{Engine, Task};
use sha2::{Digest, Sha256};

use crate::service::{Origin, Refusal};

const FOLDER: &str = ".moorline/uploads";
const MAX_NAME_BYTES: usize = 100;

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
    Some(tail.trim_start_matches(['.', '-']))
        .filter(|name| !name.is_empty())
        .unwrap_or("file")
        .to_owned()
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
        uploads
            .iter()
            .try_for_each(|upload| write(&root, upload.path.as_ref(), &upload.bytes))
            .map(|()| uploads)
    };
    let written = tokio::task::spawn_blocking(write_all).await.map_err(io::Error::other).flatten();
    written.map_err(|error| {
        Refusal::Internal(format!("cannot keep the files under {FOLDER}: {error}"))
    })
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

/// Brings in the files of a conversation that other replicas received.
pub(crate) async fn fetch_missing(
    engine: &Engine,
    workspace: &Path,
    task: &Task,
) -> Result<(), Refusal> {
    for id in engine.predecessors(task).await?.into_iter().chain([task.id]) {
        let files = Origin::of(&engine.task(id).await?).unwrap_or_default().files;
        for path in files.into_iter().filter(|path| !workspace.join(path).exists()) {
            if let Some(bytes) = engine.store().blob(id, &path).await? {
                keep(workspace, vec![Upload { path, bytes }]).await?;
            }
        }
    }
    Ok(())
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
