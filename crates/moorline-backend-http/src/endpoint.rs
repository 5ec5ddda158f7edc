//! Which provider to talk to, where, and as whom.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use url::Url;

use crate::CodexAuth;
use crate::headers::{self, Header};
use crate::network::{Proxies, shown};

const OWN_KEY: &str = "MOORLINE_API_KEY";
const OPENAI_KEY: &str = "OPENAI_API_KEY";
const ANTHROPIC_KEY: &str = "ANTHROPIC_API_KEY";
const ANTHROPIC_TOKEN: &str = "ANTHROPIC_AUTH_TOKEN";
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
    fn default_model(self) -> &'static str {
        match self {
            Self::Chat | Self::Codex => UNNAMED_MODEL,
            Self::OpenAi => "gpt-5.5",
            Self::Anthropic => "claude-opus-5-6",
        }
    }

    fn default_base_url(self) -> Option<&'static str> {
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
    fn request_path(self, url: &Url) -> String {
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

/// What the user chose, apart from the environment. Start from `EndpointSettings::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EndpointSettings {
    /// The provider, if one was named.
    pub provider: Option<Provider>,
    /// A base URL that wins over the environment, as a flag does.
    pub base_url: Option<String>,
    /// A base URL that loses to the environment, as a configuration file does.
    pub configured_base_url: Option<String>,
    /// The model, if one was named.
    pub model: Option<String>,
    /// Where [`CodexAuth`] keeps its tokens.
    pub codex_token_file: Option<PathBuf>,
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

#[derive(Clone)]
pub(crate) enum Credentials {
    None,
    Key(String),
    /// Goes in `Authorization`, whichever header the provider takes its keys in.
    Bearer(String),
    Codex(CodexAuth),
}

/// A provider, its address, a model and credentials.
#[derive(Clone)]
pub struct Endpoint {
    provider: Provider,
    model: String,
    chosen_base_url: Option<String>,
    pub(crate) url: Url,
    pub(crate) credentials: Credentials,
    pub(crate) headers: Vec<Header>,
    pub(crate) proxies: Proxies,
}

impl Endpoint {
    /// An endpoint with no key and the provider's default model. The base URL works with or
    /// without `/v1` or a trailing slash.
    pub fn new(provider: Provider, base_url: &str) -> Result<Self, SelectError> {
        let mut url = parse_url(base_url)?;
        url.set_path(&provider.request_path(&url));
        let model = provider.default_model().to_owned();
        Ok(Self {
            provider,
            model,
            chosen_base_url: Some(base_url.trim().to_owned()),
            url,
            credentials: Credentials::None,
            headers: Vec::new(),
            proxies: Proxies::default(),
        })
    }

    /// Chooses an endpoint from `settings` and the variables that `env` returns, and from nothing else.
    ///
    /// The provider is the one named; else Chat Completions if there is a base URL; else the vendor
    /// whose key is set, Anthropic first. `MOORLINE_API_KEY` wins over a vendor's key, which goes
    /// only to that vendor's provider. A blank variable counts as unset.
    ///
    /// Anthropic also takes `ANTHROPIC_AUTH_TOKEN`, as a bearer token where there is no key, and
    /// `ANTHROPIC_CUSTOM_HEADERS`. OpenAI takes `OPENAI_ORG_ID`, `OPENAI_PROJECT_ID` and
    /// `OPENAI_CUSTOM_HEADERS`.
    pub fn select(
        settings: &EndpointSettings,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, SelectError> {
        let env = |name: &str| env(name).filter(|value| !value.trim().is_empty());
        let vendor_key = |provider: Provider| env(provider.vendor_variables()?.0);
        let base_url = |provider: Provider| {
            (settings.base_url.clone())
                .or_else(|| env(&format!("MOORLINE_{}_BASE_URL", provider.as_str().to_uppercase())))
                .or_else(|| env("MOORLINE_BASE_URL"))
                .or_else(|| env(provider.vendor_variables()?.1))
                .or_else(|| settings.configured_base_url.clone())
        };
        let provider = (settings.provider)
            .or_else(|| base_url(Provider::Chat).map(|_| Provider::Chat))
            .or_else(|| VENDORS.into_iter().find(|vendor| vendor_key(*vendor).is_some()))
            .or_else(|| env(ANTHROPIC_TOKEN).map(|_| Provider::Anthropic))
            .ok_or(SelectError::NoProvider)?;

        let own_url = base_url(provider);
        let url =
            own_url.as_deref().or(provider.default_base_url()).ok_or(SelectError::NoBaseUrl)?;
        let mut endpoint = Self { proxies: Proxies::from_env(&env), ..Self::new(provider, url)? };
        endpoint.chosen_base_url.take_if(|_| own_url.is_none());
        if let Some(model) = &settings.model {
            endpoint = endpoint.with_model(model);
        }
        endpoint.headers = headers::of_vendor(provider, &env)?;
        let token = env(ANTHROPIC_TOKEN).filter(|_| provider == Provider::Anthropic);
        match (env(OWN_KEY).or_else(|| vendor_key(provider)), provider.vendor_variables()) {
            (Some(key), _) => endpoint.with_api_key(&key),
            (None, _) if let Some(token) = token => {
                Ok(Self { credentials: Credentials::Bearer(checked_key(&token)?), ..endpoint })
            }
            (None, _) if provider == Provider::Codex => {
                let file = settings.codex_token_file.as_ref().ok_or(SelectError::NoTokenFile)?;
                Ok(endpoint.with_codex_auth(CodexAuth::from_env(file, env)?))
            }
            (None, Some((variable, _))) if own_url.is_none() => {
                Err(SelectError::NoKey { provider, variable })
            }
            (None, _) => Ok(endpoint),
        }
    }

    /// Sets the model for sessions whose spec names none.
    #[must_use]
    pub fn with_model(self, model: impl Into<String>) -> Self {
        Self { model: model.into(), ..self }
    }

    /// Sets the key. White space around it is dropped.
    pub fn with_api_key(self, key: &str) -> Result<Self, SelectError> {
        Ok(Self { credentials: Credentials::Key(checked_key(key)?), ..self })
    }

    /// Sends this header with every request, in place of any other of its name. Its value is kept
    /// out of errors and logs.
    pub fn with_header(mut self, name: &str, value: &str) -> Result<Self, SelectError> {
        self.headers.push(Header::new(name, value)?);
        Ok(self)
    }

    /// Uses a Codex sign-in instead of a key.
    #[must_use]
    pub fn with_codex_auth(self, auth: CodexAuth) -> Self {
        Self { credentials: Credentials::Codex(auth), ..self }
    }

    /// The provider.
    pub fn provider(&self) -> Provider {
        self.provider
    }

    /// The model for sessions whose spec names none.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The base URL as it was given; `None` for the vendor's own server.
    pub fn chosen_base_url(&self) -> Option<&str> {
        self.chosen_base_url.as_deref()
    }

    /// Where model requests go, without any password or query, so it is safe to show.
    pub fn url(&self) -> String {
        shown(&self.url)
    }

    /// The header that carries `key`, and its value.
    pub(crate) fn key_header(&self, key: &str) -> (&'static str, String) {
        let on_azure = has_api_version(&self.url)
            || self.url.domain().is_some_and(|host| host.ends_with(".openai.azure.com"));
        match (&self.credentials, self.provider) {
            (Credentials::Key(_), Provider::Anthropic) => ("x-api-key", key.to_owned()),
            // Azure also takes the tokens of its directory service, which are JWTs, as bearers.
            (Credentials::Key(_), _) if on_azure && !key.starts_with("eyJ") => {
                ("api-key", key.to_owned())
            }
            _ => ("authorization", format!("Bearer {key}")),
        }
    }
}

/// Azure's deployments name their version in the query, and have none in their path.
fn has_api_version(url: &Url) -> bool {
    url.query_pairs().any(|(name, _)| name == "api-version")
}

fn checked_key(key: &str) -> Result<String, SelectError> {
    let key = key.trim();
    if key.is_empty() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err(SelectError::BadKey);
    }
    Ok(key.to_owned())
}

const VENDORS: [Provider; 2] = [Provider::Anthropic, Provider::OpenAi];

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("provider", &self.provider)
            .field("url", &self.url())
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}

pub(crate) fn parse_url(text: &str) -> Result<Url, SelectError> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    // What stands before an `@` may be a password.
    url.ok_or_else(|| SelectError::BadUrl(text.rsplit('@').next().unwrap_or(text).to_owned()))
}
