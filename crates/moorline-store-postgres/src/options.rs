//! Connection options, read from a URL and the environment as libpq reads them.

use std::collections::BTreeMap;

use moorline_store::StoreError;
use percent_encoding::percent_decode_str;

/// Each variable, and the option whose default it gives.
const DEFAULTS: [(&str, &str); 28] = [
    ("PGAPPNAME", "application_name"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGDATABASE", "dbname"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGLOADBALANCEHOSTS", "load_balance_hosts"),
    ("PGOPTIONS", "options"),
    ("PGPASSFILE", "passfile"),
    ("PGPASSWORD", "password"),
    ("PGPORT", "port"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGSERVICE", "service"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLSNI", "sslsni"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGUSER", "user"),
];

/// The environment variables that libpq reads.
#[derive(Default)]
pub(crate) struct Variables(BTreeMap<&'static str, String>);

impl Variables {
    pub(crate) fn read(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let names = DEFAULTS.map(|(variable, _)| variable).into_iter().chain(["HOME", "USER"]);
        let set = names.filter_map(|name| Some((name, lookup(name)?)));
        Self(set.filter(|(_, value)| !value.is_empty()).collect())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}

/// Options by name. Whoever acts on one takes it out, so that none is ignored unseen.
#[derive(Default)]
pub(crate) struct Options(BTreeMap<String, String>);

impl Options {
    /// Reads a URL, or `name=value` pairs, and fills what it leaves out from `variables`.
    pub(crate) fn parse(text: &str, variables: &Variables) -> Result<Self, StoreError> {
        let mut options = Self::default();
        match text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://")) {
            Some(url) => options.read_url(url)?,
            None => options.read_pairs(text)?,
        }
        // A service that the environment names for other work is no reason to refuse a whole URL.
        let names_server = options.get("host").is_some();
        for (variable, option) in DEFAULTS {
            if let Some(value) = variables.get(variable)
                && !(option == "service" && names_server)
            {
                options.0.entry(option.into()).or_insert_with(|| value.into());
            }
        }
        options.0.retain(|_, value| !value.is_empty());
        Ok(options)
    }

    fn read_url(&mut self, url: &str) -> Result<(), StoreError> {
        // An `@` after a `?` and an `=` belongs to the query. Any earlier one ends the credentials.
        let in_query = |before: &str| before.split_once('?').is_some_and(|(_, q)| q.contains('='));
        let (credentials, rest) =
            url.split_once('@').filter(|(before, _)| !in_query(before)).unwrap_or(("", url));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = address.split_once('/').unwrap_or((address, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).unzip();
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        let parts = [
            ("user", user),
            ("password", password),
            ("host", &hosts),
            ("port", &ports),
            ("dbname", database),
        ];
        for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
            self.set(name, decode(name, value)?);
        }
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let (name, value) = parameter.split_once('=').ok_or_else(not_a_pair)?;
            match (decode("query", name)?.as_str(), decode(name, value)?) {
                ("ssl", value) if value == "true" => self.set("sslmode", "require"),
                ("requiressl", value) if value == "1" => self.set("sslmode", "require"),
                (name, value) => self.set(name, value),
            }
        }
        Ok(())
    }

    fn read_pairs(&mut self, mut text: &str) -> Result<(), StoreError> {
        while !text.trim().is_empty() {
            let (name, rest) = text.split_once('=').ok_or_else(not_a_pair)?;
            let name = name.trim();
            if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
                return Err(not_a_pair());
            }
            let quoted = rest.trim_start().strip_prefix('\'');
            let (mut characters, mut value) =
                (quoted.unwrap_or(rest.trim_start()).chars(), String::new());
            loop {
                match (characters.next(), quoted) {
                    (Some('\\'), _) => value.extend(characters.next()),
                    (None, Some(_)) => return Err(refusal(name, "has an unclosed quote")),
                    (Some('\''), Some(_)) | (None, None) => break,
                    (Some(space), None) if space.is_whitespace() => break,
                    (Some(character), _) => value.push(character),
                }
            }
            self.set(name, value);
            text = characters.as_str();
        }
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(name.into(), value.into());
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub(crate) fn into_remaining(self) -> impl Iterator<Item = (String, String)> {
        self.0.into_iter()
    }
}

fn host_and_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, port)) => (address, port.strip_prefix(':').unwrap_or(port)),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

fn decode(option: &str, text: &str) -> Result<String, StoreError> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|error| refusal(option, format!("is not UTF-8: {error}")))?.into_owned())
}

/// The error does not quote the text, which may be part of a password.
fn not_a_pair() -> StoreError {
    StoreError::Unavailable(
        "the PostgreSQL URL cannot be used: each option must read name=value".into(),
    )
}

pub(crate) fn refusal(option: &str, why: impl std::fmt::Display) -> StoreError {
    let variable = DEFAULTS.iter().find(|(_, name)| *name == option);
    let variable = variable.map(|(variable, _)| format!(" (or {variable})")).unwrap_or_default();
    StoreError::Unavailable(format!(
        "the PostgreSQL URL cannot be used: `{option}`{variable} {why}"
    ))
}
