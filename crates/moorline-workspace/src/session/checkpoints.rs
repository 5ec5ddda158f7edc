//! When a session takes checkpoints. A turn that changes nothing takes none, and starts no thread.

use std::{path::Path, sync::Arc};

use moorline_backend::{BoundaryError, ToolCall, ToolEffect, ToolProvider};
use moorline_checkpoint::{CheckpointError, HunkTracker, SkipReason, Timeline, TurnRecord};

use super::Session;
use crate::{HookEvent, tools::Selection};

/// Built-in tools that have effects, though not on unknown files: `files` names its own.
const NO_UNKNOWN_FILES: [&str; 3] = ["files", "commit_memory", "kill_task"];

impl Session {
    /// Its checkpoints, for diffs and rewinds. They cover its root.
    pub fn timeline(&self) -> &Timeline {
        &self.0.settings.timeline
    }

    /// Its hunks.
    pub fn hunk_tracker(&self) -> HunkTracker {
        self.timeline().hunk_tracker()
    }

    async fn on_timeline<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Timeline) -> Result<T, CheckpointError> + Send + 'static,
    ) -> Result<T, CheckpointError> {
        let timeline = self.timeline().clone();
        tokio::task::spawn_blocking(move || work(&timeline)).await.map_err(|error| {
            CheckpointError::Io { path: self.timeline().folder().into(), cause: error.into() }
        })?
    }

    /// Returns what the model should hear of rewinds.
    pub(super) async fn begin_checkpoints(
        &self,
        turn: u32,
        resumed: bool,
    ) -> Result<Vec<String>, BoundaryError> {
        self.recover_edits()?;
        let timeline = self.timeline();
        timeline.begin_turn(turn).map_err(boundary_error)?;
        // An agent with tools of its own gives no warning, and nor does a background task.
        if matches!(self.0.settings.tools, Selection::None) || self.0.terminal.running_tasks() > 0 {
            let taken = self.on_timeline(Timeline::before_effects).await;
            self.unless_too_large(taken).map_err(boundary_error)?;
        }
        // The context of a resumed turn goes nowhere.
        let notes = if resumed { Ok(Vec::new()) } else { timeline.take_rewind_notes() };
        Ok(notes.map_err(boundary_error)?.into_iter().map(|note| note.text).collect())
    }

    pub(super) async fn checkpoint_before(&self, call: &ToolCall) -> Result<(), String> {
        if !self.timeline().needs_checkpoint() || !self.may_change_any_file(call) {
            return Ok(());
        }
        let taken = self.on_timeline(Timeline::before_effects).await;
        self.unless_too_large(taken).map_err(|error| self.refusal(&error))
    }

    fn recover_edits(&self) -> Result<(), BoundaryError> {
        // In a turn of this process, a note belongs to a call that is still finishing.
        if self.activity().open_turns > 0 {
            return Ok(());
        }
        crate::recover_edits(self.0.shared.home(), self.id())
            .map_err(|error| BoundaryError::Workspace(error.to_string()))
    }

    fn may_change_any_file(&self, call: &ToolCall) -> bool {
        let settings = &self.0.settings;
        // A hook, such as a formatter, may follow an edit.
        let is_known = !matches!(settings.tools, Selection::Own(_))
            && NO_UNKNOWN_FILES.contains(&call.name.as_str())
            && !settings.hooks.handles(HookEvent::AfterTool)
            && !settings.hooks.handles(HookEvent::Stop);
        let tools = self.tools();
        !is_known && tools.iter().any(|t| t.name == call.name && t.effect != ToolEffect::ReadOnly)
    }

    /// Blocks.
    pub(crate) fn checkpoint_edits<'a>(
        &self,
        paths: impl Iterator<Item = &'a Path>,
    ) -> Result<(), String> {
        self.unless_too_large(self.timeline().before_edits(paths))
            .map_err(|error| self.refusal(&error))
    }

    fn unless_too_large(&self, taken: Result<(), CheckpointError>) -> Result<(), CheckpointError> {
        let Err(error @ CheckpointError::TooLarge { .. }) = &taken else { return taken };
        self.0.recorder.notice(format!("{error}; this turn cannot be rewound"));
        Ok(())
    }

    fn refusal(&self, error: &CheckpointError) -> String {
        let text =
            format!("a call was not run, because no checkpoint could be saved first: {error}");
        self.0.recorder.notice(text.clone());
        text
    }

    /// Returns the name of the checkpoint, if the turn changed anything.
    pub(super) async fn end_checkpoints(
        &self,
        completed: bool,
    ) -> Result<Option<String>, BoundaryError> {
        self.recover_edits()?;
        let ended = match self.timeline().has_open_checkpoint() {
            true => {
                let shared = Arc::clone(&self.0.shared);
                self.on_timeline(move |timeline| {
                    // A cancelled `files` call still runs to its end.
                    drop(shared.editing.lock());
                    timeline.end_turn(completed)
                })
                .await
            }
            false => self.timeline().end_turn(completed),
        };
        let TurnRecord { checkpoint, skipped, notes, .. } = ended.map_err(boundary_error)?;
        notes.into_iter().for_each(|note| self.0.recorder.notice(note));
        // Ignored files are left out of every turn, so only a rewind lists those.
        let mut large = skipped.iter().filter(|skipped| skipped.reason == SkipReason::TooLarge);
        if let Some(first) = large.next() {
            let others = match large.count() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            let path = first.path.display();
            self.0
                .recorder
                .notice(format!("too large for checkpoints, so never rewound: {path}{others}"));
        }
        Ok(checkpoint)
    }
}

fn boundary_error(error: CheckpointError) -> BoundaryError {
    let text = format!("cannot save a checkpoint: {error}");
    match error {
        CheckpointError::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound => {
            BoundaryError::Workspace(text)
        }
        _ => BoundaryError::Storage(text),
    }
}
