//! The settings that tell Codex where its model is, and which key to send.

use serde_json::{Value, json};

use crate::dialect::Launch;

/// The name of the provider that these settings define.
pub(super) const PROVIDER: &str = "moorline";
const KEY_VARIABLES: [&str; 2] = ["CODEX_API_KEY", "OPENAI_API_KEY"];

/// When our provider is to be used.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Use {
    Always,
    /// There is only a key in the environment, which the app server does not look at.
    IfSignedOut,
    #[default]
    Never,
}

/// The settings have dotted keys.
pub(crate) fn settings(launch: &mut Launch<'_>) -> (Use, Vec<(String, Value)>) {
    // Else it waits for the network for ever.
    let mut settings = vec![("features.unbounded_connection_retries".to_owned(), json!(false))];
    let found = KEY_VARIABLES.into_iter().find(|name| launch.variable(name).is_some());
    let (when, key_variable) = match (launch.api_key_in("OPENAI_API_KEY"), found) {
        (true, _) => (Use::Always, "OPENAI_API_KEY"),
        (false, Some(name)) => (Use::IfSignedOut, name),
        (false, None) => return (Use::Never, settings),
    };
    let named = || launch.variable("OPENAI_BASE_URL")?.to_str().map(str::to_owned);
    let url = launch.base_url().map(|url| format!("{url}/v1")).or_else(named);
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
    if when == Use::Always {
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
