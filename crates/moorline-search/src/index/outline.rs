//! The names in one file.

use std::{
    hash::{DefaultHasher, Hasher},
    path::Path,
};

use tree_sitter_tags::{TagsConfiguration, TagsContext};

use super::{Role, Symbol};
use crate::{Location, location::source_if_readable};

/// A longer line means a minified file, which is slow to index and of no use.
const MAX_LINE: usize = 10_000;

/// One occurrence. Its text stays on disk.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    name: u64,
    line: u32,
    offset: u16,
    /// The grammar's number for the kind of definition; None for a reference.
    kind: Option<u8>,
}

/// In the order of the file.
pub(super) struct Outline {
    grammar: &'static TagsConfiguration,
    marks: Box<[Mark]>,
}

impl Outline {
    /// None if the file is unreadable, too large or minified.
    pub(super) fn read(
        path: &Path,
        grammar: &'static TagsConfiguration,
        parser: &mut TagsContext,
    ) -> Option<Self> {
        let source = source_if_readable(path).filter(|s| s.lines().all(|l| l.len() <= MAX_LINE))?;
        let parsed = parser.generate_tags(grammar, source.as_bytes(), None);
        let (tags, _) =
            parsed.inspect_err(|error| tracing::debug!(?path, %error, "cannot parse")).ok()?;
        let marks = tags.map_while(Result::ok).filter_map(|tag| {
            Some(Mark {
                name: hash(source.get(tag.name_range)?),
                line: tag.span.start.row.try_into().ok()?,
                offset: tag.span.start.column.try_into().ok()?,
                kind: tag.syntax_type_id.try_into().ok().filter(|_| tag.is_definition),
            })
        });
        let mut marks: Vec<_> = marks.collect();
        marks.sort_by_key(|mark| (mark.line, mark.offset, mark.kind.is_none()));
        marks.dedup_by_key(|mark| (mark.line, mark.offset));
        Some(Self { grammar, marks: marks.into() })
    }

    pub(super) fn len(&self) -> usize {
        self.marks.len()
    }

    pub(super) fn select(&self, name: Option<u64>, role: Role) -> impl Iterator<Item = &Mark> {
        self.marks.iter().filter(move |mark| {
            name.is_none_or(|name| name == mark.name)
                && mark.kind.is_some() == (role == Role::Definition)
        })
    }

    pub(super) fn symbol(&self, mark: &Mark, path: &Path, lines: &[&str]) -> Symbol {
        let line = lines.get(mark.line as usize).unwrap_or(&"");
        Symbol {
            kind: mark.kind.map_or("reference", |kind| self.grammar.syntax_type_name(kind.into())),
            location: Location::new(path, mark.line, line, mark.offset.into()),
        }
    }
}

pub(super) fn hash(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    hasher.finish()
}
