//! A task's inbox: the records that any process may post to it, and the state that reading them gives.

use std::collections::{HashMap, HashSet, VecDeque};

use moorline_backend::{Action, Approval, ToolCall, Usage, UserMessage};
use moorline_store::{Position, Record as StoredRecord, Store, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    EngineError, MessageId, Spend, TaskOptions, damage,
    error::encode,
    record::{self, Read},
};

/// How many of a task's [standing answers](InboxState::always_answers) another task can take over.
const MAX_ALWAYS_ANSWERS: usize = 128;

/// A message as it is stored in the inbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct InboxMessage {
    pub(crate) id: MessageId,
    pub(crate) message: UserMessage,
    pub(crate) steer: bool,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub(crate) annotations: Value,
}

impl InboxMessage {
    pub(crate) fn for_agent(&self) -> UserMessage {
        self.message.clone().with_id(self.id.as_str())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum InboxRecord {
    Message(InboxMessage),
    Cancel,
    Approval {
        /// The whole call: if a power loss takes the request, the model may ask for another under the same id.
        call: ToolCall,
        #[serde(flatten)]
        approval: Approval,
        /// Whether it also answers later calls that do the same.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        always: bool,
        #[serde(default, skip_serializing_if = "Value::is_null")]
        annotations: Value,
    },
    /// Children register through the inbox, so that closing it also stops new ones.
    Child {
        task: TaskId,
    },
    /// What a child that is being removed has spent, with its descendants.
    ChildRemoved {
        task: TaskId,
        usage: Usage,
        cost_usd: Option<f64>,
    },
    /// Another agent is to do the rest.
    Agent {
        options: Box<TaskOptions>,
    },
}

impl InboxRecord {
    /// `None` for a record of a later release that may be skipped.
    pub(crate) fn read(task: TaskId, record: &StoredRecord) -> Result<Option<Self>, EngineError> {
        Ok(match record::read(task, "inbox record", record)? {
            Read::Known(posted) => Some(posted),
            Read::Skipped(_) => None,
        })
    }

    pub(crate) async fn post(&self, store: &dyn Store, to: TaskId) -> Result<(), EngineError> {
        Ok(store.post(to, &encode(self)?).await?)
    }
}

/// The first message with this id after `from`.
pub(crate) async fn find_message(
    store: &dyn Store,
    task: TaskId,
    id: &MessageId,
    mut from: Position,
) -> Result<Option<InboxMessage>, EngineError> {
    loop {
        let page = store.read_inbox(task, from).await?;
        if page.records.is_empty() {
            return Ok(None);
        }
        for record in &page.records {
            match InboxRecord::read(task, record)? {
                Some(InboxRecord::Message(sent)) if sent.id == *id => return Ok(Some(sent)),
                _ => {}
            }
        }
        from = page.next;
    }
}

/// Stands for a whole call, whose arguments may be large.
type CallDigest = [u8; 32];

pub(crate) fn digest(call: &ToolCall) -> CallDigest {
    digest_of(json!([call.id, call.name, call.arguments]))
}

/// Equal for calls that run one command, touch the same files, or use one tool whose doings are not known.
fn digest_of_kind(call: &ToolCall) -> CallDigest {
    digest_of(match &call.action {
        Action::Other | Action::Spawn => json!(call.name),
        _ if is_edit_without_paths(call) => json!([call.name, call.arguments]),
        action => json!(action),
    })
}

fn is_edit_without_paths(call: &ToolCall) -> bool {
    matches!(&call.action, Action::Edit { paths, .. } if paths.is_empty())
}

fn digest_of(mut value: Value) -> CallDigest {
    value.sort_all_objects();
    Sha256::digest(value.to_string()).into()
}

/// What a task's inbox says, as far as it has been read.
pub(crate) struct InboxState {
    task: TaskId,
    pub(crate) read_to: Position,
    /// The inbox has been closed at `read_to`, so there will be nothing more to read.
    pub(crate) is_complete: bool,
    pub(crate) messages: VecDeque<InboxMessage>,
    /// The ids of the messages to skip: those that were answered earlier, and those already read. `None` if this reader
    /// keeps no messages at all.
    seen: Option<HashSet<MessageId>>,
    pub(crate) cancelled: bool,
    approvals: HashMap<CallDigest, Approval>,
    /// What was stored with answers, until the driver has prepared for them. Kept only where messages are.
    pub(crate) unprepared: VecDeque<Value>,
    /// The answers that stand for later calls too, the oldest first.
    pub(crate) always_answers: VecDeque<(ToolCall, Approval)>,
    pub(crate) children: Vec<TaskId>,
    pub(crate) removed_children: HashMap<TaskId, Spend>,
    /// The latest agent that the task was told to move to, and how many such orders there have been.
    pub(crate) chosen_agent: Option<(Box<TaskOptions>, u64)>,
}

impl InboxState {
    /// One that has read nothing yet, and that will keep no message.
    pub(crate) fn new(task: TaskId) -> Self {
        Self {
            task,
            read_to: Position::START,
            is_complete: false,
            messages: VecDeque::new(),
            seen: None,
            cancelled: false,
            approvals: HashMap::new(),
            unprepared: VecDeque::new(),
            always_answers: VecDeque::new(),
            children: Vec::new(),
            removed_children: HashMap::new(),
            chosen_agent: None,
        }
    }

    /// Keeps the first copy of each message but these.
    pub(crate) fn with_messages_except(self, ids: impl IntoIterator<Item = MessageId>) -> Self {
        Self { seen: Some(ids.into_iter().collect()), ..self }
    }

    pub(crate) async fn read(mut self, store: &dyn Store) -> Result<Self, EngineError> {
        self.refresh(store).await.map(|()| self)
    }

    /// The first answer to a request.
    pub(crate) fn answer_to(&self, call: &ToolCall) -> Option<&Approval> {
        if self.approvals.is_empty() {
            return None;
        }
        self.approvals.get(&digest(call)).or_else(|| self.approvals.get(&digest_of_kind(call)))
    }

    /// Reads what has come since. After an error it still holds all that came before the trouble.
    pub(crate) async fn refresh(&mut self, store: &dyn Store) -> Result<(), EngineError> {
        if self.is_complete {
            return Ok(());
        }
        match self.read_on(store).await {
            Err(error) => damage::unless_given_up(store, self.task, error).await,
            read => read,
        }
    }

    async fn read_on(&mut self, store: &dyn Store) -> Result<(), EngineError> {
        loop {
            let page = store.read_inbox(self.task, self.read_to).await?;
            if page.records.is_empty() {
                return Ok(());
            }
            for record in &page.records {
                if let Some(posted) = InboxRecord::read(self.task, record)? {
                    self.apply(posted);
                }
            }
            self.read_to = page.next;
        }
    }

    fn apply(&mut self, posted: InboxRecord) {
        match posted {
            InboxRecord::Message(sent) => {
                if self.seen.as_mut().is_some_and(|seen| seen.insert(sent.id.clone())) {
                    self.messages.push_back(sent);
                }
            }
            InboxRecord::Cancel => self.cancelled = true,
            InboxRecord::Approval { call, approval, always, annotations } => {
                if self.seen.is_some() && !annotations.is_null() {
                    self.unprepared.push_back(annotations);
                }
                let first = self.approvals.entry(digest(&call)).or_insert(approval.clone());
                if always && *first == approval {
                    self.approvals.entry(digest_of_kind(&call)).or_insert(approval.clone());
                    self.keep_always_answer(call, approval);
                }
            }
            InboxRecord::Child { task } => self.children.push(task),
            InboxRecord::ChildRemoved { task, usage, cost_usd } => {
                self.removed_children.insert(task, Spend { usage, cost_usd });
            }
            InboxRecord::Agent { options } => {
                let earlier = self.chosen_agent.as_ref().map_or(0, |(_, count)| *count);
                self.chosen_agent = Some((options, earlier + 1));
            }
        }
    }

    fn keep_always_answer(&mut self, mut call: ToolCall, approval: Approval) {
        // The arguments may be large, and are needed only where the action does not say what the call does.
        if !is_edit_without_paths(&call) {
            call.arguments = Value::Null;
        }
        if self.always_answers.len() == MAX_ALWAYS_ANSWERS {
            self.always_answers.pop_front();
        }
        self.always_answers.push_back((call, approval));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inbox() -> InboxState {
        InboxState::new(TaskId::derived(moorline_store::WorkspaceKey::of("/".as_ref()), &[]))
    }

    fn message_record(id: &str, text: &str) -> InboxRecord {
        let annotations = Value::Null;
        InboxRecord::Message(InboxMessage {
            id: id.into(),
            message: text.into(),
            steer: false,
            annotations,
        })
    }

    #[test]
    fn only_the_first_copy_of_an_unanswered_message_is_kept() {
        let mut inbox = inbox().with_messages_except(["answered".into()]);
        for posted in [
            message_record("answered", "old"),
            message_record("a", "first"),
            message_record("a", "copy"),
        ] {
            inbox.apply(posted);
        }
        let texts: Vec<_> = inbox.messages.iter().map(|sent| &sent.message.text).collect();
        assert_eq!(texts, ["first"]);
    }

    #[test]
    fn the_first_answer_counts_and_only_for_the_very_same_call() {
        let call = |command| ToolCall::new("id", "shell", json!({"command": command}));
        let mut inbox = inbox();
        for approval in [Approval::Allow, Approval::Deny { reason: "late".into() }] {
            inbox.apply(InboxRecord::Approval {
                call: call("ls"),
                approval,
                always: false,
                annotations: Value::Null,
            });
        }
        assert_eq!(inbox.answer_to(&call("ls")), Some(&Approval::Allow));
        assert_eq!(inbox.answer_to(&call("rm")), None);
    }
}
