//! Puts rewinds into words for the model, and remembers which it has been told of.

use super::{PathChange, RewindNote, RewindReport};
use crate::{
    error::Result,
    ledger::{self, LedgerRecord, Rewinding},
    log::Survives,
    timeline::Timeline,
};

const MAX_PATHS_TOLD: usize = 40;

impl Timeline {
    /// Every rewind and undo of this session, oldest first, and those that it [inherited](Self::inherit_rewind_notes).
    ///
    /// # Errors
    /// If the session's history is unreadable or damaged.
    pub fn rewind_notes(&self) -> Result<Vec<RewindNote>> {
        self.notes(&self.state()?.ledger.records)
    }

    /// Those since they were last [marked as told](Self::mark_rewind_notes_told).
    ///
    /// # Errors
    /// If the session's history is unreadable or damaged.
    pub fn untold_rewind_notes(&self) -> Result<Vec<RewindNote>> {
        self.notes(ledger::untold(&self.state()?.ledger.records))
    }

    /// Call this once the model is sure to have heard the notes, so that a prompt which never reaches it loses none.
    ///
    /// # Errors
    /// If the session's history is damaged, or cannot be added to.
    pub fn mark_rewind_notes_told(&self) -> Result<()> {
        let mut state = self.state()?;
        let is_note = |record: &LedgerRecord| {
            matches!(record, LedgerRecord::Rewinding(_) | LedgerRecord::Inherited { .. })
        };
        let has_untold = ledger::untold(&state.ledger.records).iter().any(is_note);
        if has_untold {
            state.ledger.append(vec![LedgerRecord::Told], Survives::Kill)?;
        }
        Ok(())
    }

    /// Returns the [untold](Self::untold_rewind_notes) notes, and marks them as told.
    ///
    /// # Errors
    /// If the session's history is damaged, or cannot be added to.
    pub fn take_rewind_notes(&self) -> Result<Vec<RewindNote>> {
        let notes = self.untold_rewind_notes()?;
        self.mark_rewind_notes_told().map(|()| notes)
    }

    /// Makes the notes of a session whose conversation this one continues its own. It takes none twice.
    ///
    /// # Errors
    /// If the session's history is damaged, or cannot be added to.
    pub fn inherit_rewind_notes(&self, notes: Vec<RewindNote>) -> Result<()> {
        let (mut state, mut new) = (self.state()?, Vec::new());
        for RewindNote { at_ms, text } in notes {
            let record = LedgerRecord::Inherited { at_ms, text };
            if !state.ledger.records.contains(&record) && !new.contains(&record) {
                new.push(record);
            }
        }
        if new.is_empty() {
            return Ok(());
        }
        let _access = self.store.access()?;
        state.ledger.append(new, Survives::PowerLoss)
    }

    fn notes(&self, records: &[LedgerRecord]) -> Result<Vec<RewindNote>> {
        let mut notes = Vec::new();
        for record in records {
            notes.push(match record {
                LedgerRecord::Rewinding(rewinding) => {
                    RewindNote { at_ms: rewinding.at_ms, text: self.in_words(rewinding)? }
                }
                LedgerRecord::Inherited { at_ms, text } => {
                    RewindNote { at_ms: *at_ms, text: text.clone() }
                }
                _ => continue,
            });
        }
        Ok(notes)
    }

    fn in_words(&self, rewinding: &Rewinding) -> Result<String> {
        let _access = self.store.access()?;
        let changes = rewinding.changes.load(&self.store.objects)?;
        let RewindReport { to_turn, paths, git, .. } = RewindReport::of(rewinding, &changes);
        let what =
            if rewinding.only.is_empty() { "the workspace" } else { "part of the workspace" };
        let mut text = match rewinding.undo {
            false => format!("The user rewound {what} to how it was before turn {to_turn}."),
            true => format!("The user undid a rewind, so the work from turn {to_turn} on is back."),
        };
        text.push_str(" Read these again before you rely on them:");
        for PathChange { path, kind } in paths.iter().take(MAX_PATHS_TOLD) {
            text.push_str(&format!("\n- {path:?} ({kind})"));
        }
        if paths.len() > MAX_PATHS_TOLD {
            text.push_str(&format!("\n- and {} more", paths.len() - MAX_PATHS_TOLD));
        }
        text.extend(git.iter().map(|item| format!("\n- git {item}")));
        Ok(text)
    }
}
