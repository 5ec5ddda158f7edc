use std::{collections::BTreeMap, ffi::OsString, fmt};

use moorline_backend::Secrets;
use moorline_store::TaskId;
use moorline_workspace::SECRET_VARIABLES;

use crate::Error;

/// With no shared store it is the project's own, and its tools may need it.
const STORE_PASSWORD: &str = "PGPASSWORD";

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
    pub fn caller(&self) -> Result<Option<TaskId>, Error> {
        let caller = self.get("MOORLINE_TASK_ID").map(|handle| handle.trim().parse());
        caller.transpose().map_err(|error| Error::Invalid(format!("MOORLINE_TASK_ID: {error}")))
    }

    /// The variables that no tool may see. A program should pass these to `moorline_process::conceal_variables` as it
    /// starts.
    pub fn secret_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        let store_password = self.shares_store().then_some(STORE_PASSWORD);
        SECRET_VARIABLES.iter().copied().chain(store_password)
    }

    pub(crate) fn shares_store(&self) -> bool {
        self.get("MOORLINE_STORE").is_some()
    }

    pub(crate) fn secrets(&self) -> Secrets {
        Secrets::new(self.secret_names().filter_map(|name| Some(self.get(name)?.trim().to_owned())))
    }

    /// Every variable but the store's password. A workspace takes out the other secrets itself, and their copies.
    pub(crate) fn for_workspace(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.iter().filter(|(name, _)| !(self.shares_store() && *name == STORE_PASSWORD))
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
