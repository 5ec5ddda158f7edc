use std::mem;

use moorline_backend::{
    BoundaryError, TurnBoundary, TurnEnd, TurnOpening, TurnOutcome, TurnReport, TurnStart,
    async_trait,
};
use moorline_hooks::{Decision, HookEvent, HookInput};

use super::{Session, State};
use crate::{WorkspaceError, WorkspaceEventKind, tools::Selection};

#[derive(Default)]
pub(super) struct Turns {
    pub(super) open: bool,
    pub(super) always_approve: bool,
    /// Whether the session-start hooks have run.
    started: bool,
    /// How many of the workspace's notices have been passed on.
    notices_given: usize,
    /// What a stop hook objected to, for the model to hear with its next prompt.
    feedback: Option<String>,
}

impl Turns {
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
        self.check_usable().map_err(|error| BoundaryError::Workspace(error.to_string()))?;
        if matches!(settings.tools, Selection::All | Selection::Named(_)) {
            shared.mcp.connect().await;
        }

        let mut opening = TurnOpening::default();
        opening.context = self.begin_checkpoints(turn.number, turn.resumed).await?;
        let (first, toggled) = {
            let mut turns = turns.lock();
            turns.open = true;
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
            opening.notices.extend(shared.errors.iter().map(ToString::to_string));
        }
        if first {
            let input = || HookInput::session_start(turn.resumed || turn.message_count > 0);
            opening.context.extend(self.run_hooks(HookEvent::SessionStart, input).await.context);
        }
        // A resumed turn's prompt has been judged already.
        if !turn.resumed {
            let input = || HookInput::prompt_submit(&turn.prompt);
            let outcome = self.run_hooks(HookEvent::PromptSubmit, input).await;
            opening.context.extend(outcome.context);
            if let Decision::Deny(reason) | Decision::Ask(reason) = outcome.decision {
                opening.blocked = Some(reason);
            }
        }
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
        if turn.outcome == TurnOutcome::Completed
            && !ending.is_cancelled()
            && let Decision::Deny(reason) =
                self.run_hooks(HookEvent::Stop, HookInput::stop).await.decision
        {
            recorder.notice(reason.clone());
            turns.lock().feedback = Some(reason);
        }
        let checkpoint = self.end_checkpoints(turn.outcome == TurnOutcome::Completed).await;
        turns.lock().open = false;
        recorder.record(WorkspaceEventKind::TurnEnded {
            number: turn.number,
            outcome: outcome.into(),
            category,
            context,
        });
        self.collect_workspace_notices();
        let checkpoint = checkpoint?;
        let mut report = recorder.take_report();
        report.checkpoint = checkpoint;
        Ok(report)
    }
}

impl Session {
    fn check_usable(&self) -> Result<(), WorkspaceError> {
        if self.0.ending.is_cancelled() {
            return Err(WorkspaceError::UnknownSession(self.id().clone()));
        }
        if self.0.shared.is_draining() {
            return Err(WorkspaceError::Draining);
        }
        crate::confine::real_folder(self.folder()).map(drop)
    }

    fn collect_workspace_notices(&self) {
        if !self.0.settings.subagent {
            let all = self.0.shared.notices.lock();
            let given = mem::replace(&mut self.0.turns.lock().notices_given, all.len());
            all[given..].iter().for_each(|notice| self.0.recorder.notice(notice.clone()));
        }
    }
}
