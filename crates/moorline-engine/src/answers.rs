//! Answering the calls that wait for a person.

use moorline_backend::{Approval, CallId, ToolCall};
use moorline_store::TaskId;
use serde_json::Value;

use crate::{
    Engine, EngineError,
    engine::check_message,
    inbox::{InboxRecord, InboxState},
};

/// Whether an answer also stands for later calls that do the same.
#[derive(Clone, Copy, PartialEq)]
enum Applies {
    Once,
    Always,
}

impl Engine {
    /// The calls that wait for approval or for an answer, in a task and then below it, each with its task. A descendant
    /// that is gone or cannot be read is passed over.
    ///
    /// # Errors
    /// If `root` does not exist or cannot be read, or the store fails.
    pub async fn waiting_calls(
        &self,
        root: TaskId,
    ) -> Result<Vec<(TaskId, ToolCall)>, EngineError> {
        let mut waiting = Vec::new();
        for id in self.family(root).await? {
            if id != root && matches!(self.settlement(id).await, Ok(Some(_))) {
                continue;
            }
            let glance = match self.glance(id).await {
                Err(error) if id != root && (error.is_not_found() || error.is_about_one_task()) => {
                    continue;
                }
                glance => glance?,
            };
            waiting.extend(glance.waiting_calls.into_iter().map(|call| (id, call)));
        }
        Ok(waiting)
    }

    /// Durably answers an approval request, whether or not the task is being driven. The first answer counts.
    ///
    /// # Errors
    /// [`EngineError::NotPending`] if the call is not waiting, or another answer came first.
    /// [`EngineError::IsQuestion`] for [`Approval::Allow`] on a question. Also if the task cannot be read or its inbox
    /// written.
    pub async fn approve(
        &self,
        id: TaskId,
        call: &CallId,
        approval: Approval,
    ) -> Result<(), EngineError> {
        self.answer_request(id, call, approval, Applies::Once, Value::Null).await
    }

    /// As [`approve`](Self::approve), and gives the same answer whenever this task asks to do the same again: to run
    /// that command, to touch those files, or to use that tool of a server or of the host.
    ///
    /// # Errors
    /// As [`approve`](Self::approve).
    pub async fn approve_always(
        &self,
        id: TaskId,
        call: &CallId,
        approval: Approval,
    ) -> Result<(), EngineError> {
        self.answer_request(id, call, approval, Applies::Always, Value::Null).await
    }

    /// Has the latest 128 answers that were given [for always](Self::approve_always) in the task `from` stand in the task
    /// `to` as well.
    ///
    /// # Errors
    /// If the inbox of `from` cannot be read, or that of `to` is closed or cannot be written.
    pub async fn carry_answers(&self, from: TaskId, to: TaskId) -> Result<(), EngineError> {
        for (call, approval) in InboxState::new(from).read(&*self.store).await?.always_answers {
            InboxRecord::Approval { call, approval, always: true, annotations: Value::Null }
                .post(&*self.store, to)
                .await?;
        }
        Ok(())
    }

    /// Durably answers a question, whether or not the task is being driven. The first answer counts. To give none,
    /// deny the call with [`approve`](Self::approve).
    ///
    /// # Errors
    /// [`EngineError::NotAsked`] if the call is no question that waits, or another answer came first. Also if the text
    /// is blank or too large, or the task cannot be read or its inbox written.
    pub async fn answer(
        &self,
        id: TaskId,
        call: &CallId,
        text: impl Into<String>,
    ) -> Result<(), EngineError> {
        self.approve_annotated(id, call, Approval::Answer { text: text.into() }, Value::Null).await
    }

    /// As [`approve`](Self::approve), or with [`Approval::Answer`] as [`answer`](Self::answer), and stores
    /// [`Received::annotations`](crate::Received::annotations), which the agent never sees.
    ///
    /// # Errors
    /// As [`approve`](Self::approve) or [`answer`](Self::answer).
    pub async fn approve_annotated(
        &self,
        id: TaskId,
        call: &CallId,
        approval: Approval,
        annotations: Value,
    ) -> Result<(), EngineError> {
        if let Approval::Answer { text } = &approval {
            check_message(&text.as_str().into())?;
        }
        self.answer_request(id, call, approval, Applies::Once, annotations).await
    }

    async fn answer_request(
        &self,
        id: TaskId,
        call: &CallId,
        approval: Approval,
        applies: Applies,
        annotations: Value,
    ) -> Result<(), EngineError> {
        let is_answer = matches!(approval, Approval::Answer { .. });
        let not_waiting = || match is_answer {
            true => EngineError::NotAsked(id, call.clone()),
            false => EngineError::NotPending(id, call.clone()),
        };
        let view = self.inspect(id).await?;
        let approvals = view.pending_approvals.into_iter().filter(|_| !is_answer);
        let pending = approvals.chain(view.pending_questions).find(|pending| pending.id == *call);
        let pending = pending.ok_or_else(not_waiting)?;
        if pending.action.is_question() && approval == Approval::Allow {
            return Err(EngineError::IsQuestion(id, call.clone()));
        }
        let always = applies == Applies::Always;
        InboxRecord::Approval {
            call: pending.clone(),
            approval: approval.clone(),
            always,
            annotations,
        }
        .post(&*self.store, id)
        .await?;
        let won =
            InboxState::new(id).read(&*self.store).await?.answer_to(&pending) == Some(&approval);
        if won { Ok(()) } else { Err(not_waiting()) }
    }
}
