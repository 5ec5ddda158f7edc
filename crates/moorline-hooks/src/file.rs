//! The two file formats. Both keep their hooks under `hooks`: Moorline's as a list, Claude Code's
//! as an object keyed by event.

use std::{fmt, path::Path, time::Duration};

use moorline_config::ConfigError;
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use crate::{Hook, HookEvent, Matcher, hook::Dialect};

/// Returns the usable hooks of a file, and adds what is wrong with it to `errors`.
pub(crate) fn read(path: &Path, errors: &mut Vec<ConfigError>) -> Vec<Hook> {
    let file = moorline_config::read_json::<File>(path).unwrap_or_else(|error| {
        errors.push(error);
        None
    });
    let Some(File { schema, hooks, disable_all_hooks: false }) = file else { return Vec::new() };
    let results = match (schema, hooks) {
        (Some(schema @ (0 | 2..)), _) => vec![Err(format!("schema {schema} is unknown; use 1"))],
        (_, Some(Entries(entries))) => entries,
        (Some(_), None) => vec![Err("missing field `hooks`".into())],
        (None, None) => Vec::new(),
    };
    let keep = |result: Result<Hook, String>| {
        result.map_err(|cause| errors.push(ConfigError::new(path, cause))).ok()
    };
    results.into_iter().filter_map(keep).collect()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    schema: Option<u64>,
    hooks: Option<Entries>,
    #[serde(default)]
    disable_all_hooks: bool,
}

struct Entries(Vec<Result<Hook, String>>);

// By hand, because an untagged enum would lose the line and the cause of an error.
impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of hooks, or an object of Claude Code events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(entry) = list.next_element::<Entry>()? {
            self.0.push(Ok(entry.into_hook()));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut events: A) -> Result<Self, A::Error> {
        while let Some(name) = events.next_key::<String>()? {
            let on_failure = name == "PostToolUseFailure";
            let known = de::value::StrDeserializer::<de::value::Error>::new(&name);
            let event = HookEvent::deserialize(known).ok();
            let Some(event) = event.or(on_failure.then_some(HookEvent::AfterTool)) else {
                // Claude Code has many events that never happen here.
                events.next_value::<IgnoredAny>()?;
                continue;
            };
            for ClaudeGroup { matcher, hooks } in events.next_value::<Vec<ClaudeGroup>>()? {
                let hooks = hooks.into_iter().map(|entry| entry.into_hook(event, on_failure));
                self.0.extend(hooks.map(|hook| Ok(Hook { matcher: matcher.clone(), ..hook? })));
            }
        }
        Ok(self)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Option<String>,
    #[serde(deserialize_with = "program_and_arguments")]
    command: Vec<String>,
    #[serde(default)]
    event: HookEvent,
    matcher: Option<Matcher>,
    timeout_s: Option<Seconds>,
    #[serde(rename = "description")]
    _description: Option<IgnoredAny>,
}

impl Entry {
    fn into_hook(self) -> Hook {
        let name = self.name.unwrap_or_else(|| self.command.join(" "));
        let hook = Hook::new(name, self.event, self.command);
        let timeout = self.timeout_s.map_or(hook.timeout, |seconds| seconds.0);
        Hook { matcher: self.matcher, timeout, ..hook }
    }
}

fn program_and_arguments<'de, D: Deserializer<'de>>(words: D) -> Result<Vec<String>, D::Error> {
    let words = Vec::deserialize(words).ok().filter(|words| !words.is_empty());
    words.ok_or_else(|| de::Error::custom(r#"`command` must be a list: ["program", "argument"]"#))
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Seconds(Duration);

impl TryFrom<f64> for Seconds {
    type Error = &'static str;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        let duration = Duration::try_from_secs_f64(seconds).ok().filter(|d| !d.is_zero());
        duration.map(Self).ok_or("a timeout must be a positive number of seconds")
    }
}

#[derive(Deserialize)]
struct ClaudeGroup {
    matcher: Option<Matcher>,
    hooks: Vec<ClaudeEntry>,
}

#[derive(Deserialize)]
struct ClaudeEntry {
    #[serde(rename = "type")]
    kind: Option<String>,
    command: Option<String>,
    timeout: Option<Seconds>,
    #[serde(rename = "if")]
    condition: Option<String>,
}

impl ClaudeEntry {
    fn into_hook(self, event: HookEvent, on_failure: bool) -> Result<Hook, String> {
        if let Some(kind) = self.kind.filter(|kind| kind != "command") {
            return Err(format!("a hook of type `{kind}` was left out: only `command` hooks run"));
        }
        let script = self.command.ok_or("a hook was left out: it has no `command`")?;
        let condition = self.condition.as_deref().map(Matcher::from_rule).transpose();
        let condition = condition.map_err(|error| error.to_string())?;
        let name: String = script.lines().next().unwrap_or_default().chars().take(60).collect();
        // Such hooks are written for bash as often as for sh.
        let shell = r#"command -v bash >/dev/null && exec bash -c "$0"; eval "$0""#;
        let hook = Hook::new(name, event, ["/bin/sh", "-c", shell, &script]);
        let timeout = self.timeout.map_or(hook.timeout, |seconds| seconds.0);
        Ok(Hook { timeout, dialect: Dialect::Claude { on_failure, condition }, ..hook })
    }
}
