//! Parses one file into the names that occur in it.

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
pub(super) struct NameUse {
    name: u64,
    line: u32,
    offset: u16,
    /// The grammar's number for the kind of definition; None for a reference.
    kind: Option<u8>,
}

/// The names in one file, in order.
pub(super) struct Outline {
    grammar: &'static TagsConfiguration,
    name_uses: Box<[NameUse]>,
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
        let name_uses = tags.map_while(Result::ok).filter_map(|tag| {
            Some(NameUse {
                name: hash(source.get(tag.name_range)?),
                line: tag.span.start.row.try_into().ok()?,
                offset: tag.span.start.column.try_into().ok()?,
                kind: tag.syntax_type_id.try_into().ok().filter(|_| tag.is_definition),
            })
        });
        let mut name_uses: Vec<_> = name_uses.collect();
        name_uses.sort_by_key(|name_use| (name_use.line, name_use.offset, name_use.kind.is_none()));
        name_uses.dedup_by_key(|name_use| (name_use.line, name_use.offset));
        Some(Self { grammar, name_uses: name_uses.into() })
    }

    pub(super) fn len(&self) -> usize {
        self.name_uses.len()
    }

    pub(super) fn select(&self, name: Option<u64>, role: Role) -> impl Iterator<Item = &NameUse> {
        self.name_uses.iter().filter(move |name_use| {
            name.is_none_or(|name| name == name_use.name)
                && name_use.kind.is_some() == (role == Role::Definition)
        })
    }

    pub(super) fn symbol(&self, name_use: &NameUse, path: &Path, lines: &[&str]) -> Symbol {
        let line = lines.get(name_use.line as usize).unwrap_or(&"");
        Symbol {
            kind: name_use
                .kind
                .map_or("reference", |kind| self.grammar.syntax_type_name(kind.into())),
            location: Location::new(path, name_use.line, line, name_use.offset.into()),
        }
    }
}

pub(super) fn hash(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    hasher.finish()
}
