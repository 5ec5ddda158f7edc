//! The sandboxes of hooks: for one that nobody has vouched for, and for one that a private copy keeps from its original.

use std::path::Path;

use moorline_hooks::Hook;
use moorline_policy::CopiedProject;
use moorline_process::{Command, Error, Network, SandboxPolicy};

use super::{Jail, writable};
use crate::{WorkspaceError, confine::real_path};

impl Jail {
    /// Sets up a hook that nobody has vouched for: always sandboxed, and with no network. Blocks.
    pub(crate) fn untrusted_hook(
        &self,
        hook: &Hook,
        command: Command,
    ) -> Result<Command, WorkspaceError> {
        let policy = self.policy_for_hook(hook, Network::Closed)?;
        Ok(self.with_environment(command)?.sandbox(policy.build()?))
    }

    /// Sets up a hook of the user's, or of a trusted project. It is confined only to spare the original of a copy. Blocks.
    pub(crate) fn trusted_hook(
        &self,
        hook: &Hook,
        command: Command,
    ) -> Result<Command, WorkspaceError> {
        if hook.uses_original() {
            return self.sparing_original(hook, command);
        }
        let command = command.envs(self.environment());
        if !hook.needs_copy_as_original() {
            return Ok(command);
        }
        let all_rights = SandboxPolicy::new().allow_write("/");
        Ok(command.sandbox(self.with_copy_as_original(all_rights)?.build()?))
    }

    /// It can write in the copy, the home folder and the temporary one, as a hook's log needs.
    fn sparing_original(&self, hook: &Hook, command: Command) -> Result<Command, WorkspaceError> {
        let usual = self.policy_for_hook(hook, Network::Open)?;
        let mut wider = usual.clone().allow_write("/tmp");
        if let Some(home) = &self.setup.options.user_home {
            wider = wider.allow_write(home);
        }
        if let Some(original) = self.original() {
            let repository = writable::git_folder(original);
            wider =
                repository.into_iter().chain([original.into()]).fold(wider, SandboxPolicy::protect);
        }
        // The wider one takes a mount namespace, which some systems forbid.
        let sandbox = wider.build().or_else(|_| usual.build())?;
        Ok(self.with_environment(command)?.sandbox(sandbox))
    }

    fn policy_for_hook(
        &self,
        hook: &Hook,
        network: Network,
    ) -> Result<SandboxPolicy, WorkspaceError> {
        let policy = self.policy(self.writable(), network).allow_write(self.scratch.path()?);
        if hook.needs_copy_as_original() {
            return self.with_copy_as_original(policy);
        }
        // A guard that writes its log in the original must still come to its decision.
        Ok(self.original().into_iter().fold(policy, SandboxPolicy::discard_writes))
    }

    fn with_copy_as_original(
        &self,
        mut policy: SandboxPolicy,
    ) -> Result<SandboxPolicy, WorkspaceError> {
        let options = &self.setup.options;
        let Some(copy) = &options.copy else { return Ok(policy) };
        let mut needed = options.user_home.as_deref().into_iter().chain([copy.copy()]);
        if needed.any(|folder| folder.starts_with(copy.original())) {
            return Err(Error::SandboxUnavailable(
                "the project holds the home folder or the data folder".into(),
            )
            .into());
        }
        if let Some(settings) = self.users_git.refresh(copy.original())? {
            let own = copy.copy().join(".git/config");
            // A link of the agent's would have the mount cover some other file.
            if !own.is_file() || real_path(&own) != real_path(copy.copy()).join(".git/config") {
                let why = "the task has moved its repository's settings";
                return Err(Error::SandboxUnavailable(why.into()).into());
            }
            policy = policy.show_at(settings, own);
        }
        Ok(policy.show_at(copy.copy(), copy.original()))
    }

    fn original(&self) -> Option<&Path> {
        self.setup.options.copy.as_ref().map(CopiedProject::original)
    }
}
