//! Sending a message to a task.

use std::fmt;

use moorline_backend::UserMessage;
use moorline_store::{Position, StoreError, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Engine, EngineError,
    backlog::Backlog,
    engine::check_message,
    error::encode,
    inbox::{self, InboxMessage, InboxRecord},
};

pub(crate) const MAX_ID_BYTES: usize = 1024;

/// Names a message in a task's inbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct MessageId(String);

impl MessageId {
    fn random() -> Result<Self, StoreError> {
        let number = getrandom::u64()
            .map_err(|error| StoreError::Unavailable(format!("no randomness: {error}")))?;
        Ok(Self(format!("{number:016x}")))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_valid(&self) -> bool {
        (1..=MAX_ID_BYTES).contains(&self.0.len()) && !self.0.contains(char::is_control)
    }
}

impl From<&str> for MessageId {
    fn from(id: &str) -> Self {
        Self(id.to_owned())
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// When a message reaches the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// As a turn of its own, after those before it.
    Queued,
    /// At the running turn's next step, whose answer is then its reply. If that turn ends first, or the backend cannot
    /// be steered, it is queued.
    Steer,
}

/// A message for [`Engine::send_message`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Message {
    content: UserMessage,
    id: Option<MessageId>,
    delivery: Delivery,
    annotations: Value,
}

impl Message {
    /// A message that is queued, under a fresh id.
    pub fn new(content: impl Into<UserMessage>) -> Self {
        let annotations = Value::Null;
        Self { content: content.into(), id: None, delivery: Delivery::Queued, annotations }
    }

    /// Gives it the sender's own id, which makes it safe to send again: however many copies arrive, from however many
    /// processes, the task takes one, and every copy is accepted, even after the task has settled.
    pub fn with_id(self, id: impl Into<MessageId>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Sets when it reaches the agent.
    pub fn delivery(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    /// Sets [`MessageView::annotations`](crate::MessageView::annotations), which the agent never sees.
    pub fn annotated(self, annotations: Value) -> Self {
        Self { annotations, ..self }
    }
}

impl Engine {
    /// Puts a message in a task's inbox. Once accepted it gets a reply; a task that has begun to settle refuses it.
    ///
    /// # Errors
    /// If the message is blank or too large; if the task does not exist, is a flow or has begun to settle;
    /// [`EngineError::InboxFull`]; or if the store fails.
    pub async fn send(
        &self,
        id: TaskId,
        message: impl Into<UserMessage>,
        delivery: Delivery,
    ) -> Result<MessageId, EngineError> {
        self.send_message(id, Message::new(message).delivery(delivery)).await
    }

    /// As [`send`](Self::send), for a message that may have its sender's id. It costs the same however many came before.
    ///
    /// # Errors
    /// As [`send`](Self::send), with [`StoreError::Closed`] once the task has begun to settle. Also
    /// [`EngineError::BadMessageId`], and [`EngineError::MessageIdTaken`] if a message with other content has the id.
    pub async fn send_message(
        &self,
        task: TaskId,
        message: Message,
    ) -> Result<MessageId, EngineError> {
        check_message(&message.content)?;
        if message.id.as_ref().is_some_and(|id| !id.is_valid()) {
            return Err(EngineError::BadMessageId);
        }
        self.require_agent(task).await?;
        let may_be_a_copy = message.id.is_some();
        let sent = InboxMessage {
            id: match message.id {
                Some(id) => id,
                None => MessageId::random()?,
            },
            message: message.content,
            steer: message.delivery == Delivery::Steer,
            annotations: message.annotations,
        };
        let (id, backlog) = (sent.id.clone(), Backlog::count(self, task).await?);
        if may_be_a_copy {
            self.post_once(task, sent, &backlog).await?;
        } else {
            backlog.require_room(task)?;
            InboxRecord::Message(sent).post(&*self.store, task).await?;
        }
        tracing::debug!(%task, message = %id, "accepted a message");
        Ok(id)
    }

    /// Refuses a task that has no agent to tell anything to.
    pub(crate) async fn require_agent(&self, id: TaskId) -> Result<(), EngineError> {
        match self.task(id).await? {
            task if task.pending_terminal.is_some() => Err(StoreError::Closed(id).into()),
            task if task.flow.is_some() => Err(EngineError::IsFlow(id)),
            _ => Ok(()),
        }
    }

    /// Copies that race may all be posted, and readers then take the first. To find that first copy without reading the
    /// whole inbox, its sender notes beforehand where the inbox ends.
    async fn post_once(
        &self,
        task: TaskId,
        sent: InboxMessage,
        backlog: &Backlog,
    ) -> Result<(), EngineError> {
        let note = format!("where message {} is", sent.id);
        let noted = self.store.blob(task, &note).await?;
        let from = match noted {
            Some(noted) => {
                let from = serde_json::from_slice(&noted).unwrap_or(Position::START);
                if self.has_copy(task, &sent, from).await? {
                    return Ok(());
                }
                backlog.require_room(task)?;
                from
            }
            None => {
                backlog.require_room(task)?;
                let from = backlog.inbox_end();
                self.store.put_blob(task, &note, encode(&from)?).await?;
                from
            }
        };
        let posted = InboxRecord::Message(sent.clone()).post(&*self.store, task).await;
        match self.has_copy(task, &sent, from).await {
            // Ours, or one that got in before the inbox closed.
            Ok(true) => Ok(()),
            Ok(false) => posted,
            Err(taken @ EngineError::MessageIdTaken(..)) => Err(taken),
            // A message that was posted will run, so it must not be reported as refused.
            Err(error) => {
                tracing::warn!(%task, %error, "cannot check a message's id against earlier ones");
                posted
            }
        }
    }

    async fn has_copy(
        &self,
        task: TaskId,
        sent: &InboxMessage,
        from: Position,
    ) -> Result<bool, EngineError> {
        let first = match inbox::find_message(&*self.store, task, &sent.id, from).await {
            // A power loss can leave a noted place in the middle of a later record.
            Err(error) if error.is_damage() && from != Position::START => {
                tracing::debug!(%task, %error, "looking for a message from the start instead");
                inbox::find_message(&*self.store, task, &sent.id, Position::START).await?
            }
            found => found?,
        };
        match first {
            Some(first) if first.message != sent.message => {
                Err(EngineError::MessageIdTaken(task, first.id))
            }
            first => Ok(first.is_some()),
        }
    }
}
