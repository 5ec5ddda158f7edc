//! Finds paths by fuzzy name.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    path::{Path, PathBuf},
};

use nucleo_matcher::{
    Config, Matcher, Utf32Str,
    pattern::{CaseMatching, Normalization, Pattern},
};

use crate::{
    Cancel, Scope, SearchError,
    scope::{self, Visibility},
};

const MAX_PATHS: usize = 1_000_000;
const MAX_QUERY_CHARACTERS: usize = 512;
/// How many paths one step lists and ranks.
const STEP: usize = 4096;

/// Which paths a fuzzy search offers.
#[derive(Clone, Debug)]
#[must_use]
pub struct FindOptions {
    folders_only: bool,
    visibility: Visibility,
    limit: usize,
}

impl Default for FindOptions {
    fn default() -> Self {
        Self { folders_only: false, visibility: Visibility::default(), limit: 50 }
    }
}

impl FindOptions {
    /// The best 50 of the files and folders that are neither hidden nor ignored.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether files are left out.
    pub fn folders_only(mut self, on: bool) -> Self {
        self.folders_only = on;
        self
    }

    /// Whether names that start with a dot are offered.
    pub fn hidden(mut self, on: bool) -> Self {
        self.visibility.hidden = on;
        self
    }

    /// Whether `.gitignore` and `.ignore` files are obeyed. They are by default.
    pub fn gitignore(mut self, on: bool) -> Self {
        self.visibility.ignored = !on;
        self
    }

    /// How many of the best matches to give.
    pub fn limit(mut self, matches: usize) -> Self {
        self.limit = matches;
        self
    }
}

/// A path that fits a query.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileMatch {
    /// From the root.
    pub path: PathBuf,
    /// Whether it is a folder. A link to one is not.
    pub is_folder: bool,
    /// Higher is better.
    pub score: u32,
    /// Which graphemes of the path matched, for highlighting.
    pub positions: Vec<u32>,
}

/// The best matches for a query.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// Best first; among equals, the shorter path.
    pub matches: Vec<FileMatch>,
    /// How many paths match, with those over the limit.
    pub total: usize,
    /// Whether the listing stopped at a million paths.
    pub truncated: bool,
}

/// Finds paths by fuzzy name, and blocks until done.
///
/// Each word of the query must match, in any case. As in fzf, `'word` is exact, `^word` a prefix,
/// `word$` a suffix and `!word` must be absent. An empty query matches everything.
///
/// # Errors
/// [`SearchError::Cancelled`] if `cancel` is raised first.
pub fn find(
    scope: &Scope,
    query: &str,
    options: &FindOptions,
    cancel: &Cancel,
) -> Result<Found, SearchError> {
    let mut ranker = PathRanker::new(scope.clone(), options.clone());
    ranker.set_query(query);
    while !ranker.is_done() {
        cancel.check()?;
        ranker.step();
    }
    Ok(ranker.found())
}

/// Ordered best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    score: Reverse<u32>,
    length: usize,
    path: Box<Path>,
    is_folder: bool,
}

/// Lists a tree once and ranks it for one query after another, a short step at a time.
pub(crate) struct PathRanker {
    scope: Scope,
    options: FindOptions,
    walk: Option<ignore::Walk>,
    paths: Vec<(Box<Path>, bool)>,
    matcher: Matcher,
    pattern: Pattern,
    /// How many of `paths` the present query has seen.
    ranked: usize,
    total: usize,
    best: BinaryHeap<Rank>,
}

impl PathRanker {
    pub(crate) fn new(scope: Scope, options: FindOptions) -> Self {
        let folders_only = options.folders_only;
        let wanted = move |entry: &_| !folders_only || scope::is_folder(entry);
        Self {
            walk: Some(scope.walk(options.visibility, wanted).build()),
            scope,
            options,
            paths: Vec::new(),
            matcher: Matcher::new(Config::DEFAULT.match_paths()),
            pattern: Pattern::default(),
            ranked: 0,
            total: 0,
            best: BinaryHeap::new(),
        }
    }

    pub(crate) fn set_query(&mut self, query: &str) {
        let query: String = query.chars().take(MAX_QUERY_CHARACTERS).collect();
        self.pattern.reparse(&query, CaseMatching::Ignore, Normalization::Smart);
        (self.ranked, self.total) = (0, 0);
        self.best.clear();
    }

    pub(crate) fn is_done(&self) -> bool {
        self.walk.is_none() && self.ranked == self.paths.len()
    }

    pub(crate) fn step(&mut self) {
        if self.ranked == self.paths.len() {
            self.list_more();
        }
        let mut buffer = Vec::new();
        for (path, is_folder) in self.paths[self.ranked..].iter().take(STEP) {
            self.ranked += 1;
            let mut score = |text: &std::ffi::OsStr| {
                let text = text.to_string_lossy();
                self.pattern.score(Utf32Str::new(&text, &mut buffer), &mut self.matcher)
            };
            let Some(whole) = score(path.as_os_str()) else { continue };
            // A match in the name itself beats one spread over the folders above it.
            let score = Reverse(whole + path.file_name().and_then(score).unwrap_or(0));
            self.total += 1;
            let is_full = self.best.len() >= self.options.limit;
            if !is_full || self.best.peek().is_some_and(|worst| score <= worst.score) {
                let length = path.as_os_str().len();
                self.best.push(Rank { score, length, path: path.clone(), is_folder: *is_folder });
                if is_full {
                    self.best.pop();
                }
            }
        }
    }

    fn list_more(&mut self) {
        for _ in 0..STEP {
            let next = match &mut self.walk {
                Some(walk) if self.paths.len() < MAX_PATHS => walk.next(),
                _ => None,
            };
            match next {
                Some(Ok(entry)) if entry.depth() > 0 || !scope::is_folder(&entry) => {
                    let path = self.scope.relative(entry.path());
                    self.paths.push((path.into(), scope::is_folder(&entry)));
                }
                Some(_) => {}
                None => {
                    self.walk = None;
                    return;
                }
            }
        }
    }

    pub(crate) fn found(&mut self) -> Found {
        let mut best: Vec<_> = self.best.iter().collect();
        best.sort();
        let mut buffer = Vec::new();
        let matches = best.into_iter().map(|Rank { score, path, is_folder, .. }| {
            let (text, mut positions) = (path.to_string_lossy(), Vec::new());
            let text = Utf32Str::new(&text, &mut buffer);
            self.pattern.indices(text, &mut self.matcher, &mut positions);
            positions.sort_unstable();
            positions.dedup();
            FileMatch { path: path.to_path_buf(), is_folder: *is_folder, score: score.0, positions }
        });
        let truncated = self.paths.len() >= MAX_PATHS;
        Found { matches: matches.collect(), total: self.total, truncated }
    }
}
