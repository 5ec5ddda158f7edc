use std::os::unix::fs::symlink;

use moorline_search::{Cancel, ContentSearch, Scope, SearchError};

use crate::Tree;

fn grep(scope: &Scope, search: ContentSearch) -> String {
    let mut lines = Vec::new();
    let collect = |batch: moorline_search::ContentBatch| {
        for line in batch.lines {
            let mark = if line.is_match { ':' } else { '-' };
            lines.push(format!("{}:{}{mark}{}", batch.path.display(), line.number, line.text));
        }
    };
    search.run(scope, &Cancel::new(), collect).unwrap();
    lines.sort();
    lines.join(" ")
}

#[test]
fn options_choose_the_files_and_the_lines() {
    let tree = Tree::new(&[
        (".gitignore", "*.log\n"),
        (".git/config", "x"),
        (".env", "x"),
        ("a.rs", "before\r\nx\r\nX.\r\n"),
        ("binary", "x\0"),
        ("d/b.md", "x"),
        ("d/c.log", "x"),
    ]);
    let x = || ContentSearch::new("^x$");
    for (search, expected) in [
        (x(), "a.rs:2:x d/b.md:1:x"),
        (x().hidden(true), ".env:1:x a.rs:2:x d/b.md:1:x"),
        (x().gitignore(false), "a.rs:2:x d/b.md:1:x d/c.log:1:x"),
        (x().glob("*.{md,log}"), "d/b.md:1:x"),
        (x().glob("!d").context(1), "a.rs:1-before a.rs:2:x a.rs:3-X."),
        (ContentSearch::new("x.").literal(true).ignore_case(true), "a.rs:3:X."),
        (ContentSearch::new(".").glob("*.rs").limit_per_file(1), "a.rs:1:before"),
    ] {
        assert_eq!(grep(&tree.scope(), search.clone()), expected, "{search:?}");
    }
    assert_eq!(grep(&tree.scope().within("d").unwrap(), x()), "d/b.md:1:x");
    assert_eq!(grep(&tree.scope().within("d/c.log").unwrap(), x()), "d/c.log:1:x");
    for bad in [ContentSearch::new("("), x().glob("[")] {
        let result = bad.run(&tree.scope(), &Cancel::new(), drop);
        assert!(matches!(result, Err(SearchError::Pattern(_))));
    }
}

#[test]
fn links_and_excluded_folders_are_out_of_reach() {
    let tree = Tree::new(&[("out/f", "x"), ("root/data/f", "x"), ("root/f", "x")]);
    for (target, link) in [("out", "root/a"), ("out/f", "root/b"), ("root/data", "root/c")] {
        symlink(tree.at(target), tree.at(link)).unwrap();
    }
    let scope = Scope::new(tree.at("root")).unwrap().exclude("data");
    assert_eq!(grep(&scope, ContentSearch::new("x").gitignore(false).glob("**")), "f:1:x");
    for path in ["a", "b", "c", "data/f", ".."] {
        assert!(matches!(scope.clone().within(path), Err(SearchError::OutOfScope(_))), "{path}");
    }
}

#[test]
fn batches_stream_until_the_limit_or_a_cancellation() {
    let tree = Tree::new(&[("f", &"x\n".repeat(600))]);
    for (limit, sizes, truncated) in [(600, &[256, 256, 88][..], false), (257, &[256, 1], true)] {
        let (search, mut seen) = (ContentSearch::new("x").limit(limit), Vec::new());
        let totals =
            search.run(&tree.scope(), &Cancel::new(), |b| seen.push(b.lines.len())).unwrap();
        assert_eq!((&seen[..], totals.truncated), (sizes, truncated));
        assert_eq!((totals.lines, totals.files, totals.searched), (limit, 1, 1));
    }
    let (cancel, mut batches) = (Cancel::new(), 0);
    let result = ContentSearch::new("x").run(&tree.scope(), &cancel, |_| {
        batches += 1;
        cancel.cancel();
    });
    assert!(matches!((result, batches), (Err(SearchError::Cancelled), 1)));
}

#[test]
fn a_long_line_is_cut_around_its_match() {
    let tree = Tree::new(&[("f", &format!("{0}needle{0}", "€".repeat(5000)))]);
    let expected = format!("f:1:…{}needle{}…", "€".repeat(33), "€".repeat(98));
    assert_eq!(grep(&tree.scope(), ContentSearch::new("needle")), expected);
}
