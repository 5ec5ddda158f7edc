//! In the largest crates, no top-level modules import one another in a circle, so they can be read from the bottom up.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result, ensure};

use crate::cargo::root;

const CRATES: [&str; 2] = ["moorline-backend-http", "moorline-checkpoint"];

/// Each module, and the modules that it imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

pub(crate) fn check() -> Result<()> {
    for name in CRATES {
        let mut imports = Imports::new();
        for entry in root().join("crates").join(name).join("src").read_dir()? {
            let path = entry?.path();
            let module = path.file_stem().context("a file has no name")?.display().to_string();
            let mut imported = names_after_crate(&code_in(&path)?);
            imported.remove(&module);
            imports.insert(module, imported);
        }
        let stuck = without_orderly_modules(imports);
        ensure!(
            stuck.is_empty(),
            "{name} has a circle, or an item that is not imported from its own module: {stuck:#?}"
        );
    }
    println!("circles: none");
    Ok(())
}

/// Takes away each module that imports none of the rest, until none can go. What is left is in a circle, or needs one.
fn without_orderly_modules(mut imports: Imports) -> Imports {
    while let Some((lowest, _)) = imports.iter().find(|(_, imported)| imported.is_empty()) {
        let lowest = lowest.clone();
        imports.remove(&lowest);
        for imported in imports.values_mut() {
            imported.remove(&lowest);
        }
    }
    imports
}

/// The code of a file, or of every file in a folder, without comments.
fn code_in(path: &Path) -> Result<String> {
    if path.is_dir() {
        return path.read_dir()?.map(|entry| code_in(&entry?.path())).collect();
    }
    let text = fs::read_to_string(path)?;
    Ok(text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect())
}

/// The first name of each path that starts with `crate::`.
fn names_after_crate(code: &str) -> BTreeSet<String> {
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
fn a_circle_is_found_through_nested_imports() {
    let stuck = |code_of_low: &str| {
        let modules = [
            ("high", "use crate::{other::{x, y}, low::Low};"),
            ("low", code_of_low),
            ("other", ""),
        ];
        let imports = modules.map(|(name, code)| (name.to_owned(), names_after_crate(code)));
        Vec::from_iter(without_orderly_modules(imports.into()).into_keys())
    };
    assert_eq!(stuck("crate::other::run();"), [""; 0]);
    assert_eq!(stuck("crate::high::run();"), ["high", "low"]);
}
