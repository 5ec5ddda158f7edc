//! Tells the user which side of a merge its resolver has left out.
//!
//! A resolver is meant to rewrite lines, so nothing here stops a landing. But an uncommitted line has no other copy, and
//! no likeness of words shows that its meaning was kept. So each one counts, unless it is there as the user wrote it.

use std::collections::{BTreeSet, HashMap};

use moorline_checkpoint::trees::{Change, Entry, Id, RelPath};

use super::{
    Plan,
    fate::{Lines, count_succeeded, lines_of},
    of_files,
    select::is_within,
};
use crate::{
    error::{Result, list},
    git::Repo,
    journal::History,
    merge::{Contents, is_binary},
};

const MARKERS: [&[u8]; 3] = [b"<<<<<<<", b"|||||||", b">>>>>>>"];

impl Plan {
    /// Looks at what has become of the merge that a resolver was given, if there is one. `changes` are those to land.
    pub(super) fn warn_of_sides_left_out(
        &mut self,
        history: &History,
        changes: &[Change],
    ) -> Result<()> {
        let Some(merge) = history.to_resolve else { return Ok(()) };
        let (repo, draft) = (Repo::open(&self.trees, self.top()), self.trees.draft()?);
        let contents = Contents { draft: &draft, repo: repo.as_ref() };
        let files = of_files(changes);
        let mut users = Vec::new();
        // A branch never had the user's uncommitted lines.
        for change in files.iter().filter(|_| self.destination.branch.is_none()) {
            let has_landed = self.file_in(history.base, &change.path)? != change.old;
            if !has_landed && self.loses_users_lines(&contents, merge, change, &files)? {
                users.push(&change.path);
            }
        }
        let tasks = self.without_tasks_changes(&contents, history, merge, changes)?;
        for (what, paths) in [
            ("changed or left out lines that had not been committed in", users),
            ("taken out all of the task's own changes to", Vec::from_iter(&tasks)),
        ] {
            if !paths.is_empty() {
                let paths = list(&self.checkout.all_shown(paths));
                self.report.warnings.push(format!("resolving the merge has {what}: {paths}"));
            }
        }
        Ok(())
    }

    /// Whether the user's file has an uncommitted line that the merge had, and that is not among what lands.
    fn loses_users_lines(
        &self,
        contents: &Contents<'_>,
        merge: Id,
        change: &Change,
        all: &[Change],
    ) -> Result<bool> {
        let users = count_lines(contents, change.old)?;
        let committed =
            count_lines(contents, contents.version_in_head(&change.path, change.old)?.flatten())?;
        // The task may have renamed the file.
        let places = match self.file_in(merge, &change.path)? {
            Some(_) => vec![change],
            None => Vec::from_iter(all.iter().filter(|other| other.old.is_none())),
        };
        let merged = places.iter().map(|place| self.file_in(merge, &place.path));
        let merged =
            count_lines(contents, merged.collect::<Result<Vec<_>>>()?.into_iter().flatten())?;
        let landing = count_lines(contents, places.iter().filter_map(|place| place.new))?;
        Ok(users.iter().any(|(line, &times)| {
            let [committed, merged, landing] = [&committed, &merged, &landing]
                .map(|counts| counts.get(line).copied().unwrap_or(0));
            times > committed && landing < times.min(merged)
        }))
    }

    /// The files that the task had changed, and in which nothing of that is left.
    fn without_tasks_changes(
        &self,
        contents: &Contents<'_>,
        history: &History,
        merge: Id,
        changes: &[Change],
    ) -> Result<BTreeSet<RelPath>> {
        // After a landing, a file may be missing from the changes because it has landed.
        if history.done.iter().any(|done| done.moves_base) {
            return Ok(BTreeSet::new());
        }
        let merged = of_files(&self.trees.changes(history.base, merge)?);
        let (wanted, aside) = (self.named_paths()?, self.conflicts_folder());
        let mut gone = BTreeSet::from_iter(
            merged.iter().map(|it| &it.path).chain(&history.conflicts).cloned(),
        );
        gone.retain(|path| is_within(&wanted, path) && !path.is_within(&aside));
        for Change { path, .. } in changes {
            if !gone.contains(path) {
                continue;
            }
            let [users, merged, landing] =
                [history.base, merge, self.tree].map(|tree| self.file_in(tree, path));
            if keeps_tasks_side(contents, [users?, merged?, landing?])? {
                gone.remove(path);
            }
        }
        Ok(gone)
    }
}

/// Whether anything that the merge changed in the user's file is still there, or has a successor. If its lines cannot
/// tell, it is taken to be.
fn keeps_tasks_side(contents: &Contents<'_>, files: [Option<Entry>; 3]) -> Result<bool> {
    if files[1] == files[2] {
        return Ok(true);
    }
    let [users, merged, landing] = files.map(|file| lines_of(contents, file));
    let (users, merged, landing) = (users?, merged?, landing?);
    let mut added: Lines = &merged - &users;
    added.retain(|line| !MARKERS.iter().any(|marker| line.starts_with(marker)));
    let new = &landing - &users;
    Ok(added.is_empty()
        || !(&users - &merged).is_subset(&landing)
        || !added.is_disjoint(&new)
        || count_succeeded(&added, &new, &users) > 0)
}

/// How often each line that is not blank stands in the files. Its indent counts, since in Python or YAML that is
/// meaning. A binary file is one line.
fn count_lines(
    contents: &Contents<'_>,
    files: impl IntoIterator<Item = Entry>,
) -> Result<HashMap<Id, usize>> {
    let mut counts = HashMap::new();
    for file in files {
        let bytes = contents.read(file.id)?;
        let is_text = !is_binary(&bytes);
        let lines = bytes.split(|&byte| is_text && byte == b'\n').map(<[u8]>::trim_ascii_end);
        for line in lines.filter(|line| !line.is_empty()) {
            *counts.entry(Id::of(line)).or_default() += 1;
        }
    }
    Ok(counts)
}
