//! Merges one file.

use git2::{MergeFileInput, MergeFileOptions};
use moorline_checkpoint::{
    CheckpointError,
    trees::{Draft, Entry, Id, Kind, RelPath},
};

use super::Conflict;
use crate::{
    error::{InGit, Result},
    git::{Repo, is_submodule, to_crlf, to_lf},
};

const OUR_LABEL: &str = "destination";
const THEIR_LABEL: &str = "task";
/// As in git, text has no NUL among its first bytes.
const BYTES_SNIFFED: usize = 8000;

pub(crate) fn is_binary(bytes: &[u8]) -> bool {
    bytes[..bytes.len().min(BYTES_SNIFFED)].contains(&0)
}

/// Whether a text still has a marker of one of our conflicts.
pub(crate) fn has_markers(text: &[u8]) -> bool {
    let markers = [format!("<<<<<<< {OUR_LABEL}"), format!(">>>>>>> {THEIR_LABEL}")];
    text.split(|&byte| byte == b'\n')
        .any(|line| markers.iter().any(|it| line.starts_with(it.as_bytes())))
}

pub(super) enum Outcome {
    Clean(Entry),
    Conflict(Conflict),
}

/// Where the bytes of files are read and put.
pub(crate) struct Contents<'a> {
    pub(crate) draft: &'a Draft<'a>,
    /// The destination's, which also says how line endings count.
    pub(crate) repo: Option<&'a Repo>,
}

fn is_file(entry: Entry) -> bool {
    entry.kind == Kind::File && !is_submodule(entry)
}

impl Contents<'_> {
    /// What HEAD has of a file that is `users` in the project. The outer `None` means that this cannot be had.
    pub(crate) fn version_in_head(
        &self,
        path: &RelPath,
        users: Option<Entry>,
    ) -> Result<Option<Option<Entry>>> {
        let Some(repo) = self.repo else { return Ok(None) };
        // A repository with no commit has no head.
        let Ok(head) = repo.commit_named("HEAD") else { return Ok(None) };
        repo.file_in(self.draft, head, path, users)
    }

    pub(crate) fn read(&self, id: Id) -> Result<Vec<u8>> {
        match (self.draft.read(id)?, self.repo) {
            (Some(bytes), _) => Ok(bytes),
            (None, Some(repo)) => repo.blob(id),
            (None, None) => Err(CheckpointError::Corrupt(format!("object {id} is missing")).into()),
        }
    }

    fn ignores_line_endings(&self, path: &RelPath) -> Result<bool> {
        self.repo.map_or(Ok(false), |repo| repo.converts_line_endings(path))
    }

    /// Whether git would see no change from one to the other.
    pub(crate) fn same(&self, path: &RelPath, one: Entry, other: Entry) -> Result<bool> {
        if !is_file(one) || !is_file(other) {
            return Ok(one == other);
        }
        Ok((one.mode ^ other.mode) & 0o100 == 0
            && (one.id == other.id
                || (self.ignores_line_endings(path)?
                    && to_lf(&self.read(one.id)?) == to_lf(&self.read(other.id)?))))
    }

    /// `None` if there is a conflict.
    pub(crate) fn merge_cleanly(
        &self,
        path: &RelPath,
        base: Entry,
        ours: Entry,
        theirs: Entry,
    ) -> Result<Option<Entry>> {
        Ok(match self.merge(path, Some(base), ours, theirs)? {
            Outcome::Clean(merged) => Some(merged),
            Outcome::Conflict(_) => None,
        })
    }

    /// With no `base`, both sides have added the file.
    pub(super) fn merge(
        &self,
        path: &RelPath,
        base: Option<Entry>,
        ours: Entry,
        theirs: Entry,
    ) -> Result<Outcome> {
        let unmergeable = Ok(Outcome::Conflict(Conflict::Theirs(Some(theirs))));
        if ours == theirs || base == Some(theirs) {
            return Ok(Outcome::Clean(ours));
        } else if base == Some(ours) {
            return Ok(Outcome::Clean(theirs));
        } else if !is_file(ours) || !is_file(theirs) {
            return unmergeable;
        }
        let base = base.filter(|base| is_file(*base));
        let mode = match base {
            // Each bit that the task has changed is taken from it.
            Some(base) => ours.mode ^ ((base.mode ^ theirs.mode) & (ours.mode ^ theirs.mode)),
            None if (ours.mode ^ theirs.mode) & 0o100 == 0 => ours.mode,
            None => return unmergeable,
        };
        let base_id = base.map(|base| base.id);
        if ours.id == theirs.id || base_id == Some(theirs.id) {
            return Ok(Outcome::Clean(Entry::file(ours.id, mode)));
        } else if base_id == Some(ours.id) {
            return Ok(Outcome::Clean(Entry::file(theirs.id, mode)));
        }
        let base = base_id.map(|id| self.read(id)).transpose()?.unwrap_or_default();
        let mut texts = [base, self.read(ours.id)?, self.read(theirs.id)?];
        if texts.iter().any(|text| is_binary(text)) {
            return unmergeable;
        }
        let converts = self.ignores_line_endings(path)?;
        let has_crlf = converts && to_lf(&texts[1]) != texts[1];
        if converts {
            texts = texts.map(|text| to_lf(&text));
        }
        let (text, is_clean) = merge_texts(&texts)?;
        let merged =
            Entry::file(self.draft.put(&if has_crlf { to_crlf(&text) } else { text })?, mode);
        Ok(if is_clean {
            Outcome::Clean(merged)
        } else {
            Outcome::Conflict(Conflict::Marked(merged))
        })
    }
}

fn merge_texts(texts: &[Vec<u8>; 3]) -> Result<(Vec<u8>, bool)> {
    // libgit2 starts itself only when a repository or the like is opened.
    drop(git2::Config::new().in_git()?);
    let [base, ours, theirs] = texts.each_ref().map(|text| {
        let mut input = MergeFileInput::new();
        input.content(text);
        input
    });
    let mut options = MergeFileOptions::new();
    options.our_label(OUR_LABEL).their_label(THEIR_LABEL);
    let merged = git2::merge_file(&base, &ours, &theirs, Some(&mut options)).in_git()?;
    Ok((merged.content().into(), merged.is_automergeable()))
}
