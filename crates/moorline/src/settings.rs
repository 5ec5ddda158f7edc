//! One description of an agent: the flags, the keys of `config.toml`, and what a task stores.
//!
//! A new setting is a new field of [`Settings`]. Merging, storing and `--continue` go through its serde form, so they
//! need no change. If a cloned repository must not set it, also name it in `project_settings.rs`.

use std::{
    collections::BTreeMap,
    fmt,
    num::NonZeroU32,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use crate::http::{Prices, Provider};
#[cfg(feature = "clap")]
use clap::builder::{PossibleValuesParser, TypedValueParser};
use moorline_backend::{ApprovalMode, Capability, PriceList};
use moorline_policy::{Rule, Rules};
use moorline_workspace::SandboxMode;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Map, Value};

use crate::Error;

/// A hundred years, which no clock overflows on.
const MAX_DURATION: Duration = Duration::from_hours(100 * 8766);

/// Which kind of agent does the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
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

impl FromStr for BackendKind {
    type Err = Error;

    /// Reads the name that `--backend` takes.
    fn from_str(name: &str) -> Result<Self, Error> {
        serde_json::from_value(name.into()).map_err(|_| {
            Error::Invalid(format!(
                "`{name}` is no backend; use http, claude, codex, gemini or acp"
            ))
        })
    }
}

// Not a plain doc comment, which clap would show as the help of any verb that has these flags.
#[doc = concat!("What describes an agent. Start from `default()` and set fields; what is left unset comes from configuration files.")]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
#[cfg_attr(feature = "clap", command(next_help_heading = "Agent"))]
#[non_exhaustive]
pub struct Settings {
    /// Use the settings of the table `[agents.NAME]` in your config.toml
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub agent: Option<String>,
    /// Those tables. Only the user's `config.toml` and a [`Builder`](crate::Builder) have them, and no task stores them
    #[cfg_attr(feature = "clap", arg(skip))]
    pub(crate) agents: BTreeMap<String, Settings>,
    /// Which kind of agent does the work (default: http)
    #[cfg_attr(feature = "clap", arg(long, value_enum))]
    pub backend: Option<BackendKind>,
    /// The command that starts a subprocess agent
    #[cfg_attr(feature = "clap", arg(long, value_name = "CMD"))]
    #[serde(alias = "agent_command")]
    pub agent_command: Option<String>,
    /// The http backend's provider (default: chat if there is a base URL, else the vendor whose key is set)
    #[cfg_attr(feature = "clap", arg(long, value_parser = named::<Provider>(&["chat", "openai", "anthropic", "codex"])))]
    pub provider: Option<Provider>,
    /// Where the provider is
    #[cfg_attr(feature = "clap", arg(long, value_name = "URL"))]
    #[serde(alias = "base_url")]
    pub base_url: Option<String>,
    /// The model
    #[cfg_attr(feature = "clap", arg(long))]
    pub model: Option<String>,
    /// How hard the model thinks, such as low, medium or high
    #[cfg_attr(feature = "clap", arg(long))]
    pub effort: Option<String>,
    /// How many tokens the model's context holds, so that the conversation is compacted before it overflows
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    #[serde(alias = "context_window")]
    pub context_window: Option<NonZeroU32>,
    /// The most tokens in one reply, its thinking included
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    #[serde(alias = "max_output_tokens")]
    pub max_output_tokens: Option<NonZeroU32>,
    /// More headers for the http backend's requests. Only the user's `config.toml` sets them, and no task stores them
    #[cfg_attr(feature = "clap", arg(skip))]
    pub(crate) headers: Headers,
    /// Replace the agent's system prompt
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT", allow_hyphen_values = true))]
    #[serde(alias = "system_prompt")]
    pub system_prompt: Option<String>,
    /// Add to the agent's system prompt
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT", allow_hyphen_values = true))]
    #[serde(alias = "append_system_prompt")]
    pub append_system_prompt: Option<String>,
    /// A JSON Schema that the answer must pass
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    #[serde(alias = "output_schema")]
    pub output_schema: Option<PathBuf>,
    /// How often a failed request is repeated before the task pauses (default: 4, 8 for a rate limit, or an agent's own)
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    #[serde(alias = "max_retries")]
    pub max_retries: Option<u32>,
    /// Let the agent ask you questions; the task then waits for `moorline answer`
    #[cfg_attr(feature = "clap", arg(long))]
    pub questions: bool,
    /// Work in a private copy of the workspace, whose changes `moorline land` merges back
    #[cfg_attr(feature = "clap", arg(long))]
    pub isolate: bool,
    /// Start that copy at this commit, and not as the workspace is now
    #[cfg_attr(feature = "clap", arg(long, value_name = "REV"))]
    pub from: Option<String>,
    /// A command that builds ignored outputs in a private copy, or after the files arrive on another machine
    #[cfg_attr(feature = "clap", arg(long, value_name = "CMD"))]
    pub setup: Option<String>,
    /// Prices by model name, in place of the vendors' own
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(deserialize_with = "prices")]
    pub prices: BTreeMap<String, Prices>,

    /// Run this command on each answer, sandboxed, and give a failure back to the agent
    #[cfg_attr(feature = "clap", arg(long, value_name = "CMD", help_heading = "Unattended"))]
    pub check: Option<String>,
    /// Fail the task once this many answers in a row have failed the check (default: 3)
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", help_heading = "Unattended"))]
    pub attempts: Option<NonZeroU32>,
    /// Go on with this named agent where a quota, a key or a provider would pause the task; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", help_heading = "Unattended"))]
    #[serde(deserialize_with = "one_or_many")]
    pub fallback: Vec<String>,
    /// Wait up to this long for a limit whose end is known, such as 5h
    #[cfg_attr(feature = "clap", arg(long, value_name = "DURATION", value_parser = Settings::parse_duration, help_heading = "Unattended"))]
    #[serde(
        alias = "wait_for_reset",
        serialize_with = "write_duration",
        deserialize_with = "read_duration"
    )]
    pub wait_for_reset: Option<Duration>,

    /// Fail the task this long after its spawn, such as 30m
    #[cfg_attr(feature = "clap", arg(long, value_name = "DURATION", value_parser = Settings::parse_duration, help_heading = "Bounds"))]
    #[serde(serialize_with = "write_duration", deserialize_with = "read_duration")]
    pub deadline: Option<Duration>,
    /// Fail the task rather than start more calls than this
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", help_heading = "Bounds"))]
    #[serde(alias = "tool_budget")]
    pub tool_budget: Option<u64>,
    /// Fail the task rather than go on once this many tokens are spent
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", help_heading = "Bounds"))]
    #[serde(alias = "token_budget")]
    pub token_budget: Option<u64>,
    /// Fail the task rather than go on once it and its descendants have spent this many US dollars
    #[cfg_attr(feature = "clap", arg(long, value_name = "USD", value_parser = parse_dollars, help_heading = "Bounds"))]
    #[serde(alias = "cost_budget", deserialize_with = "dollars")]
    pub cost_budget: Option<f64>,
    /// How many generations of children a task may have (default: 3)
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(alias = "max_depth")]
    pub max_depth: Option<usize>,

    /// Whether calls with effects run, wait for approval or are denied (default: always)
    #[cfg_attr(feature = "clap", arg(long, value_parser = named::<ApprovalMode>(&["always", "prompt", "never"]), help_heading = "Permissions"))]
    pub approve: Option<ApprovalMode>,
    /// Spare such calls the prompt of `--approve prompt`, such as 'Bash(cargo test *)'; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "RULE", help_heading = "Permissions"))]
    #[serde(deserialize_with = "rules")]
    pub allow: Vec<Rule>,
    /// Have such calls wait for approval, such as 'Edit(/migrations/**)'; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "RULE", help_heading = "Permissions"))]
    #[serde(deserialize_with = "rules")]
    pub ask: Vec<Rule>,
    /// Refuse such calls, such as 'Bash(git push *)' or 'Read(./.env)'; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "RULE", help_heading = "Permissions"))]
    #[serde(deserialize_with = "rules")]
    pub deny: Vec<Rule>,
    /// What the agent may do (default: the parent's, else all)
    #[cfg_attr(feature = "clap", arg(long, help_heading = "Permissions"))]
    #[cfg_attr(feature = "clap", arg(value_parser = named::<Capability>(&["read-only", "read-write", "execute", "all"])))]
    pub capability: Option<Capability>,
    /// Offer no shell
    #[cfg_attr(feature = "clap", arg(long, help_heading = "Permissions"))]
    #[serde(alias = "no_shell")]
    pub no_shell: bool,
    /// Whether commands run in the operating system's sandbox: never, where there is one, or else no task. `strict` also
    /// hides your credentials and write-protects git's hooks and configuration. The last two confine an agent CLI (default: auto)
    #[cfg_attr(feature = "clap", arg(long, value_parser = named::<SandboxMode>(&["off", "auto", "required", "strict"]), help_heading = "Permissions"))]
    pub sandbox: Option<SandboxMode>,
    /// Let commands also write in this folder; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath, help_heading = "Permissions"))]
    #[serde(alias = "allow_write", deserialize_with = "one_or_many")]
    pub allow_write: Vec<PathBuf>,
    /// Keep this file or folder from the agent and its commands; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "PATH", value_hint = clap::ValueHint::AnyPath, help_heading = "Permissions"))]
    #[serde(deserialize_with = "one_or_many")]
    pub hide: Vec<PathBuf>,
    /// Also hand an agent CLI the variables with this name, such as 'DATABASE_*'; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", help_heading = "Permissions"))]
    #[serde(alias = "pass_env", deserialize_with = "one_or_many")]
    pub pass_env: Vec<String>,
    /// Close the network to commands
    #[cfg_attr(feature = "clap", arg(long, help_heading = "Permissions"))]
    #[serde(alias = "no_network")]
    pub no_network: bool,
    /// Let commands reach this host and close the rest of the network; may be repeated
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "HOST[:PORT]", help_heading = "Permissions")
    )]
    #[serde(alias = "allow_host", deserialize_with = "one_or_many")]
    pub allow_host: Vec<String>,
}

/// Values by header name. They may be credentials.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Headers(pub(crate) BTreeMap<String, String>);

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Settings {
    /// Reads a duration as the flags do: `1s`, `5m` or `2h`, of at most 100 years.
    ///
    /// # Errors
    /// If the text is no duration, or too long a one. The error is worded for the user.
    pub fn parse_duration(text: &str) -> Result<Duration, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= MAX_DURATION => Ok(duration),
            Ok(_) => Err(format!("`{text}` is over the limit of 100 years")),
            Err(_) => Err(format!("`{text}` is not a duration such as 1s, 5m or 2h")),
        }
    }

    /// Fills what is unset from `weaker`. Lists and tables are joined.
    pub(crate) fn or(mut self, mut weaker: Self) -> Result<Self, Error> {
        // An agent's command belongs to its backend.
        if self.backend.zip(weaker.backend).is_some_and(|(ours, theirs)| ours != theirs) {
            weaker.agent_command = None;
        }
        // Their order matters, so they are not joined.
        if !self.fallback.is_empty() {
            weaker.fallback.clear();
        }
        // JSON has no such number, and would pass it on as no budget at all.
        for usd in [self.cost_budget, weaker.cost_budget].into_iter().flatten() {
            amount(usd).map_err(|why| Error::Invalid(format!("cost-budget: {why}")))?;
        }
        let mut agents = std::mem::take(&mut weaker.agents);
        agents.append(&mut self.agents);
        // A closed network is closed as the stronger side says.
        if self.closes_network() {
            (weaker.no_network, weaker.allow_host) = (false, Vec::new());
        }
        // This path is read and not stored, so it need not be text that JSON can hold.
        let output_schema = self.output_schema.take().or(weaker.output_schema.take());

        let mut merged = weaker.to_members()?;
        for (name, value) in self.to_members()?.into_iter().filter(|(_, value)| is_set(value)) {
            match (merged.entry(name).or_insert(Value::Null), value) {
                (Value::Array(list), Value::Array(mut more)) => {
                    more.retain(|item| !list.contains(item));
                    list.append(&mut more);
                }
                (Value::Object(table), Value::Object(more)) => table.extend(more),
                (weaker, stronger) => *weaker = stronger,
            }
        }
        Ok(Self { output_schema, agents, ..Self::from_members(merged)? })
    }

    /// Every setting as JSON, under its field's name.
    pub(crate) fn to_members(&self) -> Result<Map<String, Value>, Error> {
        let members = members_of(self)?.into_iter();
        Ok(members.map(|(key, value)| (key.replace('-', "_"), value)).collect())
    }

    /// The reverse of [`to_members`](Self::to_members).
    pub(crate) fn from_members(members: Map<String, Value>) -> Result<Self, Error> {
        let set = members.into_iter().filter(|(_, value)| !value.is_null());
        let keyed = set.map(|(name, value)| (name.replace('_', "-"), value)).collect();
        serde_json::from_value(Value::Object(keyed)).map_err(Error::Settings)
    }

    pub(crate) fn backend_kind(&self) -> BackendKind {
        self.backend.unwrap_or_default()
    }

    pub(crate) fn sandbox_mode(&self) -> SandboxMode {
        self.sandbox.unwrap_or_default()
    }

    pub(crate) fn closes_network(&self) -> bool {
        self.no_network || !self.allow_host.is_empty()
    }

    /// Whether the backend is an agent CLI that is to run in our sandbox as a whole.
    pub(crate) fn confines_agent(&self) -> bool {
        let names_limits =
            self.closes_network() || !self.allow_write.is_empty() || !self.hide.is_empty();
        self.backend_kind() != BackendKind::Http
            && match self.sandbox_mode() {
                SandboxMode::Off => false,
                SandboxMode::Auto => names_limits,
                _ => true,
            }
    }

    /// A rule's `/path` starts at the task's folder. Ask and deny rules also hold for each of the folders `above` it, since
    /// they may have been written for the project's top.
    pub(crate) fn rules(&self, above: &[PathBuf]) -> Rules {
        let asks = self.ask.iter().cloned().fold(Rules::new(), Rules::ask);
        let restrictions = self.deny.iter().cloned().fold(asks, Rules::deny);
        let own = self.allow.iter().cloned().fold(restrictions.clone(), Rules::allow);
        above.iter().fold(own, |rules, folder| rules.and(restrictions.clone(), folder))
    }

    /// The prices of the chosen model.
    pub(crate) fn model_prices(&self) -> Option<Prices> {
        let (list, model) = (self.price_list(), self.model.as_deref().unwrap_or_default());
        let own = list.get(model).filter(|_| list.is_own(model))?;
        self.prices.values().copied().find(|&prices| own == prices.into())
    }

    /// The user's prices, over the vendors'.
    pub(crate) fn price_list(&self) -> PriceList {
        let add =
            |list: PriceList, (model, &prices): (&String, &Prices)| list.with(model, prices.into());
        self.prices.iter().fold(PriceList::vendors(), add)
    }

    /// Makes the paths of a configuration file relative to `folder`. No shell has read them, so `~` is still to be replaced.
    /// Hidden paths stay relative, since the user's `.env` means that of each workspace.
    pub(crate) fn anchored(mut self, folder: &Path, home: Option<&Path>) -> Self {
        let in_home = |path: &Path| Some(home?.join(path.strip_prefix("~").ok()?));
        for path in self.output_schema.iter_mut().chain(&mut self.allow_write) {
            *path = in_home(path).unwrap_or_else(|| folder.join(&path));
        }
        for path in &mut self.hide {
            *path = in_home(path).unwrap_or_else(|| path.clone());
        }
        for agent in self.agents.values_mut() {
            *agent = std::mem::take(agent).anchored(folder, home);
        }
        self
    }

    /// Makes the hidden paths start at `folder`.
    pub(crate) fn hiding_in(mut self, folder: &Path) -> Self {
        self.hide.iter_mut().for_each(|path| *path = folder.join(&path));
        self
    }
}

/// Parses a flag as the configuration file's key of the same name is parsed.
#[cfg(feature = "clap")]
fn named<T>(names: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: de::DeserializeOwned + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.into()))
}

/// Orders the approval modes: the higher, the less runs.
pub(crate) fn strictness(mode: ApprovalMode) -> u8 {
    match mode {
        ApprovalMode::Always => 0,
        ApprovalMode::Prompt => 1,
        ApprovalMode::Never => 2,
    }
}

/// A struct's fields as JSON.
pub(crate) fn members_of(fields: &impl Serialize) -> Result<Map<String, Value>, Error> {
    match serde_json::to_value(fields).map_err(Error::Settings)? {
        Value::Object(members) => Ok(members),
        _ => Err(Error::Settings(serde::ser::Error::custom("the settings are not a table"))),
    }
}

/// Whether a setting, as JSON, says anything.
pub(crate) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(list) => !list.is_empty(),
        Value::Object(table) => !table.is_empty(),
        _ => true,
    }
}

fn write_duration<S: Serializer>(duration: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
    let duration = duration.map(|duration| duration.min(MAX_DURATION));
    duration.map(|duration| humantime::format_duration(duration).to_string()).serialize(to)
}

fn read_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let text = Option::<String>::deserialize(from)?;
    text.map(|text| Settings::parse_duration(&text).map_err(de::Error::custom)).transpose()
}

fn amount(usd: f64) -> Result<f64, String> {
    match usd.is_finite() && usd >= 0.0 {
        true => Ok(usd),
        false => Err(format!("`{usd}` is not an amount of US dollars such as 2.50")),
    }
}

fn parse_dollars(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_start_matches('$').parse();
    amount(number.map_err(|_| format!("`{text}` is not an amount of US dollars such as 2.50"))?)
}

fn dollars<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected an amount of US dollars such as 2.50")]
    enum Written {
        Number(f64),
        Text(String),
    }
    let read = Option::deserialize(from)?.map(|written| match written {
        Written::Number(usd) => amount(usd),
        Written::Text(text) => parse_dollars(&text),
    });
    read.transpose().map_err(de::Error::custom)
}

/// By way of text, since a choice between one and many would lose what is wrong with a rule.
fn rules<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Rule>, D::Error> {
    let texts: Vec<String> = one_or_many(from)?;
    if texts.len() > Rules::MAX_IN_A_LIST {
        return Err(de::Error::custom(format!(
            "a list may have {} rules at most",
            Rules::MAX_IN_A_LIST
        )));
    }
    texts.iter().map(|text| text.parse().map_err(de::Error::custom)).collect()
}

fn prices<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Prices>, D::Error> {
    let prices = BTreeMap::<String, Prices>::deserialize(from)?;
    match prices.iter().find(|(_, prices)| !prices.are_valid()) {
        Some((model, _)) => {
            Err(de::Error::custom(format!("the prices of `{model}` must be numbers of 0 or more")))
        }
        None => Ok(prices),
    }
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
