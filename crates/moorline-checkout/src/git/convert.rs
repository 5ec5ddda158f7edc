//! Converts a file between its form in a working tree and the form that git stores.

use git2::{AttrCheckFlags, AttrValue, ErrorClass, Index};
use moorline_checkpoint::trees::{Draft, Entry, Kind, RelPath};

use super::{Repo, is_submodule};
use crate::{
    error::{InGit, Result, refused},
    merge::{Contents, is_binary},
};

pub(crate) fn to_lf(text: &[u8]) -> Vec<u8> {
    let mut converted = Vec::with_capacity(text.len());
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        match line.strip_suffix(b"\r\n") {
            Some(line) => converted.extend([line, b"\n"].concat()),
            None => converted.extend(line),
        }
    }
    converted
}

pub(crate) fn to_crlf(text: &[u8]) -> Vec<u8> {
    to_lf(text).split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..])
}

/// When git converts a file's line endings.
#[derive(Clone, Copy, PartialEq)]
enum LineEndingRule {
    Never,
    /// Unless it is binary, or is stored with CRLF already.
    Auto,
    Always,
}

impl Repo {
    fn attribute(&self, path: &RelPath, name: &str) -> Result<AttrValue<'_>> {
        let get = || self.git.get_attr_bytes(path.as_path(), name, AttrCheckFlags::FILE_THEN_INDEX);
        let value = get().or_else(|error| match error.class() {
            // libgit2 cannot read a sparse or split index. Only files that are not checked out go without it.
            ErrorClass::Index => self.git.set_index(&mut Index::new()?).and_then(|()| get()),
            _ => Err(error),
        });
        Ok(AttrValue::from_bytes(value.in_git()?))
    }

    fn text(&self, path: &RelPath) -> Result<LineEndingRule> {
        let is_automatic = self.settings.flag("core.autocrlf") == Some(true)
            || self.settings.get("core.autocrlf") == Some("input");
        Ok(match (self.attribute(path, "text")?, self.attribute(path, "eol")?) {
            (AttrValue::False, _) => LineEndingRule::Never,
            (AttrValue::String("auto"), _) => LineEndingRule::Auto,
            (AttrValue::True, _) | (_, AttrValue::String("lf" | "crlf")) => LineEndingRule::Always,
            _ if is_automatic => LineEndingRule::Auto,
            _ => LineEndingRule::Never,
        })
    }

    /// Whether git takes CRLF and LF for the same in this file.
    pub(crate) fn converts_line_endings(&self, path: &RelPath) -> Result<bool> {
        Ok(self.text(path)? != LineEndingRule::Never)
    }

    /// The attribute that has git convert this file in a way that only git can.
    pub(crate) fn filter_of(&self, path: &RelPath) -> Result<Option<String>> {
        for name in ["filter", "working-tree-encoding", "ident"] {
            match self.attribute(path, name)? {
                AttrValue::String(value) => return Ok(Some(format!("{name}={value}"))),
                AttrValue::True => return Ok(Some(name.into())),
                _ => {}
            }
        }
        Ok(None)
    }

    /// What `git add` would make of a file, where git has `stored` so far.
    pub(crate) fn to_stored_form(
        &self,
        contents: &Contents<'_>,
        path: &RelPath,
        file: Entry,
        stored: Option<Entry>,
    ) -> Result<Entry> {
        if let Some(attribute) = self.filter_of(path)? {
            return refused(format_args!(
                "{} has the attribute `{attribute}`, which only git can apply; land without --branch, and commit it with git",
                path.as_path().display()
            ));
        }
        if file.kind != Kind::File {
            return Ok(file);
        }
        let stored = stored.filter(|stored| stored.kind == Kind::File && !is_submodule(*stored));
        let mode = match self.settings.flag("core.filemode") {
            Some(false) => stored.map_or(0o644, |stored| stored.mode),
            _ if file.mode & 0o100 != 0 => 0o755,
            _ => 0o644,
        };
        let text = self.text(path)?;
        if text == LineEndingRule::Never {
            return Ok(Entry::file(file.id, mode));
        }
        let (bytes, stored) =
            (contents.read(file.id)?, stored.map(|it| contents.read(it.id)).transpose()?);
        let stays = text == LineEndingRule::Auto
            && (is_binary(&bytes) || stored.is_some_and(|stored| to_lf(&stored) != stored));
        Ok(Entry::file(if stays { file.id } else { contents.draft.put(&to_lf(&bytes))? }, mode))
    }

    /// What `git checkout` would make of a file or link, but for filters.
    pub(crate) fn to_working_form(
        &self,
        draft: &Draft<'_>,
        path: &RelPath,
        stored: Entry,
    ) -> Result<Entry> {
        let mut bytes = Contents { draft, repo: Some(self) }.read(stored.id)?;
        if stored.kind == Kind::Link {
            return Ok(Entry::link(draft.put(&bytes)?));
        }
        let wants_crlf = match (self.attribute(path, "eol")?, self.settings.get("core.autocrlf")) {
            (AttrValue::String(eol), _) => eol == "crlf",
            (_, Some("input")) => false,
            _ => {
                self.settings.flag("core.autocrlf") == Some(true)
                    || self.settings.get("core.eol") == Some("crlf")
            }
        };
        let converts = match self.text(path)? {
            LineEndingRule::Auto => !is_binary(&bytes) && !bytes.contains(&b'\r'),
            text => text == LineEndingRule::Always,
        };
        if wants_crlf && converts {
            bytes = to_crlf(&bytes);
        }
        Ok(Entry::file(draft.put(&bytes)?, stored.mode))
    }
}
