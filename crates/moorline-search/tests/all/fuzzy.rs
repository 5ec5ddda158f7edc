use std::{
    sync::mpsc,
    time::{Duration, Instant},
};

use moorline_search::{Cancel, FileSearches, FindOptions, Found, SearchError, SearchOwner, find};

use crate::Tree;

const PATIENCE: Duration = Duration::from_secs(60);

fn tree() -> Tree {
    let files = ["src/main.rs", "main/other.rs", "src/domain.rs", ".main", "built/main.o"];
    let tree = Tree::new(&files.map(|path| (path, "")));
    tree.write(".gitignore", "built");
    tree
}

fn paths(found: &Found) -> String {
    Vec::from_iter(found.matches.iter().map(|found| found.path.to_str().unwrap())).join(" ")
}

#[test]
fn names_rank_first_and_options_narrow_or_widen() {
    let (tree, new) = (tree(), FindOptions::new);
    for (query, options, expected, total) in [
        ("MAIN rs", new(), "src/main.rs src/domain.rs main/other.rs", 3),
        ("main", new().limit(2), "main src/main.rs", 4),
        ("", new().folders_only(true), "src main", 2),
        ("^.m", new(), "", 0),
        ("^.m", new().hidden(true), ".main", 1),
        (".o$", new(), "", 0),
        (".o$", new().gitignore(false), "built/main.o", 1),
    ] {
        let found = find(&tree.scope(), query, &options, &Cancel::new()).unwrap();
        assert_eq!((paths(&found).as_str(), found.total), (expected, total), "{query}");
    }
}

#[test]
fn a_newer_query_makes_the_older_stale() {
    let (tree, searches) = (tree(), FileSearches::new());
    let ((sender, batches), (release, gate)) = (mpsc::channel(), mpsc::channel::<()>());
    let gate = std::sync::Mutex::new(gate);
    searches.set_sink(move |batch| {
        if batch.done {
            sender.send(batch.clone()).unwrap();
            let _ = gate.lock().unwrap().recv();
        }
    });
    let owner = SearchOwner::new("session", "window");
    let id = searches.open(tree.scope(), FindOptions::new(), owner.clone()).unwrap();
    assert_eq!(searches.set_query(id, "other").unwrap(), 1);
    let first = batches.recv_timeout(PATIENCE).unwrap();
    assert_eq!((&first.owner, first.search, first.generation), (&owner, id, 1));
    assert_eq!(first.found.matches[0].positions, [5, 6, 7, 8, 9]);
    assert_eq!(searches.poll(id).unwrap(), Some(first));

    // The search's thread is held in the sink, so it never sees the second query.
    searches.set_query(id, "src").unwrap();
    searches.set_query(id, "domain").unwrap();
    assert_eq!(searches.poll(id).unwrap(), None);
    drop(release);
    let last = batches.recv_timeout(PATIENCE).unwrap();
    assert_eq!((last.generation, paths(&last.found).as_str()), (3, "src/domain.rs"));

    assert!(searches.close(id) && !searches.close(id));
    assert!(matches!(searches.poll(id), Err(SearchError::UnknownSearch(_))));
    // The sink lives as long as any search's thread.
    searches.open(tree.scope(), FindOptions::new(), owner).unwrap();
    drop(searches);
    assert_eq!(batches.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn searches_are_limited_in_number_and_expire_when_idle() {
    let (tree, searches) = (tree(), FileSearches::new());
    let open = || searches.open(tree.scope(), FindOptions::new(), SearchOwner::new("s", "c"));
    let ids: Vec<_> = (0..64).map(|_| open().unwrap()).collect();
    assert!(matches!(open(), Err(SearchError::TooManySearches(64))));
    searches.set_idle_limit(Duration::from_millis(1));
    let start = Instant::now();
    while searches.open_count() > 0 {
        assert!(start.elapsed() < PATIENCE);
        std::thread::yield_now();
    }
    assert!(matches!(searches.set_query(ids[0], "a"), Err(SearchError::UnknownSearch(_))));
}
