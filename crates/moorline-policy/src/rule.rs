//! One rule: how it is written, and what it matches.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use moorline_backend::{Action, ToolCall};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use crate::{
    Place,
    operations::{MAX_PATH_BYTES, Operation, Operations},
    path_pattern::PathPattern,
};

/// Only `*` is special, since no command holds a NUL.
type Wildcard = WildMatchPattern<'*', '\0'>;

/// Claude Code's names for each kind of tool, and Moorline's.
#[rustfmt::skip]
const TOOLS: &[(ToolKind, &[&str])] = &[
    (ToolKind::Run, &["Bash", "shell"]),
    (ToolKind::Read, &["Read", "read"]),
    (ToolKind::Search, &["Grep", "Glob", "LS"]),
    (ToolKind::Edit, &["Edit", "Write", "MultiEdit", "NotebookEdit", "files"]),
    (ToolKind::Fetch, &["WebFetch"]),
    (ToolKind::WebSearch, &["WebSearch"]),
    (ToolKind::Spawn, &["Agent", "Task", "spawn"]),
    (ToolKind::Named, &["Skill", "skill", "SlashCommand", "PowerShell", "Monitor"]),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum ToolKind {
    Run,
    Read,
    Search,
    Edit,
    Fetch,
    WebSearch,
    Spawn,
    /// Any other tool, which goes by its name.
    Named,
}

/// Names calls as Claude Code's permission rules do: `Bash(git push *)`, `Read(./.env)`, `Edit(/src/**)`,
/// `WebFetch(domain:example.com)`, `mcp__server__tool`, or any tool's bare name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    text: String,
    tool: String,
    kind: ToolKind,
    subject: Subject,
}

/// What is in its parentheses.
#[derive(Clone, Debug)]
enum Subject {
    Any,
    Text(String),
    Path(Box<PathPattern>),
}

/// Text that is not a [`Rule`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidRule {
    /// It does not have a rule's form.
    #[error("the rule `{0}` must be `Tool` or `Tool(pattern)`, such as `Bash(git push *)`")]
    Malformed(String),
    /// Its tool is a misspelling of a known one, and so would match nothing.
    #[error("the rule `{0}` names no tool; did you mean `{1}`?")]
    Misspelt(String, &'static str),
    /// Its tool's name has look-alikes of ASCII characters, such as full-width ones, and so would match nothing.
    #[error("the rule `{0}` has characters that only look like ASCII; did you mean `{1}`?")]
    LookAlike(String, String),
    /// It has a pattern, and its tool is none that takes one.
    #[error(
        "the rule `{0}` has a pattern, which only Bash, Read, Edit, WebFetch, Agent and Skill take"
    )]
    UnknownTool(String),
    /// Its path is longer than any file's. This holds the rule's start.
    #[error("the rule `{0}…` has a path of over {MAX_PATH_BYTES} bytes")]
    TooLong(String),
    /// Its path is no glob.
    #[error("the rule `{0}` has a bad path: {1}")]
    Path(String, #[source] globset::Error),
}

impl FromStr for Rule {
    type Err = InvalidRule;

    fn from_str(text: &str) -> Result<Self, InvalidRule> {
        let text = text.trim().to_owned();
        let malformed = || InvalidRule::Malformed(text.clone());
        let (tool, pattern) = match text.split_once('(') {
            Some((tool, rest)) => {
                (tool.trim(), rest.strip_suffix(')').ok_or_else(malformed)?.trim())
            }
            None => (&*text, "*"),
        };
        if let Some(meant) = moorline_config::ascii_form(tool) {
            return Err(InvalidRule::LookAlike(text, meant));
        }
        if holds_another_rule(pattern)
            || tool.is_empty()
            || !tool.chars().all(|c| c.is_alphanumeric() || "_-*.".contains(c))
        {
            return Err(malformed());
        }
        let known = TOOLS.iter().find(|(_, names)| names.contains(&tool)).map(|(kind, _)| *kind);
        let names = TOOLS.iter().flat_map(|(_, names)| *names).copied();
        if let Some(meant) = moorline_config::meant_by(tool, names) {
            return Err(InvalidRule::Misspelt(text, meant));
        }
        // A bare `NotebookEdit` names that one tool, and not every edit.
        let known = known.filter(|_| tool != "NotebookEdit" || pattern != "*");
        let subject = match (known, pattern) {
            (_, "" | "*") => Subject::Any,
            (None | Some(ToolKind::WebSearch), _) => return Err(InvalidRule::UnknownTool(text)),
            (Some(ToolKind::Read | ToolKind::Search | ToolKind::Edit), path) => {
                if path.len() > MAX_PATH_BYTES {
                    return Err(InvalidRule::TooLong(text.chars().take(60).collect()));
                }
                let path =
                    PathPattern::new(path).map_err(|error| InvalidRule::Path(text.clone(), error));
                Subject::Path(path?.into())
            }
            (Some(ToolKind::Fetch), host) => {
                Subject::Text(host.strip_prefix("domain:").unwrap_or(host).trim().to_lowercase())
            }
            (_, words) => Subject::Text(command_pattern(words)),
        };
        Ok(Self { tool: tool.into(), kind: known.unwrap_or(ToolKind::Named), subject, text })
    }
}

/// Whether several rules were written as one, as in `Bash(ls), Read(a)`. `pattern` is all between the outer parentheses.
fn holds_another_rule(pattern: &str) -> bool {
    let starts_rule = |text: &str| {
        TOOLS.iter().flat_map(|(_, names)| *names).any(|name| text.starts_with(&format!("{name}(")))
    };
    pattern.split(')').skip(1).any(|rest| starts_rule(rest.trim_start_matches([',', ' '])))
}

/// With single spaces, and with the older ending `:*` written as ` *`.
fn command_pattern(words: &str) -> String {
    let words = words.split_whitespace().collect::<Vec<_>>().join(" ");
    match words.strip_suffix(":*").or(words.strip_suffix(": *")) {
        Some(start) => format!("{} *", start.trim_end()),
        None => words,
    }
}

/// What the paths of a rule start from.
#[derive(Clone, Copy)]
pub(crate) struct PathBases<'a> {
    pub(crate) project: &'a Path,
    pub(crate) place: &'a Place,
}

impl Rule {
    /// Whether a call does anything that this names, as a deny rule sees it. Blocks, since it follows links.
    pub fn catches(&self, call: &ToolCall, place: &Place) -> bool {
        self.catches_any(&Operations::of(call, place), PathBases { project: &place.folder, place })
    }

    pub(crate) fn catches_any(&self, operations: &Operations<'_>, bases: PathBases<'_>) -> bool {
        if operations.is_too_intricate {
            // Anything could be in the part that was not followed.
            return self.may_catch(&Action::run(""));
        }
        operations.main.iter().chain(&operations.incidental).any(|operation| {
            match (operation, self.kind, &self.subject) {
                // What may not be read may not be edited, since an edit shows it.
                (
                    Operation::Read(paths),
                    ToolKind::Read | ToolKind::Search,
                    Subject::Path(pattern),
                )
                | (
                    Operation::Edit(paths),
                    ToolKind::Edit | ToolKind::Read,
                    Subject::Path(pattern),
                ) => paths
                    .iter()
                    .any(|path| pattern.matches_loosely(path, bases.project, bases.place)),
                // With no path, the rule is about the tool and not about commands that do the like.
                (Operation::Read(_) | Operation::Edit(_), ..) => false,
                _ => self.covers(operation, bases),
            }
        })
    }

    /// Whether it matches the whole of an operation, as an allow rule must.
    pub(crate) fn covers(&self, operation: &Operation<'_>, bases: PathBases<'_>) -> bool {
        let all_of = |paths: &[PathBuf; 2]| match &self.subject {
            Subject::Path(pattern) => {
                paths.iter().all(|path| pattern.matches_strictly(path, bases.project, bases.place))
            }
            _ => true,
        };
        match (operation, self.kind) {
            (Operation::Run(spellings), ToolKind::Run) => {
                spellings.iter().any(|command| self.has_text(command))
            }
            // With no path, a rule for a search tool is about searches alone, as it is when it denies.
            (Operation::Read(_), ToolKind::Search) if matches!(self.subject, Subject::Any) => false,
            (Operation::Read(paths), ToolKind::Read | ToolKind::Search)
            | (Operation::Edit(paths), ToolKind::Edit) => all_of(paths),
            (Operation::Call(call), _) => self.names(call),
            _ => false,
        }
    }

    /// Whether it is about the call as a whole.
    pub(crate) fn names(&self, call: &ToolCall) -> bool {
        let argument = |keys: &[&str]| {
            keys.iter().find_map(|key| call.arguments[key].as_str()).unwrap_or_default()
        };
        match (&call.action, self.kind) {
            (Action::Run { command, .. }, ToolKind::Run) => match &self.subject {
                Subject::Text(text) => text == command.trim(),
                _ => true,
            },
            (Action::Fetch { url: Some(url), .. }, ToolKind::Fetch) => {
                let url = url::Url::parse(url).ok();
                self.has_text(
                    url.as_ref()
                        .and_then(url::Url::host_str)
                        .unwrap_or_default()
                        .trim_end_matches('.'),
                )
            }
            (Action::Spawn, ToolKind::Spawn) => {
                self.has_text(argument(&["subagent_type", "agent_name"]))
            }
            (Action::Mcp { server, tool, .. }, ToolKind::Named) => {
                self.has_name(&format!("mcp__{server}"))
                    || self.has_name(&format!("mcp__{server}__{tool}"))
            }
            (Action::Ask { .. }, ToolKind::Named) => {
                ["ask_user", "AskUserQuestion", &call.name].iter().any(|name| self.has_name(name))
            }
            (_, ToolKind::Named) => {
                self.has_name(&call.name) && self.has_text(argument(&["skill", "name", "command"]))
            }
            (action, _) => matches!(self.subject, Subject::Any) && self.is_for(action),
        }
    }

    /// Whether it could catch an action of this kind.
    pub(crate) fn may_catch(&self, action: &Action) -> bool {
        let is_by_path = matches!(self.subject, Subject::Path(_));
        match (action, self.kind) {
            (Action::Run { .. } | Action::Edit { .. }, ToolKind::Read)
            | (Action::Run { .. }, ToolKind::Edit) => is_by_path,
            (Action::Mcp { .. }, ToolKind::Named) if self.tool.starts_with("mcp__") => true,
            (Action::Other, ToolKind::Named) => true,
            (_, ToolKind::Named) => self.tool == "*",
            _ => self.is_for(action),
        }
    }

    fn is_for(&self, action: &Action) -> bool {
        matches!(
            (action, self.kind),
            (Action::Run { .. }, ToolKind::Run)
                | (Action::Read { .. } | Action::Search { .. }, ToolKind::Read)
                | (Action::Search { .. }, ToolKind::Search)
                | (Action::Edit { .. }, ToolKind::Edit)
                | (Action::Fetch { url: Some(_), .. }, ToolKind::Fetch)
                | (Action::Fetch { url: None, .. }, ToolKind::WebSearch)
                | (Action::Spawn, ToolKind::Spawn)
        )
    }

    fn has_name(&self, name: &str) -> bool {
        // Codex writes `-` as `_`.
        Wildcard::new_case_insensitive(&self.tool.replace('-', "_"))
            .matches(&name.replace('-', "_"))
    }

    /// `git push *` also means `git push` alone.
    fn has_text(&self, text: &str) -> bool {
        let Subject::Text(pattern) = &self.subject else { return true };
        let unquoted = shlex::split(pattern).map(|words| words.join(" "));
        let matches = |pattern: &str| Wildcard::new(pattern).matches(text);
        let matches_or_bare =
            |pattern: &str| matches(pattern) || pattern.strip_suffix(" *").is_some_and(matches);
        matches_or_bare(pattern) || unquoted.is_some_and(|unquoted| matches_or_bare(&unquoted))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Rule {}

impl TryFrom<String> for Rule {
    type Error = InvalidRule;

    fn try_from(text: String) -> Result<Self, InvalidRule> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.text
    }
}
