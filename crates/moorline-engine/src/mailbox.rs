//! What other processes say to a task, and the fold over it.

use std::{collections::VecDeque, fmt};

use moorline_backend::{Approval, ToolCall, UserMessage};
use moorline_store::{Position, Record, Store, StoreError, TaskId};
use serde::{Deserialize, Serialize};

use crate::{
    EngineError,
    error::{decode, encode},
};

/// A driver holds the messages that wait in memory. There is no limit on those that have been answered.
pub(crate) const MAX_WAITING_MESSAGES: usize = 10_000;
pub(crate) const MAX_WAITING_BYTES: usize = 256 << 20;

pub(crate) fn size_of_message(message: &UserMessage) -> usize {
    message.text.len() + message.images.iter().map(|image| image.base64.len()).sum::<usize>()
}

/// Names a message in a task's inbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MessageId(String);

impl MessageId {
    pub(crate) fn random() -> Result<Self, StoreError> {
        let number = getrandom::u64()
            .map_err(|error| StoreError::Unavailable(format!("no randomness: {error}")))?;
        Ok(Self(format!("{number:016x}")))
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Letter {
    pub(crate) id: MessageId,
    pub(crate) message: UserMessage,
    pub(crate) steer: bool,
}

impl Letter {
    pub(crate) fn for_agent(&self) -> UserMessage {
        self.message.clone().with_id(&self.id.0)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Mail {
    Message(Letter),
    Cancel,
    Approval {
        /// The whole call: if a power loss takes the request, the model may ask for another under the same id.
        call: ToolCall,
        #[serde(flatten)]
        approval: Approval,
    },
    /// Children register by mail, so that closing the inbox also stops new ones.
    Child {
        task: TaskId,
    },
}

impl Mail {
    fn read(task: TaskId, record: &Record) -> Result<Self, EngineError> {
        decode(task, format_args!("inbox record {}", record.seq()), record.json().as_bytes())
    }

    pub(crate) async fn post(&self, store: &dyn Store, to: TaskId) -> Result<(), EngineError> {
        Ok(store.post(to, &encode(self)?).await?)
    }
}

/// Whether the inbox would be full if all that it ever took were a message that still waits.
pub(crate) async fn may_be_full(store: &dyn Store, task: TaskId) -> Result<bool, EngineError> {
    reaches_a_limit(store, task, |record| Ok(Some(record.json().len()))).await
}

pub(crate) async fn is_full(
    store: &dyn Store,
    task: TaskId,
    is_answered: impl Fn(&MessageId) -> bool,
) -> Result<bool, EngineError> {
    let size_if_waiting = |record: &Record| match Mail::read(task, record)? {
        Mail::Message(letter) if !is_answered(&letter.id) => {
            Ok(Some(size_of_message(&letter.message)))
        }
        _ => Ok(None),
    };
    reaches_a_limit(store, task, size_if_waiting).await
}

/// Counts the records that `size` gives a size, a page at a time.
async fn reaches_a_limit(
    store: &dyn Store,
    task: TaskId,
    size: impl Fn(&Record) -> Result<Option<usize>, EngineError>,
) -> Result<bool, EngineError> {
    let (mut position, mut count, mut bytes) = (Position::START, 0, 0);
    while count < MAX_WAITING_MESSAGES && bytes < MAX_WAITING_BYTES {
        let page = store.read_inbox(task, position).await?;
        if page.records.is_empty() {
            return Ok(false);
        }
        for record in &page.records {
            if let Some(size) = size(record)? {
                (count, bytes) = (count + 1, bytes + size);
            }
        }
        position = page.next;
    }
    Ok(true)
}

pub(crate) struct Mailbox {
    task: TaskId,
    pub(crate) read_to: Position,
    pub(crate) letters: VecDeque<Letter>,
    pub(crate) cancelled: bool,
    approvals: Vec<(ToolCall, Approval)>,
    pub(crate) children: Vec<TaskId>,
}

impl Mailbox {
    pub(crate) async fn open(store: &dyn Store, task: TaskId) -> Result<Self, EngineError> {
        let mut mailbox = Self {
            task,
            read_to: Position::START,
            letters: VecDeque::new(),
            cancelled: false,
            approvals: Vec::new(),
            children: Vec::new(),
        };
        mailbox.refresh(store).await?;
        Ok(mailbox)
    }

    /// The first answer to a request.
    pub(crate) fn answer_to(&self, call: &ToolCall) -> Option<&Approval> {
        self.approvals.iter().find(|(answered, _)| answered == call).map(|(_, approval)| approval)
    }

    pub(crate) async fn refresh(&mut self, store: &dyn Store) -> Result<(), EngineError> {
        loop {
            let page = store.read_inbox(self.task, self.read_to).await?;
            if page.records.is_empty() {
                return Ok(());
            }
            for record in &page.records {
                match Mail::read(self.task, record)? {
                    Mail::Message(letter) => self.letters.push_back(letter),
                    Mail::Cancel => self.cancelled = true,
                    Mail::Approval { call, approval } => self.approvals.push((call, approval)),
                    Mail::Child { task } => self.children.push(task),
                }
            }
            self.read_to = page.next;
        }
    }
}
