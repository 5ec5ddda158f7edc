//! Searches the text of files for a regular expression, with ripgrep's libraries.

use std::{
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};
use ignore::{
    WalkState,
    overrides::{Override, OverrideBuilder},
};
use parking_lot::Mutex;

use crate::{
    Cancel, Scope, SearchError,
    scope::{self, Visibility},
};

const BATCH_LINES: usize = 256;
const SHOWN_BYTES: usize = 400;
/// For each thread. A file with a longer line counts as unreadable.
const HEAP_LIMIT: usize = 64 << 20;

/// A search for lines that match a regular expression. Binary files are passed over.
#[derive(Clone, Debug)]
#[must_use]
pub struct ContentSearch {
    pattern: String,
    literal: bool,
    ignore_case: bool,
    globs: Vec<String>,
    visibility: Visibility,
    context: usize,
    limit: u64,
    limit_per_file: u64,
}

/// Up to 256 lines of one file, in order. Files come in no particular order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContentBatch {
    /// The file, from the root.
    pub path: PathBuf,
    /// The lines.
    pub lines: Vec<Line>,
}

/// A matching line, or one near it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Line {
    /// Counts from 1.
    pub number: u64,
    /// Without its end. A long line is cut to 400 bytes around the match, and `…` marks the cuts.
    pub text: String,
    /// False for a line of context.
    pub is_match: bool,
}

/// What a whole search came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Matching lines that were delivered.
    pub lines: u64,
    /// The files that those lie in.
    pub files: u64,
    /// Files that were opened.
    pub searched: u64,
    /// Files and folders that could not be read.
    pub unreadable: u64,
    /// Whether more lines match than the [limit](ContentSearch::limit).
    pub truncated: bool,
}

impl ContentSearch {
    /// A case-sensitive search, with no limit, of the files that are neither hidden nor ignored.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self {
            pattern: pattern.into(),
            literal: false,
            ignore_case: false,
            globs: Vec::new(),
            visibility: Visibility::default(),
            context: 0,
            limit: u64::MAX,
            limit_per_file: u64::MAX,
        }
    }

    /// Whether the pattern is plain text.
    pub fn literal(mut self, on: bool) -> Self {
        self.literal = on;
        self
    }

    /// Whether capitals match small letters.
    pub fn ignore_case(mut self, on: bool) -> Self {
        self.ignore_case = on;
        self
    }

    /// Keeps to files that match one of the globs, which start at the root. One that begins with `!`
    /// leaves files out.
    pub fn glob(mut self, glob: impl Into<String>) -> Self {
        self.globs.push(glob.into());
        self
    }

    /// Whether names that start with a dot are searched.
    pub fn hidden(mut self, on: bool) -> Self {
        self.visibility.hidden = on;
        self
    }

    /// Whether `.gitignore` and `.ignore` files are obeyed. They are by default.
    pub fn gitignore(mut self, on: bool) -> Self {
        self.visibility.ignored = !on;
        self
    }

    /// How many lines to give before and after each match.
    pub fn context(mut self, lines: usize) -> Self {
        self.context = lines;
        self
    }

    /// Stops after this many matching lines.
    pub fn limit(mut self, lines: u64) -> Self {
        self.limit = lines;
        self
    }

    /// Goes on to the next file after this many matching lines.
    pub fn limit_per_file(mut self, lines: u64) -> Self {
        self.limit_per_file = lines;
        self
    }

    /// Searches on every core, and blocks until done. `sink` gets each batch as it is found.
    ///
    /// # Errors
    /// [`SearchError::Pattern`] if the pattern or a glob is malformed, and [`SearchError::Cancelled`]. A file that
    /// cannot be read is only counted in the totals.
    pub fn run(
        &self,
        scope: &Scope,
        cancel: &Cancel,
        sink: impl FnMut(ContentBatch) + Send,
    ) -> Result<Totals, SearchError> {
        self.run_where(scope, cancel, |_| true, sink)
    }

    /// As [`run`](Self::run), but neither the batches nor the totals tell what is in a file unless `may_tell` holds for
    /// its path from the root. It is asked only where there is something to tell, so it may be slow.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn run_where(
        &self,
        scope: &Scope,
        cancel: &Cancel,
        may_tell: impl Fn(&Path) -> bool + Sync,
        sink: impl FnMut(ContentBatch) + Send,
    ) -> Result<Totals, SearchError> {
        let may_tell = &may_tell;
        let matcher = self.matcher()?;
        let globs = self.globs(scope.root()).map_err(|e| SearchError::Pattern(e.to_string()))?;
        // The globs are a filter and not the walk's overrides, which would also bring back ignored files.
        let walk = scope.walk(self.visibility, move |entry| {
            !globs.matched(entry.path(), scope::is_folder(entry)).is_ignore()
        });
        let sink = Mutex::new(sink);
        let deliver = |batch| sink.lock()(batch);
        let run = &SearchRun {
            search: self,
            cancel,
            may_tell,
            deliver: &deliver,
            counts: Counts::default(),
        };
        let span = &tracing::Span::current();
        walk.build_parallel().run(|| {
            let (matcher, mut searcher) = (matcher.clone(), self.searcher());
            Box::new(move |entry| {
                let is_readable = match entry {
                    Ok(entry) if scope::is_file(&entry) => {
                        let path = entry.path();
                        let searched = run.file(scope, path, &matcher, &mut searcher);
                        if let Err(error) = &searched {
                            tracing::debug!(parent: span, ?path, %error, "cannot search");
                        }
                        searched.is_ok() || !may_tell(scope.relative(path))
                    }
                    Ok(_) => true,
                    Err(error) => {
                        tracing::debug!(parent: span, %error, "cannot walk");
                        false
                    }
                };
                if !is_readable {
                    run.counts.unreadable.fetch_add(1, Relaxed);
                }
                if run.is_over() { WalkState::Quit } else { WalkState::Continue }
            })
        });
        cancel.check()?;
        let Counts { lines, files, searched, unreadable, truncated } = &run.counts;
        Ok(Totals {
            lines: lines.load(Relaxed).min(self.limit),
            files: files.load(Relaxed),
            searched: searched.load(Relaxed),
            unreadable: unreadable.load(Relaxed),
            truncated: truncated.load(Relaxed),
        })
    }

    fn matcher(&self) -> Result<RegexMatcher, SearchError> {
        RegexMatcherBuilder::new()
            .fixed_strings(self.literal)
            .case_insensitive(self.ignore_case)
            .multi_line(true)
            // So that `$` also matches before a carriage return.
            .crlf(true)
            .line_terminator(Some(b'\n'))
            .build(&self.pattern)
            .map_err(|error| SearchError::Pattern(error.to_string()))
    }

    fn globs(&self, root: &Path) -> Result<Override, ignore::Error> {
        let mut globs = OverrideBuilder::new(root);
        for glob in &self.globs {
            globs.add(glob)?;
        }
        globs.build()
    }

    fn searcher(&self) -> Searcher {
        SearcherBuilder::new()
            .binary_detection(BinaryDetection::quit(0))
            .heap_limit(Some(HEAP_LIMIT))
            .before_context(self.context)
            .after_context(self.context)
            .build()
    }
}

#[derive(Default)]
struct Counts {
    lines: AtomicU64,
    files: AtomicU64,
    searched: AtomicU64,
    unreadable: AtomicU64,
    truncated: AtomicBool,
}

/// What the threads of one search share.
struct SearchRun<'a> {
    search: &'a ContentSearch,
    cancel: &'a Cancel,
    may_tell: &'a (dyn Fn(&Path) -> bool + Sync),
    deliver: &'a (dyn Fn(ContentBatch) + Sync),
    counts: Counts,
}

impl SearchRun<'_> {
    fn is_over(&self) -> bool {
        self.cancel.is_cancelled() || self.counts.truncated.load(Relaxed)
    }

    fn file(
        &self,
        scope: &Scope,
        path: &Path,
        matcher: &RegexMatcher,
        searcher: &mut Searcher,
    ) -> io::Result<()> {
        let file = Interruptible { file: scope::open(path)?, cancel: self.cancel };
        self.counts.searched.fetch_add(1, Relaxed);
        let mut sink = FileSink { run: self, scope, path, matcher, lines: Vec::new(), matches: 0 };
        let searched = searcher.search_reader(matcher, file, &mut sink);
        if sink.matches > 0 {
            self.counts.files.fetch_add(1, Relaxed);
            sink.flush();
        }
        searched
    }
}

/// Lets a cancellation stop a huge file in which nothing matches.
struct Interruptible<'a> {
    file: std::fs::File,
    cancel: &'a Cancel,
}

impl io::Read for Interruptible<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.cancel.check().map_err(io::Error::other)?;
        self.file.read(buffer)
    }
}

struct FileSink<'a> {
    run: &'a SearchRun<'a>,
    scope: &'a Scope,
    path: &'a Path,
    matcher: &'a RegexMatcher,
    lines: Vec<Line>,
    matches: u64,
}

impl FileSink<'_> {
    fn push(&mut self, number: Option<u64>, bytes: &[u8], is_match: bool) {
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
        let found = || self.matcher.find(bytes).ok().flatten().map_or(0, |found| found.start());
        self.lines.push(Line {
            number: number.unwrap_or(0),
            text: excerpt(bytes, found),
            is_match,
        });
        // Before the first match it is not known whether the file may be told of.
        if self.matches > 0 && self.lines.len() >= BATCH_LINES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        while !self.lines.is_empty() {
            let path = self.scope.relative(self.path).into();
            let lines = self.lines.drain(..self.lines.len().min(BATCH_LINES)).collect();
            (self.run.deliver)(ContentBatch { path, lines });
        }
    }
}

impl Sink for FileSink<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        let SearchRun { search, counts, cancel, .. } = self.run;
        if self.matches == 0 && !(self.run.may_tell)(self.scope.relative(self.path)) {
            return Ok(false);
        }
        if counts.lines.fetch_add(1, Relaxed) >= search.limit {
            counts.truncated.store(true, Relaxed);
            return Ok(false);
        }
        self.matches += 1;
        self.push(found.line_number(), found.bytes(), true);
        Ok(self.matches < search.limit_per_file && !cancel.is_cancelled())
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        self.push(line.line_number(), line.bytes(), false);
        Ok(true)
    }
}

/// A line as text, cut around the offset that `focus` gives if it is long.
pub(crate) fn excerpt(line: &[u8], focus: impl FnOnce() -> usize) -> String {
    if line.len() <= SHOWN_BYTES {
        return String::from_utf8_lossy(line).into_owned();
    }
    let start = focus().saturating_sub(SHOWN_BYTES / 4).min(line.len() - SHOWN_BYTES);
    let end = start + SHOWN_BYTES;
    let text = String::from_utf8_lossy(&line[start..end]);
    let mark = |is_cut| if is_cut { "…" } else { "" };
    let whole_characters = text.trim_matches(char::REPLACEMENT_CHARACTER);
    format!("{}{whole_characters}{}", mark(start > 0), mark(end < line.len()))
}
