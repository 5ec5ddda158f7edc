//! [`Settings`] as the `options` of a stored task, and back.
//!
//! A setting is stored under its field's name. The engine reads those that it knows, and keeps the rest unread.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::http::{Prices, Provider};
use moorline_backend::SystemPrompt;
use moorline_engine::TaskOptions;
use moorline_workspace::SandboxMode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    BackendKind, Error, Settings,
    conversation::KeptResources,
    settings::{is_set, members_of},
};

/// Settings that are stored in another shape, or not at all.
const NOT_STORED_BY_NAME: [&str; 9] = [
    "agents",
    "wait_for_reset",
    "system_prompt",
    "append_system_prompt",
    "output_schema",
    "deadline",
    "prices",
    "max_depth",
    "headers",
];

/// Required by a task on Anthropic's API, though it is no setting. The first release sends back thinking that was signed
/// under another system prompt, and the refusal would fail the task for good.
const SIGNED_THINKING: &str = "signed_thinking";

/// Required by a task with a sandbox that the first release would not make: a strict one, or one around an agent CLI.
const CONFINEMENT: &str = "confinement";

/// Required by a task on an agent CLI, whose journal has a record for each request. The first release would not count them.
const SPENT_RECORDS: &str = "spent_records";

/// Required by a task that has [`ProgramNeeds`].
const PROGRAM: &str = "program";

/// What every release can read. Any other setting is stored only when it is set, and the task then requires it.
const KNOWN_TO_FORMAT_1: [&str; 17] = [
    "agent_command",
    "allow_host",
    "allow_write",
    "approve",
    "backend",
    "base_url",
    "capability",
    "effort",
    "max_retries",
    "model",
    "no_network",
    "no_shell",
    "provider",
    "sandbox",
    "setup",
    "token_budget",
    "tool_budget",
];

/// How a task runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct TaskSettings {
    pub(crate) settings: Settings,
    /// What [`Settings::output_schema`] held at the spawn. The file may be gone by now.
    pub(crate) output_schema: Option<Value>,
    /// Set when no flag gave the base URL, so that a later process's environment may correct it.
    pub(crate) base_url_yields: bool,
    /// Set for a served task whose folder belongs to its server and not to it, so its files do not travel.
    pub(crate) files_stay: bool,
    /// What there was to say about the configuration at the spawn.
    pub(crate) notices: Vec<String>,
    pub(crate) needs: ProgramNeeds,
    /// What [`Settings::fallback`] named at the spawn.
    pub(crate) fallbacks: Vec<TaskOptions>,
    /// The digest of each script that [`Settings::check`] runs, as it was at the spawn.
    pub(crate) check_scripts: BTreeMap<String, String>,
    /// Set while the task is driven for a conversation that is open in this process. It is not stored.
    pub(crate) kept: Option<Arc<KeptResources>>,
}

/// What a task got from the [`Builder`](crate::Builder) of the program that spawned it. No other may drive it without.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ProgramNeeds {
    /// Whether its named agent is a backend of the program's own.
    pub(crate) backend: bool,
    pub(crate) policy: bool,
    pub(crate) tools: bool,
}

impl ProgramNeeds {
    fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}

/// What is stored beside the settings.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Extras {
    base_url_yields: bool,
    files_stay: bool,
    /// Of the task's model alone.
    prices: Option<Prices>,
    /// Of all models, for an agent CLI, which may ask several.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    price_list: BTreeMap<String, Prices>,
    /// The end of a replaced system prompt that came from `append-system-prompt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    appended: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notices: Vec<String>,
    #[serde(rename = "program", skip_serializing_if = "ProgramNeeds::is_nothing")]
    needs: ProgramNeeds,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    check_scripts: BTreeMap<String, String>,
}

impl TaskSettings {
    pub(crate) fn of(options: &TaskOptions) -> Result<Self, Error> {
        let known = Settings::default().to_members()?;
        let is_known = |name: &str| {
            known.contains_key(name)
                || [SIGNED_THINKING, CONFINEMENT, SPENT_RECORDS, PROGRAM].contains(&name)
        };
        if let Some(name) = options.required.iter().find(|name| !is_known(name)) {
            return Err(Error::NewerSetting(name.replace('_', "-")));
        }
        let mut members = members_of(options)?;
        members.retain(|_, value| !value.is_null());
        let extras = Extras::deserialize(&members).map_err(Error::Settings)?;
        members.retain(|name, _| known.contains_key(name) && is_stored_by_name(name));

        let mut settings = with_defaults(Settings::from_members(members)?);
        (settings.system_prompt, settings.append_system_prompt) =
            split_system_prompt(options.system_prompt.clone(), extras.appended);
        settings.deadline = options.deadline_ms.map(Duration::from_millis);
        settings.wait_for_reset = options.wait_for_reset_ms.map(Duration::from_millis);
        let model = settings.model.clone().unwrap_or_default();
        settings.prices = extras.price_list;
        settings.prices.extend(extras.prices.map(|prices| (model, prices)));
        Ok(Self {
            kept: None,
            settings,
            output_schema: options.output_schema.clone(),
            base_url_yields: extras.base_url_yields,
            files_stay: extras.files_stay,
            notices: extras.notices,
            needs: extras.needs,
            fallbacks: options.fallbacks.clone(),
            check_scripts: extras.check_scripts,
        })
    }

    pub(crate) fn to_options(&self) -> Result<TaskOptions, Error> {
        let settings = with_defaults(Settings { output_schema: None, ..self.settings.clone() });
        let is_old = |name: &str| KNOWN_TO_FORMAT_1.contains(&name);
        let mut members = settings.to_members()?;
        members.retain(|name, value| is_stored_by_name(name) && (is_old(name) || is_set(value)));
        let mut required: Vec<_> = members.keys().filter(|name| !is_old(name)).cloned().collect();
        if settings.provider == Some(Provider::Anthropic) {
            required.push(SIGNED_THINKING.into());
        }
        let is_agent = settings.backend_kind() != BackendKind::Http;
        if is_agent {
            required.push(SPENT_RECORDS.into());
        }
        if settings.confines_agent() || settings.sandbox_mode() == SandboxMode::Strict {
            required.push(CONFINEMENT.into());
        }
        if !self.needs.is_nothing() {
            required.push(PROGRAM.into());
        }

        let (replaced, appended) = (&settings.system_prompt, &settings.append_system_prompt);
        members.extend(members_of(&Extras {
            base_url_yields: self.base_url_yields,
            files_stay: self.files_stay,
            prices: settings.model_prices(),
            price_list: if is_agent { settings.prices.clone() } else { BTreeMap::new() },
            appended: appended.clone().filter(|_| replaced.is_some()),
            notices: self.notices.clone(),
            needs: self.needs.clone(),
            check_scripts: self.check_scripts.clone(),
        })?);
        let mut options: TaskOptions =
            serde_json::from_value(Value::Object(members)).map_err(Error::Settings)?;
        options.system_prompt = match (replaced, appended) {
            (Some(text), Some(more)) => Some(SystemPrompt::Replace(format!("{text}\n\n{more}"))),
            (Some(text), None) => Some(SystemPrompt::Replace(text.clone())),
            (None, more) => more.clone().map(SystemPrompt::Append),
        };
        options.output_schema = self.output_schema.clone();
        let in_ms = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        options.deadline_ms = settings.deadline.map(in_ms);
        options.wait_for_reset_ms = settings.wait_for_reset.map(in_ms);
        options.fallbacks.clone_from(&self.fallbacks);
        options.required = required;
        Ok(options)
    }
}

/// The name that `--backend` takes, or `None` for a backend of a program's own. It reads no other setting, so it is
/// quick, and serves for a task of a later release too.
pub(crate) fn backend_of(options: &TaskOptions) -> Option<&str> {
    let stored = |name| options.provisioner.get(name);
    let is_own = stored(PROGRAM).is_some_and(|needs| needs["backend"] == true);
    (!is_own).then(|| stored("backend").and_then(Value::as_str).unwrap_or("http"))
}

fn is_stored_by_name(name: &str) -> bool {
    !NOT_STORED_BY_NAME.contains(&name)
}

/// These defaults are stored, so that a conversation keeps them when the configuration changes.
fn with_defaults(mut settings: Settings) -> Settings {
    settings.backend.get_or_insert_default();
    settings.approve.get_or_insert_default();
    settings.sandbox.get_or_insert_default();
    settings
}

/// Gives `system-prompt` and `append-system-prompt`.
fn split_system_prompt(
    prompt: Option<SystemPrompt>,
    appended: Option<String>,
) -> (Option<String>, Option<String>) {
    match prompt {
        None => (None, None),
        Some(SystemPrompt::Append(more)) => (None, Some(more)),
        Some(SystemPrompt::Replace(text)) => {
            let own = appended.as_ref().and_then(|more| text.strip_suffix(&format!("\n\n{more}")));
            match own {
                Some(own) => (Some(own.to_owned()), appended),
                None => (Some(text), None),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const EVERY_SETTING: &str = r#"
        agent = "a"
        check = "make test"
        attempts = 2
        fallback = ["b", "c"]
        wait-for-reset = "5h"
        cost-budget = 2.5
        backend = "claude"
        agent-command = "claude --verbose"
        provider = "anthropic"
        base-url = "http://127.0.0.1:1"
        model = "m"
        effort = "high"
        context-window = 8192
        max-output-tokens = 512
        system-prompt = "Be brief."
        append-system-prompt = "And kind."
        max-retries = 0
        questions = true
        isolate = true
        from = "main"
        setup = "make"
        deadline = "90m"
        tool-budget = 7
        token-budget = 8
        approve = "prompt"
        allow = "Edit"
        ask = ["Bash(make *)"]
        deny = ["Bash(git push *)", "Read(./.env)"]
        capability = "execute"
        no-shell = true
        sandbox = "required"
        allow-write = ["/a", "/b"]
        hide = "/c"
        pass-env = ["A_*", "B"]
        no-network = true
        allow-host = "example.test"
        prices.m = { input = 1.0, output = 2.0 }
    "#;

    #[test]
    fn every_setting_survives_the_store_and_a_merge() {
        let settings: Settings = moorline_config::parse_toml("config.toml", EVERY_SETTING).unwrap();
        let members = settings.to_members().unwrap();
        let mut unset: Vec<_> =
            members.iter().filter(|(_, value)| !is_set(value)).map(|(name, _)| name).collect();
        unset.sort();
        assert_eq!(
            unset,
            ["agents", "headers", "max_depth", "output_schema"],
            "add the new setting to this test"
        );

        let output_schema = Some(json!({"type": "object"}));
        let task = TaskSettings { settings, output_schema, ..TaskSettings::default() };
        let stored = serde_json::to_string(&task.to_options().unwrap()).unwrap();
        let read = TaskSettings::of(&serde_json::from_str(&stored).unwrap()).unwrap();
        assert_eq!((&read.settings, read.output_schema), (&task.settings, task.output_schema));

        assert_eq!(Settings::default().or(read.settings.clone()).unwrap(), task.settings);
        assert_eq!(read.settings.or(task.settings.clone()).unwrap(), task.settings);
    }

    #[test]
    fn only_a_task_with_signed_thinking_is_kept_from_the_first_release() {
        for (provider, required) in [(Provider::Chat, 0), (Provider::Anthropic, 1)] {
            let settings = Settings { provider: Some(provider), ..Settings::default() };
            let options =
                TaskSettings { settings, ..TaskSettings::default() }.to_options().unwrap();
            assert_eq!(options.required.len(), required);
            assert!(TaskSettings::of(&options).is_ok());
        }
    }

    #[test]
    fn a_sandbox_that_the_first_release_would_skip_keeps_the_task_from_it() {
        for (text, required) in [
            ("sandbox = 'required'", &[][..]),
            ("sandbox = 'strict'", &[CONFINEMENT]),
            ("backend = 'codex'", &[SPENT_RECORDS]),
            ("backend = 'codex'\nno-network = true", &[SPENT_RECORDS, CONFINEMENT]),
        ] {
            let settings = moorline_config::parse_toml("config.toml", text).unwrap();
            let options =
                TaskSettings { settings, ..TaskSettings::default() }.to_options().unwrap();
            assert_eq!(options.required, required, "{text}");
            assert!(TaskSettings::of(&options).is_ok());
        }
    }

    #[test]
    fn a_list_of_over_ten_thousand_rules_is_refused() {
        let read = |count| {
            let text = format!("deny = [{}]", "'Edit',".repeat(count));
            moorline_config::parse_toml::<Settings>("config.toml", &text)
        };
        assert!(read(10_000).is_ok());
        assert!(read(10_001).unwrap_err().to_string().contains("10000 rules at most"));
    }

    #[test]
    fn a_price_that_is_no_amount_is_refused() {
        for price in ["-1.0", "nan", "inf"] {
            let text = format!("prices.m = {{ input = 1, output = {price} }}");
            let refusal =
                moorline_config::parse_toml::<Settings>("config.toml", &text).unwrap_err();
            assert!(refusal.to_string().contains("prices of `m`"), "{refusal}");
        }
    }

    #[test]
    fn an_unknown_setting_is_ignored_unless_the_task_requires_it() {
        let read = |options| TaskSettings::of(&serde_json::from_value(options).unwrap());
        assert!(read(json!({"later_guard": true, "deadline": 5})).is_ok());
        let refusal = read(json!({"later_guard": true, "required": ["later_guard"]})).unwrap_err();
        assert!(matches!(refusal, Error::NewerSetting(name) if name == "later-guard"));
    }
}
