//! Takes a task's own folders out of a script, so that it replays elsewhere.

use std::path::Path;

use serde_json::Value;

use super::ANY;

/// The longest first, since one may lie in another.
#[derive(Default)]
pub(super) struct Folders(Vec<String>);

impl Folders {
    pub(super) fn add(&mut self, folder: &Path) {
        if folder.parent().is_some() {
            self.0.push(folder.to_string_lossy().into_owned());
            self.0.sort_by_key(|folder| std::cmp::Reverse(folder.len()));
        }
    }

    /// `./` stays, so that a path to a program remains one.
    pub(super) fn relative(&self, text: &str) -> String {
        self.replace(text, |rest| format!(".{rest}"))
    }

    /// Makes every text in `value` relative.
    pub(super) fn relative_in(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.relative(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.relative_in(item)),
            Value::Object(members) => members.values_mut().for_each(|item| self.relative_in(item)),
            _ => {}
        }
    }

    /// For an expectation: a tool may echo such a path as the script has it, or make it absolute again.
    pub(super) fn loosened(&self, text: &str) -> String {
        self.replace(text, |_| ANY.into())
    }

    /// Whether any text in `value` has such a path among other words.
    pub(super) fn is_embedded_in(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => {
                text.contains(char::is_whitespace)
                    && self.relative(text) != *text
                    && !self.0.iter().any(|folder| {
                        text.strip_prefix(folder).is_some_and(|rest| rest.chars().all(is_in_path))
                    })
            }
            Value::Array(items) => items.iter().any(|item| self.is_embedded_in(item)),
            Value::Object(members) => members.values().any(|item| self.is_embedded_in(item)),
            _ => false,
        }
    }

    /// Replaces each path in a folder by what `with` makes of its part after the folder.
    fn replace(&self, text: &str, with: impl Fn(&str) -> String) -> String {
        self.0.iter().fold(text.to_owned(), |text, folder| {
            let (mut replaced, mut rest) = (String::new(), &text[..]);
            while let Some((before, after)) = rest.split_once(folder) {
                replaced += before;
                // A full stop at its end is the sentence's.
                let tail = after.split(|c| !is_in_path(c)).next().unwrap_or_default();
                let tail = if tail.ends_with("..") { tail } else { tail.trim_end_matches('.') };
                if replaced.ends_with(is_in_path) || !(tail.is_empty() || tail.starts_with('/')) {
                    replaced += folder;
                    rest = after;
                } else {
                    replaced += &with(tail);
                    rest = &after[tail.len()..];
                }
            }
            replaced + rest
        })
    }
}

fn is_in_path(c: char) -> bool {
    c.is_alphanumeric() || "/._-@+~%".contains(c)
}

#[test]
fn only_paths_in_the_folder_are_replaced() {
    let mut folders = Folders::default();
    folders.add("/w/my app".as_ref());
    let text = "cat '/w/my app/a.rs' /w/my apple /x/w/my app; cd /w/my app.";
    assert_eq!(folders.relative(text), "cat './a.rs' /w/my apple /x/w/my app; cd ..");
    assert_eq!(folders.loosened("made /w/my app/a.rs. Next"), "made {*}. Next");
    assert!(folders.is_embedded_in(&text.into()) && !folders.is_embedded_in(&"/w/my app/a".into()));
}
