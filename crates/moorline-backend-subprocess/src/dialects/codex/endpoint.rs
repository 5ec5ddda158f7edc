//! The settings that tell Codex where its model is, and which key to send.

use moorline_backend::BackendError;
use serde_json::{Value, json};

use crate::{dialect::Launch, relay::OPENAI};

/// The name of the provider that these settings define.
pub(super) const PROVIDER: &str = "moorline";

/// When our provider is to be used.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum UseOurProvider {
    Always,
    /// There is only a key in the environment, which the app server does not look at.
    IfSignedOut,
    #[default]
    Never,
}

/// A provider in Codex's own settings may read its key from one of OpenAI's variables, which must then stay.
fn settings_name_the_key(launch: &Launch<'_>) -> bool {
    let file = launch.folder("CODEX_HOME", ".codex").map(|folder| folder.join("config.toml"));
    let config = file.and_then(|file| moorline_config::read_text(file).ok()?).unwrap_or_default();
    OPENAI.key_variables.iter().any(|name| config.contains(name))
}

pub(crate) fn relay(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    if !launch.is_given_a_provider() && settings_name_the_key(launch) {
        launch.do_without_relay(&[OPENAI], "Codex's settings name that key's variable");
        return Ok(());
    }
    launch.relay(&[OPENAI])
}

/// When to use our provider, and the settings that define it, under dotted keys.
pub(crate) fn settings(launch: &mut Launch<'_>) -> (UseOurProvider, Vec<(String, Value)>) {
    // Else it waits for the network for ever.
    let mut settings = vec![("features.unbounded_connection_retries".to_owned(), json!(false))];
    let found = OPENAI.key_variables.iter().copied().find(|name| launch.variable(name).is_some());
    let (when, key_variable) = match (launch.api_key_in("OPENAI_API_KEY"), found) {
        (true, _) if launch.is_given_a_provider() => (UseOurProvider::Always, "OPENAI_API_KEY"),
        (true, _) => (UseOurProvider::IfSignedOut, "OPENAI_API_KEY"),
        (false, Some(name)) => (UseOurProvider::IfSignedOut, name),
        (false, None) => return (UseOurProvider::Never, settings),
    };
    let named = || launch.variable("OPENAI_BASE_URL")?.to_str().map(str::to_owned);
    let url = launch.endpoint().map(|url| format!("{url}/v1")).or_else(named);
    let mut provider = vec![
        ("name", json!(PROVIDER)),
        ("base_url", json!(url.as_deref().unwrap_or("https://api.openai.com/v1"))),
        ("env_key", json!(key_variable)),
        ("wire_api", json!("responses")),
    ];
    if let Some(retries) = launch.max_retries() {
        // The two limits multiply, and only the second kind of retry is announced.
        provider
            .extend([("request_max_retries", json!(0)), ("stream_max_retries", json!(retries))]);
    }
    for (key, value) in provider {
        settings.push((format!("model_providers.{PROVIDER}.{key}"), value));
    }
    if when == UseOurProvider::Always {
        settings.push(("model_provider".into(), json!(PROVIDER)));
    }
    if launch.base_url().is_some() {
        let side_traffic = [
            "check_for_update_on_startup",
            "analytics.enabled",
            "features.plugins",
            "features.apps",
        ];
        settings.extend(side_traffic.map(|key| (key.to_owned(), json!(false))));
    }
    (when, settings)
}

/// Lets it reach the gateway without a proxy, although it reads no port in `NO_PROXY`. The settings give its commands the
/// list as it was, or they would miss a proxy that lets them through.
pub(crate) fn bypass_proxy(launch: &mut Launch<'_>) -> Vec<(String, Value)> {
    if launch.gateway.is_none() {
        return Vec::new();
    }
    let list = json!(launch.variable("NO_PROXY").unwrap_or_default().to_string_lossy());
    launch.bypass_proxy_for("127.0.0.1");
    ["NO_PROXY", "no_proxy"]
        .map(|name| (format!("shell_environment_policy.set.{name}"), list.clone()))
        .into()
}
