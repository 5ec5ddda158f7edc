use std::{fs, path::Path};

use moorline_search::{Cancel, CodeIndex, IndexChanges, Role, SearchError};

use crate::Tree;

fn look(index: &CodeIndex, name: Option<&str>, role: Role, under: &str) -> String {
    let symbols =
        index.lookup(name, role, Path::new(under), 99).symbols.into_iter().map(|symbol| {
            let at = symbol.location;
            format!(
                "{}:{}:{} {}",
                at.path.display(),
                at.position.line,
                at.position.column,
                symbol.kind
            )
        });
    Vec::from_iter(symbols).join(", ")
}

#[test]
fn each_language_has_definitions_and_references() {
    let script = "class A { m() {} }\nexport const f = () => {}, v = 1;\n/* f é */ f('f');";
    let typed = format!("{script}\ninterface I {{ p: A }}\ntype T = I;");
    let script_kinds = "class method function variable";
    let typed_kinds = "class method function variable interface field type";
    for (file, source, kinds) in [
        (
            "a.rs",
            "struct A { x: u8 } impl A { fn m() {} }\nmod b { fn f() {} } const C: u8 = 0;\nfn é(){b::f(\"f\")} // f",
            "struct field method module function constant function",
        ),
        (
            "a.py",
            "class A:\n  def m(s): pass\nv = 'é' , f('f') # f\ndef f(): pass",
            "class method variable function",
        ),
        (
            "a.go",
            "package p\ntype A struct{ x int }; func (A) m() {}; func f() {}\nvar é = 1+f(\"f\") // f",
            "type field method function variable",
        ),
        ("a.js", script, script_kinds),
        ("a.ts", &typed, typed_kinds),
        ("a.tsx", &typed, typed_kinds),
    ] {
        let tree = Tree::new(&[(file, source)]);
        let mut index = CodeIndex::new(tree.scope());
        index.refresh(&Cancel::new()).unwrap();
        let outline = index.lookup(None, Role::Definition, Path::new(file), 99).symbols;
        assert_eq!(Vec::from_iter(outline.iter().map(|s| s.kind)).join(" "), kinds, "{file}");
        assert_eq!(look(&index, Some("f"), Role::Reference, ""), format!("{file}:3:11 reference"));
    }
}

#[test]
fn the_index_follows_files_folders_ignore_rules_and_head() {
    let f = "def f(): pass";
    let tree = Tree::new(&[("a.py", f), ("data/d.py", f), (".git/HEAD", "ref: refs/heads/a")]);
    let mut index = CodeIndex::new(tree.scope().exclude("data"));
    let cancelled = Cancel::new();
    cancelled.cancel();
    assert!(matches!(index.refresh(&cancelled), Err(SearchError::Cancelled)));
    let mut check = |changed: &[&str], expected: &str| -> IndexChanges {
        let changes = index.refresh(&Cancel::new()).unwrap();
        assert_eq!(changes.files, Vec::from_iter(changed.iter().map(Path::new)));
        assert_eq!(look(&index, Some("f"), Role::Definition, ""), expected);
        changes
    };
    check(&[], "a.py:1:5 function");
    tree.write("a.py", "def g(): pass");
    check(&["a.py"], "");
    tree.write("new/b.py", f);
    check(&["new/b.py"], "new/b.py:1:5 function");
    fs::rename(tree.at("new"), tree.at("moved")).unwrap();
    check(&["moved/b.py", "new/b.py"], "moved/b.py:1:5 function");
    tree.write("moved/b.py", "\nclass f: pass");
    check(&["moved/b.py"], "moved/b.py:2:7 class");
    tree.write(".gitignore", "moved");
    check(&["moved/b.py"], "");
    fs::remove_file(tree.at("a.py")).unwrap();
    assert!(!check(&["a.py"], "").head_moved);
    tree.write(".git/HEAD", "ref: refs/heads/other");
    assert!(check(&[], "").head_moved);
}

#[test]
fn a_lookup_counts_what_it_leaves_out() {
    let minified = "f();".repeat(5000);
    let tree = Tree::new(&[("a/a.js", "f();f();f()"), ("a/min.js", &minified), ("ab.js", "f()")]);
    let mut index = CodeIndex::new(tree.scope());
    index.refresh(&Cancel::new()).unwrap();
    let found = index.lookup(Some("f"), Role::Reference, Path::new("a"), 2);
    assert_eq!((found.symbols.len(), found.total, found.skipped), (2, 3, 1));
}
