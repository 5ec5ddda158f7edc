//! One description of an agent, which is both the flags and the keys of `config.toml`.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use clap::{
    Args, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use moorline_backend::{ApprovalMode, Capability};
use moorline_backend_http::{Prices, Provider};
use moorline_workspace::SandboxMode;
use serde::{Deserialize, Deserializer, Serialize, de};

/// A hundred years, which no clock overflows on.
const MAX_DURATION: Duration = Duration::from_hours(100 * 8766);

/// Which kind of agent does the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BackendKind {
    /// Moorline's own tool loop over a provider's API
    #[default]
    Http,
    /// Claude Code
    Claude,
    /// Codex
    Codex,
    /// Gemini CLI
    Gemini,
    /// Any agent that speaks the Agent Client Protocol
    Acp,
}

/// What describes an agent. Start from `default()` and set fields; what is left unset comes from configuration files.
#[derive(Clone, Debug, Default, PartialEq, Args, Deserialize)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
#[command(next_help_heading = "Agent")]
#[non_exhaustive]
pub struct Settings {
    /// Which kind of agent does the work (default: http)
    #[arg(long, value_enum)]
    pub backend: Option<BackendKind>,
    /// The command that starts a subprocess agent
    #[arg(long, value_name = "CMD")]
    #[serde(alias = "agent_command")]
    pub agent_command: Option<String>,
    /// The http backend's provider (default: chat if there is a base URL, else the vendor whose key is set)
    #[arg(long, value_parser = named::<Provider>(&["chat", "openai", "anthropic", "codex"]))]
    pub provider: Option<Provider>,
    /// Where the provider is
    #[arg(long, value_name = "URL")]
    #[serde(alias = "base_url")]
    pub base_url: Option<String>,
    /// The model
    #[arg(long)]
    pub model: Option<String>,
    /// How hard the model thinks, such as low, medium or high
    #[arg(long)]
    pub effort: Option<String>,
    /// Replace the agent's system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[serde(alias = "system_prompt")]
    pub system_prompt: Option<String>,
    /// Add to the agent's system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[serde(alias = "append_system_prompt")]
    pub append_system_prompt: Option<String>,
    /// A JSON Schema that the answer must pass
    #[arg(long, value_name = "FILE")]
    #[serde(alias = "output_schema")]
    pub output_schema: Option<PathBuf>,
    /// How often a failed request is repeated before the task pauses (default: 4, or an agent's own)
    #[arg(long, value_name = "N")]
    #[serde(alias = "max_retries")]
    pub max_retries: Option<u32>,
    /// With a shared store, a command that rebuilds ignored outputs after the files arrive on another machine
    #[arg(long, value_name = "CMD")]
    pub setup: Option<String>,
    /// Prices by model name, so that tasks report their cost
    #[arg(skip)]
    pub prices: BTreeMap<String, Prices>,

    /// Fail the task this long after its spawn, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = Settings::parse_duration, help_heading = "Bounds")]
    #[serde(deserialize_with = "duration")]
    pub deadline: Option<Duration>,
    /// Fail the task rather than start more calls than this
    #[arg(long, value_name = "N", help_heading = "Bounds")]
    #[serde(alias = "tool_budget")]
    pub tool_budget: Option<u64>,
    /// Fail the task rather than go on once this many tokens are spent
    #[arg(long, value_name = "N", help_heading = "Bounds")]
    #[serde(alias = "token_budget")]
    pub token_budget: Option<u64>,
    /// How many generations of children a task may have (default: 3)
    #[arg(skip)]
    #[serde(alias = "max_depth")]
    pub max_depth: Option<usize>,

    /// Whether calls with effects run, wait for approval or are denied (default: always)
    #[arg(long, value_parser = named::<ApprovalMode>(&["always", "prompt", "never"]), help_heading = "Permissions")]
    pub approve: Option<ApprovalMode>,
    /// What the agent may do (default: the parent's, else all)
    #[arg(long, help_heading = "Permissions")]
    #[arg(value_parser = named::<Capability>(&["read-only", "read-write", "execute", "all"]))]
    pub capability: Option<Capability>,
    /// Offer no shell
    #[arg(long, help_heading = "Permissions")]
    #[serde(alias = "no_shell")]
    pub no_shell: bool,
    /// Whether commands run in the operating system's sandbox: never, where there is one, or else no task (default: auto)
    #[arg(long, value_parser = named::<SandboxMode>(&["off", "auto", "required"]), help_heading = "Permissions")]
    pub sandbox: Option<SandboxMode>,
    /// Let commands also write in this folder; may be repeated
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath, help_heading = "Permissions")]
    #[serde(alias = "allow_write", deserialize_with = "one_or_many")]
    pub allow_write: Vec<PathBuf>,
    /// Close the network to commands
    #[arg(long, help_heading = "Permissions")]
    #[serde(alias = "no_network")]
    pub no_network: bool,
    /// Let commands reach this host and close the rest of the network; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Permissions")]
    #[serde(alias = "allow_host", deserialize_with = "one_or_many")]
    pub allow_host: Vec<String>,
}

impl Settings {
    /// Reads a duration such as `1s`, `5m` or `2h`.
    #[doc(hidden)]
    pub fn parse_duration(text: &str) -> Result<Duration, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= MAX_DURATION => Ok(duration),
            Ok(_) => Err(format!("`{text}` is over the limit of 100 years")),
            Err(_) => Err(format!("`{text}` is not a duration such as 1s, 5m or 2h")),
        }
    }

    /// Fills what is unset from `weaker`.
    pub(crate) fn or(self, weaker: Self) -> Self {
        // An agent's command belongs to its backend, and a closed network is closed as the stronger side says.
        let same_backend =
            self.backend.is_none_or(|backend| backend == weaker.backend.unwrap_or(backend));
        let closes_network = self.no_network || !self.allow_host.is_empty();
        Self {
            backend: self.backend.or(weaker.backend),
            agent_command: self.agent_command.or(weaker.agent_command.filter(|_| same_backend)),
            provider: self.provider.or(weaker.provider),
            base_url: self.base_url.or(weaker.base_url),
            model: self.model.or(weaker.model),
            effort: self.effort.or(weaker.effort),
            system_prompt: self.system_prompt.or(weaker.system_prompt),
            append_system_prompt: self.append_system_prompt.or(weaker.append_system_prompt),
            output_schema: self.output_schema.or(weaker.output_schema),
            max_retries: self.max_retries.or(weaker.max_retries),
            setup: self.setup.or(weaker.setup),
            prices: weaker.prices.into_iter().chain(self.prices).collect(),
            deadline: self.deadline.or(weaker.deadline),
            tool_budget: self.tool_budget.or(weaker.tool_budget),
            token_budget: self.token_budget.or(weaker.token_budget),
            max_depth: self.max_depth.or(weaker.max_depth),
            approve: self.approve.or(weaker.approve),
            capability: self.capability.or(weaker.capability),
            no_shell: self.no_shell || weaker.no_shell,
            sandbox: self.sandbox.or(weaker.sandbox),
            allow_write: [weaker.allow_write, self.allow_write].concat(),
            no_network: if closes_network { self.no_network } else { weaker.no_network },
            allow_host: if closes_network { self.allow_host } else { weaker.allow_host },
        }
    }

    /// Makes the paths of a configuration file relative to `folder`.
    pub(crate) fn anchored(mut self, folder: &std::path::Path) -> Self {
        for path in self.output_schema.iter_mut().chain(&mut self.allow_write) {
            *path = folder.join(&path);
        }
        self
    }
}

/// Parses a flag as the configuration file's key of the same name is parsed.
fn named<T>(names: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: de::DeserializeOwned + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.into()))
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    Settings::parse_duration(&String::deserialize(deserializer)?)
        .map(Some)
        .map_err(de::Error::custom)
}

fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum OneOrMany<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(match OneOrMany::deserialize(deserializer)? {
        OneOrMany::One(one) => vec![one],
        OneOrMany::Many(many) => many,
    })
}
