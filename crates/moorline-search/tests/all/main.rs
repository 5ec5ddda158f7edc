#![allow(clippy::unwrap_used, missing_docs)]

mod content;
mod fuzzy;
#[cfg(feature = "symbols")]
mod index;
#[cfg(feature = "lsp")]
mod lsp;

use std::{fs, path::PathBuf};

use moorline_search::Scope;

struct Tree(tempfile::TempDir);

impl Tree {
    fn new(files: &[(&str, &str)]) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(path, text)| tree.write(path, text));
        tree
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        fs::write(self.at(path), text).unwrap();
    }

    fn scope(&self) -> Scope {
        Scope::new(self.0.path()).unwrap()
    }
}
