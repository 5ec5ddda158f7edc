//! Which reply answers which request.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use crate::queue::Queue;
use crate::reply::CheckedReply;
use crate::{Reply, Request, Wire};

pub(crate) const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 256 << 20;

/// The first matching rule answers, else the next ordered reply, else the default, else HTTP 500.
/// An ordered reply may be [kept for a certain request](Reply::expecting).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Script {
    rules: Vec<(When, Arc<Reply>)>,
    pub(crate) replies: Queue,
    default: Option<Arc<Reply>>,
}

impl Script {
    /// A script with no replies.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a rule, which answers every request that it matches.
    pub fn rule(mut self, when: When, reply: Reply) -> Self {
        self.rules.push((when, Arc::new(reply)));
        self
    }

    /// Adds an ordered reply, which is used once.
    pub fn reply(mut self, reply: Reply) -> Self {
        self.replies.push(reply);
        self
    }

    /// Sets the reply for requests that nothing else answers.
    pub fn default_reply(mut self, reply: Reply) -> Self {
        self.default = Some(Arc::new(reply));
        self
    }

    /// Reads a script file or a recording: JSON, with comments and trailing commas allowed.
    ///
    /// # Errors
    /// [`ScriptError::Read`] if the file cannot be read or is over 256 MiB, and otherwise as [`parse`](Self::parse).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ScriptError> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        let read = File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .and_then(|length| match length as u64 {
                ..=MAX_FILE_BYTES => Ok(()),
                _ => Err(io::Error::other("it is larger than the limit of 256 MiB")),
            });
        read.map_err(|cause| ScriptError::Read { path: path.into(), cause })?;
        let text = std::str::from_utf8(&bytes).map_err(|error| {
            let lines = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
            invalid(path, lines, "this is not UTF-8 text; save the file as UTF-8")
        })?;
        Self::parse_named(text, path)
    }

    /// Parses the text of a script file.
    ///
    /// # Errors
    /// [`ScriptError::Invalid`], with the line, for bad JSON, an unknown key, keys that contradict each other or a
    /// newer format.
    pub fn parse(text: &str) -> Result<Self, ScriptError> {
        Self::parse_named(text, Path::new("script"))
    }

    fn parse_named(text: &str, path: &Path) -> Result<Self, ScriptError> {
        let text = text.trim_start_matches('\u{feff}');
        let file: Option<ScriptFile> =
            jsonc_parser::parse_to_serde_value(text, &Default::default())
                .map_err(|error| invalid(path, error.line_display(), error.kind()))?;
        let file = file.ok_or_else(|| {
            invalid(path, 1, r#"the script is empty; try {"default": {"text": "done"}}"#)
        })?;
        if file.format > FORMAT {
            let cause = format!("format {} is newer than this version reads", file.format);
            return Err(invalid(path, 1, cause));
        }
        let mut script = Self {
            rules: file.rules.into_iter().map(|rule| (rule.when, rule.reply.0.into())).collect(),
            replies: Queue::default(),
            default: file.default.map(|reply| reply.0.into()),
        };
        for CheckedReply(reply) in file.replies {
            script.replies.push(reply);
        }
        Ok(script)
    }

    /// The error shows how the request differs from what the ordered replies expect.
    pub(crate) fn answer(&mut self, request: &Request) -> Result<Option<Arc<Reply>>, String> {
        if let Some((_, reply)) = self.rules.iter().find(|(when, _)| when.matches(request)) {
            return Ok(Some(Arc::clone(reply)));
        }
        Ok(self.replies.take(request.conversation())?.or_else(|| self.default.clone()))
    }
}

impl<R: IntoIterator<Item = Reply>> From<R> for Script {
    /// A script of ordered replies.
    fn from(replies: R) -> Self {
        replies.into_iter().fold(Self::new(), Self::reply)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object with `rules`, `replies` or `default`")]
struct ScriptFile {
    format: u32,
    /// For the reader of a script; an export says here what it could not replay.
    #[serde(rename = "notes")]
    _notes: Vec<String>,
    rules: Vec<Rule>,
    replies: Vec<CheckedReply>,
    default: Option<Unordered>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rule with `when` and `reply`")]
struct Rule {
    #[serde(default)]
    when: When,
    reply: Unordered,
}

/// A rule's reply or the default, where an expectation would be ignored.
#[derive(Deserialize)]
#[serde(try_from = "CheckedReply")]
struct Unordered(Reply);

impl TryFrom<CheckedReply> for Unordered {
    type Error = &'static str;

    fn try_from(CheckedReply(reply): CheckedReply) -> Result<Self, Self::Error> {
        match reply.expect {
            None => Ok(Self(reply)),
            Some(_) => Err("`expect` is only for the ordered `replies`; a rule has `when`"),
        }
    }
}

/// The conditions of a rule. All that are set must hold. They read only the request, so a rule
/// gives the same answer to a retry and to parallel clients.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct When {
    user_contains: Option<String>,
    step: Option<usize>,
    system_contains: Option<String>,
    tool_result_contains: Option<String>,
    tool_offered: Option<String>,
    model: Option<String>,
    wire: Option<Wire>,
}

impl When {
    /// Matches every request.
    pub fn new() -> Self {
        Self::default()
    }

    /// The [latest text from the user](crate::Conversation::user_text) contains this.
    pub fn user_contains(self, text: impl Into<String>) -> Self {
        Self { user_contains: Some(text.into()), ..self }
    }

    /// The request is at this [step](crate::Conversation::step).
    pub fn step(self, step: usize) -> Self {
        Self { step: Some(step), ..self }
    }

    /// The system text contains this.
    pub fn system_contains(self, text: impl Into<String>) -> Self {
        Self { system_contains: Some(text.into()), ..self }
    }

    /// One of the [latest tool results](crate::Conversation::tool_results) contains this.
    pub fn tool_result_contains(self, text: impl Into<String>) -> Self {
        Self { tool_result_contains: Some(text.into()), ..self }
    }

    /// The request offers a tool of this name.
    pub fn tool_offered(self, name: impl Into<String>) -> Self {
        Self { tool_offered: Some(name.into()), ..self }
    }

    /// The request asks for this model.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// The request came in on this wire.
    pub fn wire(self, wire: Wire) -> Self {
        Self { wire: Some(wire), ..self }
    }

    /// Whether every condition holds.
    pub fn matches(&self, request: &Request) -> bool {
        let seen = request.conversation();
        let in_results = |text| seen.tool_results().iter().any(|r| r.content.contains(text));
        self.wire.is_none_or(|wire| request.wire() == Some(wire))
            && self.step.is_none_or(|step| seen.step() == step)
            && self.model.as_ref().is_none_or(|model| seen.model == *model)
            && self.user_contains.as_ref().is_none_or(|text| seen.user_text().contains(text))
            && self.system_contains.as_ref().is_none_or(|text| seen.system.contains(text))
            && self.tool_offered.as_ref().is_none_or(|name| seen.tools.contains(name))
            && self.tool_result_contains.as_ref().is_none_or(in_results)
    }
}

/// Why a script could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ScriptError {
    /// The file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        #[source]
        cause: io::Error,
    },
    /// The text is not a script.
    #[error("{}:{line}: {cause}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong there.
        cause: String,
    },
}

fn invalid(path: &Path, line: usize, cause: impl ToString) -> ScriptError {
    ScriptError::Invalid { path: path.into(), line, cause: cause.to_string() }
}
