//! The code index: where names are defined and used, kept up to date as files change.

mod languages;
mod outline;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
    thread,
};

use parking_lot::Mutex;
use tree_sitter_tags::TagsContext;

use self::outline::Outline;
use crate::{
    Cancel, Location, Scope, SearchError,
    location::source_if_readable,
    tracker::{Change, Tracker},
};

/// The most occurrences that are indexed, at 16 bytes each.
const MAX_NAME_USES: usize = 16 << 20;
const MAX_THREADS: usize = 8;

/// Where names are defined and used, by syntax alone: two things with one name are not told apart.
///
/// It is empty until the first [`refresh`](Self::refresh). Hidden, ignored and minified files are
/// left out, and so are those over 2 MiB.
pub struct CodeIndex {
    scope: Scope,
    tracker: Tracker,
    /// Changed, and not parsed since. A cancelled refresh leaves its work here.
    stale: BTreeSet<PathBuf>,
    /// None for a file that was passed over.
    files: BTreeMap<PathBuf, Option<Outline>>,
    name_uses: usize,
    is_listed: bool,
}

/// What a name does where it stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is defined there.
    Definition,
    /// It stands anywhere else in code. Comments and strings do not count.
    Reference,
}

/// One occurrence of a name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Symbol {
    /// Such as `function`, `method`, `class` or `reference`.
    pub kind: &'static str,
    /// Where the name starts.
    pub location: Location,
}

/// The answer to a look-up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occurrences {
    /// By path, then position.
    pub symbols: Vec<Symbol>,
    /// How many there are, with those over the limit.
    pub total: usize,
    /// Source files that were passed over: unreadable, minified, or beyond a limit on size.
    pub skipped: usize,
    /// Whether the tree has more than the 200,000 source files that are indexed.
    pub truncated: bool,
}

/// What happened in the tree between two refreshes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexChanges {
    /// Source files that were made, changed or removed, from the root.
    pub files: Vec<PathBuf>,
    /// Whether git's HEAD moved.
    pub head_moved: bool,
}

impl CodeIndex {
    /// Reads nothing yet.
    pub fn new(scope: Scope) -> Self {
        let tracker = Tracker::new(scope.clone(), languages::extensions());
        let (stale, files) = Default::default();
        Self { scope, tracker, stale, files, name_uses: 0, is_listed: false }
    }

    /// Takes in the file and HEAD events since the last refresh, and parses the files that changed.
    /// Blocks. The first one parses everything, starts to watch the tree and reports no change.
    ///
    /// # Errors
    /// [`SearchError::Cancelled`], after which the next refresh goes on with the work, and [`SearchError::Grammar`] if
    /// a language's grammar does not load.
    pub fn refresh(&mut self, cancel: &Cancel) -> Result<IndexChanges, SearchError> {
        let changes = self.tracker.changes(cancel)?;
        let mut report = IndexChanges { files: Vec::new(), head_moved: changes.head_moved };
        for (path, change) in changes.files {
            self.name_uses -= self.files.remove(&path).flatten().map_or(0, |old| old.len());
            if self.is_listed {
                report.files.push(self.scope.relative(&path).into());
            }
            match change {
                Change::Deleted => self.stale.remove(&path),
                Change::Created | Change::Modified => self.stale.insert(path),
            };
        }
        self.is_listed = true;
        self.parse_stale(cancel)?;
        Ok(report)
    }

    fn parse_stale(&mut self, cancel: &Cancel) -> Result<(), SearchError> {
        if self.stale.is_empty() {
            return Ok(());
        }
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = cores.min(MAX_THREADS).min(self.stale.len());
        let index = Mutex::new(self);
        let work = || {
            let mut parser = TagsContext::new();
            loop {
                cancel.check()?;
                let Some(path) = index.lock().stale.pop_first() else { return Ok(()) };
                let has_room = index.lock().name_uses < MAX_NAME_USES;
                let grammar = languages::grammar(&path)?.filter(|_| has_room);
                let outline =
                    grammar.and_then(|grammar| Outline::read(&path, grammar, &mut parser));
                let mut index = index.lock();
                index.name_uses += outline.as_ref().map_or(0, Outline::len);
                index.files.insert(path, outline);
            }
        };
        thread::scope(|pool| {
            // A thread that cannot start leaves its share to the others.
            let helpers: Vec<_> = (1..threads)
                .flat_map(|_| {
                    let span = tracing::Span::current();
                    thread::Builder::new()
                        .spawn_scoped(pool, move || span.in_scope(work))
                        .inspect_err(|error| tracing::debug!(%error, "cannot start a thread"))
                })
                .collect();
            let own = work();
            let others = helpers.into_iter().flat_map(|helper| helper.join()).collect();
            own.and(others)
        })
    }

    /// Up to `limit` occurrences of `name`, or of any name, in the file or folder `under`. That
    /// starts at the root, so an empty one is the whole tree.
    pub fn lookup(
        &self,
        name: Option<&str>,
        role: Role,
        under: &Path,
        limit: usize,
    ) -> Occurrences {
        self.lookup_where(name, role, under, limit, |_| true)
    }

    /// As [`lookup`](Self::lookup), but a file is neither listed nor counted unless `may_tell` holds for its path from the
    /// root. It is asked only where there is something to tell, so it may be slow.
    pub fn lookup_where(
        &self,
        name: Option<&str>,
        role: Role,
        under: &Path,
        limit: usize,
        may_tell: impl Fn(&Path) -> bool,
    ) -> Occurrences {
        let (name, under) = (name.map(outline::hash), self.scope.root().join(under));
        let mut found =
            Occurrences { truncated: self.tracker.is_truncated(), ..Default::default() };
        let files = self.files.range(under.clone()..);
        for (path, outline) in files.take_while(|(path, _)| path.starts_with(&under)) {
            let Some(outline) = outline else {
                found.skipped += usize::from(may_tell(self.scope.relative(path)));
                continue;
            };
            let (count, room) = (outline.select(name, role).count(), limit - found.symbols.len());
            if count == 0 || !may_tell(self.scope.relative(path)) {
                continue;
            }
            found.total += count;
            if room > 0 {
                let source = source_if_readable(path).unwrap_or_default();
                let (path, lines) = (self.scope.relative(path), Vec::from_iter(source.lines()));
                let name_uses = outline.select(name, role).take(room);
                found
                    .symbols
                    .extend(name_uses.map(|name_use| outline.symbol(name_use, path, &lines)));
            }
        }
        found
    }
}

impl fmt::Debug for CodeIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeIndex").field("root", &self.scope.root()).finish_non_exhaustive()
    }
}
