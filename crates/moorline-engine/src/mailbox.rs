//! What other processes say to a task, and the fold over it.

use std::collections::{HashMap, HashSet, VecDeque};

use moorline_backend::{Action, Approval, ToolCall, Usage, UserMessage};
use moorline_store::{Position, Record, Store, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    EngineError, MessageId, Spend, TaskOptions, damage,
    error::encode,
    record::{self, Read},
};

/// How many standing answers another task can take over.
const MAX_STANDING: usize = 128;

pub(crate) fn size_of_message(message: &UserMessage) -> usize {
    message.text.len() + message.images.iter().map(|image| image.base64.len()).sum::<usize>()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Letter {
    pub(crate) id: MessageId,
    pub(crate) message: UserMessage,
    pub(crate) steer: bool,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub(crate) annotations: Value,
}

impl Letter {
    pub(crate) fn for_agent(&self) -> UserMessage {
        self.message.clone().with_id(self.id.as_str())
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
        /// Whether it also answers later calls that do the same.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        always: bool,
        #[serde(default, skip_serializing_if = "Value::is_null")]
        annotations: Value,
    },
    /// Children register by mail, so that closing the inbox also stops new ones.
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

impl Mail {
    /// `None` for a record of a later release that may be skipped.
    pub(crate) fn read(task: TaskId, record: &Record) -> Result<Option<Self>, EngineError> {
        Ok(match record::read(task, "inbox record", record)? {
            Read::Known(mail) => Some(mail),
            Read::Skipped(_) => None,
        })
    }

    pub(crate) async fn post(&self, store: &dyn Store, to: TaskId) -> Result<(), EngineError> {
        Ok(store.post(to, &encode(self)?).await?)
    }
}

/// The first message with this id after `from`.
pub(crate) async fn find_letter(
    store: &dyn Store,
    task: TaskId,
    id: &MessageId,
    mut from: Position,
) -> Result<Option<Letter>, EngineError> {
    loop {
        let page = store.read_inbox(task, from).await?;
        if page.records.is_empty() {
            return Ok(None);
        }
        for record in &page.records {
            match Mail::read(task, record)? {
                Some(Mail::Message(letter)) if letter.id == *id => return Ok(Some(letter)),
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
        _ if is_vague(call) => json!([call.name, call.arguments]),
        action => json!(action),
    })
}

fn is_vague(call: &ToolCall) -> bool {
    matches!(&call.action, Action::Edit { paths, .. } if paths.is_empty())
}

fn digest_of(mut value: Value) -> CallDigest {
    value.sort_all_objects();
    Sha256::digest(value.to_string()).into()
}

pub(crate) struct Mailbox {
    task: TaskId,
    pub(crate) read_to: Position,
    pub(crate) letters: VecDeque<Letter>,
    /// The messages that are not kept when they come, or come again. `None` if none is kept.
    seen: Option<HashSet<MessageId>>,
    pub(crate) cancelled: bool,
    approvals: HashMap<CallDigest, Approval>,
    /// What was stored with answers, until the driver has prepared for them. Kept only where messages are.
    pub(crate) unprepared: VecDeque<Value>,
    /// The answers that stand for later calls too, the oldest first.
    pub(crate) standing: VecDeque<(ToolCall, Approval)>,
    pub(crate) children: Vec<TaskId>,
    pub(crate) removed_children: HashMap<TaskId, Spend>,
    /// The latest agent that the task was told to move to, and how many such orders there have been.
    pub(crate) chosen_agent: Option<(Box<TaskOptions>, u64)>,
}

impl Mailbox {
    /// One that has read nothing yet, and that will keep no message.
    pub(crate) fn new(task: TaskId) -> Self {
        Self {
            task,
            read_to: Position::START,
            letters: VecDeque::new(),
            seen: None,
            cancelled: false,
            approvals: HashMap::new(),
            unprepared: VecDeque::new(),
            standing: VecDeque::new(),
            children: Vec::new(),
            removed_children: HashMap::new(),
            chosen_agent: None,
        }
    }

    /// Keeps the first copy of each message but these.
    pub(crate) fn with_letters_except(self, ids: impl IntoIterator<Item = MessageId>) -> Self {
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
                if let Some(mail) = Mail::read(self.task, record)? {
                    self.apply(mail);
                }
            }
            self.read_to = page.next;
        }
    }

    fn apply(&mut self, mail: Mail) {
        match mail {
            Mail::Message(letter) => {
                if self.seen.as_mut().is_some_and(|seen| seen.insert(letter.id.clone())) {
                    self.letters.push_back(letter);
                }
            }
            Mail::Cancel => self.cancelled = true,
            Mail::Approval { call, approval, always, annotations } => {
                if self.seen.is_some() && !annotations.is_null() {
                    self.unprepared.push_back(annotations);
                }
                let first = self.approvals.entry(digest(&call)).or_insert(approval.clone());
                if always && *first == approval {
                    self.approvals.entry(digest_of_kind(&call)).or_insert(approval.clone());
                    self.keep_standing(call, approval);
                }
            }
            Mail::Child { task } => self.children.push(task),
            Mail::ChildRemoved { task, usage, cost_usd } => {
                self.removed_children.insert(task, Spend { usage, cost_usd });
            }
            Mail::Agent { options } => {
                let earlier = self.chosen_agent.as_ref().map_or(0, |(_, count)| *count);
                self.chosen_agent = Some((options, earlier + 1));
            }
        }
    }

    fn keep_standing(&mut self, mut call: ToolCall, approval: Approval) {
        // They may be large, and seldom say what kind of call it is.
        if !is_vague(&call) {
            call.arguments = Value::Null;
        }
        if self.standing.len() == MAX_STANDING {
            self.standing.pop_front();
        }
        self.standing.push_back((call, approval));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mailbox() -> Mailbox {
        Mailbox::new(TaskId::derived(moorline_store::WorkspaceKey::of("/".as_ref()), &[]))
    }

    fn letter(id: &str, text: &str) -> Mail {
        let annotations = Value::Null;
        Mail::Message(Letter { id: id.into(), message: text.into(), steer: false, annotations })
    }

    #[test]
    fn only_the_first_copy_of_an_unanswered_message_is_kept() {
        let mut mailbox = mailbox().with_letters_except(["answered".into()]);
        for mail in [letter("answered", "old"), letter("a", "first"), letter("a", "copy")] {
            mailbox.apply(mail);
        }
        let texts: Vec<_> = mailbox.letters.iter().map(|letter| &letter.message.text).collect();
        assert_eq!(texts, ["first"]);
    }

    #[test]
    fn the_first_answer_counts_and_only_for_the_very_same_call() {
        let call = |command| ToolCall::new("id", "shell", json!({"command": command}));
        let mut mailbox = mailbox();
        for approval in [Approval::Allow, Approval::Deny { reason: "late".into() }] {
            mailbox.apply(Mail::Approval {
                call: call("ls"),
                approval,
                always: false,
                annotations: Value::Null,
            });
        }
        assert_eq!(mailbox.answer_to(&call("ls")), Some(&Approval::Allow));
        assert_eq!(mailbox.answer_to(&call("rm")), None);
    }
}
