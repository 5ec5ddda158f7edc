//! Remembers which projects the user trusts, each with a hash of its configuration as it was then.

use std::{
    fs,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{WorkspaceError, config::PROJECT_CONFIGURATION, confine::real_folder, error::Optional};

const MAX_BYTES: u64 = 256 << 20;
/// What an entry costs against that limit, so that it also bounds their number.
const ENTRY_COST: u64 = 4096;

/// Whether the user has vouched for a project's configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trust {
    /// Yes, for the configuration as it is now.
    Trusted,
    /// Yes, but it has changed since, so it is not trusted.
    Changed,
    /// No.
    Untrusted,
}

/// The user's grants, one file for each project.
///
/// A grant covers the project's hook, MCP, language-server, plugin and settings files as they were
/// when granted.
#[derive(Clone, Debug)]
pub struct TrustStore {
    pub(crate) folder: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Grant {
    format: u32,
    project: String,
    digest: String,
}

impl TrustStore {
    /// Grants kept in `folder`, which is created at the first grant.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// Trusts a project as it is now, and returns the configuration files and folders that it has.
    ///
    /// # Errors
    /// [`WorkspaceError::Folder`] if the project is missing. [`WorkspaceError::Io`] if its configuration is unreadable
    /// or over 256 MiB, or the grant cannot be written.
    pub fn grant(&self, project: &Path) -> Result<Vec<PathBuf>, WorkspaceError> {
        let project = real_folder(project)?;
        let digest = digest(&project)?;
        let grant = Grant { format: 1, project: project.to_string_lossy().into(), digest };
        let path = self.path(&project);
        let write = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec(&grant)?)?;
            file.as_file().sync_data()?;
            file.persist(&path).map_err(io::Error::from)
        };
        write().map_err(WorkspaceError::io(&path))?;
        Ok(configuration_in(&project))
    }

    /// Whether a project has configuration that waits for a grant.
    pub fn withholds(&self, project: &Path) -> bool {
        !configuration_in(project).is_empty() && self.status(project) != Trust::Trusted
    }

    /// Withdraws a grant. Returns whether there was one.
    ///
    /// # Errors
    /// [`WorkspaceError::Folder`] if the project is missing, and [`WorkspaceError::Io`] if the grant cannot be removed.
    pub fn revoke(&self, project: &Path) -> Result<bool, WorkspaceError> {
        let path = self.path(&real_folder(project)?);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true).map_err(WorkspaceError::io(path)),
        }
    }

    /// How a project stands. Whatever cannot be read is not trusted.
    pub fn status(&self, project: &Path) -> Trust {
        let grant = |project: &Path| {
            let path = self.path(project);
            let grant = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
            let grant: Grant = grant.or_log("read a grant", &path)?;
            (grant.format == 1).then_some(grant.digest)
        };
        let Some(project) = project.canonicalize().or_log("find a project", project) else {
            return Trust::Untrusted;
        };
        let digest =
            || digest(&project).inspect_err(|error| tracing::warn!(%error, "cannot check a grant"));
        match grant(&project) {
            Some(granted) if digest().is_ok_and(|now| now == granted) => Trust::Trusted,
            Some(_) => Trust::Changed,
            None => Trust::Untrusted,
        }
    }

    fn path(&self, project: &Path) -> PathBuf {
        self.folder.join(sha256_hex(project.as_os_str().as_bytes()) + ".json")
    }
}

fn configuration_in(project: &Path) -> Vec<PathBuf> {
    let paths = PROJECT_CONFIGURATION.iter().map(|name| project.join(name));
    paths.filter(|path| path.exists()).collect()
}

pub(super) fn has_same_configuration(copy: &Path, project: &Path) -> bool {
    matches!((digest_as(copy, project), digest(project)), (Ok(one), Ok(other)) if one == other)
}

fn digest(project: &Path) -> Result<String, WorkspaceError> {
    digest_as(project, project)
}

/// The hash of the configuration in `folder`, as if that were `project`.
fn digest_as(folder: &Path, project: &Path) -> Result<String, WorkspaceError> {
    let mut hash = Sha256::new();
    let mut budget = MAX_BYTES;
    let mut pending: Vec<_> = PROJECT_CONFIGURATION.iter().map(|name| folder.join(name)).collect();
    while let Some(path) = pending.pop() {
        let Some(metadata) = fs::metadata(&path).or_log("look at a file", &path) else { continue };
        let mut visit = || {
            let left = budget.checked_sub(metadata.len().saturating_add(ENTRY_COST));
            budget = left.ok_or_else(|| {
                io::Error::other(format!(
                    "the configuration is over {} MiB, too large to vouch for",
                    MAX_BYTES >> 20
                ))
            })?;
            if metadata.is_dir() {
                let entries = fs::read_dir(&path)?.map(|entry| Ok(entry?.path()));
                let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
                entries.retain(|entry| !is_by_product(entry));
                entries.sort();
                pending.append(&mut entries);
            } else if metadata.is_file() {
                let named = project.join(path.strip_prefix(folder).unwrap_or(&path));
                hash.update(Sha256::digest(named.as_os_str().as_bytes()));
                hash.update(Sha256::digest(fs::read(&path)?));
            }
            Ok(())
        };
        visit().map_err(WorkspaceError::io(&path))?;
    }
    Ok(hex(&hash.finalize()))
}

/// Hooks leave these beside themselves when they run, which must not end their grant.
fn is_by_product(path: &Path) -> bool {
    path.ends_with("__pycache__") || path.extension().is_some_and(|e| e == "log" || e == "jsonl")
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
