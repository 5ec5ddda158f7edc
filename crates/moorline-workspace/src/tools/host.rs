//! The tools that the engine above carries out.

use std::sync::Arc;

use moorline_backend::{Capability, HostError, ToolCall, ToolEffect, ToolHost};
use serde::Deserialize;
use serde_json::json;

use super::{Builtin, Reply, ToolError, arguments, schema, text};
use crate::{Denial, session::Rights};

pub(crate) struct Host {
    pub(crate) engine: Arc<dyn ToolHost>,
    pub(crate) rights: Rights,
}

pub(super) const SPAWN: Builtin = Builtin {
    name: "spawn",
    description: "Hand a task to a child agent in this workspace and wait for its answer. \
                  It sees only the prompt, and can never do more than you can.",
    parameters: || {
        let capability =
            json!({"type": "string", "enum": ["read-only", "read-write", "execute", "all"]});
        schema(json!({"prompt": {"type": "string"}, "capability": capability}), &["prompt"])
    },
    effect: ToolEffect::Idempotent,
    capability: Capability::ReadOnly,
    available: |kit| kit.host.is_some(),
    run: |kit, call| text(spawn(kit.host.as_ref(), call)),
};

pub(super) const COMMIT_MEMORY: Builtin = Builtin {
    name: "commit_memory",
    description: "Remember a value under a key, for later conversations in this workspace.",
    parameters: || {
        schema(json!({"key": {"type": "string"}, "value": {"type": "string"}}), &["key", "value"])
    },
    capability: Capability::ReadWrite,
    run: |kit, call| text(commit_memory(kit.host.as_ref(), call)),
    ..SPAWN
};

pub(super) const RECALL_MEMORY: Builtin = Builtin {
    name: "recall_memory",
    description: "Look up a value that was remembered with commit_memory. With no `key`, list the keys.",
    parameters: || schema(json!({"key": {"type": "string"}}), &[]),
    effect: ToolEffect::ReadOnly,
    run: |kit, call| text(recall_memory(kit.host.as_ref(), call)),
    ..SPAWN
};

impl From<HostError> for ToolError {
    fn from(error: HostError) -> Self {
        match error {
            HostError::Refused(reason) => Self::Denied(Denial::Capability, reason),
            other => Self::Failed(other.to_string()),
        }
    }
}

fn present(host: Option<&Host>) -> Result<&Host, String> {
    host.ok_or_else(|| "this session has no host".into())
}

fn not_blank<'a>(name: &str, text: &'a str) -> Result<&'a str, String> {
    if text.trim().is_empty() { Err(format!("{name} is empty")) } else { Ok(text) }
}

async fn spawn(host: Option<&Host>, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        prompt: String,
        capability: Option<Capability>,
    }
    let Arguments { prompt, capability } = arguments(call)?;
    let child = present(host)?.rights.for_child(capability);
    let (capability, _) = child.map_err(|error| HostError::Refused(error.to_string()))?;
    Ok(present(host)?
        .engine
        .spawn_child(&call.id, not_blank("prompt", &prompt)?, Some(capability))
        .await?)
}

async fn commit_memory(host: Option<&Host>, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        key: String,
        value: String,
    }
    let Arguments { key, value } = arguments(call)?;
    present(host)?.engine.commit_memory(not_blank("key", &key)?, &value).await?;
    Ok(format!("remembered `{key}`"))
}

async fn recall_memory(host: Option<&Host>, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        key: Option<String>,
    }
    let (Arguments { key }, engine) = (arguments(call)?, &present(host)?.engine);
    if let Some(key) = key.filter(|key| !key.trim().is_empty()) {
        let value = engine.recall_memory(&key).await?;
        return Ok(value.unwrap_or_else(|| format!("[nothing is remembered under `{key}`]")));
    }
    let (mut lines, unlisted) = engine.list_memory().await?;
    if unlisted > 0 {
        lines.push(format!("[and {unlisted} values whose keys cannot be listed]"));
    }
    Ok(if lines.is_empty() { "[nothing is remembered]".into() } else { lines.join("\n") })
}
