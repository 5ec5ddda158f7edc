//! One hook: its command, its event and whose it is.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use moorline_policy::Rule;
use serde::{Deserialize, Serialize};

use crate::Matcher;

/// When a hook runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HookEvent {
    /// Before a session's first turn.
    #[serde(alias = "SessionStart")]
    SessionStart,
    /// When a session ends.
    #[serde(alias = "SessionEnd")]
    SessionEnd,
    /// Before a prompt reaches the model. A guard.
    #[serde(alias = "UserPromptSubmit", alias = "user_prompt_submit")]
    PromptSubmit,
    /// Before a tool call. A guard.
    #[default]
    #[serde(alias = "PreToolUse", alias = "pre_tool_use")]
    BeforeTool,
    /// After a tool call.
    #[serde(alias = "PostToolUse", alias = "post_tool_use")]
    AfterTool,
    /// When a turn completes.
    #[serde(alias = "Stop")]
    Stop,
}

impl HookEvent {
    /// Whether its hooks can stop what is about to happen.
    pub fn is_guard(self) -> bool {
        matches!(self, Self::PromptSubmit | Self::BeforeTool)
    }
}

/// Whose hook it is, which decides how far it is trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// The user's, or the host program's.
    User,
    /// A project's that the user has trusted.
    TrustedProject,
    /// A project's that nobody has vouched for. It should be run in a sandbox.
    Project,
}

/// The conventions that a hook was written to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Dialect {
    Moorline,
    Claude {
        /// Claude Code has separate events for calls that worked and calls that failed.
        on_failure: bool,
        /// Its `if` as the first release stored it, compiled to match `Tool(subject)`.
        condition: Option<Matcher>,
        /// Its `if`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rule: Option<Box<Rule>>,
        /// Its `async`: nothing waits for it, so it decides nothing.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        in_background: bool,
    },
}

/// A program to run at an event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Hook {
    pub(crate) name: String,
    pub(crate) event: HookEvent,
    pub(crate) command: Vec<String>,
    pub(crate) matcher: Option<Matcher>,
    pub(crate) timeout: Duration,
    pub(crate) origin: Origin,
    pub(crate) dialect: Dialect,
    pub(crate) plugin: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) project: Option<PathBuf>,
    /// Whether it is from a file that Claude Code reads too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_in_claude_settings: bool,
    #[serde(skip)]
    pub(crate) view: View,
}

/// What one run of a hook finds at the path of the user's project, when the session works in a copy of that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum View {
    /// The project, which the run has no reason to look at.
    #[default]
    AsItIs,
    /// The project, which it may not change.
    Original,
    /// The copy.
    CopyAsOriginal,
}

impl Hook {
    /// The user's hook, for every tool, with a minute to run. `command` is a program and its
    /// arguments; no shell reads it.
    pub fn new(
        name: impl Into<String>,
        event: HookEvent,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            name: name.into(),
            event,
            command: command.into_iter().map(Into::into).collect(),
            matcher: None,
            timeout: Duration::from_secs(60),
            origin: Origin::User,
            dialect: Dialect::Moorline,
            plugin: None,
            project: None,
            is_in_claude_settings: false,
            view: View::AsItIs,
        }
    }

    /// Limits it to some tools.
    pub fn matcher(mut self, matcher: Matcher) -> Self {
        self.matcher = Some(matcher);
        self
    }

    /// Sets how long it may run.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// When it runs.
    pub fn event(&self) -> HookEvent {
        self.event
    }

    /// Whose it is.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// The folder that it was written for, if that [encloses](crate::HookRegistry::append)
    /// the project.
    pub fn project(&self) -> Option<&Path> {
        self.project.as_deref()
    }

    /// Whether this run is in the user's project or takes its scripts from there, although the session works in a
    /// [copy](crate::HookContext::copy). It must then not be able to change the project.
    pub fn uses_original(&self) -> bool {
        self.view == View::Original
    }

    /// Whether this run is given the paths of the user's project, and must find the session's
    /// [copy](crate::HookContext::copy) there, as with [`SandboxPolicy::show_at`](moorline_process::SandboxPolicy::show_at).
    pub fn needs_copy_as_original(&self) -> bool {
        self.view == View::CopyAsOriginal
    }

    /// The program and its arguments.
    pub fn command(&self) -> &[String] {
        &self.command
    }

    /// Whether the two run the same command at the same calls, wherever they were read from.
    pub(crate) fn does_the_same_as(&self, other: &Self) -> bool {
        self.event == other.event
            && self.command == other.command
            && self.matcher == other.matcher
            && self.dialect == other.dialect
    }

    pub(crate) fn is_in_background(&self) -> bool {
        matches!(self.dialect, Dialect::Claude { in_background: true, .. })
    }
}
