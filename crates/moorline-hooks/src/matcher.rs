use std::{str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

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

    /// Compiles a permission rule such as `Bash(git *)` or `Edit`, to match `Tool(subject)`.
    pub(crate) fn from_rule(rule: &str) -> Result<Self, InvalidMatcher> {
        let (tool, glob) = rule.split_once('(').unwrap_or((rule, "*)"));
        let glob = glob.strip_suffix(')').unwrap_or(glob).replace(":*", "*").replace("**/", "");
        let pieces: Vec<_> =
            glob.trim_start_matches("./").split('*').map(regress::escape).collect();
        // The glob may begin at any word or folder: `cd x && git push` is a `git` command too.
        format!(r"^{}\(([^]*[\s/;&|(])?{}\)$", regress::escape(tool), pieces.join("[^]*")).parse()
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
