//! The crate's top-level modules import one another in no circle, so they can be read from the bottom up.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// The code of a file, or of every file in a folder, without comments.
fn code_in(path: &Path) -> String {
    if path.is_dir() {
        return path.read_dir().unwrap().map(|entry| code_in(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The first name of each path that starts with `crate::`.
fn imports(code: &str) -> BTreeSet<String> {
    let first_name = |path: &str| -> String {
        path.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let mut names = BTreeSet::new();
    for rest in code.split("crate::").skip(1) {
        names.insert(first_name(rest));
        let mut depth = 0;
        for (at, character) in rest.char_indices() {
            match character {
                '{' => depth += 1,
                '}' => depth -= 1,
                _ => {}
            }
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => _ = names.insert(first_name(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names.remove("");
    names
}

#[test]
fn no_modules_import_each_other() {
    let mut left = BTreeMap::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut needs = imports(&code_in(&path));
        needs.remove(&module);
        left.insert(module, needs);
    }
    while let Some(lowest) = left.iter().find(|(_, needs)| needs.is_empty()).map(|it| it.0.clone())
    {
        left.remove(&lowest);
        for needs in left.values_mut() {
            needs.remove(&lowest);
        }
    }
    assert!(
        left.is_empty(),
        "a circle, or an item that is not imported from its own module: {left:#?}"
    );
}
