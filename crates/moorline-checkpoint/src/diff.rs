//! Lists what a session's agent has changed, file by file.

use std::{collections::BTreeMap, path::PathBuf};

use crate::{
    change::{Change, ChangeKind, join},
    error::Result,
    ledger::{self, Attributed, LedgerRecord, Stretch},
    patch::FileDiff,
    path::RelPath,
    timeline::Timeline,
};

/// What to compare.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DiffOptions {
    paths: Vec<PathBuf>,
    unsure: bool,
}

impl DiffOptions {
    /// All that is known to be the agent's work.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes only these paths and all below them. They are relative to the folder.
    pub fn paths(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.paths.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Also takes the changes that may be someone else's.
    pub fn unsure(mut self, unsure: bool) -> Self {
        self.unsure = unsure;
        self
    }
}

/// What [`Timeline::diff_with`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiffReport {
    /// By path.
    pub files: Vec<FileDiff>,
    /// The files with changes that may be the agent's or someone else's.
    pub unsure: Vec<PathBuf>,
    /// One for each reason why the agent has changed more than was recorded.
    pub gaps: Vec<String>,
    /// What else the patches do not show.
    pub notes: Vec<String>,
}

impl Timeline {
    /// What the agent changed in the turns that have not been rewound, by path. The folder is read only if a
    /// turn is running or was cut off.
    ///
    /// # Errors
    /// [`Corrupt`](crate::CheckpointError::Corrupt) if the history or a saved content is damaged, and
    /// [`Git`](crate::CheckpointError::Git) if a file is too large to compare in memory.
    pub fn diff(&self) -> Result<Vec<FileDiff>> {
        Ok(self.diff_with(&DiffOptions::new())?.files)
    }

    /// As [`diff`](Self::diff), and says what that leaves out.
    ///
    /// # Errors
    /// As [`diff`](Self::diff). [`OutsideFolder`](crate::CheckpointError::OutsideFolder) or
    /// [`UnknownPath`](crate::CheckpointError::UnknownPath) for a bad path in `options`.
    pub fn diff_with(&self, options: &DiffOptions) -> Result<DiffReport> {
        let (state, mut report) = (self.state()?, DiffReport::default());
        if state.ledger.records.is_empty() {
            return self.select(&options.paths, &[]).map(|_| report);
        }
        let access = self.store.access()?;
        let records = self.records_so_far(&access, &state)?;
        let selection = self.select(&options.paths, &records)?;
        let (mut shown, mut in_doubt) = (ByPath::default(), ByPath::default());
        let mut unsaved = BTreeMap::new();
        for in_force in ledger::in_force(&records) {
            match in_force.record {
                LedgerRecord::Closed(stretch) if stretch.incomplete => {
                    report.gaps.extend(stretch.notes.clone())
                }
                LedgerRecord::Missed { turn } => report.gaps.extend(Stretch::missed(*turn).notes),
                _ => {}
            }
            if let LedgerRecord::Closed(stretch) = in_force.record {
                let skipped = stretch.skipped.iter();
                unsaved.extend(
                    skipped.filter(|&(path, &why)| {
                        why.is_failure_to_save() && selection.overlaps(path)
                    }),
                );
            }
            let changes = in_force.changes(&self.store.objects)?.into_iter();
            for Attributed { change, unsure } in
                changes.filter(|it| selection.contains(&it.change.path))
            {
                if unsure {
                    in_doubt.add(change.clone());
                }
                if !unsure || options.unsure {
                    shown.add(change);
                }
            }
        }
        report.gaps.dedup();
        report.unsure = in_doubt.joined().map(|(path, _)| path.to_path_buf()).collect();
        for (path, why) in unsaved {
            report.notes.push(format!(
                "{} changed too, but is not shown ({why})",
                path.as_path().display()
            ));
        }
        for (path, steps) in shown.joined() {
            if steps.len() > 1 {
                report.notes.push(format!(
                    "someone else changed {} between the agent's changes, so it has a patch for each, and they may not apply",
                    path.as_path().display()
                ));
            }
            let (first, last) =
                (steps.first().and_then(|step| step.old), steps.last().and_then(|step| step.new));
            let kind = if first.or(last).is_some() {
                ChangeKind::of(first, last)
            } else {
                ChangeKind::Modified
            };
            let mut diff = FileDiff {
                path: path.to_path_buf(),
                kind,
                added: 0,
                removed: 0,
                binary: false,
                patch: Vec::new(),
                interruptions: steps.len().saturating_sub(1),
                last,
            };
            for step in &steps {
                self.add_change(&mut diff, &path, step.old, step.new)?;
            }
            report.files.push(diff);
        }
        Ok(report)
    }
}

/// The changes to files and links, oldest first.
#[derive(Default)]
struct ByPath(BTreeMap<RelPath, Vec<Change>>);

impl ByPath {
    fn add(&mut self, Change { path, old, new }: Change) {
        let [old, new] = [old, new].map(|side| side.filter(|entry| !entry.is_folder()));
        self.0.entry(path.clone()).or_default().push(Change { path, old, new });
    }

    fn joined(self) -> impl Iterator<Item = (RelPath, Vec<Change>)> {
        self.0
            .into_iter()
            .map(|(path, changes)| (path, join(changes)))
            .filter(|(_, steps)| !steps.is_empty())
    }
}
