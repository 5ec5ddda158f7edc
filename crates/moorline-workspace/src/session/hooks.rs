use moorline_hooks::{Hook, HookContext, HookEvent, HookInput, HookOutcome, Origin};
use moorline_process::Command;

use super::{Session, State};
use crate::{Trust, shared::trust_now};

impl Session {
    /// Runs an event's hooks and queues their notices. `input` is built only if there are any.
    pub(super) async fn run_hooks(
        &self,
        event: HookEvent,
        input: impl FnOnce() -> HookInput,
    ) -> HookOutcome {
        let State { shared, settings, recorder, jail, .. } = &*self.0;
        if !settings.hooks.handles(event) {
            return HookOutcome::default();
        }
        let mut context = HookContext::new(settings.id.as_str(), &shared.options.root);
        context.cwd.clone_from(&settings.place.folder);
        let prepare = |hook: &Hook, command: Command| {
            let trusted = match hook.origin() {
                Origin::User => true,
                // Asked each time: the shell may have rewritten the hook's script since.
                Origin::TrustedProject => trust_now(&shared.options) == Trust::Trusted,
                _ => false,
            };
            if trusted {
                return Ok(command.envs(jail.environment()));
            }
            jail.untrusted(command).map_err(|error| {
                format!("{error}, and a project's hooks need one until `moorline trust`")
            })
        };
        let mut outcome = settings.hooks.run(&input(), &context, prepare).await;
        for text in outcome.context.iter_mut().chain(&mut outcome.notices) {
            shared.secrets.redact(text);
        }
        outcome.notices.drain(..).for_each(|notice| recorder.notice(notice));
        outcome
    }
}
