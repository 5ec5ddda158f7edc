//! Picks the tools that a hook is for, by name.

use std::{str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// The names that a matcher is checked against for misspellings.
const GUARDED_TOOLS: [&str; 10] = [
    "Bash",
    "Edit",
    "MultiEdit",
    "Write",
    "Read",
    "WebFetch",
    "NotebookEdit",
    "shell",
    "files",
    "read",
];

/// Picks tools by name, as Claude Code does: empty or `*` is every tool, `a|b` is those exact
/// names, and anything else is a JavaScript regular expression that may match part of a name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Matcher {
    pattern: String,
    regex: Option<Arc<regress::Regex>>,
}

/// Text that is not a [`Matcher`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the matcher `{pattern}` is not a regular expression: {cause}")]
pub struct InvalidMatcher {
    pattern: String,
    cause: String,
}

impl Matcher {
    pub(crate) fn matches(&self, name: &str) -> bool {
        match (&self.regex, self.pattern.trim()) {
            (Some(regex), _) => regex.find(name).is_some(),
            (None, "" | "*") => true,
            (None, names) => names.split(['|', ',']).any(|listed| listed.trim() == name),
        }
    }

    /// What in it would match no tool, and the tool that was meant. A hook of Claude Code's knows only its names.
    pub(crate) fn misspelling(&self, is_claudes: bool) -> Option<(&str, String)> {
        if let Some(meant) = moorline_config::ascii_form(&self.pattern) {
            return Some((&self.pattern, meant));
        }
        let other_name = |name: &str| match name {
            "exec_command" | "run_shell_command" => Some("Bash"),
            "apply_patch" | "write_file" => Some("Write"),
            "shell" if is_claudes => Some("Bash"),
            "files" if is_claudes => Some("Write"),
            "read" if is_claudes => Some("Read"),
            _ => None,
        };
        // A permission rule belongs in `if`.
        let as_rule = |name: &str| {
            GUARDED_TOOLS.into_iter().find(|tool| name.starts_with(&format!("{tool}(")))
        };
        let meant = |name| {
            other_name(name).or(as_rule(name)).or_else(|| {
                moorline_config::meant_by(name, GUARDED_TOOLS).filter(|_| self.regex.is_none())
            })
        };
        let mut names = self.pattern.split(['|', ',']).map(str::trim);
        // In `Bash|bash` the misspelling does no harm, since the right name is there too.
        names
            .find_map(|name| Some((name, meant(name).filter(|meant| !self.matches(meant))?.into())))
    }
}

impl FromStr for Matcher {
    type Err = InvalidMatcher;

    fn from_str(pattern: &str) -> Result<Self, InvalidMatcher> {
        let plain = pattern.trim() == "*"
            || pattern.chars().all(|c| c.is_ascii_alphanumeric() || "_-|, ".contains(c));
        let regex = (!plain).then(|| regress::Regex::new(pattern)).transpose();
        match regex {
            Ok(regex) => Ok(Self { pattern: pattern.into(), regex: regex.map(Arc::new) }),
            Err(cause) => Err(InvalidMatcher { pattern: pattern.into(), cause: cause.to_string() }),
        }
    }
}

impl TryFrom<String> for Matcher {
    type Error = InvalidMatcher;

    fn try_from(pattern: String) -> Result<Self, InvalidMatcher> {
        pattern.parse()
    }
}

impl From<Matcher> for String {
    fn from(matcher: Matcher) -> Self {
        matcher.pattern
    }
}

impl PartialEq for Matcher {
    fn eq(&self, other: &Self) -> bool {
        self.pattern == other.pattern
    }
}

impl Eq for Matcher {}
