//! Stands in for the backends that this build's features leave out.

use std::sync::Arc;

use moorline_backend::AgentBackend;

use super::Backends;
use crate::{Error, task_settings::TaskSettings};

fn lacks(feature: &str) -> Error {
    Error::Invalid(format!(
        "this build of Moorline lacks the `{feature}` feature, which the agent needs"
    ))
}

#[cfg(not(feature = "http"))]
impl Backends {
    pub(super) fn build_http(&self, _: &TaskSettings) -> Result<Arc<dyn AgentBackend>, Error> {
        Err(lacks("http"))
    }

    pub(crate) fn pin_http(
        &self,
        _: &mut TaskSettings,
    ) -> Result<Option<crate::http::SelectError>, Error> {
        Err(lacks("http"))
    }
}

#[cfg(not(feature = "subprocess"))]
impl Backends {
    pub(crate) fn build_agent(
        &self,
        _: &TaskSettings,
        _: Option<moorline_process::SandboxPolicy>,
    ) -> Result<Arc<dyn AgentBackend>, Error> {
        Err(lacks("subprocess"))
    }

    pub(super) fn check_agent(&self, _: &str, _: &TaskSettings) -> Result<(), Error> {
        Err(lacks("subprocess"))
    }

    pub(crate) fn provider_hosts(&self, _: &TaskSettings) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }
}
