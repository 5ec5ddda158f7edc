//! The tools that the engine above carries out.

use moorline_backend::{Capability, HostError, ToolCall, ToolEffect, ToolHost};
use serde::Deserialize;
use serde_json::json;

use super::{Builtin, Reply, ToolError, arguments, schema};
use crate::{Denial, Session};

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
    available: |_, settings| settings.host.is_some(),
    run: |session, call| Box::pin(spawn(session, call)),
};

pub(super) const COMMIT_MEMORY: Builtin = Builtin {
    name: "commit_memory",
    description: "Remember a value under a key, for later conversations in this workspace.",
    parameters: || {
        schema(json!({"key": {"type": "string"}, "value": {"type": "string"}}), &["key", "value"])
    },
    capability: Capability::ReadWrite,
    run: |session, call| Box::pin(commit_memory(session, call)),
    ..SPAWN
};

pub(super) const RECALL_MEMORY: Builtin = Builtin {
    name: "recall_memory",
    description: "Look up a value that was remembered with commit_memory.",
    parameters: || schema(json!({"key": {"type": "string"}}), &["key"]),
    effect: ToolEffect::ReadOnly,
    run: |session, call| Box::pin(recall_memory(session, call)),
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

fn host(session: &Session) -> Result<&dyn ToolHost, String> {
    session.0.settings.host.as_deref().ok_or_else(|| "this session has no host".into())
}

fn not_blank<'a>(name: &str, text: &'a str) -> Result<&'a str, String> {
    if text.trim().is_empty() { Err(format!("{name} is empty")) } else { Ok(text) }
}

async fn spawn(session: &Session, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        prompt: String,
        capability: Option<Capability>,
    }
    let Arguments { prompt, capability } = arguments(call)?;
    let child = session.0.settings.for_child(capability);
    let (capability, _) = child.map_err(|error| HostError::Refused(error.to_string()))?;
    Ok(host(session)?
        .spawn_child(&call.id, not_blank("prompt", &prompt)?, Some(capability))
        .await?)
}

async fn commit_memory(session: &Session, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        key: String,
        value: String,
    }
    let Arguments { key, value } = arguments(call)?;
    host(session)?.commit_memory(not_blank("key", &key)?, &value).await?;
    Ok(format!("remembered `{key}`"))
}

async fn recall_memory(session: &Session, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        key: String,
    }
    let Arguments { key } = arguments(call)?;
    let value = host(session)?.recall_memory(not_blank("key", &key)?).await?;
    Ok(value.unwrap_or_else(|| format!("[nothing is remembered under `{key}`]")))
}
