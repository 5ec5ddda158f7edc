//! What Claude Code's settings files say besides their hooks.

use std::path::Path;

use moorline_policy::{InvalidRule, Rules};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::environment::Variables;

pub(super) struct ClaudeSettings(Value);

impl ClaudeSettings {
    /// A file that cannot be read says nothing. The loading of its hooks reports it.
    pub(super) fn read(file: &Path) -> Self {
        let read = moorline_config::read_json(file);
        let read = read.inspect_err(|error| tracing::debug!(%error, "settings are left out"));
        Self(read.ok().flatten().unwrap_or_default())
    }

    /// Its `permissions`, without those that allow unless it `is_trusted`. `report` hears of what is wrong, and whether
    /// a call that was to be held back could run for that.
    pub(super) fn rules(&self, is_trusted: bool, mut report: impl FnMut(String, bool)) -> Rules {
        let permissions = &self.0["permissions"];
        for (object, known) in
            [(&self.0, &["permissions"][..]), (permissions, &["allow", "ask", "deny"])]
        {
            for key in object.as_object().into_iter().flat_map(Map::keys) {
                if let Some(meant) = moorline_config::meant_by(key, known.iter().copied()) {
                    report(
                        format!("`{key}` means nothing; did you mean `{meant}`?"),
                        meant != "allow",
                    );
                }
            }
        }
        for (object, key) in [
            (&self.0, "deny"),
            (&self.0, "ask"),
            (permissions, "denied"),
            (permissions, "disallow"),
        ] {
            if object[key].is_array() {
                report(
                    format!(
                        "`{key}` means nothing there; use `permissions.deny` or `permissions.ask`"
                    ),
                    true,
                );
            }
        }
        if !permissions.is_object() && !permissions.is_null() {
            report(
                "`permissions` must be an object with lists `allow`, `ask` and `deny`".into(),
                true,
            );
        }
        let lists =
            [("allow", Rules::allow as fn(_, _) -> _), ("ask", Rules::ask), ("deny", Rules::deny)];
        let mut rules = Rules::new();
        for (key, add) in lists.into_iter().filter(|(key, _)| is_trusted || *key != "allow") {
            let texts =
                Option::<Vec<String>>::deserialize(&permissions[key]).unwrap_or_else(|_| {
                    report(
                        format!("`permissions.{key}` must be a list of strings"),
                        key != "allow",
                    );
                    None
                });
            for text in texts.into_iter().flatten() {
                match text.parse() {
                    Ok(rule) => rules = add(rules, rule),
                    Err(error) => {
                        // Claude Code may have gained such a tool.
                        let is_foreign = matches!(error, InvalidRule::UnknownTool(_));
                        report(error.to_string(), key != "allow" && !is_foreign);
                    }
                }
            }
        }
        rules
    }

    pub(super) fn variables(&self, mut report: impl FnMut(String)) -> Variables {
        let mut variables = Variables::new();
        if !self.0["env"].is_object() && !self.0["env"].is_null() {
            report("`env` must be an object of names and values".into());
        }
        for (name, value) in self.0["env"].as_object().into_iter().flatten() {
            let is_name = !name.is_empty() && !name.contains(['=', '\0']);
            match value {
                Value::String(text) if is_name && !text.contains('\0') => {
                    variables.insert(name.clone(), text.clone());
                }
                Value::Number(_) | Value::Bool(_) if is_name => {
                    variables.insert(name.clone(), value.to_string());
                }
                _ => report(format!(
                    "`env` is used without {name:?}, which is not a variable with a text"
                )),
            }
        }
        variables
    }
}
