use std::{mem, path::Path, sync::Arc};

use moorline_backend::{
    BoundaryError, CallActivity, TurnBoundary, TurnEnd, TurnOpening, TurnOutcome, TurnReport,
    TurnStart, async_trait,
};
use moorline_hooks::{Decision, HookEvent, HookInput};

use super::{Session, State};
use crate::{
    WorkspaceError, WorkspaceEventKind, blocking::blocking, checkpointer::Sight, edits::intent,
    tools::Selection,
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
    review: Option<Option<String>>,
    /// Why a hook wants the turn to end.
    stop: Option<String>,
    /// What the model has not been given of rewinds, in this turn.
    rewind_notes: Vec<String>,
}

/// A stop hook that is never content is overruled after so many.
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
        let State { shared, settings, recorder, turns, .. } = &*self.0;
        let is_for_agent = turns.lock().guards_agent || matches!(*settings.tools, Selection::None);
        let uses_servers = !is_for_agent && !matches!(*settings.tools, Selection::Own(_));
        if uses_servers && !shared.mcp.servers().is_empty() {
            // A server that fails to start in a missing folder is not tried again.
            self.at_boundary(Self::check_usable).await?;
            shared.mcp.connect().await;
        }

        let mut opening = TurnOpening::default();
        let (number, resumed) = (turn.number, turn.resumed);
        let sight = match (is_for_agent, turn.tells_of_calls) {
            (_, true) => Sight::Told,
            (true, false) => Sight::Blind,
            (false, false) => Sight::OwnTools,
        };
        opening.context =
            self.at_boundary(move |session| session.begin_on_disk(number, resumed, sight)).await?;
        opening.process_log = turn.tells_of_calls.then(|| self.timeline().process_log());
        self.0.checkpointer.keep_looking();
        let (first, toggled) = {
            let mut turns = turns.lock();
            (turns.open, turns.stop, turns.review) = (true, None, None);
            opening.context.extend(turns.feedback.take());
            let toggled =
                turn.always_approve.filter(|&on| mem::replace(&mut turns.always_approve, on) != on);
            (!mem::replace(&mut turns.started, true), toggled)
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
            opening.context.extend(self.0.hooks.run(HookEvent::SessionStart, input).await.context);
        }
        // A resumed turn's prompt has been judged already, and a stop hook's is not the user's.
        if !turn.resumed && turns.lock().demanded == 0 {
            let input = || HookInput::prompt_submit(&turn.prompt);
            let outcome = self.0.hooks.run(HookEvent::PromptSubmit, input).await;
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
        let State { recorder, turns, calls, ending, .. } = &*self.0;
        calls.lock().end_turn();
        let (outcome, category, context) = match &turn.outcome {
            TurnOutcome::Completed => ("completed", None, None),
            TurnOutcome::Cancelled { category, context } => {
                ("cancelled", Some(category.clone()), context.clone())
            }
            _ => ("failed", None, None),
        };
        let completed = turn.outcome == TurnOutcome::Completed;
        let review = turns.lock().review.take();
        let go_on = match review {
            Some(review) if completed => review,
            None if completed && !ending.is_cancelled() => self.run_stop_hooks().await,
            _ => {
                turns.lock().demanded = 0;
                None
            }
        };
        self.0.kit.terminal.stopped_shell_is_gone().await;
        self.0.jail.review_agent().await;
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
        if self.0.ending.is_cancelled() {
            return true;
        }
        let review = self.run_stop_hooks().await;
        self.0.turns.lock().review.insert(review).is_none()
    }

    fn watches(&self) -> Option<&Path> {
        Some(self.folder())
    }

    fn follows_calls(&self) -> bool {
        true
    }

    async fn on_call(&self, activity: &CallActivity) -> Result<(), BoundaryError> {
        let activity = activity.clone();
        self.at_boundary(move |session| session.0.checkpointer.follow(&activity)).await
    }

    fn wants_to_stop(&self) -> Option<String> {
        self.0.turns.lock().stop.clone()
    }
}

impl Session {
    /// Returns the prompt for another turn, if a hook wants one.
    async fn run_stop_hooks(&self) -> Option<String> {
        let State { recorder, turns, .. } = &*self.0;
        let demanded = mem::take(&mut turns.lock().demanded);
        let _hooks = self.watch_hooks(HookEvent::Stop, self.0.checkpointer.has_acted()).await;
        let input = if demanded == 0 { HookInput::stop } else { HookInput::stop_again };
        let outcome = self.0.hooks.run(HookEvent::Stop, input).await;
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
        let (session, turn) = (self.clone(), Arc::clone(&self.0.boundary).lock_owned().await);
        let done = blocking(move || {
            let _turn = turn;
            work(&session)
        });
        done.await.map_err(|error| BoundaryError::Workspace(error.to_string()))?
    }

    /// Returns what has happened without the model's knowing. Blocks.
    fn begin_on_disk(
        &self,
        turn: u32,
        resumed: bool,
        sight: Sight,
    ) -> Result<Vec<String>, BoundaryError> {
        let State { settings, checkpointer, carryover, kit, turns, .. } = &*self.0;
        self.check_usable()?;
        if resumed {
            // The wait that was dropped may have left a `files` call running in this process.
            drop(checkpointer.timeline.lock_folder());
        }
        self.recover_edits()?;
        turns.lock().took_over = true;
        if kit.terminal.begins_service() && kit.terminal.folder().is_none() {
            let earlier = carryover.known().terminal.clone();
            kit.terminal.take_over(earlier, &settings.place.root);
        }
        checkpointer.begin_turn(turn, sight)?;
        if !kit.terminal.running().is_empty() {
            kit.terminal.claim_processes();
        }
        turns.lock().rewind_notes = checkpointer.rewind_notes()?;
        // The context of a resumed turn goes nowhere. The news then goes with the next result.
        if resumed {
            return Ok(Vec::new());
        }
        let mut context = turns.lock().take_rewind_notes();
        context.extend(kit.terminal.take_news());
        Ok(context)
    }

    /// Returns the name of the checkpoint, if the turn changed anything. Blocks.
    fn end_on_disk(&self, completed: bool) -> Result<Option<String>, BoundaryError> {
        let State { settings, checkpointer, recorder, kit, turns, .. } = &*self.0;
        self.recover_edits()?;
        kit.editor.note.remove_if_empty();
        let running = kit.terminal.running();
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
            self.0.carry_terminal_over();
        }
        // The prompt of any other turn may never have reached the model.
        let has_heard = completed && turns.lock().has_given_rewind_notes();
        let marked = if has_heard { checkpointer.mark_rewinds_told() } else { Ok(()) };
        let checkpoint = checkpointer.end_turn(completed)?;
        marked.map(|()| checkpoint)
    }

    /// Blocks.
    fn recover_edits(&self) -> Result<(), BoundaryError> {
        // In a turn of this process, a note belongs to a call that is still finishing.
        if self.0.turns.lock().open {
            return Ok(());
        }
        intent::recover(&self.0.kit.editor.note)
            .map_err(|error| BoundaryError::Workspace(error.to_string()))
    }

    /// Blocks.
    fn check_usable(&self) -> Result<(), BoundaryError> {
        let usable = if self.0.ending.is_cancelled() {
            Err(WorkspaceError::UnknownSession(self.id().clone()))
        } else if self.0.shared.is_draining() {
            Err(WorkspaceError::Draining)
        } else {
            crate::confine::real_folder(self.folder()).map(drop)
        };
        usable.map_err(|error| BoundaryError::Workspace(error.to_string()))
    }

    fn collect_workspace_notices(&self) {
        if !self.0.settings.subagent {
            let mut turns = self.0.turns.lock();
            for notice in self.0.shared.bus.notices_from(turns.notices_given) {
                turns.notices_given += 1;
                self.0.recorder.notice(notice);
            }
        }
    }
}
