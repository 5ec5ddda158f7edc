//! The names of tasks and workspaces.

use std::{fmt, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::StoreError;

/// Groups the tasks, contexts and memory of one workspace. Written as 16 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkspaceKey(u64);

impl WorkspaceKey {
    /// The key of a folder, which should be given in canonical form.
    pub fn of(folder: &Path) -> Self {
        Self((digest(&[folder.as_os_str().as_encoded_bytes()]) >> 64) as u64)
    }
}

/// A task's handle, `KEY/ID`: 16 and 32 hex digits. Being numbers, handles are always safe in paths.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TaskId {
    workspace: WorkspaceKey,
    number: u128,
}

impl TaskId {
    /// A fresh handle.
    ///
    /// # Errors
    /// [`StoreError::Unavailable`] if the system gives no random bytes.
    pub fn random(workspace: WorkspaceKey) -> Result<Self, StoreError> {
        Ok(Self { workspace, number: random()? })
    }

    /// The handle that these `parts` always give, so that creating a task again finds the first one.
    pub fn derived(workspace: WorkspaceKey, parts: &[&[u8]]) -> Self {
        Self { workspace, number: digest(parts) }
    }

    /// The `KEY` half.
    pub fn workspace(self) -> WorkspaceKey {
        self.workspace
    }

    pub(crate) fn folder_name(self) -> String {
        format!("{:032x}", self.number)
    }

    pub(crate) fn from_folder_name(workspace: WorkspaceKey, name: &str) -> Option<Self> {
        Some(Self { workspace, number: parse_hex(name, 32)? })
    }
}

/// Text that is not a handle or a key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed task handle {0:?}: expected KEY/ID, of 16 and 32 hex digits")]
pub struct MalformedHandle(String);

pub(crate) fn random() -> Result<u128, StoreError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| StoreError::Unavailable(format!("no randomness: {error}")))?;
    Ok(u128::from_be_bytes(bytes))
}

/// Each part is length-prefixed, so that moving a boundary changes the result.
pub(crate) fn digest(parts: &[&[u8]]) -> u128 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize().iter().take(16).fold(0, |number, &byte| number << 8 | u128::from(byte))
}

fn parse_hex(text: &str, digits: usize) -> Option<u128> {
    let well_formed = text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    u128::from_str_radix(text, 16).ok().filter(|_| well_formed)
}

impl FromStr for WorkspaceKey {
    type Err = MalformedHandle;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_hex(text, 16)
            .map(|key| Self(key as u64))
            .ok_or_else(|| MalformedHandle(text.to_owned()))
    }
}

impl FromStr for TaskId {
    type Err = MalformedHandle;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split_once('/')
            .and_then(|(key, name)| Self::from_folder_name(key.parse().ok()?, name))
            .ok_or_else(|| MalformedHandle(text.to_owned()))
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for TaskId {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "TaskId".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({
            "description": "A task's handle, `KEY/ID`.",
            "type": "string",
            "pattern": "^[0-9a-f]{16}/[0-9a-f]{32}$",
        })
    }
}

impl TryFrom<String> for TaskId {
    type Error = MalformedHandle;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<TaskId> for String {
    fn from(id: TaskId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for WorkspaceKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:032x}", self.workspace, self.number)
    }
}

impl fmt::Debug for WorkspaceKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
