//! Where one API's requests go, and with which key.

use std::fmt;

use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use url::{Url, form_urlencoded};

use crate::Error;
use crate::headers::{ANTHROPIC_KEY, GEMINI_KEY};
use crate::token::QUERY_KEY;

/// A vendor's API, whoever serves it.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Api {
    /// Anthropic Messages.
    Anthropic,
    /// OpenAI Responses and Chat Completions.
    OpenAi,
    /// Gemini `generateContent`.
    Gemini,
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Anthropic => "Anthropic",
            Self::OpenAi => "OpenAI",
            Self::Gemini => "Gemini",
        })
    }
}

/// A server of one [`Api`], and the key that the gateway adds for it.
#[derive(Clone)]
pub struct Upstream {
    pub(crate) api: Api,
    pub(crate) base: Url,
    key: Option<String>,
    as_bearer: bool,
}

impl Upstream {
    /// The server at `base_url`, which may have a path and a query, with no key.
    ///
    /// For Anthropic and Gemini a trailing `/v1` or `/v1beta` makes no difference. For OpenAI this
    /// is the whole base, such as `https://api.openai.com/v1`, and no version is added to it.
    ///
    /// # Errors
    /// If `base_url` is not an `http://` or `https://` URL.
    pub fn new(api: Api, base_url: &str) -> Result<Self, Error> {
        let mut base = Url::parse(base_url.trim())
            .map_err(|source| Error::BadUrl { api, source: Some(source) })?;
        if !matches!(base.scheme(), "http" | "https") {
            return Err(Error::BadUrl { api, source: None });
        }
        let path = base.path().trim_end_matches('/');
        let unversioned = path.strip_suffix("/v1").or_else(|| path.strip_suffix("/v1beta"));
        let path = unversioned.filter(|_| api != Api::OpenAi).unwrap_or(path).to_owned();
        base.set_path(&path);
        base.set_fragment(None);
        Ok(Self { api, base, key: None, as_bearer: api == Api::OpenAi })
    }

    /// The vendor's public server, with no key.
    #[expect(clippy::expect_used, reason = "the URLs are constants, and a test parses each")]
    pub fn vendor(api: Api) -> Self {
        let base_url = match api {
            Api::Anthropic => "https://api.anthropic.com",
            Api::OpenAi => "https://api.openai.com/v1",
            Api::Gemini => "https://generativelanguage.googleapis.com",
        };
        Self::new(api, base_url).expect("a vendor's URL is valid")
    }

    /// Sends `key` in the vendor's usual header, in place of any earlier key or bearer token. White
    /// space around it is dropped.
    #[must_use]
    pub fn with_key(self, key: impl AsRef<str>) -> Self {
        Self { as_bearer: self.api == Api::OpenAi, ..self.with_bearer(key) }
    }

    /// Sends `token` as `Authorization: Bearer`, in place of any earlier key or bearer token.
    #[must_use]
    pub fn with_bearer(self, token: impl AsRef<str>) -> Self {
        Self { key: Some(token.as_ref().trim().to_owned()), as_bearer: true, ..self }
    }

    pub(crate) fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    pub(crate) fn key_header(&self) -> Result<Option<(HeaderName, HeaderValue)>, Error> {
        let Some(key) = self.key() else { return Ok(None) };
        let (name, value) = match self.api {
            Api::Anthropic if !self.as_bearer => (ANTHROPIC_KEY, key.to_owned()),
            Api::Gemini if !self.as_bearer => (GEMINI_KEY, key.to_owned()),
            _ => (AUTHORIZATION, format!("Bearer {key}")),
        };
        let value = HeaderValue::try_from(value).ok().filter(|_| !key.is_empty() && key.is_ascii());
        let mut value = value.ok_or(Error::BadKey(self.api))?;
        value.set_sensitive(true);
        Ok(Some((name, value)))
    }

    /// The URL for an admitted path. The agent's query follows the base's, and cannot override it.
    pub(crate) fn url(&self, path: &str, query: &str) -> Url {
        let path = path.strip_prefix("/v1").filter(|_| self.api == Api::OpenAi).unwrap_or(path);
        let is_passed = |pair: &&str| {
            form_urlencoded::parse(pair.as_bytes()).next().is_some_and(|(name, _)| {
                name != QUERY_KEY && self.base.query_pairs().all(|(own, _)| own != name)
            })
        };
        let own = self.base.query().filter(|own| !own.is_empty());
        let pairs: Vec<_> = own.into_iter().chain(query.split('&').filter(is_passed)).collect();

        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        url.set_query((!pairs.is_empty()).then(|| pairs.join("&")).as_deref());
        url
    }

    /// Scheme, host and port: the parts of the URL that hold no secret.
    pub(crate) fn origin(&self) -> String {
        self.base.origin().ascii_serialization()
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream")
            .field("api", &self.api)
            .field("origin", &self.origin())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_and_query_are_put_below_the_base() {
        for (api, base, asked, expected) in [
            (Api::Anthropic, "http://h", "/v1/messages?beta=true", "/v1/messages?beta=true"),
            (Api::Anthropic, " http://h/a/v1/#x", "/v1/messages?", "/a/v1/messages"),
            (Api::Anthropic, "http://h/av1", "/v1/messages?", "/av1/v1/messages"),
            (Api::Gemini, "http://h/v1beta/", "/v1beta/models?key=t&%6bey=t", "/v1beta/models"),
            (Api::Gemini, "http://h/v1?key=k", "/v1beta/models?key=t", "/v1beta/models?key=k"),
            (Api::OpenAi, "http://h/v1/", "/v1/responses?", "/v1/responses"),
            (Api::OpenAi, "http://h", "/v1/responses?", "/responses"),
            (Api::OpenAi, "http://h/o/v2?v=1", "/v1/models?v=2&a=%20", "/o/v2/models?v=1&a=%20"),
        ] {
            let (path, query) = asked.split_once('?').unwrap();
            let url = Upstream::new(api, base).unwrap().url(path, query);
            assert_eq!(url.as_str(), format!("http://h{expected}"));
        }
    }

    #[test]
    fn each_vendor_has_its_public_server() {
        let url = |api, path| Upstream::vendor(api).url(path, "").to_string();
        assert_eq!(url(Api::Anthropic, "/v1/messages"), "https://api.anthropic.com/v1/messages");
        assert_eq!(url(Api::OpenAi, "/v1/responses"), "https://api.openai.com/v1/responses");
        assert_eq!(
            url(Api::Gemini, "/v1beta/models"),
            "https://generativelanguage.googleapis.com/v1beta/models"
        );
    }
}
