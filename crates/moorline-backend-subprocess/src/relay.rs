//! Puts a gateway between an agent and its provider, so that the key stays here and each request is counted.

use std::ffi::OsString;

use moorline_backend::{BackendError, Trouble};
use moorline_gateway::{Api, Gateway, Upstream};

use crate::launch::Launch;

/// Where a vendor's agents look for their endpoint and their key.
#[derive(Clone, Copy)]
pub(crate) struct Vendor {
    api: Api,
    url_variable: &'static str,
    /// The first that is set counts.
    pub(crate) key_variables: &'static [&'static str],
}

const BEARER_VARIABLE: &str = "ANTHROPIC_AUTH_TOKEN";

pub(crate) const ANTHROPIC: Vendor = Vendor {
    api: Api::Anthropic,
    url_variable: "ANTHROPIC_BASE_URL",
    key_variables: &[BEARER_VARIABLE, "ANTHROPIC_API_KEY"],
};
pub(crate) const OPENAI: Vendor = Vendor {
    api: Api::OpenAi,
    url_variable: "OPENAI_BASE_URL",
    key_variables: &["CODEX_API_KEY", "OPENAI_API_KEY"],
};
pub(crate) const GOOGLE: Vendor = Vendor {
    api: Api::Gemini,
    url_variable: "GOOGLE_GEMINI_BASE_URL",
    key_variables: &["GEMINI_API_KEY"],
};

impl Launch<'_> {
    /// Whether the backend was given a key or an endpoint, which then take the place of the agent's own.
    pub(crate) fn is_given_a_provider(&self) -> bool {
        self.backend.api_key.is_some() || self.base_url().is_some()
    }

    /// Where the agent is to send its requests, with no trailing `/v1` or slash. `None` leaves that to it.
    pub(crate) fn endpoint(&self) -> Option<String> {
        self.gateway.as_ref().map(Gateway::url).or(self.base_url()).map(str::to_owned)
    }

    /// Starts the gateway, unless the agent is left with its own sign-in, and takes these vendors' keys from the agent.
    pub(crate) fn relay(&mut self, vendors: &[Vendor]) -> Result<(), BackendError> {
        if !self.is_given_a_provider() && !self.has_key_of(vendors) {
            return Ok(());
        }
        let environment = |name: &str| Some(self.backend.environment.get(name)?.to_str()?.into());
        let mut builder = Gateway::builder().environment(environment);
        for vendor in vendors {
            builder = builder.upstream(self.upstream(*vendor).map_err(cannot_relay)?);
        }
        let gateway = builder.start().map_err(cannot_relay)?;
        self.withhold_keys(vendors);
        self.bypass_proxy_for(&format!("127.0.0.1:{}", gateway.port()));
        self.gateway = Some(gateway);
        Ok(())
    }

    pub(crate) fn withhold_keys(&mut self, vendors: &[Vendor]) {
        for name in vendors.iter().flat_map(|vendor| vendor.key_variables) {
            self.env_remove_with_copies(name);
        }
    }

    /// Tells the user, if there is a key, that it goes to the agent itself.
    pub(crate) fn do_without_relay(&mut self, vendors: &[Vendor], why: &str) {
        if self.backend.api_key.is_some() || self.has_key_of(vendors) {
            self.notices.push(format!(
                "the agent's commands can read its key, and its usage is as it tells, because {why}"
            ));
        }
    }

    /// Adds to what the agent reaches without a proxy.
    pub(crate) fn bypass_proxy_for(&mut self, host: &str) {
        let listed = self.variable("no_proxy").or(self.variable("NO_PROXY"));
        let mut list = listed.map(OsString::from).unwrap_or_default();
        // A `*` counts only by itself.
        if list != "*" {
            list.push(if list.is_empty() { host.to_owned() } else { format!(",{host}") });
        }
        self.env("NO_PROXY", &list);
        self.env("no_proxy", list);
    }

    fn has_key_of(&self, vendors: &[Vendor]) -> bool {
        vendors.iter().flat_map(|it| it.key_variables).any(|name| self.variable(name).is_some())
    }

    fn upstream(&self, vendor: Vendor) -> Result<Upstream, moorline_gateway::Error> {
        let text = |name: &str| self.variable(name)?.to_str();
        let upstream = match (self.base_url(), text(vendor.url_variable)) {
            (Some(url), _) if vendor.api == Api::OpenAi => {
                Upstream::new(vendor.api, &format!("{url}/v1"))?
            }
            (Some(url), _) | (None, Some(url)) => Upstream::new(vendor.api, url)?,
            (None, None) => Upstream::vendor(vendor.api),
        };
        // An endpoint of the backend's gets the vendor's usual variable alone, which is listed last.
        let skipped = if self.base_url().is_some() { vendor.key_variables.len() - 1 } else { 0 };
        let mut names = vendor.key_variables.iter().skip(skipped);
        Ok(match (&self.backend.api_key, names.find_map(|&name| Some((name, text(name)?)))) {
            (Some(key), _) => upstream.with_key(key),
            (None, Some((BEARER_VARIABLE, token))) => upstream.with_bearer(token),
            (None, Some((_, key))) => upstream.with_key(key),
            (None, None) => upstream.with_key(NO_KEY),
        })
    }
}

/// Stands in where an endpoint needs no key, since agents and some servers refuse to go without.
pub(crate) const NO_KEY: &str = "no-key";

fn cannot_relay(error: moorline_gateway::Error) -> BackendError {
    BackendError::unavailable(
        Trouble::Provider,
        format!("cannot reach the agent's provider: {error}"),
    )
}
