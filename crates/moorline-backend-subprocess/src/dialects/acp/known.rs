//! Sets up the ACP agents that we know. This is done before an agent says who it is, so it is recognised by its
//! command.

use moorline_backend::BackendError;
use serde_json::json;

use super::asking::{CLAUDE_AGENT, GEMINI, OPENCODE};
use crate::{
    dialect::Launch,
    dialects::{claude, codex, gemini},
    relay::{ANTHROPIC, GOOGLE, OPENAI},
};

const OPENCODE_FOLDERS: [(&str, &str); 4] = [
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("XDG_CACHE_HOME", ".cache"),
    ("XDG_CONFIG_HOME", ".config"),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum KnownAgent {
    Claude,
    Codex,
    Gemini,
    Opencode,
    Qwen,
}

impl KnownAgent {
    pub(super) fn of(launch: &Launch<'_>) -> Option<Self> {
        let names = [
            ("claude", Self::Claude),
            ("codex", Self::Codex),
            ("gemini", Self::Gemini),
            ("opencode", Self::Opencode),
            ("qwen", Self::Qwen),
        ];
        let named = |part: &str| names.into_iter().find(|(name, _)| part.starts_with(name));
        let words = launch.backend.command.iter().map(|word| word.to_string_lossy());
        // The first name wins, since a later one may be a model's. A word with `=` is a variable or an option.
        let mut words = words.filter(|word| !word.contains('='));
        words.find_map(|word| word.rsplit('/').find_map(named)).map(|(_, agent)| agent)
    }

    /// Qwen takes an endpoint's model only as a flag. A command that chooses for itself is left as it is.
    pub(super) fn is_given_its_model(self, launch: &Launch<'_>) -> bool {
        let mut words = launch.backend.command.iter().map(|word| word.to_string_lossy());
        self == Self::Qwen
            && launch.base_url().is_some()
            && !words.any(|word| word.starts_with("--auth-type") || word.starts_with("--model"))
    }

    /// `must_ask` says that some call could be held back.
    pub(super) fn set_up(
        self,
        launch: &mut Launch<'_>,
        must_ask: bool,
    ) -> Result<(), BackendError> {
        match self {
            Self::Claude => {
                // Each is a request, for a suggestion that nobody would see.
                launch.env("CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION", "false");
                claude::keep_state(launch)?
            }
            Self::Codex => set_up_codex(launch, must_ask)?,
            Self::Gemini => gemini::keep_state(launch),
            Self::Opencode => set_up_opencode(launch)?,
            Self::Qwen => set_up_qwen(launch),
        }
        Ok(())
    }
}

/// Without a base URL, the gateway goes only where an agent is known to.
pub(super) fn relay(
    agent: Option<KnownAgent>,
    launch: &mut Launch<'_>,
) -> Result<(), BackendError> {
    let vendors = [ANTHROPIC, OPENAI, GOOGLE];
    match agent {
        _ if launch.base_url().is_some() => return launch.relay(&vendors),
        Some(KnownAgent::Claude) => claude::relay(launch)?,
        Some(KnownAgent::Gemini) => gemini::relay(launch)?,
        Some(KnownAgent::Codex) if launch.is_given_a_provider() => launch.relay(&[OPENAI])?,
        _ => launch.do_without_relay(
            &vendors,
            "it chooses its own provider unless it is given a base URL",
        ),
    }
    if launch.gateway.is_some() {
        // It has no use for the other vendors' keys.
        launch.withhold_keys(&vendors);
    }
    Ok(())
}

/// Whether a base URL is sure to be where the agent sends its prompts.
#[derive(Default)]
pub(super) enum EndpointCheck {
    /// There is none, or the agent can reach no host that the user has not named.
    #[default]
    Sure,
    /// Only if it is one of the agents that are known to follow it.
    ByName { is_qwen_set_up: bool },
}

impl EndpointCheck {
    pub(super) fn of(agent: Option<KnownAgent>, launch: &Launch<'_>) -> Self {
        match launch.base_url().is_none() || launch.has_limited_network() {
            true => Self::Sure,
            false => Self::ByName { is_qwen_set_up: agent == Some(KnownAgent::Qwen) },
        }
    }

    /// Takes the name that the agent gives, before any prompt is sent.
    pub(super) fn check(&self, name: &str) -> Result<(), BackendError> {
        let Self::ByName { is_qwen_set_up } = *self else { return Ok(()) };
        let followers = [CLAUDE_AGENT, OPENCODE, GEMINI, "@agentclientprotocol/codex-acp"];
        if followers.contains(&name) || (is_qwen_set_up && name == "qwen-code") {
            return Ok(());
        }
        Err(BackendError::Invalid(format!(
            "the ACP agent `{name}` is not known to follow a base URL, and might send the prompt to another host; \
             close its network, as `--no-network` and `--allow-host` do, or set its endpoint in its own settings"
        )))
    }
}

fn set_up_codex(launch: &mut Launch<'_>, must_ask: bool) -> Result<(), BackendError> {
    codex::keep_state(launch);
    if launch.is_confined() {
        // It asks only to leave its own sandbox, which cannot be made inside ours.
        if must_ask {
            let why = "codex-acp cannot be both confined and guarded; the codex backend can";
            return Err(BackendError::Invalid(why.into()));
        }
        launch.env("INITIAL_AGENT_MODE", "agent-full-access");
    }
    Ok(())
}

/// Gives codex-acp its endpoint through the environment. The protocol's `authenticate` is not used, since codex-acp
/// would then save the key over the user's sign-in.
pub(super) fn point_codex_at_endpoint(launch: &mut Launch<'_>) {
    let mut config = json!({});
    let (_, mut settings) = codex::endpoint::settings(launch);
    if KnownAgent::of(launch) == Some(KnownAgent::Codex) {
        settings.extend(codex::endpoint::bypass_proxy(launch));
    }
    for (key, value) in settings {
        let mut member = &mut config;
        for name in key.split('.') {
            member = &mut member[name];
        }
        *member = value;
    }
    launch.env("MODEL_PROVIDER", config["model_provider"].as_str().unwrap_or_default());
    launch.env("CODEX_CONFIG", config.to_string());
}

fn set_up_opencode(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    for (variable, usual) in OPENCODE_FOLDERS {
        launch.keep(launch.folder(variable, usual).map(|folder| folder.join("opencode")));
    }
    // Its ACP side is a client of its own HTTP server.
    let port = launch.own_port()?;
    launch.args(port.map(|port| format!("--port={port}")));
    Ok(())
}

fn set_up_qwen(launch: &mut Launch<'_>) {
    launch.keep(launch.folder("QWEN_HOME", ".qwen"));
    if KnownAgent::Qwen.is_given_its_model(launch) {
        launch.args(["--auth-type=openai"]);
        launch.args(launch.spec().model.iter().map(|model| format!("--model={model}")));
    }
    if launch.base_url().is_some() {
        launch.env("QWEN_USAGE_STATISTICS_ENABLED", "false");
        launch.env("QWEN_CODE_DISABLE_PRECONNECT", "1");
    }
}
