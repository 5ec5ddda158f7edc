//! The variables that configure Moorline, and which of them are secret.

use std::{collections::BTreeMap, ffi::OsString, fmt};

use moorline_backend::Secrets;
use moorline_store::TaskId;
use moorline_workspace::SECRET_VARIABLES;

use crate::Error;

/// With no shared store it is the project's own, and its tools may need it.
const STORE_PASSWORD: &str = "PGPASSWORD";

const AGENT_KEY_PREFIX: &str = "MOORLINE_API_KEY_";

/// The variables that Moorline is configured by and that its tools inherit. Nothing else is read from the process.
#[derive(Clone, Default)]
pub struct Environment {
    variables: BTreeMap<OsString, OsString>,
}

impl Environment {
    /// A copy of this process's variables.
    pub fn from_process() -> Self {
        std::env::vars_os().collect()
    }

    /// Sets a variable.
    #[must_use]
    pub fn with(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// A variable's value. A blank one counts as unset.
    pub fn get(&self, name: &str) -> Option<String> {
        self.get_os(name)?.into_string().ok().filter(|value| !value.trim().is_empty())
    }

    pub(crate) fn get_os(&self, name: &str) -> Option<OsString> {
        self.variables.get(std::ffi::OsStr::new(name)).cloned()
    }

    /// The task that this process acts as, from `MOORLINE_TASK_ID`.
    ///
    /// # Errors
    /// If the variable is not a task's handle.
    pub fn caller(&self) -> Result<Option<TaskId>, Error> {
        let caller = self.get("MOORLINE_TASK_ID").map(|handle| handle.trim().parse());
        caller.transpose().map_err(|error| Error::Invalid(format!("MOORLINE_TASK_ID: {error}")))
    }

    /// The variables that no tool may see. [`conceal_secrets`](Self::conceal_secrets) hides these, and the keys of named
    /// agents.
    pub fn secret_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        let store_password = self.shares_store().then_some(STORE_PASSWORD);
        SECRET_VARIABLES.iter().copied().chain(store_password)
    }

    /// Wipes the keys from what other processes can read of this one's environment, so that no agent finds them there.
    /// Call it first thing in `main`, before any thread starts. This copy keeps them.
    ///
    /// # Errors
    /// If they cannot be hidden.
    pub fn conceal_secrets(&self) -> Result<(), moorline_process::Error> {
        let names = self.secret_names().map(str::to_owned);
        moorline_process::conceal_variables(names.chain(self.agent_key_names().map(str::to_owned)))
    }

    /// The variables that a program's own MCP servers or commands may be given: all that are UTF-8 but the secrets, their
    /// copies, and the id with which they could act as a task.
    pub fn without_secrets(&self) -> BTreeMap<String, String> {
        let secrets = self.secrets();
        let is_safe = |(name, value): &(&str, &str)| {
            !SECRET_VARIABLES.contains(name)
                && *name != "MOORLINE_TASK_ID"
                && !secrets.occur_in(value)
        };
        let texts =
            self.for_workspace().filter_map(|(name, value)| name.to_str().zip(value.to_str()));
        texts.filter(is_safe).map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// The variables that hold the keys of named agents, such as `MOORLINE_API_KEY_CHEAP` for the agent `cheap`.
    fn agent_key_names(&self) -> impl Iterator<Item = &str> {
        self.variables
            .keys()
            .filter_map(|name| name.to_str())
            .filter(|name| name.starts_with(AGENT_KEY_PREFIX))
    }

    /// As [`get`](Self::get), but a named agent's own key stands in for `MOORLINE_API_KEY`.
    #[cfg(any(feature = "http", feature = "subprocess"))]
    pub(crate) fn get_for(&self, agent: Option<&str>, name: &str) -> Option<String> {
        let agent = agent.filter(|_| name == "MOORLINE_API_KEY");
        let as_variable =
            |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' };
        let own = agent.map(|agent| {
            AGENT_KEY_PREFIX.chars().chain(agent.chars().map(as_variable)).collect::<String>()
        });
        own.and_then(|own| self.get(&own)).or_else(|| self.get(name))
    }

    pub(crate) fn agent_keys(&self) -> impl Iterator<Item = String> {
        self.agent_key_names().filter_map(|name| Some(self.get(name)?.trim().to_owned()))
    }

    pub(crate) fn shares_store(&self) -> bool {
        self.get("MOORLINE_STORE").is_some()
    }

    pub(crate) fn secrets(&self) -> Secrets {
        let values = self.secret_names().filter_map(|name| Some(self.get(name)?.trim().to_owned()));
        Secrets::new(values.chain(self.agent_keys()))
    }

    /// Every variable but the store's password and the agents' keys. A workspace takes out the other secrets itself, and their copies.
    pub(crate) fn for_workspace(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        let is_agent_key =
            |name: &OsString| name.as_encoded_bytes().starts_with(AGENT_KEY_PREFIX.as_bytes());
        self.iter().filter(move |(name, _)| {
            !(is_agent_key(name) || (self.shares_store() && *name == STORE_PASSWORD))
        })
    }

    /// Every variable, secrets too.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter()
    }
}

impl<N: Into<OsString>, V: Into<OsString>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(variables: I) -> Self {
        variables
            .into_iter()
            .fold(Self::default(), |environment, (name, value)| environment.with(name, value))
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.variables.keys()).finish()
    }
}
