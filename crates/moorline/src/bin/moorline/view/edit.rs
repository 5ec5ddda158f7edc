//! An edit call as the lines of a diff.

use std::time::Duration;

use anstyle::Style;
use moorline::FileEdit;
use similar::{ChangeTag, TextDiff};

use crate::output::{FAINT, GOOD, REMOVED, STRONG};

/// After this long, a coarser diff will do.
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Diff {
    pub(super) lines: Vec<(Style, String)>,
    pub(super) added: usize,
    pub(super) removed: usize,
}

impl Diff {
    /// With `context` unchanged lines around each change.
    pub(super) fn of(edits: &[FileEdit], context: usize) -> Self {
        let has_several_files = edits.iter().any(|edit| edit.path != edits[0].path);
        let (mut diff, mut current) = (Self::default(), None);
        for FileEdit { path, old, new, moved_to, .. } in edits {
            match (new, moved_to) {
                (None, Some(target)) => {
                    diff.lines.push((STRONG, format!("move {path} to {target}")))
                }
                (None, None) => diff.lines.push((REMOVED, format!("delete {path}"))),
                (Some(new), _) => {
                    if current.replace(path) == Some(path) {
                        diff.lines.push((FAINT, "⋮".into()));
                    } else if has_several_files {
                        diff.lines.push((STRONG, path.clone()));
                    }
                    diff.add(old.as_deref().unwrap_or_default(), new, context);
                }
            }
        }
        diff
    }

    fn add(&mut self, old: &str, new: &str, context: usize) {
        let compared = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(old, new);
        for (number, hunk) in compared.grouped_ops(context).iter().enumerate() {
            self.lines.extend((number > 0).then(|| (FAINT, "⋮".into())));
            for change in hunk.iter().flat_map(|operation| compared.iter_changes(operation)) {
                let (style, sign) = match change.tag() {
                    ChangeTag::Insert => (GOOD, '+'),
                    ChangeTag::Delete => (REMOVED, '-'),
                    ChangeTag::Equal => (FAINT, ' '),
                };
                self.added += usize::from(sign == '+');
                self.removed += usize::from(sign == '-');
                self.lines.push((
                    style,
                    format!("{sign}{}", change.value().trim_end_matches(['\r', '\n'])),
                ));
            }
        }
    }
}
