//! What a session does at the start and end of each turn: recovery, checkpoints, hooks and notices.

use std::{mem, path::Path, sync::Arc};

use moorline_backend::{
    BoundaryError, CallActivity, TurnBoundary, TurnEnd, TurnOpening, TurnOutcome, TurnReport,
    TurnStart, async_trait,
};
use moorline_hooks::{Decision, HookEvent, HookInput};

use super::{Session, SessionState};
use crate::{
    WorkspaceError, WorkspaceEventKind, blocking::blocking, checkpointer::CallVisibility,
    edits::intent, tools::Selection,
};

#[derive(Default)]
pub(super) struct Turns {
    pub(super) open: bool,
    pub(super) always_approve: bool,
    /// Whether an agent's own tools have taken the place of the session's.
    pub(super) guards_agent: bool,
    /// Whether the session-start hooks have run.
    started: bool,
    /// Whether the terminal has gone on from an earlier session's.
    took_over: bool,
    /// How many of the workspace's notices have been passed on.
    notices_given: usize,
    /// What a stop hook objected to, for the model to hear with its next prompt.
    feedback: Option<String>,
    /// How many turns in a row stop hooks have asked for.
    demanded: u32,
    /// What [`Session::run_stop_hooks`] gave, if it has run ahead of the turn's end.
    stop_hooks_answer: Option<Option<String>>,
    /// Why a hook wants the turn to end.
    stop: Option<String>,
    /// What the model has not been given of rewinds, in this turn.
    rewind_notes: Vec<String>,
}

/// A stop hook that keeps asking for another turn is overruled after this many.
const MAX_DEMANDED_TURNS: u32 = 8;

impl Turns {
    pub(super) fn note_stop(&mut self, stop: Option<String>) {
        self.stop = self.stop.take().or(stop);
    }

    pub(super) fn take_rewind_notes(&mut self) -> Vec<String> {
        mem::take(&mut self.rewind_notes)
    }

    fn has_given_rewind_notes(&self) -> bool {
        self.open && self.rewind_notes.is_empty()
    }

    /// Returns whether the session ever started.
    pub(super) fn close(&mut self) -> bool {
        self.open = false;
        self.started
    }
}

#[async_trait]
impl TurnBoundary for Session {
    async fn before_turn(&self, turn: &TurnStart) -> Result<TurnOpening, BoundaryError> {
        let SessionState { shared, settings, recorder, turns, .. } = &*self.state;
        let is_for_agent = turns.lock().guards_agent || matches!(*settings.tools, Selection::None);
        let uses_servers = !is_for_agent && !matches!(*settings.tools, Selection::Own(_));
        if uses_servers && !shared.mcp.servers().is_empty() {
            // A server that fails to start in a missing folder is not tried again.
            self.at_boundary(Self::check_usable).await?;
            shared.mcp.connect().await;
        }

        let mut opening = TurnOpening::default();
        let (number, resumed) = (turn.number, turn.resumed);
        let visibility = match (is_for_agent, turn.tells_of_calls) {
            (_, true) => CallVisibility::Reported,
            (true, false) => CallVisibility::Unreported,
            (false, false) => CallVisibility::OwnTools,
        };
        opening.context = self
            .at_boundary(move |session| session.begin_on_disk(number, resumed, visibility))
            .await?;
        opening.process_log = turn.tells_of_calls.then(|| self.timeline().process_log());
        self.state.checkpointer.keep_looking();
        let (first, toggled) = {
            let mut turns = turns.lock();
            (turns.open, turns.stop, turns.stop_hooks_answer) = (true, None, None);
            opening.context.extend(turns.feedback.take());
            let toggled = turn.always_approve.filter(|&on| on != turns.always_approve);
            if let Some(on) = toggled {
                turns.always_approve = on;
            }
            let first = !turns.started;
            turns.started = true;
            (first, toggled)
        };
        recorder.record(WorkspaceEventKind::TurnStarted {
            number: turn.number,
            model: turn.model.clone(),
            message_count: turn.message_count,
            subagent: settings.subagent,
        });
        if let Some(on) = toggled {
            recorder.record(WorkspaceEventKind::AlwaysApprove { on });
        }

        if first && !settings.subagent {
            opening.notices.extend(shared.config.errors.iter().map(ToString::to_string));
        }
        if first {
            let input = || HookInput::session_start(turn.resumed || turn.message_count > 0);
            opening
                .context
                .extend(self.state.hooks.run(HookEvent::SessionStart, input).await.context);
        }
        // A resumed turn's prompt has been judged already, and a stop hook's is not the user's.
        if !turn.resumed && turns.lock().demanded == 0 {
            let input = || HookInput::prompt_submit(&turn.prompt);
            let outcome = self.state.hooks.run(HookEvent::PromptSubmit, input).await;
            opening.context.extend(outcome.context);
            if let Decision::Deny(reason) | Decision::Ask(reason) = outcome.decision {
                opening.blocked = Some(reason);
            }
        }
        recorder.flush().await;
        self.collect_workspace_notices();
        opening.notices.extend(recorder.take_notices());
        Ok(opening)
    }

    async fn after_turn(&self, turn: &TurnEnd) -> Result<TurnReport, BoundaryError> {
        let SessionState { recorder, turns, calls, ending, .. } = &*self.state;
        calls.lock().end_turn();
        let (outcome, category, context) = match &turn.outcome {
            TurnOutcome::Completed => ("completed", None, None),
            TurnOutcome::Cancelled { category, context } => {
                ("cancelled", Some(category.clone()), context.clone())
            }
            _ => ("failed", None, None),
        };
        let completed = turn.outcome == TurnOutcome::Completed;
        let stop_hooks_answer = turns.lock().stop_hooks_answer.take();
        let go_on = match stop_hooks_answer {
            Some(stop_hooks_answer) if completed => stop_hooks_answer,
            None if completed && !ending.is_cancelled() => self.run_stop_hooks().await,
            _ => {
                turns.lock().demanded = 0;
                None
            }
        };
        self.state.tool_context.terminal.stopped_shell_is_gone().await;
        self.state.jail.review_agent().await;
        let checkpoint = self.at_boundary(move |session| session.end_on_disk(completed)).await;
        turns.lock().open = false;
        recorder.record(WorkspaceEventKind::TurnEnded {
            number: turn.number,
            outcome: outcome.into(),
            category,
            context,
        });
        recorder.flush().await;
        self.collect_workspace_notices();
        let checkpoint = checkpoint?;
        let mut report = recorder.take_report();
        (report.checkpoint, report.go_on) = (checkpoint, go_on);
        Ok(report)
    }

    async fn accepts_answer(&self) -> bool {
        if self.state.ending.is_cancelled() {
            return true;
        }
        let stop_hooks_answer = self.run_stop_hooks().await;
        let is_accepted = stop_hooks_answer.is_none();
        self.state.turns.lock().stop_hooks_answer = Some(stop_hooks_answer);
        is_accepted
    }

    fn watches(&self) -> Option<&Path> {
        Some(self.folder())
    }

    fn follows_calls(&self) -> bool {
        true
    }

    async fn on_call(&self, activity: &CallActivity) -> Result<(), BoundaryError> {
        let activity = activity.clone();
        self.at_boundary(move |session| session.state.checkpointer.follow(&activity)).await
    }

    fn wants_to_stop(&self) -> Option<String> {
        self.state.turns.lock().stop.clone()
    }
}

impl Session {
    /// Returns the prompt for another turn, if a hook wants one.
    async fn run_stop_hooks(&self) -> Option<String> {
        let SessionState { recorder, turns, .. } = &*self.state;
        let demanded = mem::take(&mut turns.lock().demanded);
        let _hooks = self.watch_hooks(HookEvent::Stop, self.state.checkpointer.has_acted()).await;
        let input = if demanded == 0 { HookInput::stop } else { HookInput::stop_again };
        let outcome = self.state.hooks.run(HookEvent::Stop, input).await;
        let Decision::Deny(reason) = outcome.decision else { return None };
        let wants_more = outcome.wants_more && outcome.stop.is_none();
        if wants_more && demanded < MAX_DEMANDED_TURNS {
            turns.lock().demanded = demanded + 1;
            return Some(format!("Your answer was not accepted by {reason}"));
        }
        recorder.notice(match wants_more {
            true => format!("after {demanded} more turns, the answer stands against {reason}"),
            false => reason.clone(),
        });
        turns.lock().feedback = Some(reason);
        None
    }

    /// Runs the file I/O of a turn boundary, after that of any earlier one.
    async fn at_boundary<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, BoundaryError> + Send + 'static,
    ) -> Result<T, BoundaryError> {
        let session = self.clone();
        let lock = Arc::clone(&self.state.boundary).lock_owned().await;
        let done = blocking(move || {
            let _lock = lock;
            work(&session)
        });
        done.await.map_err(|error| BoundaryError::Workspace(error.to_string()))?
    }

    /// Returns what has happened without the model's knowing. Blocks.
    fn begin_on_disk(
        &self,
        turn: u32,
        resumed: bool,
        visibility: CallVisibility,
    ) -> Result<Vec<String>, BoundaryError> {
        let SessionState { settings, checkpointer, carryover, tool_context, turns, .. } =
            &*self.state;
        self.check_usable()?;
        if resumed {
            // The wait that was dropped may have left a `files` call running in this process.
            drop(checkpointer.timeline.lock_folder());
        }
        self.recover_edits()?;
        turns.lock().took_over = true;
        if tool_context.terminal.is_first_use() && tool_context.terminal.folder().is_none() {
            let earlier = carryover.known().terminal.clone();
            tool_context.terminal.take_over(earlier, &settings.place.root);
        }
        checkpointer.begin_turn(turn, visibility)?;
        if !tool_context.terminal.running().is_empty() {
            tool_context.terminal.claim_processes();
        }
        turns.lock().rewind_notes = checkpointer.rewind_notes()?;
        // A resumed turn has no new prompt to carry these notes, so they go with the next result.
        if resumed {
            return Ok(Vec::new());
        }
        let mut context = turns.lock().take_rewind_notes();
        context.extend(tool_context.terminal.take_news());
        Ok(context)
    }

    /// Returns the name of the checkpoint, if the turn changed anything. Blocks.
    fn end_on_disk(&self, completed: bool) -> Result<Option<String>, BoundaryError> {
        let SessionState { settings, checkpointer, recorder, tool_context, turns, .. } =
            &*self.state;
        self.recover_edits()?;
        tool_context.editor.note.remove_if_empty();
        let running = tool_context.terminal.running();
        if !running.is_empty() {
            let until = match settings.shell {
                Some(_) => "",
                None => ", and stopped as soon as this task ends or pauses",
            };
            recorder
                .notice(format!("still running in the background{until}: {}", running.join(", ")));
        }
        // Else an earlier session's state would be lost before any had taken it over.
        if turns.lock().took_over {
            self.state.carry_terminal_over();
        }
        // If the turn did not complete, its prompt may never have reached the model.
        let has_heard = completed && turns.lock().has_given_rewind_notes();
        let marked = if has_heard { checkpointer.mark_rewinds_told() } else { Ok(()) };
        let checkpoint = checkpointer.end_turn(completed)?;
        marked.map(|()| checkpoint)
    }

    /// Blocks.
    fn recover_edits(&self) -> Result<(), BoundaryError> {
        // In a turn of this process, a note belongs to a call that is still finishing.
        if self.state.turns.lock().open {
            return Ok(());
        }
        intent::recover(&self.state.tool_context.editor.note)
            .map_err(|error| BoundaryError::Workspace(error.to_string()))
    }

    /// Blocks.
    fn check_usable(&self) -> Result<(), BoundaryError> {
        let usable = if self.state.ending.is_cancelled() {
            Err(WorkspaceError::UnknownSession(self.id().clone()))
        } else if self.state.shared.is_draining() {
            Err(WorkspaceError::Draining)
        } else {
            crate::confine::real_folder(self.folder()).map(drop)
        };
        usable.map_err(|error| BoundaryError::Workspace(error.to_string()))
    }

    fn collect_workspace_notices(&self) {
        if !self.state.settings.subagent {
            let mut turns = self.state.turns.lock();
            for notice in self.state.shared.bus.notices_from(turns.notices_given) {
                turns.notices_given += 1;
                self.state.recorder.notice(notice);
            }
        }
    }
}
