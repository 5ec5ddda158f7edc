//! A workspace's memory: a file for each value, named by the hash of its key, and beside it one that holds the key.

use std::path::Path;

use super::{disk, hashed_name};
use crate::{MemoryKeys, StoreError};

const KEY_SUFFIX: &str = ".key";

pub(super) fn remember(folder: &Path, key: &str, value: &str) -> Result<(), StoreError> {
    let name = hashed_name(key);
    disk::ensure_folder(folder)?;
    let key_file = name.clone() + KEY_SUFFIX;
    if key.len() <= MemoryKeys::MAX_KEY_BYTES && !folder.join(&key_file).exists() {
        disk::replace(folder, &key_file, key.as_bytes())?;
    }
    disk::replace(folder, &name, value.as_bytes())
}

pub(super) fn recall(folder: &Path, key: &str) -> Result<Option<String>, StoreError> {
    read_text(&folder.join(hashed_name(key)))
}

pub(super) fn keys(folder: &Path) -> Result<MemoryKeys, StoreError> {
    let mut values = disk::names(folder)?;
    // Keys and drafts have a dot in their names.
    values.retain(|name| !name.contains('.'));
    let mut keys = Vec::new();
    for name in &values {
        if keys.len() < MemoryKeys::MAX_LISTED {
            keys.extend(read_text(&folder.join(name.clone() + KEY_SUFFIX))?);
        }
    }
    Ok(MemoryKeys::new(keys, values.len()))
}

fn read_text(path: &Path) -> Result<Option<String>, StoreError> {
    Ok(disk::read(path)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}
