//! Finds which of the paths that checkpoints leave out a call has touched, so that a rewind can say what it cannot put back.

use std::{collections::VecDeque, fs, path::Path};

use super::dating::CallSpan;
use crate::{entry::Skips, error::Optional};

/// The most paths that are looked at, since this runs after every command and `node_modules` is large. A build usually
/// changes something near the top of its output folder.
const MAX_LOOKS: usize = 1000;

/// Those of the skipped paths in which the call may have changed something.
pub(super) fn touched(folder: &Path, left_out: &Skips, span: &CallSpan) -> Skips {
    let mut found = Skips::new();
    let mut pending: VecDeque<_> =
        left_out.iter().map(|skip| (skip, folder.join(skip.0.as_path()))).collect();
    let mut looks = pending.len();
    while let Some(((top, reason), path)) = pending.pop_front() {
        if found.contains_key(top) {
            continue;
        }
        let Some(metadata) = path.symlink_metadata().or_log("look at a path") else { continue };
        if span.may_have_changed(&metadata) {
            found.insert(top.clone(), *reason);
        } else if metadata.is_dir() && looks < MAX_LOOKS {
            let entries = fs::read_dir(&path).or_log("list a folder").into_iter().flatten();
            for entry in entries.flatten().take(MAX_LOOKS / 10) {
                pending.push_back(((top, reason), entry.path()));
                looks += 1;
            }
        }
    }
    found
}
