//! Language servers build and run a project's code, so they are confined as the shell is.

use std::path::Path;

use moorline_process::{Command, Error, Network};

use super::{Enforcement, Jail, closes_network, writable};
use crate::WorkspaceError;

impl Jail {
    /// The server is shared, so it gets nothing that is this session's own: not its variables, its
    /// temp folder or its proxy.
    pub(crate) fn language_server(
        &self,
        command: Command,
        temp: &Path,
    ) -> Result<Command, WorkspaceError> {
        let options = &self.shared.options;
        let command = command.env("HOME", temp).envs(&options.environment).env("TMPDIR", temp);
        let network = match &self.shared.enforcement {
            Enforcement::Bare(_) => return Ok(command),
            Enforcement::Refused(why) => return Err(Error::SandboxUnavailable(why.clone()).into()),
            Enforcement::Sandboxed(None) if closes_network(options) => Network::Closed,
            Enforcement::Sandboxed(_) => Network::Open,
        };
        let mut paths = vec![self.place.root.clone(), temp.into()];
        paths.extend(writable::package_caches(&options.environment));
        paths.extend_from_slice(&options.writable);
        Ok(command.sandbox(self.sandbox_writing(paths, network)?))
    }
}
