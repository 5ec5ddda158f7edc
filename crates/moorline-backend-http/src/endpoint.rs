//! Which provider to talk to, where, and as whom.

use std::fmt;
use std::path::PathBuf;

use url::Url;

use crate::codex_auth::CodexAuth;
use crate::headers::{self, Header};
use crate::network::{Proxies, shown};
use crate::provider::{Provider, SelectError, has_api_version, parse_url};

const OWN_KEY: &str = "MOORLINE_API_KEY";
const ANTHROPIC_TOKEN: &str = "ANTHROPIC_AUTH_TOKEN";
/// The providers that a key in the environment chooses, in order of preference.
const VENDORS: [Provider; 2] = [Provider::Anthropic, Provider::OpenAi];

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
    ///
    /// # Errors
    /// [`SelectError::BadUrl`] unless it is an `http://` or `https://` URL.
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
    ///
    /// # Errors
    /// If nothing names a provider; if the chosen one lacks its key, base URL or token file; or if a URL, key or header
    /// is malformed.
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
        if own_url.is_none() {
            endpoint.chosen_base_url = None;
        }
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
    ///
    /// # Errors
    /// [`SelectError::BadKey`] if it is empty or not printable ASCII.
    pub fn with_api_key(self, key: &str) -> Result<Self, SelectError> {
        Ok(Self { credentials: Credentials::Key(checked_key(key)?), ..self })
    }

    /// Sends this header with every request, in place of any other of its name. Its value is kept
    /// out of errors and logs.
    ///
    /// # Errors
    /// [`SelectError::BadHeader`] if the name or value is not valid in HTTP, or the header describes the body or the
    /// connection.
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

fn checked_key(key: &str) -> Result<String, SelectError> {
    let key = key.trim();
    if key.is_empty() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err(SelectError::BadKey);
    }
    Ok(key.to_owned())
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("provider", &self.provider)
            .field("url", &self.url())
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}
