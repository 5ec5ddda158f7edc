//! Reads files of hooks.
//!
//! Both formats keep their hooks under `hooks`: Moorline's as a list, and Claude Code's as an object keyed by event.

use std::{collections::BTreeMap, fmt, path::Path, time::Duration};

use moorline_config::ConfigError;
use moorline_policy::Rule;
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use crate::{Hook, HookEvent, Matcher, hook::Dialect};

/// Runs a script of a Claude Code hook. Such hooks are written for bash as often as for sh.
pub(crate) const BASH_OR_SH: &str = r#"command -v bash >/dev/null && exec bash -c "$0"; eval "$0""#;

/// The events that happen here, under Claude Code's names.
const EVENTS: [&str; 7] = [
    "SessionStart",
    "SessionEnd",
    "UserPromptSubmit",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "Stop",
];

/// Claude Code's events that never happen here.
#[rustfmt::skip]
const CLAUDES_EVENTS: &[&str] = &[
    "ConfigChange", "CwdChanged", "Elicitation", "ElicitationResult", "FileChanged", "InstructionsLoaded", "Notification",
    "PermissionDenied", "PostCompact", "PostToolBatch", "PreCompact", "Setup", "StopFailure", "SubagentStart",
    "SubagentStop", "TaskCompleted", "TaskCreated", "TeammateIdle", "UserPromptExpansion", "WorktreeCreate", "WorktreeRemove",
];

/// What a file holds.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) hooks: Vec<Hook>,
    pub(crate) faults: Vec<Fault>,
}

/// A part of a file that cannot be used.
pub(crate) struct Fault {
    pub(crate) error: ConfigError,
    pub(crate) loses: Loss,
}

/// What is lost with the part of a file that cannot be used.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loss {
    NoGuard,
    /// A guard, or something that may have been one.
    Guard,
    /// A guard that only Claude Code can run.
    ClaudesGuard,
}

pub(crate) fn read(path: &Path) -> Contents {
    let unreadable =
        |error| Contents { hooks: Vec::new(), faults: vec![Fault { error, loses: Loss::Guard }] };
    let File { schema, hooks, others, .. } = match moorline_config::read_json::<File>(path) {
        Ok(Some(file)) if !file.disable_all_hooks => file,
        Ok(_) => return Contents::default(),
        Err(error) => return unreadable(error),
    };
    let misspelt = others.keys().find(|key| {
        moorline_config::meant_by(key, ["hooks"]).is_some() || EVENTS.contains(&key.as_str())
    });
    let entries = match (schema, hooks, misspelt) {
        (Some(schema @ (0 | 2..)), ..) => Err(format!("schema {schema} is unknown; use 1")),
        (_, Some(Entries(entries)), _) => Ok(entries),
        (Some(_), None, _) => Err("missing field `hooks`".into()),
        (None, None, Some(key)) => Err(format!("it has `{key}`, and hooks belong under `hooks`")),
        (None, None, None) => Ok(Vec::new()),
    };
    let mut contents = Contents::default();
    for entry in entries.unwrap_or_else(|cause| vec![Err((cause, Loss::Guard))]) {
        match entry {
            Ok(hook) => contents.hooks.push(hook),
            Err((cause, loses)) => {
                contents.faults.push(Fault { error: ConfigError::new(path, cause), loses })
            }
        }
    }
    contents
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    schema: Option<u64>,
    hooks: Option<Entries>,
    #[serde(default)]
    disable_all_hooks: bool,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

struct Entries(Vec<Result<Hook, (String, Loss)>>);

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
                match moorline_config::meant_by(&name, EVENTS) {
                    Some(meant) => {
                        return Err(de::Error::custom(format!(
                            "there is no event `{name}`; did you mean `{meant}`?"
                        )));
                    }
                    None if name == "PermissionRequest" || !CLAUDES_EVENTS.contains(&&*name) => {
                        self.0.push(Err((
                            format!("Moorline runs no hooks for `{name}`"),
                            Loss::NoGuard,
                        )));
                    }
                    None => tracing::debug!(event = name, "hooks for this event never run"),
                }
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
    /// With these, `command` is a program and no shell reads it.
    args: Option<Vec<String>>,
    timeout: Option<Seconds>,
    #[serde(rename = "if")]
    rule: Option<Box<Rule>>,
    #[serde(default, rename = "async")]
    in_background: bool,
}

impl ClaudeEntry {
    fn into_hook(self, event: HookEvent, on_failure: bool) -> Result<Hook, (String, Loss)> {
        let Self { kind, command, args, timeout, rule, in_background } = self;
        let lost = |guard| if event.is_guard() { guard } else { Loss::NoGuard };
        if let Some(kind) = kind.filter(|kind| kind != "command") {
            let cause = format!("a hook of type `{kind}` was left out: only `command` hooks run");
            return Err((cause, lost(Loss::ClaudesGuard)));
        }
        let script = command
            .ok_or(("a hook was left out: it has no `command`".into(), lost(Loss::Guard)))?;
        let line =
            [script.clone()].into_iter().chain(args.iter().flatten().cloned()).collect::<Vec<_>>();
        let name: String =
            line.join(" ").lines().next().unwrap_or_default().chars().take(60).collect();
        let hook = match args {
            Some(_) => Hook::new(name, event, line),
            None => Hook::new(name, event, ["/bin/sh", "-c", BASH_OR_SH, &script]),
        };
        let timeout = timeout.map_or(hook.timeout, |seconds| seconds.0);
        Ok(Hook {
            timeout,
            dialect: Dialect::Claude { on_failure, condition: None, rule, in_background },
            ..hook
        })
    }
}
