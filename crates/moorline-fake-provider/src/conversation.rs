//! A model request, in terms that belong to no wire.

use serde::Serialize;
use serde_json::Value;

/// How the text blocks start that agent CLIs add to user messages by themselves.
const INJECTED: [&str; 7] = [
    "<system-reminder>",
    "<environment_context>",
    "<session_context>",
    "<user_instructions>",
    "<turn_aborted>",
    "# AGENTS.md instructions",
    "[Request interrupted by user",
];

/// What a request shows the model, the same on every wire.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Conversation {
    /// The model asked for.
    pub model: String,
    /// All system and developer text, wherever it stood, and the blocks that agent CLIs inject
    /// into user messages, joined by newlines.
    pub system: String,
    /// The other messages, in order.
    pub messages: Vec<Message>,
    /// The names of the tools on offer.
    pub tools: Vec<String>,
}

/// Who a [`Message`] is from.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The user.
    User,
    /// The model.
    Assistant,
    /// One whole round of tool results.
    Tool,
}

/// One message. A reply that its wire spreads over several items is one message here.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its text blocks, joined by newlines.
    pub text: String,
    /// The readable reasoning sent back with it.
    pub reasoning: String,
    /// Its images.
    pub images: Vec<Image>,
    /// The calls that the model made.
    pub tool_calls: Vec<Call>,
    /// The results, in a [`Role::Tool`] message.
    pub tool_results: Vec<ToolResult>,
}

/// An earlier tool call, as sent back.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Call {
    /// Its id.
    pub id: String,
    /// The tool.
    pub name: String,
    /// Its arguments; a string if they are not JSON.
    pub arguments: Value,
}

/// The result of a tool call.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ToolResult {
    /// The call that it answers.
    pub call_id: String,
    /// Its text.
    pub content: String,
    /// Whether it is marked as an error. Only Anthropic and Gemini have such a mark.
    pub is_error: bool,
}

/// An image in a message or a tool result.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Image {
    /// Such as `image/png`; empty for a link.
    pub media_type: String,
    /// The image in base64, or its link.
    pub data: String,
}

impl Image {
    pub(crate) fn new(media_type: &str, data: &str) -> Self {
        Self { media_type: media_type.into(), data: data.into() }
    }

    pub(crate) fn from_url(url: &str) -> Self {
        let inline = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
        let (media_type, data) = inline.unwrap_or(("", url));
        Self::new(media_type, data)
    }
}

impl Conversation {
    /// The latest text from the user, or `""`.
    pub fn user_text(&self) -> &str {
        self.latest_user().map_or("", |index| &self.messages[index].text)
    }

    /// 1, plus the rounds of tool results since the latest text from the user.
    pub fn step(&self) -> usize {
        1 + self.rounds().count()
    }

    /// The latest round of tool results since the latest text from the user; empty at step 1.
    pub fn tool_results(&self) -> &[ToolResult] {
        self.rounds().next_back().map_or(&[], |round| &round.tool_results)
    }

    /// Every tool result, in order.
    pub fn all_tool_results(&self) -> impl Iterator<Item = &ToolResult> {
        self.messages.iter().flat_map(|message| &message.tool_results)
    }

    /// Every image, in order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(|message| &message.images)
    }

    fn latest_user(&self) -> Option<usize> {
        self.messages.iter().rposition(|m| m.role == Role::User && !m.text.is_empty())
    }

    fn rounds(&self) -> impl DoubleEndedIterator<Item = &Message> {
        self.messages[self.latest_user().unwrap_or(0)..].iter().filter(|m| m.role == Role::Tool)
    }

    /// The last message if it has this role, else a new one.
    pub(crate) fn open(&mut self, role: Role) -> &mut Message {
        if self.messages.last().is_none_or(|message| message.role != role) {
            self.begin(role);
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    fn begin(&mut self, role: Role) {
        self.messages.push(Message {
            role,
            text: String::new(),
            reasoning: String::new(),
            images: Vec::new(),
            tool_calls: Vec::new(),
            tool_results: Vec::new(),
        });
    }

    /// Adds the text and images of one message of a wire, given that wire's name for its role.
    pub(crate) fn add(&mut self, role: &str, texts: &[&str], images: Vec<Image>) {
        let role = match role {
            "system" | "developer" => {
                for text in texts {
                    append(&mut self.system, text);
                }
                return;
            }
            "assistant" | "model" => Role::Assistant,
            _ => Role::User,
        };
        let (injected, own): (Vec<&str>, Vec<&str>) =
            texts.iter().partition(|text| role == Role::User && is_injected(text));
        for text in injected {
            append(&mut self.system, text);
        }
        if own.is_empty() && images.is_empty() {
            return;
        }
        if role == Role::User {
            self.begin(role);
        }
        let message = self.open(role);
        for text in own {
            append(&mut message.text, text);
        }
        message.images.extend(images);
    }

    pub(crate) fn add_call(&mut self, id: &str, name: &str, arguments: &Value) {
        let parsed = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        let arguments = parsed.unwrap_or_else(|| arguments.clone());
        let call = Call { id: id.into(), name: name.into(), arguments };
        self.open(Role::Assistant).tool_calls.push(call);
    }

    pub(crate) fn add_reasoning(&mut self, text: &str) {
        append(&mut self.open(Role::Assistant).reasoning, text);
    }

    pub(crate) fn add_result(
        &mut self,
        call_id: &str,
        (texts, images): (Vec<&str>, Vec<Image>),
        is_error: bool,
    ) {
        let round = self.open(Role::Tool);
        let content = texts.join("\n");
        round.tool_results.push(ToolResult { call_id: call_id.into(), content, is_error });
        round.images.extend(images);
    }
}

fn is_injected(text: &str) -> bool {
    let text = text.trim();
    // A block that only opens with a tag may go on with what the user wrote.
    INJECTED.iter().any(|start| {
        text.starts_with(start) && (!start.starts_with('<') || text.ends_with(&start[1..]))
    })
}

fn append(to: &mut String, text: &str) {
    if !to.is_empty() && !text.is_empty() {
        to.push('\n');
    }
    to.push_str(text);
}
