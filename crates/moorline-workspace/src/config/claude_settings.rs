//! Reads the permission rules and variables in Claude Code's settings files.

use std::path::Path;

use moorline_policy::{InvalidRule, Rules};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::environment::Variables;

pub(super) struct ClaudeSettings {
    json: Value,
}

impl ClaudeSettings {
    /// A file that cannot be read counts as empty. Its error is reported when its hooks are loaded.
    pub(super) fn read(file: &Path) -> Self {
        let read = moorline_config::read_json(file);
        let read = read.inspect_err(|error| tracing::debug!(%error, "settings are left out"));
        Self { json: read.ok().flatten().unwrap_or_default() }
    }

    /// The rules in its `permissions`, without those that allow unless it `is_trusted`. `report` gets each problem, and
    /// whether an ask or a deny rule may have been lost by it.
    pub(super) fn rules(&self, is_trusted: bool, mut report: impl FnMut(String, bool)) -> Rules {
        let permissions = &self.json["permissions"];
        let loses_guard = true;
        for (object, known) in
            [(&self.json, &["permissions"][..]), (permissions, &["allow", "ask", "deny"])]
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
            (&self.json, "deny"),
            (&self.json, "ask"),
            (permissions, "denied"),
            (permissions, "disallow"),
        ] {
            if object[key].is_array() {
                report(
                    format!(
                        "`{key}` means nothing there; use `permissions.deny` or `permissions.ask`"
                    ),
                    loses_guard,
                );
            }
        }
        if !permissions.is_object() && !permissions.is_null() {
            report(
                "`permissions` must be an object with lists `allow`, `ask` and `deny`".into(),
                loses_guard,
            );
        }
        // Its other modes allow at least as much as the default does.
        if let Some(mode @ ("plan" | "dontAsk")) = permissions["defaultMode"].as_str() {
            let loses_guard = false;
            report(
                format!(
                    "`permissions.defaultMode` ({mode}) is not followed; a task has its own capability and approval mode"
                ),
                loses_guard,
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
            let texts = texts.unwrap_or_default();
            if texts.len() > Rules::MAX_IN_A_LIST {
                let limit = Rules::MAX_IN_A_LIST;
                report(format!("`permissions.{key}` has over {limit} rules"), key != "allow");
                continue;
            }
            for text in texts {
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
        if !self.json["env"].is_object() && !self.json["env"].is_null() {
            report("`env` must be an object of names and values".into());
        }
        for (name, value) in self.json["env"].as_object().into_iter().flatten() {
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
