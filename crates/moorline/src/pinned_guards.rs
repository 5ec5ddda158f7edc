//! The guards that a task keeps from its first run on, so that its agent cannot edit them away.

use moorline_engine::{Engine, Pause, PauseCode};
use moorline_policy::Rules;
use moorline_store::TaskId;
use moorline_workspace::HookSet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Settings;

#[derive(Serialize, Deserialize)]
pub(crate) struct PinnedGuards {
    #[serde(flatten)]
    pub(crate) hooks: HookSet,
    /// The rules of the settings files. `None` for a task of the first release, which pinned no rules.
    #[serde(default)]
    pub(crate) rules: Option<Rules>,
}

impl PinnedGuards {
    pub(crate) fn read(stored: Value) -> Result<Self, Pause> {
        serde_json::from_value(stored).map_err(|error| {
            Pause::new(PauseCode::Corrupt, format_args!("the task's hooks cannot be read: {error}"))
        })
    }

    /// Names the guards that the task `previous` had and that both this and the task's `settings` lack, since its agent
    /// may have removed them.
    pub(crate) async fn losses_since(
        &self,
        engine: &Engine,
        previous: TaskId,
        settings: &Settings,
    ) -> Option<String> {
        let view = engine.inspect(previous).await;
        let view =
            view.inspect_err(|error| tracing::debug!(%error, "its guards are not known")).ok()?;
        let rules = self.rules.clone().unwrap_or_default().and(settings.rules(&[]), "");
        let now = Self { hooks: self.hooks.clone(), rules: Some(rules) }.guards();
        let mut lost = Self::read(view.pinned?).ok()?.guards();
        lost.retain(|guard| !now.contains(guard));
        let names: Vec<_> = lost.into_iter().map(|(name, _)| name).collect();
        (!names.is_empty()).then(|| {
            format!(
                "the task that this one continues had guards that are gone or changed: {}",
                names.join(", ")
            )
        })
    }

    /// A warning for a task whose agent is a Claude Code in the sandbox, if there are hooks that it runs by itself.
    pub(crate) fn warning_for_confined_claude(&self) -> Option<String> {
        let left_to_moorline = self.hooks.clone().without_claude_settings();
        (left_to_moorline.hooks().len() < self.hooks.hooks().len()).then(|| {
            "Claude Code runs the hooks of its settings itself, inside the sandbox. One that cannot write its log or find its script there does nothing, or blocks the call, the prompt or the turn's end. `--allow-write` lets it write".into()
        })
    }

    /// Each one's name, and what it runs.
    fn guards(&self) -> Vec<(String, Vec<String>)> {
        let hooks = self.hooks.hooks().iter().filter(|hook| hook.event().is_guard());
        let hooks = hooks.map(|hook| (format!("hook `{}`", hook.name()), hook.command().to_vec()));
        let rules = self.rules.iter().flat_map(Rules::restrictions);
        hooks.chain(rules.map(|rule| (format!("rule `{rule}`"), Vec::new()))).collect()
    }
}
