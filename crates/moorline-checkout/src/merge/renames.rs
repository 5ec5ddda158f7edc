//! Finds the files that one side of a merge has moved.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use moorline_checkpoint::trees::{Entry, Id, Kind, RelPath};

use super::{Contents, Files, below};
use crate::{error::Result, git::is_submodule};

/// A moved file keeps at least this share of its content, in percent, as in git.
const MIN_SIMILARITY: usize = 50;
/// With more pairs to compare, only unchanged files count as moved, and the others give conflicts.
const MAX_PAIRS: usize = 1_000_000;
const MAX_PIECE: usize = 64;

/// How one side differs from the base.
pub(super) struct Side<'a> {
    pub(super) files: &'a Files,
    base: &'a Files,
    added: Vec<&'a RelPath>,
    /// From the old path to the new.
    moved: BTreeMap<RelPath, &'a RelPath>,
}

impl<'a> Side<'a> {
    pub(super) fn both(
        contents: &Contents<'_>,
        base: &'a Files,
        ours: &'a Files,
        theirs: &'a Files,
    ) -> Result<(Self, Self)> {
        let (mut ours, mut theirs) = (Self::new(base, ours), Self::new(base, theirs));
        ours.find_moved(contents, &theirs)?;
        theirs.find_moved(contents, &ours)?;
        Ok((ours, theirs))
    }

    fn new(base: &'a Files, files: &'a Files) -> Self {
        let added = files.keys().filter(|path| !base.contains_key(*path)).collect();
        Self { files, base, added, moved: BTreeMap::new() }
    }

    /// Where this side has a file of the base.
    pub(super) fn find(&self, path: &RelPath) -> Option<(&'a RelPath, Entry)> {
        let path = self.moved.get(path).map_or(path, |&moved| moved);
        self.files.get_key_value(path).map(|(path, entry)| (path, *entry))
    }

    /// The nearest folder above `path` that the base has and this side has not.
    fn vacated_above(&self, path: &RelPath) -> Option<RelPath> {
        let folder =
            path.ancestors().filter(|folder| below(self.base, folder).next().is_some()).last()?;
        below(self.files, &folder).next().is_none().then_some(folder)
    }

    /// The files that this side has added to folders which `other` has moved away.
    pub(super) fn added_where_moved(&self, other: &Self) -> Vec<&'a RelPath> {
        let is_moved = |folder: RelPath| below(&other.moved, &folder).next().is_some();
        self.added
            .iter()
            .copied()
            .filter(|path| other.vacated_above(path).is_some_and(is_moved))
            .collect()
    }

    fn find_moved(&mut self, contents: &Contents<'_>, other: &Self) -> Result<()> {
        // Git never follows an empty file.
        let can_move = |entry: &Entry| entry.id != Id::of(b"") && !is_submodule(*entry);
        let gone = self
            .base
            .iter()
            .filter(|(path, entry)| !self.files.contains_key(*path) && can_move(entry));
        let mut arrived = HashMap::<_, Vec<_>>::new();
        for &path in &self.added {
            arrived
                .entry((self.files[path].id, self.files[path].kind == Kind::Link))
                .or_default()
                .push(path);
        }
        let mut changed = Vec::new();
        for (path, entry) in gone {
            let same = arrived.entry((entry.id, entry.kind == Kind::Link)).or_default();
            let namesake =
                same.iter().position(|new| new.as_path().file_name() == path.as_path().file_name());
            if same.is_empty() {
                changed.push(path);
            } else {
                self.moved.insert(path.clone(), same.remove(namesake.unwrap_or(0)));
            }
        }

        // Comparing is slow, and matters only for what the other side has touched.
        let vacated: BTreeSet<_> =
            other.added.iter().filter_map(|path| self.vacated_above(path)).collect();
        changed.retain(|path| {
            self.base[*path].kind == Kind::File
                && (other.files.get(*path) != self.base.get(*path)
                    || path.ancestors().any(|folder| vacated.contains(&folder)))
        });
        let mut new: Vec<_> = arrived.into_values().flatten().collect();
        new.retain(|path| self.files[*path].kind == Kind::File && can_move(&self.files[*path]));
        if !changed.is_empty() && changed.len() * new.len() <= MAX_PAIRS {
            self.pair_similar(contents, &changed, &new)?;
        }
        Ok(())
    }

    fn pair_similar(
        &mut self,
        contents: &Contents<'_>,
        gone: &[&RelPath],
        new: &[&'a RelPath],
    ) -> Result<()> {
        let pieces = |entry: &Entry| contents.read(entry.id).map(|bytes| Pieces::of(&bytes));
        let olds = gone.iter().map(|path| pieces(&self.base[*path])).collect::<Result<Vec<_>>>()?;
        let mut pairs = Vec::new();
        for &to in new {
            let new = pieces(&self.files[to])?;
            let scores = gone
                .iter()
                .zip(&olds)
                .map(|(from, old)| (Reverse(old.similarity(&new)), *from, to));
            pairs.extend(scores.filter(|(Reverse(score), ..)| *score >= MIN_SIMILARITY));
        }
        pairs.sort();
        let mut taken = BTreeSet::new();
        for (_, from, to) in pairs {
            if !self.moved.contains_key(from) && taken.insert(to) {
                self.moved.insert(from.clone(), to);
            }
        }
        Ok(())
    }
}

/// A file as its lines, in any order: how many bytes each distinct one takes up.
struct Pieces {
    bytes: HashMap<u64, usize>,
    size: usize,
}

impl Pieces {
    fn of(content: &[u8]) -> Self {
        let (mut bytes, hasher) = (HashMap::new(), BuildHasherDefault::<DefaultHasher>::default());
        let lines = content.split_inclusive(|&byte| byte == b'\n');
        for piece in lines.flat_map(|line| line.chunks(MAX_PIECE)) {
            *bytes.entry(hasher.hash_one(piece.trim_ascii_end())).or_default() += piece.len();
        }
        Self { bytes, size: content.len() }
    }

    /// In percent of the larger.
    fn similarity(&self, other: &Self) -> usize {
        let shared =
            |(piece, bytes): (&u64, &usize)| other.bytes.get(piece).map_or(0, |it| *it.min(bytes));
        self.bytes.iter().map(shared).sum::<usize>() * 100 / self.size.max(other.size).max(1)
    }
}
