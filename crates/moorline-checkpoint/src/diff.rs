//! What a session changed, as a patch in git's format.

use std::{fmt, path::PathBuf};

use git2::{DiffOptions, Patch};

use crate::{
    Timeline, change,
    error::{Result, git_error},
    ledger::{self, Record},
    path::RelPath,
    rewind::plan::History,
    tree::{Entry, Kind},
};

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It was not there before.
    Created,
    /// Its content, its mode or its type changed.
    Modified,
    /// It is no longer there.
    Deleted,
}

impl ChangeKind {
    pub(crate) fn of(old: Option<Entry>, new: Option<Entry>) -> Self {
        match (old, new) {
            (None, _) => Self::Created,
            (_, None) => Self::Deleted,
            _ => Self::Modified,
        }
    }
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Created => "created",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        })
    }
}

/// The change to one file or link.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileDiff {
    /// Relative to the folder.
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
    /// Lines added.
    pub added: usize,
    /// Lines removed.
    pub removed: usize,
    /// Whether either side is not text.
    pub binary: bool,
    /// For `git apply`. Empty if git cannot express the change, as with 0644 to 0600.
    pub patch: Vec<u8>,
}

impl Timeline {
    /// What the turns that have not been rewound changed, by path. The folder is read only if a
    /// turn is running or was cut off.
    pub fn diff(&self) -> Result<Vec<FileDiff>> {
        let state = self.state()?;
        if state.ledger.records.is_empty() {
            return Ok(Vec::new());
        }
        let access = self.store.access()?;
        let mut history = History::default();
        for (_, record) in ledger::in_force(&state.ledger.records) {
            if let Record::Closed(ledger::Stretch { changes: Some(list), .. }) = record {
                change::load(&self.store.objects, *list)?.into_iter().for_each(|c| history.add(c));
            }
        }
        if let Some(open) = ledger::open(&state.ledger.records).filter(|_| self.folder.is_dir()) {
            self.measure(&access, &open, false)?.1.into_iter().for_each(|c| history.add(c));
        }
        let mut diffs = Vec::new();
        for (path, net) in history.0 {
            let [old, new] =
                [net.first, net.last].map(|side| side.filter(|entry| !entry.is_folder()));
            if old != new {
                diffs.push(self.diff_file(&path, old, new)?);
            }
        }
        Ok(diffs)
    }

    fn diff_file(
        &self,
        path: &RelPath,
        old: Option<Entry>,
        new: Option<Entry>,
    ) -> Result<FileDiff> {
        let mut diff = FileDiff {
            path: path.to_path_buf(),
            kind: ChangeKind::of(old, new),
            added: 0,
            removed: 0,
            binary: false,
            patch: Vec::new(),
        };
        match (old, new) {
            (_, Some(Entry { kind: Kind::Skipped(_), .. })) => diff.binary = true,
            (Some(before), Some(after)) if before.kind != after.kind => {
                self.add_patch(&mut diff, path, old, None)?;
                self.add_patch(&mut diff, path, None, new)?;
            }
            _ => self.add_patch(&mut diff, path, old, new)?,
        }
        Ok(diff)
    }

    pub(crate) fn content(&self, entry: Option<Entry>) -> Result<Vec<u8>> {
        entry.and_then(Entry::content).map_or(Ok(Vec::new()), |id| self.store.objects.read(id))
    }

    fn add_patch(
        &self,
        diff: &mut FileDiff,
        path: &RelPath,
        old: Option<Entry>,
        new: Option<Entry>,
    ) -> Result<()> {
        let [old_id, new_id] =
            [old, new].map(|side| side.map(|entry| entry.id).unwrap_or_default());
        let modes = match [old, new].map(|side| side.map(git_mode)) {
            [None, Some(new)] => format!("new file mode {new}\n"),
            [Some(old), None] => format!("deleted file mode {old}\n"),
            [Some(old), Some(new)] if old != new => format!("old mode {old}\nnew mode {new}\n"),
            _ if old_id == new_id => return Ok(()),
            _ => String::new(),
        };
        let (a, b) = (quoted("a/", path), quoted("b/", path));
        let mut header = format!("diff --git {a} {b}\n{modes}");
        if old_id != new_id {
            let mode = old.filter(|_| modes.is_empty()).map(|old| format!(" {}", git_mode(old)));
            header.push_str(&format!("index {old_id}..{new_id}{}\n", mode.unwrap_or_default()));
        }
        let (before, after) = (self.content(old)?, self.content(new)?);
        let mut options = DiffOptions::new();
        let mut patch =
            Patch::from_buffers(&before, None, &after, None, Some(options.show_binary(true)))
                .map_err(git_error)?;
        let (_, added, removed) = patch.line_stats().map_err(git_error)?;
        let text = patch.to_buf().map_err(git_error)?;
        // libgit2 knows no modes here, so its header is replaced by ours.
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let own =
            lines.take_while(|line| !line.starts_with(b"@@") && !line.starts_with(b"GIT binary"));
        let body = &text[own.map(<[u8]>::len).sum()..];
        if body.starts_with(b"@@") {
            for (mark, side, name) in [("---", old, &a), ("+++", new, &b)] {
                let tab = if side.is_some() && name.contains(' ') { "\t" } else { "" };
                header.push_str(&format!("{mark} {}{tab}\n", side.map_or("/dev/null", |_| name)));
            }
        }
        diff.binary |= body.starts_with(b"GIT binary");
        diff.added += added;
        diff.removed += removed;
        diff.patch.extend(header.bytes().chain(body.iter().copied()));
        Ok(())
    }
}

fn git_mode(entry: Entry) -> &'static str {
    match entry.kind {
        Kind::Link => "120000",
        _ if entry.mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

fn quoted(prefix: &str, path: &RelPath) -> String {
    let mut name = String::from(prefix);
    for &byte in &path.0 {
        match byte {
            b'"' | b'\\' => name.extend(['\\', byte.into()]),
            b' '..=b'~' => name.push(byte.into()),
            _ => name.push_str(&format!("\\{byte:03o}")),
        }
    }
    if name.contains('\\') { format!("\"{name}\"") } else { name }
}
