//! Request headers that the user adds.

use reqwest::header::{HeaderName, HeaderValue};

use crate::provider::{Provider, SelectError};

/// These describe the bytes on the connection, which only the HTTP client knows.
const RESERVED: [&str; 6] = [
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "transfer-encoding",
    "accept-encoding",
];

#[derive(Clone)]
pub(crate) struct Header {
    pub(crate) name: HeaderName,
    pub(crate) encoded: HeaderValue,
    value: String,
}

impl Header {
    pub(crate) fn new(name: &str, value: &str) -> Result<Self, SelectError> {
        let (name, value) = (name.trim(), value.trim());
        // A whole header given as the name would have its value after the colon.
        let shown = name.split([':', ' ', '=']).next().unwrap_or_default();
        let bad = |reason| SelectError::BadHeader { name: shown.to_owned(), reason };
        let name: HeaderName = name.parse().map_err(|_| bad("that is not a header's name"))?;
        if RESERVED.contains(&name.as_str()) {
            return Err(bad("it is set for each request"));
        }
        let mut encoded = HeaderValue::from_str(value)
            .map_err(|_| bad("its value holds a control character or one outside ASCII"))?;
        encoded.set_sensitive(true);
        Ok(Self { name, encoded, value: value.to_owned() })
    }

    pub(crate) fn value(&self) -> &str {
        &self.value
    }

    /// The value without a scheme such as `Bearer`, if the name says that it is a credential.
    pub(crate) fn credential(&self) -> Option<&str> {
        moorline_backend::Secrets::in_header(self.name.as_str(), &self.value)
    }
}

/// The headers that the vendor's own SDKs take from the environment.
pub(crate) fn of_vendor(
    provider: Provider,
    env: &impl Fn(&str) -> Option<String>,
) -> Result<Vec<Header>, SelectError> {
    let (named, list): (&[_], _) = match provider {
        Provider::Anthropic => (&[], "ANTHROPIC_CUSTOM_HEADERS"),
        Provider::OpenAi => (
            &[("OPENAI_ORG_ID", "openai-organization"), ("OPENAI_PROJECT_ID", "openai-project")],
            "OPENAI_CUSTOM_HEADERS",
        ),
        Provider::Chat | Provider::Codex => return Ok(Vec::new()),
    };
    let mut headers = Vec::new();
    for (variable, name) in named {
        headers.extend(env(variable).map(|value| Header::new(name, &value)).transpose()?);
    }
    for line in env(list).unwrap_or_default().lines().filter(|line| !line.trim().is_empty()) {
        let (name, value) = line.split_once(':').ok_or_else(|| SelectError::BadHeader {
            name: list.to_owned(),
            reason: "each of that variable's lines must read `Name: value`",
        })?;
        headers.push(Header::new(name, value)?);
    }
    Ok(headers)
}
