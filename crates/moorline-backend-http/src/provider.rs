//! The providers: their names, addresses and wire formats, and the errors of choosing one.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use url::Url;

const OPENAI_KEY: &str = "OPENAI_API_KEY";
const ANTHROPIC_KEY: &str = "ANTHROPIC_API_KEY";

/// Servers that hold one model accept any name. For Codex it stands for the first that the account has.
pub(crate) const UNNAMED_MODEL: &str = "default";

/// A kind of model provider.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Provider {
    /// Any server that speaks Chat Completions.
    Chat,
    /// OpenAI, over Responses.
    OpenAi,
    /// Anthropic, over Messages.
    Anthropic,
    /// The Codex backend, with a ChatGPT sign-in.
    Codex,
}

impl Provider {
    /// The name used in flags and files.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::OpenAi => "openai",
            Self::Anthropic => "anthropic",
            Self::Codex => "codex",
        }
    }

    /// The model used when none is named.
    pub(crate) fn default_model(self) -> &'static str {
        match self {
            Self::Chat | Self::Codex => UNNAMED_MODEL,
            Self::OpenAi => "gpt-5.5",
            Self::Anthropic => "claude-opus-5-6",
        }
    }

    pub(crate) fn default_base_url(self) -> Option<&'static str> {
        match self {
            Self::Chat => None,
            Self::OpenAi => Some("https://api.openai.com"),
            Self::Anthropic => Some("https://api.anthropic.com"),
            Self::Codex => Some("https://chatgpt.com"),
        }
    }

    /// The vendor's own variables for its key and its base URL.
    pub(crate) fn vendor_variables(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::OpenAi => Some((OPENAI_KEY, "OPENAI_BASE_URL")),
            Self::Anthropic => Some((ANTHROPIC_KEY, "ANTHROPIC_BASE_URL")),
            Self::Chat | Self::Codex => None,
        }
    }

    /// The path of model requests below a base URL, however much of it the user typed.
    pub(crate) fn request_path(self, url: &Url) -> String {
        let route = match self {
            Self::Chat => "/chat/completions",
            Self::OpenAi | Self::Codex => "/responses",
            Self::Anthropic => "/messages",
        };
        let base = url.path().trim_end_matches('/');
        let is_version = |segment: &str| matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]);
        match self {
            _ if base.ends_with(route) => base.to_owned(),
            Self::Codex => match base.trim_end_matches("/v1") {
                "" => format!("/backend-api/codex{route}"),
                root => format!("{root}{route}"),
            },
            Self::Anthropic => format!("{}/v1{route}", base.trim_end_matches("/v1")),
            _ if base.split('/').any(is_version) || has_api_version(url) => {
                format!("{base}{route}")
            }
            _ => format!("{base}/v1{route}"),
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Provider {
    type Err = SelectError;

    fn from_str(name: &str) -> Result<Self, SelectError> {
        [Self::Chat, Self::OpenAi, Self::Anthropic, Self::Codex]
            .into_iter()
            .find(|provider| provider.as_str().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| SelectError::UnknownProvider(name.to_owned()))
    }
}

/// Why no endpoint could be chosen. Each message says what to set.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectError {
    /// Nothing names a provider.
    #[error(
        "no model provider is set up: set ANTHROPIC_API_KEY or OPENAI_API_KEY, \
         or give --base-url (or MOORLINE_BASE_URL) for a Chat Completions server"
    )]
    NoProvider,
    /// The name is not that of a provider.
    #[error("unknown provider `{0}`; use chat, openai, anthropic or codex")]
    UnknownProvider(String),
    /// Chat Completions has no server of its own.
    #[error("the chat provider needs a server: give --base-url or set MOORLINE_BASE_URL")]
    NoBaseUrl,
    /// A hosted provider was chosen, and there is no key for it.
    #[error("the {provider} provider needs a key: set {variable} or MOORLINE_API_KEY")]
    #[non_exhaustive]
    NoKey {
        /// The provider.
        provider: Provider,
        /// The vendor's variable.
        variable: &'static str,
    },
    /// Codex was chosen with no place for its tokens.
    #[error("the codex provider needs a token file to sign in with")]
    NoTokenFile,
    /// A URL cannot be used.
    #[error("`{0}` is not an http:// or https:// URL such as http://localhost:8080/v1")]
    BadUrl(String),
    /// The key cannot be sent in a header.
    #[error("the API key holds a line break or another character that no key has; set it again")]
    BadKey,
    /// A header cannot be sent. Its value is not shown, since it may be a secret.
    #[error("the header `{name}` cannot be sent: {reason}")]
    #[non_exhaustive]
    BadHeader {
        /// Its name, or the variable that it came from.
        name: String,
        /// What is wrong with it.
        reason: &'static str,
    },
}

/// The format of a provider's requests and replies. It is stored with each reply.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wire {
    Chat,
    Responses,
    Anthropic,
    Codex,
}

impl Wire {
    pub(crate) fn of(provider: Provider) -> Self {
        match provider {
            Provider::Chat => Self::Chat,
            Provider::OpenAi => Self::Responses,
            Provider::Anthropic => Self::Anthropic,
            Provider::Codex => Self::Codex,
        }
    }
}

/// Azure's deployments name their version in the query, and have none in their path.
pub(crate) fn has_api_version(url: &Url) -> bool {
    url.query_pairs().any(|(name, _)| name == "api-version")
}

pub(crate) fn parse_url(text: &str) -> Result<Url, SelectError> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    // What stands before an `@` may be a password.
    url.ok_or_else(|| SelectError::BadUrl(text.rsplit('@').next().unwrap_or(text).to_owned()))
}
