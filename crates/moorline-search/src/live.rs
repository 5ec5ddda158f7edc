//! Fuzzy searches that stay open while someone types.

use std::{
    collections::HashMap,
    fmt,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::{FindOptions, Found, Scope, SearchError, fuzzy::PathRanker};

const MAX_OPEN: usize = 64;
/// How often a query that is still being answered gives what it has so far.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

/// Names an open search. It is never given out twice by one [`FileSearches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SearchId(u64);

impl fmt::Display for SearchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Whom a search is for, so that a sink can route its batches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SearchOwner {
    /// The session.
    pub session: String,
    /// Which of that session's clients, such as a window.
    pub client: String,
}

impl SearchOwner {
    /// Both names are the caller's own, and are only passed on.
    pub fn new(session: impl Into<String>, client: impl Into<String>) -> Self {
        Self { session: session.into(), client: client.into() }
    }
}

/// The best matches so far. Each batch replaces the one before.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileBatch {
    /// Whom it is for.
    pub owner: SearchOwner,
    /// The search.
    pub search: SearchId,
    /// Which query it answers, as [`FileSearches::set_query`] returned.
    pub generation: u64,
    /// The matches.
    pub found: Found,
    /// Whether this is the query's last batch.
    pub done: bool,
}

type BatchSink = Arc<dyn Fn(&FileBatch) + Send + Sync>;

/// Up to 64 live searches. Each has a thread, and lists its tree once however often its query
/// changes. Dropping this closes them all.
pub struct FileSearches {
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    open: HashMap<SearchId, Search>,
    last_id: u64,
    sink: Option<BatchSink>,
    idle_limit: Duration,
}

struct Search {
    owner: SearchOwner,
    query: String,
    /// Zero until the first query.
    generation: u64,
    latest: Option<FileBatch>,
    last_used: Instant,
}

impl Default for FileSearches {
    fn default() -> Self {
        let idle_limit = Duration::from_secs(300);
        let state = State { open: HashMap::new(), last_id: 0, sink: None, idle_limit };
        Self { shared: Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() }) }
    }
}

impl FileSearches {
    /// No searches and no sink.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends every batch to `sink` as well, on its search's thread. A batch can cross with a newer
    /// query on its way, so compare generations.
    pub fn set_sink(&self, sink: impl Fn(&FileBatch) + Send + Sync + 'static) {
        self.shared.state.lock().sink = Some(Arc::new(sink));
    }

    /// How long a search may go without a query or a poll before it closes. Five minutes at first.
    pub fn set_idle_limit(&self, limit: Duration) {
        self.shared.state.lock().idle_limit = limit;
        self.shared.changed.notify_all();
    }

    /// Opens a search and begins to list its tree. There are no batches until it has a query.
    ///
    /// # Errors
    /// [`SearchError::TooManySearches`] if 64 are open, and [`SearchError::Thread`] if no thread can be started.
    pub fn open(
        &self,
        scope: Scope,
        options: FindOptions,
        owner: SearchOwner,
    ) -> Result<SearchId, SearchError> {
        let mut state = self.shared.state.lock();
        if state.open.len() >= MAX_OPEN {
            return Err(SearchError::TooManySearches(MAX_OPEN));
        }
        state.last_id += 1;
        let (id, shared) = (SearchId(state.last_id), Arc::clone(&self.shared));
        thread::Builder::new()
            .name("moorline-find".into())
            .spawn(move || shared.serve(id, PathRanker::new(scope, options)))
            .map_err(SearchError::Thread)?;
        let (query, last_used) = (String::new(), Instant::now());
        state.open.insert(id, Search { owner, query, generation: 0, latest: None, last_used });
        Ok(id)
    }

    /// Sets the query, as for [`find`](crate::find), and returns its generation. Work on older
    /// queries stops, and their batches are never polled again.
    ///
    /// # Errors
    /// [`SearchError::UnknownSearch`] if the search has been closed or has expired.
    pub fn set_query(&self, id: SearchId, query: impl Into<String>) -> Result<u64, SearchError> {
        let generation = self.touch(id, |search| {
            (search.query, search.latest) = (query.into(), None);
            search.generation += 1;
            search.generation
        })?;
        self.shared.changed.notify_all();
        Ok(generation)
    }

    /// The latest batch for the present query, if there is one yet.
    ///
    /// # Errors
    /// [`SearchError::UnknownSearch`] if the search has been closed or has expired.
    pub fn poll(&self, id: SearchId) -> Result<Option<FileBatch>, SearchError> {
        self.touch(id, |search| search.latest.clone())
    }

    /// Closes a search. Returns whether it was open.
    pub fn close(&self, id: SearchId) -> bool {
        let was_open = self.shared.state.lock().open.remove(&id).is_some();
        self.shared.changed.notify_all();
        was_open
    }

    /// Closes every search whose owner is `unwanted`, which must not call back into this.
    pub fn close_where(&self, unwanted: impl Fn(&SearchOwner) -> bool) {
        self.shared.state.lock().open.retain(|_, search| !unwanted(&search.owner));
        self.shared.changed.notify_all();
    }

    /// How many searches are open.
    pub fn open_count(&self) -> usize {
        self.shared.state.lock().open.len()
    }

    fn touch<T>(
        &self,
        id: SearchId,
        with: impl FnOnce(&mut Search) -> T,
    ) -> Result<T, SearchError> {
        let mut state = self.shared.state.lock();
        let search = state.open.get_mut(&id).ok_or(SearchError::UnknownSearch(id))?;
        search.last_used = Instant::now();
        Ok(with(search))
    }
}

impl Drop for FileSearches {
    fn drop(&mut self) {
        self.close_where(|_| true);
    }
}

impl fmt::Debug for FileSearches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileSearches").field("open", &self.open_count()).finish_non_exhaustive()
    }
}

impl Shared {
    fn serve(&self, id: SearchId, mut ranker: PathRanker) {
        let (mut generation, mut reported) = (0, Instant::now());
        while self.wait_for_work(id, &mut generation, &mut ranker) {
            ranker.step();
            if generation > 0 && (ranker.is_done() || reported.elapsed() >= PROGRESS_INTERVAL) {
                self.publish(id, generation, ranker.found(), ranker.is_done());
                reported = Instant::now();
            }
        }
    }

    /// Takes up a newer query if there is one. Returns false once the search has closed or expired.
    fn wait_for_work(&self, id: SearchId, generation: &mut u64, ranker: &mut PathRanker) -> bool {
        let mut state = self.state.lock();
        while let Some(search) = state.open.get(&id) {
            let left = state.idle_limit.saturating_sub(search.last_used.elapsed());
            if left.is_zero() {
                state.open.remove(&id);
            } else if search.generation != *generation {
                *generation = search.generation;
                ranker.set_query(&search.query);
                return true;
            } else if ranker.is_done() {
                self.changed.wait_for(&mut state, left);
            } else {
                return true;
            }
        }
        false
    }

    fn publish(&self, id: SearchId, generation: u64, found: Found, done: bool) {
        let mut state = self.state.lock();
        let current = state.open.get_mut(&id).filter(|search| search.generation == generation);
        let Some(search) = current else { return };
        let batch = FileBatch { owner: search.owner.clone(), search: id, generation, found, done };
        search.latest = Some(batch.clone());
        let sink = state.sink.clone();
        drop(state);
        if let Some(sink) = sink {
            sink(&batch);
        }
    }
}
