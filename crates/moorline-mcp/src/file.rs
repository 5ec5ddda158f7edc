//! Reads `.mcp.json` in the forms that the various clients write.

use std::{collections::BTreeMap, path::Path, time::Duration};

use moorline_config::ConfigError;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{ServerConfig, config::Transport};

type Variables = BTreeMap<String, String>;

/// The servers of one `.mcp.json`. A bad entry is listed and does not affect the others.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ServerFile {
    /// The servers that are not disabled.
    pub servers: Vec<ServerConfig>,
    /// What could not be loaded.
    pub errors: Vec<ConfigError>,
}

impl ServerFile {
    /// Reads `path`; a missing file has no servers. `${VAR}` and `${VAR:-default}` are looked up in
    /// `env`. `project` is `${workspaceFolder}`, and where servers run.
    pub fn load(path: &Path, project: &Path, env: &BTreeMap<String, String>) -> Self {
        let mut file = Self::default();
        if let Err(error) = file.read(path, &Expander { project, env }) {
            file.errors.push(error);
        }
        file
    }

    fn read(&mut self, path: &Path, expander: &Expander<'_>) -> Result<(), ConfigError> {
        let Some(text) = moorline_config::read_text(path)? else { return Ok(()) };
        let top: Option<Map<String, Value>> = moorline_config::parse_json(path, &text)?;
        let mut top = top.unwrap_or_default();
        let entries = match top.remove("mcpServers").or_else(|| top.remove("servers")) {
            Some(Value::Object(entries)) => entries,
            Some(_) => {
                return Err(ConfigError::new(path, "servers must be an object, keyed by name"));
            }
            None => {
                top.into_iter().filter(|(key, _)| key != "$schema" && key != "inputs").collect()
            }
        };
        for (name, entry) in entries {
            match server(&name, entry, expander) {
                Ok(server) => self.servers.extend(server),
                Err(cause) => {
                    let error = ConfigError::new(path, format!("server `{name}`: {cause}"));
                    self.errors.push(error.at(&text, key_offset(&text, &name)));
                }
            }
        }
        Ok(())
    }
}

fn key_offset(text: &str, key: &str) -> usize {
    let quoted = format!("\"{key}\"");
    let is_key = |at: &usize| text[at + quoted.len()..].trim_start().starts_with(':');
    text.match_indices(&quoted).map(|(at, _)| at).find(is_key).unwrap_or(0)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "type")]
    kind: Option<String>,
    command: Value,
    args: Vec<Value>,
    #[serde(alias = "environment")]
    env: Map<String, Value>,
    env_file: Option<String>,
    cwd: Option<String>,
    #[serde(alias = "baseUrl", alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: Map<String, Value>,
    disabled: bool,
    enabled: Option<bool>,
    timeout: Option<f64>,
    tools: Value,
}

fn server(
    name: &str,
    entry: Value,
    expander: &Expander<'_>,
) -> Result<Option<ServerConfig>, String> {
    let Value::Object(mut entry) = entry else { return Err("it must be an object".into()) };
    match entry.remove("transport") {
        Some(Value::Object(nested)) => entry.extend(nested),
        Some(kind) => drop(entry.entry("type").or_insert(kind)),
        None => {}
    }
    let entry = Entry::deserialize(Value::Object(entry)).map_err(|error| error.to_string())?;
    if entry.disabled || entry.enabled == Some(false) {
        return Ok(None);
    }

    let mut config = ServerConfig::new(name.into(), transport(&entry, expander)?);
    if let Some(file) = &entry.env_file {
        config.env = read_env_file(&expander.project.join(expander.text(file)?))?;
    }
    config.env.extend(expander.map(&entry.env)?);
    config.headers = expander.map(&entry.headers)?;
    config.folder = Some(expander.project.join(expander.text(entry.cwd.as_deref().unwrap_or(""))?));
    if let Some(tools) = entry.tools.as_array().filter(|tools| !tools.contains(&"*".into())) {
        config.only = Some(tools.iter().filter_map(Value::as_str).map(Into::into).collect());
    }
    if let Some(timeout) = entry.timeout {
        // Some clients count seconds here and others milliseconds.
        let seconds = if timeout < 1000.0 { timeout } else { timeout / 1000.0 };
        let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|t| !t.is_zero());
        config.call_timeout = timeout.ok_or("`timeout` must be a positive number")?;
        config.start_timeout = config.start_timeout.max(config.call_timeout);
    }
    Ok(Some(config))
}

fn transport(entry: &Entry, expander: &Expander<'_>) -> Result<Transport, String> {
    let url = || expander.text(entry.url.as_deref().ok_or("it needs a `command` or a `url`")?);
    let kind = entry.kind.as_deref().unwrap_or_default();
    match kind.to_lowercase().replace(['-', '_'], "").as_str() {
        "" if entry.command.is_null() => url().map(Transport::Http),
        "http" | "streamablehttp" | "remote" => url().map(Transport::Http),
        "sse" => url().map(Transport::Sse),
        "" | "stdio" | "local" => {
            let command = match &entry.command {
                Value::Array(words) => words.as_slice(),
                Value::Null => &[],
                word => std::slice::from_ref(word),
            };
            let (program, args) = command.split_first().ok_or("it needs a `command`")?;
            let args = args.iter().chain(&entry.args).map(|word| expander.scalar(word));
            Ok(Transport::Stdio {
                program: expander.scalar(program)?,
                args: args.collect::<Result<_, _>>()?,
            })
        }
        _ => Err(format!("the type `{kind}` is unknown; use stdio, http or sse")),
    }
}

fn read_env_file(path: &Path) -> Result<Variables, String> {
    let text = moorline_config::read_text(path).map_err(|error| error.to_string())?;
    let text = text.ok_or_else(|| format!("its envFile {} is missing", path.display()))?;
    let pairs =
        text.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(|line| {
            let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
            let value = value.trim();
            let quoted =
                ['"', '\''].into_iter().find_map(|q| value.strip_prefix(q)?.rsplit_once(q));
            let (value, _comment) =
                quoted.or_else(|| value.split_once(" #")).unwrap_or((value, ""));
            Some((name.trim().to_owned(), value.to_owned()))
        });
    Ok(pairs.collect())
}

/// Fills in the `${…}` references of an entry.
struct Expander<'a> {
    project: &'a Path,
    env: &'a Variables,
}

impl Expander<'_> {
    fn map(&self, map: &Map<String, Value>) -> Result<Variables, String> {
        let set = map.iter().filter(|(_, value)| !value.is_null());
        set.map(|(name, value)| Ok((name.clone(), self.scalar(value)?))).collect()
    }

    fn scalar(&self, value: &Value) -> Result<String, String> {
        match value {
            Value::String(text) => self.text(text),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            _ => Err(format!("expected text, found {value}")),
        }
    }

    fn text(&self, mut rest: &str) -> Result<String, String> {
        let mut expanded = String::new();
        while let Some((before, after)) = rest.split_once("${")
            && let Some((reference, after)) = after.split_once('}')
        {
            expanded.extend([before, &self.lookup(reference)?]);
            rest = after;
        }
        Ok(expanded + rest)
    }

    fn lookup(&self, reference: &str) -> Result<String, String> {
        let (name, default) =
            reference.split_once(":-").map_or((reference, None), |(n, d)| (n, Some(d)));
        let name = match name.strip_prefix("env:").unwrap_or(name) {
            "workspaceFolder" | "CLAUDE_PROJECT_DIR" => {
                return Ok(self.project.to_string_lossy().into_owned());
            }
            "userHome" => "HOME".to_owned(),
            // An editor would prompt for an `input:`. Here it is read from a variable: `api-key` from `API_KEY`.
            name => name
                .strip_prefix("input:")
                .map_or(name.into(), |id| id.to_uppercase().replace('-', "_")),
        };
        match (self.env.get(&name), default) {
            (Some(value), Some(default)) if value.is_empty() => Ok(default.into()),
            (Some(value), _) => Ok(value.clone()),
            (None, Some(default)) => Ok(default.into()),
            (None, None) => {
                Err(format!("`${{{reference}}}` needs the variable {name}, which is not set"))
            }
        }
    }
}
