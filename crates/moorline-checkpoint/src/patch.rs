//! Writes one file's change as a patch in git's format.

use std::path::PathBuf;

use git2::{DiffOptions, Patch};

use crate::{
    change::ChangeKind,
    entry::{Entry, Kind},
    error::{CheckpointError, Result, git_error},
    path::RelPath,
    timeline::Timeline,
};

/// From this size on, libgit2 is given only the part of a text that differs, since it takes about a hundred bytes for
/// each line.
const TRIM_FROM: usize = 1 << 20;
const CONTEXT_LINES: usize = 3;
/// As in git, text has no NUL among its first bytes.
const BYTES_SNIFFED: usize = 8000;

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
    /// For `git apply`. Empty if git cannot express the change, as with 0644 to 0600. Where someone else changed the
    /// file between two of the agent's changes, it holds a patch for each.
    pub patch: Vec<u8>,
    /// How often the agent's work on it was parted by someone else's.
    pub(crate) interruptions: usize,
    pub(crate) last: Option<Entry>,
}

impl FileDiff {
    /// Whether the file has had no change but the agent's since that first touched it, if `now` is what it holds.
    pub fn is_all_the_agents(&self, now: Option<Entry>) -> bool {
        let content = |entry: Option<Entry>| entry.and_then(Entry::content);
        self.interruptions == 0 && content(self.last) == content(now)
    }
}

impl Timeline {
    /// Adds the step from `old` to `new` to `diff`.
    pub(crate) fn add_change(
        &self,
        diff: &mut FileDiff,
        path: &RelPath,
        old: Option<Entry>,
        new: Option<Entry>,
    ) -> Result<()> {
        match (old, new) {
            (_, Some(Entry { kind: Kind::Skipped(_), .. })) => diff.binary = true,
            (Some(before), Some(after)) if before.kind != after.kind => {
                self.add_patch(diff, path, old, None)?;
                self.add_patch(diff, path, None, new)?;
            }
            _ => self.add_patch(diff, path, old, new)?,
        }
        Ok(())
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
        let (lines_before, [before, after]) = differing_part(&before, &after);
        let mut options = DiffOptions::new();
        let mut patch =
            Patch::from_buffers(before, None, after, None, Some(options.show_binary(true)))
                .map_err(git_error)?;
        let (_, added, removed) = patch.line_stats().map_err(git_error)?;
        let text = patch.to_buf().map_err(git_error)?;
        // libgit2 knows no modes here, so its header is replaced by ours.
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let own =
            lines.take_while(|line| !line.starts_with(b"@@") && !line.starts_with(b"GIT binary"));
        let body = &text[own.map(<[u8]>::len).sum()..];
        // Out of memory, libgit2 reports no difference and no error.
        if body.is_empty() && before != after {
            let path = path.as_path().display();
            return Err(CheckpointError::Git(format!(
                "there is not enough memory to compare {path}"
            )));
        }
        if body.starts_with(b"@@") {
            for (mark, side, name) in [("---", old, &a), ("+++", new, &b)] {
                let tab = if side.is_some() && name.contains(' ') { "\t" } else { "" };
                header.push_str(&format!("{mark} {}{tab}\n", side.map_or("/dev/null", |_| name)));
            }
        }
        diff.binary |= body.starts_with(b"GIT binary");
        diff.added += added;
        diff.removed += removed;
        diff.patch.extend(header.bytes());
        for line in body.split_inclusive(|&byte| byte == b'\n') {
            let moved = (lines_before > 0).then(|| move_hunk(line, lines_before)).flatten();
            diff.patch.extend_from_slice(moved.as_deref().unwrap_or(line));
        }
        Ok(())
    }
}

/// Two large texts without the lines that they begin and end alike, but for some context, and how many lines came first.
fn differing_part<'a>(old: &'a [u8], new: &'a [u8]) -> (usize, [&'a [u8]; 2]) {
    let is_text = |bytes: &[u8]| !bytes[..bytes.len().min(BYTES_SNIFFED)].contains(&0);
    if old.len().min(new.len()) < TRIM_FROM || !is_text(old) || !is_text(new) {
        return (0, [old, new]);
    }
    let lines = |text: &'a [u8]| text.split_inclusive(|&byte| byte == b'\n');
    let length = |text: &'a [u8], count| lines(text).take(count).map(<[u8]>::len).sum::<usize>();
    let same_first = lines(old).zip(lines(new)).take_while(|(old, new)| old == new).count();
    let (skipped, same_bytes) = (same_first.saturating_sub(CONTEXT_LINES), length(old, same_first));
    let [old_rest, new_rest] = [old, new].map(|text| lines(&text[same_bytes..]).rev());
    let same_last = old_rest.zip(new_rest).take_while(|(old, new)| old == new).count();
    let tail: usize =
        lines(old).rev().take(same_last.saturating_sub(CONTEXT_LINES)).map(<[u8]>::len).sum();
    let head = length(old, skipped);
    (skipped, [old, new].map(|text| &text[head..text.len() - tail]))
}

/// Adds `by` to the line numbers of a line such as `@@ -1,3 +1,4 @@`; `None` for any other line.
fn move_hunk(line: &[u8], by: usize) -> Option<Vec<u8>> {
    let mut words = line.strip_prefix(b"@@ ")?.splitn(3, |&byte| byte == b' ');
    let mut range = || {
        let (sign, range) = str::from_utf8(words.next()?).ok()?.split_at_checked(1)?;
        let (start, count) = range.split_once(',').unwrap_or((range, "1"));
        Some(format!("{sign}{},{count}", start.parse::<usize>().ok()? + by))
    };
    let ranges = format!("@@ {} {} ", range()?, range()?);
    Some([ranges.as_bytes(), words.next()?].concat())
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
