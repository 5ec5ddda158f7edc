//! Runs a session's hooks. Those of a project that is not trusted run in a sandbox.

use std::{path::PathBuf, sync::Arc};

use moorline_hooks::{Hook, HookContext, HookEvent, HookInput, HookOutcome, HookSet, Origin};
use moorline_policy::CopiedProject;
use moorline_process::Command;
use tokio::{sync::Mutex, task::JoinSet};
use tracing::Instrument;

use crate::{
    blocking::blocking,
    claude_hooks::ClaudeHooks,
    config::trusts_scripts_in,
    jail::{Jail, git_variables},
    recorder::Recorder,
    setup::Setup,
};

/// Past this many rounds of hooks in the background, the next waits for one.
const MAX_IN_BACKGROUND: usize = 16;

pub(crate) struct HookRunner {
    awaited: HookSet,
    background: HookSet,
    claude_hooks: Option<Arc<ClaudeHooks>>,
    launcher: Arc<HookLauncher>,
    running: Mutex<JoinSet<HookOutcome>>,
}

pub(crate) struct HookLauncher {
    pub(crate) context: HookContext,
    pub(crate) process_log: PathBuf,
    pub(crate) setup: Arc<Setup>,
    pub(crate) jail: Arc<Jail>,
    pub(crate) recorder: Arc<Recorder>,
}

impl HookRunner {
    pub(crate) fn new(
        hooks: &HookSet,
        claude_hooks: Option<ClaudeHooks>,
        launcher: HookLauncher,
    ) -> Self {
        let (awaited, background) = hooks.split_background();
        let claude_hooks = claude_hooks.map(Arc::new);
        Self {
            awaited,
            background,
            claude_hooks,
            launcher: launcher.into(),
            running: Mutex::default(),
        }
    }

    /// Runs an event's hooks and queues their notices. `input` is built only if there are any. The outcome also has
    /// what hooks in the background have said for the model since.
    pub(crate) async fn run(&self, event: HookEvent, input: impl Fn() -> HookInput) -> HookOutcome {
        let mut ended = Vec::new();
        if !self.background.hooks().is_empty() {
            let mut running = self.running.lock().await;
            ended.extend(std::iter::from_fn(|| running.try_join_next()));
            if self.background.handles(event) {
                if running.len() >= MAX_IN_BACKGROUND {
                    ended.extend(running.join_next().await);
                }
                let (launcher, hooks, input) =
                    (Arc::clone(&self.launcher), self.background.clone(), input());
                running.spawn(async move { launcher.run(&hooks, &input).await }.in_current_span());
            }
        }
        let taken_back = self.guards_taken_back(event).await;
        let awaited = taken_back.as_ref().unwrap_or(&self.awaited);
        let mut outcome = match awaited.handles(event) {
            true => self.launcher.run(awaited, &input()).await,
            false => HookOutcome::default(),
        };
        outcome.context.extend(ended.into_iter().flatten().flat_map(|outcome| outcome.context));
        outcome
    }

    /// All of the hooks to wait for, if Claude Code can no longer be relied on for its guards at `event`. It may still
    /// run some, but a guard that runs twice is better than one that is skipped.
    async fn guards_taken_back(&self, event: HookEvent) -> Option<HookSet> {
        let hooks =
            self.claude_hooks.as_ref().filter(|it| event.is_guard() && it.all.handles(event))?;
        let watched = Arc::clone(hooks);
        // In a private copy a guard may be missing or out of date, and Claude Code lets the call through then.
        let is_unreliable = self.launcher.context.copy.is_some()
            || blocking(move || watched.files_have_changed()).await.unwrap_or(true);
        is_unreliable.then(|| hooks.all.split_background().0)
    }

    /// Waits for those in the background, each of which has its timeout.
    pub(crate) async fn finish(&self) {
        let mut running = self.running.lock().await;
        while running.join_next().await.is_some() {}
    }
}

impl HookLauncher {
    async fn run(&self, hooks: &HookSet, input: &HookInput) -> HookOutcome {
        let prepare = |hook: &Hook, command: Command| {
            self.prepare(hook.clone(), command.log_lifetime(&self.process_log))
        };
        let mut outcome = hooks.run_with(input, &self.context, prepare).await;
        for text in &mut outcome.context {
            self.setup.secrets.redact(text);
        }
        outcome.notices.drain(..).for_each(|notice| self.recorder.notice(notice));
        outcome
    }

    async fn prepare(&self, hook: Hook, command: Command) -> Result<Command, String> {
        if hook.origin() == Origin::User && self.context.copy.is_none() {
            return Ok(command.envs(self.jail.environment()));
        }
        let (setup, jail) = (Arc::clone(&self.setup), Arc::clone(&self.jail));
        let copy = self.context.copy.clone().filter(|copy| needs_git_variables(copy, &hook));
        let prepared = blocking(move || {
            let git_settings =
                copy.map(|copy| git_variables(&setup, copy.original())).unwrap_or_default();
            // Asked each time: the shell may have rewritten the hook's script since.
            let project = hook.project().unwrap_or(&setup.options.root);
            let is_trusted = hook.origin() == Origin::User
                || (hook.origin() == Origin::TrustedProject && trusts_scripts_in(&setup, project));
            let command = match is_trusted {
                true => jail.trusted_hook(&hook, command).map_err(|error| error.to_string()),
                false => jail.untrusted_hook(&hook, command).map_err(|error| {
                    let trusted = if setup.options.names_flags {
                        "`moorline trust`"
                    } else {
                        "it is trusted"
                    };
                    format!("{error}, and a project's hooks need one until {trusted}")
                }),
            };
            Ok(command?.envs(git_settings))
        });
        prepared.await.map_err(|error| error.to_string())?
    }
}

/// Whether this is a guard's run in the private copy, with no mount that gives it the project's git settings.
fn needs_git_variables(copy: &CopiedProject, hook: &Hook) -> bool {
    hook.event().is_guard()
        && !hook.needs_copy_as_original()
        && hook.project().is_none_or(|folder| folder.starts_with(copy.copy()))
}
